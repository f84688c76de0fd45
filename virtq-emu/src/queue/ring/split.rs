//! The device's half of a split ring (§2.7).

use std::hint::cold_path;
use std::mem;

use virtq::mem::{Barrier, MemoryAccess, PrefetchKind, Side, SplitRing, is_event_stale};
use virtq::wire::split::{self, RingHeader, UsedElem};
use virtq::wire::{DescriptorFlags, Le16, Le32};

use super::builder::{ChainBuilder, Descriptor, max_table_len};
use super::ops::{Available, ChainId, RingOps};
use super::translation::{DEVICE_AREA, TranslationCache};
use crate::Violation;
use crate::rules::violations;

/// The cursors are free-running, and only their low 16 bits reach the ring.
pub(super) struct Split<D> {
    pub(super) ring: SplitRing<D>,
    pub(super) next_available: usize,
    /// The driver's available index, as last read and validated.
    cached_available_index: u16,
    pub(super) next_used: usize,
    /// `next_used` at the last call of `needs_interrupt`.
    pub(super) signalled_used: usize,
    /// The predicted head of the next chain. Most drivers allocate descriptors in order.
    predicted_head: usize,
    predicted_chain_len: usize,
    /// While kicks are suppressed, `next_available` at the last write of `avail_event`.
    pub(super) disarmed_index: Option<u16>,
}

impl<D> Clone for Split<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Split<D> {}

impl<D: MemoryAccess> Split<D> {
    pub(super) fn new(ring: SplitRing<D>) -> Self {
        Self {
            ring,
            next_available: 0,
            cached_available_index: 0,
            next_used: 0,
            signalled_used: 0,
            predicted_head: 0,
            predicted_chain_len: 1,
            disarmed_index: None,
        }
    }

    /// Moves to `next_available`, with `in_flight_count` chains before it that are not yet used.
    pub(super) fn set_cursors(&mut self, next_available: u16, in_flight_count: u16) {
        self.next_available = next_available.into();
        self.cached_available_index = next_available;
        self.next_used = self.next_available.wrapping_sub(in_flight_count.into());
        self.signalled_used = self.next_used;
    }

    /// Prefetches this batch, and the next if it is available already.
    #[inline(always)]
    fn prefetch_available(&self, available_count: usize, requested_count: usize) {
        if available_count > 1 {
            let count = available_count.min(requested_count.saturating_mul(2));
            let (head, descriptor_count) = (self.predicted_head, count * self.predicted_chain_len);
            self.ring.prefetch(Side::Driver, self.next_available, count, PrefetchKind::Read);
            self.ring.prefetch_descriptors(head, descriptor_count, PrefetchKind::Read);
            self.ring.prefetch(Side::Device, self.next_used, count, PrefetchKind::Write);
        } else if available_count == 1 {
            // This overlaps the descriptor's cache miss with that of the available ring's entry.
            self.ring.prefetch_descriptor(self.predicted_head, PrefetchKind::Read);
        }
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.ring.descriptors().entries()
    }
}

#[inline(always)]
fn decode_descriptor(index: u16, descriptor: split::Descriptor) -> Descriptor {
    let split::Descriptor { addr, len, flags, next } = descriptor;
    Descriptor::new(index, addr.get(), len.get(), flags.get(), next.get())
}

/// Loads the available index. The chains before it may be read afterwards.
#[inline(always)]
pub(crate) fn load_available_index<D: MemoryAccess>(ring: &SplitRing<D>) -> u16 {
    let index = ring.index(Side::Driver);
    // Pairs with the driver's barrier before it writes the available index.
    ring.barrier(Barrier::Acquire);
    index
}

/// Makes the used entries before `index` visible to the driver.
#[inline(always)]
pub(crate) fn publish_used_index<D: MemoryAccess>(ring: &SplitRing<D>, index: u16) {
    // Pairs with the driver's barrier after it reads the used index.
    ring.barrier(Barrier::Release);
    ring.set_index(Side::Device, index);
}

impl<D: MemoryAccess> RingOps for Split<D> {
    #[inline(always)]
    fn count_available(&mut self, requested_count: usize) -> Result<Available, Violation> {
        let cached_count =
            usize::from(self.cached_available_index.wrapping_sub(self.next_available as u16));
        if cached_count >= requested_count {
            self.prefetch_available(cached_count, requested_count);
            return Ok(Available { max_count: cached_count, is_refreshed: false });
        }
        let index = load_available_index(&self.ring);
        let count = usize::from(index.wrapping_sub(self.next_available as u16));
        let held_count = self.next_available.wrapping_sub(self.next_used);
        if count < cached_count || count + held_count > self.size() {
            let (previous, outstanding) = (self.cached_available_index, held_count + cached_count);
            return Err(violations::invalid_available_index(
                previous,
                index,
                self.size(),
                outstanding,
            ));
        }
        self.cached_available_index = index;
        self.prefetch_available(count, requested_count);
        Ok(Available { max_count: count, is_refreshed: true })
    }

    #[inline(always)]
    fn read_head(&self) -> Result<Option<Descriptor>, Violation> {
        let index = self.ring.available(self.next_available);
        match self.ring.descriptors().get(index.into()) {
            Some(descriptor) => Ok(Some(decode_descriptor(index, descriptor))),
            None => Err(violations::index_out_of_range(&[], index, self.size())),
        }
    }

