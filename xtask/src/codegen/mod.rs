//! `cargo xtask codegen`: what loom cannot see, checked in the machine code.
//!
//! The probe in `tests/codegen` runs under `qemu-user`, one instruction at a time, so the check sees
//! each real access with its address and width, however the compiler arranged the code. Then each
//! barrier in turn is taken out of a copy of the source, and the check must fail.

mod isa;
mod rules;
mod trace;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use walkdir::{DirEntry, WalkDir};

use crate::barriers::{self, Site};
use crate::tools::{cargo_for, root, run};
use isa::{Isa, Purpose};

#[derive(clap::Args)]
pub struct Codegen {
    /// The instruction sets to check. The default is all.
    isas: Vec<Isa>,
    /// Remove the barriers on this instruction set only. Each is an instruction on riscv64.
    #[arg(long, value_name = "ISA")]
    remove_on: Option<Isa>,
}

impl Codegen {
    pub fn run(self) -> Result<()> {
        let isas = if self.isas.is_empty() { Isa::value_variants() } else { &self.isas };
        let sites = barriers::find("virtq")?;
        let copy = Scratch::new()?;
        for &isa in isas {
            let missing = copy.missing_barriers(isa)?;
            ensure!(missing.is_empty(), "on {}:\n{}", isa.name(), missing.join("\n"));
            println!("{}: barriers in place, indices whole, register accesses plain", isa.name());
        }
        let isas = self.remove_on.as_ref().map_or(isas, std::slice::from_ref);
        for site in &sites {
            let purpose = Purpose::from_str(&site.kind, true).map_err(anyhow::Error::msg)?;
            copy.weaken(site)?;
            for &isa in isas.iter().filter(|isa| !isa.barriers(purpose, true).is_empty()) {
                let missing = copy.missing_barriers(isa)?;
                let caught = missing.first().with_context(|| {
                    format!("on {}, nothing notices the loss of the barrier at {site}", isa.name())
                })?;
                println!("without {site:<36}{:<9}{caught}", isa.name());
            }
            copy.restore(Path::new(&site.file))?;
        }
        Ok(())
    }
}

/// A copy of the workspace, with a target folder of its own: no other build sees a weakened file.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Result<Self> {
        let copy = Self(root().join("target/codegen/source"));
        if copy.0.exists() {
            fs::remove_dir_all(&copy.0)?;
        }
        let is_source = |entry: &DirEntry| entry.file_name() != "target";
        for entry in WalkDir::new(root()).min_depth(1).into_iter().filter_entry(is_source) {
            let path = entry?.into_path();
            if path.extension().is_some_and(|kind| kind == "rs" || kind == "toml" || kind == "lock")
            {
                copy.restore(path.strip_prefix(root())?)?;
            }
        }
        Ok(copy)
    }

    /// Makes a file equal to the workspace's, with a new time, so that cargo builds it again.
    fn restore(&self, file: &Path) -> Result<()> {
        let copy = self.0.join(file);
        fs::create_dir_all(copy.parent().expect("it is in the copy"))?;
        Ok(fs::write(copy, fs::read(root().join(file))?)?)
    }

    /// Takes away a barrier's device-grade form. A ring's barrier keeps the form for CPUs.
    fn weaken(&self, site: &Site) -> Result<()> {
        let path = self.0.join(&site.file);
        let mut lines: Vec<_> = fs::read_to_string(&path)?.lines().map(String::from).collect();
        let line = &mut lines[site.line - 1];
        ensure!(line.ends_with(");"), "{site}: give the barrier a line of its own");
        *line = if site.is_for_registers() {
            String::new()
        } else {
            let mem = "crate::mem";
            let (door, kind) =
                (format!("<{mem}::AtomicAccess as {mem}::MemoryAccess>"), &site.kind);
            format!("{door}::barrier({mem}::Barrier::{kind}, {mem}::BarrierScope::Smp);")
        };
        lines.insert(0, "#![allow(unused)]".into());
        Ok(fs::write(path, lines.join("\n"))?)
    }

    fn missing_barriers(&self, isa: Isa) -> Result<Vec<String>> {
        let target = self.0.with_file_name("build");
        let mut build = cargo_for("build", isa.target(), "core")?;
        build.current_dir(&self.0).arg("--target-dir").arg(&target);
        // Nothing relocates the probe when it is loaded.
        build.env("RUSTFLAGS", "-Crelocation-model=static");
        // Each weakening changes one line.
        build.env("CARGO_INCREMENTAL", "1");
        run(build.args(["--quiet", "--release", "--package=virtq-probe"]))?;
        let steps = trace::trace(isa, &target.join(isa.target()).join("release/virtq-probe"))?;
        rules::missing_barriers(isa, &steps).with_context(|| format!("on {}", isa.name()))
    }
}
