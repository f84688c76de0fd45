//! The guest memory that a resource is copied from.

use virtq::wire::DeviceAddress;
use virtq::wire::gpu::MemEntry;

use crate::memory::{GuestMemory, MemoryError};

/// Extents, read as one byte sequence.
#[derive(Debug)]
pub(super) struct Backing {
    /// Where each extent starts in the sequence and in guest memory. None is empty.
    starts: Vec<(u64, DeviceAddress)>,
    len: u64,
}

impl Backing {
    pub(super) fn new(extents: &[MemEntry], memory: &GuestMemory) -> Result<Self, MemoryError> {
        let mut backing = Self { starts: Vec::with_capacity(extents.len()), len: 0 };
        for extent in extents.iter().filter(|extent| extent.length.get() != 0) {
            let address = DeviceAddress::new(extent.addr.get());
            memory.split_range(address, extent.length.get() as usize).map(drop)?;
            backing.starts.push((backing.len, address));
            backing.len += u64::from(extent.length.get());
        }
        Ok(backing)
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Its size in host memory.
    pub(super) fn cost(&self) -> u64 {
        (self.starts.capacity() * size_of::<MemEntry>()) as u64
    }

    /// Fills `bytes`, which lie within the sequence, from `offset`.
    pub(super) fn read(
        &self,
        memory: &GuestMemory,
        mut offset: u64,
        mut bytes: &mut [u8],
    ) -> Result<(), MemoryError> {
        while !bytes.is_empty() {
            let next = self.starts.partition_point(|&(start, _)| start <= offset);
            let (start, address) = self.starts[next - 1];
            let end = self.starts.get(next).map_or(self.len, |&(end, _)| end);
            let (piece, rest) = bytes.split_at_mut((end - offset).min(bytes.len() as u64) as usize);
            memory.read(address.offset((offset - start) as usize), piece)?;
            (offset, bytes) = (end, rest);
        }
        Ok(())
    }
}
