//! Wakes a server's thread from another thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;
use std::task::Wake;

use super::notifier::Notifier;

/// An eventfd that is written once between two [`clear`](Self::clear)s, however often it is woken.
pub(super) struct ThreadWaker {
    notifier: Notifier,
    is_pending: AtomicBool,
}

impl ThreadWaker {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { notifier: Notifier::new()?, is_pending: AtomicBool::new(false) }))
    }

    /// Consumes a wake-up. The caller then sees what was written before any earlier wake-up.
    pub(super) fn clear(&self) -> io::Result<()> {
        self.notifier.clear()?;
        // After the read, so that a wake-up in between cannot leave the flag set with no signal. It is
        // a swap in order to acquire from a waker that found the flag set.
        self.is_pending.swap(false, AcqRel);
        Ok(())
    }
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_pending.swap(true, AcqRel) {
            self.notifier.signal();
        }
    }
}

impl AsFd for ThreadWaker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}
