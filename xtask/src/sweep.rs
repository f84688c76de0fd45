//! `cargo xtask sweep`: times every driver against the emulator, under cargo's default profile.

use anyhow::Result;

use crate::tools::{cargo, run};

#[derive(clap::Args)]
pub struct Sweep {
    /// Only the rows whose names contain one of these.
    filters: Vec<String>,
}

impl Sweep {
    pub fn run(self) -> Result<()> {
        run(cargo()
            .args(["run", "--quiet", "--release", "--package=virtq-benches", "--bin=sweep", "--"])
            .args(self.filters)
            .envs(virtq_timing::ENVIRONMENT))
    }
}
