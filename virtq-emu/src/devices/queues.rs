//! A device's view of its queues.

use std::fmt::Debug;

use virtq::mem::PrefetchKind;
use virtq::wire::{Features, QueueIndex};

use super::active_queue::{ActiveQueue, Handler};
use super::receipt::ChainCounts;
use crate::memory::GuestMemory;
use crate::queue::{Capacity, Chain, Outcome};
use crate::rules::Violation;

/// The maximum number of chains in one batch. Completing a batch lets the driver refill the ring while
/// the device works on the next.
const BATCH_SIZE: usize = 32;

/// Intercepts a device model's requests, to handle them as a real monitor does.
pub(crate) trait QueueFilter: Debug {
    /// Whether the device may take chains from `queue` now.
    fn is_queue_ready(
        &mut self,
        queue: QueueIndex,
        active_queue: &mut ActiveQueue,
    ) -> Result<bool, Violation>;

    /// Serves one chain, with or without the device's `handler`.
    fn serve_chain(
        &mut self,
        queue: QueueIndex,
        features: Features,
        chain: &mut Chain<'_>,
        handler: &mut Handler<'_>,
    ) -> Result<Outcome, Violation>;
}

/// The queues of a [`Device`](super::Device), for one call of `serve`.
#[derive(Debug)]
pub struct Queues<'a> {
    pub(crate) active_queues: &'a mut [Option<ActiveQueue>],
    /// For requests that name memory outside their chains. It is not public, since it could lead a
    /// safe device to write anywhere.
    pub(crate) memory: &'a GuestMemory,
    pub(crate) features: Features,
    pub(crate) request_count: &'a mut u64,
    pub(crate) is_config_stale: bool,
    pub(crate) filter: Option<&'a mut dyn QueueFilter>,
}

impl Queues<'_> {
    /// The features that the driver accepted.
    pub fn features(&self) -> Features {
        self.features
    }

    /// Whether the driver has enabled this queue.
    pub fn is_enabled(&self, queue: QueueIndex) -> bool {
        matches!(self.active_queues.get(usize::from(queue.0)), Some(Some(_)))
    }

    /// Whether a monitor preset handles each request before the device does.
    pub(crate) fn has_filter(&self) -> bool {
        self.filter.is_some()
    }

    /// As [`ActiveQueue::count_chains`].
    pub(crate) fn count_chains(&mut self, queue: QueueIndex) -> Option<ChainCounts> {
        self.active_queues.get_mut(usize::from(queue.0))?.as_mut()?.count_chains()
    }

    /// Publishes a configuration change that one of the driver's requests made, with no interrupt.
    pub fn update_config(&mut self) {
        self.is_config_stale = true;
    }

    /// As [`Queue::peek_capacity`](crate::queue::Queue::peek_capacity). After [`Capacity::Pending`], the
    /// device is polled when the driver makes more chains available.
    pub fn peek_capacity(&mut self, queue: QueueIndex, len: u64) -> Result<Capacity, Violation> {
        let Some(Some(active_queue)) = self.active_queues.get_mut(usize::from(queue.0)) else {
            return Ok(Capacity::Pending);
        };
        if let Some(filter) = &mut self.filter
            && !filter.is_queue_ready(queue, active_queue)?
        {
            return Ok(Capacity::Pending);
        }
        active_queue.peek_capacity(len)
    }

    /// The writable bytes that the last [`peek_capacity`](Self::peek_capacity) counted.
    pub(crate) fn peeked_len(&self, queue: QueueIndex) -> u64 {
        let queue = self.active_queues.get(usize::from(queue.0)).and_then(Option::as_ref);
        queue.map_or(0, |active_queue| active_queue.queue.peeked_bytes())
    }

    /// Prefetches the first `len` bytes of each of up to `limit` chains, and returns their number.
    pub(crate) fn prefetch_buffers(
        &mut self,
        queue: QueueIndex,
        limit: usize,
        len: usize,
        kind: PrefetchKind,
    ) -> usize {
        let queue = self.active_queues.get_mut(usize::from(queue.0)).and_then(Option::as_mut);
        queue.map_or(0, |queue| queue.prefetch_buffers(limit, len, kind))
    }

    /// Serves a batch of chains, as [`Queue::serve`](crate::queue::Queue::serve) does. It does nothing for
    /// a queue that is not enabled, or has not been kicked.
    #[inline]
    pub fn serve(
        &mut self,
        queue: QueueIndex,
        handler: impl FnMut(&mut Chain<'_>) -> Result<Outcome, Violation>,
    ) -> Result<(), Violation> {
        self.serve_up_to(queue, BATCH_SIZE, handler)
    }

    /// As [`serve`](Self::serve), for a batch of up to `limit` chains.
    #[inline]
    pub fn serve_up_to(
        &mut self,
        queue: QueueIndex,
        limit: usize,
        mut handler: impl FnMut(&mut Chain<'_>) -> Result<Outcome, Violation>,
    ) -> Result<(), Violation> {
        if let Some(Some(active_queue)) = self.active_queues.get_mut(usize::from(queue.0)) {
            *self.request_count += match &mut self.filter {
                None => active_queue.serve(limit, handler)?,
                Some(filter) => serve_filtered(
                    *filter,
                    queue,
                    active_queue,
                    self.features,
                    limit,
                    &mut handler,
                )?,
            } as u64;
        }
        Ok(())
    }
}

#[cold]
fn serve_filtered(
    filter: &mut dyn QueueFilter,
    queue: QueueIndex,
    active_queue: &mut ActiveQueue,
    features: Features,
    limit: usize,
    handler: &mut Handler<'_>,
) -> Result<usize, Violation> {
    if !filter.is_queue_ready(queue, active_queue)? {
        return Ok(0);
    }
    active_queue.serve(limit, |chain| filter.serve_chain(queue, features, chain, handler))
}
