//! Checks that a driver's receive buffers can hold a frame of the MTU (§5.1.4.2).

use virtq::wire::QueueIndex;
use virtq::wire::net::{self, Header};

use crate::devices::Queues;
use crate::queue::Outcome;
use crate::rules::{self, Violation, violation};

/// The state of the check, which a reset clears.
#[derive(Debug, Default)]
pub(super) struct RxCapacityChecker {
    /// For each pair, the most bytes that were seen posted at once, until that is enough for the MTU.
    max_posted_lens: [u64; 32],
    /// A frame is waiting for more bytes than the driver has ever posted. It may still post them.
    pub(super) shortage: Option<Violation>,
}

impl RxCapacityChecker {
    /// Measures the buffers of `queue`, before a delivery consumes some. A driver that once posted enough
    /// is only slow if it has too few later.
    #[inline]
    pub(super) fn measure_queue(
        &mut self,
        queues: &mut Queues<'_>,
        queue: QueueIndex,
        mtu: u16,
    ) -> Result<(), Violation> {
        let features = queues.features();
        let required_len = (Header::len(features) + net::ETH_HLEN + usize::from(mtu)) as u64;
        let max_posted_len = &mut self.max_posted_lens[usize::from(queue.0 / 2)];
        if *max_posted_len < required_len && features.contains(net::MTU | net::MRG_RXBUF) {
            queues.peek_capacity(queue, required_len)?;
            *max_posted_len = queues.peeked_len(queue).max(*max_posted_len);
        }
        Ok(())
    }

    /// Records that a frame of `frame_len` bytes is waiting for buffers.
    pub(super) fn record_wait(
        &mut self,
        queues: &Queues<'_>,
        queue: QueueIndex,
        frame_len: usize,
        mtu: u16,
    ) {
        let posted_len = self.max_posted_lens[usize::from(queue.0 / 2)];
        let required_len = (Header::len(queues.features()) + frame_len) as u64;
        if (1..required_len).contains(&posted_len) && is_within_mtu(queues, frame_len, mtu) {
            let violation = violation!(
                rules::NET_RX_SIZE,
                "a frame of {frame_len} bytes is waiting, and at most {posted_len} bytes were ever posted",
                "post buffers for the header, 14 bytes and the MTU of {mtu}, or decline the MTU feature",
                frame_len,
                posted_len,
                mtu
            );
            self.shortage = Some(violation.in_queue(queue));
        }
    }
}

/// Reports a frame of `frame_len` bytes that was dropped because it can never fit `queue`.
#[cold]
pub(super) fn report_drop(
    queues: &mut Queues<'_>,
    queue: QueueIndex,
    frame_len: usize,
    mtu: u16,
) -> Result<(), Violation> {
    if !is_within_mtu(queues, frame_len, mtu) {
        return Ok(());
    }
    queues.serve_up_to(queue, 1, |chain| {
        chain.note(violation!(
            rules::NET_RX_SIZE,
            "a frame of {frame_len} bytes is dropped, since receive buffers of {buffer_len} bytes cannot hold it",
            "the header, 14 bytes and the MTU of {mtu} must fit one buffer, or with MRG_RXBUF a ring of them",
            frame_len,
            buffer_len = chain.writer.remaining(),
            mtu
        ));
        Ok(Outcome::Later)
    })
}

/// Whether the driver has undertaken to receive a frame of `frame_len` bytes.
fn is_within_mtu(queues: &Queues<'_>, frame_len: usize, mtu: u16) -> bool {
    queues.features().contains(net::MTU) && frame_len <= net::ETH_HLEN + usize::from(mtu)
}
