//! The socket device (§5.10). It has no legacy form, so its packets are little-endian on every
//! interface.

use core::fmt;

use super::{Features, Le16, Le32, Le64, QueueIndex};

/// The device has stream sockets.
pub const STREAM: Features = Features::bit(0);
/// The device has stream sockets only if it offers [`STREAM`].
pub const NO_IMPLIED_STREAM: Features = Features::bit(2);

/// The queue of packets from the device.
pub const RXQ: QueueIndex = QueueIndex(0);
/// The queue of packets from the driver.
pub const TXQ: QueueIndex = QueueIndex(1);
/// The queue of [`Event`]s.
pub const EVENTQ: QueueIndex = QueueIndex(2);

/// A context id: the address of the host or of one guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cid(pub u32);

impl Cid {
    /// The host.
    pub const HOST: Self = Self(2);

    /// The guest with this number, unless the standard reserves it.
    pub fn guest(number: u64) -> Option<Self> {
        u32::try_from(number).ok().filter(|cid| (3..u32::MAX).contains(cid)).map(Self)
    }
}

/// A port's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port(pub u32);

/// One end of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// The host, or a guest.
    pub cid: Cid,
    /// The port number.
    pub port: Port,
}

impl Address {
    /// A port on the host.
    pub const fn host(port: Port) -> Self {
        Self { cid: Cid::HOST, port }
    }
}

impl fmt::Display for Cid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.cid, self.port)
    }
}

crate::wire_struct! {
    /// The device's configuration.
    #[doc(alias = "virtio_vsock_config")]
    #[repr(C, align(8))]
    pub struct Config: size 8, align 8 {
        /// The guest's [`Cid`].
        0 => guest_cid: Le64,
    }

    /// The start of every packet.
    #[doc(alias = "virtio_vsock_hdr")]
    #[repr(C, packed(4))]
    pub struct Header: size 44, align 4 {
        /// The sender's [`Cid`].
        0 => src_cid: Le64,
        /// The receiver's [`Cid`].
        8 => dst_cid: Le64,
        /// The sender's port.
        16 => src_port: Le32,
        /// The receiver's port.
        20 => dst_port: Le32,
        /// The length of the payload.
        24 => len: Le32,
        /// The socket type, such as [`Self::TYPE_STREAM`].
        28 => type_: Le16,
        /// The operation: one of this struct's constants.
        30 => op: Le16,
        /// For [`Self::SHUTDOWN`], the directions that the sender has closed.
        32 => flags: Le32 { RCV = Header::SHUTDOWN_RCV, SEND = Header::SHUTDOWN_SEND },
        /// The size of the sender's receive buffer.
        36 => buf_alloc: Le32,
        /// The total number of bytes that the sender has consumed, wrapping.
        40 => fwd_cnt: Le32,
    }

    /// A message on the event queue.
    #[doc(alias = "virtio_vsock_event")]
    #[repr(C, align(4))]
    pub struct Event: size 4, align 4 {
        /// [`Event::TRANSPORT_RESET`], the only one.
        0 => id: Le32,
    }
}

impl Header {
    /// The [`type_`](Self::type_) of a stream socket.
    pub const TYPE_STREAM: u16 = 1;

    /// Not a valid operation.
    pub const INVALID: u16 = 0;
    /// Requests a connection.
    pub const REQUEST: u16 = 1;
    /// Accepts a connection.
    pub const RESPONSE: u16 = 2;
    /// Refuses or ends a connection.
    #[doc(alias = "VIRTIO_VSOCK_OP_RST")]
    pub const RST: u16 = 3;
    /// Closes one direction or both, permanently.
    pub const SHUTDOWN: u16 = 4;
    /// Carries payload.
    #[doc(alias = "VIRTIO_VSOCK_OP_RW")]
    pub const RW: u16 = 5;
    /// Carries only the sender's [`buf_alloc`](Self::buf_alloc) and [`fwd_cnt`](Self::fwd_cnt).
    pub const CREDIT_UPDATE: u16 = 6;
    /// Requests a [`CREDIT_UPDATE`](Self::CREDIT_UPDATE).
    pub const CREDIT_REQUEST: u16 = 7;

    /// The sender of a shutdown will read no more.
    pub const SHUTDOWN_RCV: u32 = 1;
    /// The sender of a shutdown will write no more.
    pub const SHUTDOWN_SEND: u32 = 2;

    /// A stream's packet, with no payload, flags or credit.
    #[inline]
    pub fn new(source: Address, destination: Address, op: u16) -> Self {
        Self {
            src_cid: Le64::new(source.cid.0.into()),
            dst_cid: Le64::new(destination.cid.0.into()),
            src_port: Le32::new(source.port.0),
            dst_port: Le32::new(destination.port.0),
            type_: Le16::new(Self::TYPE_STREAM),
            op: Le16::new(op),
            ..Self::default()
        }
    }

    /// The source and the destination, unless either has reserved bits set.
    #[inline]
    pub fn addresses(&self) -> Option<(Address, Address)> {
        let address = |cid: Le64, port: Le32| {
            Some(Address { cid: Cid(cid.get().try_into().ok()?), port: Port(port.get()) })
        };
        address(self.src_cid, self.src_port).zip(address(self.dst_cid, self.dst_port))
    }

    /// The reply to this packet if it matches no connection. An `RST` has none.
    pub fn to_rst_reply(&self) -> Option<Self> {
        let (source, destination) = self.addresses().filter(|_| self.op.get() != Self::RST)?;
        Some(Self { type_: self.type_, ..Self::new(destination, source, Self::RST) })
    }
}

impl Event {
    /// Every connection has ended, and the guest's [`Cid`] may have changed, as after a migration.
    pub const TRANSPORT_RESET: u32 = 0;
}
