//! An eventfd that both `vhost` and `rustix` accept.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::RemoteError;

pub(super) struct SharedEventFd(pub(super) EventFd);

impl SharedEventFd {
    pub(super) fn new() -> Result<Self, RemoteError> {
        EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).map(Self).map_err(RemoteError::host)
    }

    pub(super) fn signal(&self) {
        // It fails only if the count is full, and then it is already signalled.
        let _ = self.0.write(1);
    }

    /// Returns the counter, and clears it.
    pub(super) fn take_count(&self) -> u64 {
        self.0.read().unwrap_or(0)
    }
}

impl AsFd for SharedEventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the `EventFd` keeps its descriptor open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }
    }
}
