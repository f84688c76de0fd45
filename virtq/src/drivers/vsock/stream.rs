//! The handles to one connection.

use core::fmt;

use super::connection::{Connection, ConnectionKey};
use super::manager::{ConnectionManager, Handle, drain_pending};
use super::table::{Slot, TX_BUFFER_CHANNEL, input_channel, output_channel};
use crate::drivers::duplex::{self, duplex};
use crate::wire::vsock::{Address, Header, Port};
use crate::{Error, SocketError, Wait, wait};

/// A connection, whose halves can be moved apart. The [module](super) has an example.
///
/// Dropping a half shuts its direction down, so the peer reads all written data and then end of file.
#[derive(Debug)]
pub struct Stream {
    /// The bytes from the peer.
    pub input: Input,
    /// The bytes to the peer.
    pub output: Output,
}

/// The read half of a [`Stream`]. Unread data stays in the connection's own
/// [window](super::VsockOptions::window), so a slow reader loses nothing and blocks no other.
#[derive(Debug)]
pub struct Input(Half<{ Header::SHUTDOWN_RCV }>);

/// The write half of a [`Stream`].
#[derive(Debug)]
pub struct Output(Half<{ Header::SHUTDOWN_SEND }>);

struct Half<const SHUTDOWN_FLAG: u32> {
    handle: Handle,
    slot: Slot,
    key: ConnectionKey,
}

impl Stream {
    pub(super) fn new(handle: &Handle, slot: Slot) -> Self {
        let key = handle.with(|manager| manager.table.connections[slot].key);
        let input = Input(Half { handle: handle.clone(), slot, key });
        Self { input, output: Output(Half { handle: handle.clone(), slot, key }) }
    }

    /// The peer's address.
    pub fn peer(&self) -> Address {
        self.output.0.key.peer
    }

    /// The local port.
    pub fn port(&self) -> Port {
        self.output.0.key.port
    }

    /// Whether the connection was established, even if it has ended since. It fails if it never will be.
    pub fn is_connected(&mut self) -> Result<bool, Error> {
        Ok(self.output.0.handle.with(|manager| self.poll_connect(manager))?.is_some())
    }

    pub(super) fn wait_connected(self, wait: impl Wait) -> Result<Self, Error> {
        self.output.0.handle.block_on(wait, |manager| self.poll_connect(manager)).map(|()| self)
    }

    pub(super) async fn wait_connected_async(self) -> Result<Self, Error> {
        self.output.await_on(|manager| self.poll_connect(manager)).await.map(|()| self)
    }

    /// Shuts both directions down, and waits for the peer to confirm. It succeeds only if the peer has
    /// acknowledged every byte. After a timeout, the connection is reset.
    pub fn close(self, wait: impl Wait) -> Result<(), Error> {
        let result = self.output.0.handle.block_on(wait, |manager| self.poll_close(manager));
        result.or_else(|error| self.reset().and(Err(error)))
    }

    /// As [`close`](Self::close), on any executor. Dropping the future drops the stream.
    pub async fn close_async(self) -> Result<(), Error> {
        self.output.await_on(|manager| self.poll_close(manager)).await
    }

    /// Ends the connection at once. The peer may lose unread data.
    pub fn reset(self) -> Result<(), Error> {
        self.output.0.update(|connection| connection.abort(SocketError::Reset))
    }

    fn poll_connect(&self, manager: &mut ConnectionManager) -> Result<Option<()>, Error> {
        manager.poll()?;
        match manager.table.connections[self.output.0.slot] {
            Connection { is_established: false, error: Some(error), .. } => Err(error.into()),
            Connection { is_established, .. } => Ok(is_established.then_some(())),
        }
    }

    fn poll_close(&self, manager: &mut ConnectionManager) -> Result<Option<()>, Error> {
        // An earlier `RST` must not count as the peer's confirmation.
        manager.poll()?;
        let slot = self.output.0.slot;
        let is_closed = manager.table.connections[slot].poll_close()?;
        manager.table.relink(slot);
        if is_closed { manager.poll_flush(slot) } else { manager.send_pending().map(|()| None) }
    }
}

impl Input {
    /// Reads available data, and returns its length: 0 at end of file, or if `data` is empty.
    ///
    /// A truncated stream returns its remaining data, and then a [`SocketError`].
    #[inline]
    pub fn try_read(&mut self, data: &mut [u8]) -> Result<Option<usize>, Error> {
        self.0.handle.with(|manager| manager.read(self.0.slot, data))
    }

    /// Whether there is data or end of file to read.
    pub fn is_ready(&mut self) -> Result<bool, Error> {
        self.0.handle.with(|manager| {
            let result = manager.poll();
            Ok(manager.table.connections[self.0.slot].is_readable()? || result.map(|()| false)?)
        })
    }

    /// Waits for at least one byte or for end of file, and returns the length read.
    pub fn read(&mut self, data: &mut [u8], wait: impl Wait) -> Result<usize, Error> {
        self.0.handle.block_on(wait, |manager| manager.read(self.0.slot, data))
    }

    /// As [`read`](Self::read), on any executor. A dropped future has read nothing.
    pub async fn read_async(&mut self, data: &mut [u8]) -> Result<usize, Error> {
        let slot = self.0.slot;
        self.0.handle.await_on(input_channel(slot), |manager| manager.read(slot, data)).await
    }

    /// Discards unread data, and tells the peer to send no more.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.0.update(|connection| connection.shutdown(Header::SHUTDOWN_RCV))
    }
}

