//! The network driver, and a loopback network device.

use std::collections::VecDeque;

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::net::{Command, IpVersion, Mac, NetOptions, PartialChecksum};
use virtq::queue::BufferGuard;
use virtq::wire::net::{CSUM, IpPacket, MRG_RXBUF, sum_words};
use virtq::{Error, Features, Net, Options, Platform, Transport};
use virtq_emu::NetDevice;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

/// Long enough for a frame to take two merged buffers.
const MTU: u16 = 2000;
const ETHERNET_HEADER_LEN: usize = 14;
const MAX_FRAME_LEN: usize = MTU as usize + ETHERNET_HEADER_LEN;
/// Long enough for a frame to take two of the merged buffers of large receive.
const MAX_TSO_LEN: u16 = 24_000;
const MSS: u16 = 1000;
/// Fewer than the device can buffer, so that it drops none.
const MAX_FRAMES_IN_FLIGHT: usize = 24;

type Context<'a> = DriverContext<'a, NetDevice>;

#[derive(Arbitrary, Clone, Copy)]
pub struct NetTarget {
    declines_merged_buffers: bool,
    declines_checksums: bool,
    has_two_pairs: bool,
    has_receive_offload: bool,
}

#[derive(Arbitrary)]
enum Operation {
    RoundTrip,
    Push,
    Kick,
    StepDevice,
    Reap { limit: u8 },
    Receive,
    ReceiveAsync,
    SetArmed(bool),
    HandleInterrupt,
    ReadConfig,
    OpenPairs,
    SendCommand { argument: u8 },
}

impl DeviceTarget for NetTarget {
    type Model = NetDevice;
    type Driver = Net;

    fn new_model(self) -> NetDevice {
        NetDevice::looped().with_mtu(MTU).with_pairs(2)
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Net, Error> {
        let mut declined = Features::empty();
        declined.set(MRG_RXBUF, self.declines_merged_buffers);
        declined.set(CSUM, self.declines_checksums);
        let pairs = 1 + u16::from(self.has_two_pairs && !transport.is_legacy());
        let mut options = NetOptions::from(options.without(declined)).buffers(3, 2).pairs(pairs);
        if self.has_receive_offload {
            options = options.receive_offload().vlan_filter();
        }
        // Their buffers are large, so they are left out with two pairs.
        if !self.has_two_pairs {
            options = options.segmentation_offload(MAX_TSO_LEN);
        }
        if !self.has_two_pairs && self.has_receive_offload {
            options = options.large_receive();
        }
        Net::with_options(transport, platform, options)
    }

    fn get_device(net: &Net) -> &Device {
        net.device()
    }

    fn run_operations(self, net: Net, context: &Context<'_>, input: &mut FuzzInput<'_>) {
        let mut loopback = Loopback { net, context, expected: VecDeque::new() };
        let mut other_pairs = Vec::new();
        while let Some(operation) = input.next_operation() {
            let Net { rx, tx, control } = &mut loopback.net;
            match operation {
                Operation::RoundTrip => {
                    loopback.push_frame(input);
                    loopback.receive_frame();
                }
                Operation::Push => loopback.push_frame(input),
                Operation::Kick => _ = context.check(tx.kick()),
                Operation::StepDevice => control.device().idle(),
                Operation::Reap { limit } => loopback.reap_frames(usize::from(limit % 16)),
                Operation::Receive => loopback.receive_frame(),
                Operation::ReceiveAsync => loopback.poll_receive(),
                Operation::SetArmed(true) => _ = (rx.arm(), tx.arm()),
                Operation::SetArmed(false) => _ = (rx.disarm(), tx.disarm()),
                Operation::HandleInterrupt => _ = control.device().interrupts().handle(),
                Operation::ReadConfig => {
                    context.check(control.mac());
                    let is_up = context.check(control.is_link_up());
                    context.expect(is_up != Some(false), "the link is down");
                }
                Operation::OpenPairs => {
                    let pairs = context.check(control.open_pairs(context.timeout()));
                    other_pairs.extend(pairs.into_iter().flatten());
                }
                Operation::SendCommand { argument } => {
                    let macs = [0, 1, 2].map(|shift| Mac([argument >> shift; 6]));
                    let command = input.choose(&[
                        Command::Filter(&macs),
                        Command::SetMac(macs[0]),
                        Command::Promiscuous(argument & 1 != 0),
                    ]);
                    context.check(control.send(command, context.timeout()));
                }
            }
        }
        loopback.receive_frame();
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        let header_with_checksum = [1, 0, 0, 0, 0, 0, 14, 0, 6, 0, 0, 0];
        let header_with_gso = [1, 1, 54, 0, 10, 0, 34, 0, 16, 0, 0, 0];
        vec![
            // A receive buffer, and three frames.
            Vec::new(),
            [&[0; 12][..], &[0xff; 60]].concat(),
            [&header_with_checksum[..], &[0xff; 60]].concat(),
            [&header_with_gso[..], &make_tcp_frame(IpVersion::V4, 0, &[7; 25])].concat(),
            // RX_PROMISC, MAC_TABLE_SET, MAC_ADDR_SET, VLAN_ADD and MQ_VQ_PAIRS_SET.
            vec![0, 0, 1],
            [&[1, 0, 1, 0, 0, 0][..], &[2; 6], &[0; 4]].concat(),
            vec![1, 1, 2, 2, 2, 2, 2, 2],
            vec![2, 0, 5, 0],
            vec![4, 0, 2, 0],
        ]
    }
}

struct Loopback<'a> {
    net: Net,
    context: &'a Context<'a>,
    /// The frames that have been pushed and not yet received.
    expected: VecDeque<Vec<u8>>,
}

