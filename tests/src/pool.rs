//! A platform with a fixed amount of memory.

use std::alloc::Layout;
use std::ptr::NonNull;

use virtq::dma::{PoolPlatform, Profile, Region, Usage};
use virtq::{Platform, Pool};
use virtq_emu::guest::MachinePlatform;

/// A [`Pool`] placed in a machine's memory, so that the machine's devices can use it.
#[derive(Clone, Debug)]
pub struct PoolInMachine {
    pool: PoolPlatform,
    machine: MachinePlatform,
}

impl PoolInMachine {
    /// An empty pool of `BYTES` bytes.
    pub fn new<const BYTES: usize>(machine: MachinePlatform) -> Self {
        let region = machine.alloc_shared(Layout::new::<Pool<BYTES>>(), Usage::Ring).unwrap();
        let pointer = region.pointer.cast::<Pool<BYTES>>();
        let offset = (pointer.addr().get() as u64).wrapping_sub(region.address.get());
        // SAFETY: the region is never freed, each copy of the pool's platform is stored beside a
        // `MachinePlatform` that keeps it mapped, and devices see it at `region.address`.
        let pool = unsafe {
            pointer.write(Pool::new());
            pointer.as_ref().offset_mapped(offset)
        };
        Self { pool, machine }
    }
}

// SAFETY: all memory is the pool's, which lies in the address space of the machine's profile.
unsafe impl Platform for PoolInMachine {
    fn profile(&self) -> Profile {
        self.machine.profile()
    }

    fn alloc_shared(&self, layout: Layout, usage: Usage) -> Option<Region> {
        self.pool.alloc_shared(layout, usage)
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, usage: Usage) {
        // SAFETY: the caller's guarantee.
        unsafe { self.pool.free_shared(region, layout, usage) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        self.pool.alloc_private(layout)
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's guarantee.
        unsafe { self.pool.free_private(memory, layout) }
    }
}
