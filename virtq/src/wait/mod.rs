//! Three ways to wait, written once.
//!
//! A driver has non-blocking calls. [`block_on`] and [`await_on`] turn one into a blocking call or a
//! future, and the caller of a blocking call chooses the strategy: [`Spin`], [`Halt`], or
//! either [`until`](Wait::until) a deadline. Only a wait with no deadline is unbounded.
//!
//! Threads that share a driver run its `async` calls on a [`Parker`] or a [`ParkerPool`].

#[allow(unsafe_code)]
mod parker;
mod parker_pool;
mod shared;
mod source;
mod strategy;

use portable_atomic::{AtomicBool, AtomicUsize};

pub use parker::Parker;
pub use parker_pool::ParkerPool;
pub use shared::{Shared, SharedState};
pub use source::{Source, await_on, block_on, poll, yield_now};
pub use strategy::{Deadline, Halt, Spin, Wait, check_deadline};

pub use crate::sync::{WaitQueue, Waiter};

pub(crate) use source::{block_on_unlogged, forward_source};
