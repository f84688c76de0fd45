//! A network device, linked to a test, to another device or to itself (§5.1).

mod control;
mod datapath;
mod gso;
mod link;
mod rx_capacity;

use std::sync::Arc;
use std::task::Waker;

use virtq::wire::net::{self, Header, HeaderMrgRxbuf, Mac};
use virtq::wire::{ByteOrder, DeviceType, Features, Le16, QueueIndex};
use zerocopy::IntoBytes;

use self::control::Settings;
use self::datapath::Datapath;
pub use self::datapath::FrameCounts;
use self::link::{FrameQueue, HEADER_LEN, Link};
use self::rx_capacity::RxCapacityChecker;
use super::{ConfigRules, Device, Queues};
use crate::rules::{self, Violation};

/// A network device. A test [injects](Self::inject) frames and [takes](Self::take_sent) those that
/// were sent, or [cables](Self::cabled) two devices together.
///
/// Frames keep their order, and none is lost to a full queue: a frame waits for the driver's buffers,
/// and a transmit queue waits while [`BACKLOG`](Self::BACKLOG) frames are on the link.
///
/// A TCP frame that a driver leaves to the device to segment reaches a driver with large receive whole.
/// Any other driver, and [`take_sent`](Self::take_sent), gets its segments.
///
/// ```
/// use virtq::{Net, Spin};
/// use virtq_emu::{Machine, NetDevice};
///
/// let machine = Machine::threaded();
/// let [left, right] = NetDevice::cabled().map(|device| machine.attach_mmio(device));
/// let mut sender = Net::new(left.transport(), machine.platform())?;
/// let mut receiver = Net::new(right.transport(), machine.platform())?;
///
/// sender.tx.send(&[0xff; 60], Spin)?;
/// assert_eq!(receiver.rx.receive(&mut [0; 1518], Spin)?, 60);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct NetDevice {
    /// The address after each reset.
    mac: Mac,
    max_pairs: u16,
    datapath: Datapath,
    inbound: Arc<Link>,
    outbound: Arc<Link>,
}

/// Why a frame was not injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InjectError {
    /// The link holds [`NetDevice::BACKLOG`] frames.
    #[error("{} frames are waiting already; let the driver receive some", NetDevice::BACKLOG)]
    Full,
    /// No MTU allows a frame of this length.
    #[error("no MTU allows a frame of {0} bytes")]
    TooLong(usize),
}

impl NetDevice {
    /// The maximum number of frames on the link, in each direction.
    pub const BACKLOG: usize = link::CAPACITY;

    /// A device with the address `02:00:00:00:00:01`, an MTU of 1500, one pair of queues, and its link
    /// up.
    pub fn new() -> Self {
        let mac = Mac([2, 0, 0, 0, 0, 1]);
        let datapath = Datapath {
            mtu: net::ETH_DATA_LEN,
            is_link_up: true,
            settings: Settings::new(mac),
            rx_capacity: RxCapacityChecker::default(),
            counts: FrameCounts::default(),
        };
        Self { mac, max_pairs: 1, datapath, inbound: Arc::default(), outbound: Arc::default() }
    }

    /// Two devices, each of which receives what the other sends. The second's address ends in 2.
    ///
    /// A driver's wait steps only its own device, so on a stepped machine
    /// [flush](virtq::net::Tx::flush) the sender, or [step](crate::Machine::step) the machine.
    pub fn cabled() -> [Self; 2] {
        let first = Self::new();
        let (inbound, outbound) = (Arc::clone(&first.outbound), Arc::clone(&first.inbound));
        [first, Self { inbound, outbound, ..Self::new().with_mac(Mac([2, 0, 0, 0, 0, 2])) }]
    }

    /// A loopback device, which receives what it sends. A reset discards the frames on its link.
    pub fn looped() -> Self {
        let device = Self::new();
        Self { inbound: Arc::clone(&device.outbound), ..device }
    }

    /// Sets the address that the device has after each reset.
    #[must_use]
    pub fn with_mac(mut self, mac: Mac) -> Self {
        (self.mac, self.datapath.settings) = (mac, Settings::new(mac));
        self
    }

    /// Sets the MTU. The standard allows none below 68.
    #[must_use]
    pub fn with_mtu(mut self, mtu: u16) -> Self {
        self.datapath.mtu = mtu;
        self
    }

    /// Sets the number of pairs of queues, from 1 to 31.
    #[must_use]
    pub fn with_pairs(self, pairs: u16) -> Self {
        Self { max_pairs: pairs.clamp(1, 31), ..self }
    }

    /// Brings the link up, or takes it down. While it is down, frames are dropped both ways.
    pub fn set_link(&mut self, up: bool) {
        self.datapath.is_link_up = up;
    }

    /// Makes a frame arrive. It need not respect the MTU, nor have a whole Ethernet header.
    pub fn inject(&mut self, frame: &[u8]) -> Result<(), InjectError> {
        self.inject_with(Header::default(), frame)
    }

    /// Makes a frame arrive with this header. For a driver without `GUEST_CSUM`, the device
    /// finishes a partial checksum and clears the flags. For one without large receive, it segments a
    /// valid TCP frame that has a `gso_type`.
    pub fn inject_with(&mut self, header: Header, frame: &[u8]) -> Result<(), InjectError> {
        self.inject_packet(header, None, frame)
    }

