//! TCP segmentation offload and large receive.

use std::num::NonZeroU16;

use virtq::net::{Checksum, IpVersion, MAX_GSO_FRAME_LEN, NetOptions};
use virtq::wire::Le16;
use virtq::wire::net::{self, Header, HeaderMrgRxbuf};
use virtq::{DeviceType, Error, Features, FrameError, Options, RequestError};
use virtq_emu::{Machine, Model, Monitor, NetDevice};
use virtq_tests::{block_on, missing_features, random_bytes};

use super::fixture::*;
use super::packets::*;

const MSS: u16 = 1400;

fn create_sender(model: Model) -> NetFixture {
    NetFixture::new(NetDevice::new(), model, NetOptions::new().segmentation_offload(u16::MAX))
}

#[test]
fn the_device_sends_the_segments_that_a_stack_would() {
    for mut fixture in models().map(create_sender) {
        for (version, len) in
            VERSIONS.into_iter().flat_map(|version| [1, 1400, 1401, 8400].map(|len| (version, len)))
        {
            let (payload, has_cwr) = (random_bytes(1, len), len == 8400);
            let frame = make_segments(version, &payload, len, has_cwr).remove(0);
            fixture.net.tx.send_tcp(&frame, MSS, poll_limit()).unwrap();
            let expected = make_segments(version, &payload, MSS.into(), has_cwr);
            assert!(fixture.take_sent() == expected, "{len} bytes over {version:?}");
        }
        let counts = fixture.device.with(|host| host.counts());
        assert_eq!((counts.sent, counts.offloaded, counts.segmented), (8, 8, 4));
        fixture.device.assert_no_violations();
    }
}

#[test]
fn a_vlan_tag_and_an_extension_header_are_repeated_in_each_segment() {
    let add_headers = |mut frame: Vec<u8>| {
        let payload_len = u16::from_be_bytes([frame[18], frame[19]]) + 8;
        frame[18..20].copy_from_slice(&payload_len.to_be_bytes());
        frame[20] = 60;
        frame.splice(54..54, [6, 0, 1, 4, 0, 0, 0, 0]);
        frame.splice(12..12, [0x81, 0, 0, 7]);
        frame
    };
    let (mut fixture, payload) = (create_sender(mmio()), random_bytes(2, 5000));
    let frame = add_headers(make_tcp_frame(IpVersion::V6, &payload));
    fixture.net.tx.send_tcp(&frame, 1420, poll_limit()).unwrap();
    let expected = make_segments(IpVersion::V6, &payload, 1420, false).into_iter().map(add_headers);
    assert!(expected.eq(fixture.take_sent()));
    fixture.device.assert_no_violations();
}

#[test]
fn a_cabled_driver_receives_a_whole_frame_only_with_large_receive() {
    let machine = Machine::threaded();
    let options = NetOptions::new().segmentation_offload(u16::MAX);
    for (receiver_options, mss) in
        [(options.large_receive(), 65000), (options.receive_offload(), 1400), (options, 1400)]
    {
        let [near, far] = NetDevice::cabled();
        let mut sender = NetFixture::with_machine(&machine, near, mmio(), options);
        let mut receiver = NetFixture::with_machine(&machine, far, mmio(), receiver_options);
        connect_interrupt(&sender);
        // More frames than transmit buffers, so that segments are inserted before a backlog.
        let payloads = (0..6).map(|seed| (VERSIONS[seed % 2], random_bytes(seed as u64, 65000)));
        for (version, payload) in payloads.clone() {
            block_on(sender.net.tx.send_tcp_async(&make_tcp_frame(version, &payload), MSS))
                .unwrap();
        }
        let mut frame = vec![0; MAX_GSO_FRAME_LEN];
        for expected in
            payloads.flat_map(|(version, payload)| make_segments(version, &payload, mss, false))
        {
            let len = receiver.net.rx.receive(&mut frame, yielding_spin()).unwrap();
            assert!(frame[..len] == expected, "a frame of {len} bytes differs");
        }
        [sender, receiver].iter().for_each(|fixture| fixture.device.assert_no_violations());
    }
}

#[test]
fn the_longest_frame_arrives_with_its_mss_and_its_checksum_is_finished_once() {
    let firecracker = mmio().monitor(Monitor::Firecracker);
    let small_queues = NetOptions::from(Options::new().queue_size(4));
    let sized = [NetOptions::new().buffers(3, 2), small_queues]
        .map(|options| (firecracker.clone(), options));
    for (model, options) in
        models().chain([firecracker]).map(|model| (model, NetOptions::new())).chain(sized)
    {
        let mut fixture = NetFixture::new(NetDevice::new(), model, options.large_receive());
        for (version, len) in
            [(IpVersion::V4, 65483), (IpVersion::V6, 65503), (IpVersion::V4, 2000)]
        {
            let whole = make_tcp_frame(version, &random_bytes(3, len));
            let mut partial = whole.clone();
            let header =
                Header { hdr_len: Le16::new(u16::MAX), ..prepare_gso(version, &mut partial, MSS) };
            fixture.device.with(|host| host.inject_with(header, &partial)).unwrap();
            fixture.device.step();
            let mut frame = fixture.net.rx.peek().unwrap().unwrap();
            let checksum = Checksum::Partial(header.partial_checksum().unwrap());
            assert_eq!((frame.mss, frame.checksum), (NonZeroU16::new(MSS), checksum));
            frame.finish_checksum();
            let mut received = Vec::new();
            let count = fixture.net.rx.reap(8, |frame| {
                received.extend(frame.map(|frame| (frame.mss, frame.checksum, frame.data.to_vec())))
            });
            assert!(count == Ok(1) && received == [(NonZeroU16::new(MSS), Checksum::Valid, whole)]);
        }
        fixture.exercise(1514);
    }
}

