//! Guest memory outside this process, and copying a ring and its tables from it.

use std::collections::BTreeSet;
use std::io;
use std::iter::repeat_n;
use std::ops::Range;

use virtq::wire::{DeviceAddress, Features, RingFormat};
use zerocopy::transmute;

use super::types::{Error, Subject};
use crate::memory::GuestMemory;
use crate::queue::check::descriptor::{DESCRIPTOR_LEN, Descriptor, RawDescriptor};
use crate::queue::check::reader::RingReader;
use crate::rules::hints::{AddressRanges, format_ranges};
use crate::rules::{Violation, violations};

const PAGE_SIZE: usize = 4096;

/// The maximum number of entries that are read from one table: the range of `next`.
const MAX_TABLE_ENTRIES: usize = 1 << 16;

/// The widths of a split descriptor's fields.
const DESCRIPTOR_WIDTHS: [usize; 4] = [8, 4, 2, 2];

/// A guest's memory at one moment, or a part of it.
pub trait Snapshot {
    /// The addresses that can be read, as ranges that are not adjacent.
    fn ranges(&self) -> Vec<Range<u64>>;

    /// Whether the guest has no other memory, so that a buffer elsewhere is a violation.
    fn is_whole(&self) -> bool;

    /// Fills `bytes` from within one of the ranges.
    fn read(&mut self, address: DeviceAddress, bytes: &mut [u8]) -> io::Result<()>;
}

/// Returns a reader on a little-endian copy of the ring, or the violation in its size or addresses.
pub(super) fn copy_ring(
    snapshot: &mut dyn Snapshot,
    subject: &Subject,
) -> Result<Result<RingReader, Violation>, Error> {
    let Subject { format, areas, .. } = *subject;
    if format.round_down_size(areas.size) != areas.size {
        return Ok(Err(violations::invalid_split_size(areas.size)));
    }
    let (ranges, mut copies, mut pages) = (snapshot.ranges(), Vec::new(), BTreeSet::new());
    let starts = [areas.descriptors, areas.driver, areas.device];
    for (area, (start, len)) in starts.into_iter().zip(format.area_lens(areas.size)).enumerate() {
        if !ranges.contains_range(start.get(), len as u64) {
            if snapshot.is_whole() {
                return Ok(Err(violations::area_outside(&ranges, area, start, len)));
            }
            let (area, covered) = (violations::AREA_NAMES[area], format_ranges(&ranges));
            return Err(Error::Missing { area, start, len, covered });
        }
        let mut bytes = vec![0; len];
        snapshot.read(start, &mut bytes)?;
        copies.push(bytes);
        let first = start.get() - start.get() % PAGE_SIZE as u64;
        pages.extend((first..start.offset(len).get()).step_by(PAGE_SIZE).map(DeviceAddress::new));
    }
    if subject.is_big_endian {
        swap_descriptors(&mut copies[0]);
        swap_fields(&mut copies[1], repeat_n(2, areas.size.entries() + 3));
        let entries = repeat_n(4, 2 * areas.size.entries());
        swap_fields(&mut copies[2], [2, 2].into_iter().chain(entries).chain([2]));
    }

    let pages: Vec<_> = pages.into_iter().map(|page| (page, PAGE_SIZE)).collect();
    let memory = GuestMemory::new(&pages).map_err(io::Error::other)?;
    for (start, bytes) in starts.into_iter().zip(&copies) {
        memory.write(start, bytes).map_err(io::Error::other)?;
    }
    let features = subject.features.unwrap_or_else(|| infer_features(format, &copies));
    let mut features = features | Features::VERSION_1;
    features.set(Features::RING_PACKED, format == RingFormat::Packed);
    #[allow(unsafe_code)]
    // SAFETY: `memory` is not used again.
    Ok(unsafe { RingReader::new(&memory, &areas, features) })
}

/// Returns features that permit whatever the ring's areas contain.
fn infer_features(format: RingFormat, areas: &[Vec<u8>]) -> Features {
    let has_event = areas[1..].iter().any(|area| !area.ends_with(&[0, 0]));
    let has_flags = !areas[1].starts_with(&[0, 0]);
    let mut features = Features::INDIRECT_DESC;
    features.set(Features::EVENT_IDX, format == RingFormat::Packed || has_event && !has_flags);
    features
}

/// Reads every entry of the table that `indirect` points to, which lies in the snapshot.
pub(super) fn read_table(
    snapshot: &mut dyn Snapshot,
    subject: &Subject,
    indirect: Descriptor,
) -> io::Result<Vec<RawDescriptor>> {
    let mut entries =
        vec![[0; DESCRIPTOR_LEN]; indirect.table_entry_count().min(MAX_TABLE_ENTRIES)];
    snapshot.read(indirect.address, entries.as_flattened_mut())?;
    if subject.is_big_endian {
        swap_descriptors(entries.as_flattened_mut());
    }
    Ok(entries.into_iter().map(|bytes| transmute!(bytes)).collect())
}

/// Reverses the byte order of a split descriptor table.
fn swap_descriptors(table: &mut [u8]) {
    table
        .as_chunks_mut::<16>()
        .0
        .iter_mut()
        .for_each(|entry| swap_fields(entry, DESCRIPTOR_WIDTHS));
}

fn swap_fields(mut bytes: &mut [u8], widths: impl IntoIterator<Item = usize>) {
    for width in widths {
        let field;
        (field, bytes) = bytes.split_at_mut(width);
        field.reverse();
    }
}
