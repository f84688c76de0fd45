//! Network offloads and two pairs of queues, on a tap device. Linux is the TCP peer.

use core::net::{Ipv4Addr, Ipv6Addr};

use smoltcp::iface::{Config, Interface, PollResult, SocketSet, SocketStorage};
use smoltcp::phy::{self, Device, DeviceCapabilities};
use smoltcp::socket::tcp;
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpAddress, IpCidr};
use virtq::dma::AnyPlatform;
use virtq::net::{Checksum, IpVersion, MAX_GSO_FRAME_LEN, NetOptions, Offloaded, Pair};
use virtq::wait::Source;
use virtq::wire::net::MRG_RXBUF;
use virtq::{AnyTransport, Buffer, Error, Halt, Net, Options, RequestError, Spin, wait};

use super::{Check, attach};
use crate::{arch, console, interrupts};

/// The host expects the transfers in this order.
pub const CHECKS: &[Check] = &[check_without_offloads, check_adapter, check_second_pair];

const TRANSFER_LEN: usize = 512 * 1024;
const SOCKET_BUFFER_LEN: usize = 128 * 1024;
const MSS: u16 = 1400;

/// With one transmit buffer, the host's scheduling cannot change how many kicks the device suppresses.
fn create_options(options: Options) -> NetOptions {
    NetOptions::from(options).buffers(48, 1)
}

fn check_without_offloads(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut net = Net::with_options(transport, platform.clone(), create_options(Options::new()))?;
    attach(net.device());
    println!("waiting for the bridge: tap");
    console::wait_for_host();
    exchange_streams(&mut net, IpVersion::V4, 50000, &platform, |net, step| {
        poll_asleep(net, step)
    })?;
    exchange_streams(&mut net, IpVersion::V6, 50001, &platform, |net, step| poll_asleep(net, step))
}

/// Checksums both ways and large receive under `smoltcp`, which segments only TCP over IPv4.
fn check_adapter(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let options = create_options(Options::new()).large_receive().segmentation_offload(u16::MAX);
    let mut net = Offloaded::new(Net::with_options(transport, platform.clone(), options)?);
    attach(Source::device(&net));
    exchange_streams(&mut net, IpVersion::V4, 50002, &platform, |net, step| {
        poll_asleep(net, step)
    })?;
    exchange_streams(&mut net, IpVersion::V6, 50003, &platform, |net, step| poll_asleep(net, step))
}

/// The driver's own calls, on the second pair. Without merged buffers, a legacy header has 10 bytes.
fn check_second_pair(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let options = NetOptions::from(Options::new().without(MRG_RXBUF)).buffers(3, 1).pairs(2);
    let options = options.large_receive().segmentation_offload(u16::MAX);
    let mut net = Net::with_options(transport, platform.clone(), options)?;
    attach(net.device());
    let pair = net.control.open_pairs(Spin)?.next().expect("the device has two pairs");
    let [rx_frame, tx_frame] = [(); 2].map(|()| Buffer::new(&platform, MAX_GSO_FRAME_LEN));
    let mut device = TwoPairs { net, pair, rx_frame: rx_frame?, tx_frame: tx_frame?, max_len: 0 };
    for (version, port) in [(IpVersion::V4, 50004), (IpVersion::V6, 50005)] {
        exchange_streams(&mut device, version, port, &platform, |device, step| {
            while !step(device) {}
            Ok(())
        })?;
        println!("longest frame on the second pair: {}", core::mem::take(&mut device.max_len));
    }
    Ok(())
}

/// Polls the stack until it is idle, and returns whether the transfer is complete.
type Step<'a, D> = &'a mut dyn FnMut(&mut D) -> bool;

fn poll_asleep<D: Source>(device: &mut D, step: Step<'_, D>) -> Result<(), Error> {
    wait::block_on(device, Halt(arch::sleep), |device| Ok(step(device).then_some(())))
}

