//! The trait that a kernel implements, and the types in its methods.

use core::alloc::Layout;
use core::ptr::NonNull;

use portable_atomic::{AtomicUsize, Ordering};

use crate::Error;
use crate::wire::DeviceAddress;

/// A source of memory, of two kinds: shared with devices, and private.
///
/// Most kernels use a [ready one](super) and implement nothing. No method is called from
/// [`Interrupts`](crate::Interrupts).
///
/// # Safety
///
/// - Each allocation fits its layout, overlaps no other, and stays valid until it is freed, even
///   if the platform value moves. A clone may free what the original allocated.
/// - A shared region is contiguous for the device, which sees the same bytes at its address.
/// - Regions for [`Usage::Ring`] are coherent or uncached, and support atomic loads and stores.
/// - [`Platform::profile`] is accurate, and always returns the same value.
/// - Where [`Platform::translate`] returns a range, devices can read and write those bytes, coherently
///   and at that address, for as long as the CPU can.
pub unsafe trait Platform: Send + Sync + 'static {
    /// Allocates memory that devices can reach. It need not be zeroed, and `layout` is not empty.
    /// Its device address should have the same alignment as its pointer.
    fn alloc_shared(&self, layout: Layout, usage: Usage) -> Option<Region>;

    /// Frees shared memory.
    ///
    /// # Safety
    ///
    /// `alloc_shared` returned `region` for this `layout` and `usage`, and nothing uses it any more.
    unsafe fn free_shared(&self, region: Region, layout: Layout, usage: Usage);

    /// Allocates memory for bookkeeping. It need not be zeroed, and `layout` is not empty.
    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>>;

    /// Frees private memory.
    ///
    /// # Safety
    ///
    /// `alloc_private` returned `memory` for this `layout`, and nothing uses it any more.
    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout);

    /// How devices see this platform's memory.
    fn profile(&self) -> Profile {
        Profile::PHYSICAL
    }

    /// Writes `memory` back from the CPU's cache, before a device gets it. It is called unless the
    /// platform is [`Coherence::Coherent`], for both directions.
    ///
    /// # Safety
    ///
    /// `memory` is part of a buffer from this platform, whose cache lines nothing else is using. The exception
    /// is a [`Framebuffer`](crate::gpu::Framebuffer), which may be written meanwhile, and is always `ToDevice`.
    unsafe fn clean_cache(&self, _memory: NonNull<[u8]>, _direction: Direction) {}

    /// Drops `memory` from the CPU's cache, after a device has written it. It is called unless the
    /// platform is [`Coherence::Coherent`].
    ///
    /// # Safety
    ///
    /// As for [`Platform::clean_cache`].
    unsafe fn invalidate_cache(&self, _memory: NonNull<[u8]>) {}

    /// The device address of the `len` bytes at the virtual address `start`, and how many of them,
    /// from 1 to `len`, are contiguous for the device.
    ///
    /// Returning `Some` enables direct DMA: a blocking call with no deadline gives the device the
    /// caller's slice instead of a copy. `None` means that these bytes are copied, as they are unless the
    /// platform is [`Coherence::Coherent`]. [`DirectDma`](super::DirectDma) adds this method to any
    /// platform.
    fn translate(&self, _start: usize, _len: usize) -> Option<(DeviceAddress, usize)> {
        None
    }
}

/// The start of some shared memory, as the CPU and a device see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// For the CPU.
    pub pointer: NonNull<u8>,
    /// For the device.
    pub address: DeviceAddress,
}

// SAFETY: a region is two addresses; using its pointer takes `unsafe` of its own.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

/// What shared memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// A ring and its indirect tables, which both sides use at once.
    Ring,
    /// A buffer, which one side uses at a time.
    Buffer,
}

/// Which way a span's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The device reads them.
    ToDevice,
    /// The device writes them.
    FromDevice,
}

/// How devices see a platform's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// What the platform's device addresses refer to.
    pub space: AddressSpace,
    /// What a buffer needs when ownership passes between the CPU and a device.
    pub coherence: Coherence,
    /// Each buffer is aligned and padded to this power of two, so that it owns its cache lines.
    pub cache_line: usize,
    /// Device addresses are not physical ones, so a device must offer `ACCESS_PLATFORM`.
    pub translated: bool,
}

