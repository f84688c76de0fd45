//! Lets threads sleep until an interrupt. Raising one takes no lock and makes no system call unless a
//! thread is waiting.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use portable_atomic::AtomicU64;

use super::interrupt_counter::InterruptCounter;

/// Ignores poisoning: a panic in a device model must not also break the reset that follows it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `raise` writes `total` and reads `waiter_count`, and `wait` does the reverse. All four accesses are
/// `SeqCst`, so the waiter sees the interrupt, or `raise` sees the waiter.
#[derive(Default)]
pub(super) struct InterruptLine {
    total: AtomicU64,
    waiter_count: AtomicUsize,
    counter: Mutex<InterruptCounter>,
    condition: Condvar,
}

impl InterruptLine {
    pub(super) fn total(&self) -> u64 {
        self.total.load(SeqCst)
    }

    pub(super) fn raise(&self) {
        self.total.fetch_add(1, SeqCst);
        if self.waiter_count.load(SeqCst) != 0 {
            // A waiter holds the lock from its read of `total` until it sleeps.
            drop(lock(&self.counter));
            self.condition.notify_all();
        }
    }

    /// Whether an interrupt was raised since this last returned `true` on the calling thread. It
    /// waits up to `timeout` for one.
    pub(super) fn wait(&self, timeout: Duration) -> bool {
        let is_idle = |counter: &mut InterruptCounter| {
            counter.add(self.total().wrapping_sub(counter.total()));
            !counter.take_pending()
        };
        if timeout.is_zero() {
            return !is_idle(&mut lock(&self.counter));
        }
        self.waiter_count.fetch_add(1, SeqCst);
        let result = self.condition.wait_timeout_while(lock(&self.counter), timeout, is_idle);
        self.waiter_count.fetch_sub(1, SeqCst);
        !result.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}
