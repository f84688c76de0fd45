//! An exchange's queue and its calls, with no locking. Only the methods that move a request are generic.

use core::marker::PhantomData;
use core::mem;
use core::ops::Range;

use spin::mutex::SpinMutex;

use super::entries::{CallId, CallState, Entries, Fits, Garbage, IndexList};
use super::staging::AllocPolicy;
use crate::device::{AbandonedWrites, Device, Setup};
use crate::dma::{AnyPlatform, ErasedSlice, PlatformBox};
use crate::mem::MemoryAccess;
use crate::queue::ring::{Access, Completion, Describe, Id, RawQueue, Reaped, Request, Written};
use crate::wait::{self, Source, Wait};
use crate::wire::QueueIndex;
use crate::{Error, RequestError};

/// The table has one entry more than polled requests may use, so a call can always proceed. Its size is
/// fixed: callers that find it full wait, and cancelling one of those leaves nothing behind.
pub(super) struct ExchangeState<M: MemoryAccess> {
    /// Dropped first, so that abandoned writes are ordered until the device has finished them.
    pub(super) queue: PlatformBox<RawQueue<M>>,
    pub(super) entries: Entries,
    pub(super) abandoned_writes: AbandonedWrites,
    /// Polled requests that have completed, and those that wait for descriptors.
    pub(super) parked: IndexList,
    pub(super) backlog: IndexList,
    /// The entries that are in those two lists.
    pub(super) held_count: usize,
    /// Abandoned requests that have completed, and wait to be dropped outside an interrupt handler or a lock.
    deferred: IndexList,
    /// The entries that calls use; how many of those the device holds; and how many are abandoned or deferred.
    pub(super) call_count: usize,
    pub(super) calls_in_flight: usize,
    pub(super) abandoned_count: usize,
    /// How many `async` pipelines have requests in flight, or are copying a response.
    pub(super) active_count: usize,
}

/// The unfinished calls of one pipeline, oldest first. It is used only with the exchange of `R`s that it was
/// made for, and each of its entries holds a `T`.
///
/// A pipeline drops any abandoned request that it collects, so it is `Send` only if `R` is too.
pub(super) struct CallList<T, R>(pub(super) IndexList, PhantomData<SpinMutex<(T, R)>>);

impl<T, R> CallList<T, R> {
    #[inline(always)]
    pub(super) fn new() -> Self {
        const { Fits::<T, R>::CHECK };
        Self(IndexList::EMPTY, PhantomData)
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.first().is_none()
    }
}

/// [`Entries::allocate`], for some request type.
pub(super) type AllocateEntries =
    unsafe fn(&mut Entries, &AnyPlatform, usize) -> Result<ErasedSlice, Error>;

impl<M: MemoryAccess> ExchangeState<M> {
    #[inline(always)]
    pub(super) fn new(
        setup: &mut Setup,
        index: QueueIndex,
        header_stride: usize,
        allocate: AllocateEntries,
    ) -> Result<Self, Error> {
        let mut entries = Entries::NONE;
        // SAFETY: the depth is at most 32768. The queue keeps the table for as long as this state lives, and
        // never defers freeing it.
        let mut allocate = |device: &Device, depth| unsafe {
            allocate(&mut entries, device.platform(), depth + 1)
        };
        Ok(Self {
            queue: RawQueue::new(setup, index, header_stride, &mut allocate)?,
            entries,
            abandoned_writes: AbandonedWrites::new(setup.device().clone()),
            parked: IndexList::EMPTY,
            backlog: IndexList::EMPTY,
            held_count: 0,
            deferred: IndexList::EMPTY,
            call_count: 0,
            calls_in_flight: 0,
            abandoned_count: 0,
            active_count: 0,
        })
    }

    /// How a pipeline should allocate, and whether it can wait for other requests to free memory.
    #[inline(always)]
    pub(super) fn alloc_policy(&self, is_empty: bool) -> (AllocPolicy, bool) {
        match self.active_count == 0 && is_empty {
            true => (AllocPolicy::Partial, self.abandoned_count != 0),
            false => (AllocPolicy::Full, true),
        }
    }

