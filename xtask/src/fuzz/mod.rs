//! `cargo xtask fuzz`.

mod bugs;
mod coverage;
mod planted;
mod target;

use std::fs;

use anyhow::{Context, Result};
use clap::ValueEnum;

use self::target::{Target, create_cargo_fuzz};
use crate::tools::{root, run};

#[derive(clap::Args)]
pub struct Fuzz {
    /// The targets to run. The default is all of them, one after another.
    targets: Vec<Target>,
    /// How long to run each target.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    seconds: u32,
    /// Further options for libFuzzer, such as `-max_len=256` for longer sequences of operations.
    #[arg(last = true)]
    options: Vec<String>,
    /// Leave the code unoptimised, which is quicker for a run of a few seconds.
    #[arg(long, conflicts_with_all = ["coverage", "planted"])]
    unoptimised: bool,
    /// Fuzz nothing, and report the lines that the seeds and the corpus reach.
    #[arg(long, conflicts_with_all = ["targets", "seconds", "options"])]
    coverage: bool,
    /// Plant each known bug in a copy of the source, and fail unless its target finds it with no seeds.
    #[arg(long, conflicts_with_all = ["seconds", "coverage"])]
    planted: bool,
}

/// Leaves out the bookkeeping that costs the most time. A finding still shows its own stack.
const ASAN_OPTIONS: &str =
    "malloc_context_size=0:quarantine_size_mb=4:detect_stack_use_after_return=0";

impl Fuzz {
    pub fn run(self) -> Result<()> {
        let targets =
            if self.targets.is_empty() { Target::value_variants() } else { &self.targets };
        if self.coverage {
            coverage::report_coverage()
        } else if self.planted {
            planted::find_planted_bugs(targets, &self.options)
        } else {
            targets.iter().try_for_each(|&target| self.fuzz_target(target))
        }
    }

    fn fuzz_target(&self, target: Target) -> Result<()> {
        let name = target.to_string();
        let [corpus, seeds] =
            ["corpus", "seeds"].map(|directory| root().join("fuzz").join(directory).join(&name));
        fs::create_dir_all(&corpus)?;
        println!("{name}:");
        // `RUSTC_BOOTSTRAP` would invalidate the builds in the usual target directory.
        run(create_cargo_fuzz("run", &root().join("target/fuzz"))?
            .env("RUSTC_BOOTSTRAP", "1")
            .env("ASAN_OPTIONS", ASAN_OPTIONS)
            .args(self.unoptimised.then_some("--dev"))
            .arg(&name)
            .args([corpus, seeds])
            .arg("--")
            .args(target.list_libfuzzer_options())
            .arg(format!("-max_total_time={}", self.seconds))
            .args(&self.options))
        .with_context(|| format!("`{name}` failed; docs/fuzzing.md says what to do with a finding"))
    }
}
