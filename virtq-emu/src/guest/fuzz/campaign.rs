//! Fuzzing with seeded random inputs, for `cargo test`.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::{self, AssertUnwindSafe};

use super::report::{IdleCause, RunReport};

/// The device takes up to 6 bytes, and leaves the rest for the driver's operations.
const INPUT_LEN: usize = 64;

/// A panic in a [`Campaign`]. Panics whose first lines differ only in their digits count as one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// The first such panic's message.
    pub message: String,
    /// The input that reproduces it.
    pub input: Vec<u8>,
    /// How many runs ended so.
    pub run_count: usize,
}

/// The results of many runs of a fuzz target. [`DriverHarness`](super::DriverHarness) has an example.
#[derive(Clone, Debug, Default)]
#[must_use = "call `assert_passed`"]
#[non_exhaustive]
pub struct Campaign {
    /// How many runs there were.
    pub run_count: usize,
    /// How many of them served a request, and had no finding.
    pub served_run_count: usize,
    /// How many of them served nothing, for each cause, with the last such run.
    pub idle_runs: BTreeMap<IdleCause, (usize, RunReport)>,
    /// The distinct findings, in order of discovery.
    pub findings: Vec<Finding>,
}

impl Campaign {
    /// Calls `target` with `run_count` inputs of 64 bytes, which `seed` determines. It continues after a
    /// finding.
    pub fn run(seed: u64, run_count: usize, mut target: impl FnMut(&[u8]) -> RunReport) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut campaign = Self { run_count, ..Self::default() };
        for _ in 0..run_count {
            let input = [(); INPUT_LEN].map(|()| random.u8(..));
            match panic::catch_unwind(AssertUnwindSafe(|| target(&input))) {
                Ok(report) => campaign.add_report(report),
                Err(payload) => campaign.add_finding(&*payload, &input),
            }
        }
        campaign
    }

    /// # Panics
    ///
    /// If there is a finding, or if no run served a request. The message lists findings and causes.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.findings.is_empty(), "the campaign has findings\n{self}");
        assert!(self.served_run_count != 0, "the campaign served no request\n{self}");
    }

    fn add_report(&mut self, report: RunReport) {
        let Some(cause) = report.idle_cause else { return self.served_run_count += 1 };
        let count = self.idle_runs.get(&cause).map_or(0, |(count, _)| *count);
        self.idle_runs.insert(cause, (count + 1, report));
    }

    fn add_finding(&mut self, payload: &(dyn Any + Send), input: &[u8]) {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        let get_key =
            |message: &str| message.lines().next().map(|line| line.replace(char::is_numeric, ""));
        match self.findings.iter_mut().find(|known| get_key(&known.message) == get_key(message)) {
            Some(known) => known.run_count += 1,
            None => self.findings.push(Finding {
                message: message.into(),
                input: input.into(),
                run_count: 1,
            }),
        }
    }
}

impl fmt::Display for Campaign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} of {} runs served a request with no finding",
            self.served_run_count, self.run_count
        )?;
        for (count, report) in self.idle_runs.values() {
            write!(f, "\n{count} served nothing, such as: {report}")?;
        }
        for Finding { message, input, run_count } in &self.findings {
            write!(f, "\n\n{run_count} found: {message}\ninput: {input:?}")?;
        }
        Ok(())
    }
}
