//! Guest memory: regions of device addresses, and the host memory behind them.

mod backing;
mod window;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use virtq::mem::{AtomicAccess, MemoryAccess};
use virtq::wire::DeviceAddress;

use self::backing::Mapping;
pub(crate) use self::window::Window;

/// Why guest memory could not be created or accessed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// A range is not all in guest memory.
    #[error("{len} bytes at {address} are not all in guest memory")]
    Outside {
        /// Where the range starts.
        address: DeviceAddress,
        /// Its length.
        len: u64,
    },
    /// A region is empty or misaligned, or two overlap.
    #[error(
        "guest memory needs regions that start on a 4 KiB boundary, are not empty, and do not overlap"
    )]
    BadRegions,
    /// The host failed to allocate the memory.
    #[error("cannot map guest memory: {0}")]
    Host(String),
}

/// A guest's memory.
///
/// One thread uses it at a time, so safe code cannot race on it. Sharing it with a driver takes
/// [`GuestMemory::alias`] or [`GuestMemory::host_pointer`], as a [`Machine`](crate::Machine) does.
///
/// ```
/// use virtq::DeviceAddress;
/// use virtq_emu::memory::GuestMemory;
///
/// let memory = GuestMemory::new(&[(DeviceAddress::new(0x1000), 4096)])?;
/// memory.write(DeviceAddress::new(0x1ffe), b"hi")?;
/// assert!(memory.write(DeviceAddress::new(0x1fff), b"hi").is_err());
/// # Ok::<(), virtq_emu::memory::MemoryError>(())
/// ```
pub struct GuestMemory {
    mapping: Mapping,
    not_sync: PhantomData<Cell<()>>,
}

impl GuestMemory {
    /// Zeroed memory with these starts and lengths. Adjacent regions are merged.
    pub fn new(regions: &[(DeviceAddress, usize)]) -> Result<Self, MemoryError> {
        let mut sorted = regions.to_vec();
        sorted.sort_unstable();
        let mut merged: Vec<(DeviceAddress, usize)> = Vec::new();
        for (start, len) in sorted {
            let aligned = start.get().is_multiple_of(4096);
            if len == 0 || !aligned || start.get().checked_add(len as u64).is_none() {
                return Err(MemoryError::BadRegions);
            }
            match merged.last_mut() {
                Some(last) if last.0.offset(last.1) > start => return Err(MemoryError::BadRegions),
                Some(last) if last.0.offset(last.1) == start => {
                    last.1 = last.1.checked_add(len).ok_or(MemoryError::BadRegions)?;
                }
                _ => merged.push((start, len)),
            }
        }
        if merged.is_empty() {
            return Err(MemoryError::BadRegions);
        }
        Mapping::allocate(&merged).map(Self::from_mapping).map_err(MemoryError::Host)
    }

    fn from_mapping(mapping: Mapping) -> Self {
        Self { mapping, not_sync: PhantomData }
    }

    /// Memory with no regions.
    #[cfg(vhost_user)]
    pub(crate) fn none() -> Self {
        Self::from_mapping(Mapping::empty())
    }

    /// Uses the caller's `vm-memory` guest memory, such as a clone of a `GuestMemoryMmap`.
    ///
    /// Unless its bitmap type is `()`, [`write`](Self::write) and every [`Queue`](crate::queue::Queue)
    /// mark what they write in its dirty bitmap. A region with no host address is left out.
    ///
    /// # Safety
    ///
    /// Each region stays mapped at its host address, readable and writable, while `memory` lives.
    /// Its other users meet the contract of [`GuestMemory::alias`].
    #[cfg(target_pointer_width = "64")]
    pub unsafe fn from_mmap(
        memory: impl vm_memory::GuestMemoryBackend + Send + Sync + 'static,
    ) -> Self {
        // SAFETY: the caller's guarantee.
        Self::from_mapping(unsafe { Mapping::from_vm_memory(memory) })
    }

