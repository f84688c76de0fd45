//! The global allocator, which panics if an interrupt handler uses it.

use core::alloc::{GlobalAlloc, Layout};

use buddy_system_allocator::LockedHeap;

use crate::interrupts;
use crate::paging::DIRECT_MAP;

const HEAP_LEN: usize = 16 << 20;

struct Heap(LockedHeap<25>);

#[global_allocator]
static HEAP: Heap = Heap(LockedHeap::empty());

pub fn init() {
    unsafe extern "C" {
        static heap_start: u8;
    }
    // SAFETY: nothing else uses the RAM after the kernel's image.
    unsafe { HEAP.0.lock().init((&raw const heap_start).addr() + DIRECT_MAP, HEAP_LEN) };
}

// SAFETY: both calls are passed on, with their callers' guarantees. An allocator must not unwind, and this
// kernel's panics do not.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        assert!(!interrupts::is_in_handler(), "an interrupt handler allocated {layout:?}");
        unsafe { self.0.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        assert!(!interrupts::is_in_handler(), "an interrupt handler freed {layout:?}");
        unsafe { self.0.dealloc(memory, layout) }
    }
}
