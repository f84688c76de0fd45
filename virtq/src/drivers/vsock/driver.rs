//! Device set-up, connecting and listening.

use core::fmt;

use super::manager::{ConnectionManager, Handle, drain_pending};
use super::options::VsockOptions;
use super::stream::Stream;
use super::table::{SLOT_CHANNEL, Slot};
use crate::device::{Device, Needs, Setup};
use crate::logging::log_errors;
use crate::wire::vsock::{Address, Cid, NO_IMPLIED_STREAM, Port, STREAM};
use crate::{DeviceType, Error, Features, Platform, Transport, Wait};

/// A socket device. A clone is another handle to the same one. The [module](super) has an example.
#[derive(Clone, Debug)]
pub struct Vsock(Handle);

impl Vsock {
    /// Sets a device up with the default [`VsockOptions`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, VsockOptions::new())
    }

    /// As [`new`](Self::new), with [`VsockOptions`] or plain [`Options`](crate::Options).
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: impl Into<VsockOptions>,
    ) -> Result<Self, Error> {
        log_errors!(VSOCK, {
            let (options, features) = (options.into(), STREAM | NO_IMPLIED_STREAM);
            let needs = Needs { device_type: DeviceType::VSOCK, features, queues: 3 };
            // `Shared` requires this.
            let common = options.common.without(Features::EVENT_IDX);
            let setup = Setup::new(transport, platform, needs, common)?;
            if setup.device().features() & features == NO_IMPLIED_STREAM {
                return Err(Error::missing_features(DeviceType::VSOCK, STREAM));
            }
            ConnectionManager::start(setup, &options).map(Self)
        })
    }

    /// The guest's context id. A transport reset may change it.
    pub fn cid(&self) -> Cid {
        self.0.with(|manager| manager.table.cid)
    }

    /// Requests a connection from an ephemeral port, and does not wait. The stream is neither readable
    /// nor writable until it [is connected](Stream::is_connected).
    pub fn start_connect(&self, peer: Address) -> Result<Stream, Error> {
        let slot = self.0.block_on(crate::Spin, |manager| try_connect(manager, peer, false))?;
        Ok(Stream::new(&self.0, slot))
    }

    /// Connects to `peer`, first waiting for a closing connection's slot if no other is free. Some
    /// hosts never reply for a port with no listener, so use a deadline.
    pub fn connect(&self, peer: Address, mut wait: impl Wait) -> Result<Stream, Error> {
        let slot = self.0.block_on(&mut wait, |manager| try_connect(manager, peer, true))?;
        Stream::new(&self.0, slot).wait_connected(wait)
    }

    /// As [`connect`](Self::connect), on any executor. Dropping the future cancels the request.
    pub async fn connect_async(&self, peer: Address) -> Result<Stream, Error> {
        let slot =
            self.0.await_on(SLOT_CHANNEL, |manager| try_connect(manager, peer, true)).await?;
        Stream::new(&self.0, slot).wait_connected_async().await
    }

    /// Listens on `port`. Connections beyond `backlog` unaccepted ones, at least 1, are refused.
    pub fn listen(&self, port: Port, backlog: u16) -> Result<Listener, Error> {
        let index = self.0.with(|manager| manager.table.listen(port, backlog))?;
        Ok(Listener { handle: self.0.clone(), index, port })
    }

    /// Handles received packets for every connection, and sends pending replies.
    pub fn poll(&self) -> Result<(), Error> {
        self.0.with(ConnectionManager::poll)
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.0.device()
    }
}

fn try_connect(
    manager: &mut ConnectionManager,
    peer: Address,
    can_wait: bool,
) -> Result<Option<Slot>, Error> {
    manager.poll()?;
    let slot = manager.table.connect(peer, can_wait)?;
    // A device error persists, so the stream reports it.
    let _ = manager.send_pending();
    Ok(slot)
}

/// A listening port. It survives a transport reset, and dropping it resets unaccepted connections.
///
/// ```
/// use virtq::{Spin, Vsock, vsock::{Cid, Port}};
/// # let (machine, host) = (virtq_emu::Machine::new(), virtq_emu::VsockDevice::new());
/// # let device = machine.attach_mmio(host.clone());
/// # let vsock = Vsock::new(device.transport(), machine.platform())?;
///
/// let mut listener = vsock.listen(Port(22), 4)?;
/// let peer = host.connect(Port(22));
/// let stream = listener.accept(Spin)?;
/// assert_eq!(stream.peer().cid, Cid::HOST);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Listener {
    handle: Handle,
    index: usize,
    port: Port,
}

impl Listener {
    /// Accepts the oldest connection in the backlog, if there is one.
    pub fn try_accept(&mut self) -> Result<Option<Stream>, Error> {
        let slot = self.handle.with(|manager| self.poll_accept(manager))?;
        Ok(slot.map(|slot| Stream::new(&self.handle, slot)))
    }

    /// Waits for a connection.
    pub fn accept(&mut self, wait: impl Wait) -> Result<Stream, Error> {
        let slot = self.handle.block_on(wait, |manager| self.poll_accept(manager))?;
        Ok(Stream::new(&self.handle, slot))
    }

    /// As [`accept`](Self::accept), on any executor. A dropped future has accepted nothing.
    pub async fn accept_async(&mut self) -> Result<Stream, Error> {
        let channel = self.handle.with(|manager| manager.table.listener_channel(self.index));
        let slot = self.handle.await_on(channel, |manager| self.poll_accept(manager)).await?;
        Ok(Stream::new(&self.handle, slot))
    }

    /// The local port.
    pub fn port(&self) -> Port {
        self.port
    }

    fn poll_accept(&self, manager: &mut ConnectionManager) -> Result<Option<Slot>, Error> {
        manager.poll().map(|()| manager.table.accept(self.index))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.handle.with(|manager| manager.table.remove_listener(self.index));
        drain_pending(&self.handle);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener(port {})", self.port)
    }
}
