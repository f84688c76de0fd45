//! Checksum and segmentation offload for `smoltcp` and `embassy-net`.

use core::num::NonZeroU16;
use core::ops::{Deref, DerefMut};

use super::rx::{Checksum, Frame};
use super::tokens::{RxToken, TxToken};
use crate::Features;
use crate::queue::BufferGuard;
use crate::wait::{Source, forward_source};
use crate::wire::net::{self, IpPacket, IpProtocol};

/// A [`Net`](super::Net), a [`Pair`](super::Pair) or an `EmbassyDriver` that leaves TCP checksums to
/// the device, in each direction that was negotiated. It dereferences to what it wraps.
///
/// | the device | needs |
/// |---|---|
/// | Computes checksums | Nothing |
/// | Verifies checksums | [`receive_offload`](super::NetOptions::receive_offload) or [`large_receive`](super::NetOptions::large_receive) |
/// | Segments TCP over IPv4, for `smoltcp` | [`segmentation_offload`](super::NetOptions::segmentation_offload), and the `smoltcp-tso` cargo feature |
///
/// The adapter verifies each checksum that the device has not, and discards the frame if that fails.
/// It also discards IP fragments of an offloaded protocol, since nothing would verify them after
/// reassembly. A stack reads the capabilities once, so never poll it with the unwrapped driver.
///
/// ```
/// use virtq::Net;
/// use virtq::net::{NetOptions, Offloaded};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::NetDevice::new());
/// # let (transport, platform) = (device.transport(), machine.platform());
///
/// let options = NetOptions::new().large_receive().segmentation_offload(u16::MAX);
/// // For `smoltcp::iface::Interface::new`, and for each `poll`.
/// let net = Offloaded::new(Net::with_options(transport, platform, options)?);
/// assert!(net.control.is_link_up()?);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Offloaded<D> {
    driver: D,
    includes_udp: bool,
}

impl<D> Offloaded<D> {
    /// Offloads TCP.
    pub fn new(driver: D) -> Self {
        Self { driver, includes_udp: false }
    }

    /// Offloads UDP too, for a stack that neither fragments nor reassembles datagrams. Otherwise they
    /// are sent with no checksum, and discarded on receipt.
    #[must_use]
    pub fn with_udp(self) -> Self {
        Self { includes_udp: true, ..self }
    }

    pub(super) fn get_policy(&self, features: Features) -> OffloadPolicy {
        OffloadPolicy {
            has_rx: features.contains(net::GUEST_CSUM),
            has_tx: features.contains(net::CSUM),
            includes_udp: self.includes_udp,
        }
    }
}

impl<D> Deref for Offloaded<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.driver
    }
}

impl<D> DerefMut for Offloaded<D> {
    fn deref_mut(&mut self) -> &mut D {
        &mut self.driver
    }
}

forward_source!(Offloaded<D: Source> => driver);

/// The checksums that the network stack neither verifies nor computes.
#[derive(Clone, Copy, Debug)]
pub(super) struct OffloadPolicy {
    has_rx: bool,
    has_tx: bool,
    includes_udp: bool,
}

impl OffloadPolicy {
    /// Selects what the stack does for `protocol` from `[both, rx, tx, none]`.
    pub(super) fn select_capability<T>(self, protocol: IpProtocol, choices: [T; 4]) -> T {
        let [both, rx, tx, none] = choices;
        let is_included = self.includes(protocol);
        match (self.has_rx && is_included, self.has_tx && is_included) {
            (false, false) => both,
            (false, true) => rx,
            (true, false) => tx,
            (true, true) => none,
        }
    }

    pub(super) fn wrap_token<T>(self, token: T) -> OffloadToken<T> {
        OffloadToken { token, policy: self, mss: None }
    }

    fn includes(self, protocol: IpProtocol) -> bool {
        protocol == IpProtocol::Tcp || self.includes_udp
    }

    /// Whether the stack may read `frame`: its checksum is verified, or the stack will verify it.
    fn verify_frame(self, frame: &mut Frame<'_>) -> bool {
        if !self.has_rx {
            return true;
        }
        let is_offloaded =
            |packet: &IpPacket| packet.protocol.is_some_and(|protocol| self.includes(protocol));
        let (reported, mut packet) = (frame.checksum, IpPacket::parse(&frame.data));
        if let Checksum::Partial(partial) = reported {
            let field = packet.filter(is_offloaded).and_then(|packet| packet.checksum_field());
            if field == Some(partial) {
                return true;
            }
            // A partial checksum elsewhere, such as in a tunnel, does not vouch for this one. Its field
            // may even be in a header, so the frame is parsed again.
            frame.finish_checksum();
            packet = IpPacket::parse(&frame.data);
        }
        match packet {
            // The stack might find a TCP segment in a packet that cannot be parsed here.
            None => IpPacket::find_header(&frame.data).is_none(),
            Some(packet) if !is_offloaded(&packet) => true,
            Some(packet) if reported == Checksum::Valid => packet.checksum_field().is_some(),
            Some(packet) => packet.has_valid_checksum(&frame.data),
        }
    }
}

/// An [`RxToken`] or a [`TxToken`] of an [`Offloaded`] driver.
#[derive(Debug)]
pub struct OffloadToken<T> {
    token: T,
    policy: OffloadPolicy,
    /// The segment size that the stack requested for the frame to send.
    pub(super) mss: Option<NonZeroU16>,
}

impl OffloadToken<RxToken<'_>> {
    pub(super) fn read_frame<R>(self, read: impl FnOnce(&mut [u8]) -> R) -> R {
        self.token.read_frame_if(|frame| self.policy.verify_frame(frame), read)
    }
}

impl OffloadToken<TxToken<'_>> {
    pub(super) fn write_frame<R>(self, len: usize, write: impl FnOnce(&mut [u8]) -> R) -> R {
        let Self { token, policy, mss } = self;
        let prepare_checksum = |frame: &mut [u8]| {
            let packet = IpPacket::parse(frame).filter(|_| policy.has_tx)?;
            packet.protocol.filter(|&protocol| policy.includes(protocol))?;
            packet.prepare_checksum(frame)
        };
        token.send_with(|tx, value| {
            let fill = |frame: &mut BufferGuard<'_>| {
                *value = Some(write(frame));
                Ok(())
            };
            match mss {
                Some(mss) => tx.push_tcp(len, mss.get(), fill),
                None => tx.push_frame(len, fill, prepare_checksum),
            }
        })
    }
}
