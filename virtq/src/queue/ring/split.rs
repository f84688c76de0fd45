//! The driver's half of a split ring (§2.7).

use super::descriptors::Id;
use super::ops::{InvalidUsedIndex, MIN_PREFETCH_BATCH, RingOps, Segment, UsedElement};
use crate::mem::{
    Barrier, EVENT_REFRESH_INTERVAL, MemoryAccess, PrefetchKind, Side, SplitRing, Table,
};
use crate::wire::split::Descriptor;
use crate::wire::{Le16, Le32, Le64};

/// Indices run freely in a `usize`, and only their low 16 bits reach the ring.
pub(super) struct Split<M> {
    ring: SplitRing<M>,
    available: usize,
    /// The available index at the last decision to kick.
    kicked: usize,
    used: usize,
    /// The used index as last read and checked.
    seen: u16,
    /// The used index at which the event index is next moved away, to keep interrupts suppressed.
    refresh_at: usize,
}

impl<M> Clone for Split<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Split<M> {}

impl<M: MemoryAccess> Split<M> {
    pub(super) fn new(ring: SplitRing<M>) -> Self {
        Self { ring, available: 0, kicked: 0, used: 0, seen: 0, refresh_at: 0 }
    }
}

#[inline(always)]
fn descriptor(segment: Segment, next: usize) -> Descriptor {
    Descriptor {
        addr: Le64::new(segment.address.get()),
        len: Le32::new(segment.len),
        flags: Le16::new(segment.flags.bits()),
        next: Le16::new(next as u16),
    }
}

impl<M: MemoryAccess> RingOps<M> for Split<M> {
    #[inline(always)]
    fn has_id_per_descriptor(&self) -> bool {
        true
    }

    #[inline(always)]
    fn write_indirect(&self, tables: &Table<M>, first: usize, index: usize, segment: Segment) {
        tables.set(first + index, descriptor(segment, index + 1));
    }

    #[inline(always)]
    fn begin_batch(&mut self) {
        if self.used.wrapping_sub(self.refresh_at).cast_signed() >= 0 {
            core::hint::cold_path();
            self.refresh_at = self.used.wrapping_add(EVENT_REFRESH_INTERVAL);
            // Flags need no refresh, and may be keeping interrupts enabled.
            if self.ring.has_event_index() {
                self.ring.disable_notifications(Side::Driver, self.used as u16);
            }
        }
    }

    #[inline(always)]
    fn prefetch(&self, requests: usize, entries: usize, id: Id) {
        self.ring.prefetch_descriptors(id.get(), entries, PrefetchKind::Write);
        self.ring.prefetch(Side::Driver, self.available, requests, PrefetchKind::Write);
    }

    #[inline(always)]
    fn write_descriptor(&mut self, segment: Segment, _index: usize, id: Id, next: Id) {
        // SAFETY: an `Id` is below the queue's depth, which is at most the ring's size.
        unsafe { self.ring.descriptors().set_unchecked(id.get(), descriptor(segment, next.get())) };
    }

    #[inline(always)]
    fn commit_chain(&mut self, head: Id) {
        self.ring.set_available(self.available, head.get() as u16);
        self.available = self.available.wrapping_add(1);
    }

    /// Nothing leads the device to a descriptor that was not committed.
    #[inline(always)]
    fn retract(&mut self, _descriptors: usize) {}

    #[inline(always)]
    fn copy_available(&mut self, copy: &Self) {
        self.available = copy.available;
    }

    #[inline(always)]
    fn publish(&mut self, _entries: usize) {
        // Pairs with the device's barrier after it reads the available index.
        self.ring.barrier(Barrier::Release);
        self.ring.set_index(Side::Driver, self.available as u16);
    }

    #[inline(always)]
    fn needs_kick(&mut self) -> bool {
        let added =
            self.available.wrapping_sub(core::mem::replace(&mut self.kicked, self.available));
        if added == 0 {
            return false;
        }
        // Pairs with the barrier in the device's `arm`: it sees our index, or we see its event.
        self.ring.barrier(Barrier::Full);
        self.ring.needs_notification(Side::Device, self.available as u16, added)
    }

    #[inline(always)]
    fn next_available(&self) -> u16 {
        self.available as u16
    }

    #[inline(always)]
    fn count_used(&mut self, in_flight: usize, limit: usize) -> Result<usize, InvalidUsedIndex> {
        let known = usize::from(self.seen.wrapping_sub(self.used as u16));
        if known >= limit {
            return Ok(known);
        }
        let index = self.ring.index(Side::Device);
        let count = usize::from(index.wrapping_sub(self.used as u16));
        if count > in_flight || count < known {
            return Err(InvalidUsedIndex(self.seen, index));
        }
        self.seen = index;
        // Pairs with the device's barrier before it writes the used index.
        self.ring.barrier(Barrier::Acquire);
        if count.min(limit) >= MIN_PREFETCH_BATCH {
            self.ring.prefetch(Side::Device, self.used, count, PrefetchKind::Read);
        }
        Ok(count)
    }

    #[inline(always)]
    fn peek_used(&self) -> Option<UsedElement> {
        let entry = self.ring.used(self.used);
        Some(UsedElement { id: entry.id.get(), len: entry.len.get() })
    }

    #[inline(always)]
    fn consume_used(&mut self, _entries: usize) {
        self.used = self.used.wrapping_add(1);
    }

    #[inline(always)]
    fn copy_used(&mut self, copy: &Self) {
        self.used = copy.used;
    }

    #[inline]
    fn arm(&mut self) -> bool {
        // By then the interrupt that this requests is long past.
        self.refresh_at = self.used.wrapping_add(isize::MAX as usize);
        self.ring.enable_notifications(Side::Driver, self.used as u16);
        // Pairs with the device's barrier before it decides to interrupt: it sees our event, or we
        // see its index.
        self.ring.barrier(Barrier::Full);
        self.ring.index(Side::Device) != self.used as u16
    }

    #[inline(always)]
    fn disarm(&mut self) {
        self.refresh_at = self.used.wrapping_add(EVENT_REFRESH_INTERVAL);
        self.ring.disable_notifications(Side::Driver, self.used as u16);
    }
}
