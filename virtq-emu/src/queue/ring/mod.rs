//! The serving path: split and packed rings, descriptor chains and address translation.
//!
//! Nothing here calls a checker or a fault injector. Those open a second view of the same memory,
//! through the crate-private items that this module exports.

#[cfg(vhost_user)]
mod base;
mod batch;
mod builder;
#[allow(unsafe_code)]
mod chain;
mod completion;
mod cursor;
mod ops;
mod packed;
mod peek;
mod queue;
mod split;
mod state;
#[allow(unsafe_code)]
mod translation;

pub use chain::{Chain, Reader, Writer};
pub use completion::{HeldCompletion, Outcome};
pub use peek::Capacity;
pub use queue::Queue;
pub use state::{CompletionState, QueueState, RestoreError};

#[cfg(vhost_user)]
pub(crate) use base::Base;
pub(crate) use chain::DeferredWrite;
pub(crate) use cursor::Cursor;
pub(crate) use packed::{load_available_head, publish_used_head};
pub(crate) use split::{load_available_index, publish_used_index};
pub(crate) use translation::{Indirect, RingView, TranslationCache, ranges_overlap};
