//! Timing a phase on a back end.

use std::time::{Duration, Instant};

use virtq_emu::Remote;

use crate::bench::round::Phase;
use crate::disk::Host;
use crate::status::Failure;

/// Times `run_until`, which works until its deadline and returns the number of requests.
pub fn measure_phase(
    remote: &Remote,
    time: Duration,
    run_until: impl FnOnce(Instant) -> Result<u64, Failure>,
) -> Result<Phase, Failure> {
    let before = remote.count_notifications();
    let start = Instant::now();
    let requests = run_until(start + time)?;
    let elapsed = start.elapsed();
    let (kicks, interrupts) = remote.count_notifications();
    Ok(Phase { elapsed, requests, kicks: kicks - before.0, interrupts: interrupts - before.1 })
}
