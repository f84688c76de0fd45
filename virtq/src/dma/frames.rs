//! A platform on a page frame allocator.

use core::alloc::Layout;
use core::mem;
use core::ptr::{self, NonNull};

use portable_atomic::{AtomicUsize, Ordering};
use spin::mutex::SpinMutex;

use super::PAGE_SIZE;
use super::any::AnyPlatform;
use super::bitmap::GRANULE;
use super::platform::{Platform, Region, Usage, forward};
use crate::Error;
use crate::wire::DeviceAddress;

/// Takes all memory from the kernel's allocator of 4 KiB frames, and needs no heap.
///
/// Allocations of up to 2 KiB share frames, under a spin lock that is never held while the kernel's functions
/// run. Every frame is returned once the platform, its drivers and its buffers are dropped. Wrap it in
/// [`DirectDma`](super::DirectDma) for direct DMA.
///
/// ```
/// use virtq::{Buffer, FramePlatform};
/// # use std::alloc::{Layout, alloc, dealloc};
/// # const DIRECT_MAP: usize = 0;
/// # fn create_layout(count: usize) -> Layout { Layout::from_size_align(count * 4096, 4096).unwrap() }
/// # fn alloc_frames(count: usize) -> Option<usize> { Some(unsafe { alloc(create_layout(count)) } as usize) }
/// # unsafe fn free_frames(start: usize, count: usize) { unsafe { dealloc(start as _, create_layout(count)) } }
///
/// // SAFETY: the frames are contiguous, and mapped `DIRECT_MAP` above their physical addresses.
/// let platform = unsafe { FramePlatform::new(alloc_frames, free_frames, DIRECT_MAP) }?;
/// assert_eq!(Buffer::new(&platform, 8192)?.address().get() % 4096, 0);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FramePlatform(AnyPlatform);

impl FramePlatform {
    /// `alloc_frames(count)` returns the physical address of the first of `count` frames, which need not be
    /// zeroed. `free_frames(address, count)` frees exactly what one such call returned. A frame's virtual
    /// address is its physical one plus `offset`, which is a multiple of 4096; the addition wraps.
    ///
    /// # Safety
    ///
    /// The frames of one call are page-aligned, physically contiguous, and otherwise unused until they are
    /// freed. They are mapped for reading and writing at `offset`, in every address space from which a driver
    /// is called. Each device that is given the platform sees them coherently at their physical addresses.
    pub unsafe fn new(
        alloc_frames: fn(usize) -> Option<usize>,
        free_frames: unsafe fn(usize, usize),
        offset: usize,
    ) -> Result<Self, Error> {
        let current = SpinMutex::new(None);
        AnyPlatform::new(FrameAllocator { alloc_frames, free_frames, offset, current }).map(Self)
    }
}

// SAFETY: every method is the inner platform's.
unsafe impl Platform for FramePlatform {
    forward!(self => self.0; shared, private);
}

struct FrameAllocator {
    alloc_frames: fn(usize) -> Option<usize>,
    free_frames: unsafe fn(usize, usize),
    offset: usize,
    /// The frame that small allocations are taken from.
    current: SpinMutex<Option<BumpFrame>>,
}

/// A frame whose first word counts its live allocations, and this value.
struct BumpFrame {
    start: NonNull<AtomicUsize>,
    used_len: usize,
}

// SAFETY: only the atomic count is accessed through the pointer.
unsafe impl Send for BumpFrame {}

impl BumpFrame {
    fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: this value's own reference keeps the frame allocated.
        let count = unsafe { self.start.as_ref() };
        // Pairs with the decrement in `release_frame`.
        if count.load(Ordering::Acquire) == 1 {
            self.used_len = GRANULE;
        }
        let align_mask = layout.align().max(GRANULE) - 1;
        let offset = (self.used_len + align_mask) & !align_mask;
        self.used_len = Some(offset + layout.size().max(1)).filter(|&end| end <= PAGE_SIZE)?;
        count.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the offset is within the frame.
        Some(unsafe { self.start.byte_add(offset).cast() })
    }
}

/// Whether `layout` always fits in a new [`BumpFrame`].
fn is_small(layout: Layout) -> bool {
    layout.size().max(layout.align()) <= PAGE_SIZE / 2
}

impl FrameAllocator {
    fn allocate_frames(&self, count: usize) -> Option<NonNull<u8>> {
        let address = (self.alloc_frames)(count)?.wrapping_add(self.offset);
        NonNull::new(ptr::with_exposed_provenance_mut(address))
    }

    fn get_physical_address(&self, pointer: NonNull<u8>) -> usize {
        pointer.addr().get().wrapping_sub(self.offset)
    }

    /// # Safety
    ///
    /// `memory` is in a [`BumpFrame`], and the caller gives up one reference to that.
    unsafe fn release_frame(&self, memory: NonNull<u8>) {
        // SAFETY: the frame starts with its count, and is unused once that is 0.
        unsafe {
            let start = memory.sub(memory.addr().get() % PAGE_SIZE);
            if start.cast::<AtomicUsize>().as_ref().fetch_sub(1, Ordering::AcqRel) == 1 {
                (self.free_frames)(self.get_physical_address(start), 1);
            }
        }
    }

    fn replace_current(&self, frame: Option<BumpFrame>) {
        let previous = mem::replace(&mut *self.current.lock(), frame);
        if let Some(BumpFrame { start, .. }) = previous {
            // SAFETY: that value held a reference.
            unsafe { self.release_frame(start.cast()) }
        }
    }
}

// SAFETY: an allocation is whole frames or part of one, and `FramePlatform::new`'s caller vouched for those.
unsafe impl Platform for FrameAllocator {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let pointer = self.alloc_private(layout)?;
        let address = DeviceAddress::new(self.get_physical_address(pointer) as u64);
        Some(Region { pointer, address })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        // SAFETY: the caller's guarantee; both kinds of memory come from one allocator.
        unsafe { self.free_private(region.pointer, layout) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        if layout.align() > PAGE_SIZE {
            return None;
        } else if !is_small(layout) {
            return self.allocate_frames(layout.size().max(1).div_ceil(PAGE_SIZE));
        }
        let memory = self.current.lock().as_mut().and_then(|frame| frame.allocate(layout));
        memory.or_else(|| {
            let mut frame = BumpFrame { start: self.allocate_frames(1)?.cast(), used_len: GRANULE };
            // SAFETY: the frame is new.
            unsafe { frame.start.write(AtomicUsize::new(1)) };
            let memory = frame.allocate(layout);
            self.replace_current(Some(frame));
            memory
        })
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's guarantee; the layout shows how `alloc_private` took the memory.
        unsafe {
            if is_small(layout) {
                self.release_frame(memory);
            } else {
                let count = layout.size().max(1).div_ceil(PAGE_SIZE);
                (self.free_frames)(self.get_physical_address(memory), count);
            }
        }
    }
}

impl Drop for FrameAllocator {
    fn drop(&mut self) {
        self.replace_current(None);
    }
}
