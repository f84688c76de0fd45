//! `Offloaded`, under `smoltcp` and `embassy-net`.

use std::task::{Context, Waker};

use embassy_net_driver::{self as embassy, Driver};
use smoltcp::iface::{Config, Interface, SocketSet, SocketStorage};
use smoltcp::phy::{self, Device};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};
use virtq::net::{EmbassyDriver, IpVersion, Mac, NetOptions, Offloaded, PartialChecksum};
use virtq::wire::net::{self, Header};
use virtq::{Features, Net};
use virtq_emu::{Attached, Machine, NetDevice};
use virtq_tests::random_bytes;

use super::fixture::*;
use super::packets::*;

/// What the two stacks' traits have in common.
trait Adapter {
    fn read_frame(&mut self) -> Vec<u8>;
    fn write_frame(&mut self, frame: &[u8]);
    /// The stack's share of the TCP checksums and of the UDP ones.
    fn describe_checksums(&self) -> String;
}

impl Adapter for Offloaded<Net> {
    fn read_frame(&mut self) -> Vec<u8> {
        phy::RxToken::consume(self.receive(Instant::ZERO).unwrap().0, <[u8]>::to_vec)
    }

    fn write_frame(&mut self, frame: &[u8]) {
        let token = self.transmit(Instant::ZERO).unwrap();
        phy::TxToken::consume(token, frame.len(), |buffer| buffer.copy_from_slice(frame));
    }

    fn describe_checksums(&self) -> String {
        let checksum = self.capabilities().checksum;
        format!("{:?} {:?}", checksum.tcp, checksum.udp)
    }
}

impl Adapter for Offloaded<EmbassyDriver> {
    fn read_frame(&mut self) -> Vec<u8> {
        let (token, _) = self.receive(&mut Context::from_waker(Waker::noop())).unwrap();
        embassy::RxToken::consume(token, |frame| frame.to_vec())
    }

    fn write_frame(&mut self, frame: &[u8]) {
        let token = self.transmit(&mut Context::from_waker(Waker::noop())).unwrap();
        embassy::TxToken::consume(token, frame.len(), |buffer| buffer.copy_from_slice(frame));
    }

    fn describe_checksums(&self) -> String {
        let checksum = self.capabilities().checksum;
        format!("{:?} {:?}", checksum.tcp, checksum.udp)
    }
}

fn for_each_adapter(
    masked: Features,
    includes_udp: bool,
    test: impl Fn(&mut dyn Adapter, &Attached<NetDevice>),
) {
    fn wrap_driver<D>(driver: D, includes_udp: bool) -> Offloaded<D> {
        if includes_udp { Offloaded::new(driver).with_udp() } else { Offloaded::new(driver) }
    }
    let options = NetOptions::new().receive_offload();
    let create_fixture = || NetFixture::new(NetDevice::new(), mmio().without(masked), options);
    let NetFixture { net, device } = create_fixture();
    test(&mut wrap_driver(net, includes_udp), &device);
    device.assert_no_violations();
    let NetFixture { net, device } = create_fixture();
    test(&mut wrap_driver(EmbassyDriver::new(net, Mac([2; 6])), includes_udp), &device);
    device.assert_no_violations();
}

fn deliver_frame(
    adapter: &mut dyn Adapter,
    device: &Attached<NetDevice>,
    header: Header,
    frame: &[u8],
) -> Vec<u8> {
    device.with(|host| host.inject_with(header, frame)).unwrap();
    device.step();
    adapter.read_frame()
}

fn replace_bytes(frame: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    [&frame[..offset], bytes, &frame[offset + bytes.len()..]].concat()
}

#[test]
fn the_stack_keeps_the_checksums_that_were_not_negotiated() {
    let (rx, tx) = (
        net::GUEST_CSUM | net::GUEST_TSO4 | net::GUEST_TSO6 | net::GUEST_ECN,
        net::CSUM | net::HOST_TSO4 | net::HOST_TSO6 | net::HOST_ECN,
    );
    for (masked, includes_udp, expected) in [
        (Features::empty(), false, "None Both"),
        (Features::empty(), true, "None None"),
        (rx, true, "Rx Rx"),
        (tx, true, "Tx Tx"),
        (rx | tx, true, "Both Both"),
    ] {
        for_each_adapter(masked, includes_udp, |adapter, _| {
            assert_eq!(adapter.describe_checksums(), expected)
        });
    }
}

