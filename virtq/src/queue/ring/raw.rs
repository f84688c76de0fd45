//! A queue with no request type, whose code every driver shares.

use core::hint::cold_path;
use core::mem::ManuallyDrop;

use super::any::{AnyRing, specialize};
use super::cached::BATCH;
use super::descriptors::{DescriptorMemory, Id};
use super::ops::RingOps;
use super::request::Describe;
use super::state::{QueueState, Reaped};
use super::submission::{Submission, Variant};
use crate::device::{Device, Kick, QueueMemory};
use crate::dma::{Domain, PlatformBox};
use crate::mem::MemoryAccess;
use crate::transport::Doorbell;
use crate::wire::{Features, Notification, QueueIndex, QueueSize};
use crate::{Error, SubmitError};

/// It knows requests only by id. Its owner keeps each alive until that id is reaped, or the queue is
/// released.
pub(in crate::queue) struct RawQueue<M: MemoryAccess> {
    pub(super) ring: AnyRing<M>,
    pub(super) state: QueueState<M>,
    pub(super) doorbell: Doorbell,
    pub(in crate::queue) device: Device,
    pub(in crate::queue) shape: QueueShape,
    pub(super) descriptor_memory: DescriptorMemory,
    /// `None` once the queue has been released.
    pub(super) memory: ManuallyDrop<Option<PlatformBox<QueueMemory>>>,
    pub(super) is_enabled: bool,
    /// Its requests can be dropped on any thread.
    pub(super) can_defer_free: bool,
}

/// What is fixed when a queue is made.
#[derive(Clone, Copy)]
pub(in crate::queue) struct QueueShape {
    pub(in crate::queue) index: QueueIndex,
    pub(super) ring_size: QueueSize,
    /// The number of descriptors that the driver uses.
    pub(in crate::queue) depth: QueueSize,
    pub(super) table_len: u16,
    pub(super) header_stride: usize,
}

impl<M: MemoryAccess> RawQueue<M> {
    #[inline(always)]
    pub(in crate::queue) fn submit(&mut self, request: &mut impl Describe) -> Result<Id, Error> {
        if self.state.is_broken {
            cold_path();
            return Err(self.state.fault.into());
        }
        specialize!(&mut self.ring, ring => {
            let mut submission = Submission::<_, _, false>::begin(ring, &mut self.state, Variant::General);
            let id = submission.add(request);
            submission.end();
            id.map_err(Error::from)
        })
    }

    /// Sets what [`Reaped::token`] returns for a request that has just been submitted.
    #[inline(always)]
    pub(in crate::queue) fn set_token(&mut self, id: Id, token: u16) {
        *self.state.descriptors.token(id) = token;
    }

    /// Submits requests until they run out or one is rejected, and passes each to `store` with its id and token.
    #[inline(always)]
    pub(in crate::queue) fn submit_all<R: Describe>(
        &mut self,
        requests: &mut impl Iterator<Item = R>,
        store: impl FnMut(Id, &mut u16, R),
    ) -> Result<usize, SubmitError<R>> {
        let state = &mut self.state;
        if state.is_broken {
            cold_path();
            let error = state.fault.into();
            return requests.next().map_or(Ok(0), |request| Err(SubmitError { request, error }));
        }
        if cfg!(optimize_for_size) || !state.domain.is_coherent() {
            cold_path();
            return submit_batch(&mut self.ring, state, Variant::General, requests, store);
        }
        specialize!(&mut self.ring, ring => match state.areas.table_len {
            0 => submit_batch(ring, state, Variant::Direct, requests, store),
            _ => submit_batch(ring, state, Variant::Coherent, requests, store),
        })
    }

    /// Takes the next completion, if there is one.
    #[inline(always)]
    pub(in crate::queue) fn pop(&mut self, has_status: bool) -> Result<Option<Reaped>, Error> {
        if cfg!(optimize_for_size) || self.state.in_order {
            // Taking the result apart keeps it out of memory on the other path.
            let Some(Reaped { id, token, written }) = self.pop_shared()? else { return Ok(None) };
            return Ok(Some(Reaped { id, token, written }));
        }
        self.pop_inline(has_status)
    }

    /// As `pop`, in one copy for all callers that are not on a hot path.
    #[inline(never)]
    pub(in crate::queue) fn pop_shared(&mut self) -> Result<Option<Reaped>, Error> {
        self.pop_inline(true)
    }

    #[inline(always)]
    fn pop_inline(&mut self, has_status: bool) -> Result<Option<Reaped>, Error> {
        let mut popped = None;
        self.reap_with::<false>(1, has_status, |reaped| popped = Some(reaped))?;
        Ok(popped)
    }

    #[inline(always)]
    pub(in crate::queue) fn reap(
        &mut self,
        limit: usize,
        has_status: bool,
        each: impl FnMut(Reaped),
    ) -> Result<usize, Error> {
        self.reap_with::<BATCH>(limit, has_status, each)
    }

