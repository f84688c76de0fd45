//! A copy of one descriptor chain.

use std::mem;

use virtq::mem::{AtomicAccess, Table};
use virtq::wire::{DescriptorFlags, QueueSize, RingFormat};

use super::descriptor::{Descriptor, Location, RawDescriptor};
use crate::queue::ring::Cursor;

/// A chain, as far as its links could be followed. It may break any rule.
#[derive(Debug)]
pub(crate) struct ChainCopy {
    pub(super) format: RingFormat,
    pub(super) queue_size: QueueSize,
    pub(super) start: Cursor,
    /// Where the next chain starts, or `None` if this one is malformed.
    pub(super) end: Option<Cursor>,
    /// The head index in a split ring, and the buffer id in a packed ring.
    pub(super) id: u16,
    /// The descriptors that are stored in the ring, in chain order.
    pub(super) ring: Vec<RawDescriptor>,
    /// The indices of the first and the last descriptor in `ring`.
    pub(super) first_index: u16,
    pub(super) last_index: u16,
    /// The descriptors that are stored in the indirect table, in chain order.
    pub(super) table: Vec<RawDescriptor>,
    /// The memory that `table` was copied from, if it is aligned and contiguous. It is valid while the
    /// reader that made the copy exists, and only that reader uses it.
    pub(super) table_view: Option<Table<AtomicAccess>>,
}

impl ChainCopy {
    pub(super) fn new(format: RingFormat, queue_size: QueueSize) -> Self {
        let (start, ring, table) = (Cursor(0), Vec::new(), Vec::new());
        Self {
            format,
            queue_size,
            start,
            end: None,
            id: 0,
            ring,
            first_index: 0,
            last_index: 0,
            table,
            table_view: None,
        }
    }

    /// The available index of a split chain, or the ring offset of a packed chain.
    pub(super) fn position(&self) -> u16 {
        match self.format {
            RingFormat::Split => self.start.0,
            RingFormat::Packed => self.first_index,
        }
    }

    /// The ring descriptor that points to the indirect table, if the chain has one.
    pub(crate) fn indirect_descriptor(&self) -> Option<Descriptor> {
        let last = Descriptor::decode(self.format, *self.ring.last()?);
        last.has_flag(DescriptorFlags::INDIRECT).then_some(last)
    }

    pub(super) fn iter_ring(&self) -> impl Iterator<Item = (Location, Descriptor)> {
        let first = Location::in_ring(self.first_index);
        locate_descriptors(self.format, first, self.queue_size.entries(), &self.ring)
    }

    pub(super) fn iter_table(&self) -> impl Iterator<Item = (Location, Descriptor)> {
        locate_table_entries(self.format, self.last_index, &self.table)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Location, Descriptor)> {
        self.iter_ring().chain(self.iter_table())
    }

    /// The descriptors that describe a buffer, and not an indirect table.
    pub(super) fn iter_buffers(&self) -> impl Iterator<Item = (Location, Descriptor)> {
        self.iter().filter(|(_, descriptor)| !descriptor.has_flag(DescriptorFlags::INDIRECT))
    }

    /// Returns the numbers of readable and of writable bytes.
    pub(super) fn count_bytes(&self) -> [u64; 2] {
        let mut totals = [0; 2];
        for (_, buffer) in self.iter_buffers() {
            totals[usize::from(buffer.is_writable_buffer())] += u64::from(buffer.len);
        }
        totals
    }
}

/// Pairs each entry that [`walk_table`] copied with its location in descriptor `parent`'s table.
pub(super) fn locate_table_entries(
    format: RingFormat,
    parent: u16,
    table: &[RawDescriptor],
) -> impl Iterator<Item = (Location, Descriptor)> {
    locate_descriptors(format, Location { index: 0, parent: Some(parent) }, NO_WRAP, table)
}

fn locate_descriptors(
    format: RingFormat,
    mut location: Location,
    wrap_at: usize,
    descriptors: &[RawDescriptor],
) -> impl Iterator<Item = (Location, Descriptor)> {
    descriptors.iter().map(move |&raw| {
        let index = get_next_index(format, location.index.into(), wrap_at, raw) as u16;
        let next = Location { index, ..location };
        (mem::replace(&mut location, next), Descriptor::decode(format, raw))
    })
}

/// The `wrap_at` of an indirect table.
pub(super) const NO_WRAP: usize = 0;

/// Returns the index of the descriptor that follows `raw`, which is stored at `index`. The indices of
/// a packed chain wrap to 0 at `wrap_at`.
#[inline(always)]
pub(super) fn get_next_index(
    format: RingFormat,
    index: usize,
    wrap_at: usize,
    raw: RawDescriptor,
) -> usize {
    match format {
        RingFormat::Split => Descriptor::decode(format, raw).link.into(),
        RingFormat::Packed if index + 1 == wrap_at => 0,
        RingFormat::Packed => index + 1,
    }
}

/// Sets `output` to at most `limit` entries of an indirect table, in chain order. The table has at
/// least `limit` entries.
#[inline(always)]
pub(super) fn walk_table(
    format: RingFormat,
    limit: usize,
    output: &mut Vec<RawDescriptor>,
    read_entry: impl Fn(usize) -> Option<RawDescriptor>,
) {
    match format {
        RingFormat::Split => _ = walk_links(0, limit, output, read_entry),
        RingFormat::Packed => {
            // A reused copy usually has the right length already.
            if output.len() != limit {
                std::hint::cold_path();
                output.resize(limit, RawDescriptor::default());
            }
            for (index, entry) in output[..limit].iter_mut().enumerate() {
                let Some(raw) = read_entry(index) else { break };
                *entry = raw;
            }
        }
    }
}

/// Follows `next` from descriptor `first`, and sets `output` to at most `limit` descriptors.
/// Returns the last of them with its index.
#[inline(always)]
pub(super) fn walk_links(
    first: u16,
    limit: usize,
    output: &mut Vec<RawDescriptor>,
    read_descriptor: impl Fn(usize) -> Option<RawDescriptor>,
) -> Option<(u16, Descriptor)> {
    let (mut last, mut next) = (None, first);
    output.clear();
    for _ in 0..limit {
        let Some(raw) = read_descriptor(next.into()) else { break };
        output.push(raw);
        let descriptor = Descriptor::decode(RingFormat::Split, raw);
        (last, next) = (Some((next, descriptor)), descriptor.link);
        if descriptor.is_last() {
            break;
        }
    }
    last
}
