//! The network device (§5.1).

mod checksum;
mod packet;

use core::fmt;

pub use self::checksum::{PartialChecksum, fold_sum, sum_words};
pub use self::packet::{IpPacket, IpProtocol, IpVersion};
use super::{Features, Le16, QueueIndex};

/// The device completes partial checksums.
pub const CSUM: Features = Features::bit(0);
/// The driver accepts frames with a partial or already validated checksum.
pub const GUEST_CSUM: Features = Features::bit(1);
/// [`Config::mtu`] is valid.
pub const MTU: Features = Features::bit(3);
/// [`Config::mac`] is valid.
pub const MAC: Features = Features::bit(5);
/// The driver accepts TCP over IPv4 that has not been segmented.
pub const GUEST_TSO4: Features = Features::bit(7);
/// The driver accepts TCP over IPv6 that has not been segmented.
pub const GUEST_TSO6: Features = Features::bit(8);
/// The driver accepts [`Header::GSO_ECN`].
pub const GUEST_ECN: Features = Features::bit(9);
/// The device segments TCP over IPv4.
pub const HOST_TSO4: Features = Features::bit(11);
/// The device segments TCP over IPv6.
pub const HOST_TSO6: Features = Features::bit(12);
/// The device accepts [`Header::GSO_ECN`].
pub const HOST_ECN: Features = Features::bit(13);
/// A frame may arrive in several buffers.
pub const MRG_RXBUF: Features = Features::bit(15);
/// [`Config::status`] is valid.
pub const STATUS: Features = Features::bit(16);
/// There is a control queue.
pub const CTRL_VQ: Features = Features::bit(17);
/// The control queue sets receive modes and address filters.
pub const CTRL_RX: Features = Features::bit(18);
/// The device filters tagged frames by the VLAN ids that the control queue adds.
pub const CTRL_VLAN: Features = Features::bit(19);
/// The control queue has further receive modes.
pub const CTRL_RX_EXTRA: Features = Features::bit(20);
/// [`Config::max_virtqueue_pairs`] is valid, and the control queue enables further pairs.
pub const MQ: Features = Features::bit(22);
/// The control queue sets the MAC address.
pub const CTRL_MAC_ADDR: Features = Features::bit(23);
/// The control queue sets notification coalescing for one queue.
pub const VQ_NOTF_COAL: Features = Features::bit(52);
/// The control queue sets notification coalescing for all queues.
pub const NOTF_COAL: Features = Features::bit(53);
/// The device has receive-side scaling.
pub const RSS: Features = Features::bit(60);

/// The bit of [`Config::status`] that is set while the link is up.
pub const S_LINK_UP: u16 = 1;

/// The `ack` byte of a command that succeeded.
pub const OK: u8 = 0;
/// The `ack` byte of a command that failed.
pub const ERR: u8 = 1;

/// The length of an Ethernet header, which the MTU does not count.
pub const ETH_HLEN: usize = 14;
/// The length of a VLAN tag.
pub const VLAN_HLEN: usize = 4;
/// The minimum MTU of a device.
pub const ETH_MIN_MTU: u16 = 68;
/// The standard Ethernet MTU.
pub const ETH_DATA_LEN: u16 = 1500;
/// The maximum length of a frame that has not been segmented: the longest IPv6 packet, with a VLAN tag.
pub const MAX_GSO_FRAME_LEN: usize = ETH_HLEN + VLAN_HLEN + 40 + 65535;

crate::wire_struct! {
    /// The header of each frame, on a legacy device without [`MRG_RXBUF`].
    #[doc(alias = "virtio_net_hdr")]
    #[repr(C, align(2))]
    pub struct Header: size 10, align 2 {
        /// The state of the checksum.
        0 => flags: u8 { NEEDS_CSUM = Header::NEEDS_CSUM, DATA_VALID = Header::DATA_VALID },
        /// The type of segmentation offload, or 0 for none.
        1 => gso_type: u8,
        /// The length of the headers that each segment repeats.
        2 => hdr_len: Le16,
        /// The length of each segment's payload.
        4 => gso_size: Le16,
        /// [`PartialChecksum::start`].
        6 => csum_start: Le16,
        /// [`PartialChecksum::offset`].
        8 => csum_offset: Le16,
    }

    /// The header of each frame, on every other device.
    #[doc(alias = "virtio_net_hdr_mrg_rxbuf", alias = "virtio_net_hdr_v1")]
    #[repr(C, align(2))]
    pub struct HeaderMrgRxbuf: size 12, align 2 {
        /// The part that every device has.
        0 => hdr: Header,
        /// The number of buffers in a received frame, with [`MRG_RXBUF`]. The driver sends 0.
        10 => num_buffers: Le16,
    }

    /// The start of a request on the control queue. Its data follows, and then an `ack` byte.
    #[doc(alias = "virtio_net_ctrl_hdr")]
    #[repr(C)]
    pub struct CtrlHeader: size 2, align 1 {
        /// The command class.
        0 => class: u8,
        /// The command within it.
        1 => command: u8,
    }

    /// The device's configuration.
    #[doc(alias = "virtio_net_config")]
    #[repr(C, align(2))]
    pub struct Config: size 12, align 2 {
        /// The MAC address.
        0 => mac: [u8; 6],
        /// Contains [`S_LINK_UP`].
        6 => status: Le16,
        /// The number of pairs of receive and transmit queues.
        8 => max_virtqueue_pairs: Le16,
        /// The maximum payload length of a frame.
        10 => mtu: Le16,
    }
}

