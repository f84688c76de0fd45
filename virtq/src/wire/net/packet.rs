//! The IP and TCP header fields that checksum and segmentation offload refer to.

use super::checksum::{PartialChecksum, fold_sum, sum_words};

const PROTOCOL_TCP: u8 = 6;
const PROTOCOL_UDP: u8 = 17;
const IPV6_HOP_BY_HOP: u8 = 0;
const IPV6_ROUTING: u8 = 43;
const IPV6_FRAGMENT: u8 = 44;
const IPV6_DESTINATION_OPTIONS: u8 = 60;

/// The version of an [`IpPacket`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpVersion {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// A transport protocol whose checksum can be offloaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IpProtocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// The location of an IP packet and its payload in an Ethernet frame.
///
/// ```
/// use virtq::wire::net::{IpPacket, IpProtocol, PartialChecksum};
///
/// let mut frame = [0; 60];
/// frame[12..24].copy_from_slice(&[0x08, 0x00, 0x45, 0, 0, 28, 0, 0, 0, 0, 64, 17]);
/// let packet = IpPacket::parse(&frame).unwrap();
/// assert_eq!((packet.protocol, packet.payload_start, packet.end), (Some(IpProtocol::Udp), 34, 42));
/// assert_eq!(packet.checksum_field(), Some(PartialChecksum { start: 34, offset: 6 }));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpPacket {
    /// The version that the EtherType gives.
    pub version: IpVersion,
    /// The payload's protocol, or `None` if it is neither TCP nor UDP.
    pub protocol: Option<IpProtocol>,
    /// The offset of the IP header.
    pub start: usize,
    /// The offset after the IP header, its options and its extension headers.
    pub payload_start: usize,
    /// The offset after the packet. Any bytes from there on are padding.
    pub end: usize,
    is_fragment: bool,
    /// The sum of the pseudo-header's addresses. `None` if a routing header has the destination.
    address_sum: Option<u16>,
}

impl IpPacket {
    /// The version and the offset of the IP header, after at most two VLAN tags. `None` means that
    /// `frame` has another EtherType.
    pub fn find_header(frame: &[u8]) -> Option<(IpVersion, usize)> {
        for offset in [12, 16, 20] {
            match read_u16(frame, offset)? {
                0x0800 => return Some((IpVersion::V4, offset + 2)),
                0x86dd => return Some((IpVersion::V6, offset + 2)),
                0x8100 | 0x88a8 => {}
                _ => break,
            }
        }
        None
    }

