//! Advisory locks on an image.
//!
//! QEMU locks byte 100 + N of an image to hold permission N, and byte 200 + N to deny it to
//! others. Other programs lock the whole file, with `fcntl` or with `flock`.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use super::storage::{Access, ImageError};

const PERMISSION_BASE: i64 = 100;
const DENIAL_BASE: i64 = 200;

const READ: i64 = 0;
const WRITE: i64 = 1;
const RESIZE: i64 = 3;

/// Takes an exclusive lock for a writer, and a shared one for a reader.
pub(super) fn lock_image(file: &File, access: Access) -> Result<(), ImageError> {
    let result = match access {
        Access::ReadWrite => file.try_lock().and_then(|()| lock_range(file, libc::F_WRLCK, 0, 0)),
        Access::ReadOnly => file.try_lock_shared().and_then(|()| lock_for_reading(file)),
    };
    result.map_err(|error| match error {
        TryLockError::WouldBlock => ImageError::Locked,
        TryLockError::Error(error) => error.into(),
    })
}

fn lock_for_reading(file: &File) -> Result<(), TryLockError> {
    for byte in [PERMISSION_BASE + READ, DENIAL_BASE + WRITE, DENIAL_BASE + RESIZE] {
        lock_range(file, libc::F_RDLCK, byte, 1)?;
    }
    for byte in [DENIAL_BASE + READ, PERMISSION_BASE + WRITE, PERMISSION_BASE + RESIZE] {
        if call_fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)? != libc::F_UNLCK {
            return Err(TryLockError::WouldBlock);
        }
    }
    Ok(())
}

/// A length of 0 extends to the end of the file.
fn lock_range(file: &File, lock_type: i32, start: i64, len: i64) -> Result<(), TryLockError> {
    call_fcntl(file, libc::F_OFD_SETLK, lock_type, start, len).map(drop)
}

/// Returns the type of the conflicting lock, for `F_OFD_GETLK`.
fn call_fcntl(
    file: &File,
    command: i32,
    lock_type: i32,
    start: i64,
    len: i64,
) -> Result<i32, TryLockError> {
    let mut lock = libc::flock {
        l_type: lock_type as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: start,
        l_len: len,
        l_pid: 0,
    };
    #[allow(unsafe_code)]
    // SAFETY: the file is open, and both commands take a pointer to one `flock`.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    match io::Error::last_os_error() {
        _ if status != -1 => Ok(lock.l_type.into()),
        error if error.kind() == ErrorKind::WouldBlock => Err(TryLockError::WouldBlock),
        error => Err(TryLockError::Error(error)),
    }
}
