//! The host memory behind a guest: `vm-memory`'s, or the heap on the 32-bit hosts that it does not
//! support.

use std::sync::Arc;

use virtq::wire::DeviceAddress;

use super::window::Window;

/// Keeps guest memory mapped, and owns its dirty bitmap.
pub(super) trait Backing: Send + Sync {
    /// Marks `len` bytes at `address`, which lie in one region, in the dirty bitmap.
    fn mark_dirty(&self, _address: DeviceAddress, _len: usize) {}
}

/// Memory without a dirty bitmap.
impl<T: Send + Sync> Backing for Vec<T> {}

/// Regions, sorted by address, and what keeps them mapped.
#[derive(Clone)]
pub(super) struct Mapping {
    pub(super) regions: Arc<[Window]>,
    pub(super) backing: Arc<dyn Backing>,
    pub(super) has_dirty_bitmap: bool,
}

impl Mapping {
    #[cfg(vhost_user)]
    pub(super) fn empty() -> Self {
        let backing = Arc::new(Vec::<()>::new());
        Self { regions: Arc::new([]), backing, has_dirty_bitmap: false }
    }
}

#[cfg(target_pointer_width = "64")]
mod mmap {
    use std::any::TypeId;
    use std::ptr::NonNull;

    use vm_memory::bitmap::Bitmap;
    use vm_memory::{
        GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MemoryRegionAddress,
    };

    use super::{Arc, Backing, DeviceAddress, Mapping, Window};

    struct VmMemory<M>(M);

    impl<M: GuestMemoryBackend + Send + Sync> Backing for VmMemory<M> {
        fn mark_dirty(&self, address: DeviceAddress, len: usize) {
            if let Some((region, offset)) = self.0.to_region_addr(GuestAddress(address.get())) {
                region.bitmap().mark_dirty(offset.0 as usize, len);
            }
        }
    }

    impl Mapping {
        /// Maps zeroed memory for `regions`, which are sorted and do not overlap.
        pub(in crate::memory) fn allocate(
            regions: &[(DeviceAddress, usize)],
        ) -> Result<Self, String> {
            let ranges: Vec<_> =
                regions.iter().map(|&(start, len)| (GuestAddress(start.get()), len)).collect();
            let memory = GuestMemoryMmap::<()>::from_ranges(&ranges);
            // SAFETY: the mappings are new, readable and writable.
            Ok(unsafe { Self::from_vm_memory(memory.map_err(|error| error.to_string())?) })
        }

        /// # Safety
        ///
        /// Each region with a host address stays mapped there, in full, while `memory` lives.
        pub(in crate::memory) unsafe fn from_vm_memory<M>(memory: M) -> Self
        where
            M: GuestMemoryBackend + Send + Sync + 'static,
        {
            // `memory` moves first, since a region's host address may point into it.
            let backing = Arc::new(VmMemory(memory));
            let to_window = |region: &M::R| {
                let host = NonNull::new(region.get_host_address(MemoryRegionAddress(0)).ok()?)?;
                let start = region.start_addr().0;
                start.checked_add(region.len())?;
                // SAFETY: the caller's guarantee, and the overflow check above.
                Some(unsafe { Window::new(start, region.len() as usize, host) })
            };
            let mut regions: Vec<_> = backing.0.iter().filter_map(to_window).collect();
            regions.sort_unstable_by_key(|region| region.range().start);
            let bitmap_type = TypeId::of::<<M::R as GuestMemoryRegion>::B>();
            let has_dirty_bitmap = bitmap_type != TypeId::of::<()>();
            Self { regions: regions.into(), backing, has_dirty_bitmap }
        }
    }
}

#[cfg(not(target_pointer_width = "64"))]
impl Mapping {
    /// Allocates zeroed memory for `regions`, which are sorted and do not overlap.
    pub(super) fn allocate(regions: &[(DeviceAddress, usize)]) -> Result<Self, String> {
        const PAGE_SIZE: usize = 4096;
        let mut blocks = Vec::new();
        let mut windows = Vec::new();
        for &(start, len) in regions {
            let padded_len = len.saturating_add(PAGE_SIZE);
            let mut block = <u8 as zerocopy::FromZeros>::new_vec_zeroed(padded_len)
                .map_err(|_| format!("allocating {len} bytes failed"))?;
            let base = block.as_mut_ptr();
            // SAFETY: the block has a spare page for alignment, and the caller checked the range.
            windows.push(unsafe {
                let host = std::ptr::NonNull::new_unchecked(base.add(base.align_offset(PAGE_SIZE)));
                Window::new(start.get(), len, host)
            });
            blocks.push(block);
        }
        Ok(Self { regions: windows.into(), backing: Arc::new(blocks), has_dirty_bitmap: false })
    }
}