#[test]
fn an_invalid_gso_header_discards_one_frame() {
    let mut frame = make_tcp_frame(IpVersion::V4, &[7; 3000]);
    let valid = prepare_gso(IpVersion::V4, &mut frame, MSS);
    for model in models() {
        let model = model.without(net::GUEST_TSO6);
        let mut fixture =
            NetFixture::new(NetDevice::new(), model, NetOptions::new().large_receive());
        let unnegotiated = [3, 4, 5, 0x80, 0x81, 0xff]
            .map(|gso_type| (Header { gso_type, ..valid }, FrameError::Segmentation(gso_type)));
        for (hdr, error) in unnegotiated.into_iter().chain([
            (Header { gso_size: Le16::new(0), ..valid }, FrameError::SegmentSize),
            (Header { csum_start: Le16::new(3049), ..valid }, FrameError::Checksum),
            (Header { gso_type: 0, ..valid }, FrameError::Length),
        ]) {
            let header = HeaderMrgRxbuf { hdr, num_buffers: Le16::new(1) };
            fixture.device.with(|host| host.inject_forged(header, &frame)).unwrap();
            fixture.inject(&make_frame(0, 100));
            assert_eq!(fixture.receive(), Err(error.into()));
            assert_eq!(fixture.receive(), Ok(make_frame(0, 100)));
        }
        fixture.device.assert_no_violations();
    }
}

#[test]
fn a_frame_that_cannot_be_segmented_is_not_sent() {
    let frame = make_tcp_frame(IpVersion::V4, &[7; 3000]);
    let modify = |offset: usize, value: u8| {
        let mut frame = frame.clone();
        frame[offset] = value;
        frame
    };
    let options = NetOptions::new().segmentation_offload(4000);
    let model = mmio().without(net::HOST_TSO6 | net::HOST_ECN);
    let mut fixture = NetFixture::new(NetDevice::new(), model, options);
    assert_eq!(VERSIONS.map(|version| fixture.net.tx.max_tso_len(version)), [Some(4000), None]);
    let not_tcp = Error::from(RequestError::NotTcp);
    for (frame, mss, error) in [
        (
            make_tcp_frame(IpVersion::V4, &[7; 3935]),
            MSS,
            Error::TsoLength { len: 4001, max_len: 4000 },
        ),
        (
            make_tcp_frame(IpVersion::V6, &[7; 3000]),
            MSS,
            missing_features(DeviceType::NETWORK, net::HOST_TSO6),
        ),
        (modify(47, 0x80), MSS, missing_features(DeviceType::NETWORK, net::HOST_ECN)),
        (frame.clone(), 0, RequestError::SegmentSize(0).into()),
        (frame.clone(), 1449, RequestError::SegmentSize(1449).into()),
        (make_udp_frame(IpVersion::V4, &[7; 3000]), MSS, not_tcp),
        (make_frame(0, 3000), MSS, not_tcp),
        (Vec::new(), MSS, not_tcp),
        (frame[..3000].to_vec(), MSS, not_tcp),
        ([&frame[..], &[0]].concat(), MSS, not_tcp),
        // More Fragments, and a TCP header of 16 bytes.
        (modify(20, 0x20), MSS, not_tcp),
        (modify(46, 0x40), MSS, not_tcp),
    ] {
        assert_eq!(fixture.net.tx.send_tcp(&frame, mss, poll_limit()), Err(error));
    }
    let too_long = Error::FrameLength { len: frame.len(), max_len: 1514 };
    assert_eq!(fixture.net.tx.send(&frame, poll_limit()), Err(too_long));
    fixture.net.tx.send_tcp(&frame, 1448, poll_limit()).unwrap();
    assert!(fixture.take_sent() == make_segments(IpVersion::V4, &[7; 3000], 1448, false));
    fixture.device.assert_no_violations();
}

#[test]
fn one_segment_is_sent_on_a_device_with_no_offloads() {
    for masked in [net::HOST_TSO4 | net::HOST_TSO6 | net::HOST_ECN, Features::empty()] {
        let options = NetOptions::from(Options::new().without(net::CSUM | masked));
        let mut fixture =
            NetFixture::new(NetDevice::new(), mmio(), options.segmentation_offload(9000));
        assert_eq!(fixture.net.tx.max_tso_len(IpVersion::V4), None);
        let frame = make_tcp_frame(IpVersion::V4, &[7; 1400]);
        fixture.net.tx.send_tcp(&frame, MSS, poll_limit()).unwrap();
        assert!(fixture.take_sent() == [frame]);
        fixture.device.assert_no_violations();
    }
}

#[test]
fn the_device_drops_a_frame_of_too_many_segments() {
    let mut fixture = create_sender(mmio());
    for len in [1024, 1025] {
        fixture
            .net
            .tx
            .send_tcp(&make_tcp_frame(IpVersion::V4, &vec![7; len]), 1, poll_limit())
            .unwrap();
    }
    assert_eq!(fixture.take_sent().len(), 1024);
    assert_eq!(fixture.device.with(|host| host.counts().dropped), 1);
}
