//! The time that a cache line takes to go to another processor and back. Two-thread rates depend on
//! it, and a host that moves virtual processors can change it several-fold within seconds.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use core_affinity::CoreId;
use crossbeam::utils::CachePadded;

const TRIPS_PER_SAMPLE: u32 = 64;
const SAMPLE_COUNT: usize = 31;

/// Long enough for a thread to get its turn on a processor that a polling back end occupies.
const TIMEOUT: Duration = Duration::from_millis(50);

/// Returns the median round trip between `processors`, or `None` if the two never ran at once.
pub fn measure_round_trip(processors: [CoreId; 2]) -> Option<Duration> {
    let sequence = CachePadded::new(AtomicUsize::new(0));
    let is_finished = CachePadded::new(AtomicBool::new(false));
    let respond = || {
        core_affinity::set_for_current(processors[1]);
        while !is_finished.load(Ordering::Relaxed) {
            let turn = sequence.load(Ordering::Acquire);
            if turn % 2 == 1 {
                sequence.store(turn + 1, Ordering::Release);
            }
        }
    };
    let request = || {
        core_affinity::set_for_current(processors[0]);
        let (deadline, mut turn) = (Instant::now() + TIMEOUT, 0);
        let take_sample = |_| {
            let start = Instant::now();
            for _ in 0..TRIPS_PER_SAMPLE {
                sequence.store(turn + 1, Ordering::Release);
                turn += 2;
                while !(0..1 << 16).any(|_| sequence.load(Ordering::Acquire) == turn) {
                    if Instant::now() > deadline {
                        return None;
                    }
                }
            }
            Some(start.elapsed() / TRIPS_PER_SAMPLE)
        };
        let samples: Option<Vec<_>> = (0..SAMPLE_COUNT).map(take_sample).collect();
        samples.map(|mut samples| *samples.select_nth_unstable(SAMPLE_COUNT / 2).1)
    };
    thread::scope(|scope| {
        let requester = thread::Builder::new().spawn_scoped(scope, request).ok()?;
        // If this thread cannot start, the requester times out.
        let _responder = thread::Builder::new().spawn_scoped(scope, respond);
        let round_trip = requester.join();
        is_finished.store(true, Ordering::Relaxed);
        round_trip.ok()?
    })
}
