//! Times every driver, through every way of calling it, against the emulator: driver and device
//! together, on one thread. `cargo xtask sweep` runs it.

mod fixture;
mod growth;
mod interfaces;

use std::time::{Duration, Instant};

use clap::Parser;
use comfy_table::{CellAlignment, Table, presets};
use virtq_timing::{Run, Sampling, Summary, sample_rounds};

/// Does one unit of work, and checks its result.
type Job = Box<dyn FnMut()>;

#[derive(Parser)]
struct Arguments {
    /// Only the rows whose names contain one of these.
    filters: Vec<String>,
    /// How many times each cell is timed.
    #[arg(long, default_value = "21", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

fn main() {
    let Arguments { filters, rounds } = Arguments::parse();
    let is_selected =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));

    let mut calls =
        new_table(["call", "polling, ns", "blocking, ns", "async, ns", "best, GB/s", "spread"]);
    for row in interfaces::rows().into_iter().filter(|row| is_selected(&row.name)) {
        let summaries = measure_jobs((row.jobs)(), rounds);
        let times = summaries.map(|summary| Some(summary?.median));
        let best = times.iter().flatten().copied().fold(f64::INFINITY, f64::min);
        let cells = times.map(|ns| ns.map_or_else(String::new, |ns| format!("{ns:.0}")));
        let rate = format!("{:.2}", row.bytes as f64 / best);
        calls.add_row([row.name].into_iter().chain(cells).chain([rate, format_spread(&summaries)]));
    }
    println!("{calls}\n");

    let mut costs =
        new_table(["cost of", "usual, ns", "extreme, ns", "extreme over usual", "spread"]);
    for row in growth::rows().into_iter().filter(|row| is_selected(row.name)) {
        let [(usual, few), (extreme, many)] = (row.cases)();
        let summaries = measure_jobs([Some(usual), Some(extreme)], rounds);
        let times = summaries.map(|summary| summary.unwrap().median);
        let (usual, extreme) = (times[0] / few as f64, times[1] / many as f64);
        let cells = [usual, extreme, extreme / usual].map(|figure| format!("{figure:.1}"));
        costs.add_row(
            [row.name.to_owned()].into_iter().chain(cells).chain([format_spread(&summaries)]),
        );
    }
    println!("{costs}");
}

fn new_table<const N: usize>(header: [&str; N]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header);
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

/// Summarises the nanoseconds that each of `jobs` takes.
fn measure_jobs<const N: usize>(jobs: [Option<Job>; N], round_count: u16) -> [Option<Summary>; N] {
    let is_present = jobs.each_ref().map(Option::is_some);
    let into_run = |mut job: Job| -> Run {
        Box::new(move |count| {
            let start = Instant::now();
            (0..count).for_each(|_| job());
            start.elapsed()
        })
    };
    let mut runs: Vec<_> = jobs.into_iter().flatten().map(into_run).collect();
    let sampling = Sampling { duration: Duration::from_millis(1), granularity: 1 };
    let rounds = sample_rounds(&mut runs, sampling, round_count.into(), || ());
    let mut summaries = (0..).map(|index| Summary::of_run(&rounds, index));
    is_present.map(|is_present| is_present.then(|| summaries.next()).flatten())
}

/// The largest spread among a row's cells.
fn format_spread(summaries: &[Option<Summary>]) -> String {
    let spread = summaries.iter().flatten().map(|summary| summary.spread).fold(0.0, f64::max);
    format!("{:.0}%", spread * 100.0)
}
