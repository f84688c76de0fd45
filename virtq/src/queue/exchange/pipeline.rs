//! Blocking calls, several of which can be in flight.

use core::{fmt, mem};

use super::entries::IndexList;
use super::staging::AllocPolicy;
use super::state::{CallList, ExchangeState};
use crate::Error;
use crate::mem::{AtomicAccess, MemoryAccess};
use crate::queue::ring::{Completion, Request};
use crate::wait::Wait;

/// A sequence of blocking calls with requests of type `T`, on an [`Exchange`](super::Exchange) of `R`s. They
/// finish in the order that they were started. Dropping it abandons those that are unfinished.
///
/// ```
/// use virtq::queue::{Exchange, Header, StagingPool, Status, Writable};
/// use virtq::wire::{Le64, QueueIndex, blk};
/// # use virtq::device::{Needs, Setup};
/// # use virtq::{DeviceType, Features, Options, Spin};
/// # let machine = virtq_emu::Machine::new();
/// # let disk = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(4096));
/// # let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
/// # let mut setup = Setup::new(disk.transport(), machine.platform(), needs, Options::new())?;
///
/// let mut requests: Exchange<(Header<blk::Header>, Status)> = Exchange::new(&mut setup, QueueIndex(0))?;
/// let staging = StagingPool::new(&mut setup, 512)?;
/// setup.finish()?;
///
/// let read = |sector| Header(blk::Header { sector: Le64::new(sector), ..Default::default() });
/// let (mut pipeline, mut sector, mut data) = (requests.pipeline(), 0, Vec::new());
/// loop {
///     let prepare = |_| Ok((read(sector), Writable(staging.take(512, 512)?), Status));
///     if sector < 8 && pipeline.start(prepare, Spin)? {
///         sector += 1;
///     } else if let Some(done) = pipeline.finish(Spin)? {
///         let (_, Writable(buffer), _) = done.request;
///         data.extend_from_slice(&buffer);
///         staging.put(buffer);
///     } else {
///         break;
///     }
/// }
/// assert_eq!(data.len(), 4096);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Pipeline<'a, T: Request, R, M: MemoryAccess = AtomicAccess> {
    state: &'a mut ExchangeState<M>,
    calls: CallList<T, R>,
}

/// Fills an empty `slot` from `prepare`. It stays empty if memory is short and the caller `can_wait`.
#[inline(always)]
pub(super) fn fill_slot<T>(
    slot: &mut Option<T>,
    prepare: &mut impl FnMut(AllocPolicy) -> Result<T, Error>,
    (policy, can_wait): (AllocPolicy, bool),
) -> Result<(), Error> {
    if slot.is_none() {
        match prepare(policy) {
            // The slot is empty, so there is nothing to drop.
            Ok(request) => mem::forget(slot.replace(request)),
            Err(Error::OutOfMemory { .. }) if can_wait => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl<'a, T: Request, R, M: MemoryAccess> Pipeline<'a, T, R, M> {
    #[inline(always)]
    pub(super) fn new(state: &'a mut ExchangeState<M>, calls: CallList<T, R>) -> Self {
        Self { state, calls }
    }

    /// Starts the request that `prepare` returns. Its argument tells whether to accept a shorter buffer: with
    /// [`StagingPool::take`](super::StagingPool::take), `Full` means a `min_len` equal to `len`.
    ///
    /// If the queue is full or `prepare` runs out of memory, an empty pipeline waits for other requests to
    /// complete. Any other returns `false`, and the caller should [`finish`](Self::finish) a call first.
    #[inline(always)]
    pub fn start(
        &mut self,
        mut prepare: impl FnMut(AllocPolicy) -> Result<T, Error>,
        mut wait: impl Wait,
    ) -> Result<bool, Error> {
        if self.state.abandoned_count != 0 {
            self.state.collect()?;
        }
        let (is_empty, slot) = (self.calls.is_empty(), &mut None);
        loop {
            fill_slot(slot, &mut prepare, self.state.alloc_policy(is_empty))?;
            let is_started = self.state.start(&mut self.calls, slot)?;
            if is_started || !is_empty {
                return Ok(is_started);
            }
            self.state.wait_for_any(&mut wait)?;
        }
    }

    /// Notifies the device of the calls that have been started. [`finish`](Self::finish) does so too.
    #[inline]
    pub fn kick(&mut self) {
        self.state.queue.kick();
    }

    /// Waits for the oldest call, and returns its completion. `None` means that there are no calls.
    #[inline(always)]
    pub fn finish(&mut self, mut wait: impl Wait) -> Result<Option<Completion<T>>, Error> {
        let Some(call) = self.calls.0.first() else { return Ok(None) };
        self.state.wait_for(call, &mut wait)?;
        Ok(self.state.pop_done(&mut self.calls))
    }
}

impl<T: Request, R, M: MemoryAccess> Drop for Pipeline<'_, T, R, M> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn abandon_all<M: MemoryAccess>(state: &mut ExchangeState<M>, mut calls: IndexList) {
            while let Some(call) = state.entries.pop(&mut calls) {
                if let Some(garbage) = state.abandon(call) {
                    drop(garbage);
                    state.free(call);
                }
            }
        }
        if !self.calls.is_empty() {
            abandon_all(self.state, mem::replace(&mut self.calls.0, IndexList::EMPTY));
        }
    }
}

impl<T: Request, R, M: MemoryAccess> fmt::Debug for Pipeline<'_, T, R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline").finish_non_exhaustive()
    }
}
