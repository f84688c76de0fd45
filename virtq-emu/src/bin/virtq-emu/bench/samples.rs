//! Each round's rate, with the state of the host while it ran.

use itertools::Itertools;

/// One round.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub rate: f64,
    pub round_trip_ns: Option<f64>,
    /// The reference loop's time on each thread's processor, or none if it was not measured.
    pub reference_times_ns: Vec<f64>,
    /// The largest fraction of the round for which a thread waited for a processor.
    pub run_queue_wait: f64,
}

/// Returns each side's samples that have all of the conditions on which `thread_count` threads depend.
pub fn select_complete(sides: [&[Sample]; 2], thread_count: usize) -> [Vec<&Sample>; 2] {
    // On one processor there is no round trip.
    let needs_round_trip = thread_count > 1
        && sides.into_iter().flatten().any(|sample| sample.round_trip_ns.is_some());
    let is_complete = |sample: &&Sample| {
        sample.reference_times_ns.len() == thread_count
            && (sample.round_trip_ns.is_some() || !needs_round_trip)
    };
    sides.map(|side| side.iter().filter(is_complete).collect())
}

/// Whether two round trips are within the variation of one placement of the processors.
pub fn is_same_placement(first_ns: f64, second_ns: f64) -> bool {
    first_ns.max(second_ns) <= first_ns.min(second_ns) * 1.4
}

/// Returns the lower median, which is one of the measured values.
pub fn find_median_round_trip(samples: &[Sample]) -> Option<f64> {
    let round_trips = samples.iter().filter_map(|sample| sample.round_trip_ns);
    let sorted = round_trips.sorted_by(f64::total_cmp).collect_vec();
    sorted.get(sorted.len().checked_sub(1)? / 2).copied()
}

/// Returns columns with the logarithms of the conditions, for samples from [`select_complete`].
pub fn list_covariates(samples: &[&Sample], thread_count: usize) -> Vec<Vec<f64>> {
    let list_reference_times =
        |index: usize| samples.iter().map(|sample| sample.reference_times_ns[index].ln()).collect();
    let mut covariates = (0..thread_count).map(list_reference_times).collect_vec();
    covariates.push(samples.iter().map(|sample| -(1.0 - sample.run_queue_wait).ln()).collect());
    if thread_count > 1 {
        let round_trips = samples.iter().filter_map(|sample| sample.round_trip_ns);
        covariates.extend(classify_round_trips(round_trips));
    }
    covariates
}

/// Groups similar round trips, and returns a column for each group but the first. A group is one
/// placement of the processors, and the variation within it predicts nothing about another.
fn classify_round_trips(round_trips_ns: impl Iterator<Item = f64>) -> Vec<Vec<f64>> {
    let mut groups: Vec<f64> = Vec::new();
    let find_group = |ns| {
        groups.iter().copied().find(|&group| is_same_placement(group, ns)).unwrap_or_else(|| {
            groups.push(ns);
            ns
        })
    };
    let memberships = round_trips_ns.map(find_group).collect_vec();
    let create_column = |&group: &f64| {
        let log_ratio = (group / groups[0]).ln();
        memberships.iter().map(|&own| if own == group { log_ratio } else { 0.0 }).collect()
    };
    groups.iter().skip(1).map(create_column).collect()
}
