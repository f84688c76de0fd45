//! Counts interrupts so that each waiting thread observes every one.

use std::sync::{Arc, Weak};

thread_local! {
    /// Identifies the thread. Unlike a `ThreadId`, it also shows when the thread has exited.
    static THREAD_TOKEN: Arc<()> = Arc::new(());
}

/// A single pending flag would let one thread consume the interrupt that another is about to sleep
/// for, so each thread has its own view of the count.
#[derive(Default)]
pub(crate) struct InterruptCounter {
    total: u64,
    /// For each thread, the total when it last took an interrupt.
    taken: Vec<(Weak<()>, u64)>,
}

impl InterruptCounter {
    pub(crate) fn total(&self) -> u64 {
        self.total
    }

    pub(crate) fn add(&mut self, count: u64) {
        self.total = self.total.wrapping_add(count);
    }

    /// Whether an interrupt has come since this last returned `true` on the calling thread.
    pub(crate) fn take_pending(&mut self) -> bool {
        // A thread that is exiting has no token left. A spurious wake-up is harmless.
        let Ok(token) = THREAD_TOKEN.try_with(Arc::downgrade) else { return true };
        if let Some((_, taken)) = self.taken.iter_mut().find(|(thread, _)| thread.ptr_eq(&token)) {
            return std::mem::replace(taken, self.total) != self.total;
        }
        self.taken.retain(|(thread, _)| thread.strong_count() != 0);
        self.taken.push((token, self.total));
        self.total != 0
    }
}
