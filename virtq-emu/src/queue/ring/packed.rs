//! The device's half of a packed ring (§2.8).

use virtq::mem::{Barrier, IdFlags, MemoryAccess, PackedRing, PrefetchKind, Side};
use virtq::wire::packed::{self, EventSuppress, Position};
use virtq::wire::{DescriptorFlags, QueueSize};

use super::builder::{ChainBuilder, Descriptor, max_table_len};
use super::ops::{Available, ChainId, RingOps};
use super::translation::{DESCRIPTOR_AREA, DEVICE_AREA, TranslationCache};
use crate::Violation;
use crate::rules::violations;

pub(super) struct Packed<D> {
    pub(super) ring: PackedRing<D>,
    pub(super) next_available: Position,
    /// The number of entries that the driver can have made available: all but those that the device
    /// has read and not yet published as used.
    free_count: usize,
    pub(super) next_used: Position,
    /// In a snapshot: the id and flags of its first used entry. They are written last, and the
    /// driver cannot pass that entry, so one store publishes a batch.
    first_used: Option<IdFlags>,
    /// The number of entries published since the last call of `needs_interrupt`.
    pub(super) unsignalled_count: usize,
    /// The entries per chain that the next batch prefetches. It is 0 unless the last batch was full.
    predicted_entry_count: usize,
}

impl<D> Clone for Packed<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Packed<D> {}

impl<D: MemoryAccess> Packed<D> {
    pub(super) fn new(ring: PackedRing<D>) -> Self {
        Self {
            ring,
            next_available: Position::START,
            free_count: ring.size().entries(),
            next_used: Position::START,
            first_used: None,
            unsignalled_count: 0,
            predicted_entry_count: 0,
        }
    }

    /// Moves to two positions within the ring, which are at most its size apart.
    pub(super) fn set_cursors(&mut self, next_available: Position, next_used: Position) {
        let size = self.ring.size();
        (self.next_available, self.next_used) = (next_available, next_used);
        self.free_count = size.entries() - next_available.distance_from(next_used, size);
    }

    /// Reads the rest of the descriptor at `position`, whose `id_flags` show that it is available.
    #[inline(always)]
    fn read_descriptor(&self, position: Position, id_flags: IdFlags) -> Descriptor {
        let (address, len) = (self.ring.address(position).get(), self.ring.len(position));
        let index = position.offset() as u16;
        Descriptor::new(index, address, len, id_flags.flags().bits(), id_flags.id())
    }
}

/// Returns the number of entries from `next_used` to `next_available`, or `None` if a ring of `size`
/// cannot have these cursors.
pub(super) fn count_in_flight(
    next_available: Position,
    next_used: Position,
    size: QueueSize,
) -> Option<usize> {
    let is_in_range = next_available.offset().max(next_used.offset()) < size.entries();
    let count = is_in_range.then(|| next_available.distance_from(next_used, size));
    count.filter(|&count| count <= size.entries())
}

/// Loads the id and flags at `position`, if they mark a chain as available. The chain may be read
/// afterwards.
#[inline(always)]
pub(crate) fn load_available_head<D: MemoryAccess>(
    ring: &PackedRing<D>,
    position: Position,
) -> Option<IdFlags> {
    let id_flags = ring.id_flags(position);
    if !position.is_available(id_flags.flags()) {
        return None;
    }
    // Pairs with the driver's barrier before it writes the head's flags.
    ring.barrier(Barrier::Acquire);
    Some(id_flags)
}

/// Makes the used entry at `position`, and those after it, visible to the driver.
#[inline(always)]
pub(crate) fn publish_used_head<D: MemoryAccess>(
    ring: &PackedRing<D>,
    position: Position,
    id_flags: IdFlags,
) {
    // Pairs with the driver's barrier after it reads a used entry's flags.
    ring.barrier(Barrier::Release);
    ring.set_id_flags(position, id_flags);
}

impl<D: MemoryAccess> RingOps for Packed<D> {
    #[inline(always)]
    fn count_available(&mut self, _: usize) -> Result<Available, Violation> {
        Ok(Available { max_count: self.free_count, is_refreshed: true })
    }

    #[inline(always)]
    fn snapshot(&self) -> Self {
        Self { first_used: None, ..*self }
    }

    /// A packed ring has no index that shows how many entries are available, and without a prefetch
    /// each cache line is a separate round trip to the driver's core. After a short batch the driver
    /// is probably still writing the next lines, and a prefetch would take them from it.
    #[inline(always)]
    fn prefetch_batch(&mut self, limit: usize) {
        let count = limit * std::mem::take(&mut self.predicted_entry_count);
        if count > 1 {
            self.ring.prefetch(self.next_available, count, PrefetchKind::Read);
        }
    }

    #[inline(always)]
    fn read_head(&self) -> Result<Option<Descriptor>, Violation> {
        if self.free_count == 0 {
            return Ok(None);
        }
        let id_flags = load_available_head(&self.ring, self.next_available);
        Ok(id_flags.map(|id_flags| self.read_descriptor(self.next_available, id_flags)))
    }

