//! Writes a trace in Chrome's Trace Event Format.
//!
//! A device is a process, and a queue is a thread. Requests are async events, which may overlap in any
//! way: Perfetto gives those with one name as many rows as they need.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde_json::{Value, json};

use super::recorder::{Event, Recorder, Span, Trace, Track, ViolationRecord};

impl Trace {
    /// Writes the events so far as JSON. A request in flight has a span with no end. Traced devices
    /// wait until it returns.
    pub fn write_json(&self, writer: impl Write) -> io::Result<()> {
        let recorder = self.lock();
        let mut writer = BufWriter::new(writer);
        // Events are serialized one at a time, since a `Value` of them all would be many times larger.
        writer.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        for (index, event) in iter_events(&recorder).enumerate() {
            writer.write_all(if index == 0 { b"\n" } else { b",\n" })?;
            serde_json::to_writer(&mut writer, &event)?;
        }
        writer.write_all(b"\n]}\n")?;
        writer.flush()
    }
}

fn iter_events(recorder: &Recorder) -> impl Iterator<Item = Value> {
    let ended = recorder.events.iter().flat_map(|event| match *event {
        Event::Marker { track, time, marker } => {
            vec![build_event("i", &marker.to_string(), track, time, json!({}))]
        }
        Event::Request { serial, span, end, end_depth, is_completed } => {
            let [first, first_depth] = build_span_edge("b", serial, &span, span.start, span.depth);
            let [mut last, last_depth] = build_span_edge("e", serial, &span, end, end_depth);
            last["args"] = json!({ "is_completed": is_completed });
            vec![first, first_depth, last, last_depth]
        }
    });
    let in_flight = recorder
        .in_flight
        .iter()
        .flat_map(|(&serial, span)| build_span_edge("b", serial, span, span.start, span.depth));
    let violations = recorder.violations.iter().map(|record| {
        let ViolationRecord { track, time, rule_id, text, is_fatal } = record;
        let args = json!({ "report": text, "is_fatal": is_fatal });
        build_event("i", &format!("violation: {rule_id}"), *track, *time, args)
    });
    iter_track_names(recorder)
        .chain(ended)
        .chain(in_flight)
        .chain(violations)
        .chain(describe_dropped(recorder))
}

fn build_event(phase: &str, name: &str, track: Track, time: Duration, args: Value) -> Value {
    // Perfetto gives id 0 to the idle thread, and takes a thread id to be unique among processes.
    let process_id = (track.device_index + 1) * 100_000;
    let thread_id = process_id + track.queue.map_or(0, |queue| usize::from(queue.0) + 1);
    let microseconds = time.as_nanos() as f64 / 1e3;
    json!({
        "ph": phase, "cat": "virtio", "name": name, "pid": process_id, "tid": thread_id,
        "ts": microseconds, "args": args,
    })
}

fn format_track_name(track: Track) -> String {
    track.queue.map_or("device".into(), |queue| format!("queue {queue}"))
}

/// Returns the start or the end of a request's span, and the queue's `depth` from then on.
fn build_span_edge(
    phase: &str,
    serial: u64,
    span: &Span,
    time: Duration,
    depth: usize,
) -> [Value; 2] {
    let mut args = json!({ "id": span.id });
    if let Some(lens) = span.lens {
        args["readable_len"] = lens.readable.into();
        args["writable_len"] = lens.writable.into();
        args["written_len"] = lens.written.into();
    }
    let name = format_track_name(span.track);
    let mut edge = build_event(phase, &format!("{name} request"), span.track, time, args);
    edge["id"] = format!("{serial:#x}").into();
    [edge, build_event("C", &name, span.track, time, json!({ "depth": depth }))]
}

fn iter_track_names(recorder: &Recorder) -> impl Iterator<Item = Value> {
    let ended = recorder.events.iter().map(|event| match event {
        Event::Request { span: Span { track, .. }, .. } | Event::Marker { track, .. } => *track,
    });
    let tracks: BTreeSet<_> = ended
        .chain(recorder.in_flight.values().map(|span| span.track))
        .chain(recorder.violations.iter().map(|record| record.track))
        .collect();
    tracks.into_iter().flat_map(|track| {
        let device_name = recorder.devices[track.device_index].clone();
        [("process_name", device_name), ("thread_name", format_track_name(track))].map(
            |(key, name)| build_event("M", key, track, Duration::ZERO, json!({ "name": name })),
        )
    })
}

/// A marker across all tracks, at the time from which the trace is complete.
fn describe_dropped(recorder: &Recorder) -> Option<Value> {
    let (event_count, violation_count) =
        (recorder.dropped_event_count, recorder.dropped_violation_count);
    if event_count + violation_count == 0 {
        return None;
    }
    let time = recorder.events.front().map_or(Duration::ZERO, |event| match *event {
        Event::Request { end: time, .. } | Event::Marker { time, .. } => time,
    });
    let name = format!("dropped: {event_count} earlier events, {violation_count} violations");
    let args = json!({ "event_count": event_count, "violation_count": violation_count });
    let mut event = build_event("i", &name, Track { device_index: 0, queue: None }, time, args);
    event["s"] = "g".into();
    Some(event)
}
