//! A machine's memory, as a driver's [`Platform`].

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use virtq::Platform;
use virtq::dma::{AddressSpace, Carveout, Profile, Region, Usage};

use crate::memory::{GuestMemory, MemoryError};

/// Takes shared memory from each of a [`Machine`](super::Machine)'s regions in turn, and private
/// memory from the heap, where no device can reach it.
#[derive(Clone, Debug)]
pub struct MachinePlatform(Arc<Regions>);

#[derive(Debug)]
struct Regions {
    heap: Heap,
    carveouts: Vec<Carveout>,
    next: AtomicUsize,
}

impl MachinePlatform {
    /// # Safety
    ///
    /// Nothing else uses `memory`, except devices that `space` is given to.
    pub(crate) unsafe fn new(
        memory: Arc<Mutex<GuestMemory>>,
        space: AddressSpace,
    ) -> Result<Self, MemoryError> {
        let heap = Heap { space, _keep_mapped: Arc::clone(&memory) };
        let memory = crate::state::lock(&memory);
        let new_carveout = |(address, len)| {
            let pointer = memory.host_pointer(address, len).ok_or(MemoryError::BadRegions)?;
            // SAFETY: the region is the caller's to give, and `heap` keeps it mapped.
            let carveout = unsafe { Carveout::new(heap.clone(), Region { pointer, address }, len) };
            carveout.map_err(|error| MemoryError::Host(error.to_string()))
        };
        let carveouts = memory.regions().map(new_carveout).collect::<Result<_, _>>()?;
        Ok(Self(Arc::new(Regions { heap, carveouts, next: AtomicUsize::new(0) })))
    }
}

// SAFETY: shared memory is the carveouts', and private memory is the heap's.
unsafe impl Platform for MachinePlatform {
    fn alloc_shared(&self, layout: Layout, usage: Usage) -> Option<Region> {
        let carveouts = &self.0.carveouts;
        let first = self.0.next.fetch_add(1, Relaxed) % carveouts.len();
        carveouts[first..]
            .iter()
            .chain(&carveouts[..first])
            .find_map(|carveout| carveout.alloc_shared(layout, usage))
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, usage: Usage) {
        if let Some(owner) = self.0.carveouts.iter().find(|carveout| carveout.contains(region)) {
            // SAFETY: the caller's promise; only this carveout can have given the region.
            unsafe { owner.free_shared(region, layout, usage) }
        }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.heap.alloc_private(layout)
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.heap.free_private(memory, layout) }
    }

    fn profile(&self) -> Profile {
        self.0.heap.profile()
    }
}

/// Private memory only.
#[derive(Clone, Debug)]
struct Heap {
    space: AddressSpace,
    _keep_mapped: Arc<Mutex<GuestMemory>>,
}

// SAFETY: the global allocator keeps the promises for private memory, and there is no other kind.
unsafe impl Platform for Heap {
    fn alloc_shared(&self, _: Layout, _: Usage) -> Option<Region> {
        None
    }

    unsafe fn free_shared(&self, _: Region, _: Layout, _: Usage) {}

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the layout is not empty.
        (layout.size() != 0).then(|| NonNull::new(unsafe { alloc::alloc(layout) }))?
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { alloc::dealloc(memory.as_ptr(), layout) }
    }

    fn profile(&self) -> Profile {
        Profile { space: self.space, ..Profile::PHYSICAL }
    }
}
