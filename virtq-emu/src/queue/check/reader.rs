//! A second view of a ring. It accepts any contents and keeps no position, so the serving path does
//! not depend on it.

use std::fmt;
use std::ops::Range;

use virtq::mem::{AtomicAccess, Entry};
use virtq::wire::packed::{self, Position};
use virtq::wire::{DescriptorFlags, Features, QueueAreas, RingFormat, split};

use super::access::RingAccess;
use super::chain::{ChainCopy, NO_WRAP, get_next_index, walk_table};
use super::descriptor::{DESCRIPTOR_LEN, Descriptor, Location, RawDescriptor};
use crate::memory::GuestMemory;
use crate::queue::ring::{
    Cursor, Indirect, RingView, TranslationCache, load_available_head, load_available_index,
};
use crate::rules::Violation;

/// The maximum number of entries that are copied from one indirect table.
const MAX_TABLE_ENTRIES: usize = 64;

/// A descriptor that differs from its copy.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Change {
    pub(super) location: Location,
    pub(super) old: Descriptor,
    pub(super) new: Descriptor,
}

/// Selects the ring format once, and compiles `$body` for each.
macro_rules! with_ring {
    ($reader:expr, $ring:ident => $body:expr) => {
        match $reader.view {
            RingView::Split($ring) => $body,
            RingView::Packed($ring) => $body,
        }
    };
}

pub(super) use with_ring;

pub(crate) struct RingReader {
    pub(crate) view: RingView<AtomicAccess>,
    pub(crate) areas: QueueAreas,
    pub(super) features: Features,
    translation: TranslationCache,
}

