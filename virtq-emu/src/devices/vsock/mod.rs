//! A socket device, with a test as the host (§5.10).

mod checker;
mod connection;
mod host;
mod stream;

use std::task::Waker;

use virtq::wire::vsock::{self, Cid, Config, Event, Header, Port};
use virtq::wire::{ByteOrder, DeviceType, Features, Le32, Le64, QueueIndex};
use zerocopy::IntoBytes;

use self::host::{Host, SharedHost};
pub use self::stream::HostStream;
use super::{Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation};

/// A socket device, and the host behind it. A clone is another handle to the same one, so a test
/// attaches one and keeps one.
///
/// ```
/// use std::io::Write;
/// use virtq::{Spin, Vsock, vsock::Port};
/// use virtq_emu::{Machine, VsockDevice};
///
/// let (machine, host) = (Machine::new(), VsockDevice::new());
/// let device = machine.attach_mmio(host.clone());
/// let vsock = Vsock::new(device.transport(), machine.platform())?;
/// let mut listener = vsock.listen(Port(80), 1)?;
///
/// host.connect(Port(80)).write_all(b"bye")?;
/// let (mut stream, mut bytes) = (listener.accept(Spin)?, [0; 8]);
/// assert_eq!(stream.input.read(&mut bytes, Spin)?, 3);
/// assert_eq!(stream.input.read(&mut bytes, Spin)?, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct VsockDevice(SharedHost);

impl VsockDevice {
    /// The maximum number of connections that wait for [`accept`](Self::accept) on one port. More are refused.
    pub const BACKLOG: usize = host::BACKLOG;

    /// A device whose guest has CID 3, and whose connections hold 64 KiB each way.
    pub fn new() -> Self {
        Self(SharedHost::new(Cid(3), 64 << 10))
    }

    /// Sets how many unread bytes each later connection can hold from the guest.
    #[must_use]
    pub fn with_buf_alloc(self, bytes: u32) -> Self {
        self.update_host(|host| host.buf_alloc = bytes);
        self
    }

    /// Accepts the guest's connections to `port`.
    pub fn listen(&self, port: Port) {
        self.update_host(|host| _ = host.backlogs.entry(port).or_default());
    }

    /// The oldest connection that the guest has made to `port`, if one waits.
    pub fn accept(&self, port: Port) -> Option<HostStream> {
        self.update_host(|host| host.accept(port)).map(|id| HostStream::new(&self.0, id))
    }

    /// Requests a connection to the guest's `port`, once a driver is running. The stream can be written
    /// at once, and a refusal is returned as its error.
    pub fn connect(&self, port: Port) -> HostStream {
        HostStream::new(&self.0, self.update_host(|host| host.connect(port)))
    }

    /// Resets every connection, sets the guest's CID to `cid`, and notifies the driver, as a migration
    /// does. A driver ignores packets for the new CID until it has read it.
    pub fn reset_transport(&self, cid: Cid) {
        self.update_host(|host| host.reset_transport(cid));
    }

    /// Stops reading the driver's packets, so that its transmit queue fills, or resumes.
    pub fn pause_transmit(&self, is_paused: bool) {
        self.update_host(|host| host.is_paused = is_paused);
    }

    /// Sends `packet` unchecked, ahead of all others, for testing how a driver handles an invalid one.
    pub fn inject(&self, packet: impl Into<Vec<u8>>) {
        self.update_host(|host| host.injected.push_back(packet.into()));
    }

    /// Takes the headers of the driver's packets that were for no connection and got no reply: the
    /// first [`BACKLOG`](Self::BACKLOG) since the last call.
    pub fn take_unmatched_packets(&self) -> Vec<Header> {
        self.update_host(|host| std::mem::take(&mut host.unmatched_packets))
    }

    /// Runs `action` on the host, and wakes the device to act on any change.
    fn update_host<T>(&self, action: impl FnOnce(&mut Host) -> T) -> T {
        let mut host = self.0.lock();
        host.wake_device();
        action(&mut host)
    }

    fn build_config(&self, order: ByteOrder) -> Config {
        order.convert(Config { guest_cid: Le64::new(self.0.lock().cid.0.into()) })
    }
}

impl Default for VsockDevice {
    fn default() -> Self {
        Self::new()
    }
}

/// Checks that a buffer has the direction of its queue, and at least `min_len` bytes.
fn check_buffer(chain: &Chain<'_>, queue: QueueIndex, min_len: usize) -> Result<(), Violation> {
    let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
    let (len, opposite_len, direction) = match queue {
        vsock::TXQ => (readable, writable, "readable"),
        _ => (writable, readable, "writable"),
    };
    if opposite_len == 0 && len >= min_len as u64 {
        return Ok(());
    }
    let message = format!("a buffer has {readable} readable bytes and {writable} writable ones");
    Err(Violation::new(rules::VSOCK_BUFFERS, message).with_hint(format!(
        "this queue's buffers are all {direction}, with at least {min_len} bytes"
    )))
}

impl Device for VsockDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::VSOCK
    }

    fn features(&self) -> Features {
        vsock::STREAM | vsock::NO_IMPLIED_STREAM
    }

    fn queue_count(&self) -> u16 {
        3
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        queue == vsock::RXQ
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        self.build_config(order).as_bytes().to_vec()
    }

    fn config_equals(&self, bytes: &[u8], order: ByteOrder) -> bool {
        self.build_config(order).as_bytes() == bytes
    }

    fn check_config_read(&mut self, _: usize, _: usize) -> Result<(), Violation> {
        self.0.lock().checker.record_cid_read();
        Ok(())
    }

    fn list_overdue_responses(&self) -> Vec<Violation> {
        self.0.lock().checker.list_overdue_responses()
    }

    fn attach(&mut self, waker: Waker) {
        self.0.lock().waker = Some(waker);
    }

    fn reset(&mut self) {
        self.0.lock().reset();
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        // One lock for up to a batch from each queue.
        let mut host = self.0.lock();
        if std::mem::take(&mut host.is_config_stale) {
            queues.update_config();
        }
        queues.serve(vsock::EVENTQ, |chain| {
            check_buffer(chain, vsock::EVENTQ, size_of::<Event>())?;
            if !host.take_event() {
                return Ok(Outcome::Later);
            }
            chain.writer.write(Event { id: Le32::new(Event::TRANSPORT_RESET) }.as_bytes());
            Ok(Outcome::Done)
        })?;
        host.checker.update_event(queues);
        queues.serve(vsock::TXQ, |chain| {
            check_buffer(chain, vsock::TXQ, size_of::<Header>())?;
            Ok(host.drain_transmit_buffer(chain))
        })?;
        queues.serve(vsock::RXQ, |chain| {
            check_buffer(chain, vsock::RXQ, size_of::<Header>() + 1)?;
            Ok(host.fill_receive_buffer(chain))
        })?;
        host.checker.update_awaited_resets(queues);
        Ok(())
    }
}
