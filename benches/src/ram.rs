//! Guest memory whose addresses are the host's own, which every contestant can use.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use virtq::dma::{Region, Usage};
use virtq::{DeviceAddress, Platform};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap,
    MmapRegion,
};

const REGION: usize = 64 << 20;

/// Hands out zeroed memory from each region in turn, and frees it all at once.
#[derive(Clone)]
pub struct Ram {
    pub memory: GuestMemoryMmap,
    /// The next free address of each region, with the region whose turn it is first.
    cursors: Arc<Mutex<Vec<(u64, u64)>>>,
}

impl Ram {
    pub fn new(regions: usize) -> Self {
        let map = |_| {
            let mapping = MmapRegion::new(REGION).unwrap();
            let start = GuestAddress(mapping.as_ptr().expose_provenance() as u64);
            GuestRegionMmap::new(mapping, start).unwrap()
        };
        let mut regions: Vec<_> = (0..regions).map(map).collect();
        regions.sort_by_key(GuestMemoryRegion::start_addr);
        let memory = GuestMemoryMmap::from_regions(regions).unwrap();
        let cursors = memory.iter().map(|region| (region.start_addr().0, region.last_addr().0));
        Self { cursors: Arc::new(Mutex::new(cursors.collect())), memory }
    }

    pub fn take(&self, len: usize, align: usize) -> u64 {
        let mut cursors = self.cursors.lock().unwrap();
        let (next, last) = &mut cursors[0];
        let address = next.next_multiple_of(align as u64);
        *next = address + len as u64;
        assert!(next <= last, "a region is full");
        cursors.rotate_left(1);
        address
    }

    /// Returns `len` page-aligned bytes, so that a copy has the same alignment for every contestant.
    pub fn take_pages(&self, len: usize) -> Pages {
        let bytes = NonNull::new(pointer(self.take(len, 4096))).unwrap();
        Pages { bytes: NonNull::slice_from_raw_parts(bytes, len), _ram: self.clone() }
    }
}

/// A caller's slice, or the staging buffer of a peer in a `copy` row.
pub struct Pages {
    bytes: NonNull<[u8]>,
    _ram: Ram,
}

impl Pages {
    #[inline(always)]
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: `take` returned these bytes once, and `_ram` keeps them mapped.
        unsafe { self.bytes.as_mut() }
    }
}

#[inline(always)]
pub fn pointer<T>(address: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

// SAFETY: `take` never gives a byte twice, and the mappings live as long as any clone.
unsafe impl Platform for Ram {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let address = self.take(layout.size(), layout.align());
        Some(Region {
            pointer: NonNull::new(pointer(address))?,
            address: DeviceAddress::new(address),
        })
    }

    unsafe fn free_shared(&self, _: Region, _: Layout, _: Usage) {}

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: virtq asks for no empty layout.
        NonNull::new(unsafe { alloc::alloc(layout) })
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) }
    }
}