    #[inline(always)]
    fn read_next(
        &self,
        _: &ChainBuilder<'_>,
        previous: Descriptor,
    ) -> Result<Descriptor, Violation> {
        let index = previous.link();
        match self.ring.descriptors().get(index.into()) {
            Some(descriptor) => Ok(decode_descriptor(index, descriptor)),
            None => Err(violations::index_out_of_range(&[previous.index], index, self.size())),
        }
    }

    #[inline(always)]
    fn read_table(
        &self,
        builder: &mut ChainBuilder<'_>,
        head_index: u16,
        pointer: Descriptor,
    ) -> Result<(), Violation> {
        let table = builder.open_table::<D>(pointer)?;
        let (first_segment, direct_count) = (builder.segment_count(), builder.descriptor_count());
        let mut index = 0;
        loop {
            let Some(descriptor) = table.get(usize::from(index)) else {
                let visited = builder.collect_indices(first_segment);
                return Err(violations::index_out_of_range(&visited, index, table.entries));
            };
            let descriptor = decode_descriptor(index, descriptor);
            if descriptor.has(DescriptorFlags::INDIRECT) {
                return Err(violations::nested_table(pointer.index, index));
            }
            if !builder.push(descriptor)? {
                let visited = builder.collect_indices(first_segment);
                return Err(violations::unterminated_chain(
                    &visited,
                    head_index,
                    index,
                    table.entries,
                ));
            }
            if !descriptor.has(DescriptorFlags::NEXT) {
                break;
            }
            index = descriptor.link();
        }
        let (count, size) = (builder.descriptor_count(), self.size());
        if count - direct_count > max_table_len(size) {
            return Err(violations::too_many_descriptors(
                builder.cache.features,
                head_index,
                count,
                size,
            ));
        }
        Ok(())
    }

    #[inline(always)]
    fn identify_chain(head_index: u16, _: Descriptor, _: usize) -> ChainId {
        ChainId { id: head_index, entry_count: 1 }
    }

    #[inline(always)]
    fn record_last_chain(&mut self, chain: ChainId, segment_count: usize) {
        self.predicted_head = usize::from(chain.id) + segment_count;
        self.predicted_chain_len = segment_count;
    }

    #[inline(always)]
    fn advance_available(&mut self, entry_count: usize) {
        self.next_available = self.next_available.wrapping_add(entry_count);
    }

    #[inline(always)]
    fn write_used(&mut self, id: u16, used_len: u32, entry_count: usize) {
        let entry = UsedElem { id: Le32::new(id.into()), len: Le32::new(used_len) };
        self.ring.set_used(self.next_used, entry);
        self.next_used = self.next_used.wrapping_add(entry_count);
    }

    #[inline(always)]
    fn commit_available(&mut self, snapshot: &Self) {
        self.next_available = snapshot.next_available;
    }

    #[inline(always)]
    fn publish_used(&mut self, snapshot: &Self) {
        if snapshot.next_used == self.next_used {
            return;
        }
        self.next_used = snapshot.next_used;
        let next_available = self.next_available as u16;
        if self.disarmed_index.is_some_and(|index| is_event_stale(index, next_available)) {
            cold_path();
            self.disarm();
        }
        publish_used_index(&self.ring, snapshot.next_used as u16);
    }

    #[inline(always)]
    fn needs_interrupt(&mut self) -> bool {
        let signalled_used = mem::replace(&mut self.signalled_used, self.next_used);
        let added_count = self.next_used.wrapping_sub(signalled_used);
        if added_count == 0 {
            return false;
        }
        // Pairs with the barrier in the driver's `arm`: it sees our index, or we see its event.
        self.ring.barrier(Barrier::Full);
        self.ring.needs_notification(Side::Driver, self.next_used as u16, added_count)
    }

    #[inline]
    fn arm(&mut self) -> bool {
        self.disarmed_index = None;
        self.ring.enable_notifications(Side::Device, self.next_available as u16);
        // Pairs with the driver's barrier before it decides to kick: it sees our event, or we see
        // its index.
        self.ring.barrier(Barrier::Full);
        self.ring.index(Side::Driver) != self.next_available as u16
    }

    #[inline(always)]
    fn disarm(&mut self) {
        self.disarmed_index = Some(self.next_available as u16);
        self.ring.disable_notifications(Side::Device, self.next_available as u16);
    }

    fn mark_used_dirty(&self, earlier: &Self, cache: &TranslationCache) {
        let count = self.next_used.wrapping_sub(earlier.next_used);
        if count != 0 {
            let (offset, first) = (size_of::<RingHeader>(), earlier.next_used % self.size());
            cache.mark_entries_dirty::<UsedElem>(DEVICE_AREA, offset, first, count);
            cache.mark_area_dirty(DEVICE_AREA, 0, size_of::<RingHeader>());
        }
        if self.disarmed_index != earlier.disarmed_index {
            self.mark_event_dirty(cache);
        }
    }

    fn mark_event_dirty(&self, cache: &TranslationCache) {
        let avail_event_offset = size_of::<RingHeader>() + self.size() * size_of::<UsedElem>();
        let offset = if self.ring.has_event_index() { avail_event_offset } else { 0 };
        cache.mark_area_dirty(DEVICE_AREA, offset, size_of::<Le16>());
    }
}
