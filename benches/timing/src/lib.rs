//! The timing loop, statistics and result record that every benchmark shares.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The environment of every timed process.
///
/// glibc's `memcpy` uses `rep movsb` above this threshold, which on Zen 3 is many times slower at
/// some alignments. A ratio would then depend on where the buffers happen to be allocated.
pub const ENVIRONMENT: [(&str, &str); 1] =
    [("GLIBC_TUNABLES", "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff")];

/// Performs the given number of requests, checks their results, and returns the time they took.
pub type Run = Box<dyn FnMut(usize) -> Duration>;

/// How long one sample lasts.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// The approximate duration of a sample.
    pub duration: Duration,
    /// The request count of a sample is a multiple of this.
    pub granularity: usize,
}

impl Sampling {
    /// Returns the request count for which `run` takes about `self.duration`.
    fn calibrate(self, run: &mut Run) -> usize {
        let mut count = self.granularity;
        loop {
            // The first run of each size also pays for page faults.
            let elapsed = run(count).min(run(count));
            if elapsed >= self.duration / 4 {
                let scaled = count as f64 * self.duration.div_duration_f64(elapsed);
                return (scaled.ceil() as usize).next_multiple_of(self.granularity);
            }
            count *= 4;
        }
    }
}

/// Samples each of `runs` once a round, interleaved so that a change in load affects all of them.
///
/// Returns nanoseconds per request, indexed by round and then by run. `between_samples` is called at
/// the start of each round and after each sample.
pub fn sample_rounds(
    runs: &mut [Run],
    sampling: Sampling,
    round_count: usize,
    mut between_samples: impl FnMut(),
) -> Vec<Vec<f64>> {
    let counts: Vec<_> = runs.iter_mut().map(|run| sampling.calibrate(run)).collect();
    let sample_round = |_| {
        between_samples();
        let sample = |(run, &count): (&mut Run, &usize)| {
            let elapsed = run(count);
            between_samples();
            elapsed.as_nanos() as f64 / count as f64
        };
        runs.iter_mut().zip(&counts).map(sample).collect()
    };
    (0..round_count).map(sample_round).collect()
}

/// The statistics of one contestant's samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    /// The median.
    pub median: f64,
    /// The interquartile range, as a fraction of the median.
    pub spread: f64,
}

impl Summary {
    /// Summarises `samples`.
    ///
    /// # Panics
    ///
    /// If `samples` is empty.
    pub fn new(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let [lower, median, upper] = [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4]);
        Self { median, spread: (upper - lower) / median }
    }

    /// Summarises the run at `index` in the result of [`sample_rounds`].
    pub fn of_run(rounds: &[Vec<f64>], index: usize) -> Self {
        Self::new(rounds.iter().map(|round| round[index]))
    }
}

/// One row of `cargo xtask bench --json`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Record {
    /// The row's name.
    pub name: String,
    /// virtq's median, in nanoseconds per request.
    pub ns: f64,
    /// virtq's [`Summary::spread`].
    pub spread: f64,
    /// The name of the fastest peer.
    pub peer: String,
    /// That peer's median.
    pub peer_ns: f64,
    /// `peer_ns / ns`.
    pub ratio: f64,
    /// The minimum that `ratio` should reach.
    pub target: f64,
    /// For a row on two cores, a cache line's round trip time in the rounds that were kept.
    pub round_trip_ns: Option<f64>,
    /// The further keys of a row that is measured inside a virtual machine.
    #[serde(flatten)]
    pub guest: Option<GuestFigures>,
}

/// What one call costs inside a virtual machine, besides time.
#[derive(Debug, Deserialize, Serialize)]
pub struct GuestFigures {
    /// QEMU's accelerator: `tcg` is software emulation.
    pub accelerator: String,
    /// The payload of a call.
    pub bytes: usize,
    /// virtq's accesses to the device's registers, each of which is a VM exit under KVM.
    pub register_accesses: f64,
    /// The interrupts that the device raises under virtq.
    pub interrupts: f64,
    /// The peer's `register_accesses`.
    pub peer_register_accesses: f64,
    /// The peer's `interrupts`.
    pub peer_interrupts: f64,
}

impl Record {
    /// Compares the first of `results`, which is virtq's, with the fastest of the others.
    ///
    /// # Panics
    ///
    /// If `results` has fewer than two entries.
    pub fn new(name: String, target: f64, results: &[(&str, Summary)]) -> Self {
        let Summary { median: ns, spread } = results[0].1;
        let peers = results[1..].iter().map(|(peer, summary)| (peer, summary.median));
        let (&peer, peer_ns) =
            peers.min_by(|a, b| a.1.total_cmp(&b.1)).expect("results includes a peer");
        let (peer, ratio) = (peer.into(), peer_ns / ns);
        Self { name, ns, spread, peer, peer_ns, ratio, target, round_trip_ns: None, guest: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spread_is_the_interquartile_range_over_the_median() {
        let summary = Summary::new([1000.0, 9.0, 10.0, 1.0, 14.0]);
        assert_eq!(summary, Summary { median: 10.0, spread: 0.5 });
    }

    #[test]
    fn samples_are_per_request_and_counts_follow_the_granularity() {
        let new_run = |ns_per_request: u64| -> Run {
            Box::new(move |count| {
                assert!(count != 0 && count.is_multiple_of(32), "count is {count}");
                Duration::from_nanos(ns_per_request * count as u64)
            })
        };
        let sampling = Sampling { duration: Duration::from_millis(2), granularity: 32 };
        let mut call_count = 0;
        let rounds = sample_rounds(&mut [7, 900_000].map(new_run), sampling, 2, || call_count += 1);
        assert_eq!(rounds, [[7.0, 900_000.0]; 2]);
        assert_eq!(call_count, 6);
    }

    #[test]
    fn a_record_compares_with_the_fastest_peer() {
        let results = [("virtq", 10.0), ("slow", 50.0), ("fast", 20.0)]
            .map(|(name, ns)| (name, Summary::new([ns])));
        let record = Record::new("row".into(), 1.0, &results);
        assert_eq!((&*record.peer, record.ratio), ("fast", 2.0));
    }
}
