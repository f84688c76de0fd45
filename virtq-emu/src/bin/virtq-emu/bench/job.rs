//! A case on one device, and the rounds that it has run.

use std::fmt;
use std::time::Duration;

use super::case::{Case, Device, EMULATED_OPTIONS, format_options};
use super::host;
use super::latency::Latency;
use super::round::{MIN_COMPARABLE_TIME, Phase, Round};
use super::samples::{Sample, is_same_placement};
use crate::status::Failure;

/// Runs one round, for about the given duration.
type RunRound = Box<dyn Fn(Duration, &mut Latency) -> Result<Round, Failure>>;

pub struct Job {
    pub case: Case,
    pub device: Device,
    /// The back end's socket, quoted for a shell.
    pub socket: Option<String>,
    /// The throughput phase of each round.
    pub phases: Vec<Phase>,
    pub samples: Vec<Sample>,
    pub latency: Latency,
    run_round: RunRound,
}

impl Job {
    pub fn new(
        case: Case,
        device: Device,
        socket: Option<String>,
        run_round: impl Fn(Duration, &mut Latency) -> Result<Round, Failure> + 'static,
    ) -> Self {
        let (phases, samples, latency) = (Vec::new(), Vec::new(), Latency::new());
        Self { case, device, socket, phases, samples, latency, run_round: Box::new(run_round) }
    }

    pub fn add_round(&mut self, time: Duration) -> Result<(), Failure> {
        let measure = || (time >= MIN_COMPARABLE_TIME).then(host::measure_round_trip_ns).flatten();
        let before = measure();
        let Round { throughput, reference_times_ns, run_queue_wait } =
            (self.run_round)(time, &mut self.latency)
                .map_err(|failure| failure.context(format!("with {self}")))?;
        // If the processors moved during the round, no one value describes it.
        let round_trips = before.zip(measure());
        let round_trips = round_trips.filter(|&(before, after)| is_same_placement(before, after));
        self.samples.push(Sample {
            rate: throughput.requests as f64 / throughput.elapsed.as_secs_f64(),
            round_trip_ns: round_trips.map(|(before, after)| before.midpoint(after)),
            reference_times_ns,
            run_queue_wait,
        });
        self.phases.push(throughput);
        Ok(())
    }
}

/// The options that select this job.
impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(socket) = &self.socket else { return write!(f, "{}", self.case) };
        let settings =
            self.case.settings().into_iter().filter(|(name, _)| !EMULATED_OPTIONS.contains(name));
        write!(f, "--socket {socket} {}", format_options(settings))
    }
}
