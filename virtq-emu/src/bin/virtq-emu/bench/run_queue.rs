//! The time that this process's threads wait for a processor, which other processes cause.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// The largest fraction that is reported. A wait is counted when it ends, so it can predate the work.
pub const MAX_WAIT_FRACTION: f64 = 0.99;

/// Runs `work`, and returns its result with the largest fraction of that time for which one thread was
/// runnable and not running. The fraction is 0 on a host without Linux's scheduler statistics.
pub fn measure_wait_during<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let (start, before) = (Instant::now(), read_waits());
    let result = work();
    let waits = read_waits().into_iter();
    let max_wait = waits.filter_map(|(thread, wait)| wait.checked_sub(*before.get(&thread)?)).max();
    let fraction = max_wait.unwrap_or_default().div_duration_f64(start.elapsed());
    (result, fraction.min(MAX_WAIT_FRACTION))
}

/// Returns each thread's total wait, by its directory in `/proc`.
fn read_waits() -> HashMap<PathBuf, Duration> {
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let read_wait = |directory: PathBuf| {
        let statistics = fs::read_to_string(directory.join("schedstat")).ok()?;
        Some((directory, Duration::from_nanos(statistics.split(' ').nth(1)?.parse().ok()?)))
    };
    threads.filter_map(|thread| read_wait(thread.path())).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;
    use crate::bench::host::pin_thread;

    #[test]
    fn threads_that_share_a_processor_wait_for_it() {
        let barrier = Barrier::new(4);
        let spin = || {
            pin_thread(0);
            barrier.wait();
            let deadline = Instant::now() + Duration::from_millis(100);
            let wait_fraction = measure_wait_during(|| while Instant::now() < deadline {}).1;
            barrier.wait();
            wait_fraction
        };
        let fractions = thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(spin)).map(|thread| thread.join().unwrap())
        });
        assert!(fractions.iter().any(|&fraction| fraction > 0.25), "{fractions:?}");
    }
}
