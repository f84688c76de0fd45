//! The descriptors that carry kicks, calls and errors.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{FileType, fstat};

/// An eventfd, a pipe or a socket. The front end shares its flags, so it cannot be made
/// non-blocking: each use first polls for whether it would block.
#[derive(Debug)]
pub(super) struct Notifier(File);

impl Notifier {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    /// Refuses a file or a device, which would be ready forever, and which a signal would change.
    pub(super) fn adopt(file: File) -> io::Result<Self> {
        match FileType::from_raw_mode(fstat(&file)?.st_mode) {
            FileType::Unknown | FileType::Fifo | FileType::Socket => Ok(Self(file)),
            _ => Err(io::Error::other("its descriptor is a file or a device, not an eventfd")),
        }
    }

    /// A full descriptor is already signalled, and a closed one has no reader.
    pub(super) fn signal(&self) {
        if self.is_ready(PollFlags::OUT) {
            let _ = (&self.0).write(&1u64.to_ne_bytes());
        }
    }

    /// Consumes a pending signal. It fails if the other end is closed.
    pub(super) fn clear(&self) -> io::Result<()> {
        if !self.is_ready(PollFlags::IN) {
            return Ok(());
        }
        match (&self.0).read(&mut [0; 8]) {
            Ok(0) => Err(io::Error::other("its other end is closed")),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    fn is_ready(&self, flags: PollFlags) -> bool {
        let poll_once = || poll(&mut [PollFd::new(&self.0, flags)], Some(&Timespec::default()));
        rustix::io::retry_on_intr(poll_once) == Ok(1)
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
