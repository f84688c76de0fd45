//! The network driver's options.

use crate::wire::net;
use crate::{Features, Options};

/// With more pairs, the control queue's index would not fit in 16 bits.
pub(super) const MAX_PAIRS: u16 = 0x7fff;

/// The options of a [`Net`](super::Net). The defaults fit a 256 KiB pool, with any MTU up to 60000.
///
/// ```
/// use virtq::{Net, Options, net::NetOptions};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::NetDevice::new());
///
/// let options = NetOptions::from(Options::new().queue_size(256)).buffers(256, 64);
/// let net = Net::with_options(device.transport(), machine.platform(), options)?;
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct NetOptions {
    pub(super) common: Options,
    pub(super) features: Features,
    pub(super) buffer_counts: Option<(u16, u16)>,
    pub(super) max_pairs: u16,
    pub(super) mtu: u16,
    pub(super) max_tso_len: u16,
}

impl NetOptions {
    /// One pair of queues, with 59 receive buffers and 32 transmit buffers, or fewer if the MTU
    /// makes them larger.
    #[inline]
    pub fn new() -> Self {
        Options::new().into()
    }

    /// The number of buffers in each receive queue and in each transmit queue.
    /// [`Options::queue_size`] limits both.
    pub fn buffers(self, receive: u16, transmit: u16) -> Self {
        Self { buffer_counts: Some((receive, transmit)), ..self }
    }

    /// The maximum number of queue pairs, including the first.
    /// [`Control::open_pairs`](super::Control::open_pairs) returns the others.
    pub fn pairs(self, max_pairs: u16) -> Self {
        let mut features = self.features;
        features.set(net::MQ, max_pairs > 1);
        Self { max_pairs: max_pairs.clamp(1, MAX_PAIRS), features, ..self }
    }

    /// The link's MTU, at least 68, if the device does not report one. The default is 1500.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu: mtu.max(net::ETH_MIN_MTU), ..self }
    }

    /// Lets the device validate checksums, or deliver partial ones. A caller of
    /// [`Rx::peek`](super::Rx::peek) or [`Rx::reap`](super::Rx::reap) must then handle
    /// [`Frame::checksum`](super::Frame::checksum).
    pub fn receive_offload(self) -> Self {
        Self { features: self.features | net::GUEST_CSUM, ..self }
    }

    /// As [`receive_offload`](Self::receive_offload), and lets the device deliver TCP frames of up to
    /// [`MAX_GSO_FRAME_LEN`](super::MAX_GSO_FRAME_LEN) bytes in place of their segments.
    ///
    /// On a device that does, each pair's default receive buffers take about 270 KiB.
    pub fn large_receive(self) -> Self {
        let features = self.features | net::GUEST_TSO4 | net::GUEST_TSO6;
        Self { features, ..self }.receive_offload()
    }

    /// Lets [`Tx::push_tcp`](super::Tx::push_tcp) send TCP frames of up to `max_len` bytes, which the
    /// device segments.
    ///
    /// On a device that does, every transmit buffer has that length, and the default count is at least 4.
    pub fn segmentation_offload(self, max_len: u16) -> Self {
        let features = self.features | net::HOST_TSO4 | net::HOST_TSO6 | net::HOST_ECN;
        Self { features, max_tso_len: max_len, ..self }
    }

    /// Makes the device drop tagged frames, except on the VLANs that are
    /// [added](super::Command::AddVlan).
    pub fn vlan_filter(self) -> Self {
        Self { features: self.features | net::CTRL_VLAN, ..self }
    }
}

impl From<Options> for NetOptions {
    #[inline]
    fn from(common: Options) -> Self {
        let mut features = net::CSUM | net::MRG_RXBUF | net::MAC | net::MTU | net::STATUS;
        features |= net::CTRL_VQ | net::CTRL_RX | net::CTRL_MAC_ADDR;
        Self {
            common,
            features,
            buffer_counts: None,
            max_pairs: 1,
            mtu: net::ETH_DATA_LEN,
            max_tso_len: 0,
        }
    }
}

impl Default for NetOptions {
    fn default() -> Self {
        Self::new()
    }
}
