//! The memory that buffers take from a kernel whose DMA allocator has only whole page frames.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use virtq::dma::{Region, Usage};
use virtq::{Buffer, DeviceAddress, Platform};

const PAGE_SIZE: usize = 4096;

/// Returns the page frames in use while `count` buffers of `len` bytes exist.
pub fn count_for_buffers(count: usize, len: usize) -> Result<usize> {
    let platform = FrameAllocator::default();
    let buffers = (0..count).map(|_| Buffer::new(&platform, len));
    let _buffers: Vec<_> = buffers.collect::<Result<_, _>>()?;
    Ok(platform.frame_count.load(Ordering::Relaxed))
}

/// Shared memory is whole frames. Private memory comes from the kernel's heap, and is not counted.
#[derive(Clone, Default)]
struct FrameAllocator {
    frame_count: Arc<AtomicUsize>,
}

fn round_to_frames(layout: Layout) -> Layout {
    layout.align_to(PAGE_SIZE).expect("the layout fits in whole pages").pad_to_align()
}

// SAFETY: every allocation comes from the global allocator, and no device is given this platform.
unsafe impl Platform for FrameAllocator {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let frames = round_to_frames(layout);
        let pointer = self.alloc_private(frames)?;
        self.frame_count.fetch_add(frames.size() / PAGE_SIZE, Ordering::Relaxed);
        Some(Region { pointer, address: DeviceAddress::new(pointer.addr().get() as u64) })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        let frames = round_to_frames(layout);
        self.frame_count.fetch_sub(frames.size() / PAGE_SIZE, Ordering::Relaxed);
        // SAFETY: `alloc_shared` allocated `region` with the layout `frames`.
        unsafe { self.free_private(region.pointer, frames) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: virtq requests no empty layout.
        NonNull::new(unsafe { alloc::alloc(layout) })
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller passes an allocation of `alloc_private`, with its layout.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) }
    }
}
