//! TCP and UDP frames, whose headers and checksums `smoltcp` writes.

use smoltcp::wire::{
    IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket, TcpSeqNumber, UdpPacket,
};
use virtq::net::{IpVersion, PartialChecksum};
use virtq::wire::Le16;
use virtq::wire::net::Header;

pub const VERSIONS: [IpVersion; 2] = [IpVersion::V4, IpVersion::V6];

/// A TCP header with 12 bytes of options.
const TCP_HEADER_LEN: usize = 32;

/// The sequence numbers wrap within a long frame.
const FIRST_SEQUENCE: i32 = -5000;

pub fn get_transport_offset(version: IpVersion) -> usize {
    if version == IpVersion::V4 { 34 } else { 54 }
}

fn get_addresses(version: IpVersion) -> [IpAddress; 2] {
    [1, 2].map(|host| match version {
        IpVersion::V4 => IpAddress::v4(10, 0, 0, host),
        IpVersion::V6 => IpAddress::v6(0xfd00, 0, 0, 0, 0, 0, 0, host.into()),
    })
}

fn make_ip_frame(version: IpVersion, protocol: IpProtocol, id: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![0; get_transport_offset(version)];
    frame[..6].fill(0xff);
    match get_addresses(version) {
        [IpAddress::Ipv4(source), IpAddress::Ipv4(destination)] => {
            frame[12..15].copy_from_slice(&[0x08, 0x00, 0x45]);
            let mut packet = Ipv4Packet::new_unchecked(&mut frame[14..]);
            packet.set_total_len(20 + payload.len() as u16);
            packet.set_ident(id);
            packet.set_next_header(protocol);
            packet.set_src_addr(source);
            packet.set_dst_addr(destination);
            packet.fill_checksum();
        }
        [IpAddress::Ipv6(source), IpAddress::Ipv6(destination)] => {
            frame[12..15].copy_from_slice(&[0x86, 0xdd, 0x60]);
            let mut packet = Ipv6Packet::new_unchecked(&mut frame[14..]);
            packet.set_payload_len(payload.len() as u16);
            packet.set_next_header(protocol);
            packet.set_src_addr(source);
            packet.set_dst_addr(destination);
        }
        _ => unreachable!("both addresses have one version"),
    }
    [&frame, payload].concat()
}

/// The frames that carry `payload` in segments of `mss` bytes. The first has CWR if `has_cwr` is set,
/// and the last has PSH and FIN.
pub fn make_segments(
    version: IpVersion,
    payload: &[u8],
    mss: usize,
    has_cwr: bool,
) -> Vec<Vec<u8>> {
    let [source, destination] = get_addresses(version);
    let make_segment = |(index, data): (usize, &[u8])| {
        let mut bytes = [&[0; 20][..], &[1; TCP_HEADER_LEN - 20], data].concat();
        let mut packet = TcpPacket::new_unchecked(&mut bytes);
        packet.set_header_len(TCP_HEADER_LEN as u8);
        packet.set_seq_number(TcpSeqNumber(FIRST_SEQUENCE) + index * mss);
        packet.set_cwr(has_cwr && index == 0);
        packet.set_psh((index + 1) * mss >= payload.len());
        packet.set_fin((index + 1) * mss >= payload.len());
        packet.fill_checksum(&source, &destination);
        make_ip_frame(version, IpProtocol::Tcp, index as u16, &bytes)
    };
    payload.chunks(mss).enumerate().map(make_segment).collect()
}

/// One frame with all of `payload`.
pub fn make_tcp_frame(version: IpVersion, payload: &[u8]) -> Vec<u8> {
    make_segments(version, payload, payload.len(), false).remove(0)
}

pub fn make_udp_frame(version: IpVersion, payload: &[u8]) -> Vec<u8> {
    let ([source, destination], mut bytes) = (get_addresses(version), [&[0; 8], payload].concat());
    let mut packet = UdpPacket::new_unchecked(&mut bytes);
    packet.set_len(8 + payload.len() as u16);
    packet.fill_checksum(&source, &destination);
    make_ip_frame(version, IpProtocol::Udp, 0, &bytes)
}

/// Replaces the checksum of a TCP `frame` with its pseudo-header's sum, and returns the header that
/// requests segments of `mss` bytes.
pub fn prepare_gso(version: IpVersion, frame: &mut [u8], mss: u16) -> Header {
    let (start, [source, destination]) = (get_transport_offset(version), get_addresses(version));
    // The checksum of an all-zero segment is the complement of that sum.
    let mut zeroes = TcpPacket::new_unchecked(vec![0; frame.len() - start]);
    zeroes.fill_checksum(&source, &destination);
    TcpPacket::new_unchecked(&mut frame[start..]).set_checksum(!zeroes.checksum());
    Header {
        gso_type: if version == IpVersion::V4 { 1 } else { 4 },
        gso_size: Le16::new(mss),
        ..Header::new(Some(PartialChecksum { start: start as u16, offset: 16 }))
    }
}
