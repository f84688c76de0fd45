//! One round of one case: its phases, and its counts.

use std::time::Duration;

use super::case::Case;
use super::latency::Latency;
use super::{reference, run_queue};
use crate::status::Failure;

/// The warm-up, throughput and latency phases of a round, in proportion to `--time`.
const PHASE_SHARES: [f64; 3] = [0.1, 1.0, 0.4];

/// A round that is shorter is too noisy to compare, so the host's conditions are not measured.
pub const MIN_COMPARABLE_TIME: Duration = Duration::from_millis(10);

/// What one case did in one phase.
pub struct Phase {
    pub elapsed: Duration,
    pub requests: u64,
    pub kicks: u64,
    pub interrupts: u64,
}

/// A throughput phase, and the host's state during it.
pub struct Round {
    pub throughput: Phase,
    pub reference_times_ns: Vec<f64>,
    pub run_queue_wait: f64,
}

/// Estimates the duration of a round. The host faults in new memory at about a gigabyte a second.
pub fn estimate_seconds(case: &Case, time: Duration) -> f64 {
    time.as_secs_f64() * PHASE_SHARES.iter().sum::<f64>() + case.memory_size() as f64 / 1e9
}

/// Runs the phases of a round. Latency has its own, so that timing each request does not lower the
/// throughput.
pub fn run_phases(
    case: &Case,
    time: Duration,
    latency: &mut Latency,
    mut run_phase: impl FnMut(Duration, Option<&mut Latency>) -> Result<Phase, Failure>,
) -> Result<Round, Failure> {
    let [warm_up, throughput, timed] = PHASE_SHARES.map(|share| time.mul_f64(share));
    run_phase(warm_up, None)?;
    let processor_count = if time < MIN_COMPARABLE_TIME { 0 } else { case.threads.into() };
    let ((throughput, reference_times_ns), run_queue_wait) = run_queue::measure_wait_during(|| {
        reference::sample_during(processor_count, || run_phase(throughput, None))
    });
    let round = Round { throughput: throughput?, reference_times_ns, run_queue_wait };
    run_phase(timed, Some(latency))?;
    Ok(round)
}
