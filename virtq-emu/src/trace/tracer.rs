//! The handles with which a device and its queues record their events.

use std::collections::{BTreeSet, VecDeque};

use virtq::wire::{DeviceType, QueueIndex};

use super::recorder::{Event, Marker, RequestLens, Span, Trace, Track, ViolationRecord};
use crate::rules::{Log, Violation};

#[derive(Debug)]
pub(crate) struct DeviceTracer {
    trace: Trace,
    device_index: usize,
    /// The violations that are in the trace already.
    pub(crate) traced: Log,
}

impl DeviceTracer {
    pub(crate) fn new(trace: &Trace, device_type: DeviceType) -> Self {
        let devices = &mut trace.lock().devices;
        devices.push(trace.label.clone().unwrap_or_else(|| format!("{device_type} device")));
        Self { trace: trace.clone(), device_index: devices.len() - 1, traced: Log::default() }
    }

    pub(crate) fn create_queue_tracer(&self, queue: QueueIndex) -> QueueTracer {
        QueueTracer {
            trace: self.trace.clone(),
            track: Track { device_index: self.device_index, queue: Some(queue) },
            pending: VecDeque::new(),
            held: BTreeSet::new(),
        }
    }

    /// Records `violation`, unless the trace has it already.
    pub(crate) fn record_violation(&mut self, violation: &Violation) {
        if self.traced.record_if_new(violation) {
            let mut recorder = self.trace.lock();
            let time = recorder.read_clock();
            recorder.push_violation(|| ViolationRecord {
                track: Track { device_index: self.device_index, queue: violation.queue() },
                time,
                rule_id: violation.rule().id,
                text: violation.to_string(),
                is_fatal: violation.is_fatal(),
            });
        }
    }
}

/// Dropping it ends the spans of the queue's requests in flight.
#[derive(Debug)]
pub(crate) struct QueueTracer {
    trace: Trace,
    track: Track,
    /// The id and serial number of each request that is not yet served, oldest first.
    pending: VecDeque<(u16, u64)>,
    /// The same for each request whose completion is held.
    held: BTreeSet<(u16, u64)>,
}

impl QueueTracer {
    fn depth(&self) -> usize {
        self.pending.len() + self.held.len()
    }

    /// Begins a span for each of `ids`, which the driver has made available.
    #[cold]
    pub(crate) fn record_available(&mut self, ids: impl Iterator<Item = u16>) {
        let mut recorder = self.trace.lock();
        for id in ids {
            let (start, depth) = (recorder.read_clock(), self.depth() + 1);
            let span = Span { track: self.track, start, id: Some(id), depth, lens: None };
            self.pending.push_back((id, recorder.begin_span(span)));
        }
    }

    /// Records that the oldest request is served, and completed unless it `is_held`.
    #[cold]
    pub(crate) fn record_served(&mut self, lens: RequestLens, is_held: bool) {
        let mut recorder = self.trace.lock();
        let Some((id, serial)) = self.pending.pop_front() else {
            // The ring checker has stopped, so this is the only sign of the request.
            let (start, depth) = (recorder.read_clock(), self.depth() + 1);
            let serial = recorder.begin_span(Span {
                track: self.track,
                start,
                id: None,
                depth,
                lens: Some(lens),
            });
            return recorder.end_span(serial, self.depth(), true);
        };
        recorder.in_flight.entry(serial).and_modify(|span| span.lens = Some(lens));
        if is_held {
            self.held.insert((id, serial));
        } else {
            recorder.end_span(serial, self.depth(), true);
        }
    }

    /// Ends the span of the held request `id`.
    #[cold]
    pub(crate) fn record_released(&mut self, id: u16) {
        let oldest = self.held.extract_if((id, 0)..=(id, u64::MAX), |_| true).next();
        if let Some((_, serial)) = oldest {
            self.trace.lock().end_span(serial, self.depth(), true);
        }
    }

    #[cold]
    pub(crate) fn record_marker(&mut self, marker: Marker) {
        let mut recorder = self.trace.lock();
        let time = recorder.read_clock();
        recorder.push_event(Event::Marker { track: self.track, time, marker });
    }
}

impl Drop for QueueTracer {
    fn drop(&mut self) {
        let mut recorder = self.trace.lock();
        for (&(_, serial), depth) in
            self.held.iter().chain(&self.pending).zip((0..self.depth()).rev())
        {
            recorder.end_span(serial, depth, false);
        }
    }
}