    #[inline(always)]
    fn reap_with<const IS_BATCH: bool>(
        &mut self,
        limit: usize,
        has_status: bool,
        each: impl FnMut(Reaped),
    ) -> Result<usize, Error> {
        let (in_order, state) = (self.state.in_order, &mut self.state);
        let count = specialize!(&mut self.ring, ring => match in_order {
            _ if cfg!(optimize_for_size) => state.reap::<IS_BATCH>(ring, limit, in_order, has_status, each),
            true => state.reap::<IS_BATCH>(ring, limit, true, has_status, each),
            false => state.reap::<IS_BATCH>(ring, limit, false, has_status, each),
        });
        count.ok_or_else(|| state.fault.into())
    }

    /// Passes a kick to `notify`, if the device needs one.
    #[inline(always)]
    fn with_kick<T>(&mut self, notify: impl Fn(&Device, Kick) -> T) -> Option<T> {
        if !self.device.is_running() || !self.ring.needs_kick() {
            return None;
        }
        let kick = |next_off_wrap| Kick {
            doorbell: self.doorbell,
            notification: Notification { queue: self.shape.index, next_off_wrap },
        };
        // Separate calls keep the usual notification in registers.
        if self.device.features().contains(Features::NOTIFICATION_DATA) {
            cold_path();
            return Some(notify(&self.device, kick(Some(self.ring.next_available()))));
        }
        Some(notify(&self.device, kick(None)))
    }

    #[inline(always)]
    pub(in crate::queue) fn prepare_kick(&mut self) -> Option<Kick> {
        self.with_kick(|_, kick| kick)
    }

    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub(in crate::queue) fn kick(&mut self) {
        self.with_kick(Device::ring);
    }

    pub(in crate::queue) fn disarm(&mut self) {
        self.ring.disarm();
    }

    #[inline(always)]
    pub(in crate::queue) fn in_flight(&self) -> usize {
        self.state.in_flight
    }

    #[inline(always)]
    pub(in crate::queue) fn domain(&self) -> Domain {
        self.state.domain
    }

    #[inline(always)]
    pub(in crate::queue) fn can_pop(&mut self) -> bool {
        let state = &self.state;
        state.is_broken
            || state.batch_end.is_some()
            || specialize!(&mut self.ring, ring => match ring.count_used(state.in_flight, 1) {
                Ok(count) => count != 0 && ring.peek_used().is_some(),
                Err(_) => true,
            })
    }

    pub(in crate::queue) fn arm(&mut self) -> bool {
        self.state.is_broken || self.state.batch_end.is_some() || self.ring.arm()
    }

    /// Kicks, and passes completions to `each` until none is in flight. It returns `false` if the queue or
    /// the device fails, or if the device stops making progress.
    #[inline(never)]
    pub(super) fn drain(&mut self, each: &mut dyn FnMut(Id)) -> bool {
        self.kick();
        let device = self.device.clone();
        while self.state.in_flight != 0 {
            let mut popped = Ok(None);
            device.poll_until(&mut || {
                popped = self.pop_shared();
                !matches!(popped, Ok(None))
            });
            let Ok(Some(Reaped { id, .. })) = popped else { return false };
            each(id);
        }
        true
    }
}

#[inline(always)]
fn submit_batch<R: Describe, M: MemoryAccess>(
    ring: &mut impl RingOps<M>,
    state: &mut QueueState<M>,
    variant: Variant,
    requests: &mut impl Iterator<Item = R>,
    mut store: impl FnMut(Id, &mut u16, R),
) -> Result<usize, SubmitError<R>> {
    let mut submission = Submission::<_, _, BATCH>::begin(ring, state, variant);
    submission.prefetch(requests.size_hint().0);
    let rejected = loop {
        let Some(mut request) = requests.next() else { break None };
        match submission.add(&mut request) {
            Ok(id) => store(id, submission.token(id), request),
            Err(rejection) => {
                cold_path();
                break Some((request, rejection));
            }
        }
    };
    let count = submission.end();
    match rejected {
        None => Ok(count),
        Some((request, rejection)) => Err(SubmitError { request, error: rejection.into() }),
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture::{create_queue, write_used_ids};
    use crate::RingError;
    use crate::queue::Status;

    /// A build for size reaps batches with `IS_BATCH` false.
    #[test]
    fn an_invalid_id_after_a_completion_is_reported_by_the_next_reap() {
        let mut queue = create_queue();
        let ids = [(); 2].map(|()| queue.submit(&mut Status).unwrap());
        write_used_ids(&queue, &[ids[0].get() as u32, 99]);
        assert_eq!(queue.reap_with::<false>(2, true, drop), Ok(1));
        assert_eq!(queue.in_flight(), 1);
        let expected = Err(RingError::InvalidUsedId(99).into());
        assert_eq!(queue.reap_with::<false>(2, true, drop), expected);
    }
}
