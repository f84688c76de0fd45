//! A queue's private bookkeeping: which ids are free, and the extent of each request in flight.
//!
//! The free ids form a list. A request takes a run from its front, and returns the run whole to its
//! end. So while the device completes in order the ids cycle in table order, which `IN_ORDER` requires
//! and which lets both sides prefetch descriptors.

use core::mem;
use core::ptr::NonNull;

use crate::Error;
use crate::dma::{AnyPlatform, PlatformBox};

/// An id below the queue's depth. Only a [`Descriptors`] makes one, and it is used only with that queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::queue) struct Id(usize);

impl Id {
    #[inline(always)]
    pub(super) fn get(self) -> usize {
        self.0
    }
}

/// What the queue records of a request in flight.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    /// The number of bytes that the device may write.
    pub(super) writable: u32,
    /// The number of ring entries that it takes.
    pub(super) entries: usize,
    /// The last of its ids.
    pub(super) last: Id,
}

#[derive(Default)]
#[repr(align(16))]
struct DescriptorState {
    /// An [`Extent`]. `entries` is 0 unless this id heads a request.
    writable: u32,
    entries: u16,
    last: u16,
    /// The next id in the free list or in a request's run.
    next: u16,
    /// For the queue's owner to find a request by.
    token: u16,
}

/// Owns the memory that [`Descriptors`] works on: a state for each id, and a sentinel whose link starts
/// an empty free list.
pub(super) struct DescriptorMemory(PlatformBox<[DescriptorState]>);

impl DescriptorMemory {
    #[inline(always)]
    pub(super) fn new(platform: &AnyPlatform, depth: usize) -> Result<Self, Error> {
        PlatformBox::slice(platform, depth + 1, |_| DescriptorState::default()).map(Self)
    }

    /// Makes every id free.
    ///
    /// # Safety
    ///
    /// The depth is from 1 to 32768. The view is used only while this memory lives, and only one copy of
    /// it at a time.
    #[inline(always)]
    pub(super) unsafe fn view(&mut self) -> Descriptors {
        let depth = self.0.len() - 1;
        for (index, state) in self.0.iter_mut().enumerate() {
            let next = if index + 1 < depth { index + 1 } else { 0 };
            *state = DescriptorState { next: next as u16, ..DescriptorState::default() };
        }
        Descriptors {
            states: self.0.as_ptr().cast(),
            depth,
            front: Id(0),
            back: depth - 1,
            oldest: Id(0),
            free_count: depth,
        }
    }
}

/// A view of [`DescriptorMemory`], which a batch copies into registers.
#[derive(Clone, Copy)]
pub(super) struct Descriptors {
    /// Each link is below `depth`.
    states: NonNull<DescriptorState>,
    depth: usize,
    front: Id,
    /// The state whose link ends the free list: at most `depth`.
    back: usize,
    oldest: Id,
    free_count: usize,
}

// SAFETY: the view moves with the queue that owns its memory.
unsafe impl Send for Descriptors {}

impl Descriptors {
    #[inline(always)]
    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    /// The number of free ring entries. There are at least as many free ids.
    #[inline(always)]
    pub(super) fn free_count(&self) -> usize {
        self.free_count
    }

    /// The first free id.
    #[inline(always)]
    pub(super) fn front(&self) -> Id {
        self.front
    }

    /// In an in-order queue, the request that completes next.
    #[inline(always)]
    pub(super) fn oldest(&self) -> Id {
        self.oldest
    }

    /// The id that follows `id`, in the free list or in a request's run.
    #[inline(always)]
    pub(super) fn next(&mut self, id: Id) -> Id {
        Id(self.state(id).next.into())
    }

    #[inline(always)]
    pub(super) fn token(&mut self, id: Id) -> &mut u16 {
        &mut self.state(id).token
    }

    /// Checks an id that the device wrote: it must be the head of a request in flight.
    #[inline(always)]
    pub(super) fn find_in_flight(&mut self, id: u32) -> Option<Id> {
        let id = usize::try_from(id).ok().filter(|&id| id < self.depth).map(Id)?;
        (self.state(id).entries != 0).then_some(id)
    }

    /// Records a request under `head`, the first free id. `front` is the id after its last.
    #[inline(always)]
    pub(super) fn allocate(&mut self, head: Id, extent: Extent, front: Id) {
        let Extent { writable, entries, last } = extent;
        let state = self.state(head);
        (state.writable, state.entries, state.last) = (writable, entries as u16, last.0 as u16);
        self.front = front;
        self.free_count -= entries;
    }

    /// Adopts what a copy of this view did with `allocate`.
    #[inline(always)]
    pub(super) fn copy_allocated(&mut self, copy: &Self) {
        (self.front, self.free_count) = (copy.front, copy.free_count);
    }

    /// Prepares for calls of `free`. `is_exhausted` means that no id is free.
    #[inline(always)]
    pub(super) fn begin_freeing(&mut self, is_exhausted: bool) {
        if is_exhausted {
            self.back = self.depth;
        }
    }

    /// Frees the ids of the request whose head is `id`, if there is one.
    #[inline(always)]
    pub(super) fn free(&mut self, id: Id, in_order: bool) -> Option<Extent> {
        let state = self.state(id);
        let entries = mem::take(&mut state.entries).into();
        if entries == 0 {
            return None;
        }
        let extent = Extent { writable: state.writable, entries, last: Id(state.last.into()) };
        if in_order {
            self.oldest = self.next(extent.last);
        }
        // SAFETY: `back` is the sentinel, or an `Id` that `allocate` stored.
        unsafe { self.states.add(self.back).as_mut() }.next = id.0 as u16;
        self.back = extent.last.0;
        self.free_count += extent.entries;
        Some(extent)
    }

    /// Ends the calls of `free`, with the same argument as `begin_freeing`.
    #[inline(always)]
    pub(super) fn end_freeing(&mut self, was_exhausted: bool) {
        if was_exhausted {
            // SAFETY: the sentinel follows the other states.
            self.front = Id(unsafe { self.states.add(self.depth).as_ref() }.next.into());
        }
    }

    /// Adopts what a copy of this view did with `free`.
    #[inline(always)]
    pub(super) fn copy_freed(&mut self, copy: &Self, in_order: bool) {
        (self.back, self.free_count) = (copy.back, copy.free_count);
        if in_order {
            self.oldest = copy.oldest;
        }
    }

    #[inline(always)]
    fn state(&mut self, id: Id) -> &mut DescriptorState {
        // SAFETY: an `Id` is in bounds, and `view`'s caller guaranteed exclusive use.
        unsafe { self.states.add(id.0).as_mut() }
    }
}
