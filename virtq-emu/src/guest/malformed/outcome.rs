//! Reading what a device did with a plan from guest memory.

use std::ops::Range;

use virtq::wire::packed::{self, Position};
use virtq::wire::{DescriptorFlags, DeviceAddress, Le16, Le64, RingFormat, split};

use super::buffer::FILLER;
use super::image::{clip_range, read_value, to_range};
use super::plan::Plan;

/// Memory is compared in blocks of this length, and byte by byte only where a block differs.
const BLOCK_LEN: usize = 4096;

/// A used ring entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The head index, or the buffer id.
    pub id: u32,
    /// The number of bytes that the device reports as written.
    pub len: u32,
}

/// The device wrote outside the writable buffers and its own part of the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the device wrote {byte_count} byte(s) outside the writable buffers and the device area, \
     from {address} on"
)]
#[non_exhaustive]
pub struct StrayWrite {
    /// The lowest such address.
    pub address: DeviceAddress,
    /// The number of such bytes that have changed.
    pub byte_count: usize,
}

impl Plan {
    /// Reads the completions, oldest first. `memory` is the region from its start, and
    /// `self.bytes.len()` bytes of it suffice.
    pub fn read_completions(&self, memory: &[u8]) -> Vec<Completion> {
        let (start, size) = (self.address, self.areas.size);
        if self.case.format == RingFormat::Split {
            let used_index = read_value::<Le16>(start, memory, self.areas.device.offset(2));
            let count = used_index.map_or(0, |index| index.get().wrapping_sub(self.start_index));
            let read_entry = |count| {
                let entry = usize::from(self.start_index.wrapping_add(count) % size.get());
                let address = self.areas.device.offset(4 + 8 * entry);
                let split::UsedElem { id, len } = read_value(start, memory, address)?;
                Some(Completion { id: id.get(), len: len.get() })
            };
            return (0..count.min(size.get())).filter_map(read_entry).collect();
        }
        // The device skips as many entries as it took the chain to have, so read them all.
        let published = self.to_final_image();
        let read_entry = |count| {
            let position = Position::from_bits(self.start_index).advanced(count, size);
            let address = self.areas.descriptors.offset(16 * position.offset());
            let entry: packed::Descriptor = read_value(start, memory, address)?;
            let is_used = position.is_used(DescriptorFlags::from_bits_retain(entry.flags.get()));
            (is_used && published.read_value(address) != Some(entry))
                .then(|| Completion { id: entry.id.get().into(), len: entry.len.get() })
        };
        (0..size.entries()).filter_map(read_entry).collect()
    }

    /// Whether the device has changed the address in one of the ring's descriptors.
    pub fn overwrote_ring(&self, memory: &[u8]) -> bool {
        let published = self.to_final_image();
        (0..self.areas.size.entries()).any(|index| {
            let address = self.areas.descriptors.offset(16 * index);
            let current = read_value::<Le64>(self.address, memory, address);
            current != published.read_value(address)
                && current != read_value(self.address, &self.bytes, address)
        })
    }

    /// Checks that the device wrote only to writable buffers, the device area and a packed ring's
    /// descriptors. `memory` is the region from its start, after all or some of the actions.
    ///
    /// A write of the value that a byte already has does not show. Nothing is checked if the case makes
    /// its own descriptors writable, since the device may then be directed anywhere.
    pub fn check_writes(&self, memory: &[u8]) -> Result<(), StrayWrite> {
        let Some(writable_ranges) = &self.writable_ranges else { return Ok(()) };
        let (mut first_offset, mut byte_count, mut checked_len) = (None, 0, 0);
        let end = to_range(self.address.offset(memory.len()), 0);
        for range in writable_ranges.iter().cloned().chain([end]) {
            let writable = clip_range(self.address, memory.len(), range);
            let read_only = checked_len..writable.start.max(checked_len);
            for offset in self.find_changes(memory, read_only) {
                first_offset.get_or_insert(offset);
                byte_count += 1;
            }
            checked_len = checked_len.max(writable.end);
        }
        first_offset.map_or(Ok(()), |offset| {
            Err(StrayWrite { address: self.address.offset(offset), byte_count })
        })
    }

    /// The offsets in `range` at which `memory` has a value that the plan never put there.
    fn find_changes(&self, memory: &[u8], range: Range<usize>) -> impl Iterator<Item = usize> {
        let is_unchanged = |block: &Range<usize>| {
            let initial = self.bytes.get(block.start..).unwrap_or_default();
            let (head, tail) = memory[block.clone()].split_at(initial.len().min(block.len()));
            initial.starts_with(head) && [FILLER; BLOCK_LEN].starts_with(tail)
        };
        let is_from_plan = |offset: usize| {
            memory[offset] == self.bytes.get(offset).copied().unwrap_or(FILLER)
                || self.iter_writes().any(|(address, bytes)| {
                    let index = self.address.offset(offset).get().wrapping_sub(address.get());
                    index < bytes.len() as u64 && bytes[index as usize] == memory[offset]
                })
        };
        let end = range.end;
        let blocks = range.step_by(BLOCK_LEN).map(move |start| start..end.min(start + BLOCK_LEN));
        let changed_blocks = blocks.filter(move |block| !is_unchanged(block));
        changed_blocks.flatten().filter(move |&offset| !is_from_plan(offset))
    }
}
