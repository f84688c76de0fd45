//! An invalid packet affects at most its own connection.

use std::io::Write;

use virtq::SocketError;
use virtq::vsock::{Address, Cid, Port, Stream};
use virtq::wire::vsock::Header;
use virtq::wire::{Le16, Le32, Le64};
use virtq_emu::faults::Fault;
use virtq_emu::{Interface, Model, Personality, VsockDevice};
use virtq_tests::{Fixture, default_timeout};
use zerocopy::IntoBytes;

use super::{
    HOST_WINDOW, PORT, SERVICE, VsockFixture, WINDOW, device, for_each_model, read_to_end,
    small_options, socket_error,
};

pub fn header(port: Port, op: u16, len: usize) -> Header {
    let header = Header::new(SERVICE, Address { cid: Cid(3), port }, op);
    Header { len: Le32::new(len as u32), buf_alloc: Le32::new(HOST_WINDOW as u32), ..header }
}

pub(super) fn inject(fixture: &VsockFixture<'_>, header: Header, payload: usize) {
    fixture.host.inject([header.as_bytes(), &vec![7; payload]].concat());
}

#[test]
fn an_invalid_packet_resets_only_its_connection() {
    type Injection = fn(&VsockFixture<'_>, Port);
    #[rustfmt::skip]
    let injections: [(Injection, usize, SocketError); 8] = [
        (|fixture, to| [300, 300, 101].into_iter().for_each(|len| inject(fixture, header(to, Header::RW, len), len)),
            600, SocketError::CreditOverrun),
        (|fixture, to| inject(fixture, header(to, Header::RW, 11), 10), 0, SocketError::BadPacket),
        (|fixture, to| inject(fixture, header(to, Header::RW, 301), 301), 0, SocketError::BadPacket),
        (|fixture, to| inject(fixture, header(to, Header::RW, u32::MAX as usize), 1), 0, SocketError::BadPacket),
        (|fixture, to| fixture.host.inject(&header(to, Header::RW, 1).as_bytes()[..40]), 0, SocketError::BadPacket),
        (|fixture, to| inject(fixture, header(to, Header::REQUEST, 0), 0), 0, SocketError::BadPacket),
        (|fixture, to| inject(fixture, header(to, Header::RESPONSE, 0), 0), 0, SocketError::BadPacket),
        (|fixture, to| inject(fixture, Header { fwd_cnt: Le32::new(1), ..header(to, Header::CREDIT_UPDATE, 0) }, 0),
            0, SocketError::BadPacket),
    ];
    for_each_model(|fixture| {
        let mut unaffected = fixture.connect();
        for (injection, valid_len, error) in injections {
            let (mut stream, peer) = fixture.connect();
            injection(fixture, stream.port());
            fixture.exchange_packets();
            assert_eq!(read_to_end(&mut stream), (vec![7; valid_len], socket_error(error)));
            assert!(peer.is_closed());
            assert_eq!(stream.close(default_timeout()), socket_error(error));
        }
        fixture.exchange(&mut unaffected);
    });
}

#[test]
fn closing_reports_a_reset_that_no_call_has_seen() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let (mut stream, _peer) = fixture.connect();
    stream.output.write_all(b"lost", default_timeout()).unwrap();
    inject(&fixture, header(stream.port(), Header::RST, 0), 0);
    base.device.step();
    assert_eq!(stream.close(default_timeout()), socket_error(SocketError::Reset));

    let (stream, _peer) = fixture.connect();
    fixture.host.reset_transport(Cid(4));
    base.device.step();
    assert_eq!(stream.close(default_timeout()), socket_error(SocketError::TransportReset));
}

