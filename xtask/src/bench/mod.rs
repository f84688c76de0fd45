//! `cargo xtask bench`: builds and runs the benchmarks, and prints their rows as Markdown or JSON.

#[cfg(target_os = "linux")]
mod guest;
mod markdown;
#[cfg(target_os = "linux")]
mod serve_blk;
#[cfg(target_os = "linux")]
mod serve_net;
#[cfg(target_os = "linux")]
mod virtual_machine;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use virtq_timing::{ENVIRONMENT, Record};

use crate::tools::{cargo, output};

/// Starts the name of each row that is measured under cargo's default release profile.
const DEFAULT_PROFILE_PREFIX: &str = "default-profile/";

#[derive(clap::Args)]
pub struct Bench {
    /// Only the rows whose names contain one of these.
    filters: Vec<String>,
    /// Print one JSON array instead of the Markdown of docs/performance.md.
    #[arg(long)]
    json: bool,
    /// How many times each contestant runs.
    #[arg(long, default_value = "101")]
    rounds: NonZeroUsize,
    /// The cargo profiles to build and measure.
    #[arg(long, value_delimiter = ',', default_value = "tuned,release")]
    profile: Vec<Profile>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Profile {
    /// Fat LTO and one codegen unit.
    Tuned,
    /// Cargo's default release profile.
    Release,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let mut records = Vec::new();
        let is_selected = |name: &str| {
            self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
        };
        // The host benchmarks take a while to build, and have no row that such a filter could select.
        let excludes_host_rows =
            |filter: &String| filter.starts_with("serve") || filter.starts_with("guest");
        if self.filters.is_empty() || !self.filters.iter().all(excludes_host_rows) {
            for &profile in &self.profile {
                records.extend(self.measure_host_rows(profile)?);
            }
        }
        #[cfg(target_os = "linux")]
        {
            if is_selected(serve_blk::NAME) {
                eprintln!("building and timing `virtq-emu serve blk`");
                records.push(serve_blk::measure_row(self.rounds)?);
            }
            records.extend(serve_net::measure_rows(is_selected, self.rounds)?);
            records.extend(guest::measure_rows(is_selected, self.rounds.get())?);
        }
        ensure!(!records.is_empty(), "no row's name contains any of {:?}", self.filters);
        if self.json {
            println!("{}", serde_json::to_string_pretty(&records)?);
            return Ok(());
        }
        markdown::print_records(&records, self.rounds.get())
    }

    fn measure_host_rows(&self, profile: Profile) -> Result<Vec<Record>> {
        let (name, prefix) = match profile {
            Profile::Tuned => ("tuned", ""),
            Profile::Release => ("release", DEFAULT_PROFILE_PREFIX),
        };
        eprintln!("building and timing under the {name} profile");
        let lines = output(
            cargo()
                .args(["run", "--quiet", "--package=virtq-benches", "--profile", name, "--"])
                .args(["time", "--prefix", prefix, "--rounds", &self.rounds.to_string()])
                .args(&self.filters)
                .envs(ENVIRONMENT),
        )?;
        let parse_record = |line| {
            let mut record: Record = serde_json::from_str(line)?;
            if profile == Profile::Release {
                // Without LTO the target is only to be ahead.
                record.target = record.target.min(1.0);
            }
            Ok(record)
        };
        lines.lines().map(parse_record).collect()
    }
}