impl Output {
    /// Sends a prefix of `data` if there is credit and a free buffer, and returns its length, which is
    /// 0 only if `data` is empty.
    #[inline]
    pub fn try_write(&mut self, data: &[u8]) -> Result<Option<usize>, Error> {
        self.0.handle.with(|manager| manager.write(self.0.slot, data))
    }

    /// As [`try_write`](Self::try_write), with no copy. `fill` gets successive buffers and returns the
    /// length that it wrote to each, until that is 0 or the credit or the buffers run out.
    ///
    /// A buffer has its previous contents. `fill` runs under the driver's lock, so it must not use or
    /// drop a handle to the driver.
    ///
    /// ```
    /// # use virtq::{Spin, Vsock, vsock::{Address, Port}};
    /// # let (machine, host) = (virtq_emu::Machine::new(), virtq_emu::VsockDevice::new());
    /// # let device = machine.attach_mmio(host.clone());
    /// # host.listen(Port(1));
    /// # let vsock = Vsock::new(device.transport(), machine.platform())?;
    /// # let mut stream = vsock.connect(Address::host(Port(1)), Spin)?;
    /// let mut numbers = (0..250).cycle().take(10_000);
    /// let sent = stream.output.try_write_with(|packet| {
    ///     packet.iter_mut().zip(&mut numbers).map(|(byte, number)| *byte = number).count()
    /// })?;
    /// assert_eq!(sent, Some(10_000));
    /// # Ok::<(), virtq::Error>(())
    /// ```
    #[inline(always)]
    pub fn try_write_with(
        &mut self,
        fill: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<Option<usize>, Error> {
        self.0.handle.with(|manager| manager.send(self.0.slot, usize::MAX, fill))
    }

    /// Whether the next [`try_write`](Self::try_write) or [`write`](Self::write) accepts data at once,
    /// whatever other connections send first.
    pub fn is_ready(&mut self) -> Result<bool, Error> {
        self.0.handle.with(|manager| {
            let is_writable = manager.poll_writable(self.0.slot)? != 0;
            let connection = &mut manager.table.connections[self.0.slot];
            connection.is_write_promised |= is_writable;
            Ok(connection.is_write_promised)
        })
    }

    /// Whether the device has taken all written data and any shutdown. The peer may not have read it.
    pub fn is_flushed(&mut self) -> Result<bool, Error> {
        Ok(self.0.handle.with(|manager| manager.poll_flush(self.0.slot))?.is_some())
    }

    /// Waits until it can send a prefix of `data`, and returns its length. A timeout sends nothing.
    pub fn write(&mut self, data: &[u8], wait: impl Wait) -> Result<usize, Error> {
        self.0.handle.block_on(wait, |manager| manager.write(self.0.slot, data))
    }

    /// Waits until it [is flushed](Self::is_flushed).
    pub fn flush(&mut self, wait: impl Wait) -> Result<(), Error> {
        self.0.handle.block_on(wait, |manager| manager.poll_flush(self.0.slot))
    }

    /// As [`write`](Self::write), on any executor. Tasks get buffers in FIFO order, and a dropped
    /// future has sent nothing.
    pub async fn write_async(&mut self, data: &[u8]) -> Result<usize, Error> {
        let slot = self.0.slot;
        let has_credit =
            |manager: &ConnectionManager| manager.table.connections[slot].credit() != Ok(0);
        loop {
            // A task with no credit leaves the queue for buffers, so that it blocks no other.
            let sent_len = self.0.handle.await_on(TX_BUFFER_CHANNEL, |manager| {
                let sent_len = manager.write(slot, data)?;
                Ok((sent_len.is_some() || !has_credit(manager)).then_some(sent_len))
            });
            if let Some(len) = sent_len.await? {
                return Ok(len);
            }
            self.await_on(|manager| {
                manager.poll_writable(slot).map(|_| has_credit(manager).then_some(()))
            })
            .await?;
            wait::yield_now().await;
        }
    }

    /// As [`flush`](Self::flush), on any executor.
    pub async fn flush_async(&mut self) -> Result<(), Error> {
        self.await_on(|manager| manager.poll_flush(self.0.slot)).await
    }

    /// Sends end of file. The other direction stays open.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.0.update(|connection| connection.shutdown(Header::SHUTDOWN_SEND))
    }

    fn await_on(
        &self,
        attempt: impl FnMut(&mut ConnectionManager) -> Result<Option<()>, Error>,
    ) -> impl Future<Output = Result<(), Error>> {
        self.0.handle.await_on(output_channel(self.0.slot), attempt)
    }
}

duplex!(Stream);

impl<const SHUTDOWN_FLAG: u32> Half<SHUTDOWN_FLAG> {
    fn update(&self, change: impl FnOnce(&mut Connection)) -> Result<(), Error> {
        self.handle.with(|manager| {
            manager.table.update(self.slot, change);
            manager.send_pending()
        })
    }
}

impl<const SHUTDOWN_FLAG: u32> Drop for Half<SHUTDOWN_FLAG> {
    fn drop(&mut self) {
        self.handle.with(|manager| manager.table.release_half(self.slot, SHUTDOWN_FLAG));
        drain_pending(&self.handle);
    }
}

impl<const SHUTDOWN_FLAG: u32> fmt::Debug for Half<SHUTDOWN_FLAG> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} to {}", self.key.port, self.key.peer)
    }
}
