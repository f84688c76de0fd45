//! A queue's last requests, kicks and interrupts. A driver may clear a chain once it is completed, so
//! the ring does not show them.

use std::fmt::{self, Write};

use crate::trace::{Marker, QueueTracer, RequestLens};

/// The number of entries that are kept. It is a power of two.
const CAPACITY: usize = 16;

#[derive(Clone, Copy, Debug)]
enum Entry {
    /// A chain that the device has served, with its id unless the checker has stopped.
    Request(Option<u16>, RequestLens),
    Marker(Marker),
}

#[derive(Debug)]
pub(crate) struct History {
    entries: [Entry; CAPACITY],
    /// The number of entries ever added.
    entry_count: u64,
    /// It receives every event too.
    pub(crate) tracer: Option<Box<QueueTracer>>,
}

impl Default for History {
    fn default() -> Self {
        Self { entries: [Entry::Marker(Marker::Kick); CAPACITY], entry_count: 0, tracer: None }
    }
}

impl History {
    #[inline(always)]
    fn push(&mut self, entry: Entry) {
        self.entries[self.entry_count as usize % CAPACITY] = entry;
        self.entry_count += 1;
    }

    #[inline(always)]
    pub(super) fn record_request(&mut self, id: Option<u16>, lens: RequestLens, is_held: bool) {
        self.push(Entry::Request(id, lens));
        if let Some(tracer) = &mut self.tracer {
            tracer.record_served(lens, is_held);
        }
    }

    #[inline(always)]
    pub(crate) fn record_marker(&mut self, marker: Marker) {
        self.push(Entry::Marker(marker));
        if let Some(tracer) = &mut self.tracer {
            tracer.record_marker(marker);
        }
    }

    /// Formats the entries under a heading, one a line. It is `None` if there are none.
    pub(crate) fn format_entries(&self) -> Option<String> {
        let first = self.entry_count.saturating_sub(CAPACITY as u64);
        let mut text = match (first, self.entry_count) {
            (_, 0) => return None,
            (0, _) => "history, oldest first".to_owned(),
            (_, count) => format!("history, oldest first: the last {CAPACITY} of {count} events"),
        };
        for index in first..self.entry_count {
            // Writing to a `String` cannot fail.
            let _ = match self.entries[index as usize % CAPACITY] {
                Entry::Marker(marker) => write!(text, "\n  {marker}"),
                Entry::Request(id, RequestLens { readable, writable, written }) => write!(
                    text,
                    "\n  served chain{}: {readable} bytes readable, {written} of {writable} written",
                    fmt::from_fn(|f| id.map_or(Ok(()), |id| write!(f, " {id}")))
                ),
            };
        }
        Some(text)
    }
}
