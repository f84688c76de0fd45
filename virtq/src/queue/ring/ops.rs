//! What differs between split and packed rings.

use super::descriptors::Id;
use crate::mem::Table;
use crate::wire::{DescriptorFlags, DeviceAddress};

/// Fewer requests than this touch too few cache lines to repay a prefetch loop.
pub(super) const MIN_PREFETCH_BATCH: usize = 8;

/// One descriptor, in neither format.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) address: DeviceAddress,
    pub(super) len: u32,
    pub(super) flags: DescriptorFlags,
}

/// What the device wrote about a completion, not yet checked.
#[derive(Clone, Copy)]
pub(super) struct UsedElement {
    pub(super) id: u32,
    pub(super) len: u32,
}

/// The last valid used index, and the one that the device wrote.
pub(super) struct InvalidUsedIndex(pub(super) u16, pub(super) u16);

/// The driver's half of a ring. A batch works on a [`Cached`](super::cached::Cached) copy.
pub(super) trait RingOps<M>: Copy {
    /// Whether each descriptor of a chain takes an id, or only the chain as a whole.
    fn has_id_per_descriptor(&self) -> bool;

    /// Starts a batch of submissions.
    fn begin_batch(&mut self);

    /// Hints that `requests` requests are about to be written, in `entries` entries, from `id` on.
    fn prefetch(&self, requests: usize, entries: usize, id: Id);

    /// Writes descriptor number `index` of the indirect table that starts at `first` in `tables`.
    fn write_indirect(&self, tables: &Table<M>, first: usize, index: usize, segment: Segment);

    /// Writes descriptor number `index` of a chain. `next` is the id after `id`.
    fn write_descriptor(&mut self, segment: Segment, index: usize, id: Id, next: Id);

    /// Adds the chain that starts at `head` to the batch.
    fn commit_chain(&mut self, head: Id);

    /// Removes the last `descriptors` descriptors, which were not committed.
    fn retract(&mut self, descriptors: usize);

    /// Makes the batch's chains available. They take `entries` entries, which is not 0.
    fn publish(&mut self, entries: usize);

    /// Adopts what `copy` has published.
    fn copy_available(&mut self, copy: &Self);

    /// Whether the device needs a kick for what was published since the last call.
    fn needs_kick(&mut self) -> bool;

    /// The position of the next request, for `NOTIFICATION_DATA`.
    fn next_available(&self) -> u16;

    /// An upper bound on the number of completions. It need not look further than `limit`.
    fn count_used(&mut self, in_flight: usize, limit: usize) -> Result<usize, InvalidUsedIndex>;

    /// The next used entry, if the device has written it.
    fn peek_used(&self) -> Option<UsedElement>;

    /// Moves past a completed request that took `entries` ring entries.
    fn consume_used(&mut self, entries: usize);

    /// Prefetches the used entries of a batch whose first entry has been read, if `count_used` could not.
    #[inline(always)]
    fn prefetch_used(&self) {}

    /// Adopts what `copy` has consumed.
    fn copy_used(&mut self, copy: &Self);

    /// Requests an interrupt at the next completion, and returns whether one is there already.
    fn arm(&mut self) -> bool;

    /// Suppresses interrupts.
    fn disarm(&mut self);
}
