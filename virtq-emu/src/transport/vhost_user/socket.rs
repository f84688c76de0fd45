//! The socket that front ends connect to.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, fchmod};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// A listening socket that only its owner can connect to. Dropping it removes its file.
#[derive(Debug)]
pub struct Socket {
    pub(super) listener: UnixListener,
    path: PathBuf,
    identity: (u64, u64),
}

impl Socket {
    /// The maximum length of a socket's path.
    pub const MAX_PATH_LEN: usize = 107;

    /// Listens at `path`. It replaces a socket that nothing has open, but no other file.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        let (path, absolute) = (path.as_ref(), std::path::absolute(&path)?);
        let (len, max_len) = (path.as_os_str().len(), Self::MAX_PATH_LEN);
        if len > max_len {
            let reason = format!("the path has {len} bytes, and a socket's can have {max_len}");
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        remove_stale_socket(path)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // Linux gives the file the socket's own mode, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        net::listen(&socket, 16)?;
        Ok(Self { listener: socket.into(), path: absolute, identity: read_identity(path)? })
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if read_identity(&self.path).is_ok_and(|identity| identity == self.identity) {
            // If it stays, the next server replaces it.
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn read_identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

fn remove_stale_socket(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
        Ok(metadata) if metadata.file_type().is_socket() => {}
        Ok(_) => {
            let reason = "it exists already, and is not a socket";
            return Err(io::Error::new(ErrorKind::AlreadyExists, reason));
        }
    }
    // A live stream socket refuses a datagram for its type, and its owner sees no connection.
    match UnixDatagram::unbound()?.connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.raw_os_error() != Some(libc::EPROTOTYPE) => Err(error),
        _ => Err(io::Error::new(ErrorKind::AddrInUse, "another program is listening there")),
    }
}
