//! The driver as a `smoltcp` device, with no copies.
//!
//! `smoltcp` has no way to receive an error. A malformed frame is skipped, and a failed queue returns
//! no tokens; [`Rx::peek`] and [`Tx::kick`] report the failure.

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::driver::Net;
use super::offload::{OffloadPolicy, OffloadToken, Offloaded};
use super::pair::Pair;
use super::rx::Rx;
use super::tokens::{RxToken, TxToken};
use super::tx::Tx;
use crate::Error;
use crate::wire::net::IpProtocol;

/// The device chooses how many frames are malformed, so one call skips at most this many.
const MAX_SKIPPED_FRAMES: usize = 32;

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        self.read_frame(|frame| read(frame))
    }
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.write_frame(len, write)
    }
}

impl phy::RxToken for OffloadToken<RxToken<'_>> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        self.read_frame(|frame| read(frame))
    }
}

impl phy::TxToken for OffloadToken<TxToken<'_>> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.write_frame(len, write)
    }

    #[cfg(feature = "smoltcp-tso")]
    fn set_meta(&mut self, meta: phy::PacketMeta) {
        self.mss = meta.segmentation_offload_size;
    }
}

fn get_tx_token(tx: &mut Tx) -> Option<TxToken<'_>> {
    tx.can_send().ok()?.then_some(TxToken(tx))
}

fn get_rx_token(rx: &mut Rx) -> Option<RxToken<'_>> {
    let mut outcomes = (0..MAX_SKIPPED_FRAMES).map(|_| rx.peek().map(|frame| frame.is_some()));
    let is_ready = outcomes.find(|outcome| !matches!(outcome, Err(Error::BadFrame(_))))?.ok()?;
    is_ready.then_some(RxToken(rx))
}

#[cfg_attr(not(feature = "smoltcp-tso"), expect(unused_variables))]
fn add_offloads(
    mut capabilities: DeviceCapabilities,
    policy: OffloadPolicy,
    tx: &Tx,
) -> DeviceCapabilities {
    let choices = [Checksum::Both, Checksum::Rx, Checksum::Tx, Checksum::None];
    capabilities.checksum.tcp = policy.select_capability(IpProtocol::Tcp, choices);
    capabilities.checksum.udp = policy.select_capability(IpProtocol::Udp, choices);
    // Not `tcpv6`: smoltcp 0.14 discards every IPv6 packet that exceeds the MTU.
    #[cfg(feature = "smoltcp-tso")]
    {
        let max_len = tx.max_tso_len(crate::wire::net::IpVersion::V4);
        capabilities.segmentation.tcpv4 = max_len.and_then(core::num::NonZeroUsize::new);
    }
    capabilities
}

macro_rules! impl_device {
    ($($name:ident),+) => {$(
        impl phy::Device for $name {
            type RxToken<'a> = RxToken<'a>;
            type TxToken<'a> = TxToken<'a>;

            fn receive(&mut self, _: Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
                let frame = get_rx_token(&mut self.rx)?;
                self.tx.is_blocking_rx = matches!(self.tx.can_send(), Ok(false));
                Some((frame, get_tx_token(&mut self.tx)?))
            }

            fn transmit(&mut self, _: Instant) -> Option<TxToken<'_>> {
                get_tx_token(&mut self.tx)
            }

            fn capabilities(&self) -> DeviceCapabilities {
                let mut capabilities = DeviceCapabilities::default();
                capabilities.medium = Medium::Ethernet;
                capabilities.max_transmission_unit = self.tx.max_frame_len;
                capabilities
            }
        }

        impl phy::Device for Offloaded<$name> {
            type RxToken<'a> = OffloadToken<RxToken<'a>>;
            type TxToken<'a> = OffloadToken<TxToken<'a>>;

            fn receive(&mut self, now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
                let policy = self.get_policy(self.tx.features);
                let (rx, tx) = $name::receive(self, now)?;
                Some((policy.wrap_token(rx), policy.wrap_token(tx)))
            }

            fn transmit(&mut self, now: Instant) -> Option<Self::TxToken<'_>> {
                let policy = self.get_policy(self.tx.features);
                $name::transmit(self, now).map(|token| policy.wrap_token(token))
            }

            fn capabilities(&self) -> DeviceCapabilities {
                add_offloads($name::capabilities(self), self.get_policy(self.tx.features), &self.tx)
            }
        }
    )+};
}

impl_device!(Net, Pair);
