//! `async` calls, from any number of tasks.

use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{Context, Poll, Waker};
use core::{fmt, mem};

use spin::mutex::SpinMutex;

use super::entries::{CallId, Garbage};
use super::pipeline::fill_slot;
use super::staging::AllocPolicy;
use super::state::{CallList, ExchangeState};
use crate::Error;
use crate::device::Device;
use crate::mem::{AtomicAccess, MemoryAccess};
use crate::queue::ring::{Completion, Request};
use crate::wait::{WaitQueue, Waiter};

/// What the tasks on one exchange share. Only `async` calls take the lock; the others have `&mut`.
pub(super) struct SharedExchange<M: MemoryAccess> {
    pub(super) state: SpinMutex<ExchangeState<M>>,
    /// Tasks that wait for descriptors or memory, in order of arrival.
    pub(super) submitters: WaitQueue,
    /// Tasks that wait for a completion. The first is the one that the interrupt wakes.
    pub(super) pollers: WaitQueue,
    pub(super) device: Device,
}

impl<M: MemoryAccess> SharedExchange<M> {
    /// Delivers the completions in the ring. `own` is the call that this task waits for, or `None` if it is
    /// the first submitter; either way it need not wake itself.
    fn collect(&self, own: Option<CallId>) -> Result<(), Error> {
        let mut state = self.state.lock();
        // Other tasks may keep submitting, so the loop takes only what is in flight now.
        for _ in 0..state.queue.in_flight() {
            let Some(reaped) = state.queue.pop_shared()? else { break };
            let call = state.record(reaped);
            let waker = state.entries.header(call).waker.take();
            drop(state);
            waker.filter(|_| Some(call) != own).into_iter().for_each(Waker::wake);
            if own.is_some() {
                self.submitters.wake_one();
            }
            state = self.state.lock();
        }
        while let Some((call, garbage)) = state.take_deferred() {
            drop(state);
            self.dispose(call, Some(garbage));
            state = self.state.lock();
        }
        Ok(())
    }

    /// Drops an abandoned request, which can run the user's code, with no lock held.
    fn dispose(&self, call: CallId, garbage: Option<Garbage>) {
        if let Some(garbage) = garbage {
            drop(garbage);
            self.state.lock().free(call);
            self.submitters.wake_one();
        }
    }

    /// As [`wait::poll`](crate::wait::poll), among other tasks.
    fn poll<T>(
        &self,
        own: Option<CallId>,
        poller: Pin<&Waiter<'_>>,
        context: &Context<'_>,
        mut attempt: impl FnMut() -> Result<Option<T>, Error>,
    ) -> Poll<Result<T, Error>> {
        for _ in 0..2 {
            let collected = self.collect(own);
            if let Some(value) = attempt()? {
                return Poll::Ready(Ok(value));
            }
            // Under one lock, so that the first poller is the task that the interrupt wakes.
            let mut state = self.state.lock();
            poller.promote(context.waker());
            self.device.register(state.queue.shape.index, context.waker());
            state.queue.kick();
            drop(state);
            collected?;
            self.device.idle();
            self.device.check_cached_status()?;
            self.device.check_interrupts()?;
            if !self.state.lock().queue.arm() {
                return Poll::Pending;
            }
        }
        // Completions keep arriving for other requests. Let other tasks run.
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

/// As a [`Pipeline`](super::Pipeline), on any executor, beside the calls of other tasks.
///
/// Those that run out of memory retry when this one is dropped, or next waits to start a call. So free or
/// recycle a completion's buffers before then.
pub struct AsyncPipeline<'a, T: Request, R, M: MemoryAccess = AtomicAccess> {
    shared: &'a SharedExchange<M>,
    calls: CallList<T, R>,
    /// It is counted in `ExchangeState::active_count`.
    is_active: bool,
}

impl<'a, T: Request, R, M: MemoryAccess> AsyncPipeline<'a, T, R, M> {
    pub(super) fn new(shared: &'a SharedExchange<M>, calls: CallList<T, R>) -> Self {
        Self { shared, calls, is_active: false }
    }

    /// As [`Pipeline::start`](super::Pipeline::start). Tasks that wait are served in order of arrival.
    pub async fn start(
        &mut self,
        prepare: impl FnMut(AllocPolicy) -> Result<T, Error>,
    ) -> Result<bool, Error> {
        self.start_from(&mut None, prepare).await
    }

    /// As `Pipeline::start_from`.
    pub(super) async fn start_from(
        &mut self,
        slot: &mut Option<T>,
        mut prepare: impl FnMut(AllocPolicy) -> Result<T, Error>,
    ) -> Result<bool, Error> {
        let shared = self.shared;
        if !self.calls.is_empty() {
            if !shared.submitters.is_empty() {
                return Ok(false);
            }
            fill_slot(slot, &mut prepare, (AllocPolicy::Full, true))?;
            return shared.state.lock().start(&mut self.calls, slot);
        }
        self.deactivate();
        let (submitter, poller) = (pin!(shared.submitters.waiter()), pin!(shared.pollers.waiter()));
        poll_fn(|context| {
            if !submitter.as_ref().enqueue(context.waker()) {
                return Poll::Pending;
            }
            shared.poll(None, poller.as_ref(), context, || {
                let policy = shared.state.lock().alloc_policy(true);
                // A request's data is copied outside the lock.
                fill_slot(slot, &mut prepare, policy)?;
                let mut state = shared.state.lock();
                self.is_active = state.start(&mut self.calls, slot)?;
                state.active_count += usize::from(self.is_active);
                Ok(self.is_active.then_some(true))
            })
        })
        .await
    }

    /// As [`Pipeline::kick`](super::Pipeline::kick).
    pub fn kick(&mut self) {
        let kick = self.shared.state.lock().queue.prepare_kick();
        kick.into_iter().for_each(|kick| self.shared.device.ring(kick));
    }

    /// As [`Pipeline::finish`](super::Pipeline::finish).
    pub async fn finish(&mut self) -> Result<Option<Completion<T>>, Error> {
        let (shared, Some(call)) = (self.shared, self.calls.0.first()) else { return Ok(None) };
        self.kick();
        let poller = pin!(shared.pollers.waiter());
        let completion = poll_fn(|context| {
            shared.poll(Some(call), poller.as_ref(), context, || {
                let mut state = shared.state.lock();
                if state.is_done(call) {
                    return Ok(state.pop_done(&mut self.calls));
                }
                let _replaced = state.entries.header(call).waker.replace(context.waker().clone());
                drop(state);
                Ok(None)
            })
        })
        .await?;
        // Its entry is free now.
        shared.submitters.wake_one();
        Ok(Some(completion))
    }

    fn deactivate(&mut self) {
        if mem::take(&mut self.is_active) {
            self.shared.state.lock().active_count -= 1;
            self.shared.submitters.wake_one();
        }
    }
}

impl<T: Request, R, M: MemoryAccess> Drop for AsyncPipeline<'_, T, R, M> {
    fn drop(&mut self) {
        while let Some(call) = self.calls.0.first() {
            let mut state = self.shared.state.lock();
            state.entries.pop(&mut self.calls.0);
            let (_waker, garbage) = (state.entries.header(call).waker.take(), state.abandon(call));
            drop(state);
            self.shared.dispose(call, garbage);
        }
        self.deactivate();
    }
}

impl<T: Request, R, M: MemoryAccess> fmt::Debug for AsyncPipeline<'_, T, R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncPipeline").finish_non_exhaustive()
    }
}
