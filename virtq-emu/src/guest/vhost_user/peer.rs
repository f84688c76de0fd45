//! The process at the other end of a socket.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::Pid;

/// Returns the process that called `listen`, or `None` if it is in another PID namespace.
///
/// The kernel reports 0 for that, which `rustix`'s wrapper would store in a nonzero type.
pub(super) fn read_peer_pid(socket: BorrowedFd<'_>) -> Option<Pid> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&credentials) as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), (&raw mut credentials).cast());
    // SAFETY: `value` points to `len` writable bytes, for which any contents are valid.
    unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) };
    // A failed call leaves it 0.
    Pid::from_raw(credentials.pid)
}
