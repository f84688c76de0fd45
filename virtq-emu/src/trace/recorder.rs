//! The bounded store of a trace's events.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use virtq::wire::QueueIndex;

/// Violations have their own limit, so that later requests cannot displace them.
const MAX_VIOLATIONS: usize = 1000;

/// The events of any number of devices, in memory. A clone is another handle to the same events.
///
/// It keeps the newest events up to its limit, every request in flight, and the first 1,000
/// violations. The [module](super) has an example.
#[derive(Clone)]
pub struct Trace {
    recorder: Arc<Mutex<Recorder>>,
    pub(super) label: Option<String>,
}

impl Trace {
    /// The limit of [`Trace::new`].
    pub const DEFAULT_MAX_EVENTS: usize = 100_000;

    /// A trace whose clock starts now.
    pub fn new() -> Self {
        Self::with_max_events(Self::DEFAULT_MAX_EVENTS)
    }

    /// A trace that keeps the last `max_events` completed requests, kicks and interrupts.
    pub fn with_max_events(max_events: usize) -> Self {
        let recorder = Recorder {
            start: Instant::now(),
            last_time: Duration::ZERO,
            max_events,
            devices: Vec::new(),
            events: VecDeque::new(),
            in_flight: BTreeMap::new(),
            violations: Vec::new(),
            span_count: 0,
            dropped_event_count: 0,
            dropped_violation_count: 0,
        };
        Self { recorder: Arc::new(Mutex::new(recorder)), label: None }
    }

    /// Another handle to the same events, whose devices are named `label` and not by their type.
    #[must_use]
    pub fn with_label(&self, label: impl Into<String>) -> Self {
        Self { recorder: Arc::clone(&self.recorder), label: Some(label.into()) }
    }

    /// The number of events and violations that the limits have excluded.
    pub fn dropped_count(&self) -> u64 {
        let recorder = self.lock();
        recorder.dropped_event_count + recorder.dropped_violation_count
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Recorder> {
        self.recorder.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Default for Trace {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").finish_non_exhaustive()
    }
}

/// A device, by its index in [`Recorder::devices`], and optionally one of its queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Track {
    pub(super) device_index: usize,
    pub(super) queue: Option<QueueIndex>,
}

/// An event with no duration.
#[derive(Clone, Copy, Debug, strum::Display)]
pub(crate) enum Marker {
    #[strum(to_string = "kick")]
    Kick,
    #[strum(to_string = "interrupt")]
    Interrupt,
    #[strum(to_string = "interrupt suppressed by the driver")]
    SuppressedInterrupt,
}

/// A served request's numbers of bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RequestLens {
    pub(crate) readable: u64,
    pub(crate) writable: u64,
    pub(crate) written: u64,
}

/// A request, from when the device first saw it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) track: Track,
    pub(super) start: Duration,
    /// The head index in a split ring, and the buffer id in a packed ring. It is unknown once an
    /// injected fault has stopped the ring checker.
    pub(super) id: Option<u16>,
    /// The number of the queue's requests in flight, with this one.
    pub(super) depth: usize,
    /// It is `None` until the request is served.
    pub(super) lens: Option<RequestLens>,
}

pub(super) enum Event {
    Request { serial: u64, span: Span, end: Duration, end_depth: usize, is_completed: bool },
    Marker { track: Track, time: Duration, marker: Marker },
}

pub(super) struct ViolationRecord {
    pub(super) track: Track,
    pub(super) time: Duration,
    pub(super) rule_id: &'static str,
    pub(super) text: String,
    pub(super) is_fatal: bool,
}

pub(super) struct Recorder {
    start: Instant,
    last_time: Duration,
    max_events: usize,
    /// Their names.
    pub(super) devices: Vec<String>,
    /// In order of their end.
    pub(super) events: VecDeque<Event>,
    /// By serial number. The queues' sizes bound it.
    pub(super) in_flight: BTreeMap<u64, Span>,
    pub(super) violations: Vec<ViolationRecord>,
    span_count: u64,
    pub(super) dropped_event_count: u64,
    pub(super) dropped_violation_count: u64,
}

impl Recorder {
    /// Each result is later than the previous one, so that sorting by time keeps the events' order.
    pub(super) fn read_clock(&mut self) -> Duration {
        self.last_time = self.start.elapsed().max(self.last_time + Duration::from_nanos(1));
        self.last_time
    }

    /// Returns the span's serial number.
    pub(super) fn begin_span(&mut self, span: Span) -> u64 {
        self.span_count += 1;
        self.in_flight.insert(self.span_count, span);
        self.span_count
    }

    pub(super) fn end_span(&mut self, serial: u64, end_depth: usize, is_completed: bool) {
        if let Some(span) = self.in_flight.remove(&serial) {
            let end = self.read_clock();
            self.push_event(Event::Request { serial, span, end, end_depth, is_completed });
        }
    }

    pub(super) fn push_event(&mut self, event: Event) {
        if self.events.len() == self.max_events {
            self.dropped_event_count += 1;
            if self.events.pop_front().is_none() {
                return;
            }
        }
        self.events.push_back(event);
    }

    pub(super) fn push_violation(&mut self, create_record: impl FnOnce() -> ViolationRecord) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(create_record());
        } else {
            self.dropped_violation_count += 1;
        }
    }
}
