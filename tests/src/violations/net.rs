//! Drivers that each violate one rule of the network device.

use virtq::device::{Device, Needs, Setup};
use virtq::dma::AnyPlatform;
use virtq::queue::{Readable, Writable};
use virtq::wire::net::{self, Config};
use virtq::wire::{Field, Le16, QueueIndex, Wire};
use virtq::{Buffer, DeviceType, Features, Options, Queue, field};
use virtq_emu::rules;
use virtq_emu::{Attached, Interface, Machine, Model, NetDevice, Violation};

use super::Case;

/// A driver that submits any request, to a device with two pairs of queues.
pub struct RawNetDriver {
    /// The queues that are set up. Requests go to the first.
    queues: Vec<Queue<(Option<Readable>, Option<Writable>)>>,
    handle: Device,
    /// The host side of the device.
    pub device: Attached<NetDevice>,
}

impl RawNetDriver {
    /// Negotiates `features`, and sets up the queues at `indices` with 8 entries. The MTU is 9000.
    pub fn new(interface: Interface, features: Features, indices: &[u16]) -> Self {
        let machine = Machine::new();
        let model = Model::new(interface).without(Features::ANY_LAYOUT);
        let device = machine.attach(NetDevice::new().with_pairs(2).with_mtu(9000), model);
        let needs = Needs { device_type: DeviceType::NETWORK, features, queues: 5 };
        let options = Options::new().queue_size(8);
        let mut setup = Setup::new(device.transport(), machine.platform(), needs, options).unwrap();
        let queues =
            indices.iter().map(|&index| Queue::new(&mut setup, QueueIndex(index)).unwrap());
        Self { queues: queues.collect(), handle: setup.finish().unwrap(), device }
    }

    /// Submits `request`, and `reply_len` bytes for a reply. Either may be empty.
    pub fn submit_request(&mut self, request: &[u8], reply_len: usize) {
        let platform: &AnyPlatform = self.handle.platform();
        let allocate = |len| (len != 0).then(|| Buffer::new(platform, len).unwrap());
        let mut readable = allocate(request.len());
        readable.iter_mut().for_each(|buffer| buffer.copy_from_slice(request));
        self.queues[0].submit((readable.map(Readable), allocate(reply_len).map(Writable))).unwrap();
        self.queues[0].kick();
        self.device.step();
    }

    /// Posts `count` receive buffers of `len` bytes.
    pub fn post_buffers(&mut self, count: usize, len: usize) {
        (0..count).for_each(|_| self.submit_request(&[], len));
    }

    /// Makes a frame of `len` bytes arrive.
    pub fn inject_frame(&self, len: usize) {
        self.device.with(|host| host.inject(&vec![0; len])).unwrap();
        self.device.step();
    }
}

/// Submits `len` bytes that begin with `start` on a queue, and `reply_len` bytes for a reply.
fn submit(
    interface: Interface,
    queue: u16,
    start: &[u8],
    len: usize,
    reply_len: usize,
) -> Vec<Violation> {
    let features = net::CSUM | net::HOST_TSO4 | net::CTRL_VQ | net::MQ | net::MTU;
    let mut driver = RawNetDriver::new(interface, features, &[queue]);
    driver.inject_frame(60);
    driver.submit_request(&[start, &vec![0; len - start.len()]].concat(), reply_len);
    driver.device.violations()
}

fn modern(queue: u16, start: &[u8], len: usize, reply_len: usize) -> Vec<Violation> {
    submit(Interface::Mmio, queue, start, len, reply_len)
}

/// Sends 3000 bytes of TCP over IPv4 for segmentation, with the request's byte at `offset` replaced.
fn send_gso(offset: usize, value: u8) -> Vec<Violation> {
    let mut start = [0; 12 + 54];
    start[..10].copy_from_slice(&[1, 1, 54, 0, 200, 0, 34, 0, 16, 0]);
    start[24..36].copy_from_slice(&[0x08, 0x00, 0x45, 0, 0x0b, 0xe0, 0, 0, 0, 0, 64, 6]);
    start[58..64].copy_from_slice(&[0x50, 0, 0, 0, 0x0b, 0xd2]);
    assert_eq!(modern(1, &start, start.len() + 3000, 0), [], "the unmodified request is valid");
    start[offset] = value;
    modern(1, &start, start.len() + 3000, 0)
}

fn write_config<T: Wire>(interface: Interface, field: Field<T>, value: T) -> Vec<Violation> {
    let driver = RawNetDriver::new(interface, net::MAC, &[]);
    driver.handle.write_config(field, value).unwrap();
    driver.device.violations()
}

