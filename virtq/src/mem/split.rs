//! A split ring in shared memory.

use core::mem::offset_of;
use core::ptr::NonNull;

use super::access::prefetch_ring;
use super::{Barrier, BarrierScope, MemoryAccess, PrefetchKind, Table, Word};
use crate::wire::split::{Descriptor, NO_NOTIFY, RingHeader, UsedElem, need_event};
use crate::wire::{ByteOrder, Features, Le16, Le32, QueueSize};

/// Which side writes an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The available ring, or the driver's event word.
    Driver,
    /// The used ring, or the device's event word.
    Device,
}

/// A view of a split ring. Positions are free-running indices, which the view wraps.
#[derive(Debug)]
pub struct SplitRing<D> {
    descriptors: Table<D>,
    available: NonNull<u8>,
    used: NonNull<u8>,
    mask: usize,
    order: ByteOrder,
    scope: BarrierScope,
    event_index: bool,
}

impl<D> Clone for SplitRing<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for SplitRing<D> {}

// SAFETY: the view only makes atomic accesses, to memory that `new`'s caller keeps valid.
unsafe impl<D> Send for SplitRing<D> {}

const ENTRIES: usize = size_of::<RingHeader>();

impl<D: MemoryAccess> SplitRing<D> {
    /// Views the descriptor, driver and device areas of a ring.
    ///
    /// # Safety
    ///
    /// The areas have the lengths and alignments that [`RingFormat`](crate::wire::RingFormat) gives
    /// for `size`, and stay valid while any copy of the view is used.
    #[inline]
    pub unsafe fn new(areas: [NonNull<u8>; 3], size: QueueSize, features: Features) -> Self {
        let [descriptors, available, used] = areas;
        let order = ByteOrder::from_features(features);
        Self {
            // SAFETY: the caller's guarantee.
            descriptors: unsafe { Table::new(descriptors, size.entries(), order) },
            available,
            used,
            mask: size.entries() - 1,
            order,
            scope: BarrierScope::of(features),
            event_index: features.contains(Features::EVENT_IDX),
        }
    }

    /// The descriptor table.
    #[inline(always)]
    pub fn descriptors(&self) -> &Table<D> {
        &self.descriptors
    }

    /// Whether the event index was negotiated.
    #[inline(always)]
    pub fn has_event_index(&self) -> bool {
        self.event_index
    }

    /// A barrier of the grade that was negotiated.
    #[inline(always)]
    #[track_caller]
    pub fn barrier(&self, barrier: Barrier) {
        D::barrier(barrier, self.scope);
    }

    /// The index of `side`'s ring.
    #[inline(always)]
    pub fn index(&self, side: Side) -> u16 {
        self.load(self.header(side, offset_of!(RingHeader, idx))).get()
    }

    /// Writes the index of `side`'s ring.
    #[inline(always)]
    pub fn set_index(&self, side: Side, index: u16) {
        self.store(self.header(side, offset_of!(RingHeader, idx)), Le16::new(index));
    }

    /// The flags of `side`'s ring.
    #[inline(always)]
    pub fn flags(&self, side: Side) -> u16 {
        self.load(self.header(side, offset_of!(RingHeader, flags))).get()
    }

    /// Writes the flags of `side`'s ring.
    #[inline(always)]
    pub fn set_flags(&self, side: Side, flags: u16) {
        self.store(self.header(side, offset_of!(RingHeader, flags)), Le16::new(flags));
    }

    /// The event index that `side` wrote.
    #[inline(always)]
    pub fn event(&self, side: Side) -> u16 {
        self.load(self.event_word(side)).get()
    }

    /// Writes `side`'s event index.
    #[inline(always)]
    pub fn set_event(&self, side: Side, event: u16) {
        self.store(self.event_word(side), Le16::new(event));
    }

    /// Asks, for `side`, to be notified of the entry at `next`.
    #[inline(always)]
    pub fn enable_notifications(&self, side: Side, next: u16) {
        if self.event_index {
            self.set_event(side, next);
        } else {
            self.set_flags(side, 0);
        }
    }

    /// Asks, for `side`, which has got as far as `next`, not to be notified.
    #[inline(always)]
    pub fn disable_notifications(&self, side: Side, next: u16) {
        if self.event_index {
            self.set_event(side, distant_event(next));
        } else {
            self.set_flags(side, NO_NOTIFY);
        }
    }

    /// Whether `side` asked to be notified of any of the `added` entries before `index`.
    #[inline(always)]
    pub fn needs_notification(&self, side: Side, index: u16, added: usize) -> bool {
        if self.event_index {
            need_event(self.event(side), index, added)
        } else {
            self.flags(side) & NO_NOTIFY == 0
        }
    }

    /// The head that the available ring holds at `position`.
    #[inline(always)]
    pub fn available(&self, position: usize) -> u16 {
        self.load(self.available_word(position)).get()
    }

