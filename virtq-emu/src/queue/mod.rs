//! The device's half of split and packed rings.
//!
//! A [`Queue`] translates its ring's addresses once, reads each chain once into bounded private
//! space, and passes it to the device as a validated [`Chain`]. An invalid chain is a
//! [`Violation`](crate::Violation) that names its rule, never a short iteration.

pub(crate) mod check;
pub(crate) mod ring;

pub use check::{draw, inspect};
pub use ring::{
    Capacity, Chain, CompletionState, HeldCompletion, Outcome, Queue, QueueState, Reader,
    RestoreError, Writer,
};

#[cfg(vhost_user)]
pub(crate) use ring::Base;
pub(crate) use ring::{Cursor, DeferredWrite};
