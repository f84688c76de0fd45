//! The change between two runs of a case, with its confidence interval.

use distrs::StudentsT;
use itertools::Itertools;
use serde::Serialize;

use super::estimate::estimate_change;
use super::samples::{
    Sample, find_median_round_trip, is_same_placement, list_covariates, select_complete,
};

/// The probability that the intervals of all of a run's cases hold their true changes.
const CONFIDENCE: f64 = 0.95;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    /// The slowdown exceeds the threshold, and the whole interval exceeds half of it.
    Regression,
    /// The interval includes a slowdown beyond the threshold.
    Inconclusive,
    /// The interval excludes such a slowdown.
    Pass,
}

impl Verdict {
    /// How many series of `--rounds` a case runs before this verdict is final. A disturbance of a few
    /// seconds is then no regression, and the host has time to return to the baseline's conditions.
    pub fn series_limit(self) -> usize {
        match self {
            Self::Pass => 1,
            Self::Regression => 4,
            Self::Inconclusive => 8,
        }
    }
}

/// Its fields are the keys of `baseline` in `--json`. Changes are fractions of the baseline's rate.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Comparison {
    /// The geometric mean of the baseline's rounds.
    pub requests_per_second: f64,
    /// The change from that mean to this run's, whatever its cause.
    pub raw_change: f64,
    /// The change on a host of equal speed.
    pub change: f64,
    pub change_low: f64,
    pub change_high: f64,
    pub verdict: Verdict,
    /// Whether both runs have the conditions with which `change` is adjusted.
    #[serde(skip)]
    pub is_adjusted: bool,
    /// The baseline's round trip and this run's, if they matter and differ.
    #[serde(skip)]
    pub unequal_round_trips_ns: Option<(f64, f64)>,
}

/// How one run's cases are judged.
#[derive(Clone, Copy)]
pub struct Criterion {
    /// The slowdown to tolerate, as a fraction.
    pub threshold: f64,
    pub case_count: usize,
}