    /// `None` means that `frame` has another EtherType, or that its IP headers are invalid.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let packet = match Self::find_header(frame)? {
            (IpVersion::V4, start) => Self::parse_ipv4(frame, start)?,
            (IpVersion::V6, start) => Self::parse_ipv6(frame, start)?,
        };
        (packet.payload_start <= packet.end && packet.end <= frame.len()).then_some(packet)
    }

    /// The length of the payload, which includes the transport header.
    pub fn payload_len(&self) -> usize {
        self.end.saturating_sub(self.payload_start)
    }

    /// The location of the TCP or UDP checksum. `None` for another protocol, a truncated transport
    /// header or a fragment.
    pub fn checksum_field(&self) -> Option<PartialChecksum> {
        let (offset, header_len) = match self.protocol? {
            IpProtocol::Tcp => (16, 20),
            IpProtocol::Udp => (6, 8),
        };
        let start = u16::try_from(self.payload_start).ok()?;
        (!self.is_fragment && self.payload_len() >= header_len)
            .then_some(PartialChecksum { start, offset })
    }

    /// The sum of the TCP or UDP pseudo-header, which a partial checksum's field holds. `None` for
    /// another protocol, or if an IPv6 routing header has segments left.
    pub fn sum_pseudo_header(&self) -> Option<u16> {
        let protocol = match self.protocol? {
            IpProtocol::Tcp => PROTOCOL_TCP,
            IpProtocol::Udp => PROTOCOL_UDP,
        };
        let len = self.payload_len() as u64;
        Some(fold_sum(u64::from(self.address_sum?) + u64::from(protocol) + len))
    }

    /// Makes the TCP or UDP checksum in `frame` a partial one, and returns its location.
    pub fn prepare_checksum(&self, frame: &mut [u8]) -> Option<PartialChecksum> {
        let field = self.checksum_field()?;
        field.write(frame, self.sum_pseudo_header()?).map(|()| field)
    }

    /// Whether the TCP or UDP checksum in `frame` is correct. UDP over IPv4 may omit it.
    pub fn has_valid_checksum(&self, frame: &[u8]) -> bool {
        let verify = || {
            let field = self.checksum_field()?.read(frame)?;
            if self.protocol == Some(IpProtocol::Udp) && field == 0 {
                return Some(self.version == IpVersion::V4);
            }
            let payload_sum = sum_words(frame.get(self.payload_start..self.end)?);
            Some(fold_sum(u64::from(self.sum_pseudo_header()?) + u64::from(payload_sum)) == 0xffff)
        };
        verify() == Some(true)
    }

    /// The offset after the TCP header and its options. `None` unless this is a whole TCP segment.
    pub fn find_tcp_payload(&self, frame: &[u8]) -> Option<usize> {
        self.checksum_field().filter(|_| self.protocol == Some(IpProtocol::Tcp))?;
        let header_len = usize::from(frame.get(self.payload_start + 12)? >> 4) * 4;
        (20..=self.payload_len()).contains(&header_len).then_some(self.payload_start + header_len)
    }

    fn parse_ipv4(frame: &[u8], start: usize) -> Option<Self> {
        let header = frame.get(start..)?.first_chunk::<20>()?;
        let word_count = (0x45..=0x4f).contains(&header[0]).then_some(header[0] & 0xf)?;
        Some(Self {
            version: IpVersion::V4,
            protocol: decode_protocol(header[9]),
            start,
            payload_start: start + usize::from(word_count) * 4,
            end: start + usize::from(read_u16(header, 2)?),
            // The More Fragments flag, and the fragment offset.
            is_fragment: read_u16(header, 6)? & 0x3fff != 0,
            address_sum: Some(sum_words(header.get(12..)?)),
        })
    }

    fn parse_ipv6(frame: &[u8], start: usize) -> Option<Self> {
        let header =
            frame.get(start..)?.first_chunk::<40>().filter(|header| header[0] >> 4 == 6)?;
        let (mut next_header, mut offset) = (header[6], start + 40);
        let (mut address_sum, mut is_fragment) = (Some(sum_words(header.get(8..)?)), false);
        while let IPV6_HOP_BY_HOP | IPV6_ROUTING | IPV6_FRAGMENT | IPV6_DESTINATION_OPTIONS =
            next_header
        {
            // Only the first fragment has the headers that follow a fragment header.
            let &[following, len, _, segments_left] =
                frame.get(offset..).filter(|_| !is_fragment)?.first_chunk()?;
            is_fragment = next_header == IPV6_FRAGMENT;
            address_sum = address_sum.filter(|_| next_header != IPV6_ROUTING || segments_left == 0);
            offset += if is_fragment { 8 } else { 8 + 8 * usize::from(len) };
            next_header = following;
        }
        Some(Self {
            version: IpVersion::V6,
            protocol: decode_protocol(next_header),
            start,
            payload_start: offset,
            end: start + 40 + usize::from(read_u16(header, 4)?),
            is_fragment,
            address_sum,
        })
    }
}

fn decode_protocol(number: u8) -> Option<IpProtocol> {
    match number {
        PROTOCOL_TCP => Some(IpProtocol::Tcp),
        PROTOCOL_UDP => Some(IpProtocol::Udp),
        _ => None,
    }
}

fn read_u16(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_be_bytes)
}
