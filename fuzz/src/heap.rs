//! A platform on the global allocator, so that AddressSanitizer guards each of a driver's allocations.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::NonNull;

use virtq::dma::{Coherence, Profile, Region, Usage};
use virtq::{DeviceAddress, Platform};

use crate::ram::Ram;

/// Every ring is at this address, and every buffer at the next. No device dereferences them.
const RING_ADDRESS: u64 = 1 << 32;
const BUFFER_ADDRESS: u64 = 2 << 32;

thread_local! {
    static LIVE_COUNT: Cell<usize> = const { Cell::new(0) };
    static ALLOCATIONS_LEFT: Cell<usize> = const { Cell::new(0) };
    static LAST_RING: Cell<Option<(NonNull<u8>, usize)>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub struct HeapPlatform(pub Coherence);

impl HeapPlatform {
    /// Starts counting allocations, and fails all but the first `allocation_limit`.
    pub fn reset(allocation_limit: usize) {
        LIVE_COUNT.set(0);
        ALLOCATIONS_LEFT.set(allocation_limit);
    }

    /// Whether an allocation may have failed.
    pub fn is_exhausted() -> bool {
        ALLOCATIONS_LEFT.get() == 0
    }

    #[track_caller]
    pub fn assert_all_freed() {
        assert_eq!(LIVE_COUNT.get(), 0, "allocations were leaked");
    }

    /// The newest ring, with its indirect tables.
    ///
    /// # Safety
    ///
    /// It is used only while its queue lives.
    pub unsafe fn get_last_ring() -> Ram {
        let (host, len) = LAST_RING.get().expect("a queue was made");
        // SAFETY: the caller's promise.
        unsafe { Ram::new(RING_ADDRESS, len, host) }
    }
}

// SAFETY: the global allocator keeps the promises about memory, and no device uses the addresses.
unsafe impl Platform for HeapPlatform {
    fn alloc_shared(&self, layout: Layout, usage: Usage) -> Option<Region> {
        let pointer = self.alloc_private(layout)?;
        if usage == Usage::Ring {
            LAST_RING.set(Some((pointer, layout.size())));
        }
        let address =
            DeviceAddress::new(if usage == Usage::Ring { RING_ADDRESS } else { BUFFER_ADDRESS });
        Some(Region { pointer, address })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, _: Usage) {
        // SAFETY: the caller's promise.
        unsafe { self.free_private(region.pointer, layout) }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        ALLOCATIONS_LEFT.set(ALLOCATIONS_LEFT.get().checked_sub(1)?);
        LIVE_COUNT.set(LIVE_COUNT.get() + 1);
        // SAFETY: a platform is never asked for an empty layout.
        NonNull::new(unsafe { alloc::alloc(layout) })
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        LIVE_COUNT.set(LIVE_COUNT.get() - 1);
        // SAFETY: the caller's promise.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) }
    }

    fn profile(&self) -> Profile {
        Profile { coherence: self.0, ..Profile::PHYSICAL }
    }
}
