//! A packed ring in shared memory.

use core::marker::PhantomData;
use core::mem::offset_of;
use core::ptr::NonNull;

use zerocopy::transmute;

use super::access::prefetch_ring;
use super::{Barrier, BarrierScope, MemoryAccess, PrefetchKind, Side, Word};
use crate::wire::packed::{Descriptor, EventSuppress, Position};
use crate::wire::{DescriptorFlags, DeviceAddress, Features, Le32, Le64, QueueSize};

/// A descriptor's id and flags: the one word that hands the entry over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdFlags(u32);

const _: () = assert!(offset_of!(Descriptor, flags) == offset_of!(Descriptor, id) + 2);

impl IdFlags {
    /// Joins an id and flags.
    #[inline(always)]
    pub const fn new(id: u16, flags: DescriptorFlags) -> Self {
        Self(id as u32 | (flags.bits() as u32) << 16)
    }

    /// The driver's name for the request.
    #[inline(always)]
    pub const fn id(self) -> u16 {
        self.0 as u16
    }

    /// The descriptor's flags.
    #[inline(always)]
    pub const fn flags(self) -> DescriptorFlags {
        DescriptorFlags::from_bits_retain((self.0 >> 16) as u16)
    }
}

/// A view of a packed ring. A position past the end reads as zero and ignores writes.
#[derive(Debug)]
pub struct PackedRing<D> {
    descriptors: NonNull<Descriptor>,
    driver_event: NonNull<Le32>,
    device_event: NonNull<Le32>,
    size: QueueSize,
    scope: BarrierScope,
    event_index: bool,
    access: PhantomData<fn() -> D>,
}

impl<D> Clone for PackedRing<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for PackedRing<D> {}

// SAFETY: the view only makes atomic accesses, to memory that `new`'s caller keeps valid.
unsafe impl<D> Send for PackedRing<D> {}

impl<D: MemoryAccess> PackedRing<D> {
    /// Views the descriptor, driver and device areas of a ring.
    ///
    /// # Safety
    ///
    /// As for [`SplitRing::new`](super::SplitRing::new).
    #[inline]
    pub unsafe fn new(areas: [NonNull<u8>; 3], size: QueueSize, features: Features) -> Self {
        Self {
            descriptors: areas[0].cast(),
            driver_event: areas[1].cast(),
            device_event: areas[2].cast(),
            size,
            scope: BarrierScope::of(features),
            event_index: features.contains(Features::EVENT_IDX),
            access: PhantomData,
        }
    }

    /// The number of entries.
    #[inline(always)]
    pub fn size(&self) -> QueueSize {
        self.size
    }

    /// A barrier of the grade that was negotiated.
    #[inline(always)]
    #[track_caller]
    pub fn barrier(&self, barrier: Barrier) {
        D::barrier(barrier, self.scope);
    }

    /// The id and flags of an entry.
    #[inline(always)]
    pub fn id_flags(&self, position: Position) -> IdFlags {
        IdFlags(self.load::<Le32, { offset_of!(Descriptor, id) }>(position).get())
    }

    /// Writes the id and flags of an entry.
    #[inline(always)]
    pub fn set_id_flags(&self, position: Position, id_flags: IdFlags) {
        self.store::<_, { offset_of!(Descriptor, id) }>(position, Le32::new(id_flags.0));
    }

    /// The length in an entry.
    #[inline(always)]
    pub fn len(&self, position: Position) -> u32 {
        self.load::<Le32, { offset_of!(Descriptor, len) }>(position).get()
    }

    /// Writes the length in an entry.
    #[inline(always)]
    pub fn set_len(&self, position: Position, len: u32) {
        self.store::<_, { offset_of!(Descriptor, len) }>(position, Le32::new(len));
    }

    /// The address in an entry.
    #[inline(always)]
    pub fn address(&self, position: Position) -> DeviceAddress {
        DeviceAddress::new(self.load::<Le64, { offset_of!(Descriptor, addr) }>(position).get())
    }

    /// Writes the address in an entry.
    #[inline(always)]
    pub fn set_address(&self, position: Position, address: DeviceAddress) {
        self.store::<_, { offset_of!(Descriptor, addr) }>(position, Le64::new(address.get()));
    }

    /// The event word that `side` wrote.
    #[inline(always)]
    pub fn event(&self, side: Side) -> EventSuppress {
        // SAFETY: `new`'s caller guaranteed both event words.
        transmute!(unsafe { D::load(self.event_word(side)) })
    }

    /// Writes `side`'s event word.
    #[inline(always)]
    pub fn set_event(&self, side: Side, event: EventSuppress) {
        let word: Le32 = transmute!(event);
        // SAFETY: `new`'s caller guaranteed both event words.
        unsafe { D::store(self.event_word(side), word) }
    }

    /// Asks, for `side`, to be notified of the entry at `next`.
    #[inline(always)]
    pub fn enable_notifications(&self, side: Side, next: Position) {
        self.set_event(side, EventSuppress::enabled(next, self.event_index));
    }

    /// Asks, for `side`, not to be notified.
    #[inline(always)]
    pub fn disable_notifications(&self, side: Side) {
        self.set_event(side, EventSuppress::DISABLED);
    }

    /// Whether `side` asked to be notified of any of the `added` entries before `next`.
    #[inline(always)]
    pub fn needs_notification(&self, side: Side, next: Position, added: usize) -> bool {
        let event = self.event(side);
        let is_unnegotiated = !self.event_index && event.flags.get() & EventSuppress::DESC != 0;
        is_unnegotiated || event.need_event(next, added, self.size)
    }

    /// Hints that `count` entries, from `first` on, are about to be used.
    #[inline(always)]
    pub fn prefetch(&self, first: Position, count: usize, kind: PrefetchKind) {
        let ring = self.descriptors.as_ptr().cast();
        prefetch_ring::<D>(
            ring,
            size_of::<Descriptor>(),
            self.size.entries(),
            first.offset(),
            count,
            kind,
        );
    }

    #[inline(always)]
    fn event_word(&self, side: Side) -> NonNull<Le32> {
        match side {
            Side::Driver => self.driver_event,
            Side::Device => self.device_event,
        }
    }

    #[inline(always)]
    fn word<W: Word, const FIELD: usize>(&self, position: Position) -> Option<NonNull<W>> {
        const { assert!(FIELD.is_multiple_of(size_of::<W>()) && FIELD < size_of::<Descriptor>()) };
        (position.offset() < self.size.entries()).then(|| {
            // SAFETY: the entry is within the ring, and the field within the entry.
            unsafe { self.descriptors.add(position.offset()).byte_add(FIELD).cast() }
        })
    }

    #[inline(always)]
    fn load<W: Word, const FIELD: usize>(&self, position: Position) -> W {
        match self.word::<W, FIELD>(position) {
            // SAFETY: `word` gives only aligned words of the ring.
            Some(word) => unsafe { D::load(word) },
            None => W::new_zeroed(),
        }
    }

    #[inline(always)]
    fn store<W: Word, const FIELD: usize>(&self, position: Position, value: W) {
        if let Some(word) = self.word::<W, FIELD>(position) {
            // SAFETY: `word` gives only aligned words of the ring.
            unsafe { D::store(word, value) }
        }
    }
}
