//! Network cards, on QEMU's user network. The host echoes TCP, and frames of one type.

use core::net::Ipv4Addr;

use smoltcp::iface::{Config, Interface, PollResult, SocketSet, SocketStorage};
use smoltcp::socket::{dhcpv4, tcp};
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;
use virtq::dma::AnyPlatform;
use virtq::net::{Command, Mac, NetOptions};
use virtq::wire::net::MRG_RXBUF;
use virtq::{AnyTransport, Buffer, Error, Halt, Net, Options, Spin, wait};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[
    |transport, platform| check_frames(transport, platform, Options::new()),
    |transport, platform| check_frames(transport, platform, Options::new().without(MRG_RXBUF)),
    check_tcp_stack,
];

/// The type of the frames that the host sends back to their source: one for local experiments.
const ECHOED: [u8; 2] = [0x88, 0xb5];

const SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 0, 2, 100), 7);
const TRANSFER: usize = 64 * 1024;

/// Writes a frame for the host to echo. Its bytes depend on its length.
fn write_frame(frame: &mut [u8], source: Mac) {
    let len = frame.len();
    frame.iter_mut().zip(len..).for_each(|(byte, number)| *byte = (number % 251) as u8);
    frame[..6].copy_from_slice(&source.0);
    frame[6..12].copy_from_slice(&source.0);
    frame[12..14].copy_from_slice(&ECHOED);
}

/// Each style of call, frames up to the MTU, and the control queue.
fn check_frames(
    transport: AnyTransport,
    platform: AnyPlatform,
    options: Options,
) -> Result<(), Error> {
    let options = NetOptions::from(options).pairs(2).vlan_filter();
    let mut net = Net::with_options(transport, platform.clone(), options)?;
    attach(net.device());
    let Net { rx, tx, control } = &mut net;
    let _others: heapless::Vec<_, 1> = control.open_pairs(Spin)?.collect();
    let (own, max_len) = (control.mac()?.expect("the device has an address"), control.mtu() + 14);
    println!("interface: {own}, MTU {}, link up {}", control.mtu(), control.is_link_up()?);

    let (mut sent, mut back) = (Buffer::new(&platform, max_len)?, Buffer::new(&platform, max_len)?);
    for len in [60, 1514, 1518, 1519, 3048, 3049, max_len].map(|len| len.min(max_len)) {
        write_frame(&mut sent[..len], own);
        tx.send(&sent[..len], Spin)?;
        assert_eq!(rx.receive(&mut back, Spin)?, len);
        assert!(back[..len] == sent[..len], "a frame of {len} bytes came back changed");
    }
    repeat_until_interrupted(|| {
        tx.send(&sent, Halt(arch::sleep))?;
        rx.receive(&mut back, Halt(arch::sleep)).map(drop)
    })?;
    repeat_until_interrupted(|| {
        interrupts::block_on(async {
            tx.send_async(&sent).await?;
            rx.receive_async(&mut back).await.map(drop)
        })
    })?;

    // More frames at once than either queue has buffers, with no copies.
    for len in 100..200 {
        wait::block_on(tx, Spin, |tx| {
            tx.push(len, |frame| {
                write_frame(frame, own);
                Ok(())
            })
        })?;
    }
    tx.flush(Halt(arch::sleep))?;
    let mut lens = 100..200;
    wait::block_on(rx, Halt(arch::sleep), |rx| {
        rx.reap(usize::MAX, |frame| {
            let expected = &mut sent[..lens.next().unwrap()];
            write_frame(expected, own);
            assert!(*frame.unwrap().data == *expected);
        })?;
        Ok(lens.is_empty().then_some(()))
    })?;

    // QEMU 10 starts with every VLAN let through.
    control.send(Command::RemoveVlan(0x102), Spin)?;
    // The device keeps frames in order, so one was filtered out if the broadcast after it comes first.
    let (other, group) = (Mac([2, 0, 0, 0, 0, 9]), Mac([1, 0, 0x5e, 0, 0, 7]));
    for (command, expected) in [
        (Command::Promiscuous(false), [true, false, false, false]),
        (Command::AllMulticast(true), [true, false, true, false]),
        (Command::AllMulticast(false), [true, false, false, false]),
        (Command::Filter(&[group, other]), [true, true, true, false]),
        (Command::Filter(&[]), [true, false, false, false]),
        (Command::AddVlan(0x102), [true, false, false, true]),
        (Command::RemoveVlan(0x102), [true, false, false, false]),
        (Command::SetMac(other), [false, true, false, false]),
        (Command::SetMac(own), [true, false, false, false]),
    ] {
        interrupts::block_on(control.send_async(command))?;
        let probes = [(own, false), (other, false), (group, false), (own, true)];
        for ((address, tagged), expected) in probes.into_iter().zip(expected) {
            write_frame(&mut sent[..64], address);
            if tagged {
                sent[12..18].copy_from_slice(&[0x81, 0, 0x01, 0x02, ECHOED[0], ECHOED[1]]);
            }
            tx.send(&sent[..64], Spin)?;
            write_frame(&mut sent[..60], Mac([0xff; 6]));
            tx.send(&sent[..60], Spin)?;
            let arrived = rx.receive(&mut back, Halt(arch::sleep))? == 64;
            assert_eq!(arrived, expected, "{address}, tagged {tagged}, after {command:?}");
            if arrived {
                rx.receive(&mut back, Halt(arch::sleep))?;
            }
        }
    }
    Ok(())
}