impl Criterion {
    /// Each side has two rounds or more.
    pub fn compare(
        self,
        baseline: &[Sample],
        current: &[Sample],
        thread_count: usize,
    ) -> Comparison {
        let sides = [baseline, current];
        let [old, new] = select_complete(sides, thread_count);
        let is_adjusted = !old.is_empty() && !new.is_empty() && old.len() + new.len() >= 3;
        let [old, new] = if is_adjusted { [old, new] } else { sides.map(Vec::from_iter) };
        let (baseline_count, samples) = (old.len(), [old, new].concat());
        let covariates =
            if is_adjusted { list_covariates(&samples, thread_count) } else { Vec::new() };
        let log_rates = samples.iter().map(|sample| sample.rate.ln()).collect_vec();
        let estimate = estimate_change(&log_rates, baseline_count, &covariates);

        // Bonferroni's correction divides the error rate among the cases.
        let quantile = 1.0 - (1.0 - CONFIDENCE) / 2.0 / self.case_count as f64;
        let margin =
            StudentsT::ppf(quantile, estimate.degrees_of_freedom) * estimate.standard_error;
        let [change_low, change, change_high] =
            [-margin, 0.0, margin].map(|offset| (estimate.change + offset).exp_m1());
        // A shared host leaves a bias of a few percent that no condition explains.
        let verdict = if change < -self.threshold && change_high < -self.threshold / 2.0 {
            Verdict::Regression
        } else if change_low < -self.threshold {
            Verdict::Inconclusive
        } else {
            Verdict::Pass
        };

        let [old_mean, new_mean] = sides.map(|side| {
            side.iter().map(|sample| sample.rate.ln()).sum::<f64>() / side.len() as f64
        });
        let round_trips = find_median_round_trip(baseline).zip(find_median_round_trip(current));
        Comparison {
            requests_per_second: old_mean.exp(),
            raw_change: (new_mean - old_mean).exp_m1(),
            change,
            change_low,
            change_high,
            verdict,
            is_adjusted,
            unequal_round_trips_ns: round_trips
                .filter(|&(old, new)| thread_count > 1 && !is_same_placement(old, new)),
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const CRITERION: Criterion = Criterion { threshold: 0.1, case_count: 1 };

    fn compare_rates(baseline: &[f64], current: &[f64]) -> Comparison {
        let [baseline, current] = [baseline, current].map(|rates| {
            let to_sample = |&rate| Sample { rate, ..Sample::default() };
            rates.iter().map(to_sample).collect_vec()
        });
        CRITERION.compare(&baseline, &current, 2)
    }

    /// A host on which the rate depends on the first processor's speed and on the round trip.
    #[derive(Clone, Copy)]
    struct Host {
        /// The lowest and highest factor by which a processor is slowed.
        slowdown: (f64, f64),
        round_trips_ns: &'static [f64],
        run_queue_waits: (f64, f64),
        noise: f64,
    }

    impl Host {
        const QUIET: Self = Self {
            slowdown: (1.0, 1.002),
            round_trips_ns: &[100.0],
            run_queue_waits: (0.0, 0.01),
            noise: 0.01,
        };
        const SHARED: Self = Self { slowdown: (1.0, 1.3), noise: 0.05, ..Self::QUIET };

        fn run_rounds(self, rng: &mut Rng, code_speed: f64, round_count: usize) -> Vec<Sample> {
            let run_round = |&round_trip_ns: &f64| {
                let mut generate = |(low, high): (f64, f64)| low + (high - low) * rng.f64();
                let slowdowns = [self.slowdown; 2].map(&mut generate);
                let run_queue_wait = generate(self.run_queue_waits);
                let noise = 1.0 + self.noise * (2.0 * rng.f64() - 1.0);
                Sample {
                    run_queue_wait,
                    rate: code_speed * noise * (1.0 - run_queue_wait)
                        / slowdowns[0]
                        / round_trip_ns.powf(0.4),
                    round_trip_ns: Some(round_trip_ns * (0.9 + 0.2 * rng.f64())),
                    reference_times_ns: slowdowns.map(|slowdown| 4000.0 * slowdown).into(),
                }
            };
            self.round_trips_ns.iter().cycle().take(round_count).map(run_round).collect()
        }
    }

    /// Returns how many of 200 comparisons are a regression, and how many pass.
    fn count_verdicts(baseline: Host, current: Host, code_speed: f64) -> (usize, usize) {
        let mut rng = Rng::with_seed(0);
        let compare = |_| {
            let old = baseline.run_rounds(&mut rng, 1.0, 5);
            CRITERION.compare(&old, &current.run_rounds(&mut rng, code_speed, 20), 2).verdict
        };
        let verdicts = (0..200).map(compare).collect_vec();
        let count = |expected| verdicts.iter().filter(|&&verdict| verdict == expected).count();
        (count(Verdict::Regression), count(Verdict::Pass))
    }

    #[test]
    fn without_conditions_the_interval_is_students() {
        // The logarithms have standard errors of 0.1, and t has 2 degrees of freedom: 4.303.
        let comparison = compare_rates(&[0.9, 1.1].map(f64::exp), &[1.9, 2.1].map(f64::exp));
        let margin = 4.3027 * 0.02_f64.sqrt();
        let actual = [comparison.change_low, comparison.change, comparison.change_high];
        for (actual, expected) in actual.into_iter().zip([1.0 - margin, 1.0, 1.0 + margin]) {
            assert!((actual.ln_1p() - expected).abs() < 1e-4, "{comparison:?}");
        }
    }

    #[test]
    fn a_regression_exceeds_both_the_threshold_and_the_noise() {
        for (current, expected) in [
            (&[80.0, 80.0, 80.0], Verdict::Regression),
            (&[81.0, 85.0, 89.0], Verdict::Regression),
            (&[83.0, 88.0, 93.0], Verdict::Inconclusive),
            (&[95.0, 95.1, 94.9], Verdict::Pass),
            (&[50.0, 80.0, 120.0], Verdict::Inconclusive),
            (&[200.0, 210.0, 190.0], Verdict::Pass),
        ] {
            assert_eq!(compare_rates(&[100.0; 3], current).verdict, expected, "{current:?}");
        }
    }

    #[test]
    fn noise_is_rarely_a_regression_and_a_fifth_slower_nearly_always_is() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut count_regressions = |factor: f64| {
            let mut generate = |mean: f64| [(); 5].map(|()| mean * (0.9 + 0.2 * rng.f64()));
            let verdicts =
                (0..1000).map(|_| compare_rates(&generate(1.0), &generate(factor)).verdict);
            verdicts.filter(|&verdict| verdict == Verdict::Regression).count()
        };
        assert!(count_regressions(1.0) < 10);
        assert!(count_regressions(0.8) > 990);
    }

    #[test]
    fn a_change_in_the_host_neither_causes_a_regression_nor_hides_one() {
        let slower = Host { slowdown: (1.25, 1.6), ..Host::SHARED };
        let moving = Host { round_trips_ns: &[480.0, 100.0, 480.0], ..Host::SHARED };
        let loaded = Host { run_queue_waits: (0.1, 0.6), ..Host::SHARED };
        // A rebuild can change the reference loop's time a little.
        let rebuilt = Host { slowdown: (1.02, 1.022), ..Host::QUIET };
        for (index, (baseline, current)) in [
            (Host::QUIET, Host::QUIET),
            (Host::QUIET, rebuilt),
            (Host::SHARED, slower),
            (slower, Host::SHARED),
            (Host::SHARED, loaded),
            (Host::SHARED, moving),
            (moving, Host::SHARED),
        ]
        .into_iter()
        .enumerate()
        {
            let (regression_count, pass_count) = count_verdicts(baseline, current, 1.0);
            assert!(regression_count == 0 && pass_count >= 170, "{index}: {pass_count} pass");
            let (regression_count, pass_count) = count_verdicts(baseline, current, 0.8);
            assert!(regression_count >= 198 && pass_count == 0, "{index}: {regression_count}");
        }
    }

    #[test]
    fn a_condition_that_changes_only_between_the_runs_decides_nothing_that_it_could_explain() {
        let throttled = Host { slowdown: (1.4, 1.402), ..Host::QUIET };
        let moved = Host { round_trips_ns: &[480.0], ..Host::QUIET };
        for slower in [throttled, moved] {
            assert_eq!(count_verdicts(Host::QUIET, slower, 1.0), (0, 0));
            assert_eq!(count_verdicts(slower, Host::QUIET, 0.8).1, 0);
            assert_eq!(count_verdicts(Host::QUIET, slower, 0.1), (200, 0));
        }
    }

    #[test]
    fn round_trips_matter_only_to_two_threads() {
        let create_samples = |rate, round_trip_ns, thread_count| {
            let reference_times_ns = vec![4000.0; thread_count];
            vec![
                Sample {
                    rate,
                    round_trip_ns: Some(round_trip_ns),
                    reference_times_ns,
                    run_queue_wait: 0.0
                };
                3
            ]
        };
        let outcomes = [1, 2].map(|thread_count| {
            let baseline = create_samples(100.0, 100.0, thread_count);
            let current = create_samples(50.0, 480.0, thread_count);
            let comparison = CRITERION.compare(&baseline, &current, thread_count);
            assert!((comparison.raw_change + 0.5).abs() < 1e-9);
            (comparison.verdict, comparison.unequal_round_trips_ns)
        });
        let expected = [(Verdict::Regression, None), (Verdict::Inconclusive, Some((100.0, 480.0)))];
        assert_eq!(outcomes, expected);
    }
}
