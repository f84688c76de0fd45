//! What differs between reading a split and a packed ring. Code that is generic over [`RingAccess`]
//! is compiled once for each format, and does not test the format for each descriptor.

use virtq::mem::{AtomicAccess, Entry, IdFlags, PackedRing, SplitRing};
use virtq::wire::packed::{self, Position};
use virtq::wire::{DescriptorFlags, Le16, Le32, Le64, RingFormat, split};

use super::chain::{ChainCopy, walk_links};
use super::descriptor::{Descriptor, RawDescriptor};
use crate::queue::ring::{Cursor, load_available_head};

pub(super) trait RingAccess: Copy {
    const FORMAT: RingFormat;

    /// An entry of an indirect table.
    type TableEntry: Entry;

    /// Reads ring descriptor `index`, or returns `None` if it is out of range.
    fn read_raw(&self, index: usize) -> Option<RawDescriptor>;

    /// Reads the available ring's entry at `cursor`, if the format has an available ring.
    fn read_head(&self, _cursor: Cursor) -> Option<u16> {
        None
    }

    /// Copies the chain at `start` without its table, and returns its last descriptor. `None` means
    /// that a packed ring has no chain available there, or that a split ring's head is out of range.
    fn walk_chain(&self, start: Cursor, chain: &mut ChainCopy) -> Option<Descriptor>;
}

impl RingAccess for SplitRing<AtomicAccess> {
    const FORMAT: RingFormat = RingFormat::Split;

    type TableEntry = split::Descriptor;

    #[inline(always)]
    fn read_raw(&self, index: usize) -> Option<RawDescriptor> {
        self.descriptors().get::<split::Descriptor>(index).map(Entry::to_words)
    }

    #[inline(always)]
    fn read_head(&self, cursor: Cursor) -> Option<u16> {
        Some(self.available(cursor.0.into()))
    }

    #[inline(always)]
    fn walk_chain(&self, start: Cursor, chain: &mut ChainCopy) -> Option<Descriptor> {
        let (head, size) = (self.available(start.0.into()), self.descriptors().entries());
        (chain.start, chain.end, chain.id, chain.first_index) = (start, None, head, head);
        let (last_index, last) =
            walk_links(head, size, &mut chain.ring, |index| self.read_raw(index))?;
        chain.last_index = last_index;
        chain.end =
            (!last.has_flag(DescriptorFlags::NEXT)).then_some(Cursor(start.0.wrapping_add(1)));
        Some(last)
    }
}

impl RingAccess for PackedRing<AtomicAccess> {
    const FORMAT: RingFormat = RingFormat::Packed;

    type TableEntry = packed::Descriptor;

    #[inline(always)]
    fn read_raw(&self, index: usize) -> Option<RawDescriptor> {
        let position = Position::from_bits(index as u16);
        (index < self.size().entries())
            .then(|| read_packed(self, position, self.id_flags(position)))
    }

    #[inline(always)]
    fn walk_chain(&self, start: Cursor, chain: &mut ChainCopy) -> Option<Descriptor> {
        let mut position = start.position();
        chain.ring.clear();
        (chain.start, chain.end, chain.first_index) = (start, None, position.offset() as u16);
        let mut id_flags = load_available_head(self, position)?;
        let mut count = 0;
        loop {
            let raw = read_packed(self, position, id_flags);
            let last = Descriptor::decode(Self::FORMAT, raw);
            chain.ring.push(raw);
            count += 1;
            (chain.id, chain.last_index) = (last.link, position.offset() as u16);
            position = position.next(self.size());
            let is_indirect = last.has_flag(DescriptorFlags::INDIRECT);
            if !last.has_flag(DescriptorFlags::NEXT) {
                // An indirect descriptor must be alone in its chain.
                chain.end = (!is_indirect || count == 1).then_some(Cursor(position.bits()));
                return Some(last);
            }
            id_flags = self.id_flags(position);
            if is_indirect
                || count == self.size().entries()
                || !position.is_available(id_flags.flags())
            {
                return Some(last);
            }
        }
    }
}

#[inline(always)]
fn read_packed(
    ring: &PackedRing<AtomicAccess>,
    position: Position,
    id_flags: IdFlags,
) -> RawDescriptor {
    let (addr, len) = (Le64::new(ring.address(position).get()), Le32::new(ring.len(position)));
    let (id, flags) = (Le16::new(id_flags.id()), Le16::new(id_flags.flags().bits()));
    packed::Descriptor { addr, len, id, flags }.to_words()
}
