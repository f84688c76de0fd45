//! The batch loop, which serves both ring formats.

use std::hint::cold_path;

use virtq::mem::MemoryAccess;
use virtq::wire::{DescriptorFlags, Features, QueueIndex};

use super::builder::{self, ChainBuilder, Descriptor, DescriptorWords, Progress, SHORT_CHAIN_LEN};
use super::chain::{Chain, Segment};
use super::completion::{Batch, InFlight, Outcome, Step, mode};
use super::ops::{ChainId, RingOps};
use super::translation::TranslationCache;
use crate::Violation;
use crate::rules::violations;

/// The part of a queue that does not depend on the ring format.
pub(super) struct QueueCore {
    pub(super) cache: TranslationCache,
    short_scratch: [Segment; SHORT_CHAIN_LEN],
    pub(super) scratch: Box<[Segment]>,
    pub(super) in_flight: InFlight,
    /// The ring entries that the last `peek_capacity` passed, or 0 if a batch has run since.
    pub(super) peeked_entry_count: usize,
    /// The writable bytes that the last `peek_capacity` counted.
    pub(super) peeked_bytes: u64,
    pub(super) is_holding: bool,
    mode: u8,
    violation: Option<Violation>,
}

impl QueueCore {
    pub(super) fn new(index: QueueIndex, cache: TranslationCache) -> Self {
        let mode = if cache.memory.has_dirty_bitmap() {
            mode::DEFERRED
        } else if cache.features.contains(Features::IN_ORDER) {
            mode::IN_ORDER
        } else {
            mode::EACH
        };
        Self {
            short_scratch: [Segment::EMPTY; _],
            scratch: builder::allocate_scratch(&cache),
            in_flight: InFlight::new(index, cache.size.entries()),
            cache,
            peeked_entry_count: 0,
            peeked_bytes: 0,
            is_holding: false,
            mode,
            violation: None,
        }
    }

    pub(super) fn hold_completions(&mut self) {
        self.is_holding = true;
        if self.mode != mode::BROKEN {
            self.mode = mode::DEFERRED;
        }
    }

    /// Returns an upper bound on the number of available chains, or why the queue is broken.
    #[inline(always)]
    pub(super) fn count_available(
        &mut self,
        ring: &mut impl RingOps,
        requested_count: usize,
    ) -> Result<usize, Violation> {
        if self.mode == mode::BROKEN {
            return Err(self.clone_violation());
        }
        let available =
            ring.count_available(requested_count).map_err(|error| self.record_violation(error))?;
        self.in_flight.generation += u64::from(available.is_refreshed);
        Ok(available.max_count)
    }

