//! The device's configuration, and its control queue.

use core::fmt;
use core::future::poll_fn;
use core::pin::pin;

use spin::mutex::SpinMutex;
use zerocopy::IntoBytes;

use super::pair::Pair;
use crate::device::{Device, Setup};
use crate::drivers::support::{QueueIter, copy};
use crate::logging::log_errors;
use crate::queue::{Exchange, Header, Readable, Status, Written};
use crate::wire::net::{self, Config, CtrlHeader, Mac};
use crate::wire::{Le16, Le32};
use crate::{Buffer, DeviceType, Error, RequestError, Spin, Wait, field};

/// The configuration and the control queue of a [`Net`](super::Net).
///
/// ```
/// use virtq::net::{Command, Mac};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::NetDevice::new());
/// # let mut net = virtq::Net::new(device.transport(), machine.platform())?;
///
/// let mac = Mac([2, 0, 0, 0, 0, 7]);
/// net.control.send(Command::SetMac(mac), virtq::Spin)?;
/// assert_eq!(net.control.mac()?, Some(mac));
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Control {
    exchange: Option<Exchange<ControlRequest>>,
    /// The pairs that have not been taken. The lock only makes this `Sync`.
    pairs: SpinMutex<QueueIter<Pair>>,
    device: Device,
    mtu: u16,
    pair_count: u16,
    /// Whether commands poll for their completion, as Linux's always do. Cloud Hypervisor derives the
    /// control queue's interrupt vector from the number of enabled queues, so it signals the wrong
    /// one unless every pair that it offers is enabled.
    is_polled: bool,
}

/// A command, its data in one or two parts, and the ack. Legacy devices and Cloud Hypervisor need a
/// descriptor for each.
type ControlRequest = (Header<CtrlHeader>, Readable, Option<Readable>, Status);

/// A request for [`Control::send`]. Filters are best-effort: other frames may still arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Command<'a> {
    /// Whether to receive every frame. Most devices do by default.
    Promiscuous(bool),
    /// Whether to receive every multicast frame.
    AllMulticast(bool),
    /// Changes the device's own address.
    SetMac(Mac),
    /// Receives frames for these addresses, unicast and multicast, as well as for the device's own.
    /// They replace any earlier ones.
    Filter(&'a [Mac]),
    /// Receives frames with this VLAN id. It needs [`vlan_filter`](super::NetOptions::vlan_filter).
    AddVlan(u16),
    /// Undoes [`AddVlan`](Self::AddVlan).
    RemoveVlan(u16),
}

impl Control {
    pub(super) fn new(
        setup: &mut Setup,
        offered_pairs: u16,
        mtu: u16,
        pairs: QueueIter<Pair>,
    ) -> Result<Self, Error> {
        // Only one command fits, so one that timed out cannot take effect after a later one.
        *setup.options_mut() = setup.options_mut().queue_depth(4).indirect_entries(0);
        let has_queue = setup.device().features().contains(net::CTRL_VQ);
        let [index, _] = net::pair_queues(offered_pairs);
        let exchange = has_queue.then(|| Exchange::new(setup, index)).transpose()?;
        let pair_count = pairs.len() as u16;
        Ok(Self {
            exchange,
            pairs: SpinMutex::new(pairs),
            device: setup.device().clone(),
            mtu,
            pair_count,
            is_polled: pair_count < offered_pairs,
        })
    }

    pub(super) fn take_pair(&mut self) -> Option<Pair> {
        self.pairs.get_mut().next()
    }

    /// The device's address. If it has none, choose a random, locally administered one.
    pub fn mac(&self) -> Result<Option<Mac>, Error> {
        let read = || self.device.with_config(|config| config.get(field!(Config, mac)).map(Mac));
        self.device.features().contains(net::MAC).then(read).transpose()
    }

    /// The maximum payload of a frame.
    pub fn mtu(&self) -> usize {
        self.mtu.into()
    }

    /// Whether the link is up, which it always is without `STATUS`. A change is a
    /// [configuration change](Device::config_change).
    pub fn is_link_up(&self) -> Result<bool, Error> {
        if !self.device.features().contains(net::STATUS) {
            return Ok(true);
        }
        let status = self.device.with_config(|config| config.get(field!(Config, status)))?;
        Ok(status.get() & net::S_LINK_UP != 0)
    }

    /// Executes a command. [`Error::Unsupported`] means that the device rejected it.
    pub fn send(&mut self, command: Command<'_>, wait: impl Wait) -> Result<(), Error> {
        log_errors!(NETWORK, self.call(self.encode(command)?, wait))
    }

    /// As [`send`](Self::send), on any executor.
    pub async fn send_async(&self, command: Command<'_>) -> Result<(), Error> {
        log_errors!(NETWORK, async { self.call_async(self.encode(command)?).await })
    }

    /// Activates the pairs after the first, and returns each once. There are as many as
    /// [`NetOptions::pairs`](super::NetOptions::pairs) and the device allow, which may be none. The
    /// device steers frames to all of them.
    ///
    /// ```
    /// use virtq::{Net, Spin, net::NetOptions};
    /// # let machine = virtq_emu::Machine::threaded();
    /// # let device = machine.attach_mmio(virtq_emu::NetDevice::new().with_pairs(4));
    /// # let (transport, platform) = (device.transport(), machine.platform());
    ///
    /// let mut net = Net::with_options(transport, platform, NetOptions::new().pairs(2))?;
    /// for mut pair in net.control.open_pairs(Spin)? {
    ///     std::thread::spawn(move || pair.tx.send(&[0xff; 60], Spin)).join().unwrap()?;
    /// }
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn open_pairs(
        &mut self,
        wait: impl Wait,
    ) -> Result<impl ExactSizeIterator<Item = Pair>, Error> {
        if let Some(request) = self.prepare_pairs()? {
            self.call(request, wait)?;
        }
        Ok(self.pairs.get_mut())
    }

