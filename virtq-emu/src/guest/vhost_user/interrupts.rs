//! Delivers a back end's calls to every thread that waits for one.

use std::mem;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::error::RemoteError;
use super::link::Link;
use crate::state::{InterruptCounter, lock};

/// Reading the call descriptor clears it. So one thread at a time polls it, and wakes the others.
#[derive(Default)]
pub(super) struct InterruptLine {
    state: Mutex<LineState>,
    poll_ended: Condvar,
}

#[derive(Default)]
struct LineState {
    counter: InterruptCounter,
    has_poller: bool,
    /// A call has come since the driver's last acknowledgement.
    is_raised: bool,
}

impl InterruptLine {
    /// Whether a call has come since this last returned `true` on the calling thread, waiting up to
    /// `timeout` for one.
    pub(super) fn wait(&self, link: &Link, timeout: Duration) -> Result<bool, RemoteError> {
        let start = Instant::now();
        let mut state = lock(&self.state);
        loop {
            if state.counter.take_pending() {
                return link.check().map(|()| true);
            }
            let remaining = timeout.saturating_sub(start.elapsed());
            if !state.has_poller {
                state.has_poller = true;
                drop(state);
                let call_count = link.take_calls(remaining);
                state = lock(&self.state);
                state.has_poller = false;
                self.poll_ended.notify_all();
                let call_count = call_count?;
                state.counter.add(call_count);
                state.is_raised |= call_count != 0;
                return Ok(state.counter.take_pending());
            }
            if remaining.is_zero() {
                return link.check().map(|()| false);
            }
            let waited = self.poll_ended.wait_timeout(state, remaining);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Lowers the line, and returns whether it was raised.
    pub(super) fn acknowledge(&self) -> bool {
        mem::take(&mut lock(&self.state).is_raised)
    }

    pub(super) fn total(&self) -> u64 {
        lock(&self.state).counter.total()
    }
}