    #[inline(always)]
    pub(super) fn serve<R: RingOps, D: MemoryAccess, H>(
        &mut self,
        ring: &mut R,
        limit: usize,
        handler: &mut H,
    ) -> Result<usize, Violation>
    where
        H: FnMut(&mut Chain<'_, D>) -> Result<Outcome, Violation>,
    {
        let limit = self.count_available(ring, limit)?.min(limit);
        if limit == 0 {
            return Ok(0);
        }
        match self.mode {
            mode::EACH => self.serve_batch::<R, D, H, { mode::EACH }>(ring, limit, handler),
            mode::IN_ORDER => self.serve_batch::<R, D, H, { mode::IN_ORDER }>(ring, limit, handler),
            _ => {
                let result = self.serve_batch::<R, D, H, { mode::DEFERRED }>(ring, limit, handler);
                if !self.is_holding {
                    self.release_completions(ring, usize::MAX);
                }
                result
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn serve_batch<R: RingOps, D: MemoryAccess, H, const MODE: u8>(
        &mut self,
        ring: &mut R,
        limit: usize,
        handler: &mut H,
    ) -> Result<usize, Violation>
    where
        H: FnMut(&mut Chain<'_, D>) -> Result<Outcome, Violation>,
    {
        self.mode = mode::BROKEN;
        self.peeked_entry_count = 0;
        let mut batch = Batch::<R, H, MODE>::new(ring, limit, handler);
        let Err(violation) = self.serve_chains(&mut batch);
        let served_count = limit - batch.remaining_count;
        batch.commit();
        self.mode = MODE;
        violation.map_or(Ok(served_count), |violation| Err(self.record_violation(violation)))
    }

    #[inline(always)]
    fn serve_chains<R: RingOps, D: MemoryAccess, H, const MODE: u8>(
        &mut self,
        batch: &mut Batch<'_, R, H, MODE>,
    ) -> Result<!, Option<Violation>>
    where
        H: FnMut(&mut Chain<'_, D>) -> Result<Outcome, Violation>,
    {
        let mut head = batch.snapshot.read_head()?.ok_or(None)?;
        batch.ring.prefetch_batch(batch.remaining_count);
        loop {
            self.serve_head(batch, head)?;
            head = batch.snapshot.read_head()?.ok_or(None)?;
        }
    }

    /// Reads and serves the chain at `head`.
    ///
    /// Chains of one descriptor, short chains and all others each have a copy of `serve_chain`. In
    /// the first the segment stays in registers, and in the second every loop is unrolled.
    #[inline(always)]
    fn serve_head<R: RingOps, D: MemoryAccess, H, const MODE: u8>(
        &mut self,
        batch: &mut Batch<'_, R, H, MODE>,
        head: Descriptor,
    ) -> Step
    where
        H: FnMut(&mut Chain<'_, D>) -> Result<Outcome, Violation>,
    {
        let Self { cache, short_scratch, in_flight, .. } = self;
        if !head.has(DescriptorFlags::NEXT) {
            let mut segments = [Segment::EMPTY];
            let mut builder = ChainBuilder::new(cache, &mut segments, Progress::default());
            if builder.try_push(head) {
                let (chain, progress) = (R::identify_chain(head.index, head, 1), builder.progress);
                return batch.serve_chain(in_flight, cache, chain, &segments, progress);
            }
        }

        let mut builder = ChainBuilder::new(cache, short_scratch, Progress::default());
        let mut descriptor = head;
        for count in 1..SHORT_CHAIN_LEN + 1 {
            if !builder.try_push(descriptor) {
                cold_path();
                break;
            }
            if !descriptor.has(DescriptorFlags::NEXT) {
                let chain = R::identify_chain(head.index, descriptor, count);
                let progress = builder.progress;
                return batch.serve_chain(in_flight, cache, chain, short_scratch, progress);
            }
            descriptor = batch.snapshot.read_next(&builder, descriptor)?;
        }

        // The call takes only scalars: passing a struct would keep it out of registers in the
        // loops above.
        cold_path();
        batch.ring.commit_available(&batch.snapshot);
        let counts = (builder.segment_count(), builder.progress.readable().segment_count);
        let (chain, progress) = self.read_chain_tail(
            batch.ring,
            counts,
            head.index,
            descriptor.index,
            descriptor.words,
        )?;
        batch.serve_chain(&mut self.in_flight, &self.cache, chain, &self.scratch, progress)
    }

    /// Continues a chain at descriptor `index`, which may be indirect, invalid or in another window.
    /// The descriptors before it are in `short_scratch`.
    #[inline(never)]
    fn read_chain_tail(
        &mut self,
        ring: &impl RingOps,
        (segment_count, readable_count): (usize, usize),
        head_index: u16,
        index: u16,
        words: DescriptorWords,
    ) -> Result<(ChainId, Progress), Violation> {
        let progress =
            Progress::from_segments(&self.short_scratch[..segment_count], readable_count);
        self.scratch[..SHORT_CHAIN_LEN].copy_from_slice(&self.short_scratch);
        let mut builder = ChainBuilder::new(&self.cache, &mut self.scratch, progress);
        let chain = ring.read_chain(&mut builder, head_index, Descriptor { index, words })?;
        let (count, size) = (builder.descriptor_count(), self.cache.size.entries());
        if count > size {
            let note = violations::too_many_descriptors(self.cache.features, chain.id, count, size);
            self.in_flight.notes.record(note.in_queue(self.in_flight.queue));
        }
        Ok((chain, builder.progress))
    }

    /// Publishes the first `count` held completions, or all of them if there are fewer.
    #[inline(never)]
    pub(super) fn release_completions<R: RingOps>(&mut self, ring: &mut R, count: usize) {
        let has_handler_panicked = self.mode == mode::BROKEN && self.violation.is_none();
        if has_handler_panicked {
            return;
        }
        let earlier = self.cache.memory.has_dirty_bitmap().then(|| ring.snapshot());
        self.in_flight.release_completions(ring, count);
        if let Some(earlier) = earlier {
            ring.mark_used_dirty(&earlier, &self.cache);
        }
    }

    /// Breaks the queue, and returns the error that every later call returns.
    #[cold]
    pub(super) fn record_violation(&mut self, violation: Violation) -> Violation {
        self.mode = mode::BROKEN;
        self.violation = Some(violation.in_queue(self.in_flight.queue));
        self.clone_violation()
    }

    #[cold]
    fn clone_violation(&self) -> Violation {
        let queue = self.in_flight.queue;
        match &self.violation {
            Some(violation) => violation.clone(),
            None => panic!("queue {queue} is unusable: a handler panicked during a batch"),
        }
    }
}
