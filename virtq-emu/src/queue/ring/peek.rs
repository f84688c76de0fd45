//! Lookahead, for a device that needs several chains for one message, or that prefetches buffers.

use virtq::mem::{MemoryAccess, PrefetchKind};

use super::batch::QueueCore;
use super::builder::{ChainBuilder, Progress};
use super::ops::RingOps;
use super::queue::{Queue, Ring, dispatch};
use crate::Violation;

const CACHE_LINE_LEN: usize = 64;

/// Whether the available chains have enough writable bytes for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capacity {
    /// This many of the next chains have enough in total.
    Sufficient(usize),
    /// They do not, and the driver can add more chains.
    Pending,
    /// They do not, and they fill the ring.
    Insufficient,
}

impl<D: MemoryAccess> Queue<D> {
    /// Counts the chains that `bytes` writable bytes need. It consumes none of them, so a driver
    /// that violates the standard can still shrink them before they are served.
    pub fn peek_capacity(&mut self, bytes: u64) -> Result<Capacity, Violation> {
        let core = &mut self.core;
        dispatch!(&mut self.ring, ring => {
            let max_count = core.count_available(ring, core.cache.size.entries())?;
            let result = core.peek_capacity(ring.snapshot(), max_count, bytes);
            result.map_err(|violation| core.record_violation(violation))
        })
    }

    /// Prefetches the first `len` bytes of each of up to `limit` chains, and returns the number of
    /// chains. It stops before a malformed chain, which [`serve`](Self::serve) reports.
    ///
    /// A buffer that another core has just used is a cache miss, and this overlaps those of a batch.
    pub(crate) fn prefetch_buffers(
        &mut self,
        limit: usize,
        len: usize,
        kind: PrefetchKind,
    ) -> usize {
        let core = &mut self.core;
        dispatch!(&mut self.ring, ring => {
            let max_count = core.count_available(ring, limit).unwrap_or(0).min(limit);
            if max_count > 1 {
                ring.prefetch_batch(max_count);
            }
            core.prefetch_buffers::<D>(ring.snapshot(), max_count, len, kind)
        })
    }

    /// Whether the last `peek_capacity` found any chain.
    pub(crate) fn has_peeked_chains(&self) -> bool {
        self.core.peeked_entry_count != 0
    }

    /// The writable bytes that the last `peek_capacity` counted.
    pub(crate) fn peeked_bytes(&self) -> u64 {
        self.core.peeked_bytes
    }

    /// As [`arm`](Self::arm), for the first chain after those that the last
    /// [`peek_capacity`](Self::peek_capacity) found. After a later [`serve`](Self::serve), it equals `arm`.
    #[must_use = "sleeping when this is true loses a request"]
    pub fn arm_after_peek(&mut self) -> bool {
        let is_available = dispatch!(&mut self.ring, ring => {
            ring.arm();
            let mut snapshot = ring.snapshot();
            snapshot.advance_available(self.core.peeked_entry_count);
            snapshot.arm()
        });
        self.mark_event_dirty();
        is_available
    }
}

impl QueueCore {
    #[inline(always)]
    fn prefetch_buffers<D: MemoryAccess>(
        &mut self,
        mut snapshot: impl RingOps,
        max_count: usize,
        len: usize,
        kind: PrefetchKind,
    ) -> usize {
        for chain_count in 0..max_count {
            let Ok(Some(head)) = snapshot.read_head() else { return chain_count };
            let mut builder =
                ChainBuilder::new(&self.cache, &mut self.scratch, Progress::default());
            let Ok(chain) = snapshot.read_chain(&mut builder, head.index, head) else {
                return chain_count;
            };
            snapshot.advance_available(chain.entry_count);
            let (segment_count, mut remaining) = (builder.segment_count(), len);
            for segment in &self.scratch[..segment_count] {
                let (start, len) = (segment.host.as_ptr(), remaining.min(segment.len as usize));
                let mut line = start.map_addr(|address| address & !(CACHE_LINE_LEN - 1));
                while line < start.wrapping_add(len) {
                    D::prefetch(line, kind);
                    line = line.wrapping_add(CACHE_LINE_LEN);
                }
                remaining -= len;
                if remaining == 0 {
                    break;
                }
            }
        }
        max_count
    }

    fn peek_capacity(
        &mut self,
        mut snapshot: impl RingOps,
        max_count: usize,
        bytes: u64,
    ) -> Result<Capacity, Violation> {
        (self.peeked_entry_count, self.peeked_bytes) = (0, 0);
        let mut descriptor_count = 0;
        for chain_count in 1..=max_count {
            let Some(head) = snapshot.read_head()? else { break };
            let mut builder =
                ChainBuilder::new(&self.cache, &mut self.scratch, Progress::default());
            let chain = snapshot.read_chain(&mut builder, head.index, head)?;
            let progress = builder.progress;
            snapshot.advance_available(chain.entry_count);
            descriptor_count += progress.descriptor_count();
            self.peeked_entry_count += chain.entry_count;
            self.peeked_bytes += progress.total().byte_count - progress.readable().byte_count;
            if self.peeked_bytes >= bytes {
                return Ok(Capacity::Sufficient(chain_count));
            } else if descriptor_count >= self.cache.size.entries() {
                // This also bounds the work, however long the driver makes its chains.
                return Ok(Capacity::Insufficient);
            }
        }
        Ok(Capacity::Pending)
    }
}