    #[inline(always)]
    fn read_next(
        &self,
        builder: &ChainBuilder<'_>,
        previous: Descriptor,
    ) -> Result<Descriptor, Violation> {
        let (head, count) = (self.next_available, builder.descriptor_count());
        if count == self.free_count {
            return Err(violations::chain_fills_ring(head, previous.index, count));
        }
        let position = head.advanced(count, self.ring.size());
        let id_flags = self.ring.id_flags(position);
        if !position.is_available(id_flags.flags()) {
            return Err(violations::truncated_chain(head, position, id_flags.flags()));
        }
        Ok(self.read_descriptor(position, id_flags))
    }

    #[inline(always)]
    fn read_table(
        &self,
        builder: &mut ChainBuilder<'_>,
        _: u16,
        pointer: Descriptor,
    ) -> Result<(), Violation> {
        if builder.descriptor_count() != 0 {
            return Err(violations::table_in_chain(pointer.index));
        }
        let table = builder.open_table::<D>(pointer)?;
        let (features, size) = (builder.cache.features, self.ring.size().entries());
        if table.entries > max_table_len(size) {
            return Err(violations::too_many_descriptors(
                features,
                pointer.index,
                table.entries,
                size,
            ));
        }
        let mut index = 0;
        while let Some(entry) = table.get::<packed::Descriptor>(index) {
            // In a table, the device ignores every flag but `WRITE` (§2.8.7).
            let flags = entry.flags.get() & DescriptorFlags::WRITE.bits();
            // The length check above keeps the table within the scratch space.
            builder.push(Descriptor::new(
                index as u16,
                entry.addr.get(),
                entry.len.get(),
                flags,
                0,
            ))?;
            index += 1;
        }
        Ok(())
    }

    #[inline(always)]
    fn identify_chain(_: u16, last: Descriptor, descriptor_count: usize) -> ChainId {
        ChainId { id: last.link(), entry_count: descriptor_count }
    }

    #[inline(always)]
    fn record_last_chain(&mut self, chain: ChainId, _: usize) {
        self.predicted_entry_count = chain.entry_count;
    }

    #[inline(always)]
    fn advance_available(&mut self, entry_count: usize) {
        self.next_available = self.next_available.advanced(entry_count, self.ring.size());
        self.free_count -= entry_count;
    }

    #[inline(always)]
    fn write_used(&mut self, id: u16, used_len: u32, entry_count: usize) {
        let mut flags = self.next_used.used_flags();
        flags.set(DescriptorFlags::WRITE, used_len != 0);
        self.ring.set_len(self.next_used, used_len);
        match self.first_used {
            Some(_) => self.ring.set_id_flags(self.next_used, IdFlags::new(id, flags)),
            None => self.first_used = Some(IdFlags::new(id, flags)),
        }
        self.next_used = self.next_used.advanced(entry_count, self.ring.size());
    }

    #[inline(always)]
    fn commit_available(&mut self, snapshot: &Self) {
        (self.next_available, self.free_count) = (snapshot.next_available, snapshot.free_count);
    }

    #[inline(always)]
    fn publish_used(&mut self, snapshot: &Self) {
        if let Some(id_flags) = snapshot.first_used {
            publish_used_head(&self.ring, self.next_used, id_flags);
            let entry_count = snapshot.next_used.distance_from(self.next_used, self.ring.size());
            self.next_used = snapshot.next_used;
            self.free_count += entry_count;
            self.unsignalled_count = self.unsignalled_count.saturating_add(entry_count);
        }
    }

    #[inline(always)]
    fn needs_interrupt(&mut self) -> bool {
        let added_count = std::mem::take(&mut self.unsignalled_count);
        if added_count == 0 {
            return false;
        }
        // Pairs with the barrier in the driver's `arm`: it sees our flags, or we see its event.
        self.ring.barrier(Barrier::Full);
        self.ring.needs_notification(Side::Driver, self.next_used, added_count)
    }

    #[inline]
    fn arm(&mut self) -> bool {
        let position = self.next_available;
        self.ring.enable_notifications(Side::Device, position);
        // Pairs with the driver's barrier before it decides to kick: it sees our event, or we see
        // its flags.
        self.ring.barrier(Barrier::Full);
        self.free_count != 0 && position.is_available(self.ring.id_flags(position).flags())
    }

    #[inline]
    fn disarm(&mut self) {
        self.ring.disable_notifications(Side::Device);
    }

    fn mark_used_dirty(&self, earlier: &Self, cache: &TranslationCache) {
        let count = self.next_used.distance_from(earlier.next_used, self.ring.size());
        let first = earlier.next_used.offset();
        cache.mark_entries_dirty::<packed::Descriptor>(DESCRIPTOR_AREA, 0, first, count);
    }

    fn mark_event_dirty(&self, cache: &TranslationCache) {
        cache.mark_area_dirty(DEVICE_AREA, 0, size_of::<EventSuppress>());
    }
}
