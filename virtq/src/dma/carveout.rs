//! A platform whose shared memory is one region that the kernel set aside.

use core::alloc::Layout;
use core::fmt;

use spin::mutex::SpinMutex;

use super::any::AnyPlatform;
use super::bitmap::{Bitmap, GRANULE, NextFitHints, words_for};
use super::boxed::{PlatformArc, PlatformBox};
use super::platform::{Platform, Region, Usage, forward};
use crate::Error;

/// Takes shared memory from one region, and everything else from another platform.
///
/// The region holds no bookkeeping, so a host that writes all over it can corrupt only rings and
/// buffers. It suits a confidential guest's shared pages, or a window that a bus can reach.
///
/// ```
/// use core::ptr::NonNull;
/// use virtq::dma::{Buffer, Carveout, Pool, Region};
/// use virtq::DeviceAddress;
///
/// static PRIVATE: Pool<{ 16 * 1024 }> = Pool::new();
/// let window = NonNull::from(vec![0_u8; 8192].leak());
/// let start = Region { pointer: window.cast(), address: DeviceAddress::new(0x1_0000_0000) };
///
/// // SAFETY: the window is ours alone, and no device is given this platform.
/// let platform = unsafe { Carveout::new(PRIVATE.identity_mapped(), start, window.len()) }?;
/// assert!(Buffer::new(&platform, 512)?.address() > start.address);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone)]
pub struct Carveout(PlatformArc<Window>);

struct Window {
    start: Region,
    len: usize,
    /// The bitmap's words, and where its searches start.
    bitmap: SpinMutex<(PlatformBox<[usize]>, NextFitHints)>,
}

impl Carveout {
    /// Shares the `len` bytes at `start`. Private memory, the [`Profile`](super::Profile) and cache
    /// maintenance are those of `inner`.
    ///
    /// # Safety
    ///
    /// The region is valid and otherwise unused for as long as `inner` lives. Devices see it in one
    /// piece at `start.address`, in `inner`'s address space, and rings may live in it.
    pub unsafe fn new(inner: impl Platform, start: Region, len: usize) -> Result<Self, Error> {
        let skip = start.pointer.addr().get().wrapping_neg() % GRANULE;
        let len = len.checked_sub(skip).ok_or(Error::OutOfMemory { bytes: GRANULE })?;
        let start = Region {
            // SAFETY: the region has at least `skip` bytes.
            pointer: unsafe { start.pointer.add(skip) },
            address: start.address.offset(skip),
        };
        let inner = AnyPlatform::new(inner)?;
        let words = PlatformBox::slice(&inner, words_for(len), |_| 0)?;
        let bitmap = SpinMutex::new((words, NextFitHints::START));
        Ok(Self(PlatformArc::new(&inner, Window { start, len, bitmap })?))
    }

    /// Whether `region` lies in this carveout.
    pub fn contains(&self, region: Region) -> bool {
        self.offset_of(region) < self.0.len
    }

    fn offset_of(&self, region: Region) -> usize {
        region.pointer.addr().get().wrapping_sub(self.0.start.pointer.addr().get())
    }

    fn with_bitmap<T>(&self, action: impl FnOnce(Bitmap<'_>) -> T) -> T {
        let (words, hints) = &mut *self.0.bitmap.lock();
        action(Bitmap { words, hints, base: self.0.start.pointer.addr().get(), len: self.0.len })
    }
}

// SAFETY: the bitmap keeps allocations apart, and `new`'s caller vouched for the region.
unsafe impl Platform for Carveout {
    fn alloc_shared(&self, layout: Layout, _: Usage) -> Option<Region> {
        let offset = self.with_bitmap(|mut bitmap| bitmap.allocate(layout))?;
        Some(Region {
            // SAFETY: the bitmap gives offsets within the region.
            pointer: unsafe { self.0.start.pointer.add(offset) },
            address: self.0.start.address.offset(offset),
        })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        self.with_bitmap(|mut bitmap| bitmap.free(self.offset_of(region), layout));
    }

    forward!(self => self.0.platform(); private, profile, cache);
}

impl fmt::Debug for Carveout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Carveout({} bytes at {})", self.0.len, self.0.start.address)
    }
}