/// Sends a stream to the host from `port`, and checks the one that it sends back. This kernel has no
/// clock, so nothing is retransmitted: a segment that Linux discards stops the check.
fn exchange_streams<D: Device>(
    device: &mut D,
    version: IpVersion,
    port: u16,
    platform: &AnyPlatform,
    run: fn(&mut D, Step<'_, D>) -> Result<(), Error>,
) -> Result<(), Error> {
    let [host, guest] = [1, 2].map(|last| match version {
        IpVersion::V4 => IpAddress::from(Ipv4Addr::new(192, 0, 2, last)),
        IpVersion::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last.into()).into(),
    });
    let config = Config::new(EthernetAddress([2, 0, 0, 0, 0, 2]).into());
    let mut interface = Interface::new(config, device, Instant::ZERO);
    interface.update_ip_addrs(|addresses| addresses.push(IpCidr::new(guest, 24)).unwrap());
    let mut memory = Buffer::new(platform, 2 * SOCKET_BUFFER_LEN)?;
    let (incoming, outgoing) = memory.split_at_mut(SOCKET_BUFFER_LEN);
    let mut socket =
        tcp::Socket::new(tcp::SocketBuffer::new(incoming), tcp::SocketBuffer::new(outgoing));
    socket.set_ack_delay(None);
    socket.set_nagle_enabled(false);
    socket.connect(interface.context(), (host, 7), port).unwrap();
    let mut storage = [SocketStorage::EMPTY];
    let mut sockets = SocketSet::new(&mut storage[..]);
    let handle = sockets.add(socket);

    let (mut sent, mut received) = (0..TRANSFER_LEN, 0..TRANSFER_LEN);
    let get_byte = |offset: usize| (offset % 251) as u8;
    run(device, &mut |device| {
        loop {
            let socket = sockets.get_mut::<tcp::Socket>(handle);
            if !socket.is_open() {
                assert!(received.is_empty(), "the connection closed before {received:?}");
                return true;
            }
            // Each call covers one contiguous part of a ring buffer.
            for _ in 0..2 {
                let _ = socket.send(|bytes| {
                    let pairs = bytes.iter_mut().zip(&mut sent);
                    (pairs.map(|(byte, offset)| *byte = get_byte(offset)).count(), ())
                });
                let _ = socket.recv(|bytes| {
                    for &mut byte in &mut *bytes {
                        let offset = received.next().expect("the stream is too long");
                        assert!(byte == !get_byte(offset), "byte {offset} of the reply is wrong");
                    }
                    (bytes.len(), ())
                });
            }
            if received.is_empty() {
                socket.close();
            }
            if interface.poll(Instant::ZERO, device, &mut sockets) == PollResult::None {
                return false;
            }
        }
    })
}

/// Sends on the second pair, and receives on both. `smoltcp` sees a long MTU and verifies every checksum.
struct TwoPairs {
    net: Net,
    pair: Pair,
    rx_frame: Buffer,
    tx_frame: Buffer,
    /// The length of the longest frame with an `mss` and a partial checksum on the second pair.
    max_len: usize,
}

struct ReceivedFrame<'a>(&'a [u8]);

struct FrameSender<'a>(&'a mut virtq::net::Tx, &'a mut [u8]);

impl Device for TwoPairs {
    type RxToken<'a> = ReceivedFrame<'a>;
    type TxToken<'a> = FrameSender<'a>;

    fn receive(&mut self, _: Instant) -> Option<(ReceivedFrame<'_>, FrameSender<'_>)> {
        let rx = match self.pair.rx.peek().unwrap() {
            Some(frame) => {
                if frame.mss.is_some() && matches!(frame.checksum, Checksum::Partial(_)) {
                    self.max_len = self.max_len.max(frame.data.len());
                }
                &mut self.pair.rx
            }
            None => &mut self.net.rx,
        };
        let len = rx.try_receive(&mut self.rx_frame).unwrap()?;
        Some((
            ReceivedFrame(&self.rx_frame[..len]),
            FrameSender(&mut self.pair.tx, &mut self.tx_frame),
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<FrameSender<'_>> {
        Some(FrameSender(&mut self.pair.tx, &mut self.tx_frame))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = u16::MAX.into();
        capabilities.checksum.tcp = phy::Checksum::Rx;
        capabilities
    }
}

impl phy::RxToken for ReceivedFrame<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for FrameSender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let Self(tx, buffer) = self;
        let frame = &mut buffer[..len];
        let value = write(frame);
        match interrupts::block_on(tx.send_tcp_async(frame, MSS)) {
            Err(Error::BadRequest(RequestError::NotTcp)) => tx.send(frame, Spin).unwrap(),
            result => result.unwrap(),
        }
        value
    }
}