#[test]
fn a_packet_for_no_connection_gets_a_reset_or_nothing() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let (mut connection, _listener) = (fixture.connect(), fixture.vsock.listen(PORT, 1).unwrap());
    let data = header(connection.0.port(), Header::RW, 0);
    let high = |cid: u64| Le64::new(cid | 1 << 32);
    for (packet, gets_reset) in [
        (header(Port(5), Header::RW, 0), true),
        (header(Port(5), Header::REQUEST, 0), true),
        (header(PORT, Header::SHUTDOWN, 0), true),
        (Header { type_: Le16::new(2), ..header(PORT, Header::REQUEST, 0) }, true),
        (Header { type_: Le16::new(9), ..data }, true),
        (Header { src_cid: Le64::new(4), ..data }, true),
        (header(Port(5), Header::RST, 0), false),
        (Header { dst_cid: Le64::new(4), ..data }, false),
        (Header { src_cid: high(2), op: Le16::new(Header::RST), ..data }, false),
        (Header { dst_cid: high(3), op: Le16::new(Header::RST), ..data }, false),
        (Header { op: Le16::new(99), fwd_cnt: Le32::new(5), ..data }, false),
        (Header { fwd_cnt: Le32::new(u32::MAX), ..data }, false),
        (Header::default(), false),
    ] {
        inject(&fixture, packet, 0);
        fixture.exchange_packets();
        let (from, to) = (packet.dst_port, packet.src_port);
        let replies =
            Vec::from_iter(fixture.host.take_unmatched_packets().into_iter().map(|reply| {
                (reply.op.get(), reply.type_, reply.src_port, reply.dst_port, reply.dst_cid)
            }));
        let reset = (Header::RST, packet.type_, from, to, packet.src_cid);
        assert_eq!(replies, Vec::from_iter(gets_reset.then_some(reset)), "{packet:?}");
    }
    fixture.exchange(&mut connection);
    fixture.device.assert_no_violations();
}

#[test]
fn a_flood_of_packets_for_no_connection_blocks_nothing() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let mut connection = fixture.connect();
    fixture.host.pause_transmit(true);
    (0..500).for_each(|port| inject(&fixture, header(Port(port), Header::RW, 0), 0));
    connection.1.write_all(b"x").unwrap();
    assert_eq!(connection.0.input.read(&mut [0], default_timeout()), Ok(1));
    fixture.host.pause_transmit(false);
    fixture.exchange(&mut connection);
    assert!((64..VsockDevice::BACKLOG).contains(&fixture.host.take_unmatched_packets().len()));
}

#[test]
fn a_buffer_that_comes_back_unwritten_repeats_nothing() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let mut connection = fixture.connect();
    fixture.exchange(&mut connection);
    (0..8).for_each(|_| fixture.host.inject([]));
    fixture.exchange(&mut connection);
}

#[test]
fn an_invalid_used_length_never_leaves_a_gap_in_a_stream() {
    for fault in [Fault::LengthZero, Fault::LengthTooLong] {
        let personality = Personality::from(fault).after(5);
        let base = Fixture::new(device(), Model::new(Interface::Mmio).personality(personality));
        let fixture = VsockFixture::new(&base, small_options().packet_len(10));
        let (mut stream, mut peer): (Stream, _) = fixture.connect();
        let sent = virtq_tests::random_bytes(7, WINDOW);
        peer.write_all(&sent).unwrap();
        let (received, end) = read_to_end(&mut stream);
        assert!(sent.starts_with(&received) && !received.is_empty());
        assert_eq!(end, socket_error(SocketError::BadPacket));
    }
}

#[test]
fn a_credit_request_gets_an_update_once_there_is_credit() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let (mut stream, mut peer) = fixture.connect();
    peer.write_all(&[0; WINDOW + 1]).unwrap();
    fixture.exchange_packets();
    let served = fixture.device.counters().requests;
    (0..3).for_each(|_| inject(&fixture, header(stream.port(), Header::CREDIT_REQUEST, 0), 0));
    fixture.exchange_packets();
    assert_eq!(fixture.device.counters().requests, served + 3);
    assert_eq!(peer.flush().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    assert_eq!(stream.input.try_read(&mut [0]), Ok(Some(1)));
    fixture.settle();
    assert!(peer.flush().is_ok());
}
