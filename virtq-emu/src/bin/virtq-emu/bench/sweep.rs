//! The options that describe cases, and every combination of them.

use anyhow::ensure;
use itertools::{Itertools, iproduct};

use super::case::{self, Case, Wait};
use crate::units::{Ring, parse_count, parse_switch};

pub const MAX_CASES: usize = 1024;

/// The default depth keeps about this many bytes in flight, at most.
const MAX_DEFAULT_IN_FLIGHT_BYTES: usize = 256 << 20;

/// The values of omitted options, where the ring's capacity allows.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub segments: usize,
    pub bytes: usize,
    pub depth: usize,
    pub batch: usize,
}

impl Defaults {
    pub const EMULATED: Self = Self { segments: 1, bytes: 64, depth: usize::MAX, batch: 32 };
}

#[derive(clap::Parser)]
#[command(next_help_heading = "What to measure (each takes a list, as in --batch 1,8,32)")]
pub struct Sweep {
    /// The ring format
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "split,packed")]
    ring: Vec<Ring>,

    /// Negotiate VIRTIO_F_IN_ORDER
    #[arg(long, value_name = "on|off", value_delimiter = ',', value_parser = parse_switch)]
    #[arg(num_args = 0..=1, default_missing_value = "on", default_value = "off,on")]
    in_order: Vec<bool>,

    /// Put each request's segments in an indirect table
    #[arg(long, value_name = "on|off", value_delimiter = ',', value_parser = parse_switch)]
    #[arg(num_args = 0..=1, default_missing_value = "on", default_value = "off")]
    indirect: Vec<bool>,

    /// Negotiate VIRTIO_F_EVENT_IDX
    #[arg(long, value_name = "on|off", value_delimiter = ',', value_parser = parse_switch)]
    #[arg(num_args = 0..=1, default_missing_value = "on", default_value = "on")]
    event_idx: Vec<bool>,

    /// Ring entries: up to 32768, and a power of two if split
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_count)]
    #[arg(allow_negative_numbers = true, default_value = "256")]
    size: Vec<usize>,

    /// Requests for each submission and kick [default: 32, or the depth if that is less]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    batch: Vec<usize>,

    /// The maximum number of requests in flight [default: all that the ring holds, up to 256 MiB of them]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    depth: Vec<usize>,

    /// Descriptors in each request [default: 1, or 3 with --indirect]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    segments: Vec<usize>,

    /// Bytes in each request, shared among its segments; 4096, 4k and 4KiB are the same
    /// [default: 64, or one for each segment if that is more]
    #[arg(long, value_name = "SIZE", value_delimiter = ',', value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    bytes: Vec<usize>,

    /// 1: driver and device share a thread; 2: each has a thread
    #[arg(long, value_name = "1|2", value_delimiter = ',', default_value = "2")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=2))]
    threads: Vec<u8>,

    /// How the driver waits for completions
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "poll")]
    wait: Vec<Wait>,

    /// The driver writes every byte of the payload, and the device reads and checks it
    #[arg(long, value_name = "on|off", value_delimiter = ',', value_parser = parse_switch)]
    #[arg(num_args = 0..=1, default_missing_value = "on", default_value = "off")]
    touch: Vec<bool>,
}

impl Default for Sweep {
    fn default() -> Self {
        clap::Parser::parse_from(["bench"])
    }
}

impl Sweep {
    /// Every combination, if all of them can run.
    pub fn generate_cases(&self, defaults: Defaults) -> anyhow::Result<Vec<Case>> {
        let default_segments = if self.indirect.contains(&true) { 3 } else { defaults.segments };
        let combinations = iproduct!(
            self.threads.iter().copied(),
            self.wait.iter().copied(),
            self.touch.iter().copied(),
            self.size.iter().copied(),
            values_or_default(&self.segments),
            values_or_default(&self.bytes),
            values_or_default(&self.depth),
            values_or_default(&self.batch),
            // The ring varies fastest, so that comparable rows are adjacent.
            iproduct!(&self.event_idx, &self.indirect, &self.in_order, &self.ring),
        );
        let cases = combinations
            .map(|(threads, wait, touch, size, segments, bytes, depth, batch, features)| {
                let (&event_idx, &indirect, &in_order, &ring) = features;
                let segments = segments.unwrap_or(default_segments);
                let bytes = bytes.unwrap_or(segments.max(defaults.bytes));
                let capacity = case::request_capacity(size, segments, indirect);
                let depth = depth.unwrap_or(
                    capacity
                        .min(MAX_DEFAULT_IN_FLIGHT_BYTES.div_ceil(bytes))
                        .min(defaults.depth.max(batch.unwrap_or(0))),
                );
                let batch = batch.unwrap_or(depth.min(defaults.batch));
                Case {
                    ring,
                    in_order,
                    indirect,
                    event_idx,
                    size,
                    batch,
                    depth,
                    segments,
                    bytes,
                    threads,
                    wait,
                    touch,
                }
            })
            .take(MAX_CASES + 1)
            .collect_vec();
        ensure!(
            cases.len() <= MAX_CASES,
            "the lists make more than {MAX_CASES} combinations; shorten them, or sweep in parts"
        );
        cases.iter().try_for_each(Case::validate)?;
        Ok(cases)
    }
}

/// The values of an option whose default depends on the others. `None` stands for that default.
fn values_or_default(values: &[usize]) -> impl Iterator<Item = Option<usize>> + Clone {
    values.iter().copied().map(Some).chain(values.is_empty().then_some(None))
}