#[test]
fn the_device_computes_the_checksums_that_the_stack_leaves_empty() {
    for includes_udp in [false, true] {
        for_each_adapter(Features::empty(), includes_udp, |adapter, device| {
            for version in VERSIONS {
                let start = get_transport_offset(version);
                let (tcp, udp) =
                    (make_tcp_frame(version, &[7; 101]), make_udp_frame(version, &[7; 101]));
                adapter.write_frame(&replace_bytes(&tcp, start + 16, &[0; 2]));
                adapter.write_frame(&replace_bytes(
                    &udp,
                    start + 6,
                    &[0; 2][..2 * usize::from(includes_udp)],
                ));
                adapter.write_frame(&make_frame(0, 60));
                device.step();
                assert_eq!(device.with(NetDevice::take_sent), [tcp, udp, make_frame(0, 60)]);
            }
            assert_eq!(
                device.with(|host| host.counts().offloaded),
                if includes_udp { 4 } else { 2 }
            );
        });
    }
}

#[test]
fn a_frame_reaches_the_stack_only_if_its_checksum_is_verified() {
    let unchecked = Header::default();
    let validated = Header { flags: Header::DATA_VALID, ..unchecked };
    for_each_adapter(Features::empty(), true, |adapter, device| {
        let mut assert_verdict = |header, frame: &[u8], is_accepted| {
            let expected = if is_accepted { frame } else { &[] };
            assert_eq!(deliver_frame(adapter, device, header, frame), expected, "{header:?}");
        };
        for version in VERSIONS {
            let start = get_transport_offset(version);
            let (tcp, udp) =
                (make_tcp_frame(version, &[7; 101]), make_udp_frame(version, &[7; 101]));
            for frame in [&tcp, &udp] {
                assert_verdict(unchecked, frame, true);
                assert_verdict(unchecked, &[frame, &[9; 5][..]].concat(), true);
                let corrupt = replace_bytes(frame, 100, &[8]);
                assert_verdict(unchecked, &corrupt, false);
                assert_verdict(validated, &corrupt, true);
                assert_verdict(
                    Header::new(Some(PartialChecksum { start: 110, offset: 0 })),
                    &corrupt,
                    false,
                );
                assert_verdict(validated, &frame[..frame.len() - 1], false);
            }
            assert_verdict(
                unchecked,
                &replace_bytes(&udp, start + 6, &[0; 2]),
                version == IpVersion::V4,
            );
            let mut partial = tcp.clone();
            let checksum = prepare_gso(version, &mut partial, 1).partial_checksum();
            assert_verdict(Header::new(checksum), &partial, true);
            assert_verdict(unchecked, &partial, false);
        }
        // A first and a later IPv4 fragment.
        for flags in [[0x20, 0], [0, 1]] {
            assert_verdict(
                validated,
                &replace_bytes(&make_tcp_frame(IpVersion::V4, &[7; 100]), 20, &flags),
                false,
            );
        }
        // TCP after an IPv6 hop-by-hop, routing, destination options and fragment header.
        for next_header in [0, 43, 60, 44] {
            let mut frame = replace_bytes(
                &make_tcp_frame(IpVersion::V6, &[7; 100]),
                18,
                &[0, 140, next_header],
            );
            frame.splice(54..54, [6, 0, 0, 0, 0, 0, 0, 0]);
            assert_verdict(unchecked, &frame, next_header != 44);
            assert_verdict(unchecked, &replace_bytes(&frame, 100, &[8]), false);
        }
        assert_verdict(unchecked, &make_frame(0, 60), true);
    });
}