    /// Fails unless a call for `range` may be submitted now.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub(super) fn admit(&self, range: &Range<u64>) -> Result<(), Error> {
        self.queue.device.check_cached_status()?;
        self.abandoned_writes.check(range)?;
        if self.entries.has_free() { Ok(()) } else { Err(Error::QueueFull) }
    }

    /// Passes on `error`, unless a completion on this queue will remove its cause.
    #[inline]
    pub(super) fn check_retry(&self, error: Error) -> Result<(), Error> {
        match error {
            Error::QueueFull => Ok(()),
            Error::WritePending if self.abandoned_writes.is_pending() => Ok(()),
            _ => Err(error),
        }
    }

    /// Waits for a completion, if that will remove the cause of `error`.
    #[cold]
    pub(super) fn wait_to_retry(&mut self, error: Error, wait: &mut dyn Wait) -> Result<(), Error> {
        self.check_retry(error)?;
        self.wait_for_any(wait)
    }

    /// Starts the request in `slot` as the last call of `list`. If it is not started, it stays in `slot`;
    /// `false` then means that the caller should retry after a completion.
    #[inline(always)]
    pub(super) fn start<T: Request, R>(
        &mut self,
        list: &mut CallList<T, R>,
        slot: &mut Option<T>,
    ) -> Result<bool, Error> {
        let Some(request) = slot else { return Ok(false) };
        let access = request.access();
        let submitted = match self.admit(&access.range).and_then(|()| self.queue.submit(request)) {
            Ok(id) => Some(id),
            Err(error) if is_barrier(&error, &access.range, request) => None,
            Err(error) => return self.check_retry(error).map(|()| false),
        };
        let Some(request) = slot.take() else { return Ok(false) };
        // SAFETY: `admit` found a free entry, and the list's constructor checked the type.
        let call = unsafe { self.track(request, access, submitted) };
        self.entries.push(&mut list.0, call);
        Ok(true)
    }

    /// Moves a call's request to an entry. It is done at once unless it was `submitted`.
    ///
    /// # Safety
    ///
    /// As for [`Entries::put`].
    #[inline(always)]
    pub(super) unsafe fn track<T: Request>(
        &mut self,
        request: T,
        access: Access,
        submitted: Option<Id>,
    ) -> CallId {
        // SAFETY: the caller's guarantee.
        let call = unsafe { self.entries.put(request, CallState::Done) };
        self.call_count += 1;
        let header = self.entries.header(call);
        header.writes = if access.is_write { access.range } else { 0..0 };
        header.written = Written::default();
        if let Some(id) = submitted {
            header.state = CallState::InFlight;
            self.queue.set_token(id, call.to_token());
            self.calls_in_flight += 1;
        }
        call
    }

    #[inline(always)]
    pub(super) fn is_done(&mut self, call: CallId) -> bool {
        self.entries.header(call).state == CallState::Done
    }

    /// Takes the completion of the oldest call of `list`, if it has one.
    #[inline(always)]
    pub(super) fn pop_done<T: Request, R>(
        &mut self,
        list: &mut CallList<T, R>,
    ) -> Option<Completion<T>> {
        list.0.first().filter(|&call| self.is_done(call))?;
        let call = self.entries.pop(&mut list.0)?;
        self.call_count -= 1;
        // SAFETY: the entry was in a list of `T`s, and is done.
        Some(unsafe { self.take_completion(call) })
    }

    /// # Safety
    ///
    /// As for [`Entries::take`].
    #[inline(always)]
    pub(super) unsafe fn take_completion<T: Request>(&mut self, call: CallId) -> Completion<T> {
        let written = self.entries.header(call).written;
        // SAFETY: the caller's guarantee.
        let request = unsafe { self.entries.take_used(call, self.queue.domain()) };
        Completion { request, written }
    }

    /// Gives up a call that is in no list. If the device holds its request, the entry stays in use until
    /// that completes. Otherwise the caller drops the garbage, and then calls `free`.
    pub(super) fn abandon(&mut self, call: CallId) -> Option<Garbage> {
        let header = self.entries.header(call);
        if header.state == CallState::Done {
            // SAFETY: the device does not hold the request.
            return Some(unsafe { self.entries.take_garbage(call) });
        }
        header.state = CallState::Abandoned;
        if !header.writes.is_empty() {
            self.abandoned_writes.add(header.writes.clone());
        }
        self.abandoned_count += 1;
        self.queue.kick();
        None
    }

    /// Frees a call's entry, whose garbage has been dropped.
    #[inline]
    pub(super) fn free(&mut self, call: CallId) {
        self.entries.free(call);
        self.call_count -= 1;
    }

    /// Moves a completion to its entry. An abandoned request goes to the `deferred` list.
    #[inline(always)]
    pub(super) fn record(&mut self, reaped: Reaped) -> CallId {
        // SAFETY: every request that is submitted gets its entry's token.
        let call = unsafe { CallId::from_token(reaped.token) };
        let header = self.entries.header(call);
        header.written = reaped.written;
        match mem::replace(&mut header.state, CallState::Done) {
            CallState::Polled => {
                self.entries.push(&mut self.parked, call);
                self.held_count += 1;
                return call;
            }
            CallState::Abandoned => {
                core::hint::cold_path();
                self.abandoned_writes.remove(usize::from(!header.writes.is_empty()));
                self.entries.push(&mut self.deferred, call);
            }
            _ => {}
        }
        self.calls_in_flight -= 1;
        call
    }

    /// As `record`, in one copy for the callers that have exclusive access.
    #[cfg_attr(not(optimize_for_size), inline(never))]
    fn record_shared(&mut self, reaped: Reaped) {
        self.record(reaped);
    }

    /// Records one completion, if the ring has one. It drops nothing, so an interrupt handler may call it.
    #[inline]
    pub(super) fn try_record(&mut self) -> Result<Option<()>, Error> {
        Ok(self.queue.pop_shared()?.map(|reaped| self.record_shared(reaped)))
    }

    /// Takes an abandoned request that has completed. The caller drops the garbage, and then calls `free`.
    #[inline(always)]
    pub(super) fn take_deferred(&mut self) -> Option<(CallId, Garbage)> {
        let call = self.entries.pop(&mut self.deferred)?;
        self.abandoned_count -= 1;
        // SAFETY: the device has released every request in the list.
        Some((call, unsafe { self.entries.take_garbage(call) }))
    }

    /// Records one completion and drops one deferred request, for a caller with exclusive access. `None` means
    /// that there was neither. No task can be waiting.
    #[inline(never)]
    pub(super) fn try_collect(&mut self) -> Result<Option<()>, Error> {
        let recorded = self.try_record()?;
        let Some((call, garbage)) = self.take_deferred() else { return Ok(recorded) };
        drop(garbage);
        self.free(call);
        Ok(Some(()))
    }

    /// Collects every completion that is in the ring.
    #[inline(never)]
    pub(super) fn collect(&mut self) -> Result<(), Error> {
        while self.try_collect()?.is_some() {}
        Ok(())
    }

    /// Kicks, and waits until one completion has been collected.
    #[inline(never)]
    pub(super) fn wait_for_any(&mut self, wait: &mut dyn Wait) -> Result<(), Error> {
        self.queue.kick();
        wait::block_on_unlogged(self, wait, Self::try_collect)
    }

    /// Kicks, and waits until `call` is done.
    #[cfg_attr(not(optimize_for_size), inline(never))]
    pub(super) fn wait_for(&mut self, call: CallId, wait: &mut dyn Wait) -> Result<Written, Error> {
        self.queue.kick();
        while !self.is_done(call) {
            self.wait_for_any(wait)?;
        }
        Ok(self.entries.header(call).written)
    }

    /// Kicks, and waits for the request that was just submitted as `id`, and that its caller keeps. Until
    /// this succeeds, the device may hold the request unless `BORROWED` is done.
    #[inline(always)]
    pub(super) fn wait_for_borrowed(
        &mut self,
        id: Id,
        wait: &mut dyn Wait,
    ) -> Result<Written, Error> {
        self.queue.set_token(id, CallId::BORROWED.to_token());
        self.entries.header(CallId::BORROWED).state = CallState::InFlight;
        self.calls_in_flight += 1;
        if cfg!(not(optimize_for_size)) {
            self.queue.kick();
            // A device may respond within the kick. Any error recurs below.
            match self.queue.pop(true) {
                Ok(Some(reaped)) if reaped.token == CallId::BORROWED.to_token() => {
                    self.entries.header(CallId::BORROWED).state = CallState::Done;
                    self.calls_in_flight -= 1;
                    return Ok(reaped.written);
                }
                Ok(Some(reaped)) => self.record_shared(reaped),
                _ => {}
            }
        }
        self.wait_for(CallId::BORROWED, wait)
    }
}

/// Whether a request was rejected only because it is a barrier, which has a range and no spans.
#[inline(always)]
pub(super) fn is_barrier(error: &Error, range: &Range<u64>, request: &mut impl Describe) -> bool {
    matches!(error, Error::BadRequest(RequestError::Empty))
        && !range.is_empty()
        && request.count_spans() == 0
}

impl<M: MemoryAccess> Source for ExchangeState<M> {
    #[inline(always)]
    fn device(&self) -> &Device {
        &self.queue.device
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [self.queue.shape.index]
    }

    #[inline]
    fn arm(&mut self) -> bool {
        self.queue.arm()
    }
}
