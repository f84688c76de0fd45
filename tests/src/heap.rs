//! Counts heap allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// One thread's use of the heap, so that tests can run in parallel.
#[derive(Clone, Copy)]
pub struct HeapUse {
    /// The number of allocations and reallocations.
    pub allocations: usize,
    /// The bytes allocated, less those freed.
    pub live: isize,
}

thread_local! {
    static USE: Cell<HeapUse> = const { Cell::new(HeapUse { allocations: 0, live: 0 }) };
}

/// The calling thread's totals under [`CountingAllocator`].
pub fn heap_use() -> HeapUse {
    USE.get()
}

/// The system allocator, with counts. A test binary makes it the `#[global_allocator]`.
pub struct CountingAllocator;

fn record_allocation(allocations: usize, bytes: isize) {
    let before = USE.get();
    USE.set(HeapUse { allocations: before.allocations + allocations, live: before.live + bytes });
}

// SAFETY: all memory is `System`'s, and each caller's guarantee is passed on.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(1, layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_allocation(1, layout.size() as isize);
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        record_allocation(0, -(layout.size() as isize));
        unsafe { System.dealloc(memory, layout) }
    }
}
