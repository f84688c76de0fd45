//! A static pool, for kernels with no allocator.

use core::alloc::Layout;
use core::cell::UnsafeCell;
use core::fmt;
use core::ptr::NonNull;

use spin::mutex::SpinMutex;

use super::bitmap::{Bitmap, NextFitHints, words_for};
use super::platform::{Platform, Region, Usage};
use crate::wire::DeviceAddress;

/// `BYTES` of memory in a `static`, for rings, buffers and bookkeeping. It costs nothing in the
/// kernel's image, and one 512th of it records what is allocated.
///
/// Allocating and freeing take a spin lock, so an interrupt handler must not make or drop a
/// [`Buffer`](super::Buffer).
///
/// ```
/// use virtq::{Buffer, Pool};
///
/// static DMA: Pool<{ 64 * 1024 }> = Pool::new();
///
/// // SAFETY: no device is given this platform.
/// let platform = unsafe { DMA.identity_mapped() };
/// assert!(Buffer::new(&platform, 4096).is_ok());
/// assert!(Buffer::new(&platform, 1 << 20).is_err());
/// ```
#[repr(C, align(4096))]
pub struct Pool<const BYTES: usize> {
    memory: UnsafeCell<[u8; BYTES]>,
    hints: SpinMutex<NextFitHints>,
}

// SAFETY: the lock guards the bitmap, and every other byte belongs to at most one allocation.
unsafe impl<const BYTES: usize> Sync for Pool<BYTES> {}

impl<const BYTES: usize> Pool<BYTES> {
    /// An empty pool.
    pub const fn new() -> Self {
        Self { memory: UnsafeCell::new([0; BYTES]), hints: SpinMutex::new(NextFitHints::START) }
    }

    /// The platform of a kernel whose virtual addresses are physical ones.
    ///
    /// # Safety
    ///
    /// Each device that is given the platform sees the pool, coherently, at the address that the
    /// CPU uses.
    pub unsafe fn identity_mapped(&'static self) -> PoolPlatform {
        // SAFETY: the caller's guarantee.
        unsafe { self.offset_mapped(0) }
    }

    /// The platform of a kernel whose virtual addresses are `offset` above physical ones, as in a
    /// higher-half kernel. The subtraction wraps, and `offset` is a multiple of 4096.
    ///
    /// # Safety
    ///
    /// Each device that is given the platform sees the pool, coherently and in one piece, `offset`
    /// below the address that the CPU uses.
    pub unsafe fn offset_mapped(&'static self, offset: u64) -> PoolPlatform {
        let pointer = NonNull::from(&self.memory).cast::<u8>();
        let start = pointer.expose_provenance().get() as u64;
        let address = DeviceAddress::new(start.wrapping_sub(offset));
        PoolPlatform { start: Region { pointer, address }, bytes: BYTES, hints: &self.hints }
    }
}

impl<const BYTES: usize> Default for Pool<BYTES> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const BYTES: usize> fmt::Debug for Pool<BYTES> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool<{BYTES}>")
    }
}

/// The [`Platform`] of a [`Pool`].
#[derive(Clone, Copy, Debug)]
pub struct PoolPlatform {
    start: Region,
    bytes: usize,
    hints: &'static SpinMutex<NextFitHints>,
}

impl PoolPlatform {
    fn with_bitmap<T>(&self, action: impl FnOnce(Bitmap<'_>) -> T) -> T {
        let words = words_for(self.bytes);
        let len = (self.bytes / size_of::<usize>() - words) * size_of::<usize>();
        let mut hints = self.hints.lock();
        // SAFETY: the pool's last whole words are never handed out, and we hold their lock.
        let words = unsafe {
            NonNull::slice_from_raw_parts(self.start.pointer.add(len).cast(), words).as_mut()
        };
        action(Bitmap { words, hints: &mut hints, base: self.start.pointer.addr().get(), len })
    }
}

// SAFETY: the bitmap keeps allocations apart, the pool is static, and whoever made this value
// vouched for its device address.
unsafe impl Platform for PoolPlatform {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let pointer = self.alloc_private(layout)?;
        let offset = pointer.addr().get() - self.start.pointer.addr().get();
        let address = self.start.address.offset(offset);
        Some(Region { pointer, address })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        // SAFETY: the caller's guarantee; both kinds of memory come from one bitmap.
        unsafe { self.free_private(region.pointer, layout) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        let offset = self.with_bitmap(|mut bitmap| bitmap.allocate(layout))?;
        // SAFETY: the bitmap gives offsets within the pool.
        Some(unsafe { self.start.pointer.add(offset) })
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        let offset = memory.addr().get() - self.start.pointer.addr().get();
        self.with_bitmap(|mut bitmap| bitmap.free(offset, layout));
    }
}
