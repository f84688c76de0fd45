//! TCP segmentation offload: validating a request, and splitting its frame (§5.1.9.2).

use virtq::wire::net::{self, Header, HeaderMrgRxbuf, IpPacket, IpVersion, PartialChecksum};
use virtq::wire::{Features, Le16};
use zerocopy::IntoBytes;

use crate::rules::{self, Violation, violation};

const MAX_SEGMENT_COUNT: usize = 1024;
const MAX_HEADERS_LEN: usize = 512;

const TCP_FLAG_FIN: u8 = 0x01;
const TCP_FLAG_PSH: u8 = 0x08;
const TCP_FLAG_CWR: u8 = 0x80;

/// The features that a driver needs in order to send a frame with `gso_type`, and to receive one.
/// `None` means that the type is not TCP.
pub(super) fn find_required_features(gso_type: u8) -> Option<(Features, Features)> {
    let version = IpVersion::from_gso_type(gso_type & !Header::GSO_ECN)?;
    let (mut host, mut guest) = (version.host_tso(), version.guest_tso());
    host.set(net::HOST_ECN, gso_type & Header::GSO_ECN != 0);
    guest.set(net::GUEST_ECN, gso_type & Header::GSO_ECN != 0);
    Some((host, guest))
}

/// A TCP frame that can be segmented.
pub(super) struct GsoFrame {
    packet: IpPacket,
    checksum: PartialChecksum,
    /// The length of the Ethernet, IP and TCP headers, which each segment repeats.
    pub(super) headers_len: usize,
    mss: usize,
}

impl GsoFrame {
    /// Validates `frame` against the segmentation that `header` requests. `hdr_len` is not read, since a
    /// device must not rely on it.
    pub(super) fn parse(header: Header, frame: &[u8]) -> Result<Self, Violation> {
        let (gso_type, gso_size) = (header.gso_type, header.gso_size.get());
        let Some(checksum) = header.partial_checksum().filter(|_| gso_size != 0) else {
            return Err(violation!(
                rules::NET_TX_GSO,
                "a header has gso_type {gso_type}, flags {flags:#x} and gso_size {gso_size}",
                "set NEEDS_CSUM, and set gso_size to the MSS",
                gso_type,
                flags = header.flags,
                gso_size
            ));
        };
        let parsed = IpPacket::parse(frame)
            .filter(|packet| packet.version.gso_type() == gso_type & !Header::GSO_ECN)
            .and_then(|packet| Some((packet, packet.find_tcp_payload(frame)?)));
        let Some((packet, headers_len)) = parsed else {
            return Err(violation!(
                rules::NET_TX_GSO,
                "a frame of {frame_len} bytes has gso_type {gso_type}, and is not a TCP segment of that type",
                "gso_type is 1 for IPv4 and 4 for IPv6, and the IP length covers the whole payload",
                frame_len = frame.len(),
                gso_type
            ));
        };
        if packet.checksum_field() != Some(checksum) {
            return Err(violation!(
                rules::NET_TX_GSO,
                "a frame to segment has its checksum at {checksum:?}, and its TCP header at {tcp_start}",
                "csum_start is the offset of the TCP header, and csum_offset is 16",
                checksum,
                tcp_start = packet.payload_start
            ));
        }
        Ok(Self { packet, checksum, headers_len, mss: gso_size.into() })
    }

    /// Checks that the checksum field holds the sum of the pseudo-header.
    pub(super) fn check_pseudo_header(&self, frame: &[u8]) -> Result<(), Violation> {
        // IPv4 options may hold a source route, which changes the pseudo-header's destination.
        let IpPacket { version, start, payload_start, .. } = self.packet;
        let has_options = version == IpVersion::V4 && payload_start != start + 20;
        match (self.checksum.read(frame), self.packet.sum_pseudo_header()) {
            // 0 and 0xffff are the same number in ones' complement.
            (Some(actual), Some(expected))
                if actual % 0xffff != expected % 0xffff && !has_options =>
            {
                Err(violation!(
                    rules::NET_TX_GSO,
                    "a frame to segment has {actual:#06x} in its TCP checksum, and its pseudo-header sums to {expected:#06x}",
                    "store that sum, with the whole TCP length and not complemented",
                    actual,
                    expected
                ))
            }
            _ => Ok(()),
        }
    }

    /// Whether the device segments it. The limits bound the work and the memory for one request.
    pub(super) fn is_within_limits(&self) -> bool {
        self.segment_count() <= MAX_SEGMENT_COUNT && self.headers_len <= MAX_HEADERS_LEN
    }

    fn segment_count(&self) -> usize {
        (self.packet.end - self.headers_len).div_ceil(self.mss).max(1)
    }

    /// Each segment of `frame`, after a header for its partial checksum.
    pub(super) fn split(&self, frame: &[u8]) -> Vec<Vec<u8>> {
        let (headers, payload) = frame[..self.packet.end].split_at(self.headers_len);
        let header =
            HeaderMrgRxbuf { hdr: Header::new(Some(self.checksum)), num_buffers: Le16::new(1) };
        let build_segment = |index: usize| {
            let data = payload.chunks(self.mss).nth(index).unwrap_or_default();
            let mut bytes = [header.as_bytes(), headers, data].concat();
            self.update_headers(&mut bytes[size_of_val(&header)..], index);
            bytes
        };
        (0..self.segment_count()).map(build_segment).collect()
    }

    /// Turns the whole frame's headers into those of segment `index`.
    fn update_headers(&self, segment: &mut [u8], index: usize) {
        let IpPacket { version, start, payload_start, end, .. } = self.packet;
        let removed_len = (end - segment.len()) as u16;
        let (ip, tcp) = segment[start..].split_at_mut(payload_start - start);
        match version {
            IpVersion::V4 => {
                update_u16(ip, 2, |total_len| total_len - removed_len);
                update_u16(ip, 4, |id| id.wrapping_add(index as u16));
                update_u16(ip, 10, |_| 0);
                let sum = net::sum_words(ip);
                update_u16(ip, 10, |_| !sum);
            }
            IpVersion::V6 => update_u16(ip, 4, |payload_len| payload_len - removed_len),
        }
        let sequence = tcp[4..].first_chunk_mut().expect("`parse` found a TCP header");
        *sequence =
            u32::from_be_bytes(*sequence).wrapping_add((index * self.mss) as u32).to_be_bytes();
        if index != 0 {
            tcp[13] &= !TCP_FLAG_CWR;
        }
        if index + 1 != self.segment_count() {
            tcp[13] &= !(TCP_FLAG_FIN | TCP_FLAG_PSH);
        }
        // As in Linux, only the length is replaced, so a driver's wrong sum reaches the receiver.
        update_u16(tcp, 16, |sum| net::fold_sum(u64::from(sum) + u64::from(!removed_len)));
    }
}

fn update_u16(bytes: &mut [u8], offset: usize, update: impl FnOnce(u16) -> u16) {
    let field = bytes[offset..].first_chunk_mut().expect("the field is within a validated header");
    *field = update(u16::from_be_bytes(*field)).to_be_bytes();
}
