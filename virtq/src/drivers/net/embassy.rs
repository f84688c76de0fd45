//! The driver as an `embassy-net` device, with no copies.

use core::task::{Context, Poll};

use embassy_net_driver::{self as embassy, Capabilities, Checksum, HardwareAddress, LinkState};

use super::driver::Net;
use super::offload::{OffloadToken, Offloaded};
use super::tokens::{RxToken, TxToken};
use crate::Error;
use crate::wait::{self, Source};
use crate::wire::QueueIndex;
use crate::wire::net::{IpProtocol, Mac};

/// A [`Net`] as an `embassy_net::driver::Driver`. The kernel's interrupt handler must call
/// [`Interrupts::handle`](crate::Interrupts::handle), which wakes the stack's task.
///
/// It takes the device's [configuration changes](crate::device::Device::take_config_change), to follow the link.
/// The trait cannot report an error, so a malformed frame is skipped, and after any other error the link stays
/// down. `examples/embassy` in the repository is a whole kernel.
///
/// ```
/// use virtq::net::{EmbassyDriver, Mac};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::NetDevice::new());
/// # let net = virtq::Net::new(device.transport(), machine.platform())?;
///
/// let interrupts = net.device().interrupts();
/// let mac = net.control.mac()?.unwrap_or(Mac([0x02, 0, 0, 0, 0, 1]));
/// // For `embassy_net::new`.
/// let driver = EmbassyDriver::new(net, mac);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct EmbassyDriver {
    net: Net,
    mac: Mac,
    /// The stack asks at every poll, and a register read exits to the hypervisor.
    is_link_up: Option<bool>,
    has_failed: bool,
}

impl EmbassyDriver {
    /// The stack will use the address `mac`: the [device's](super::Control::mac), if it has one.
    pub fn new(net: Net, mac: Mac) -> Self {
        Self { net, mac, is_link_up: None, has_failed: false }
    }
}

/// Returns `Some` if `attempt` does. Otherwise the task is woken when that may have changed.
fn poll_queue<S: Source>(
    queue: &mut S,
    has_failed: &mut bool,
    context: &Context<'_>,
    attempt: impl FnMut(&mut S) -> Result<Option<()>, Error>,
) -> Option<()> {
    if *has_failed {
        return None;
    }
    let Poll::Ready(result) = wait::poll(queue, context, attempt) else { return None };
    if let Err(error) = result {
        *has_failed = !matches!(error, Error::BadFrame(_));
        context.waker().wake_by_ref();
    }
    result.ok()
}

impl embassy::Driver for EmbassyDriver {
    type RxToken<'a> = RxToken<'a>;
    type TxToken<'a> = TxToken<'a>;

    fn receive(&mut self, context: &mut Context<'_>) -> Option<(RxToken<'_>, TxToken<'_>)> {
        poll_queue(&mut self.net.rx, &mut self.has_failed, context, |rx| Ok(rx.peek()?.map(drop)))?;
        self.transmit(context)?;
        Some((RxToken(&mut self.net.rx), TxToken(&mut self.net.tx)))
    }

    fn transmit(&mut self, context: &mut Context<'_>) -> Option<TxToken<'_>> {
        let tx = &mut self.net.tx;
        poll_queue(tx, &mut self.has_failed, context, |tx| Ok(tx.can_send()?.then_some(())))?;
        Some(TxToken(tx))
    }

    fn link_state(&mut self, context: &mut Context<'_>) -> LinkState {
        let device = self.net.device();
        // A configuration change wakes the task of every queue.
        device.register(QueueIndex(0), context.waker());
        if device.take_config_change() || self.is_link_up.is_none() {
            let is_up = device.check_cached_status().and_then(|()| self.net.control.is_link_up());
            self.is_link_up = Some(is_up == Ok(true));
        }
        if self.is_link_up == Some(true) && !self.has_failed {
            LinkState::Up
        } else {
            LinkState::Down
        }
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.max_transmission_unit = self.net.tx.max_frame_len;
        capabilities
    }

    fn hardware_address(&self) -> HardwareAddress {
        HardwareAddress::Ethernet(self.mac.0)
    }
}

impl embassy::Driver for Offloaded<EmbassyDriver> {
    type RxToken<'a> = OffloadToken<RxToken<'a>>;
    type TxToken<'a> = OffloadToken<TxToken<'a>>;

    fn receive(
        &mut self,
        context: &mut Context<'_>,
    ) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        let policy = self.get_policy(self.net.tx.features);
        let (rx, tx) = EmbassyDriver::receive(self, context)?;
        Some((policy.wrap_token(rx), policy.wrap_token(tx)))
    }

    fn transmit(&mut self, context: &mut Context<'_>) -> Option<Self::TxToken<'_>> {
        let policy = self.get_policy(self.net.tx.features);
        EmbassyDriver::transmit(self, context).map(|token| policy.wrap_token(token))
    }

    fn link_state(&mut self, context: &mut Context<'_>) -> LinkState {
        EmbassyDriver::link_state(self, context)
    }

    fn capabilities(&self) -> Capabilities {
        let policy = self.get_policy(self.net.tx.features);
        let choices = [Checksum::Both, Checksum::Rx, Checksum::Tx, Checksum::None];
        let mut capabilities = EmbassyDriver::capabilities(self);
        capabilities.checksum.tcp = policy.select_capability(IpProtocol::Tcp, choices);
        capabilities.checksum.udp = policy.select_capability(IpProtocol::Udp, choices);
        capabilities
    }

    fn hardware_address(&self) -> HardwareAddress {
        EmbassyDriver::hardware_address(self)
    }
}

impl embassy::RxToken for OffloadToken<RxToken<'_>> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, read: F) -> R {
        self.read_frame(read)
    }
}

impl embassy::TxToken for OffloadToken<TxToken<'_>> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.write_frame(len, write)
    }
}

impl embassy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, read: F) -> R {
        self.read_frame(read)
    }
}

impl embassy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.write_frame(len, write)
    }
}