/// DHCP, and then a TCP transfer both ways.
fn check_tcp_stack(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut net = Net::new(transport, platform.clone())?;
    attach(net.device());
    let mac = EthernetAddress(net.control.mac()?.expect("the device has an address").0);
    let mut interface = Interface::new(Config::new(mac.into()), &mut net, Instant::ZERO);
    let mut memory = Buffer::new(&platform, 16 * 1024)?;
    let mut places = [SocketStorage::EMPTY; 2];
    let mut sockets = SocketSet::new(&mut places[..]);

    let dhcp = sockets.add(dhcpv4::Socket::new());
    let address = poll_until(&mut net, &mut interface, &mut sockets, |sockets| {
        match sockets.get_mut::<dhcpv4::Socket>(dhcp).poll()? {
            dhcpv4::Event::Configured(lease) => Some(lease.address),
            dhcpv4::Event::Deconfigured => None,
        }
    })?;
    interface.update_ip_addrs(|addresses| addresses.push(address.into()).unwrap());
    println!("leased: {address}");

    let (incoming, outgoing) = memory.split_at_mut(8 * 1024);
    let mut socket =
        tcp::Socket::new(tcp::SocketBuffer::new(incoming), tcp::SocketBuffer::new(outgoing));
    socket.set_ack_delay(None);
    socket.set_nagle_enabled(false);
    socket.connect(interface.context(), SERVER, 50000).unwrap();
    let (tcp, mut sent, mut echoed) = (sockets.add(socket), 0, 0);
    let byte = |number: usize| (number % 251) as u8;
    poll_until(&mut net, &mut interface, &mut sockets, |sockets| {
        let socket = sockets.get_mut::<tcp::Socket>(tcp);
        assert!(socket.is_open(), "the connection closed after {echoed} bytes");
        while sent < TRANSFER && socket.send_slice(&[byte(sent)]) == Ok(1) {
            sent += 1;
        }
        let mut back = [0];
        while socket.recv_slice(&mut back) == Ok(1) {
            assert_eq!(back, [!byte(echoed)], "byte {echoed} of the reply");
            echoed += 1;
        }
        (echoed == TRANSFER).then_some(())
    })?;
    println!("echoed over TCP: {echoed}");
    Ok(())
}

/// Runs the stack, asleep whenever it is idle, until `step` returns a value. This kernel has no clock,
/// so nothing is ever sent again: one lost frame would stop the check.
fn poll_until<'a, T>(
    net: &mut Net,
    interface: &mut Interface,
    sockets: &mut SocketSet<'a>,
    mut step: impl FnMut(&mut SocketSet<'a>) -> Option<T>,
) -> Result<T, Error> {
    wait::block_on(net, Halt(arch::sleep), |net| {
        loop {
            let value = step(sockets);
            if value.is_some() || interface.poll(Instant::ZERO, net, sockets) == PollResult::None {
                return Ok(value);
            }
        }
    })
}