    /// A second handle to the same memory.
    ///
    /// # Safety
    ///
    /// Threads that use the two never touch the same bytes at once, except for ring words through a
    /// [`MemoryAccess`]. A driver and a device that follow the standard do not.
    pub unsafe fn alias(&self) -> Self {
        Self::from_mapping(self.mapping.clone())
    }

    /// The start and length of each region, in order.
    pub fn regions(&self) -> impl Iterator<Item = (DeviceAddress, usize)> {
        self.windows().iter().map(|region| (DeviceAddress::new(region.range().start), region.len()))
    }

    /// The host address of a range that lies in one region. The pointer is valid while this
    /// memory or an alias lives.
    pub fn host_pointer(&self, address: DeviceAddress, len: usize) -> Option<NonNull<u8>> {
        self.windows().iter().find_map(|region| region.translate(address, len))
    }

    /// Fills `bytes` from guest memory.
    pub fn read(&self, address: DeviceAddress, bytes: &mut [u8]) -> Result<(), MemoryError> {
        self.read_with_access::<AtomicAccess>(address, bytes)
    }

    /// Copies `bytes` into guest memory: all of them, or none.
    pub fn write(&self, address: DeviceAddress, bytes: &[u8]) -> Result<(), MemoryError> {
        for (host, part) in self.split_range(address, bytes.len())? {
            // SAFETY: the part is in a live mapping, which no other thread is using.
            unsafe { AtomicAccess::write_bytes(host, &bytes[part]) };
        }
        self.mark_range_dirty(address, bytes.len());
        Ok(())
    }

    /// Marks `buffer` in the dirty bitmap, if there is one. Call it after writing through a pointer
    /// from [`host_pointer`](Self::host_pointer) or [`Chain::buffers`](crate::queue::Chain::buffers).
    pub fn mark_dirty(&self, buffer: NonNull<[u8]>) {
        // Several regions may map the same host memory.
        for region in self.windows() {
            if let Some(address) = region.find_address(buffer) {
                self.mark_range_dirty(address, buffer.len());
            }
        }
    }

    #[inline(always)]
    pub(crate) fn has_dirty_bitmap(&self) -> bool {
        self.mapping.has_dirty_bitmap
    }

    /// Marks the part of a range that is in guest memory in the dirty bitmap, if there is one.
    pub(crate) fn mark_range_dirty(&self, address: DeviceAddress, len: usize) {
        if self.has_dirty_bitmap() {
            let range = address.get()..address.get().saturating_add(len as u64);
            for part in self.windows().iter().filter_map(|region| region.clipped(range.clone())) {
                self.mapping.backing.mark_dirty(DeviceAddress::new(part.range().start), part.len());
            }
        }
    }

    pub(crate) fn read_with_access<D: MemoryAccess>(
        &self,
        address: DeviceAddress,
        bytes: &mut [u8],
    ) -> Result<(), MemoryError> {
        for (host, part) in self.split_range(address, bytes.len())? {
            // SAFETY: the part is in a live mapping, which no other thread is writing.
            unsafe { D::read_bytes(host, &mut bytes[part]) };
        }
        Ok(())
    }

    /// Splits a range at region boundaries. Each item is a host pointer, and the part of `0..len`
    /// that it holds.
    pub(crate) fn split_range(
        &self,
        address: DeviceAddress,
        len: usize,
    ) -> Result<impl Iterator<Item = (NonNull<u8>, Range<usize>)>, MemoryError> {
        let outside = MemoryError::Outside { address, len: len as u64 };
        let start = address.get();
        let Some(end) = start.checked_add(len as u64) else { return Err(outside) };
        let parts = self.windows().iter().filter_map(move |region| region.clipped(start..end));
        if parts.clone().map(|part| part.len()).sum::<usize>() != len {
            return Err(outside);
        }
        Ok(parts.map(move |part| {
            let offset = (part.range().start - start) as usize;
            (part.host(), offset..offset + part.len())
        }))
    }

    pub(crate) fn windows(&self) -> &[Window] {
        &self.mapping.regions
    }
}

impl fmt::Debug for GuestMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.regions()).finish()
    }
}
