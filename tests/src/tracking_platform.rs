//! A platform that tracks allocations, injects allocation failures and simulates a non-coherent cache.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use virtq::Platform;
use virtq::dma::{Coherence, Direction, Profile, Region, Usage};
use virtq_emu::Machine;
use virtq_emu::guest::MachinePlatform;

/// Wraps a machine's platform, and checks that each free matches an allocation.
#[derive(Clone)]
pub struct TrackingPlatform {
    inner: MachinePlatform,
    profile: Profile,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Keyed by the exposed address that the CPU uses.
    live: BTreeMap<usize, Allocation>,
    live_bytes: usize,
    total_count: usize,
    max_live_bytes: Option<usize>,
    max_total_count: Option<usize>,
}

struct Allocation {
    layout: Layout,
    /// `None` for private memory.
    usage: Option<Usage>,
    /// For a cached buffer: the cache's copy, and the memory.
    cached: Option<[Region; 2]>,
}

impl State {
    fn can_allocate(&self, layout: Layout) -> bool {
        self.max_live_bytes.is_none_or(|limit| self.live_bytes + layout.size() <= limit)
            && self.max_total_count.is_none_or(|limit| self.total_count < limit)
    }

    fn insert(&mut self, pointer: NonNull<u8>, allocation: Allocation) {
        self.live_bytes += allocation.layout.size();
        self.total_count += 1;
        self.live.insert(pointer.as_ptr().expose_provenance(), allocation);
    }

    fn remove(&mut self, pointer: NonNull<u8>, layout: Layout, usage: Option<Usage>) -> Allocation {
        let allocation = self.live.remove(&pointer.addr().get()).expect("the pointer is allocated");
        assert_eq!((allocation.layout, allocation.usage), (layout, usage));
        self.live_bytes -= layout.size();
        allocation
    }
}

impl TrackingPlatform {
    /// A coherent platform with no limit but the machine's memory.
    pub fn new(machine: &Machine) -> Self {
        let inner = machine.platform();
        Self { profile: inner.profile(), inner, state: Arc::default() }
    }

    /// Data moves between a buffer and memory only in the cache hooks, in lines of `cache_line` bytes.
    pub fn with_noncoherent_cache(self, cache_line: usize) -> Self {
        let profile = Profile { coherence: Coherence::Maintained, cache_line, ..self.profile };
        Self { profile, ..self }
    }

    /// Reports that device addresses are translated.
    pub fn with_iommu(self) -> Self {
        Self { profile: Profile { translated: true, ..self.profile }, ..self }
    }

    /// Limits further allocations to `bytes`, shared and private together as in a pool.
    pub fn set_free_bytes(&self, bytes: usize) {
        let mut state = self.lock();
        state.max_live_bytes = Some(state.live_bytes + bytes);
    }

    /// Fails every allocation after the next `count`.
    pub fn fail_after(&self, count: usize) {
        let mut state = self.lock();
        state.max_total_count = Some(state.total_count.saturating_add(count));
    }

    /// The number of allocations that have not been freed.
    pub fn live_count(&self) -> usize {
        self.lock().live.len()
    }

    /// The number of shared allocations for `usage` that have not been freed.
    pub fn live_count_for(&self, usage: Usage) -> usize {
        self.lock().live.values().filter(|allocation| allocation.usage == Some(usage)).count()
    }

    /// The total size of the live allocations.
    pub fn live_bytes(&self) -> usize {
        self.lock().live_bytes
    }

    /// As [`Self::live_bytes`], with the maximum padding that a pool could add to each allocation.
    pub fn padded_bytes(&self) -> usize {
        let pad = |layout: Layout| layout.size().next_multiple_of(layout.align().max(64));
        self.lock().live.values().map(|allocation| pad(allocation.layout)).sum()
    }

    /// The number of allocations so far, freed or not.
    pub fn allocation_count(&self) -> usize {
        self.lock().total_count
    }

    /// Whether a live allocation of a page or more contains `bytes`.
    ///
    /// # Safety
    ///
    /// Those allocations are initialized, and neither a device nor another thread is writing them.
    pub unsafe fn contains(&self, bytes: &[u8]) -> bool {
        self.lock().live.iter().any(|(&address, Allocation { layout, .. })| {
            let pointer = std::ptr::with_exposed_provenance::<u8>(address);
            // SAFETY: the allocation is live, and the caller guarantees the rest.
            let read = || unsafe { std::slice::from_raw_parts(pointer, layout.size()) };
            layout.size() >= 4096 && read().windows(bytes.len()).any(|window| window == bytes)
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Copies the lines that hold `bytes` from the cache to memory, or back.
    fn copy_lines(&self, bytes: NonNull<[u8]>, to_memory: bool) {
        let (state, address, line) = (self.lock(), bytes.addr().get(), self.profile.cache_line);
        let (start, allocation) = state.live.range(..=address).next_back().unwrap();
        let Some([cache, memory]) = allocation.cached else { return };
        let lines =
            address / line * line - start..(address + bytes.len()).next_multiple_of(line) - start;
        assert!(lines.end <= allocation.layout.size(), "the buffer shares a cache line");
        let (from, to) = if to_memory { (cache, memory) } else { (memory, cache) };
        // SAFETY: both allocations hold these lines, and the hook's caller guarantees that they are idle.
        unsafe { from.pointer.add(lines.start).copy_to(to.pointer.add(lines.start), lines.len()) };
    }
}

// SAFETY: all memory is the machine's, and the hooks synchronize a cached buffer's two copies. Each
// caller's guarantee is forwarded.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl Platform for TrackingPlatform {
    fn alloc_shared(&self, layout: Layout, usage: Usage) -> Option<Region> {
        let mut state = self.lock();
        let memory =
            state.can_allocate(layout).then(|| self.inner.alloc_shared(layout, usage))??;
        // A platform need not zero its memory.
        unsafe { memory.pointer.write_bytes(0xa5, layout.size()) };
        let is_cached = usage == Usage::Buffer && self.profile.coherence == Coherence::Maintained;
        let cache = is_cached.then(|| self.inner.alloc_shared(layout, usage).unwrap());
        let (pointer, cached) =
            (cache.unwrap_or(memory).pointer, cache.map(|cache| [cache, memory]));
        state.insert(pointer, Allocation { layout, usage: Some(usage), cached });
        Some(Region { pointer, ..memory })
    }

    unsafe fn free_shared(&self, region: Region, layout: Layout, usage: Usage) {
        let cached = self.lock().remove(region.pointer, layout, Some(usage)).cached;
        for region in cached.map_or(vec![region], Vec::from) {
            unsafe { self.inner.free_shared(region, layout, usage) };
        }
    }

    fn alloc_private(&self, layout: Layout) -> Option<NonNull<u8>> {
        let mut state = self.lock();
        let pointer = state.can_allocate(layout).then(|| self.inner.alloc_private(layout))??;
        state.insert(pointer, Allocation { layout, usage: None, cached: None });
        Some(pointer)
    }

    unsafe fn free_private(&self, memory: NonNull<u8>, layout: Layout) {
        self.lock().remove(memory, layout, None);
        unsafe { self.inner.free_private(memory, layout) };
    }

    fn profile(&self) -> Profile {
        self.profile
    }

    unsafe fn clean_cache(&self, memory: NonNull<[u8]>, _: Direction) {
        self.copy_lines(memory, true);
    }

    unsafe fn invalidate_cache(&self, memory: NonNull<[u8]>) {
        self.copy_lines(memory, false);
    }
}