/// Posts `count` buffers of `len` bytes for a frame of the MTU.
fn receive_jumbo_frame(framing: Features, count: usize, len: usize) -> Vec<Violation> {
    let mut driver = RawNetDriver::new(Interface::Mmio, net::MTU | framing, &[0]);
    driver.post_buffers(count, len);
    driver.inject_frame(9014);
    driver.device.violations()
}

/// Enables two pairs, with only the queues at `indices` set up.
fn enable_two_pairs(indices: &[u16]) -> Vec<Violation> {
    let mut driver = RawNetDriver::new(Interface::Mmio, net::CTRL_VQ | net::MQ, indices);
    driver.submit_request(&[4, 0, 2, 0], 1);
    driver.device.violations()
}

/// Each case violates its rule.
pub const CASES: &[Case] = &[
    (rules::NET_HEADER, || modern(0, &[], 1526, 0)),
    (rules::NET_HEADER, || modern(0, &[], 0, 11)),
    (rules::NET_HEADER, || modern(1, &[], 11, 0)),
    (rules::NET_HEADER, || modern(1, &[], 72, 1)),
    (rules::NET_TX, || modern(1, &[2], 72, 0)),
    (rules::NET_TX, || modern(1, &[0, 4], 72, 0)),
    // GSO_ECN, which was not negotiated, and GSO_UDP.
    (rules::NET_TX, || send_gso(1, 0x81)),
    (rules::NET_TX, || send_gso(1, 3)),
    // flags, gso_size, csum_start and csum_offset.
    (rules::NET_TX_GSO, || send_gso(0, 0)),
    (rules::NET_TX_GSO, || send_gso(4, 0)),
    (rules::NET_TX_GSO, || send_gso(6, 14)),
    (rules::NET_TX_GSO, || send_gso(8, 6)),
    // The EtherType, the IP length, the protocol, the TCP header's length and the checksum.
    (rules::NET_TX_GSO, || send_gso(24, 0x86)),
    (rules::NET_TX_GSO, || send_gso(28, 0x0c)),
    (rules::NET_TX_GSO, || send_gso(35, 17)),
    (rules::NET_TX_GSO, || send_gso(58, 0x40)),
    (rules::NET_TX_GSO, || send_gso(62, 0)),
    (rules::NET_CONFIG, || write_config(Interface::Mmio, field!(Config, mac), [2; 6])),
    (rules::NET_CONFIG, || write_config(Interface::Pci, field!(Config, mtu), Le16::new(1500))),
    (rules::NET_CONFIG, || {
        write_config(Interface::LegacyPci, field!(Config, status), Le16::new(1))
    }),
    // One buffer is too short, a ring of them is, and too few are posted.
    (rules::NET_RX_SIZE, || receive_jumbo_frame(Features::empty(), 8, 9025)),
    (rules::NET_RX_SIZE, || receive_jumbo_frame(net::MRG_RXBUF, 8, 1024)),
    (rules::NET_RX_SIZE, || receive_jumbo_frame(net::MRG_RXBUF, 5, 1526)),
    (rules::NET_PAIRS, || enable_two_pairs(&[4, 0, 1])),
    (rules::NET_PAIRS, || enable_two_pairs(&[4, 0, 1, 2])),
    // RX_ALLUNI, RX_NOBCAST, MQ_RSS_CONFIG, NOTF_COAL_RX_SET and NOTF_COAL_VQ_SET.
    (rules::NET_CONTROL, || modern(4, &[0, 2, 1], 3, 1)),
    (rules::NET_CONTROL, || modern(4, &[0, 5, 1], 3, 1)),
    (rules::NET_CONTROL, || modern(4, &[4, 1], 16, 1)),
    (rules::NET_CONTROL, || modern(4, &[6, 1], 10, 1)),
    (rules::NET_CONTROL, || modern(4, &[6, 2], 14, 1)),
    (rules::NET_TX, || modern(1, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff], 70, 0)),
    (rules::NET_TX_CHECKSUM, || modern(1, &[1, 0, 0, 0, 0, 0, 59, 0], 72, 0)),
    (rules::NET_MTU, || modern(1, &[], 12 + 13, 0)),
    (rules::NET_MTU, || modern(1, &[], 12 + 9019, 0)),
    (rules::NET_PAIRS, || modern(3, &[], 72, 0)),
    (rules::NET_CONTROL, || modern(4, &[4, 0, 1, 0], 4, 0)),
    (rules::NET_CONTROL, || modern(4, &[4, 0, 3, 0], 4, 1)),
    (rules::NET_CONTROL, || modern(4, &[0, 0, 1], 3, 1)),
    (rules::NET_FRAMING, || submit(Interface::LegacyMmio, 1, &[], 70, 0)),
];
