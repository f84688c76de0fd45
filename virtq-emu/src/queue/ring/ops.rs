//! The operations that differ between split and packed rings, and the chain walk that uses them.

use virtq::wire::DescriptorFlags;

use super::builder::{ChainBuilder, Descriptor};
use super::translation::TranslationCache;
use crate::Violation;
use crate::rules::violations;

/// What a used entry needs to know of a chain.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChainId {
    pub(super) id: u16,
    /// How far the chain moves the ring's cursors: 1 if split, its descriptor count if packed.
    pub(super) entry_count: usize,
}

/// The result of [`RingOps::count_available`].
pub(super) struct Available {
    /// An upper bound on the number of available chains.
    pub(super) max_count: usize,
    /// The count comes from a new read of the ring, so completed ids may be available again.
    pub(super) is_refreshed: bool,
}

/// The device's half of a ring.
///
/// A batch works on a [`snapshot`](Self::snapshot), which stays in registers: the compiler assumes
/// that an atomic store changes all memory, and would otherwise reload the cursors after each one.
pub(super) trait RingOps: Copy {
    /// Bounds the number of available chains. It may stop counting at `requested_count`.
    fn count_available(&mut self, requested_count: usize) -> Result<Available, Violation>;

    /// Returns a copy for one batch.
    #[inline(always)]
    fn snapshot(&self) -> Self {
        *self
    }

    /// Prefetches a batch of up to `limit` chains whose first head has been read, if
    /// `count_available` could not.
    #[inline(always)]
    fn prefetch_batch(&mut self, _limit: usize) {}

    /// Reads the first descriptor of the next chain, if one is available. The cursor does not move.
    fn read_head(&self) -> Result<Option<Descriptor>, Violation>;

    /// Reads the successor of `previous`, which has `NEXT` and is the last descriptor in `builder`.
    fn read_next(
        &self,
        builder: &ChainBuilder<'_>,
        previous: Descriptor,
    ) -> Result<Descriptor, Violation>;

    /// Adds the buffers of the indirect table at `pointer` to the chain that starts at `head_index`.
    fn read_table(
        &self,
        builder: &mut ChainBuilder<'_>,
        head_index: u16,
        pointer: Descriptor,
    ) -> Result<(), Violation>;

    /// Identifies the chain that takes `descriptor_count` of the ring's descriptors, from
    /// `head_index` to `last`.
    fn identify_chain(head_index: u16, last: Descriptor, descriptor_count: usize) -> ChainId;

    /// Records the last chain of a full batch, from which the next batch's prefetch is predicted.
    fn record_last_chain(&mut self, chain: ChainId, segment_count: usize);

    /// Moves the available cursor past a chain.
    fn advance_available(&mut self, entry_count: usize);

    /// Writes one used entry, and moves the used cursor by `entry_count`.
    fn write_used(&mut self, id: u16, used_len: u32, entry_count: usize);

    /// Adopts the available cursor of `snapshot`.
    fn commit_available(&mut self, snapshot: &Self);

    /// Adopts the used cursor of `snapshot`, and makes its used entries visible to the driver.
    fn publish_used(&mut self, snapshot: &Self);

    /// Returns whether the driver asked for an interrupt for an entry published since the last call.
    fn needs_interrupt(&mut self) -> bool;

    /// Requests a kick for the next chain, and returns whether one is available already.
    fn arm(&mut self) -> bool;

    /// Suppresses kicks.
    fn disarm(&mut self);

    /// Marks the used entries that were published since `earlier` in the dirty bitmap.
    fn mark_used_dirty(&self, earlier: &Self, cache: &TranslationCache);

    /// Marks the device's notification suppression fields in the dirty bitmap.
    fn mark_event_dirty(&self, cache: &TranslationCache);

    /// Reads the rest of any chain, from `descriptor` on. `builder` holds the descriptors before it.
    #[inline(always)]
    fn read_chain(
        &self,
        builder: &mut ChainBuilder<'_>,
        head_index: u16,
        mut descriptor: Descriptor,
    ) -> Result<ChainId, Violation> {
        loop {
            let descriptor_count = builder.descriptor_count() + 1;
            if descriptor.has(DescriptorFlags::INDIRECT) {
                self.read_table(builder, head_index, descriptor)?;
            } else if !builder.push(descriptor)? {
                let (visited, size) = (builder.collect_indices(0), builder.cache.size.entries());
                return Err(violations::unterminated_chain(
                    &visited,
                    head_index,
                    descriptor.index,
                    size,
                ));
            } else if descriptor.has(DescriptorFlags::NEXT) {
                descriptor = self.read_next(builder, descriptor)?;
                continue;
            }
            return Ok(Self::identify_chain(head_index, descriptor, descriptor_count));
        }
    }
}
