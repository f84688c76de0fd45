//! Requests that are submitted and reaped by polling, beside an exchange's calls.

use core::hint::cold_path;
use core::marker::PhantomData;

use super::entries::{CallId, CallState, Entries, read_used};
use super::state::{ExchangeState, is_barrier};
use crate::mem::MemoryAccess;
use crate::queue::ring::{Completion, Request, Written};
use crate::{Error, RequestError, SubmitError};

/// An exchange's state, with the type of its polled requests.
pub(super) struct Polled<'a, R, M: MemoryAccess>(&'a mut ExchangeState<M>, PhantomData<R>);

impl<'a, R: Request, M: MemoryAccess> Polled<'a, R, M> {
    /// # Safety
    ///
    /// The state's table was made for `R`s.
    #[inline(always)]
    pub(super) unsafe fn new(state: &'a mut ExchangeState<M>) -> Self {
        Self(state, PhantomData)
    }

    /// Whether every entry in use is a polled request in flight. The table then has a free entry whenever the
    /// ring has a free descriptor.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.0.call_count | self.0.held_count == 0
    }

    /// Runs `action` on a copy of the table's view that stays in registers. If it panics, entries may be
    /// lost or used twice, but only on a queue that is then broken, and accepts no request.
    #[inline(always)]
    fn with_entries<T>(
        &mut self,
        action: impl FnOnce(&mut ExchangeState<M>, &mut Entries) -> T,
    ) -> T {
        // SAFETY: the constructor's guarantee, and the free list is copied back.
        let mut entries = unsafe { self.0.entries.specialize::<R>() };
        let result = action(self.0, &mut entries);
        self.0.entries.copy_free_list(&entries);
        result
    }

    #[inline(always)]
    pub(super) fn submit(mut self, mut request: R) -> Result<(), SubmitError<R>> {
        if self.is_plain() && self.0.abandoned_writes.is_device_clear() {
            match self.0.queue.submit(&mut request) {
                Ok(id) => {
                    // SAFETY: the ring had a free descriptor.
                    let call = self.with_entries(|_, entries| unsafe {
                        entries.put(request, CallState::Polled)
                    });
                    self.0.queue.set_token(id, call.to_token());
                    return Ok(());
                }
                // It may be a barrier.
                Err(Error::BadRequest(RequestError::Empty)) => {}
                Err(error) => return Err(SubmitError { request, error }),
            }
        }
        cold_path();
        self.submit_checked(request, false)
    }

    #[inline(always)]
    pub(super) fn submit_all(
        mut self,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, SubmitError<R>> {
        let (mut count, mut barrier) = (0, None);
        if self.is_plain() && self.0.abandoned_writes.is_device_clear() {
            let before = self.0.queue.in_flight();
            let outcome = self.with_entries(
                #[inline(always)]
                |state, entries| {
                    state.queue.submit_all(
                        requests,
                        #[inline(always)]
                        |_, token, request| {
                            // SAFETY: the ring had a free descriptor.
                            *token = unsafe { entries.put(request, CallState::Polled) }.to_token()
                        },
                    )
                },
            );
            let Err(SubmitError { request, error: Error::BadRequest(RequestError::Empty) }) =
                outcome
            else {
                return outcome;
            };
            (count, barrier) = (self.0.queue.in_flight() - before, Some(request));
        }
        cold_path();
        while let Some(request) = barrier.take().or_else(|| requests.next()) {
            self.submit_checked(request, false)?;
            count += 1;
        }
        Ok(count)
    }

    /// Submits a request beside calls. If `can_queue`, it continues an earlier request, perhaps in an interrupt
    /// handler: nothing is dropped or locked, and a full ring puts it in the backlog.
    #[inline(never)]
    pub(super) fn submit_checked(
        &mut self,
        mut request: R,
        can_queue: bool,
    ) -> Result<(), SubmitError<R>> {
        if self.0.abandoned_count != 0 && !can_queue {
            // A broken queue is reported below.
            let _ = self.0.collect();
        }
        self.flush_backlog();
        let (state, range) = (&mut *self.0, request.access().range);
        let polled_count = state.queue.in_flight() - state.calls_in_flight + state.held_count;
        let has_entry =
            polled_count < state.queue.shape.depth.entries() && state.entries.has_free();
        if !can_queue && let Err(error) = state.abandoned_writes.check(&range) {
            return Err(SubmitError { request, error });
        }
        let is_next = has_entry && state.backlog.first().is_none();
        let submitted =
            if is_next { state.queue.submit(&mut request) } else { Err(Error::QueueFull) };
        let list = match submitted {
            Ok(_) => None,
            Err(Error::QueueFull) if can_queue && has_entry => Some(&mut state.backlog),
            Err(error) if is_barrier(&error, &range, &mut request) => Some(&mut state.parked),
            Err(error) => return Err(SubmitError { request, error }),
        };
        // SAFETY: each case that gets here had a free entry.
        let call = unsafe { state.entries.put(request, CallState::Done) };
        state.entries.header(call).written = Written::default();
        if let Some(list) = list {
            state.entries.push(list, call);
            state.held_count += 1;
        } else if let Ok(id) = submitted {
            state.entries.header(call).state = CallState::Polled;
            state.queue.set_token(id, call.to_token());
        }
        Ok(())
    }

    /// Submits the backlog as far as descriptors allow, and kicks. A request that the queue rejects for any
    /// other reason completes with no status.
    fn flush_backlog(&mut self) {
        let state = &mut *self.0;
        while let Some(call) = state.backlog.first() {
            // SAFETY: the backlog holds `R`s that the device does not.
            let submitted =
                state.queue.submit(unsafe { state.entries.request(call).cast::<R>().as_mut() });
            if let Err(Error::QueueFull | Error::Broken(_)) = submitted {
                return;
            }
            state.entries.pop(&mut state.backlog);
            if let Ok(id) = submitted {
                state.entries.header(call).state = CallState::Polled;
                state.queue.set_token(id, call.to_token());
                state.held_count -= 1;
                state.queue.kick();
            } else {
                state.entries.header(call).written = Written::UNANSWERED;
                state.entries.push(&mut state.parked, call);
            }
        }
    }

    #[inline(always)]
    pub(super) fn pop(mut self) -> Result<Option<Completion<R>>, Error> {
        if !self.is_plain() {
            return self.pop_beside_calls();
        }
        let Some(reaped) = self.0.queue.pop(R::HEADER_LEN != 0)? else { return Ok(None) };
        // SAFETY: every request in flight is a polled `R` with its entry's token, and this one is released.
        let request = unsafe {
            let call = CallId::from_token(reaped.token);
            // The queue is not broken here, so `read_used` must not panic inside `with_entries`.
            read_used(self.with_entries(|_, entries| entries.release(call)), self.0.queue.domain())
        };
        Ok(Some(Completion { request, written: reaped.written }))
    }

    #[inline(always)]
    pub(super) fn reap(
        mut self,
        limit: usize,
        mut each: impl FnMut(Completion<R>),
    ) -> Result<usize, Error> {
        if !self.is_plain() {
            return reap_one_by_one(limit, || self.pop_beside_calls(), each);
        }
        self.with_entries(
            #[inline(always)]
            |state, entries| {
                let domain = state.queue.domain();
                state.queue.reap(
                    limit,
                    R::HEADER_LEN != 0,
                    #[inline(always)]
                    |reaped| {
                        // SAFETY: as in `pop`.
                        let request =
                            unsafe { entries.take_used(CallId::from_token(reaped.token), domain) };
                        each(Completion { request, written: reaped.written });
                    },
                )
            },
        )
    }

    #[cold]
    #[inline(never)]
    fn pop_beside_calls(&mut self) -> Result<Option<Completion<R>>, Error> {
        let mut recorded = Ok(Some(()));
        while let Ok(Some(())) = recorded {
            recorded = self.0.try_record();
        }
        self.flush_backlog();
        let Some(call) = self.0.entries.pop(&mut self.0.parked) else {
            return recorded.map(|_| None);
        };
        self.0.held_count -= 1;
        // SAFETY: the list holds `R`s that the device has released.
        Ok(Some(unsafe { self.0.take_completion(call) }))
    }

    pub(super) fn arm(self) -> bool {
        let is_stalled = self.0.backlog.first().is_some() && self.0.queue.in_flight() == 0;
        self.0.parked.first().is_some() || is_stalled || self.0.queue.arm()
    }

    /// Releases the queue, and passes every polled request that the device does not hold to `each`.
    ///
    /// # Safety
    ///
    /// The state is dropped next, since its table is freed.
    pub(super) unsafe fn close(self, mut each: impl FnMut(R)) -> Result<(), Error> {
        let state = self.0;
        while let Some(call) = state.entries.pop(&mut state.parked) {
            // SAFETY: the list holds `R`s that the device has released.
            each(unsafe { state.take_completion(call) }.request);
        }
        while let Some(call) = state.entries.pop(&mut state.backlog) {
            // SAFETY: the list holds `R`s that were never submitted.
            each(unsafe { state.entries.take(call) });
        }
        let (table, is_released) = state.queue.release();
        // SAFETY: that is the count that the table was made with.
        for call in unsafe { Entries::ids(state.queue.shape.depth.entries() + 1) } {
            if table.is_some()
                && state.entries.has_request(call)
                && state.entries.header(call).state == CallState::Polled
            {
                // SAFETY: `release` returned the table, so the device holds none of its requests.
                each(unsafe { state.take_completion(call) }.request);
            }
        }
        if is_released { Ok(()) } else { Err(Error::ResetTimedOut) }
    }
}

/// A `reap` in terms of `pop`. An error that follows completions ends the batch, and recurs at the next call.
#[inline(always)]
pub(crate) fn reap_one_by_one<T>(
    limit: usize,
    mut pop: impl FnMut() -> Result<Option<T>, Error>,
    mut each: impl FnMut(T),
) -> Result<usize, Error> {
    for count in 0..limit {
        match pop() {
            Ok(Some(completion)) => each(completion),
            Err(error) if count == 0 => return Err(error),
            _ => return Ok(count),
        }
    }
    Ok(limit)
}
