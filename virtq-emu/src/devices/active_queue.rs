//! A queue that the driver has enabled: its ring, its checker, and whether it is being polled.

use virtq::mem::PrefetchKind;
use virtq::wire::{Features, QueueAreas, QueueIndex};

use super::receipt::ChainCounts;
use super::stall::StallDetector;
use crate::memory::GuestMemory;
#[cfg(vhost_user)]
use crate::queue::Base;
#[cfg(vhost_user)]
use crate::queue::check::History;
use crate::queue::check::{Observer, RingChecker, RingReader, draw_ring, hints};
use crate::queue::{Capacity, Chain, Cursor, Outcome, Queue};
use crate::rules::{Log, Violation};
use crate::trace::{Marker, QueueTracer, RequestLens};

pub(crate) type Handler<'a> = dyn FnMut(&mut Chain<'_>) -> Result<Outcome, Violation> + 'a;

/// When a served chain's used entry is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CompletionMode {
    Immediate,
    /// After the last request of its batch.
    EndOfBatch,
    /// In [`ActiveQueue::release_completions`].
    Held,
}

/// What outlives a queue that its front end stops, as it does to pause the guest.
#[cfg(vhost_user)]
#[derive(Debug)]
pub(crate) struct SuspendedQueue {
    stall_detector: StallDetector,
    history: History,
}

#[derive(Debug)]
pub(crate) struct ActiveQueue {
    pub(crate) queue: Queue,
    pub(crate) reader: RingReader,
    checker: Option<RingChecker>,
    pub(crate) stall_detector: StallDetector,
    index: QueueIndex,
    completion_mode: CompletionMode,
    /// The queue was kicked and has not been found empty since. No other queue is served, so that a
    /// missing kick is detected.
    is_polling: bool,
    /// The next kick to be delivered is in the history already.
    is_kick_recorded: bool,
    /// The device has peeked at the available chains, and needs more.
    awaits_capacity: bool,
    /// The device model returned [`Outcome::Later`] for the next chain.
    is_head_pending: bool,
    /// After an injected fault or a stale completion, the driver may have reclaimed any buffer, so the
    /// ring is left alone.
    pub(crate) is_halted: bool,
    /// As [`Device::is_stream`](super::Device::is_stream).
    pub(crate) is_stream: bool,
    /// The first chain that the fault injector has not processed, and its index among those held.
    pub(crate) newly_held: Option<(Cursor, usize)>,
}

