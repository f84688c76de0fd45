//! Minimal drivers that receive a message, and omit the response that it requires.

use virtq::vsock::{Address, Cid, Port};
use virtq::wire::console::{Control, MULTIPORT, PortId};
use virtq::wire::vsock::Header;
use virtq::wire::{Features, Le16, mmio};
use virtq::zerocopy::IntoBytes;
use virtq_emu::devices::console::HostPort;
use virtq_emu::{ConsoleDevice, Device, Interface, Machine, Model, Violation, VsockDevice, rules};

use super::Case;
use crate::raw_driver::{Part, RawDriver, Ring};

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::CONSOLE_PORT_OPEN, || Session::with_console_port().replenish(CONTROL_RX).replenish(CONTROL_RX).violations()),
    (rules::CONSOLE_PORT_OPEN, || Session::with_console_port().send(TX, b"text").violations()),
    (rules::VSOCK_TYPE, || Session::with_unknown_type().replenish(RX).violations()),
    (rules::VSOCK_TRANSPORT_RESET, || Session::with_transport_reset(4).replenish(EVENT).violations()),
    (rules::VSOCK_TRANSPORT_RESET, || Session::with_transport_reset(4).send_packet(3, Header::RW).violations()),
    (rules::VSOCK_TRANSPORT_RESET, || Session::with_transport_reset(4).read_cid().send_packet(4, Header::RW).violations()),
    (rules::VSOCK_TRANSPORT_RESET, || Session::with_transport_reset(3).read_cid().send_packet(3, Header::RW).violations()),
    (rules::VSOCK_TRANSPORT_RESET, || Session::with_transport_reset(4).read_cid().send_packet(3, Header::REQUEST).violations()),
];

/// The receive queue of a socket device, or of a console's port 0.
pub const RX: usize = 0;
/// The matching transmit queue.
pub const TX: usize = 1;
/// A socket device's event queue.
pub const EVENT: usize = 2;
/// A console's control receive queue.
pub const CONTROL_RX: usize = 2;
/// A console's control transmit queue.
pub const CONTROL_TX: usize = 3;

const PORT: Port = Port(1);

/// A driver that acts only when it is told to. The device is stepped after each action.
pub struct Session<D: Device> {
    driver: RawDriver<D>,
    rings: Vec<Ring>,
}

impl<D: Device> Session<D> {
    fn start<const N: usize>(device: D, features: Features, queues: [u16; N]) -> Self {
        let driver =
            RawDriver::new(Machine::new(), device, Interface::Mmio, Model::new(Interface::Mmio));
        driver.probe();
        Self { rings: driver.start(Features::VERSION_1 | features, 8, queues).into(), driver }
    }

    fn submit(mut self, queue: usize, part: Part<'_>) -> Self {
        self.driver.submit(&mut self.rings[queue], &[part]);
        self.driver.device.step();
        self
    }

    /// Makes one more receive buffer available on `queue`.
    #[must_use]
    pub fn replenish(self, queue: usize) -> Self {
        self.submit(queue, Part::Writable(64))
    }

    /// Sends `bytes` on `queue`.
    #[must_use]
    pub fn send(self, queue: usize, bytes: &[u8]) -> Self {
        self.submit(queue, Part::Readable(bytes))
    }

    /// Resets the device.
    #[must_use]
    pub fn reset(self) -> Self {
        self.driver.write_mmio(mmio::STATUS, 0);
        self
    }

    /// The device's violations.
    pub fn violations(&self) -> Vec<Violation> {
        self.driver.device.violations()
    }
}

impl Session<ConsoleDevice> {
    /// `DEVICE_ADD` and `CONSOLE_PORT` are in the used ring.
    pub fn with_console_port() -> Self {
        let device = ConsoleDevice::multiport(1).with_port(PortId(0), HostPort::console());
        let session = Self::start(device, MULTIPORT, [0, 1, 2, 3]);
        let session = session.replenish(CONTROL_RX).replenish(CONTROL_RX);
        session.send_control(Control::DEVICE_READY).send_control(Control::PORT_READY)
    }

    /// Sends a control message for port 0, with value 1.
    #[must_use]
    pub fn send_control(self, event: u16) -> Self {
        self.send(CONTROL_TX, Control::new(0, event, true).as_bytes())
    }
}

impl Session<VsockDevice> {
    /// A packet of type 9 is in the used ring.
    pub fn with_unknown_type() -> Self {
        let host = VsockDevice::new();
        let header =
            Header::new(Address::host(PORT), Address { cid: Cid(3), port: PORT }, Header::REQUEST);
        host.inject(Header { type_: Le16::new(9), ..header }.as_bytes());
        Self::start(host, Features::empty(), [0, 1, 2]).replenish(RX)
    }

    /// The guest had a connection, and the event that changes its CID from 3 to `cid` is in the used ring.
    pub fn with_transport_reset(cid: u32) -> Self {
        let host = VsockDevice::new();
        host.listen(PORT);
        let session = Self::start(host.clone(), Features::empty(), [0, 1, 2]);
        let session = session.replenish(RX).replenish(EVENT).send_packet(3, Header::REQUEST);
        host.reset_transport(Cid(cid));
        session.driver.device.step();
        session
    }

    /// Sends a packet with no payload from `cid`, on the one connection's ports.
    #[must_use]
    pub fn send_packet(self, cid: u32, op: u16) -> Self {
        self.send(
            TX,
            Header::new(Address { cid: Cid(cid), port: PORT }, Address::host(PORT), op).as_bytes(),
        )
    }

    /// Reads `guest_cid`.
    #[must_use]
    pub fn read_cid(self) -> Self {
        self.driver.read_mmio(mmio::CONFIG);
        self.driver.device.step();
        self
    }
}
