//! Synchronisation that depends on no other module. [`wait`](crate::wait) exports it.

#[allow(unsafe_code)]
mod wait_queue;

use core::cell::Cell;

use spin::mutex::SpinMutex;
pub use wait_queue::{WaitQueue, Waiter};
