//! Separates a change in the code's rate from a change in the host's speed, by analysis of covariance.

use std::iter;

use itertools::Itertools;

/// A rate is taken to vary as a power of each host condition, with an exponent from 0 (independent) to
/// -1 (bound by it). The rounds determine it if the condition varies within a run. Otherwise this
/// prior does, and its deviation widens the interval by as much as the condition could explain.
const PRIOR_EXPONENT: f64 = -0.5;
const PRIOR_DEVIATION: f64 = 0.4;

/// Rounds share the host's load, so a run counts as at most this many independent ones.
const MAX_INDEPENDENT_ROUNDS: f64 = 10.0;

/// Identical rates would otherwise give the prior no weight.
const MIN_NOISE: f64 = 1e-4;

/// The change in the mean of a logarithm, at equal covariates.
pub struct Estimate {
    pub change: f64,
    pub standard_error: f64,
    pub degrees_of_freedom: f64,
}

/// Estimates the change from the first `baseline_count` of `log_rates` to the rest. Each covariate has
/// a logarithm for each rate. There are at least three rates, and one on each side.
pub fn estimate_change(
    log_rates: &[f64],
    baseline_count: usize,
    covariates: &[Vec<f64>],
) -> Estimate {
    let count = log_rates.len();
    let degrees_of_freedom = count as f64 - 2.0;
    // After the rounds' rows, each covariate has one row that holds its prior.
    let pad = |column: &[f64]| [column, &vec![0.0; covariates.len()]].concat();
    let predict =
        |row: usize| covariates.iter().map(|column| PRIOR_EXPONENT * column[row]).sum::<f64>();
    let response = pad(&(0..count).map(|row| log_rates[row] - predict(row)).collect_vec());
    let is_current = pad(&(0..count).map(|row| f64::from(row >= baseline_count)).collect_vec());

    // Returns the change, its variance in units of the noise's, and the noise's deviation.
    let fit = |noise: f64| {
        let covariates = covariates.iter().zip(count..).map(|(column, prior_row)| {
            let mut column = pad(column);
            column[prior_row] = noise / PRIOR_DEVIATION;
            column
        });
        let mut basis = Vec::new();
        for column in iter::once(pad(&vec![1.0; count])).chain(covariates) {
            basis.push(orthogonalize(column, &basis));
        }
        let contrast = orthogonalize(is_current.clone(), &basis);
        let variance = dot(&contrast, &contrast).recip();
        let change = dot(&contrast, &response) * variance;
        basis.push(contrast);
        let residuals = orthogonalize(response.clone(), &basis);
        (change, variance, (dot(&residuals, &residuals) / degrees_of_freedom).sqrt().max(MIN_NOISE))
    };
    // The prior's weight depends on the noise, which each fit refines.
    let (change, variance, noise) = (0..4).fold(fit(MIN_NOISE), |(_, _, noise), _| fit(noise));

    let shared_variance = [baseline_count, count - baseline_count]
        .map(|count| (MAX_INDEPENDENT_ROUNDS.recip() - (count as f64).recip()).max(0.0));
    let standard_error = noise * (variance + shared_variance.iter().sum::<f64>()).sqrt();
    Estimate { change, standard_error, degrees_of_freedom }
}

/// Subtracts from `column` its projection on each of the mutually orthogonal `basis`.
fn orthogonalize(mut column: Vec<f64>, basis: &[Vec<f64>]) -> Vec<f64> {
    for vector in basis {
        let scale = dot(&column, vector) / dot(vector, vector);
        iter::zip(&mut column, vector).for_each(|(value, other)| *value -= scale * other);
    }
    column
}

fn dot(first: &[f64], second: &[f64]) -> f64 {
    iter::zip(first, second).map(|(first, second)| first * second).sum()
}
