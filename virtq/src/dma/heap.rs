//! A platform on the global allocator.

use alloc::alloc::{alloc, dealloc};
use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;

use super::PAGE_SIZE;
use super::direct::DirectDma;
use super::platform::{Platform, Region, Usage};
use crate::wire::DeviceAddress;

/// Takes all memory from the global allocator. It needs the `alloc` cargo feature.
///
/// Rings, buffers and frames span several pages, and must be physically contiguous. Any heap in the
/// kernel's image or in its direct map qualifies. Every page of an allocation is checked, and one that is
/// not contiguous fails with [`Error::OutOfMemory`](crate::Error::OutOfMemory): if the heap is mapped a
/// frame at a time, use a [`FramePlatform`](super::FramePlatform).
///
/// ```
/// use virtq::{Buffer, HeapPlatform};
///
/// // SAFETY: no device is given this platform.
/// let platform = unsafe { HeapPlatform::new(|address| address - 0x1000) };
/// let buffer = Buffer::new(&platform, 8192)?;
/// assert_eq!(buffer.address().get(), buffer.as_ptr() as u64 - 0x1000);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct HeapPlatform<F = fn(usize) -> usize>(F);

impl<F: Fn(usize) -> usize + Clone + Send + Sync + 'static> HeapPlatform<F> {
    /// `virt_to_phys` takes the virtual address of a 4 KiB page of the heap, and returns its physical
    /// address.
    ///
    /// # Safety
    ///
    /// Each device that is given the platform sees a heap page, coherently, at the address that
    /// `virt_to_phys` returns. The page stays there while any of it is allocated: the heap is not swapped,
    /// moved or mapped lazily.
    pub const unsafe fn new(virt_to_phys: F) -> Self {
        Self(virt_to_phys)
    }

    /// Adds [direct DMA](DirectDma), with the same `virt_to_phys`. A slice need not be physically
    /// contiguous. If some pages have no physical address, use [`DirectDma::paged`].
    ///
    /// # Safety
    ///
    /// The contract of [`new`](Self::new) also holds for every slice that the kernel passes to a driver,
    /// while it is borrowed: on a stack, in a `static` or in user memory.
    pub unsafe fn with_direct_dma(self) -> impl Platform + Clone {
        let heap = self.clone();
        // SAFETY: the caller's guarantee.
        unsafe { DirectDma::paged(self, move |page| Some(heap.translate_page(page))) }
    }

    fn translate_page(&self, page: usize) -> DeviceAddress {
        DeviceAddress::new((self.0)(page) as u64)
    }
}

// SAFETY: the global allocator keeps allocations apart, `new`'s caller vouched for each page's address,
// and `alloc_shared` checks that the pages are contiguous.
unsafe impl<F: Fn(usize) -> usize + Clone + Send + Sync + 'static> Platform for HeapPlatform<F> {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let pointer = self.alloc_private(layout)?;
        let start = pointer.expose_provenance().get();
        let (first_page, offset) = (start & !(PAGE_SIZE - 1), start % PAGE_SIZE);
        let address = self.translate_page(first_page);
        let is_contiguous = (1..(offset + layout.size()).div_ceil(PAGE_SIZE)).all(|index| {
            self.translate_page(first_page + index * PAGE_SIZE) == address.offset(index * PAGE_SIZE)
        });
        if !is_contiguous {
            // SAFETY: it was just allocated with this layout.
            unsafe { self.free_private(pointer, layout) };
            return None;
        }
        Some(Region { pointer, address: address.offset(offset) })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        // SAFETY: the caller's guarantee; both kinds of memory come from one allocator.
        unsafe { self.free_private(region.pointer, layout) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the size is not 0.
        (layout.size() != 0).then(|| NonNull::new(unsafe { alloc(layout) }))?
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's guarantee.
        unsafe { dealloc(memory.as_ptr(), layout) }
    }
}

impl<F> fmt::Debug for HeapPlatform<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HeapPlatform")
    }
}
