//! The public interface of a device-side queue.

use std::{fmt, mem};

use virtq::mem::{AtomicAccess, MemoryAccess};
use virtq::wire::{Features, QueueAreas, QueueIndex, QueueSize};

use super::batch::QueueCore;
use super::chain::Chain;
use super::completion::{HeldCompletion, Outcome};
use super::ops::RingOps;
use super::packed::Packed;
use super::split::Split;
use super::translation::{RingView, TranslationCache};
use crate::Violation;
use crate::memory::GuestMemory;

/// The device's side of one virtqueue, in whichever ring format was negotiated.
///
/// ```
/// use virtq::wire::{DeviceAddress, Features, QueueIndex, QueueSize, RingFormat, RingLayout};
/// use virtq_emu::memory::GuestMemory;
/// use virtq_emu::queue::{Outcome, Queue};
///
/// let (base, size) = (DeviceAddress::new(0), QueueSize::new(8).unwrap());
/// let areas = RingLayout::modern(RingFormat::Split, size).to_areas(base, size);
/// let memory = GuestMemory::new(&[(base, 4096)])?;
/// let mut queue = Queue::new(memory, QueueIndex(0), &areas, Features::VERSION_1)?;
///
/// // The driver sets the available index to 9, in a queue of 8.
/// queue.memory().write(areas.driver.offset(2), &[9, 0])?;
/// let violation = queue.serve(8, |_| Ok(Outcome::Done)).unwrap_err();
/// assert_eq!(violation.rule().id, "split.avail-idx");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Queue<D = AtomicAccess> {
    pub(super) ring: Ring<D>,
    pub(super) core: QueueCore,
}

pub(super) enum Ring<D> {
    Split(Split<D>),
    Packed(Packed<D>),
}

/// Selects the ring format once, and compiles `$body` for each.
macro_rules! dispatch {
    ($ring:expr, $name:ident => $body:expr) => {
        match $ring {
            Ring::Split($name) => $body,
            Ring::Packed($name) => $body,
        }
    };
}

pub(super) use dispatch;

impl Queue {
    /// Opens the ring that a driver has set up, after validating the size of `areas`, and their
    /// alignment and location in `memory`.
    pub fn new(
        memory: GuestMemory,
        index: QueueIndex,
        areas: &QueueAreas,
        features: Features,
    ) -> Result<Self, Violation> {
        Self::with_memory_access(memory, index, areas, features)
    }
}

impl<D: MemoryAccess> Queue<D> {
    /// As [`Queue::new`], with every access going through `D`: for model checkers and audits.
    pub fn with_memory_access(
        memory: GuestMemory,
        index: QueueIndex,
        areas: &QueueAreas,
        features: Features,
    ) -> Result<Self, Violation> {
        let (cache, view) = TranslationCache::new(memory, areas, features)
            .map_err(|violation| violation.in_queue(index))?;
        let ring = match view {
            RingView::Split(ring) => Ring::Split(Split::new(ring)),
            RingView::Packed(ring) => Ring::Packed(Packed::new(ring)),
        };
        Ok(Self { ring, core: QueueCore::new(index, cache) })
    }

    /// Passes up to `limit` chains to `handler`, completes them as one batch, and returns their
    /// number.
    ///
    /// A violation, from the ring or from `handler`, breaks the queue: the chains before it are
    /// completed, and every later call returns the same error.
    ///
    /// # Panics
    ///
    /// If an earlier call's `handler` panicked.
    #[inline(always)]
    pub fn serve(
        &mut self,
        limit: usize,
        mut handler: impl FnMut(&mut Chain<'_, D>) -> Result<Outcome, Violation>,
    ) -> Result<usize, Violation> {
        dispatch!(&mut self.ring, ring => self.core.serve(ring, limit, &mut handler))
    }

    /// Makes [`serve`](Self::serve) hold every later completion, for
    /// [`release_completions`](Self::release_completions) to publish later or in another order.
    pub fn hold_completions(&mut self) {
        self.core.hold_completions();
    }

    /// The held completions, oldest first. They may be reordered, unless `IN_ORDER` was negotiated.
    #[inline]
    pub fn held_completions(&mut self) -> &mut [HeldCompletion] {
        &mut self.core.in_flight.held
    }

    /// Publishes the first `count` held completions, or all of them if there are fewer.
    pub fn release_completions(&mut self, count: usize) {
        dispatch!(&mut self.ring, ring => self.core.release_completions(ring, count));
    }

    /// Removes the held completions, which this queue then never publishes.
    pub(crate) fn take_held_completions(&mut self) -> Vec<HeldCompletion> {
        mem::take(&mut self.core.in_flight.held)
    }

    /// Publishes `completions` that were [taken](Self::take_held_completions) from an earlier queue.
    /// The used cursor then passes the available one, so the queue must never be served again.
    pub(crate) fn publish_stale_completions(&mut self, completions: Vec<HeldCompletion>) {
        let count = completions.len();
        self.core.in_flight.held.splice(..0, completions);
        self.release_completions(count);
    }

    /// Returns whether the driver asked for an interrupt for a completion since the last call.
    #[inline]
    pub fn needs_interrupt(&mut self) -> bool {
        dispatch!(&mut self.ring, ring => ring.needs_interrupt())
    }

    /// Requests a kick for the next chain. Returns `true` if one is available already, for which no
    /// kick may come.
    #[must_use = "sleeping when this is true loses a request"]
    pub fn arm(&mut self) -> bool {
        let is_available = dispatch!(&mut self.ring, ring => ring.arm());
        self.mark_event_dirty();
        is_available
    }

    /// Suppresses kicks.
    pub fn disarm(&mut self) {
        dispatch!(&mut self.ring, ring => ring.disarm());
        self.mark_event_dirty();
    }

    #[inline(always)]
    pub(super) fn mark_event_dirty(&self) {
        if self.memory().has_dirty_bitmap() {
            dispatch!(&self.ring, ring => ring.mark_event_dirty(&self.core.cache));
        }
    }

    /// Takes the violations that did not stop the queue, because real devices tolerate them.
    pub fn take_notes(&mut self) -> Vec<Violation> {
        self.core.in_flight.notes.take()
    }

    /// The number of ring entries.
    pub fn size(&self) -> QueueSize {
        self.core.cache.size
    }

    /// The guest's memory.
    pub fn memory(&self) -> &GuestMemory {
        &self.core.cache.memory
    }
}

impl<D> fmt::Debug for Queue<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let QueueCore { in_flight, cache, .. } = &self.core;
        f.debug_struct("Queue")
            .field("index", &in_flight.queue)
            .field("size", &cache.size)
            .field("features", &cache.features)
            .finish_non_exhaustive()
    }
}
