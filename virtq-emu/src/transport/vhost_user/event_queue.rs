//! Turns a device's violations, stalls and injected faults into events, each once.

use std::mem;
use std::time::{Duration, Instant};

use virtq::wire::QueueIndex;

use super::event::Event;
use crate::queue::Cursor;
use crate::rules::{Log, Violation};
use crate::state::{DeviceState, Diagnosis};

/// How long the device must be idle before a stall is reported.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// The events that the server has not yet reported.
#[derive(Default)]
pub(super) struct EventQueue {
    pending: Vec<Event>,
    /// The violations that have become events since the last reset.
    reported: Log,
    /// The length of the device's log at the last collection.
    log_len: usize,
    /// The number of kinds of injected fault at the last collection.
    fault_count: usize,
    /// The queues that have been reported as stalled, each with its position then.
    stalls: Vec<(QueueIndex, Cursor)>,
    /// The request count at the last check for stalls, and when a check first found that count.
    idle_since: Option<(u64, Instant)>,
}

impl EventQueue {
    pub(super) fn push(&mut self, event: Event) {
        self.pending.push(event);
    }

    pub(super) fn take(&mut self) -> Vec<Event> {
        mem::take(&mut self.pending)
    }

    /// Lets each violation and fault be reported again, after a reset has cleared the device's.
    pub(super) fn reset(&mut self) {
        *self = Self { pending: self.take(), ..Self::default() };
    }

    /// As [`collect`](Self::collect), but cheap enough to follow every batch. A fatal violation can
    /// replace an entry of the log, so `has_stopped` counts as a change.
    pub(super) fn collect_if_changed(&mut self, state: &DeviceState, has_stopped: bool) {
        let lens = (state.log.entries().len(), state.injector.injected_faults.len());
        if has_stopped || lens != (self.log_len, self.fault_count) {
            self.collect(state, &[]);
        }
        if !self.stalls.is_empty() {
            self.collect_ended_stalls(state);
        }
    }

    #[cold]
    fn collect_ended_stalls(&mut self, state: &DeviceState) {
        let ended = self.stalls.extract_if(.., |(queue, position)| {
            let active_queue = state.queues.active[usize::from(queue.0)].as_ref();
            active_queue.is_some_and(|active| active.queue.next_available() != *position)
        });
        self.pending.extend(ended.map(|(queue, _)| Event::StallEnded { queue }));
    }

    pub(super) fn restart_idle_timer(&mut self) {
        self.idle_since = None;
    }

    /// Whether every call for at least [`STALL_TIMEOUT`] has had this `request_count`.
    pub(super) fn has_idled(&mut self, request_count: u64) -> bool {
        self.idle_since.take_if(|(count, _)| *count != request_count);
        let (_, start) = self.idle_since.get_or_insert_with(|| (request_count, Instant::now()));
        start.elapsed() >= STALL_TIMEOUT
    }

    /// Queues an event for each new stall and overdue response of a device that has been idle.
    pub(super) fn collect_stalls(&mut self, state: &DeviceState) {
        self.collect(state, &state.list_overdue_responses());
        for (queue, active_queue) in (0..).map(QueueIndex).zip(&state.queues.active) {
            if let Some(active_queue) = active_queue
                && self.stalls.iter().all(|&(stalled, _)| stalled != queue)
                && let Some(stall) = active_queue.stall_detector.describe_stall()
            {
                self.stalls.push((queue, active_queue.queue.next_available()));
                let (drawing, history) = (active_queue.draw_ring(), active_queue.format_history());
                let lines = drawing.lines().chain(history.iter().flat_map(|text| text.lines()));
                let diagnosis = lines.fold(stall, |text, line| text + "\n  | " + line);
                self.pending.push(Event::Stalled { queue, diagnosis });
            }
        }
    }

    /// Queues an event for each new fault and violation in `state` and in `overdue`.
    pub(super) fn collect(&mut self, state: &DeviceState, overdue: &[Violation]) {
        let faults = &state.injector.injected_faults;
        self.pending.extend(faults[self.fault_count..].iter().copied().map(Event::FaultInjected));
        (self.log_len, self.fault_count) = (state.log.entries().len(), faults.len());
        for violation in Diagnosis::new(state, 0, overdue).violations() {
            if self.reported.record_if_new(violation) {
                self.pending.push(Event::Violation(violation.clone()));
            }
        }
    }
}
