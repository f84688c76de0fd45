//! A wait for a back end, with a timeout.

use std::time::{Duration, Instant};
use std::{hint, thread};

use virtq::Wait;

use super::transport::Session;

/// The number of polls before it yields, in case the back end needs this processor.
const SPIN_LIMIT: u32 = 1 << 8;

pub(super) struct TimeoutWait<'a> {
    /// The session whose interrupts end a pause. `None` polls.
    sleeps_on: Option<&'a Session>,
    timeout: Duration,
    /// The clock starts at the first pause, so a call that need not wait never reads it.
    start: Option<Instant>,
    pause_count: u32,
}

impl<'a> TimeoutWait<'a> {
    pub(super) fn new(sleeps_on: Option<&'a Session>, timeout: Duration) -> Self {
        Self { sleeps_on, timeout, start: None, pause_count: 0 }
    }

    fn remaining(&mut self) -> Duration {
        self.timeout.saturating_sub(self.start.get_or_insert_with(Instant::now).elapsed())
    }
}

impl Wait for TimeoutWait<'_> {
    fn pause(&mut self) {
        self.pause_count = self.pause_count.saturating_add(1);
        match self.sleeps_on {
            // The driver learns of a failure from the device's status.
            Some(session) => drop(session.interrupts.wait(&session.link, self.remaining())),
            None if self.pause_count < SPIN_LIMIT => hint::spin_loop(),
            None => thread::yield_now(),
        }
    }

    fn sleeps(&self) -> bool {
        self.sleeps_on.is_some()
    }

    fn expired(&mut self) -> bool {
        self.remaining().is_zero()
    }
}