impl ActiveQueue {
    /// # Safety
    ///
    /// The queue and `memory` are never used at the same time by two threads.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn new(
        memory: &GuestMemory,
        index: QueueIndex,
        areas: &QueueAreas,
        features: Features,
    ) -> Result<Self, Violation> {
        // SAFETY: the caller's guarantee.
        let (reader, memory) =
            unsafe { (RingReader::new(memory, areas, features)?, memory.alias()) };
        let queue = Queue::new(memory, index, areas, features)?;
        Ok(Self {
            stall_detector: StallDetector::new(queue.next_used()),
            queue,
            reader,
            checker: None,
            index,
            completion_mode: CompletionMode::Immediate,
            is_polling: false,
            is_kick_recorded: false,
            awaits_capacity: false,
            is_head_pending: false,
            is_halted: false,
            is_stream: false,
            newly_held: None,
        })
    }

    /// Call it before anything is served.
    pub(crate) fn enable_checker(&mut self) {
        self.checker = Some(RingChecker::new(&self.reader));
    }

    /// Call it before anything is served, on a queue with a checker.
    pub(crate) fn enable_tracer(&mut self, tracer: QueueTracer) {
        if let Some(checker) = &mut self.checker {
            checker.history.tracer = Some(Box::new(tracer));
        }
    }

    /// Adds `marker` to the history, if the queue has one.
    #[inline]
    pub(crate) fn record_marker(&mut self, marker: Marker) {
        self.checker.iter_mut().for_each(|checker| checker.history.record_marker(marker));
    }

    pub(crate) fn format_history(&self) -> Option<String> {
        self.checker.as_ref()?.history.format_entries()
    }

    pub(crate) fn disable_checker(&mut self) {
        self.checker.iter_mut().for_each(RingChecker::disable);
    }

    /// Continues a ring from `base`, before anything is served. Its kick may have come already.
    #[cfg(vhost_user)]
    pub(crate) fn resume(&mut self, base: Base, is_checked: bool, earlier: Option<SuspendedQueue>) {
        self.queue.resume(base);
        let (detector, history) =
            earlier.map(|earlier| (earlier.stall_detector, earlier.history)).unzip();
        self.stall_detector = StallDetector::resume(detector, self.queue.next_used());
        self.checker = is_checked.then(|| RingChecker::starting_at(self.queue.next_available()));
        if let (Some(checker), Some(history)) = (&mut self.checker, history) {
            checker.history = history;
        }
        self.start_polling();
    }

    /// Call it after [`suspend`](Self::suspend).
    #[cfg(vhost_user)]
    pub(crate) fn into_suspended(self) -> SuspendedQueue {
        let mut history = self.checker.map(|checker| checker.history).unwrap_or_default();
        history.tracer = None;
        SuspendedQueue { stall_detector: self.stall_detector, history }
    }

    /// Leaves the ring with no held completions, and with kicks enabled.
    #[cfg(vhost_user)]
    pub(crate) fn suspend(&mut self) -> Base {
        self.release_completions(usize::MAX);
        if !self.is_halted {
            // `resume` polls the ring without waiting for a kick.
            let _ = self.queue.arm();
        }
        self.queue.base()
    }

    /// Completes up to a ring of requests with nothing written, and returns whether there are more.
    #[cfg(vhost_user)]
    pub(crate) fn discard_requests(&mut self) -> Result<bool, Violation> {
        self.start_polling();
        self.serve(self.queue.size().entries(), |_| Ok(Outcome::Done))?;
        Ok(self.enable_notification())
    }

    /// Keeps every completion for [`release_completions`](Self::release_completions).
    pub(crate) fn hold_completions(&mut self) {
        self.completion_mode = CompletionMode::Held;
        self.queue.hold_completions();
    }

    /// Writes a batch's used entries only after its last request. A packed ring's overwrite the
    /// descriptors, which another process needs if this one is killed in the middle of the batch.
    #[cfg(vhost_user)]
    pub(crate) fn defer_completions(&mut self) {
        if self.completion_mode == CompletionMode::Immediate {
            self.completion_mode = CompletionMode::EndOfBatch;
            self.queue.hold_completions();
        }
    }

    pub(crate) fn has_held_completions(&mut self) -> bool {
        !self.is_halted && !self.queue.held_completions().is_empty()
    }

    /// Writes the used entries of up to `count` held completions.
    pub(crate) fn release_completions(&mut self, count: usize) {
        let Self { queue, reader, checker, is_halted: false, .. } = self else { return };
        if let Some(checker) = checker {
            for completion in queue.held_completions().iter().take(count) {
                checker.check_released(reader, completion.id());
            }
        }
        queue.release_completions(count);
        checker.iter_mut().for_each(|checker| checker.finish_batch(reader));
    }

    /// Checks the ring as it is during a kick.
    pub(crate) fn check_kick(&mut self, notification_data: u16) {
        if let Some(checker) = &mut self.checker {
            self.is_kick_recorded = true;
            checker.history.record_marker(Marker::Kick);
            checker.check_kick(&self.reader, notification_data);
        }
    }

    /// Counts the chains that the driver has made available. It needs the checker.
    pub(super) fn count_chains(&mut self) -> Option<ChainCounts> {
        let has_held_completions = self.has_held_completions();
        let checker = self.checker.as_mut().filter(|_| !self.is_halted)?;
        checker.check_available(&self.reader);
        Some(ChainCounts {
            available: checker.available_count,
            pending: checker.pending_count()? as u64,
            max_pending: checker.max_pending_count as u64,
            has_held_completions,
        })
    }

    /// Handles a kick that the transport delivers.
    pub(crate) fn handle_kick(&mut self) {
        if let Some(checker) = &mut self.checker
            && !std::mem::take(&mut self.is_kick_recorded)
        {
            checker.history.record_marker(Marker::Kick);
        }
        self.stall_detector.record_kick();
        self.start_polling();
    }

    fn start_polling(&mut self) {
        if !self.is_polling && !self.is_halted {
            self.is_polling = true;
            self.queue.disarm();
        }
    }

    /// Enables kicks if the ring is empty, and returns whether it has new requests after all.
    pub(crate) fn enable_notification(&mut self) -> bool {
        if self.awaits_capacity && !self.is_halted {
            return self.rearm_after_peek();
        }
        if self.is_head_pending {
            // The ring is not empty, and no new chain can be served before this one.
            return false;
        }
        self.is_polling = self.is_polling && !self.is_halted && self.queue.arm();
        if self.is_polling {
            self.queue.disarm();
        }
        self.is_polling
    }

    /// If the device needs more chains than it has peeked at, requests a kick for the next one. Returns
    /// whether that chain is available already, which makes the peek stale.
    pub(crate) fn rearm_after_peek(&mut self) -> bool {
        let is_available = self.awaits_capacity && !self.is_halted && self.queue.arm_after_peek();
        self.awaits_capacity &= !is_available;
        is_available
    }

    /// As [`Queue::peek_capacity`].
    pub(crate) fn peek_capacity(&mut self, len: u64) -> Result<Capacity, Violation> {
        if !self.is_polling || self.is_halted {
            return Ok(Capacity::Pending);
        }
        let capacity = self.queue.peek_capacity(len)?;
        self.awaits_capacity = capacity == Capacity::Pending && self.queue.has_peeked_chains();
        Ok(capacity)
    }

    /// As [`Queue::prefetch_buffers`], for a queue that may be served.
    pub(super) fn prefetch_buffers(
        &mut self,
        limit: usize,
        len: usize,
        kind: PrefetchKind,
    ) -> usize {
        if self.is_polling && !self.is_halted {
            self.queue.prefetch_buffers(limit, len, kind)
        } else {
            0
        }
    }

    #[inline]
    pub(super) fn serve(
        &mut self,
        limit: usize,
        mut handler: impl FnMut(&mut Chain<'_>) -> Result<Outcome, Violation>,
    ) -> Result<usize, Violation> {
        self.awaits_capacity = false;
        if !self.is_polling || self.is_halted {
            return Ok(0);
        }
        let mut is_head_pending = false;
        let handler = |chain: &mut Chain<'_>| {
            let outcome = handler(chain)?;
            if outcome == Outcome::Later {
                is_head_pending = true;
            }
            Ok(outcome)
        };
        let result = if self.checker.is_none() && self.completion_mode == CompletionMode::Immediate
        {
            self.queue.serve(limit, handler)
        } else {
            self.serve_checked(limit, handler)
        };
        self.is_head_pending = is_head_pending;
        result
    }

    /// As [`serve`](Self::serve), with a checker or with delayed completions.
    #[inline(never)]
    fn serve_checked(
        &mut self,
        limit: usize,
        mut handler: impl FnMut(&mut Chain<'_>) -> Result<Outcome, Violation>,
    ) -> Result<usize, Violation> {
        let is_delayed = self.completion_mode != CompletionMode::Immediate;
        let Self { queue, reader, checker, .. } = self;
        let (first_chain, held_count) = (queue.next_available(), queue.held_completions().len());
        checker.iter_mut().for_each(|checker| checker.check_available(reader));
        let result = queue.serve(
            limit,
            #[inline(always)]
            |chain| {
                let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
                // Moving the whole `Result` would load it wider than it was stored. That load waits for
                // every earlier store, and so for the cache misses of the handler's writes to guest memory.
                let outcome = handler(chain)?;
                if let (Outcome::Done, Some(checker)) = (outcome, &mut *checker) {
                    let written = writable - chain.writer.remaining();
                    checker.check_served(
                        reader,
                        RequestLens { readable, writable, written },
                        is_delayed,
                    );
                }
                Ok(outcome)
            },
        );
        checker.iter_mut().for_each(|checker| checker.finish_batch(reader));
        if self.completion_mode == CompletionMode::EndOfBatch {
            self.release_completions(usize::MAX);
        } else if queue.held_completions().len() > held_count {
            self.newly_held.get_or_insert((first_chain, held_count));
        }
        result
    }

    /// As [`Queue::needs_interrupt`].
    #[inline]
    pub(crate) fn needs_interrupt(&mut self) -> bool {
        let is_needed = self.queue.needs_interrupt();
        if self.stall_detector.record_interrupt(&self.reader, self.queue.next_used(), is_needed) {
            self.record_marker(if is_needed {
                Marker::Interrupt
            } else {
                Marker::SuppressedInterrupt
            });
        }
        is_needed
    }

    /// Checks why the driver may be waiting. Call it after a period with no requests.
    pub(crate) fn check_stall(&mut self) {
        let (index, next) = (self.index, self.queue.next_available());
        let Self { reader, checker: Some(checker), is_halted: false, .. } = self else { return };
        self.stall_detector.check_event_index(reader);
        if self.is_polling {
            return;
        }
        checker.check_available(reader);
        if checker.available_count == 0 && next.0 == 0 {
            checker.log.record_error(hints::check_exchanged_areas(reader));
        }
        self.stall_detector.check_ring(reader, next, |violation| {
            let violation =
                violation.in_queue(index).with_history(checker.history.format_entries());
            annotate_violation(violation, reader, Observer::Device(next))
        });
    }

    fn observer(&self) -> Observer {
        let next = self.queue.next_available();
        if self.is_halted { Observer::RingOnly(next) } else { Observer::Device(next) }
    }

    pub(crate) fn draw_ring(&self) -> String {
        draw_ring(&self.reader, self.observer())
    }

    /// Adds the queue's index and history, a drawing of its ring, and any hint about the ring's layout.
    pub(crate) fn annotate_violation(&self, violation: Violation) -> Violation {
        let violation = violation.in_queue(self.index).with_history(self.format_history());
        let violation = match &self.checker {
            Some(checker) => checker.add_unzeroed_hint(violation),
            None => violation,
        };
        annotate_violation(violation, &self.reader, self.observer())
    }

    /// Moves the violations that did not stop the queue to `log`.
    #[inline]
    pub(crate) fn flush_violations(&mut self, log: &mut Log) {
        if let Some(checker) =
            self.checker.as_mut().filter(|checker| !checker.log.entries().is_empty())
        {
            let violations = checker.log.take();
            self.record_violations(violations, log);
        }
        let violations = self.queue.take_notes();
        if !violations.is_empty() {
            self.record_violations(violations, log);
        }
    }

    #[cold]
    fn record_violations(&self, violations: Vec<Violation>, log: &mut Log) {
        for violation in violations {
            let violation = violation.in_queue(self.index);
            if log.accepts(&violation) {
                log.record(self.annotate_violation(violation));
            }
        }
    }
}

fn annotate_violation(violation: Violation, reader: &RingReader, observer: Observer) -> Violation {
    let violation = violation.with_drawing(draw_ring(reader, observer));
    match hints::diagnose_layout(reader, reader.memory())
        .or_else(|| hints::diagnose_loop(reader, &violation))
    {
        Some(hint) => violation.with_hint(hint),
        None => violation,
    }
}
