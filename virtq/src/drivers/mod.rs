//! One module for each device type.

pub mod balloon;
pub mod blk;
pub mod console;
mod duplex;
pub mod fs;
pub mod gpu;
pub mod input;
mod name;
pub mod net;
pub mod ninep;
pub mod rng;
pub mod rtc;
pub mod sound;
mod support;
pub mod vsock;

pub use name::Name;
pub use support::Blocking;
