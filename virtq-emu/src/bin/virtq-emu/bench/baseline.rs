//! An earlier run's `--json` output.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;

use super::case::{Case, Device};
use super::host;
use super::job::Job;
use super::run_queue::MAX_WAIT_FRACTION;
use super::samples::Sample;

const MAX_FILE_LEN: u64 = 64 << 20;

/// The possible rates, in requests a second.
const RATE_RANGE: RangeInclusive<f64> = 1e-9..=1e20;

/// The possible times in a round's conditions. It bounds the number of groups of round trips.
const TIME_RANGE_NS: RangeInclusive<f64> = 1.0..=1e12;

/// The keys that a comparison reads. Version 0.1.0's first files lack the optional ones.
#[derive(Deserialize)]
struct Entry {
    #[serde(flatten)]
    case: Case,
    rounds: Vec<f64>,
    #[serde(default)]
    round_trips_ns: Vec<Option<f64>>,
    #[serde(default)]
    reference_times_ns: Vec<Vec<f64>>,
    #[serde(default)]
    run_queue_waits: Vec<f64>,
    device: Option<Device>,
    socket: Option<String>,
    version: Option<String>,
    processor: Option<String>,
    processor_count: Option<usize>,
}

impl Entry {
    fn to_samples(&self) -> Vec<Sample> {
        let to_sample = |(index, &rate): (usize, _)| Sample {
            rate,
            round_trip_ns: self.round_trips_ns.get(index).copied().flatten(),
            reference_times_ns: self.reference_times_ns.get(index).cloned().unwrap_or_default(),
            run_queue_wait: self.run_queue_waits.get(index).copied().unwrap_or_default(),
        };
        self.rounds.iter().enumerate().map(to_sample).collect()
    }

    fn validate(&self) -> Result<()> {
        self.case.validate()?;
        ensure!(
            self.rounds.len() >= 2,
            "a confidence interval needs a run with --rounds 2 or more"
        );
        for (key, len) in [
            ("round_trips_ns", self.round_trips_ns.len()),
            ("reference_times_ns", self.reference_times_ns.len()),
            ("run_queue_waits", self.run_queue_waits.len()),
        ] {
            ensure!(len == 0 || len == self.rounds.len(), "`{key}` and `rounds` differ in length");
        }
        check_range("rounds", &self.rounds, RATE_RANGE)?;
        check_range("round_trips_ns", self.round_trips_ns.iter().flatten(), TIME_RANGE_NS)?;
        check_range("reference_times_ns", self.reference_times_ns.iter().flatten(), TIME_RANGE_NS)?;
        check_range("run_queue_waits", &self.run_queue_waits, 0.0..=MAX_WAIT_FRACTION)
    }
}

fn check_range<'a>(
    key: &str,
    values: impl IntoIterator<Item = &'a f64>,
    range: RangeInclusive<f64>,
) -> Result<()> {
    match values.into_iter().find(|value| !range.contains(value)) {
        Some(value) => bail!("`{key}` has {value:?}, which is outside {range:?}"),
        None => Ok(()),
    }
}

/// The entries of a file that were measured on one kind of device.
pub struct Baseline {
    entries: Vec<Entry>,
    indices: HashMap<Case, Vec<usize>>,
}

impl Baseline {
    pub fn read(path: &Path, device: Device) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_LEN, "it is larger than {} MiB", MAX_FILE_LEN >> 20);
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        ensure!(
            !text.trim().is_empty(),
            "it is empty; a shell's `>` empties a file before the command runs"
        );
        // Appending with `>>` gives several arrays.
        let arrays = serde_json::Deserializer::from_str(&text).into_iter::<Vec<Entry>>();
        let mut entries: Vec<Entry> = arrays
            .flatten_ok()
            .try_collect()
            .context("it is not the standard output of `virtq-emu bench --json`")?;
        ensure!(!entries.is_empty(), "it has no results");
        for (number, entry) in (1..).zip(&entries) {
            entry.validate().with_context(|| format!("result {number}"))?;
        }
        let (measured, options) = match entries[0].device {
            Some(Device::Blk) => ("a block back end", "--socket"),
            Some(Device::Net) => ("a network back end", "--socket and --device net"),
            _ => ("the emulated device", "no --socket"),
        };
        entries.retain(|entry| entry.device.is_none_or(|recorded| recorded == device));
        ensure!(!entries.is_empty(), "it measured {measured}; run with {options}");
        let indices = entries.iter().map(|entry| entry.case).zip(0..).into_group_map();
        Ok(Self { entries, indices })
    }

    pub fn list_cases(&self) -> Vec<Case> {
        self.entries.iter().map(|entry| entry.case).unique().collect()
    }

    pub fn list_sockets(&self) -> Vec<&str> {
        self.entries.iter().filter_map(|entry| entry.socket.as_deref()).unique().collect()
    }

    /// Returns the rounds of every entry with the job's settings, if there is one. Among those of several
    /// back ends, only the entries with the job's socket count.
    pub fn find_samples(&self, job: &Job) -> Result<Option<Vec<Sample>>> {
        let indices = self.indices.get(&job.case).into_iter().flatten();
        let entries = indices.map(|&index| &self.entries[index]);
        let has_one_back_end = entries.clone().map(|entry| &entry.socket).all_equal();
        let entries = entries.filter(|entry| has_one_back_end || entry.socket == job.socket);
        let current = host::count_processors();
        for recorded in entries.clone().filter_map(|entry| entry.processor_count) {
            ensure!(
                job.case.threads == 1 || (recorded == 1) == (current == 1),
                "two threads share a processor in only one run, so their rates are not comparable: \
                 the processor count is {current}, and the baseline's is {recorded}"
            );
        }
        let samples = entries.flat_map(Entry::to_samples).collect_vec();
        Ok((!samples.is_empty()).then_some(samples))
    }

    /// Describes how the version and the processor differ from this run's.
    pub fn list_differences(&self) -> Vec<String> {
        let describe = |name, recorded: &Option<String>, current: &str| match recorded {
            None => Some("the baseline records no version, processor, device or round trip".into()),
            Some(recorded) => (recorded != current)
                .then(|| format!("the {name} is {current:?}, and the baseline's is {recorded:?}")),
        };
        let differences = self.entries.iter().flat_map(|entry| {
            [
                describe("version", &entry.version, host::VERSION),
                describe("processor", &entry.processor, &host::PROCESSOR_NAME),
            ]
        });
        differences.flatten().unique().take(4).collect()
    }
}