    /// As [`inject_with`](Self::inject_with), with a `num_buffers` that may be incorrect, and with no
    /// segmentation.
    pub fn inject_forged(
        &mut self,
        header: HeaderMrgRxbuf,
        frame: &[u8],
    ) -> Result<(), InjectError> {
        self.inject_packet(header.hdr, Some(header.num_buffers), frame)
    }

    /// Takes the frames that the driver has sent and no other device has received, segmented and with
    /// their checksums finished.
    pub fn take_sent(&mut self) -> Vec<Vec<u8>> {
        self.outbound.with_frames(|frames| {
            let mut sent = Vec::with_capacity(frames.len());
            loop {
                frames.segment_front(Features::empty());
                let Some(mut packet) = frames.front() else { break sent };
                packet.prepare_checksum(Features::empty());
                sent.push(packet.frame().to_vec());
                frames.pop_front();
            }
        })
    }

    /// The frame counters.
    pub fn counts(&self) -> FrameCounts {
        self.datapath.counts
    }

    fn inject_packet(
        &mut self,
        header: Header,
        num_buffers: Option<Le16>,
        frame: &[u8],
    ) -> Result<(), InjectError> {
        if frame.len() > net::MAX_GSO_FRAME_LEN {
            return Err(InjectError::TooLong(frame.len()));
        }
        self.inbound.with_frames(|frames| {
            if frames.is_full() {
                return Err(InjectError::Full);
            }
            frames.push_with(frame.len(), |packet| {
                packet.set_header(header, num_buffers.unwrap_or(Le16::new(1)));
                packet.has_injected_count = num_buffers.is_some();
                packet.bytes[HEADER_LEN..].copy_from_slice(frame);
                Ok(())
            })
        })
    }

    fn is_loopback(&self) -> bool {
        Arc::ptr_eq(&self.inbound, &self.outbound)
    }
}

impl Default for NetDevice {
    fn default() -> Self {
        Self::new()
    }
}

impl Device for NetDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::NETWORK
    }

    fn features(&self) -> Features {
        let mut features = net::CSUM | net::GUEST_CSUM | net::MRG_RXBUF;
        features |= net::HOST_TSO4 | net::HOST_TSO6 | net::HOST_ECN;
        features |= net::GUEST_TSO4 | net::GUEST_TSO6 | net::GUEST_ECN;
        features |= net::MAC | net::MTU | net::STATUS;
        features |= net::CTRL_VQ | net::CTRL_RX | net::CTRL_VLAN | net::CTRL_MAC_ADDR;
        features.set(net::MQ, self.max_pairs > 1);
        features
    }

    fn queue_count(&self) -> u16 {
        2 * self.max_pairs + 1
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        queue.0.is_multiple_of(2) && queue.0 < 2 * self.max_pairs
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<net::Config>()
            .optional(6..8, net::STATUS)
            .optional(8..10, net::MQ)
            .optional(10..12, net::MTU)
            .read_only(0..12, rules::NET_CONFIG, "set the address with the MAC_ADDR_SET command")
            .legacy_writable(0..6)
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        let config = net::Config {
            mac: self.datapath.settings.mac.0,
            status: Le16::new(if self.datapath.is_link_up { net::S_LINK_UP } else { 0 }),
            max_virtqueue_pairs: Le16::new(self.max_pairs),
            mtu: Le16::new(self.datapath.mtu),
        };
        order.convert(config).as_bytes().to_vec()
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], _: ByteOrder) {
        let mac = self.datapath.settings.mac.0.iter_mut().skip(offset);
        mac.zip(bytes).for_each(|(octet, &byte)| *octet = byte);
    }

    fn attach(&mut self, waker: Waker) {
        self.inbound.set_receiver(waker.clone());
        self.outbound.set_sender(waker);
    }

    fn list_overdue_responses(&self) -> Vec<Violation> {
        self.datapath.rx_capacity.shortage.iter().cloned().collect()
    }

    fn reset(&mut self) {
        self.datapath.settings = Settings::new(self.mac);
        self.datapath.rx_capacity = RxCapacityChecker::default();
        // A loopback link is part of the device, so one driver's frames must not reach the next.
        if self.is_loopback() {
            self.inbound.with_own_frames(FrameQueue::clear);
        }
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let (features, is_loopback) = (queues.features(), self.is_loopback());
        let pair_count = if features.contains(net::MQ) { self.max_pairs } else { 1 };
        let datapath = &mut self.datapath;
        if features.contains(net::CTRL_VQ) {
            let (settings, [control, _]) = (&mut datapath.settings, net::pair_queues(pair_count));
            let mac = settings.mac;
            let missing_queue = (0..control.0).find(|&index| !queues.is_enabled(QueueIndex(index)));
            let result = queues.serve(control, |chain| {
                settings.serve_command(chain, features, pair_count, missing_queue)
            });
            if settings.mac != mac {
                queues.update_config();
            }
            result?;
        }
        let mut transmit = |frames: &mut FrameQueue| {
            (0..pair_count).try_for_each(|pair| datapath.transmit(queues, pair, frames))
        };
        // A loopback device receives in the same call as it transmits, so it needs no wake-up for that.
        if is_loopback {
            self.outbound.with_own_frames(&mut transmit)?;
        } else {
            self.outbound.with_frames(&mut transmit)?;
        }
        self.inbound.with_frames(|frames| datapath.receive(queues, frames))
    }
}
