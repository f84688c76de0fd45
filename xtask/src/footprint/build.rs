//! Linking the programs in `xtask/footprint`.

use std::path::PathBuf;
use std::process::Command;
use std::{fmt, fs};

use anyhow::{Context, Result};

use super::program::Program;
use crate::tools::{cargo_for_each, root, run};

pub const RISCV64: &str = "riscv64gc-unknown-none-elf";
/// It has no compare-and-swap.
pub const RISCV32I: &str = "riscv32i-unknown-none-elf";
/// It has no 64-bit atomics.
pub const THUMB: &str = "thumbv7em-none-eabi";

/// The ring formats that virtq is built with.
#[derive(Clone, Copy, PartialEq)]
pub enum Rings {
    Both,
    Split,
}

impl fmt::Display for Rings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Both { "default" } else { "split" })
    }
}

#[derive(Clone, Copy)]
pub struct Build {
    pub profile: &'static str,
    features: &'static str,
}

impl Build {
    pub fn new(profile: &'static str, rings: Rings) -> Self {
        Self { profile, features: if rings == Rings::Both { "virtq/default" } else { "" } }
    }

    pub fn with_peer(profile: &'static str) -> Self {
        Self { profile, features: "virtq/default,peer" }
    }

    /// Links the program `name` for riscv64.
    pub fn link(self, name: &str) -> Result<Program> {
        run(self.create_command("build", &[RISCV64])?.args(["--bin", name]))?;
        Program::read(&self.get_output_path(RISCV64, name))
    }

    /// As [`link`](Self::link), and also returns the optimised LLVM IR.
    pub fn link_with_llvm_ir(self, name: &str) -> Result<(Program, String)> {
        let path = self.get_output_path(RISCV64, &format!("{name}.ll"));
        let emit = format!("--emit=llvm-ir={}", path.display());
        run(self.create_command("rustc", &[RISCV64])?.args(["--bin", name, "--", &emit]))?;
        let llvm_ir =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((Program::read(&self.get_output_path(RISCV64, name))?, llvm_ir))
    }

    /// Links each of `names` for each of `targets`. The result is indexed by target first.
    pub fn link_all(self, targets: &[&str], names: &[&str]) -> Result<Vec<Vec<Program>>> {
        let binaries = names.iter().flat_map(|name| ["--bin", name]);
        run(self.create_command("build", targets)?.args(binaries))?;
        let read_all = |target: &&str| {
            names.iter().map(|name| Program::read(&self.get_output_path(target, name))).collect()
        };
        targets.iter().map(read_all).collect()
    }

    fn create_command(self, subcommand: &str, targets: &[&str]) -> Result<Command> {
        let mut cargo = cargo_for_each(subcommand, targets, "core,alloc")?;
        cargo.current_dir(get_source_directory());
        cargo.args(["--quiet", "--profile", self.profile, "--features", self.features]);
        cargo.arg("--target-dir").arg(get_source_directory().join("target"));
        cargo.env("RUSTC_BOOTSTRAP", "1").env("RUSTFLAGS", "-Zemit-stack-sizes");
        Ok(cargo)
    }

    fn get_output_path(self, target: &str, name: &str) -> PathBuf {
        get_source_directory().join("target").join(target).join(self.profile).join(name)
    }
}

fn get_source_directory() -> PathBuf {
    root().join("xtask/footprint")
}
