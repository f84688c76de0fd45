//! Device models. Each owns its configuration rules and request decoding, and is independent of the
//! transport and the ring format.

mod active_queue;
pub mod balloon;
pub mod blk;
mod byte_queue;
mod config_rules;
pub mod console;
mod device;
pub mod fs;
pub mod gpu;
pub mod input;
mod message_server;
pub mod net;
pub mod ninep;
mod queues;
mod receipt;
pub mod rng;
pub mod rtc;
pub mod sound;
mod stall;
pub mod vsock;

pub use config_rules::ConfigRules;
pub use device::Device;
pub use queues::Queues;

#[cfg(vhost_user)]
pub(crate) use active_queue::SuspendedQueue;
pub(crate) use active_queue::{ActiveQueue, Handler};
pub(crate) use queues::QueueFilter;
pub(crate) use stall::StallDetector;
