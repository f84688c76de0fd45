//! Shared memory as the fuzzer's own side accesses it: unaudited, and by device address.

use std::ptr::NonNull;

use virtq_emu::memory::GuestMemory;

use crate::audit::HostRange;

#[derive(Clone, Copy)]
struct Region {
    start: u64,
    len: u64,
    host: NonNull<u8>,
}

/// One contiguous range of device addresses, in one or more regions.
pub struct Ram {
    regions: Vec<Region>,
    pub start: u64,
    pub end: u64,
}

impl Ram {
    /// # Safety
    ///
    /// The `len` bytes at `host` stay valid while this is used, and no other thread has them.
    pub unsafe fn new(start: u64, len: usize, host: NonNull<u8>) -> Self {
        let len = len as u64;
        Self { regions: vec![Region { start, len, host }], start, end: start + len }
    }

    /// # Safety
    ///
    /// As for [`Ram::new`], for each of `memory`'s regions. They are adjacent.
    pub unsafe fn from_memory(memory: &GuestMemory) -> Self {
        let region = |(start, len)| {
            let host = memory.host_pointer(start, len).expect("a region holds itself");
            Region { start: virtq::DeviceAddress::get(start), len: len as u64, host }
        };
        let regions: Vec<_> = memory.regions().map(region).collect();
        let start = regions[0].start;
        Self { start, end: start + regions.iter().map(|region| region.len).sum::<u64>(), regions }
    }

    pub fn contains(&self, address: u64, len: u64) -> bool {
        address >= self.start && address <= self.end && len <= self.end - address
    }

    /// Returns a range's address in this process, if it is within one region.
    fn translate(&self, address: u64, len: u64) -> Option<NonNull<u8>> {
        self.regions.iter().find_map(|region| {
            let offset = address.wrapping_sub(region.start);
            // SAFETY: the offset is within the region.
            (len <= region.len.checked_sub(offset)?)
                .then(|| unsafe { region.host.add(offset as usize) })
        })
    }

    /// As `translate`, for the whole range.
    pub fn host_range(&self, address: u64, len: u64) -> Option<HostRange> {
        let start = self.translate(address, len)?.addr().get();
        Some(start..start + len as usize)
    }

    /// The parts of a range that are in each region.
    pub fn host_ranges(&self, address: u64, len: u64) -> impl Iterator<Item = HostRange> {
        self.regions.iter().filter_map(move |region| {
            let from = address.max(region.start);
            let to = address.saturating_add(len).min(region.start + region.len);
            (from < to).then(|| self.host_range(from, to - from))?
        })
    }

    pub fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        match self.translate(address, N as u64) {
            // SAFETY: the bytes are in a live region.
            Some(host) => unsafe { host.cast().read() },
            None if N > 1 => std::array::from_fn(|index| self.read::<1>(address + index as u64)[0]),
            None => panic!("the fuzzer read outside memory, at {address:#x}"),
        }
    }

    pub fn write<const N: usize>(&self, address: u64, bytes: [u8; N]) {
        match self.translate(address, N as u64) {
            // SAFETY: the bytes are in a live region, and nothing holds a reference to them.
            Some(host) => unsafe { host.cast().write(bytes) },
            None if N > 1 => {
                (address..).zip(bytes).for_each(|(address, byte)| self.write(address, [byte]))
            }
            None => panic!("the fuzzer wrote outside memory, at {address:#x}"),
        }
    }
}
