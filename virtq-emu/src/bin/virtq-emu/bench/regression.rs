//! Judging a run against a baseline.

use std::path::Path;

use anyhow::{Context, anyhow};
use itertools::Itertools;

use super::baseline::Baseline;
use super::case::Device;
use super::comparison::{Comparison, Criterion, Verdict};
use super::job::Job;
use super::round::MIN_COMPARABLE_TIME;
use super::samples::Sample;
use crate::status::{self, Failure};
use crate::units::nanoseconds;

/// Parses a percentage such as `5` or `2.5%` into a fraction.
pub fn parse_threshold(text: &str) -> Result<f64, String> {
    let (number, has_sign) =
        text.trim().strip_suffix('%').map_or((text, false), |number| (number, true));
    match number.trim().parse::<f64>() {
        Ok(percent) if !has_sign && percent > 0.0 && percent < 1.0 => Err(format!(
            "write {percent}% for that percentage, or {:.0}% for that fraction",
            percent * 100.0
        )),
        Ok(percent @ 0.0..100.0) => Ok(percent / 100.0),
        _ => Err("expected a percentage from 0 to below 100, such as 5 or 2.5%".into()),
    }
}

pub fn read_baseline(path: &Path, device: Device) -> Result<Baseline, Failure> {
    let baseline = Baseline::read(path, device);
    baseline.with_context(|| format!("cannot use {path:?} as a baseline")).map_err(Failure::input)
}

/// The baseline's rounds for each job that has them.
pub struct RegressionTest {
    samples: Vec<Option<Vec<Sample>>>,
    criterion: Criterion,
}

impl RegressionTest {
    /// Fails if no job has a baseline, since the run would then pass without a comparison.
    pub fn new(baseline: &Baseline, jobs: &[Job], threshold: f64) -> Result<Self, Failure> {
        let samples: Vec<_> = jobs
            .iter()
            .map(|job| baseline.find_samples(job))
            .try_collect()
            .map_err(Failure::input)?;
        let case_count = samples.iter().flatten().count();
        let recorded_cases = baseline.list_cases();
        let omitted_cases = recorded_cases
            .iter()
            .filter(|&case| jobs.iter().all(|job| job.case != *case))
            .collect_vec();
        if case_count == 0 {
            return Err(Failure::input(match omitted_cases[..] {
                [omitted, ..] if omitted_cases.len() == recorded_cases.len() => anyhow!(
                    "the baseline has none of these combinations; to repeat its own, omit every option \
                     that selects one\n  this run:  {}\n  baseline:  {omitted}",
                    jobs[0].case
                ),
                _ => anyhow!(
                    "the baseline has several back ends, and each is matched by its path as typed: {:?}",
                    baseline.list_sockets()
                ),
            }));
        }
        if !omitted_cases.is_empty() {
            status::note(format_args!(
                "warning: this run omits {} of the baseline's {} combinations",
                omitted_cases.len(),
                recorded_cases.len()
            ));
        }
        for difference in baseline.list_differences() {
            status::note(format_args!("warning: {difference}"));
        }
        Ok(Self { samples, criterion: Criterion { threshold, case_count } })
    }

    /// Compares the job at `index`, which has run two rounds or more.
    pub fn compare_job(&self, index: usize, job: &Job) -> Option<Comparison> {
        Some(self.criterion.compare(
            self.samples[index].as_ref()?,
            &job.samples,
            job.case.threads.into(),
        ))
    }

    /// Warns of weak comparisons, and fails if one is a regression.
    pub fn report_outcome(&self, comparisons: &[Comparison]) -> Result<(), Failure> {
        if let Some((old, new)) =
            comparisons.iter().find_map(|comparison| comparison.unequal_round_trips_ns)
        {
            status::note(format_args!(
                "warning: a cache line's round trip is {}, and the baseline's is {}; that alone \
                 changes the rate of two threads",
                nanoseconds(new),
                nanoseconds(old)
            ));
        }
        let count_verdicts =
            |verdict| comparisons.iter().filter(|comparison| comparison.verdict == verdict).count();
        let (total, percent) = (comparisons.len(), self.criterion.threshold * 100.0);
        if let count @ 1.. = comparisons.iter().filter(|comparison| !comparison.is_adjusted).count()
        {
            status::note(format_args!(
                "warning: in {count} of {total} combinations, the change is not adjusted for the host's \
                 speed; record both runs with this version, and a --time of {MIN_COMPARABLE_TIME:?} or more"
            ));
        }
        if let count @ 1.. = count_verdicts(Verdict::Inconclusive) {
            status::note(format_args!(
                "warning: in {count} of {total} combinations, the interval includes a slowdown of \
                 {percent:.1}%; record the baseline with --rounds 10 or more, or use a quieter host"
            ));
        }
        match count_verdicts(Verdict::Regression) {
            0 => Ok(()),
            count => Err(Failure::fault(anyhow!(
                "in {count} of {total} combinations, the rate is more than {percent:.1}% below the baseline's"
            ))),
        }
    }
}
