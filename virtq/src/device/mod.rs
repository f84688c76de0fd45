//! What every driver does with its device: negotiate, read the configuration, take interrupts and
//! reset.
//!
//! A driver starts with [`Setup`], makes its [`Queue`](crate::Queue)s, and finishes with a
//! [`Device`].

mod config;
mod interrupts;
mod options;
mod ordering;
#[allow(unsafe_code)]
mod queues;
#[allow(unsafe_code)]
mod recovery;
#[allow(unsafe_code)]
mod setup;
mod state;

pub use config::Config;
pub use interrupts::Interrupts;
pub use options::Options;
pub use recovery::RecoveredTransport;
pub use setup::{Needs, Setup};
pub use state::{Device, Kick};

pub(crate) use ordering::AbandonedWrites;
pub(crate) use queues::QueueUse;
pub(crate) use state::QueueMemory;