impl RingReader {
    /// # Safety
    ///
    /// Two threads never use the reader and `memory` at the same time.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn new(
        memory: &GuestMemory,
        areas: &QueueAreas,
        features: Features,
    ) -> Result<Self, Violation> {
        // SAFETY: the caller's guarantee.
        let (translation, view) =
            TranslationCache::new(unsafe { memory.alias() }, areas, features)?;
        Ok(Self { view, areas: *areas, features, translation })
    }

    pub(crate) fn memory(&self) -> &GuestMemory {
        &self.translation.memory
    }

    /// The address ranges of the descriptor, driver and device areas.
    pub(super) fn area_ranges(&self) -> &[Range<u64>; 3] {
        &self.translation.areas
    }

    #[inline(always)]
    pub(crate) fn format(&self) -> RingFormat {
        match self.view {
            RingView::Split(_) => RingFormat::Split,
            RingView::Packed(_) => RingFormat::Packed,
        }
    }

    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        self.areas.size.entries()
    }

    /// Where the first chain of a new ring starts.
    pub(crate) fn initial_cursor(&self) -> Cursor {
        match self.view {
            RingView::Split(_) => Cursor(0),
            RingView::Packed(_) => Cursor(Position::START.bits()),
        }
    }

    /// Whether a chain is available at `cursor`. If so, the chain may be read afterwards.
    #[inline(always)]
    pub(crate) fn is_available(&self, cursor: Cursor) -> bool {
        match &self.view {
            RingView::Split(ring) => load_available_index(ring) != cursor.0,
            RingView::Packed(ring) => load_available_head(ring, cursor.position()).is_some(),
        }
    }

    /// Reads ring descriptor `index`, or returns `None` if it is out of range.
    pub(super) fn read_descriptor(&self, index: usize) -> Option<Descriptor> {
        let raw = with_ring!(self, ring => ring.read_raw(index))?;
        Some(Descriptor::decode(self.format(), raw))
    }

    /// Returns an empty copy for this ring.
    pub(super) fn create_chain(&self) -> ChainCopy {
        ChainCopy::new(self.format(), self.areas.size)
    }

    /// Copies the chain at `start` with its indirect table. The chain must be in flight: the driver
    /// may be rewriting any other, and its table may be memory that the driver is using.
    pub(crate) fn read_chain(&self, start: Cursor) -> ChainCopy {
        let mut chain = self.read_direct_chain(start);
        if let Some(indirect) = chain.indirect_descriptor() {
            self.read_table(indirect, &mut chain.table);
        }
        chain
    }

    /// Copies the chain at `start` without its indirect table.
    pub(super) fn read_direct_chain(&self, start: Cursor) -> ChainCopy {
        let mut chain = self.create_chain();
        with_ring!(self, ring => ring.walk_chain(start, &mut chain));
        chain
    }

    /// Returns where the chain after the one at `start` begins, or `None` if that one is malformed.
    pub(crate) fn find_chain_end(&self, start: Cursor) -> Option<Cursor> {
        self.read_direct_chain(start).end
    }

    /// Sets `output` to the first entries of the table that `indirect` points to, or to none if the
    /// table is outside guest memory.
    #[cold]
    pub(super) fn read_table(&self, indirect: Descriptor, output: &mut Vec<RawDescriptor>) {
        let Some(table) = self.open_table(indirect) else { return output.clear() };
        let limit = indirect.table_entry_count().min(MAX_TABLE_ENTRIES);
        walk_table(self.format(), limit, output, |index| self.read_table_entry(&table, index));
    }

    /// Adds its table to a `chain` that ends in `last`, as [`read_table`](Self::read_table) does, and
    /// keeps the translation of the table.
    #[inline(always)]
    pub(super) fn copy_table<R: RingAccess>(&self, chain: &mut ChainCopy, last: Descriptor) {
        if !last.has_flag(DescriptorFlags::INDIRECT) {
            return chain.table.clear();
        }
        let view = self.open_table(last).and_then(|table| table.direct);
        chain.table_view = view;
        let Some(view) = view else {
            return self.read_table(last, &mut chain.table);
        };
        let read_entry = |index| view.get::<R::TableEntry>(index).map(Entry::to_words);
        walk_table(R::FORMAT, view.entries().min(MAX_TABLE_ENTRIES), &mut chain.table, read_entry);
    }

    /// Whether memory is known to equal `chain` bit for bit: the fast test before
    /// [`find_change`](Self::find_change).
    #[inline(always)]
    pub(super) fn is_unchanged<R: RingAccess>(
        &self,
        ring: &R,
        chain: &ChainCopy,
        include_ring: bool,
    ) -> bool {
        let (first, size) = (chain.first_index.into(), self.size());
        if include_ring
            && !matches_memory(R::FORMAT, &chain.ring, first, size, |index| ring.read_raw(index))
        {
            return false;
        }
        let Some(view) = chain.table_view else { return chain.table.is_empty() };
        let read_entry = |index| view.get::<R::TableEntry>(index).map(Entry::to_words);
        matches_memory(R::FORMAT, &chain.table, 0, NO_WRAP, read_entry)
    }

    /// Returns the first descriptor of `chain` that the driver has modified since it was copied.
    /// The ring descriptors are compared only if `include_ring` is set.
    pub(super) fn find_change(&self, chain: &ChainCopy, include_ring: bool) -> Option<Change> {
        let table = chain.indirect_descriptor().and_then(|indirect| self.open_table(indirect));
        let mut copies =
            chain.iter().filter(|(location, _)| include_ring || location.parent.is_some());
        copies.find_map(|(location, old)| {
            let index = location.index.into();
            let mut new = match location.parent {
                Some(_) => {
                    Descriptor::decode(chain.format, self.read_table_entry(table.as_ref()?, index)?)
                }
                None => self.read_descriptor(index)?,
            };
            // Without NEXT, `next` has no meaning, and drivers keep their free list in it.
            if chain.format == RingFormat::Split && !old.has_flag(DescriptorFlags::NEXT) {
                new.link = old.link;
            }
            (new != old).then_some(Change { location, old, new })
        })
    }

    #[inline(always)]
    fn open_table(&self, indirect: Descriptor) -> Option<Indirect<'_, AtomicAccess>> {
        self.translation
            .table(indirect.address, (indirect.table_entry_count() * DESCRIPTOR_LEN) as u32)
    }

    fn read_table_entry(
        &self,
        table: &Indirect<'_, AtomicAccess>,
        index: usize,
    ) -> Option<RawDescriptor> {
        match self.format() {
            RingFormat::Split => table.get::<split::Descriptor>(index).map(Entry::to_words),
            RingFormat::Packed => table.get::<packed::Descriptor>(index).map(Entry::to_words),
        }
    }
}

/// Whether `copies`, which are in chain order from `index` on, equal what `read_raw` returns.
#[inline(always)]
fn matches_memory(
    format: RingFormat,
    copies: &[RawDescriptor],
    mut index: usize,
    wrap_at: usize,
    read_raw: impl Fn(usize) -> Option<RawDescriptor>,
) -> bool {
    for &old in copies {
        match read_raw(index) {
            Some(new) if new[0].get() == old[0].get() && new[1].get() == old[1].get() => {}
            _ => return false,
        }
        index = get_next_index(format, index, wrap_at, old);
    }
    true
}

impl fmt::Debug for RingReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RingReader").field(&self.areas).finish()
    }
}
