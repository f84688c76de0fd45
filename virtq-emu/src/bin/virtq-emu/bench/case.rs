//! One combination of settings, and whether it can run.

use std::fmt;

use anyhow::ensure;
use clap::ValueEnum;
use indicatif::HumanBytes;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use virtq::{Buffer, Features, Options};

use crate::units::Ring;

/// The maximum guest memory for one case.
const MAX_MEMORY: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    #[value(alias = "polling")]
    Poll,
    #[value(alias = "interrupts", alias = "irq")]
    Interrupt,
}

/// The device that a case runs on: the emulated one, or a back end's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    #[value(skip)]
    Emulated,
    #[value(alias = "block")]
    Blk,
    #[value(alias = "network")]
    Net,
}

/// The options of the same names explain these. No count in a valid case is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Case {
    pub ring: Ring,
    pub in_order: bool,
    pub indirect: bool,
    pub event_idx: bool,
    pub size: usize,
    pub batch: usize,
    pub depth: usize,
    pub segments: usize,
    pub bytes: usize,
    pub threads: u8,
    pub wait: Wait,
    pub touch: bool,
}

/// The options that do not apply to a back end.
pub const EMULATED_OPTIONS: [&str; 3] = ["segments", "threads", "touch"];

/// An option's name, and its value as it would be typed.
pub type Setting = (&'static str, String);

/// Formats settings as in `--ring packed --in-order on`.
pub fn format_options(settings: impl IntoIterator<Item = Setting>) -> String {
    settings.into_iter().map(|(name, value)| format!("--{name} {value}")).join(" ")
}

/// How many requests a ring of `size` entries holds.
pub fn request_capacity(size: usize, segments: usize, indirect: bool) -> usize {
    if indirect { size } else { size / segments }
}

impl Case {
    pub fn validate(&self) -> anyhow::Result<()> {
        let Self { size, batch, depth, segments, bytes, indirect, .. } = *self;
        ensure!(matches!(self.threads, 1 | 2), "--threads {} is not 1 or 2", self.threads);
        ensure!(size <= 32768, "--size {size} is too large: a ring has at most 32768 entries");
        ensure!(
            self.ring == Ring::Packed || size.is_power_of_two(),
            "--size {size} is impossible on a split ring, whose size is a power of two; \
             use --size {}, or --ring packed",
            size.next_power_of_two()
        );
        ensure!(
            segments <= size,
            "--segments {segments} does not fit --size {size}: a request may not have more \
             descriptors than the ring has entries, even in an indirect table"
        );
        ensure!(
            segments <= bytes,
            "--bytes {bytes} is too few for --segments {segments}: each segment needs a byte"
        );
        for (option, count) in [("batch", batch), ("depth", depth), ("segments", segments)] {
            ensure!(count != 0, "--{option} is 0");
        }
        let capacity = request_capacity(size, segments, indirect);
        let advice =
            if capacity < size { "raise --size, or add --indirect" } else { "raise --size" };
        for (option, count) in [("depth", depth), ("batch", batch)] {
            ensure!(
                count <= capacity,
                "--{option} {count} does not fit: --size {size} with --segments {segments} \
                 allows {capacity} in flight; {advice}"
            );
        }
        ensure!(
            batch <= depth,
            "--batch {batch} is more than --depth {depth}, and a whole batch is in flight at once"
        );
        ensure!(
            self.memory_size() <= MAX_MEMORY,
            "--depth {depth} with --bytes {bytes}{} needs more guest memory than the limit of {}; \
             lower one of them",
            if indirect {
                format!(" and {size} indirect tables of {segments}")
            } else {
                String::new()
            },
            HumanBytes(MAX_MEMORY as u64),
        );
        Ok(())
    }

    /// Enough guest memory for the buffers, the indirect tables and the ring, with their padding.
    pub fn memory_size(&self) -> usize {
        let buffers = self.bytes.saturating_add(4 * Buffer::HEADROOM).saturating_mul(self.depth);
        let table = if self.indirect { 16 * self.segments } else { 0 };
        buffers.saturating_add(self.size * (32 + table) + (64 << 10))
    }

    /// The ring features that the case is about, each with whether it is on.
    pub fn features(&self) -> [(Features, bool); 4] {
        [
            (Features::RING_PACKED, self.ring == Ring::Packed),
            (Features::IN_ORDER, self.in_order),
            (Features::INDIRECT_DESC, self.indirect),
            (Features::EVENT_IDX, self.event_idx),
        ]
    }

    /// The driver's options for this case.
    pub fn options(&self) -> Options {
        let off = self.features().into_iter().filter(|(_, on)| !on).map(|(feature, _)| feature);
        Options::new()
            .queue_size(self.size as u16)
            .indirect_entries(self.segments as u16)
            .without(off.collect())
    }

    pub fn settings(&self) -> [Setting; 12] {
        let switch = |on| String::from(if on { "on" } else { "off" });
        [
            ("ring", self.ring.to_string()),
            ("in-order", switch(self.in_order)),
            ("indirect", switch(self.indirect)),
            ("event-idx", switch(self.event_idx)),
            ("size", self.size.to_string()),
            ("batch", self.batch.to_string()),
            ("depth", self.depth.to_string()),
            ("segments", self.segments.to_string()),
            ("bytes", self.bytes.to_string()),
            ("threads", self.threads.to_string()),
            ("wait", format!("{:?}", self.wait).to_lowercase()),
            ("touch", switch(self.touch)),
        ]
    }
}

/// The options that would run this case alone.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_options(self.settings()))
    }
}
