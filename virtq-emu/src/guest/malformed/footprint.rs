//! The memory that a ring lets its device write.
//!
//! It is the union over every descriptor, reachable or not, so a write outside it is wrong however
//! the device reads a malformed chain.

use std::collections::BTreeSet;
use std::ops::Range;

use virtq::wire::{DescriptorFlags as Flags, DeviceAddress, QueueAreas, RingFormat, packed, split};
use zerocopy::transmute;

use super::builder::get_area_addresses;
use super::image::{Image, clip_range, to_range};
use crate::queue::ring::ranges_overlap;

/// The maximum number of table entries that are read. Tables can overlap, so the image is no bound.
const MAX_TABLE_READS: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub(super) struct Footprint {
    /// The start and end of each writable buffer.
    buffers: BTreeSet<(u64, u64)>,
    /// The start and end of each indirect table.
    tables: BTreeSet<(u64, u64)>,
    read_count: usize,
}

impl Footprint {
    /// Adds the descriptors that `image` has now.
    pub(super) fn add_descriptors(
        &mut self,
        image: &Image,
        format: RingFormat,
        areas: &QueueAreas,
    ) {
        let mut pending = vec![to_range(areas.descriptors, 16 * areas.size.entries())];
        let mut visited = BTreeSet::new();
        while let Some(table) = pending.pop()
            && self.read_count <= MAX_TABLE_READS
        {
            // The rest of the region is filler, which is neither writable nor indirect.
            let range = clip_range(image.ram.0, image.bytes.len(), table);
            for &bytes in image.bytes[range].as_chunks::<16>().0 {
                self.read_count += 1;
                let split::Descriptor { addr, len, flags, .. } = transmute!(bytes);
                let packed::Descriptor { flags: packed_flags, .. } = transmute!(bytes);
                let flags = if format == RingFormat::Split { flags } else { packed_flags };
                let flags = Flags::from_bits_retain(flags.get());
                let range = to_range(DeviceAddress::new(addr.get()), len.get() as usize);
                if flags.contains(Flags::WRITE) && !range.is_empty() {
                    self.buffers.insert((range.start, range.end));
                }
                if flags.contains(Flags::INDIRECT) && visited.insert((range.start, range.end)) {
                    pending.push(range);
                }
            }
        }
        self.tables.append(&mut visited);
    }

    pub(super) fn iter_tables(&self) -> impl Iterator<Item = Range<u64>> {
        self.tables.iter().map(|&(start, end)| start..end)
    }

    /// Returns the writable ranges, disjoint and in order. `None` means that there is no bound,
    /// because a permitted write can change a descriptor that the device has yet to read.
    pub(super) fn to_writable_ranges(
        &self,
        format: RingFormat,
        areas: &QueueAreas,
    ) -> Option<Vec<Range<u64>>> {
        let (addresses, lens) = (get_area_addresses(areas), format.area_lens(areas.size));
        let [descriptors, _, device] = [0, 1, 2].map(|area| to_range(addresses[area], lens[area]));
        let buffers = self.buffers.iter().map(|&(start, end)| start..end);
        let ranges = merge_ranges(buffers.chain([device]));
        let is_writable = |table: &Range<u64>| {
            let index = ranges.partition_point(|range| range.end <= table.start);
            ranges.get(index).is_some_and(|range| ranges_overlap(range, table))
        };
        let is_in_packed_ring = |table: &Range<u64>| {
            format == RingFormat::Packed && ranges_overlap(table, &descriptors)
        };
        if self.read_count > MAX_TABLE_READS
            || is_writable(&descriptors)
            || self.iter_tables().any(|table| is_writable(&table) || is_in_packed_ring(&table))
        {
            return None;
        }
        let packed_ring = (format == RingFormat::Packed).then_some(descriptors);
        Some(merge_ranges(ranges.into_iter().chain(packed_ring)))
    }
}

/// Returns the union of `ranges`, as disjoint ranges in ascending order.
pub(super) fn merge_ranges(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, merged| {
        let is_overlapping = next.start <= merged.end;
        if is_overlapping {
            merged.end = merged.end.max(next.end);
        }
        is_overlapping
    });
    ranges
}
