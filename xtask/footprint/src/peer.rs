//! The least that a kernel provides to `virtio-drivers`: a bump allocator, as its `Hal` and its heap.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering};

use virtio_drivers::device::{blk, gpu, input, net};
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::{BufferDirection, Error, Hal, PAGE_SIZE, PhysAddr, Result};

pub type Disk = blk::VirtIOBlk<Bump, MmioTransport<'static>>;
/// It has 32 receive buffers, as virtq's has by default.
pub type Net = net::VirtIONet<Bump, MmioTransport<'static>, 32>;
pub type Gpu = gpu::VirtIOGpu<Bump, MmioTransport<'static>>;
pub type Input = input::VirtIOInput<Bump, MmioTransport<'static>>;

pub const NET_BUFFER_LEN: usize = 2048;

/// The transport whose registers are at `base`.
#[inline(always)]
pub fn probe(base: usize) -> Result<MmioTransport<'static>> {
    let header = NonNull::new(base as *mut _).ok_or(Error::InvalidParam)?;
    // SAFETY: this never runs.
    unsafe { MmioTransport::new(header, 0x200) }.map_err(|_| Error::InvalidParam)
}

pub struct Bump;

#[global_allocator]
static HEAP: Bump = Bump;

// SAFETY: this never runs.
unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        static NEXT: AtomicUsize = AtomicUsize::new(0x8100_0000);
        let start = NEXT.fetch_add(layout.size() + layout.align(), Ordering::Relaxed);
        ptr::with_exposed_provenance_mut(start.next_multiple_of(layout.align()))
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

// SAFETY: this never runs.
unsafe impl Hal for Bump {
    fn dma_alloc(pages: usize, _: BufferDirection, _: bool) -> (PhysAddr, NonNull<u8>) {
        // SAFETY: this never runs.
        unsafe {
            let pages =
                HEAP.alloc_zeroed(Layout::from_size_align_unchecked(pages * PAGE_SIZE, PAGE_SIZE));
            (pages.addr() as PhysAddr, NonNull::new_unchecked(pages))
        }
    }

    unsafe fn dma_dealloc(_: PhysAddr, _: NonNull<u8>, _: usize, _: bool) -> i32 {
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        // SAFETY: this never runs.
        unsafe { NonNull::new_unchecked(address as *mut u8) }
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection, _: bool) -> PhysAddr {
        buffer.addr().get() as PhysAddr
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection, _: bool) {}
}
