//! A socket on which every operation has a timeout.

use std::fs;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use vhost::vhost_user::message::{FrontendReq, VhostUserHeaderFlag};
use vhost::vhost_user::{Error as ProtocolError, Frontend};
use zerocopy::IntoBytes;

use super::error::RemoteError;
use super::watchdog::Watchdog;
use crate::state::lock;

/// A message that carries a ring's descriptor has eight bits for its index.
pub(super) const MAX_QUEUES: u16 = 256;

const VERSION: u32 = 1;

pub(super) struct Socket {
    frontend: Mutex<Frontend>,
    stream: Arc<UnixStream>,
    watchdog: Watchdog,
    pub(super) timeout: Duration,
    /// The first failure, which ended the connection.
    failure: OnceLock<RemoteError>,
}

impl Socket {
    pub(super) fn connect(path: &Path, timeout: Duration) -> Result<Self, RemoteError> {
        let stream = connect_with_timeout(path, timeout).map_err(|errno| {
            let is_socket =
                fs::metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
            let cause = match errno {
                Errno::NOENT => {
                    "there is no such socket; check that the back end listens at that path".into()
                }
                Errno::CONNREFUSED if is_socket => "no back end is listening on it".into(),
                Errno::CONNREFUSED => "it is not a socket".into(),
                Errno::AGAIN => return RemoteError::Timeout { message: "a connection", timeout },
                Errno::NAMETOOLONG => "a socket's path has at most 108 bytes".into(),
                other => other.to_string(),
            };
            RemoteError::Connect { path: path.into(), cause }
        })?;
        let frontend_stream = stream.try_clone().map_err(RemoteError::host)?;
        let frontend = Mutex::new(Frontend::from_stream(frontend_stream, MAX_QUEUES.into()));
        let stream = Arc::new(stream);
        let watchdog = Watchdog::spawn(&stream, timeout).map_err(RemoteError::host)?;
        Ok(Self { frontend, stream, watchdog, timeout, failure: OnceLock::new() })
    }

    /// Runs `exchange`, which sends `message` and reads its reply. Any failure ends the connection.
    pub(super) fn send<T>(
        &self,
        message: &'static str,
        exchange: impl FnOnce(&mut Frontend) -> vhost::Result<T>,
    ) -> Result<T, RemoteError> {
        let mut frontend = lock(&self.frontend);
        self.check_cached_failure()?;
        let reply = match self.watchdog.run_exchange(|| exchange(&mut frontend)) {
            Some(reply) => reply.map_err(|error| convert_error(message, error)),
            None => Err(RemoteError::Timeout { message, timeout: self.timeout }),
        };
        reply.map_err(|error| self.fail(error))
    }

    pub(super) fn clear_header_flags(&self) {
        lock(&self.frontend).set_hdr_flags(VhostUserHeaderFlag::empty());
    }

    /// `vhost` sends only 16 bits of a base, and a packed ring's used position is in the upper 16.
    pub(super) fn send_base(&self, queue: u16, base: u32) -> Result<(), RemoteError> {
        let words = [FrontendReq::SET_VRING_BASE.into(), VERSION, 8, queue.into(), base];
        self.send("SET_VRING_BASE", |_| self.write_message(words.as_bytes()))
    }

    /// The first `len` bytes of the configuration. Some back ends ignore any other offset.
    ///
    /// `vhost` would wait for `len` bytes even after the header of an error reply, which has none.
    pub(super) fn read_config(&self, len: usize) -> Result<Vec<u8>, RemoteError> {
        /// The offset, the length and the flags, which precede the bytes.
        const FIELDS_LEN: usize = size_of::<[u32; 3]>();
        let (request, payload_len) = (FrontendReq::GET_CONFIG.into(), FIELDS_LEN + len);
        let words = [request, VERSION, payload_len as u32, 0, len as u32, 0];
        let read = |bytes: &mut [u8]| {
            (&*self.stream)
                .read_exact(bytes)
                .map_err(|_| vhost::Error::from(ProtocolError::Disconnected))
        };
        self.send("GET_CONFIG", |_| {
            self.write_message(&[words.as_bytes(), &vec![0; len]].concat())?;
            let mut header = [0u32; 3];
            read(header.as_mut_bytes())?;
            let reply_flags = VERSION | VhostUserHeaderFlag::REPLY.bits();
            let flags = header[1] & !VhostUserHeaderFlag::NEED_REPLY.bits();
            match header[2] as usize {
                _ if (header[0], flags) != (request, reply_flags) => {}
                // The protocol's error reply, and the `vhost` crate's.
                0 | FIELDS_LEN => return Err(ProtocolError::BackendInternalError.into()),
                reply_len if reply_len == payload_len => {
                    let mut payload = vec![0; payload_len];
                    read(&mut payload)?;
                    if payload.starts_with([0, len as u32].as_bytes()) {
                        return Ok(payload.split_off(FIELDS_LEN));
                    }
                }
                _ => {}
            }
            Err(ProtocolError::InvalidMessage.into())
        })
    }

    fn write_message(&self, message: &[u8]) -> vhost::Result<()> {
        match retry_on_intr(|| net::send(self, message, SendFlags::NOSIGNAL)) {
            Ok(len) if len == message.len() => Ok(()),
            _ => Err(ProtocolError::Disconnected.into()),
        }
    }

    /// Ends the connection, and returns its first failure.
    pub(super) fn fail(&self, error: RemoteError) -> RemoteError {
        let first = self.failure.get_or_init(|| error).clone();
        // It may be down already.
        let _ = self.stream.shutdown(Shutdown::Both);
        first
    }

    /// Returns the recorded failure, with no system call.
    pub(super) fn check_cached_failure(&self) -> Result<(), RemoteError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// `UnixStream::connect` would block forever on a listener whose backlog is full.
pub(super) fn connect_with_timeout(path: &Path, timeout: Duration) -> Result<UnixStream, Errno> {
    let address = SocketAddrUnix::new(path)?;
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
    retry_on_intr(|| net::connect(&socket, &address))?;
    Ok(socket.into())
}

fn convert_error(message: &'static str, error: vhost::Error) -> RemoteError {
    match error {
        vhost::Error::VhostUserProtocol(error) => match error {
            ProtocolError::Disconnected
            | ProtocolError::PartialMessage
            | ProtocolError::SocketBroken(_) => RemoteError::Closed,
            ProtocolError::BackendInternalError => RemoteError::Refused(message),
            ProtocolError::SocketError(error) => RemoteError::host(error),
            _ => RemoteError::InvalidReply(message),
        },
        other => RemoteError::host(other),
    }
}
