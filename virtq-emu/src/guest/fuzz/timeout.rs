//! Ends a run that takes too long, even if its driver never calls the emulator again.
//!
//! One thread cannot unwind another. So the timer's thread records the finding, and then writes used
//! entries until the driver leaves its wait and panics at its next call into the harness. If the driver
//! never does, the process aborts.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use super::interceptor::Interceptor;

const ATTEMPT_INTERVAL: Duration = Duration::from_millis(2);

/// Together they take at least five seconds, and longer on a loaded host.
const MAX_ATTEMPTS: u16 = 2500;

/// The time for a panic that has begun to print its backtrace and unwind.
const UNWIND_TIMEOUT: Duration = Duration::from_secs(120);

/// Calls `run`, which is a finding if it exceeds `timeout`. `input` is printed before an abort.
pub(super) fn run_with_timeout<T>(
    interceptor: &Interceptor,
    timeout: Duration,
    input: &[u8],
    run: impl FnOnce() -> T,
) -> T {
    thread::scope(|scope| {
        // Nothing is sent: the sender is dropped when `run` returns or unwinds.
        let (_sender, receiver) = mpsc::channel::<()>();
        scope.spawn(move || {
            let is_running_after =
                |duration| receiver.recv_timeout(duration) == Err(RecvTimeoutError::Timeout);
            if !is_running_after(timeout) {
                return;
            }
            let summary = format!("the run did not end within {timeout:?}");
            let (attempt_sender, attempts) = mpsc::channel();
            // A device model that loops holds the device's lock, which this thread must not wait for.
            scope.spawn({
                let summary = summary.clone();
                move || {
                    interceptor.set_finding(&summary);
                    attempts.iter().for_each(|attempt| interceptor.device.force_completions(attempt));
                }
            });
            let is_stuck = (0..MAX_ATTEMPTS).all(|attempt| {
                _ = attempt_sender.send(attempt);
                is_running_after(ATTEMPT_INTERVAL)
            });
            if is_stuck && (!interceptor.is_reported.load(Relaxed) || is_running_after(UNWIND_TIMEOUT)) {
                let finding = interceptor.finding.get().unwrap_or(&summary);
                // Not `eprintln!`, whose output the test harness holds back until the test ends.
                _ = writeln!(io::stderr(), "virtq-emu: {finding}\nits thread cannot be unwound, so the process aborts\ninput: {input:?}");
                process::abort();
            }
        });
        run()
    })
}
