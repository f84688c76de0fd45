//! Reports on standard error, which a guest can neither flood nor use to block the device.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, process};

use virtq_emu::transport::vhost_user::Event;

use crate::status;

/// The maximum number of reports in a burst. After that, one more is allowed each [`INTERVAL`].
const MAX_BURST: u32 = 100;

const INTERVAL: Duration = Duration::from_secs(1);

/// Rate-limited reports are suppressed while this many wait to be written.
const MAX_QUEUED: usize = 2 * MAX_BURST as usize;

/// How long [`RateLimitedLog::finish`] waits for standard error.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct RateLimitedLog {
    /// Reports go to a writer thread, since a terminal or a pipe can block. Each carries a clone of
    /// `queue_token`, whose reference count is therefore the queue's length plus one.
    sender: Sender<(String, Arc<()>)>,
    queue_token: Arc<()>,
    writer: JoinHandle<()>,
    limiter: Mutex<Limiter>,
}

struct Limiter {
    /// When the reports so far would have been written, at one each [`INTERVAL`].
    due: Instant,
    suppressed_count: u64,
    seen_keys: HashSet<String>,
}

impl RateLimitedLog {
    pub fn new() -> io::Result<Self> {
        let (sender, receiver) = mpsc::channel::<(String, _)>();
        let write_reports = move || receiver.iter().for_each(|(report, _)| status::note(report));
        let writer = thread::Builder::new().spawn(write_reports)?;
        let limiter =
            Limiter { due: Instant::now(), suppressed_count: 0, seen_keys: HashSet::new() };
        Ok(Self { sender, queue_token: Arc::default(), writer, limiter: Mutex::new(limiter) })
    }

    /// Writes `report`, unless it exceeds the rate limit.
    fn write(&self, report: impl Display) {
        let (limiter, now) = (&mut *self.lock_limiter(), Instant::now());
        let due = limiter.due.max(now) + INTERVAL;
        if due <= now + MAX_BURST * INTERVAL && Arc::strong_count(&self.queue_token) <= MAX_QUEUED {
            limiter.due = due;
            self.send_suppressed_count(limiter);
            self.send(report);
        } else {
            limiter.suppressed_count += 1;
        }
    }

    /// As [`write`](Self::write), but the first report with each `key` is exempt from the limit. A
    /// guest must not be able to produce an unbounded number of keys.
    pub fn write_keyed(&self, key: String, report: impl Display) {
        let is_first = self.lock_limiter().seen_keys.insert(key);
        if is_first { self.send(report) } else { self.write(report) }
    }

    /// Writes `event`. The first of each kind that can change the exit status is exempt from the limit.
    pub fn write_event(&self, event: &Event) {
        let key = match event {
            Event::Violation(violation) => {
                let flags = [violation.is_fatal(), violation.follows_fault()];
                format!("{} {flags:?}", violation.rule().id)
            }
            Event::Stalled { queue, .. } => format!("stalled {queue}"),
            Event::NotStarted(cause) => (*cause).to_owned(),
            _ => return self.write(event),
        };
        self.write_keyed(key, event);
    }

    /// Waits for the reports to be written. If standard error blocks, the process exits with `status`.
    pub fn finish(self, status: u8) {
        thread::spawn(move || {
            thread::sleep(FINISH_TIMEOUT);
            process::exit(status.into());
        });
        self.send_suppressed_count(&mut self.lock_limiter());
        drop(self.sender);
        // A panic in the writer has already been printed.
        let _ = self.writer.join();
    }

    fn lock_limiter(&self) -> MutexGuard<'_, Limiter> {
        self.limiter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send_suppressed_count(&self, limiter: &mut Limiter) {
        if let count @ 1.. = std::mem::take(&mut limiter.suppressed_count) {
            self.send(format_args!("(reports suppressed by the rate limit: {count})"));
        }
    }

    fn send(&self, report: impl Display) {
        // It fails only if the writer has panicked.
        let _ = self.sender.send((report.to_string(), Arc::clone(&self.queue_token)));
    }
}
