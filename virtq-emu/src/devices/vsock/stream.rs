//! A test's end of one connection.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;

use virtq::wire::vsock::{Header, Port};

use super::connection::{Connection, SEND_CAPACITY, SHUTDOWN_BOTH};
use super::host::{ConnectionId, SharedHost};

/// The host's end of a connection, which acts as a non-blocking socket does.
///
/// A call that needs the driver returns [`ErrorKind::WouldBlock`]. So does `flush`, until the driver
/// has received every byte. Dropping it closes the connection, after those bytes.
/// [`VsockDevice`](crate::VsockDevice) has an example.
#[derive(Debug)]
pub struct HostStream {
    host: SharedHost,
    id: ConnectionId,
}

impl HostStream {
    /// The maximum number of bytes that wait for the guest's credit.
    pub const CAPACITY: usize = SEND_CAPACITY;

    pub(super) fn new(host: &SharedHost, id: ConnectionId) -> Self {
        Self { host: host.clone(), id }
    }

    /// The host's port, and the guest's.
    pub fn ports(&self) -> (Port, Port) {
        self.update(|connection| connection.ports)
    }

    /// Closes one direction, or both.
    pub fn shutdown(&self, how: Shutdown) {
        self.update(|connection| {
            connection.shutdown(match how {
                Shutdown::Read => Header::SHUTDOWN_RCV,
                Shutdown::Write => Header::SHUTDOWN_SEND,
                Shutdown::Both => SHUTDOWN_BOTH,
            })
        });
    }

    /// Ends the connection at once. Bytes that the driver has not received are lost.
    pub fn reset(self) {
        self.update(|connection| connection.abort(ErrorKind::ConnectionReset));
    }

    /// Whether either side has reset it, which is also how a clean close ends.
    pub fn is_closed(&self) -> bool {
        self.update(|connection| connection.is_closed())
    }

    fn update<T>(&self, action: impl FnOnce(&mut Connection) -> T) -> T {
        let mut host = self.host.lock();
        let value = host.update(self.id, action);
        // Waking a parked thread is a system call, which most reads do not need.
        if host.has_queued_connections() {
            host.wake_device();
        }
        value
    }
}

impl Read for HostStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.update(|connection| connection.read(bytes))
    }
}

impl Write for HostStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(|connection| connection.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.update(|connection| connection.flush())
    }
}

impl Drop for HostStream {
    fn drop(&mut self) {
        self.update(|connection| {
            connection.shutdown(SHUTDOWN_BOTH);
            connection.is_dropped = true;
        });
    }
}
