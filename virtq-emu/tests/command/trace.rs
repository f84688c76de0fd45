//! A machine's trace. These tests are here because this binary has the `trace` feature.

use serde_json::Value;
use virtq::device::{Needs, Setup};
use virtq::queue::Writable;
use virtq::wire::{DeviceType, Features, QueueIndex};
use virtq::{Buffer, Options, Queue};
use virtq_emu::devices::Queues;
use virtq_emu::faults::{Fault, Quirk};
use virtq_emu::queue::Outcome;
use virtq_emu::{
    Device, Interface, Machine, Model, Personality, RngDevice, Trace, Violation, rules,
};

pub struct Span {
    start: f64,
    /// Infinite for a request in flight.
    end: f64,
    pub is_completed: bool,
}

/// Returns the events in order of time, as a viewer sorts them.
pub fn parse_events(json: &[u8]) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(json).unwrap();
    let mut events = trace["traceEvents"].as_array().unwrap().clone();
    events.sort_by(|left, right| get_time(left).total_cmp(&get_time(right)));
    events
}

fn get_time(event: &Value) -> f64 {
    event["ts"].as_f64().unwrap()
}

pub fn count_events(events: &[Value], name: &str) -> usize {
    events.iter().filter(|event| event["name"] == name).count()
}

/// Pairs the async events by their id, in order of their start.
pub fn list_spans(events: &[Value]) -> Vec<Span> {
    let to_span = |begin: &Value| {
        let mut others = events.iter().filter(|event| event["id"] == begin["id"]).skip(1);
        let end = others.next();
        assert!(end.is_none_or(|end| end["ph"] == "e" && end["name"] == begin["name"]));
        assert_eq!(others.next(), None);
        Span {
            start: get_time(begin),
            end: end.map_or(f64::INFINITY, get_time),
            is_completed: end.is_some_and(|end| end["args"]["is_completed"] == true),
        }
    };
    events.iter().filter(|event| event["ph"] == "b").map(to_span).collect()
}

/// Submits `round_count` batches of eight requests, and returns the events while the queue is live.
fn trace_batches(
    device: impl Device,
    model: Model,
    trace: &Trace,
    round_count: usize,
) -> Vec<Value> {
    let machine = Machine::new().with_trace(trace);
    let device = machine.attach(device, model);
    let needs = Needs { device_type: DeviceType::ENTROPY, features: Features::empty(), queues: 1 };
    let mut setup =
        Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
    let mut queue = Queue::new(&mut setup, QueueIndex(0)).unwrap();
    setup.finish().unwrap();
    for _ in 0..round_count {
        for _ in 0..8 {
            queue.submit(Writable(Buffer::new(&machine.platform(), 16).unwrap())).unwrap();
        }
        queue.kick();
        while device.step() {}
        while queue.pop().unwrap().is_some() {}
    }
    let mut json = Vec::new();
    trace.write_json(&mut json).unwrap();
    parse_events(&json)
}

#[test]
fn overlapping_requests_have_a_span_each_and_a_depth() {
    let reorder = Personality::from(Quirk::Reorder).with(Quirk::Batch).seed(1);
    let model = Model::new(Interface::Mmio).personality(reorder);
    for model in [model.clone().without(Features::RING_PACKED), model.unwatched()] {
        let events = trace_batches(RngDevice::seeded(1), model, &Trace::new(), 1);
        let spans = list_spans(&events);
        assert!(spans.len() == 8 && spans.iter().all(|span| span.is_completed));
        assert!(spans.iter().all(|span| span.start < span.end && spans[7].start < span.end));
        assert!(!spans.is_sorted_by_key(|span| span.end));
        let depths = events.iter().filter_map(|event| event["args"]["depth"].as_u64());
        assert_eq!(Vec::from_iter(depths), Vec::from_iter((1..=8).chain((0..8).rev())));
        assert_eq!(count_events(&events, "kick"), 1);
        assert_eq!(events.iter().filter(|event| event["args"]["written_len"] == 16).count(), 8);
    }
}

#[test]
fn requests_are_traced_after_an_injected_fault() {
    let model = Model::new(Interface::Mmio).personality(Fault::LengthZero);
    let spans = list_spans(&trace_batches(RngDevice::seeded(1), model, &Trace::new(), 2));
    assert_eq!(spans.iter().filter(|span| span.is_completed).count(), 16);
}

const HOSTILE_TEXT: &str = "\"}]}\n\\\u{0}\u{1b}[2J</script>";

/// Reports [`HOSTILE_TEXT`] for the first request, and leaves the last one of 80 in flight.
struct ReportingDevice {
    served_count: usize,
}

impl Device for ReportingDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::ENTROPY
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(QueueIndex(0), |chain| {
            match self.served_count {
                0 => chain.note(Violation::new(rules::RNG_REQUEST, HOSTILE_TEXT)),
                79 => return Ok(Outcome::Later),
                _ => {}
            }
            self.served_count += 1;
            Ok(Outcome::Done)
        })
    }
}

#[test]
fn a_full_trace_keeps_the_newest_events_the_violations_and_the_requests_in_flight() {
    let (device, trace) = (ReportingDevice { served_count: 0 }, Trace::with_max_events(5));
    let events = trace_batches(device, Model::new(Interface::Mmio), &trace, 10);
    // Of 79 requests, 10 kicks and 10 interrupts, the last interrupt and four requests remain.
    assert_eq!(count_events(&events, "dropped: 94 earlier events, 0 violations"), 1);
    let ends = list_spans(&events).into_iter().map(|span| span.end.is_finite());
    assert_eq!(Vec::from_iter(ends), [true, true, true, true, false]);
    let mut reports = events.iter().filter_map(|event| event["args"]["report"].as_str());
    assert!(reports.next().unwrap().contains(HOSTILE_TEXT));
}
