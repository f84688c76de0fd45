//! The fuzz targets, and how they are built and run.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools::{cargo, output};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Target {
    /// Our driver's queue under a hostile device.
    Driver,
    /// Our device's queue under a hostile driver.
    Device,
    /// What `virtq-emu inspect` reports for that driver's rings.
    Inspect,
    /// Valid rings, compared with virtio-queue.
    Peer,
    /// Whole devices over MMIO and PCI, in both directions.
    Registers,
}

impl Target {
    pub fn list_libfuzzer_options(self) -> [&'static str; 8] {
        // A dozen steps or so fill and wrap a tiny ring. Whole devices need more.
        let max_len = match self {
            Self::Driver => "-max_len=32",
            Self::Device | Self::Inspect | Self::Peer => "-max_len=40",
            Self::Registers => "-max_len=160",
        };
        [
            max_len,
            // Short inputs end before their first request.
            "-len_control=0",
            // Ranking and shrinking inputs would take as long as running them.
            "-entropic=0",
            "-reduce_inputs=0",
            "-timeout=60",
            "-verbosity=0",
            "-print_funcs=0",
            "-print_final_stats=1",
        ]
    }
}

/// Returns a `cargo fuzz` command that builds in `target_directory`.
pub fn create_cargo_fuzz(subcommand: &str, target_directory: &Path) -> Result<Command> {
    output(cargo().args(["fuzz", "--version"]))
        .context("cargo-fuzz is missing: run `cargo install cargo-fuzz --locked`")?;
    let mut command = cargo();
    command.args(["fuzz", subcommand, "--features=libfuzzer", "--codegen-units=16"]);
    // Inputs are choices, not values to match, so tracing comparisons would only cost time.
    command.args(["--no-trace-compares", "--target-dir"]).arg(target_directory);
    Ok(command)
}