#[test]
fn a_partial_checksum_in_a_header_cannot_bypass_verification() {
    let corrupt = replace_bytes(&make_tcp_frame(IpVersion::V4, &[7; 101]), 100, &[8]);
    // The fields are the EtherType, and the TTL with the protocol.
    for start in [12, 22] {
        // Finishing is its own inverse, so the driver's call restores the TCP frame.
        let (checksum, mut frame) = (PartialChecksum { start, offset: 0 }, corrupt.clone());
        checksum.finish(&mut frame).unwrap();
        for_each_adapter(Features::empty(), false, |adapter, device| {
            assert_eq!(
                deliver_frame(adapter, device, Header::new(Some(checksum)), &frame),
                [0_u8; 0]
            );
        });
    }
}

#[test]
fn udp_is_left_to_the_stack_with_its_checksum_finished_and_its_fragments_intact() {
    let whole = make_udp_frame(IpVersion::V4, &[7; 101]);
    let partial =
        replace_bytes(&whole, 40, &(0x0a00_u16 + 1 + 0x0a00 + 2 + 17 + 109).to_be_bytes());
    let fragment = replace_bytes(&whole, 20, &[0x20]);
    for_each_adapter(Features::empty(), false, |adapter, device| {
        let header = Header::new(Some(PartialChecksum { start: 34, offset: 6 }));
        assert_eq!(deliver_frame(adapter, device, header, &partial), whole);
        assert_eq!(deliver_frame(adapter, device, Header::default(), &fragment), fragment);
    });
}

/// A `smoltcp` interface at `10.0.0.HOST`, with one TCP socket.
fn create_stack<'a>(
    device: &mut impl Device,
    host: u8,
    storage: &'a mut [SocketStorage<'a>],
    memory: &'a mut [u8],
) -> (Interface, SocketSet<'a>, smoltcp::iface::SocketHandle) {
    let config = Config::new(EthernetAddress([2, 0, 0, 0, 0, host]).into());
    let mut interface = Interface::new(config, device, Instant::ZERO);
    let address = IpCidr::new(IpAddress::v4(10, 0, 0, host), 24);
    interface.update_ip_addrs(|addresses| addresses.push(address).unwrap());
    let (rx, tx) = memory.split_at_mut(memory.len() / 2);
    let mut socket = Socket::new(SocketBuffer::new(rx), SocketBuffer::new(tx));
    socket.set_ack_delay(None);
    socket.set_nagle_enabled(false);
    let mut sockets = SocketSet::new(storage);
    let handle = sockets.add(socket);
    (interface, sockets, handle)
}

#[test]
fn smoltcp_sends_long_frames_to_a_peer_that_verifies_each_segment() {
    let machine = Machine::new();
    let options = NetOptions::new().segmentation_offload(16384);
    let [near, far] =
        NetDevice::cabled().map(|host| NetFixture::with_machine(&machine, host, mmio(), options));
    let (mut sender, mut receiver) = (Offloaded::new(near.net), far.net);
    let (mut storage, mut memory) = ([SocketStorage::EMPTY; 2], vec![0; 4 * 60_000]);
    let ((client_storage, server_storage), (client_memory, server_memory)) =
        (storage.split_at_mut(1), memory.split_at_mut(2 * 60_000));
    let (mut client, mut client_sockets, client_handle) =
        create_stack(&mut sender, 1, client_storage, client_memory);
    let (mut server, mut server_sockets, server_handle) =
        create_stack(&mut receiver, 2, server_storage, server_memory);
    server_sockets.get_mut::<Socket>(server_handle).listen(7).unwrap();
    let endpoint = (IpAddress::v4(10, 0, 0, 2), 7);
    client_sockets
        .get_mut::<Socket>(client_handle)
        .connect(client.context(), endpoint, 50000)
        .unwrap();

    let (payload, mut sent_len) = (random_bytes(4, 60_000), 0);
    for _ in 0..20 {
        sent_len += client_sockets
            .get_mut::<Socket>(client_handle)
            .send_slice(&payload[sent_len..])
            .unwrap_or(0);
        client.poll(Instant::ZERO, &mut sender, &mut client_sockets);
        machine.step();
        server.poll(Instant::ZERO, &mut receiver, &mut server_sockets);
    }
    let socket = server_sockets.get_mut::<Socket>(server_handle);
    assert!(socket.peek(usize::MAX).unwrap() == payload);
    assert_eq!(near.device.with(|host| host.counts().segmented), 4);
    near.device.assert_no_violations();
}
