//! The driver's half of a packed ring (§2.8).

use core::hint::{black_box, cold_path};

use super::descriptors::Id;
use super::ops::{InvalidUsedIndex, MIN_PREFETCH_BATCH, RingOps, Segment, UsedElement};
use crate::mem::{Barrier, IdFlags, MemoryAccess, PackedRing, PrefetchKind, Side, Table};
use crate::wire::packed::{Descriptor, Position};
use crate::wire::{DescriptorFlags, Le16, Le32, Le64};

pub(super) struct Packed<M> {
    ring: PackedRing<M>,
    /// Where the next descriptor goes.
    available: Position,
    /// In a batch: its first entry, and that entry's id and flags. Those are written last,
    /// and the device cannot pass that entry, so one store publishes a batch.
    first_entry: Option<(Position, IdFlags)>,
    added_since_kick: usize,
    used: Position,
    /// The entries that the last completed request took.
    stride: usize,
    /// The entries in the last batch of completions, which predicts the next.
    last_batch_entries: usize,
}

impl<M> Clone for Packed<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Packed<M> {}

impl<M: MemoryAccess> Packed<M> {
    pub(super) fn new(ring: PackedRing<M>) -> Self {
        Self {
            ring,
            available: Position::START,
            first_entry: None,
            added_since_kick: 0,
            used: Position::START,
            stride: 1,
            last_batch_entries: 0,
        }
    }
}

impl<M: MemoryAccess> RingOps<M> for Packed<M> {
    #[inline(always)]
    fn has_id_per_descriptor(&self) -> bool {
        false
    }

    #[inline(always)]
    fn write_indirect(&self, tables: &Table<M>, first: usize, index: usize, segment: Segment) {
        let descriptor = Descriptor {
            addr: Le64::new(segment.address.get()),
            len: Le32::new(segment.len),
            id: Le16::new(0),
            flags: Le16::new((segment.flags & DescriptorFlags::WRITE).bits()),
        };
        tables.set(first + index, descriptor);
    }

    #[inline(always)]
    fn begin_batch(&mut self) {
        self.first_entry = None;
    }

    #[inline(always)]
    fn prefetch(&self, _requests: usize, entries: usize, _id: Id) {
        self.ring.prefetch(self.available, entries, PrefetchKind::Write);
    }

    #[inline(always)]
    fn write_descriptor(&mut self, segment: Segment, index: usize, id: Id, _next: Id) {
        let position = self.available;
        let id_flags = IdFlags::new(id.get() as u16, segment.flags | position.avail_flags());
        self.ring.set_address(position, segment.address);
        self.ring.set_len(position, segment.len);
        if index == 0 && self.first_entry.is_none() {
            cold_path();
            self.first_entry = Some((position, id_flags));
        } else {
            self.ring.set_id_flags(position, id_flags);
        }
        self.available = position.next(self.ring.size());
    }

    #[inline(always)]
    fn commit_chain(&mut self, _head: Id) {}

    #[inline(always)]
    fn retract(&mut self, descriptors: usize) {
        for _ in 0..descriptors {
            self.available = self.available.previous(self.ring.size());
            if self.first_entry.is_some_and(|(first, _)| first == self.available) {
                self.first_entry = None;
            } else {
                self.ring
                    .set_id_flags(self.available, IdFlags::new(0, self.available.stale_flags()));
            }
        }
    }

    #[inline(always)]
    fn copy_available(&mut self, copy: &Self) {
        (self.available, self.added_since_kick) = (copy.available, copy.added_since_kick);
    }

    #[inline(always)]
    fn publish(&mut self, entries: usize) {
        if let Some((first, id_flags)) = self.first_entry {
            // Pairs with the device's barrier after it sees an available descriptor.
            self.ring.barrier(Barrier::Release);
            self.ring.set_id_flags(first, id_flags);
            self.added_since_kick = self.added_since_kick.saturating_add(entries);
        }
    }

    #[inline(always)]
    fn needs_kick(&mut self) -> bool {
        let added = core::mem::take(&mut self.added_since_kick);
        if added == 0 {
            return false;
        }
        // Pairs with the barrier in the device's `arm`: it sees our descriptor, or we see its event.
        self.ring.barrier(Barrier::Full);
        self.ring.needs_notification(Side::Device, self.available, added)
    }

    #[inline(always)]
    fn next_available(&self) -> u16 {
        self.available.bits()
    }

    #[inline(always)]
    fn count_used(&mut self, in_flight: usize, _limit: usize) -> Result<usize, InvalidUsedIndex> {
        Ok(in_flight)
    }

    #[inline(always)]
    fn peek_used(&self) -> Option<UsedElement> {
        let id_flags = self.ring.id_flags(self.used);
        if !self.used.is_used(id_flags.flags()) {
            return None;
        }
        // Pairs with the device's barrier before it writes a used descriptor.
        self.ring.barrier(Barrier::Acquire);
        Some(UsedElement {
            id: id_flags.id().into(),
            // The standard voids the length unless `WRITE` is set, but QEMU never sets it.
            len: self.ring.len(self.used),
        })
    }

    #[inline(always)]
    fn consume_used(&mut self, entries: usize) {
        // `entries` comes from a slot that the last used entry named. Stepping by a guess lets the CPU load
        // the next entry without waiting for that, if the compiler cannot see that the two are equal.
        if entries != self.stride {
            cold_path();
            self.stride = black_box(entries);
        }
        self.used = self.used.advanced(self.stride, self.ring.size());
    }

    #[inline(always)]
    fn prefetch_used(&self) {
        if self.last_batch_entries >= MIN_PREFETCH_BATCH {
            self.ring.prefetch(self.used, self.last_batch_entries, PrefetchKind::Read);
        }
    }

    #[inline(always)]
    fn copy_used(&mut self, copy: &Self) {
        if copy.used != self.used {
            self.last_batch_entries = copy.used.distance_from(self.used, self.ring.size());
        }
        (self.used, self.stride) = (copy.used, copy.stride);
    }

    #[inline]
    fn arm(&mut self) -> bool {
        self.ring.enable_notifications(Side::Driver, self.used);
        // Pairs with the device's barrier before it decides to interrupt: it sees our event, or we
        // see its descriptor.
        self.ring.barrier(Barrier::Full);
        self.used != self.available && self.used.is_used(self.ring.id_flags(self.used).flags())
    }

    #[inline]
    fn disarm(&mut self) {
        self.ring.disable_notifications(Side::Driver);
    }
}
