//! The driver's half of split and packed rings.

mod any;
mod cached;
#[allow(unsafe_code)]
mod descriptors;
#[cfg(test)]
#[allow(unsafe_code)]
mod fixture;
#[allow(unsafe_code)]
mod lifecycle;
mod ops;
#[cfg(feature = "packed")]
mod packed;
#[allow(unsafe_code, clippy::module_inception)]
mod queue;
mod raw;
mod request;
#[allow(unsafe_code)]
mod split;
#[allow(unsafe_code)]
mod standalone;
mod state;
#[allow(unsafe_code)]
mod submission;

pub use queue::Queue;
pub use request::{
    Access, Chain, Completion, Header, Readable, Request, Status, Tagged, Writable, Written,
};
pub use standalone::StandaloneQueue;

pub(super) use descriptors::Id;
pub(super) use raw::RawQueue;
pub(super) use request::{Describe, sync_for_cpu};
pub(super) use state::Reaped;