impl Profile {
    /// Coherent memory at physical addresses: any ordinary virtual machine.
    pub const PHYSICAL: Self = Self {
        space: AddressSpace::SYSTEM,
        coherence: Coherence::Coherent,
        cache_line: 64,
        translated: false,
    };

    pub(crate) fn domain(self) -> Domain {
        Domain(self.space.0 << 2 | self.coherence as usize)
    }
}

/// What a buffer needs when ownership passes between the CPU and a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coherence {
    /// Nothing.
    Coherent,
    /// [`Platform::clean_cache`] and [`Platform::invalidate_cache`].
    Maintained,
    /// A copy between the private bytes that the kernel uses and a shared copy, which is then
    /// maintained.
    Bounced,
}

/// Identifies one space of device addresses. A queue refuses buffers from any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressSpace(usize);

impl AddressSpace {
    /// The physical addresses of the machine that this code runs on.
    pub const SYSTEM: Self = Self(0);

    /// A space unlike any other, for an IOMMU domain or an emulated machine. There are
    /// `usize::MAX / 4` of them.
    pub fn unique() -> Option<Self> {
        static LAST: AtomicUsize = AtomicUsize::new(0);
        let next = |last| (last < usize::MAX >> 2).then_some(last + 1);
        let last = LAST.fetch_update(Ordering::Relaxed, Ordering::Relaxed, next);
        last.ok().map(|last| Self(last + 1))
    }
}

/// An address space and a coherence in one word, so that one comparison admits a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domain(usize);

impl Domain {
    #[inline(always)]
    pub(crate) fn is_coherent(self) -> bool {
        self.0 & 3 == Coherence::Coherent as usize
    }
}

pub(super) fn out_of_memory(layout: Layout) -> Error {
    Error::OutOfMemory { bytes: layout.size() }
}

/// Implements the named groups of [`Platform`] methods by calling those of another platform.
macro_rules! forward {
    ($this:ident => $inner:expr; $($group:ident),+) => {
        $($crate::dma::platform::forward!(@$group $this => $inner);)+
    };
    (@shared $this:ident => $inner:expr) => {
        fn alloc_shared(&$this, layout: core::alloc::Layout, usage: $crate::dma::Usage) -> Option<$crate::dma::Region> {
            $inner.alloc_shared(layout, usage)
        }

        unsafe fn free_shared(&$this, region: $crate::dma::Region, layout: core::alloc::Layout, usage: $crate::dma::Usage) {
            // SAFETY: the caller's guarantee; the inner platform made the allocation.
            unsafe { $inner.free_shared(region, layout, usage) }
        }
    };
    (@private $this:ident => $inner:expr) => {
        fn alloc_private(&$this, layout: core::alloc::Layout) -> Option<core::ptr::NonNull<u8>> {
            $inner.alloc_private(layout)
        }

        unsafe fn free_private(&$this, memory: core::ptr::NonNull<u8>, layout: core::alloc::Layout) {
            // SAFETY: the caller's guarantee; the inner platform made the allocation.
            unsafe { $inner.free_private(memory, layout) }
        }
    };
    (@profile $this:ident => $inner:expr) => {
        fn profile(&$this) -> $crate::dma::Profile {
            $inner.profile()
        }
    };
    (@translate $this:ident => $inner:expr) => {
        #[inline]
        fn translate(&$this, start: usize, len: usize) -> Option<($crate::DeviceAddress, usize)> {
            $inner.translate(start, len)
        }
    };
    (@cache $this:ident => $inner:expr) => {
        unsafe fn clean_cache(&$this, memory: core::ptr::NonNull<[u8]>, direction: $crate::dma::Direction) {
            // SAFETY: the caller's guarantee.
            unsafe { $inner.clean_cache(memory, direction) }
        }

        unsafe fn invalidate_cache(&$this, memory: core::ptr::NonNull<[u8]>) {
            // SAFETY: the caller's guarantee.
            unsafe { $inner.invalidate_cache(memory) }
        }
    };
}

pub(super) use forward;
