//! A copy of the start of a region of guest memory.

use std::io;
use std::ops::Range;

use virtq::wire::{DeviceAddress, Wire};

use super::buffer::FILLER;
use crate::queue::inspect::Snapshot;

/// The region `ram`, in which every byte past `bytes` is [`FILLER`].
#[derive(Clone)]
pub(super) struct Image {
    pub(super) ram: (DeviceAddress, usize),
    pub(super) bytes: Vec<u8>,
}

/// Returns the offsets in `memory`, which starts at `start`, of the part of a range that it holds.
pub(super) fn clip_range(
    start: DeviceAddress,
    memory_len: usize,
    range: Range<u64>,
) -> Range<usize> {
    let clip = |address: u64| address.saturating_sub(start.get()).min(memory_len as u64) as usize;
    clip(range.start)..clip(range.end)
}

pub(super) fn to_range(address: DeviceAddress, len: usize) -> Range<u64> {
    address.get()..address.get().saturating_add(len as u64)
}

/// Reads a value from `memory`, which starts at `start`. `None` means that it is not all there.
pub(super) fn read_value<T: Wire>(
    start: DeviceAddress,
    memory: &[u8],
    address: DeviceAddress,
) -> Option<T> {
    let range = clip_range(start, memory.len(), to_range(address, size_of::<T>()));
    T::read_from_bytes(&memory[range]).ok()
}

impl Image {
    pub(super) fn ram_end(&self) -> DeviceAddress {
        self.ram.0.offset(self.ram.1)
    }

    pub(super) fn read_value<T: Wire>(&self, address: DeviceAddress) -> Option<T> {
        read_value(self.ram.0, &self.bytes, address)
    }

    /// Writes `bytes` and returns `true`, unless they are outside the image, as a moved area may be.
    pub(super) fn write(&mut self, address: DeviceAddress, bytes: &[u8]) -> bool {
        let range = clip_range(self.ram.0, self.bytes.len(), to_range(address, bytes.len()));
        let is_inside = range.len() == bytes.len();
        if is_inside {
            self.bytes[range].copy_from_slice(bytes);
        }
        is_inside
    }
}

impl Snapshot for Image {
    fn ranges(&self) -> Vec<Range<u64>> {
        vec![to_range(self.ram.0, self.ram.1)]
    }

    fn is_whole(&self) -> bool {
        true
    }

    fn read(&mut self, address: DeviceAddress, bytes: &mut [u8]) -> io::Result<()> {
        let range = clip_range(self.ram.0, self.bytes.len(), to_range(address, bytes.len()));
        bytes.fill(FILLER);
        bytes[..range.len()].copy_from_slice(&self.bytes[range]);
        Ok(())
    }
}
