//! The table in which requests wait for the device, and completions for their callers.
//!
//! An entry holds a request of any type that fits, so the code that tracks calls is not generic, and every
//! driver shares it.

use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit, offset_of};
use core::ops::Range;
use core::ptr::NonNull;
use core::task::Waker;

use crate::Error;
use crate::dma::{AnyPlatform, Domain, ErasedSlice, PlatformBox};
use crate::queue::ring::{Request, Written, sync_for_cpu};

/// The index of an entry. Only an [`Entries`] makes one, and it is used only with that table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CallId(u16);

impl CallId {
    /// The entry of a request that borrows its memory. It is in no list, so it also ends lists.
    pub(super) const BORROWED: Self = Self(0);

    #[inline(always)]
    pub(super) fn to_token(self) -> u16 {
        self.0
    }

    /// # Safety
    ///
    /// `token` came from `to_token`.
    #[inline(always)]
    pub(super) unsafe fn from_token(token: u16) -> Self {
        Self(token)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallState {
    /// With the device, for a caller that polls.
    Polled,
    /// With the device, for a caller that waits.
    InFlight,
    /// With the device, after a timeout or a cancellation.
    Abandoned,
    /// Not with the device.
    Done,
}

/// What every entry starts with. The fields that a polled request uses come last, beside the request.
#[repr(C)]
pub(super) struct EntryHeader {
    /// Only a task that is waiting sets it, and that task takes it again.
    pub(super) waker: ManuallyDrop<Option<Waker>>,
    /// What the call may change. It is empty unless the call is a write.
    pub(super) writes: Range<u64>,
    pub(super) written: Written,
    pub(super) state: CallState,
    next: CallId,
    /// Drops the request, if there is one.
    drop: Option<unsafe fn(NonNull<u8>)>,
}

#[repr(C)]
struct Entry<R> {
    header: EntryHeader,
    request: MaybeUninit<Storage<R>>,
}

/// Space for an `R`, or for any request of up to 32 bytes.
#[repr(C)]
union Storage<R> {
    _request: ManuallyDrop<R>,
    _small: [u64; 4],
}

impl<R> Drop for Entry<R> {
    fn drop(&mut self) {
        if let Some(drop) = self.header.drop {
            // SAFETY: `put` paired the function with the request.
            unsafe { drop(NonNull::from(&mut self.request).cast()) }
        }
    }
}

/// A first-in, first-out list of entries. An entry is in at most one list.
pub(super) struct IndexList {
    first: CallId,
    last: CallId,
}

impl IndexList {
    pub(super) const EMPTY: Self = Self { first: CallId::BORROWED, last: CallId::BORROWED };

    #[inline(always)]
    pub(super) fn first(&self) -> Option<CallId> {
        (self.first != CallId::BORROWED).then_some(self.first)
    }
}

/// Evidence that a `T` fits the entries of a table that was made for `R`.
pub(super) struct Fits<T, R>(PhantomData<(T, R)>);

impl<T, R> Fits<T, R> {
    pub(super) const CHECK: () = assert!(
        size_of::<T>() <= size_of::<Storage<R>>() && align_of::<T>() <= align_of::<Storage<R>>(),
        "a pipeline's request must be no larger than 32 bytes, or than the exchange's own request type"
    );
}

/// A request that is out of use, and can be dropped with no lock held. Its entry is freed afterwards.
pub(super) struct Garbage(Option<unsafe fn(NonNull<u8>)>, NonNull<u8>);

impl Drop for Garbage {
    #[inline]
    fn drop(&mut self) {
        if let Some(drop) = self.0 {
            // SAFETY: `take_garbage` took the function out of the entry, and its caller keeps that allocated.
            unsafe { drop(self.1) }
        }
    }
}

/// Makes a request's response visible, and moves the request out of its entry.
///
/// That calls `Request::describe`, which may panic and leak the request. So the entry must be on the table's
/// free list by then: polling relies on a free entry for each free descriptor.
///
/// # Safety
///
/// [`Entries::release`] has just returned `request`, which is a `T` that the device does not hold.
#[inline(always)]
pub(super) unsafe fn read_used<T: Request>(request: NonNull<u8>, domain: Domain) -> T {
    let mut request = request.cast::<T>();
    // SAFETY: the caller's guarantee.
    unsafe {
        sync_for_cpu(request.as_mut(), domain);
        request.read()
    }
}

/// A view of the table. The queue owns its memory, and frees that when the device has released it.
#[derive(Clone, Copy)]
pub(super) struct Entries {
    base: NonNull<u8>,
    stride: usize,
    request_offset: usize,
    /// The free list, which is last in, first out.
    free: CallId,
}

// SAFETY: the view moves with its queue, whose owner and pipelines are `Send` only if the requests are.
unsafe impl Send for Entries {}

impl Entries {
    /// A view of no table, for `allocate` to replace.
    pub(super) const NONE: Self =
        Self { base: NonNull::dangling(), stride: 0, request_offset: 0, free: CallId::BORROWED };

    /// Allocates `count` free entries for `R`s, beside `BORROWED`, and points the view at them.
    ///
    /// # Safety
    ///
    /// `count` is below 65535. The view is used only while the result lives, and one copy of it at a time.
    /// The result is dropped on another thread only if the requests are `Send`.
    #[inline(always)]
    pub(super) unsafe fn allocate<R: 'static>(
        &mut self,
        platform: &AnyPlatform,
        count: usize,
    ) -> Result<ErasedSlice, Error> {
        let entries = PlatformBox::slice(platform, count + 1, |index| Entry::<R> {
            header: EntryHeader {
                waker: ManuallyDrop::new(None),
                writes: 0..0,
                written: Written::default(),
                state: CallState::Done,
                next: CallId(index.saturating_sub(1) as u16),
                drop: None,
            },
            request: MaybeUninit::uninit(),
        })?;
        let (stride, request_offset) = (size_of::<Entry<R>>(), offset_of!(Entry<R>, request));
        *self = Self {
            base: entries.as_ptr().cast(),
            stride,
            request_offset,
            free: CallId(count as u16),
        };
        // SAFETY: the caller's guarantee.
        Ok(unsafe { ErasedSlice::new(entries) })
    }

    /// A copy in which the layout is a constant, for a table that was made for `R`.
    ///
    /// # Safety
    ///
    /// It was. Changes to the free list are passed to `copy_free_list`.
    #[inline(always)]
    pub(super) unsafe fn specialize<R>(&self) -> Self {
        Self {
            stride: size_of::<Entry<R>>(),
            request_offset: offset_of!(Entry<R>, request),
            ..*self
        }
    }

    #[inline(always)]
    pub(super) fn copy_free_list(&mut self, copy: &Self) {
        self.free = copy.free;
    }

    /// Every entry of a table of `count`.
    ///
    /// # Safety
    ///
    /// `count` is what `allocate` was given.
    pub(super) unsafe fn ids(count: usize) -> impl Iterator<Item = CallId> {
        (1..=count as u16).map(CallId)
    }

    #[inline(always)]
    pub(super) fn header(&mut self, id: CallId) -> &mut EntryHeader {
        // SAFETY: a `CallId` is in bounds, and the view is exclusive.
        unsafe { self.base.add(usize::from(id.0) * self.stride).cast().as_mut() }
    }

    #[inline(always)]
    pub(super) fn request(&self, id: CallId) -> NonNull<u8> {
        // SAFETY: a `CallId` is in bounds.
        unsafe { self.base.add(usize::from(id.0) * self.stride + self.request_offset) }
    }

    #[inline(always)]
    pub(super) fn has_free(&self) -> bool {
        self.free != CallId::BORROWED
    }

    pub(super) fn has_request(&mut self, id: CallId) -> bool {
        self.header(id).drop.is_some()
    }

    /// Moves `request` into a free entry.
    ///
    /// # Safety
    ///
    /// An entry is free, and a `T` [fits](Fits) it.
    #[inline(always)]
    pub(super) unsafe fn put<T: 'static>(&mut self, request: T, state: CallState) -> CallId {
        unsafe fn drop_as<T>(request: NonNull<u8>) {
            // SAFETY: `put` stored a `T` there, and this function is called once.
            unsafe { request.cast::<T>().drop_in_place() }
        }
        let id = self.free;
        // SAFETY: the caller's guarantee.
        unsafe { self.request(id).cast().write(request) };
        let header = self.header(id);
        header.state = state;
        header.drop = Some(drop_as::<T>);
        self.free = header.next;
        id
    }