impl Header {
    /// The flag of a frame with a [`PartialChecksum`].
    pub const NEEDS_CSUM: u8 = 1;
    /// The flag of a frame whose checksum the device has checked.
    pub const DATA_VALID: u8 = 2;
    /// The `gso_type` of TCP over IPv4.
    pub const GSO_TCPV4: u8 = 1;
    /// The `gso_type` of TCP over IPv6.
    pub const GSO_TCPV6: u8 = 4;
    /// The bit of `gso_type` that is set if the TCP header has the CWR flag.
    pub const GSO_ECN: u8 = 0x80;

    /// The length of the header, in both directions, once `features` are negotiated.
    pub const fn len(features: Features) -> usize {
        if features.intersects(Features::VERSION_1.union(MRG_RXBUF)) {
            size_of::<HeaderMrgRxbuf>()
        } else {
            size_of::<Self>()
        }
    }

    /// A header that requests completion of `partial`, if there is one.
    #[inline]
    pub fn new(partial: Option<PartialChecksum>) -> Self {
        partial.map_or(Self::default(), |PartialChecksum { start, offset }| Self {
            flags: Self::NEEDS_CSUM,
            csum_start: Le16::new(start),
            csum_offset: Le16::new(offset),
            ..Self::default()
        })
    }

    /// The checksum to complete, if [`Self::NEEDS_CSUM`] is set.
    #[inline]
    pub fn partial_checksum(&self) -> Option<PartialChecksum> {
        let (start, offset) = (self.csum_start.get(), self.csum_offset.get());
        (self.flags & Self::NEEDS_CSUM != 0).then_some(PartialChecksum { start, offset })
    }
}

impl IpVersion {
    /// The [`Header::gso_type`] of TCP over this version.
    pub const fn gso_type(self) -> u8 {
        match self {
            Self::V4 => Header::GSO_TCPV4,
            Self::V6 => Header::GSO_TCPV6,
        }
    }

    /// The feature with which the device segments TCP over this version.
    pub const fn host_tso(self) -> Features {
        match self {
            Self::V4 => HOST_TSO4,
            Self::V6 => HOST_TSO6,
        }
    }

    /// The feature with which the driver accepts unsegmented TCP over this version.
    pub const fn guest_tso(self) -> Features {
        match self {
            Self::V4 => GUEST_TSO4,
            Self::V6 => GUEST_TSO6,
        }
    }

    /// The version whose TCP has this `gso_type`, which excludes [`Header::GSO_ECN`].
    #[inline]
    pub const fn from_gso_type(gso_type: u8) -> Option<Self> {
        match gso_type {
            Header::GSO_TCPV4 => Some(Self::V4),
            Header::GSO_TCPV6 => Some(Self::V6),
            _ => None,
        }
    }
}

impl CtrlHeader {
    /// Its data is 1 to receive every frame, or 0.
    pub const RX_PROMISC: Self = Self { class: 0, command: 0 };
    /// Its data is 1 to receive every multicast frame, or 0.
    pub const RX_ALLMULTI: Self = Self { class: 0, command: 1 };
    /// Its data is two tables, unicast and then multicast: each a 32-bit count, and the addresses.
    pub const MAC_TABLE_SET: Self = Self { class: 1, command: 0 };
    /// Its data is an address.
    pub const MAC_ADDR_SET: Self = Self { class: 1, command: 1 };
    /// Its data is a 16-bit VLAN id.
    pub const VLAN_ADD: Self = Self { class: 2, command: 0 };
    /// Its data is a 16-bit VLAN id.
    pub const VLAN_DEL: Self = Self { class: 2, command: 1 };
    /// Its data is a 16-bit count of pairs.
    pub const MQ_VQ_PAIRS_SET: Self = Self { class: 4, command: 0 };

    /// The feature that the command requires, if the standard forbids the command without one.
    pub fn required_feature(self) -> Option<Features> {
        match self {
            Self::RX_PROMISC | Self::RX_ALLMULTI | Self::MAC_TABLE_SET => Some(CTRL_RX),
            Self::MAC_ADDR_SET => Some(CTRL_MAC_ADDR),
            Self::VLAN_ADD | Self::VLAN_DEL => Some(CTRL_VLAN),
            Self::MQ_VQ_PAIRS_SET => Some(MQ),
            // RX_ALLUNI, RX_NOMULTI, RX_NOUNI and RX_NOBCAST.
            Self { class: 0, command: 2..=5 } => Some(CTRL_RX_EXTRA),
            // MQ_RSS_CONFIG.
            Self { class: 4, command: 1 } => Some(RSS),
            // NOTF_COAL_TX_SET and RX_SET, then VQ_SET and VQ_GET.
            Self { class: 6, command: 0..=1 } => Some(NOTF_COAL),
            Self { class: 6, command: 2..=3 } => Some(VQ_NOTF_COAL),
            _ => None,
        }
    }
}

/// The maximum frame length for `mtu`, including a VLAN tag.
pub const fn max_frame_len(mtu: u16) -> usize {
    mtu as usize + ETH_HLEN + VLAN_HLEN
}

/// The receiveq and transmitq of `pair`. The controlq has the index of the receiveq after the last
/// pair.
pub const fn pair_queues(pair: u16) -> [QueueIndex; 2] {
    [QueueIndex(pair << 1), QueueIndex(pair << 1 | 1)]
}

/// An Ethernet address.
///
/// ```
/// let mac = virtq::net::Mac([0x52, 0x54, 0, 0x12, 0x34, 0x56]);
/// assert_eq!(mac.to_string(), "52:54:00:12:34:56");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Whether it is a multicast or broadcast address.
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, rest @ ..] = self.0;
        write!(f, "{first:02x}")?;
        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))
    }
}
