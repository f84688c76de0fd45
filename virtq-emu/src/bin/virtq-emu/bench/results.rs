//! Each case's statistics, and their table.

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use serde::Serialize;

use super::case::{Case, Device, Setting};
use super::comparison::Comparison;
use super::host;
use super::job::Job;
use super::round::Phase;
use super::samples::find_median_round_trip;
use crate::units::{nanoseconds, si};

/// A column's heading, and one row's cell.
type Column = (&'static str, String);

/// One case's results. Its fields are the keys of `--json`.
#[derive(Serialize)]
pub struct CaseResult {
    #[serde(flatten)]
    pub case: Case,
    pub requests_per_second: f64,
    descriptors_per_second: f64,
    pub latency_p50_ns: u64,
    pub latency_p99_ns: u64,
    pub latency_p999_ns: u64,
    latency_samples: u64,
    kicks_per_request: f64,
    interrupts_per_request: f64,
    /// The full range of `rounds`, over their median.
    spread: f64,
    /// Their interquartile range, over their median. The table shows this one.
    interquartile_spread: f64,
    /// The requests a second of each round.
    pub rounds: Vec<f64>,
    requests: u64,
    device: Device,
    socket: Option<String>,
    version: &'static str,
    processor: &'static str,
    processor_count: usize,
    /// The median of `round_trips_ns`.
    round_trip_ns: Option<f64>,
    round_trips_ns: Vec<Option<f64>>,
    reference_times_ns: Vec<Vec<f64>>,
    run_queue_waits: Vec<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Comparison>,
}

impl CaseResult {
    /// There is at least one round.
    pub fn new(job: &Job, baseline: Option<Comparison>) -> Self {
        let &Job { case, ref phases, ref samples, ref latency, .. } = job;
        let rates = samples.iter().map(|sample| sample.rate).collect_vec();
        let sorted = rates.iter().copied().sorted_by(f64::total_cmp).collect_vec();
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        let quartile = |quarter: usize| sorted[sorted.len() * quarter / 4];
        let total = |count: fn(&Phase) -> u64| phases.iter().map(count).sum::<u64>();
        let requests = total(|phase| phase.requests);
        Self {
            case,
            requests_per_second: median,
            descriptors_per_second: median * case.segments as f64,
            latency_p50_ns: latency.quantile_ns(0.5),
            latency_p99_ns: latency.quantile_ns(0.99),
            latency_p999_ns: latency.quantile_ns(0.999),
            latency_samples: latency.samples(),
            kicks_per_request: total(|phase| phase.kicks) as f64 / requests as f64,
            interrupts_per_request: total(|phase| phase.interrupts) as f64 / requests as f64,
            spread: (sorted[last] - sorted[0]) / median,
            interquartile_spread: (quartile(3) - quartile(1)) / median,
            round_trip_ns: find_median_round_trip(samples),
            round_trips_ns: samples.iter().map(|sample| sample.round_trip_ns).collect(),
            reference_times_ns: samples
                .iter()
                .map(|sample| sample.reference_times_ns.clone())
                .collect(),
            run_queue_waits: samples.iter().map(|sample| sample.run_queue_wait).collect(),
            rounds: rates,
            requests,
            device: job.device,
            socket: job.socket.clone(),
            version: host::VERSION,
            processor: &host::PROCESSOR_NAME,
            processor_count: host::count_processors(),
            baseline,
        }
    }

    pub fn latencies(&self) -> [u64; 3] {
        [self.latency_p50_ns, self.latency_p99_ns, self.latency_p999_ns]
    }

    fn list_settings(&self) -> Vec<Setting> {
        let socket = self.socket.clone().map(|socket| ("socket", socket));
        self.case.settings().into_iter().chain(socket).collect()
    }

    fn format_columns(&self) -> Vec<Column> {
        let [p50, p99, p999] = self.latencies().map(|latency| nanoseconds(latency as f64));
        let spread = match self.rounds.len() {
            1 => "-".into(),
            _ => format!("{:.1}%", self.interquartile_spread * 100.0),
        };
        let mut columns = match self.device {
            Device::Net => vec![("frames/s", si(self.requests_per_second))],
            _ => vec![
                ("requests/s", si(self.requests_per_second)),
                ("descriptors/s", si(self.descriptors_per_second)),
            ],
        };
        columns.extend([
            ("p50", p50),
            ("p99", p99),
            ("p99.9", p999),
            ("kicks/req", format!("{:.4}", self.kicks_per_request)),
            ("interrupts/req", format!("{:.4}", self.interrupts_per_request)),
            ("spread", spread),
        ]);
        columns
    }

    fn format_comparison(&self) -> Vec<Column> {
        let format_percent = |fraction: f64| match fraction {
            ..100.0 => format!("{:+.1}%", fraction * 100.0),
            _ => format!("{:+.0e}%", fraction * 100.0),
        };
        let cells = self.baseline.map_or_else(
            || ["-", "-", "-", "-", "no baseline"].map(String::from),
            |comparison| {
                [
                    si(comparison.requests_per_second),
                    format_percent(comparison.raw_change),
                    format_percent(comparison.change),
                    [comparison.change_low, comparison.change_high]
                        .map(format_percent)
                        .join(" to "),
                    comparison.verdict.to_string(),
                ]
            },
        );
        ["baseline", "raw change", "adjusted change", "95% interval", "verdict"]
            .into_iter()
            .zip(cells)
            .collect()
    }
}

/// The settings that differ between cases, and the shared ones, which are printed once.
pub struct Labels {
    /// For each case, its ring and whatever else varies.
    pub own: Vec<Vec<Setting>>,
    pub shared: Vec<Setting>,
}

impl Labels {
    pub fn new(results: &[CaseResult]) -> Self {
        let all = results.iter().map(|result| result.list_settings()).collect_vec();
        let shared = all[0][1..]
            .iter()
            .filter(|setting| all.iter().all(|settings| settings.contains(setting)))
            .cloned()
            .collect_vec();
        let own = all
            .into_iter()
            .map(|settings| {
                settings.into_iter().filter(|setting| !shared.contains(setting)).collect()
            })
            .collect();
        Self { own, shared }
    }
}

/// Formats settings as in `packed, in-order on`.
pub fn format_settings(settings: &[Setting]) -> String {
    let format_setting = |(name, value): &Setting| match *name {
        "ring" => value.clone(),
        _ => format!("{name} {value}"),
    };
    settings.iter().map(format_setting).join(", ")
}

/// Formats the shared settings, the results, and their comparison with the baseline if there is one.
pub fn format_report(results: &[CaseResult]) -> String {
    let Labels { own, shared } = Labels::new(results);
    let mut parts =
        vec![format_settings(&shared), format_table(&own, results, CaseResult::format_columns)];
    if results.iter().any(|result| result.baseline.is_some()) {
        parts.push(format_table(&own, results, CaseResult::format_comparison));
    }
    parts.join("\n\n")
}

fn format_table(
    labels: &[Vec<Setting>],
    results: &[CaseResult],
    format_row: fn(&CaseResult) -> Vec<Column>,
) -> String {
    let mut table = Table::new();
    for (settings, result) in labels.iter().zip(results) {
        let (names, cells): (Vec<_>, Vec<_>) =
            settings.iter().cloned().chain(format_row(result)).unzip();
        table.set_header(names).add_row(cells);
    }
    table.load_style(presets::NOTHING);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index == 0 {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}