    /// Writes an entry of the available ring.
    #[inline(always)]
    pub fn set_available(&self, position: usize, head: u16) {
        self.store(self.available_word(position), Le16::new(head));
    }

    /// The entry that the used ring holds at `position`.
    #[inline(always)]
    pub fn used(&self, position: usize) -> UsedElem {
        UsedElem {
            id: self.load(self.used_word(position, offset_of!(UsedElem, id))),
            len: self.load(self.used_word(position, offset_of!(UsedElem, len))),
        }
    }

    /// Writes an entry of the used ring.
    #[inline(always)]
    pub fn set_used(&self, position: usize, entry: UsedElem) {
        self.store(self.used_word(position, offset_of!(UsedElem, id)), entry.id);
        self.store(self.used_word(position, offset_of!(UsedElem, len)), entry.len);
    }

    /// Hints that `count` entries of `side`'s ring, from `position` on, are about to be used.
    #[inline(always)]
    pub fn prefetch(&self, side: Side, position: usize, count: usize, kind: PrefetchKind) {
        let (area, entry) = self.area(side);
        let entries = area.as_ptr().wrapping_add(ENTRIES);
        prefetch_ring::<D>(entries, entry, self.mask + 1, position & self.mask, count, kind);
    }

    /// Hints that descriptor `index`, modulo the size, is about to be used.
    #[inline(always)]
    pub fn prefetch_descriptor(&self, index: usize, kind: PrefetchKind) {
        let offset = (index & self.mask) * size_of::<Descriptor>();
        D::prefetch(self.descriptors.base().as_ptr().wrapping_add(offset), kind);
    }

    /// Hints that `count` descriptors, from `first` on, are about to be used.
    #[inline(always)]
    pub fn prefetch_descriptors(&self, first: usize, count: usize, kind: PrefetchKind) {
        let table = self.descriptors.base().as_ptr();
        prefetch_ring::<D>(
            table,
            size_of::<Descriptor>(),
            self.mask + 1,
            first & self.mask,
            count,
            kind,
        );
    }

    /// The start of `side`'s area, and the size of its entries.
    #[inline(always)]
    fn area(&self, side: Side) -> (NonNull<u8>, usize) {
        match side {
            Side::Driver => (self.available, size_of::<Le16>()),
            Side::Device => (self.used, size_of::<UsedElem>()),
        }
    }

    #[inline(always)]
    fn header(&self, side: Side, offset: usize) -> WordPointer<Le16> {
        let (area, _) = self.area(side);
        // SAFETY: each area starts with a header, and callers pass one of its offsets.
        WordPointer(unsafe { area.add(offset) }.cast())
    }

    #[inline(always)]
    fn event_word(&self, side: Side) -> WordPointer<Le16> {
        let (area, entry) = self.area(side);
        // SAFETY: each area ends with one word after its entries.
        WordPointer(unsafe { area.add(ENTRIES + (self.mask + 1) * entry) }.cast())
    }

    #[inline(always)]
    fn available_word(&self, position: usize) -> WordPointer<Le16> {
        // SAFETY: the mask keeps the entry below the size.
        WordPointer(unsafe { self.available.add(ENTRIES).cast().add(position & self.mask) })
    }

    #[inline(always)]
    fn used_word(&self, position: usize, field: usize) -> WordPointer<Le32> {
        let offset = ENTRIES + (position & self.mask) * size_of::<UsedElem>() + field;
        // SAFETY: the mask keeps the entry below the size, and callers pass one of its offsets.
        WordPointer(unsafe { self.used.add(offset) }.cast())
    }

    #[inline(always)]
    fn load<W: Word>(&self, word: WordPointer<W>) -> W {
        // SAFETY: a `WordPointer` is within the areas that were passed to `new`.
        self.order.convert(unsafe { D::load(word.0) })
    }

    #[inline(always)]
    fn store<W: Word>(&self, word: WordPointer<W>, value: W) {
        // SAFETY: a `WordPointer` is within the areas that were passed to `new`.
        unsafe { D::store(word.0, self.order.convert(value)) }
    }
}

/// An aligned word within one of the ring's areas.
struct WordPointer<W>(NonNull<W>);

/// An event index that the other side cannot reach from `index`: the event index has no "disabled"
/// value.
#[inline(always)]
const fn distant_event(index: u16) -> u16 {
    index.wrapping_sub(0x4000)
}

/// How far a ring index may move before the event index that disables notifications must be written again.
pub(crate) const EVENT_REFRESH_INTERVAL: usize = 0x2000;

/// Whether a ring index has moved so far that the event index that disables notifications must be
/// written again.
#[inline(always)]
pub const fn is_event_stale(written_at: u16, index: u16) -> bool {
    written_at ^ index >= EVENT_REFRESH_INTERVAL as u16
}
