//! A benchmark row, and its measurement.

use std::time::Duration;

use virtq_timing::{Record, Run, Sampling, Summary, sample_rounds};

use crate::round_trip::measure_round_trip;
use crate::runner::select_cores;

/// virtq first, and then its peers.
pub type Contestants = Vec<(&'static str, Run)>;

pub struct Row {
    pub name: String,
    /// The minimum for the fastest peer's time divided by virtq's.
    pub target: f64,
    pub sampling: Sampling,
    pub create_contestants: Box<dyn Fn() -> Contestants>,
}

impl Row {
    pub fn new(name: &str, target: f64, create: impl Fn() -> Contestants + 'static) -> Self {
        // Far longer than a clock read, and short enough that the host rarely migrates a core
        // during it. 256 is a multiple of every batch size.
        let sampling = Sampling { duration: Duration::from_millis(2), granularity: 256 };
        Self { name: name.into(), target, sampling, create_contestants: Box::new(create) }
    }

    pub fn measure(&self, round_count: usize) -> Record {
        let (names, mut runs): (Vec<_>, Vec<_>) = (self.create_contestants)().into_iter().unzip();
        let uses_two_cores = self.name.starts_with("pair/");
        let mut round_trips = Vec::new();
        let mut rounds = sample_rounds(&mut runs, self.sampling, round_count, || {
            if uses_two_cores {
                // A processor that something else occupies makes its round unstable.
                let round_trip = measure_round_trip(select_cores());
                round_trips.push(round_trip.map_or(f64::MAX, |time| time.as_nanos() as f64));
            }
        });
        let round_trip_ns = uses_two_cores.then(|| retain_stable_rounds(&mut rounds, &round_trips));
        let summaries = (0..).map(|index| Summary::of_run(&rounds, index));
        let results: Vec<_> = names.into_iter().zip(summaries).collect();
        Record { round_trip_ns, ..Record::new(self.name.clone(), self.target, &results) }
    }
}

/// Keeps the rounds whose `round_trips` all lie within a factor of 1.5 of the median, if there are
/// any, and returns that median.
fn retain_stable_rounds(rounds: &mut Vec<Vec<f64>>, round_trips: &[f64]) -> f64 {
    let median = Summary::new(round_trips.iter().copied()).median;
    let is_stable =
        |trips: &[f64]| trips.iter().all(|ns| (median / 1.5..median * 1.5).contains(ns));
    let mut stability = round_trips.chunks(round_trips.len() / rounds.len()).map(is_stable);
    if stability.clone().any(|is_stable| is_stable) {
        rounds.retain(|_| stability.next() == Some(true));
    }
    median
}