impl Loopback<'_> {
    fn push_frame(&mut self, input: &mut FuzzInput<'_>) {
        let len = input.choose(&[60, ETHERNET_HEADER_LEN, 1518, 1519, 1530, 1531, MAX_FRAME_LEN]);
        let (fill, checksum_offset): (u8, u8) = input.read();
        if self.expected.len() >= MAX_FRAMES_IN_FLIGHT {
            return;
        }
        let version = if fill & 1 == 0 { IpVersion::V4 } else { IpVersion::V6 };
        if fill & 6 == 6 && self.net.tx.max_tso_len(version).is_some() {
            return self
                .push_tcp_frame(version, &vec![fill; 1 + 90 * usize::from(checksum_offset)]);
        }
        let mut frame = vec![fill; len];
        frame[..ETHERNET_HEADER_LEN].fill(0xff);
        let checksum = Some(PartialChecksum { start: 14, offset: checksum_offset.into() })
            .filter(|checksum| fill & 1 != 0 && checksum.is_within(len));
        let write_frame = |buffer: &mut BufferGuard<'_>| {
            buffer.copy_from_slice(&frame);
            Ok(())
        };
        let result = match checksum {
            Some(checksum) => self.net.tx.push_partial(len, checksum, write_frame),
            None => self.net.tx.push(len, write_frame),
        };
        if self.context.check(result).flatten().is_some() {
            checksum.and_then(|checksum| checksum.finish(&mut frame));
            self.expected.push_back(frame);
        }
    }

    fn push_tcp_frame(&mut self, version: IpVersion, payload: &[u8]) {
        let frame = make_tcp_frame(version, 0, payload);
        let result = self.net.tx.push_tcp(frame.len(), MSS, |buffer| {
            buffer.copy_from_slice(&frame);
            Ok(())
        });
        if self.context.check(result).flatten().is_some() {
            let is_whole = self.net.device().features().contains(version.guest_tso());
            let segments = payload.chunks(if is_whole { payload.len() } else { MSS.into() });
            self.expected.extend(
                segments.zip(0..).map(|(data, index)| make_tcp_frame(version, index, data)),
            );
        }
    }

    fn reap_frames(&mut self, limit: usize) {
        let context = self.context;
        context.check(self.net.rx.reap(limit, |frame| {
            let Some(mut frame) = context.check(frame) else { return };
            frame.finish_checksum();
            check_frame(&frame.data, self.expected.pop_front(), context);
        }));
    }

    fn poll_receive(&mut self) {
        let (context, mut buffer) = (self.context, [0; MAX_TSO_LEN as usize]);
        let result = context.poll_once(self.net.rx.receive_async(&mut buffer));
        if let Some(len) = context.check(result).flatten() {
            check_frame(&buffer[..len], self.expected.pop_front(), context);
        }
    }

    fn receive_frame(&mut self) {
        let (context, mut buffer) = (self.context, [0; MAX_TSO_LEN as usize]);
        context.check(self.net.tx.kick());
        if let Some(expected) = self.expected.pop_front()
            && let Some(len) = context.check(self.net.rx.receive(&mut buffer, context.timeout()))
        {
            check_frame(&buffer[..len], Some(expected), context);
        }
    }
}

/// Segment `index` of a TCP stream, with valid checksums.
fn make_tcp_frame(version: IpVersion, index: u16, payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![0xff; 12];
    let tcp_len = 20 + payload.len() as u16;
    if version == IpVersion::V4 {
        let mut words = [0x4500, 20 + tcp_len, index, 0, 0x4006, 0, 1, 2, 3, 4];
        words[5] = !sum_words(words.map(u16::to_be_bytes).as_flattened());
        frame.extend([0x0800].into_iter().chain(words).flat_map(u16::to_be_bytes));
    } else {
        let words = [0x86dd, 0x6000, 0, tcp_len, 0x0640].into_iter().chain(1..=16);
        frame.extend(words.flat_map(u16::to_be_bytes));
    }
    frame
        .extend([0, 0, 0, index * MSS, 0, 0, 0x5010, 0, 0, 0].map(u16::to_be_bytes).as_flattened());
    frame.extend(payload);
    let packet = IpPacket::parse(&frame).expect("the headers are valid");
    packet.prepare_checksum(&mut frame).and_then(|checksum| checksum.finish(&mut frame));
    frame
}

fn check_frame(frame: &[u8], expected: Option<Vec<u8>>, context: &Context<'_>) {
    assert!(frame.len() >= ETHERNET_HEADER_LEN, "a frame has no Ethernet header: {frame:?}");
    context
        .expect(expected.as_deref() == Some(frame), "a received frame differs from the one sent");
}
