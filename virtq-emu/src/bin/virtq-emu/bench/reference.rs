//! The speed of the processors while a benchmark runs on them. Frequency scaling, or a neighbour on
//! the same core, can change it twofold within a second.

use std::hint::black_box;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::host::pin_thread;

/// Each sample preempts the benchmark, which at this interval lowers its rate by about 2%.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(2);

/// Stored results are compared in units of this loop, so neither it nor its length may change.
const ITERATION_COUNT: u64 = 2048;

/// Runs `work`, and returns its result with the reference loop's mean time in nanoseconds on each of
/// the first `processor_count` processors. There are no times if one has no sample.
pub fn sample_during<T>(processor_count: usize, work: impl FnOnce() -> T) -> (T, Vec<f64>) {
    thread::scope(|scope| {
        let spawn_sampler = |index| {
            let (sender, receiver) = mpsc::channel();
            let sample = move || sample_processor(index, &receiver);
            (sender, thread::Builder::new().spawn_scoped(scope, sample))
        };
        let (senders, samplers): (Vec<_>, Vec<_>) = (0..processor_count).map(spawn_sampler).unzip();
        let result = work();
        drop(senders);
        let times = samplers.into_iter().map(|sampler| sampler.ok()?.join().ok()?);
        (result, times.collect::<Option<_>>().unwrap_or_default())
    })
}

/// Times the reference loop at intervals, until `stop` is disconnected.
fn sample_processor(index: usize, stop: &Receiver<()>) -> Option<f64> {
    pin_thread(index);
    let (start, mut speed_sum, mut elapsed) = (Instant::now(), 0.0, None);
    while stop.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        // Speeds are averaged, so that a sample that is itself preempted has little weight.
        speed_sum += 1.0 / time_reference_loop().as_nanos().max(1) as f64;
        elapsed = Some(start.elapsed());
    }
    // A sample that was missed, because a hypervisor ran another guest, counts as a speed of zero.
    Some((elapsed?.div_duration_f64(SAMPLE_INTERVAL) / speed_sum).round())
}

/// The lanes are independent and stay in registers, so the loop needs all of a core's arithmetic
/// units and no memory.
#[inline(never)]
fn time_reference_loop() -> Duration {
    let start = Instant::now();
    let mut lanes = black_box([1_u64; 8]);
    for iteration in 0..ITERATION_COUNT {
        lanes = lanes.map(|lane| (lane ^ iteration).rotate_left(7).wrapping_add(3));
    }
    black_box(lanes);
    start.elapsed()
}
