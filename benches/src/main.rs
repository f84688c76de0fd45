//! Times virtq beside its peers, and prints one line of JSON for each row. `cargo xtask bench` runs
//! it and formats the rows.

mod blk;
mod bulk;
mod devices;
mod drivers;
mod net;
mod null_device;
mod null_ring;
mod ram;
mod rings;
#[path = "../../virtq-emu/src/bin/virtq-emu/bench/round_trip.rs"]
mod round_trip;
mod row;
mod runner;
mod sound;
mod vsock;
mod work;

use std::hint::black_box;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use virtq_timing::Run;

use crate::row::Row;

#[derive(Parser)]
enum Command {
    /// Time rows.
    Time {
        /// Only the rows whose names contain one of these.
        filters: Vec<String>,
        /// How many times each contestant runs.
        #[arg(long)]
        rounds: NonZeroUsize,
        /// A prefix for each row's name.
        #[arg(long, default_value = "")]
        prefix: String,
    },
    /// Run one contestant for a fixed number of requests, inside the function `run_counted`, for
    /// callgrind or perf.
    Count {
        /// The row's exact name.
        row: String,
        /// `virtq`, or a peer's name.
        contestant: String,
        /// The number of requests.
        iterations: usize,
    },
}

fn main() -> Result<()> {
    let mut rows =
        [rings::rows(), blk::rows(), bulk::rows(), net::rows(), vsock::rows(), sound::rows()]
            .into_iter()
            .flatten();
    match Command::parse() {
        Command::Time { filters, rounds, prefix } => {
            for row in rows {
                let name = format!("{prefix}{}", row.name);
                if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
                    let mut record = row.measure(rounds.get());
                    record.name = name;
                    println!("{}", serde_json::to_string(&record)?);
                }
            }
            Ok(())
        }
        Command::Count { row: name, contestant, iterations } => {
            let row = rows.find(|row| row.name == name);
            run_contestant(
                &row.with_context(|| format!("no row is named {name:?}"))?,
                &contestant,
                iterations,
            )
        }
    }
}

fn run_contestant(row: &Row, contestant: &str, iterations: usize) -> Result<()> {
    let granularity = row.sampling.granularity;
    ensure!(
        iterations.is_multiple_of(granularity),
        "iterations is {iterations}; {} needs a multiple of {granularity}",
        row.name
    );
    let (names, mut runs): (Vec<_>, Vec<_>) = (row.create_contestants)().into_iter().unzip();
    let index = names.iter().position(|&name| name == contestant);
    let index = index.with_context(|| {
        format!("{} has no contestant {contestant:?}; it has {names:?}", row.name)
    })?;
    // Lazy allocations happen in this uncounted run.
    runs[index](granularity);
    run_counted(&mut runs[index], iterations);
    Ok(())
}

/// The symbol for callgrind's `--toggle-collect`.
#[unsafe(no_mangle)]
#[inline(never)]
fn run_counted(run: &mut Run, iterations: usize) {
    black_box(run(iterations));
}