    /// As [`open_pairs`](Self::open_pairs), on any executor.
    pub async fn open_pairs_async(&mut self) -> Result<impl ExactSizeIterator<Item = Pair>, Error> {
        if let Some(request) = self.prepare_pairs()? {
            self.call_async(request).await?;
        }
        Ok(self.pairs.get_mut())
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Kicks the additional receive queues, and returns the command that activates them.
    fn prepare_pairs(&mut self) -> Result<Option<ControlRequest>, Error> {
        self.pairs.get_mut().slots.iter_mut().flatten().for_each(|pair| pair.rx.kick());
        let encode = || self.encode_u16(CtrlHeader::MQ_VQ_PAIRS_SET, self.pair_count);
        (self.pair_count > 1).then(encode).transpose()
    }

    fn call(&mut self, request: ControlRequest, mut wait: impl Wait) -> Result<(), Error> {
        let exchange = self
            .exchange
            .as_mut()
            .ok_or(Error::missing_features(DeviceType::NETWORK, net::CTRL_VQ))?;
        let completion = if self.is_polled && wait.sleeps() {
            exchange.call(request, Spin.until(|| wait.expired()))
        } else {
            exchange.call(request, wait)
        };
        check_ack(completion?.written)
    }

    async fn call_async(&self, request: ControlRequest) -> Result<(), Error> {
        let exchange = self
            .exchange
            .as_ref()
            .ok_or(Error::missing_features(DeviceType::NETWORK, net::CTRL_VQ))?;
        let mut call = pin!(exchange.call_async(request));
        let completion = poll_fn(|context| {
            let poll = call.as_mut().poll(context);
            if self.is_polled && poll.is_pending() {
                context.waker().wake_by_ref();
            }
            poll
        });
        check_ack(completion.await?.written)
    }

    fn encode(&self, command: Command<'_>) -> Result<ControlRequest, Error> {
        match command {
            Command::Promiscuous(on) => self.encode_bytes(CtrlHeader::RX_PROMISC, &[on.into()]),
            Command::AllMulticast(on) => self.encode_bytes(CtrlHeader::RX_ALLMULTI, &[on.into()]),
            Command::SetMac(mac) => self.encode_bytes(CtrlHeader::MAC_ADDR_SET, &mac.0),
            Command::AddVlan(id @ ..4096) => self.encode_u16(CtrlHeader::VLAN_ADD, id),
            Command::RemoveVlan(id @ ..4096) => self.encode_u16(CtrlHeader::VLAN_DEL, id),
            Command::AddVlan(id) | Command::RemoveVlan(id) => Err(RequestError::BadVlan(id).into()),
            Command::Filter(macs) => Ok((
                self.check_feature(CtrlHeader::MAC_TABLE_SET)?,
                self.encode_mac_table(macs, false)?,
                Some(self.encode_mac_table(macs, true)?),
                Status,
            )),
        }
    }

    fn encode_u16(&self, header: CtrlHeader, value: u16) -> Result<ControlRequest, Error> {
        self.encode_bytes(header, self.device.byte_order().convert(Le16::new(value)).as_bytes())
    }

    fn encode_bytes(&self, header: CtrlHeader, data: &[u8]) -> Result<ControlRequest, Error> {
        let header = self.check_feature(header)?;
        let mut buffer = Buffer::new(self.device.platform(), data.len())?;
        copy(&mut buffer, data);
        Ok((header, Readable(buffer), None, Status))
    }

    /// A `virtio_net_ctrl_mac` of the multicast addresses in `macs`, or of the unicast ones.
    fn encode_mac_table(&self, macs: &[Mac], is_multicast: bool) -> Result<Readable, Error> {
        let macs = macs.iter().filter(|mac| mac.is_multicast() == is_multicast);
        let count = macs.clone().count();
        let entries = self.device.byte_order().convert(Le32::new(count as u32));
        let len = size_of::<Le32>() + count * size_of::<Mac>();
        let mut buffer = Buffer::new(self.device.platform(), len)?;
        let bytes = entries.as_bytes().iter().chain(macs.flat_map(|mac| &mac.0));
        buffer.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
        Ok(Readable(buffer))
    }

    fn check_feature(&self, header: CtrlHeader) -> Result<Header<CtrlHeader>, Error> {
        let required = net::CTRL_VQ | header.required_feature().unwrap_or_default();
        let missing = required - self.device.features();
        if missing.is_empty() {
            Ok(Header(header))
        } else {
            Err(Error::missing_features(DeviceType::NETWORK, missing))
        }
    }
}

fn check_ack(written: Written) -> Result<(), Error> {
    match written.status() {
        net::OK => Ok(()),
        net::ERR => Err(Error::Unsupported),
        _ => Err(Error::BadReply),
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("mtu", &self.mtu).finish_non_exhaustive()
    }
}