    /// As `take`, for a request that the device has used: see [`read_used`].
    ///
    /// # Safety
    ///
    /// As for `take`.
    #[inline(always)]
    pub(super) unsafe fn take_used<T: Request>(&mut self, id: CallId, domain: Domain) -> T {
        // SAFETY: the caller's guarantee.
        unsafe { read_used(self.release(id), domain) }
    }

    /// Moves the request out of an entry, and frees that.
    ///
    /// # Safety
    ///
    /// The entry is in no list, and holds a `T` that the device does not.
    #[inline(always)]
    pub(super) unsafe fn take<T>(&mut self, id: CallId) -> T {
        // SAFETY: the caller's guarantee.
        unsafe { self.release(id).cast().read() }
    }

    /// Frees an entry that is in no list. The caller moves its request out before the next `put`.
    #[inline(always)]
    pub(super) fn release(&mut self, id: CallId) -> NonNull<u8> {
        self.header(id).drop = None;
        self.free(id);
        self.request(id)
    }

    /// # Safety
    ///
    /// The device does not hold the entry's request. The entry is freed only after the result is dropped.
    #[inline(always)]
    pub(super) unsafe fn take_garbage(&mut self, id: CallId) -> Garbage {
        Garbage(self.header(id).drop.take(), self.request(id))
    }

    /// Frees an entry that is in no list and has no request.
    #[inline(always)]
    pub(super) fn free(&mut self, id: CallId) {
        self.header(id).next = self.free;
        self.free = id;
    }

    #[inline]
    pub(super) fn push(&mut self, list: &mut IndexList, id: CallId) {
        self.header(id).next = CallId::BORROWED;
        match list.first() {
            Some(_) => self.header(list.last).next = id,
            None => list.first = id,
        }
        list.last = id;
    }

    #[inline]
    pub(super) fn pop(&mut self, list: &mut IndexList) -> Option<CallId> {
        let id = list.first()?;
        list.first = self.header(id).next;
        Some(id)
    }
}
