//! Waiting for a condition that no descriptor signals.

use std::thread;
use std::time::{Duration, Instant};

/// Intervals that grow with the time already spent, so that a fast back end is not kept waiting.
pub(super) fn choose_poll_interval(elapsed: Duration) -> Duration {
    (elapsed / 4).clamp(Duration::from_micros(100), Duration::from_millis(10))
}

/// Calls `poll` until it returns a value, or `timeout` has expired.
pub(super) fn poll_until<T>(timeout: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        match poll() {
            None if elapsed < timeout => thread::sleep(choose_poll_interval(elapsed)),
            result => return result,
        }
    }
}
