//! A receive queue and its transmit queue, and the sizes of their buffers.

use super::options::NetOptions;
use super::rx::Rx;
use super::tx::Tx;
use crate::device::Setup;
use crate::queue::{BufferPoolConfig, div_ceil};
use crate::wire::net::{self, Header};
use crate::{Buffer, Error, Features};

/// The length of a buffer, unless the MTU needs more: a tagged frame at the default MTU.
const MIN_BUFFER_LEN: usize = net::max_frame_len(net::ETH_DATA_LEN);

/// Firecracker delivers no frame while fewer bytes than this are posted, whatever the MTU.
const FIRECRACKER_MIN_POSTED_LEN: usize = 65562;

/// The default receive buffers have this many bytes more, for the driver to hold.
const RX_SURPLUS_LEN: usize = 24 * 1024;

/// The total length of the default transmit buffers.
const TX_TOTAL_LEN: usize = 32 * MIN_BUFFER_LEN;

/// The length of a merged receive buffer with large receive: with its header, it fits a page.
const LARGE_RX_BUFFER_LEN: usize = 4096 - Buffer::HEADROOM;

/// With large receive, the default receive buffers hold this many of the longest frames.
const LARGE_RX_FRAME_COUNT: usize = 3;

/// With segmentation offload, the minimum default number of transmit buffers.
const MIN_TSO_BUFFER_COUNT: usize = 4;

/// An additional pair of queues, from [`Control::open_pairs`](super::Control::open_pairs).
#[derive(Debug)]
pub struct Pair {
    /// The receive queue. The device steers a flow here once `tx` has sent on it.
    pub rx: Rx,
    /// The transmit queue.
    pub tx: Tx,
}

/// The buffers of every pair of one device.
pub(super) struct PairConfig {
    rx: BufferPoolConfig,
    tx: BufferPoolConfig,
    mtu: u16,
    max_rx_frame_len: usize,
}

impl PairConfig {
    pub(super) fn new(features: Features, mtu: u16, options: &NetOptions) -> Self {
        let (max_frame_len, header_len) = (net::max_frame_len(mtu), Header::len(features));
        let unmerged_len = max_frame_len.max(MIN_BUFFER_LEN);
        // Frames this long need a smaller surplus, for the defaults to fit a 256 KiB pool.
        let is_huge_mtu = max_frame_len > RX_SURPLUS_LEN;
        let surplus_len = if is_huge_mtu { RX_SURPLUS_LEN / 3 } else { RX_SURPLUS_LEN };
        let mut rx_len = if features.contains(net::MRG_RXBUF) {
            MIN_BUFFER_LEN
        } else if is_huge_mtu {
            // Firecracker then needs only one buffer posted, which saves memory.
            FIRECRACKER_MIN_POSTED_LEN
        } else {
            unmerged_len
        };
        let len = header_len + rx_len;
        let mut rx_count = div_ceil(FIRECRACKER_MIN_POSTED_LEN, len) + (surplus_len / len).max(1);
        let (mut tx_count, mut tx_len) = (TX_TOTAL_LEN / unmerged_len, max_frame_len);
        let mut max_rx_frame_len = max_frame_len;
        // With constant options, the mask removes the offloads' branches at compile time.
        let offloads = features & options.features;
        if offloads.intersects(net::GUEST_TSO4 | net::GUEST_TSO6) {
            max_rx_frame_len = net::MAX_GSO_FRAME_LEN;
            let can_merge = features.contains(net::MRG_RXBUF);
            rx_len = if can_merge { LARGE_RX_BUFFER_LEN } else { max_rx_frame_len };
            rx_count = div_ceil(LARGE_RX_FRAME_COUNT * max_rx_frame_len, rx_len);
        }
        if offloads.intersects(net::HOST_TSO4 | net::HOST_TSO6) {
            tx_len = tx_len.max(options.max_tso_len.into());
            tx_count = tx_count.min(div_ceil(TX_TOTAL_LEN, tx_len)).max(MIN_TSO_BUFFER_COUNT);
        }
        let (rx_count, tx_count) =
            options.buffer_counts.unwrap_or((rx_count as u16, tx_count as u16));
        // Options that ask for little memory get it, except on a device that may be Firecracker's,
        // which offers neither of these features.
        let may_be_firecracker = !features.intersects(net::STATUS | net::CTRL_VQ);
        let min_total_len =
            max_rx_frame_len.max(if may_be_firecracker { FIRECRACKER_MIN_POSTED_LEN } else { 0 });
        let min_posted_len = match options.buffer_counts {
            Some(_) => min_total_len + header_len,
            None => FIRECRACKER_MIN_POSTED_LEN.max(max_rx_frame_len + header_len),
        };

        let has_any_layout = features.intersects(Features::VERSION_1 | Features::ANY_LAYOUT);
        let config = |count, len| {
            BufferPoolConfig::new(count, len).header(header_len).separate_header(!has_any_layout)
        };
        let rx = config(rx_count, rx_len).min_total_len(min_total_len);
        let (rx, tx) = (rx.min_posted_len(min_posted_len), config(tx_count, tx_len));
        Self { rx, tx, mtu, max_rx_frame_len }
    }

    pub(super) fn create_pair(&self, setup: &mut Setup, pair_index: u16) -> Result<Pair, Error> {
        let [rx_index, tx_index] = net::pair_queues(pair_index);
        Ok(Pair {
            rx: Rx::new(setup, rx_index, self.rx, self.mtu, self.max_rx_frame_len)?,
            tx: Tx::new(setup, tx_index, self.tx, self.mtu)?,
        })
    }

    /// An upper bound on the memory that one pair takes.
    pub(super) fn estimate_memory(&self, setup: &mut Setup) -> usize {
        let [rx_index, tx_index] = net::pair_queues(0);
        let merge_buffer_len = self.max_rx_frame_len;
        let rx_len = self.rx.estimate_memory(setup, rx_index).saturating_add(merge_buffer_len);
        rx_len.saturating_add(self.tx.estimate_memory(setup, tx_index))
    }
}
