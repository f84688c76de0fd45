//! `cargo xtask footprint`: links the programs in `xtask/footprint`, measures them, and enforces
//! [`limits`].

mod build;
mod call_graph;
mod indirect_calls;
mod page_frames;
mod program;

use anyhow::{Result, ensure};
use itertools::iproduct;

use self::build::{Build, RISCV32I, RISCV64, Rings, THUMB};
use self::call_graph::CallGraph;
use crate::tools::new_table;

/// Exceeding a limit fails the command. A limit is its target, or just above the current measurement
/// where that misses the target, so that the gap cannot grow.
mod limits {
    use super::Rings;

    /// Each program, its ring formats, and the target and the limit for its code size divided by that of
    /// its counterpart named `peer_*`.
    pub const CODE_RATIO: [(&str, Rings, f64, f64); 4] = [
        ("blk", Rings::Both, 2.5, 3.6),
        ("blk", Rings::Split, 2.0, 3.35),
        ("four_drivers", Rings::Both, 2.5, 2.5),
        ("four_drivers", Rings::Split, 2.0, 2.3),
    ];

    /// The target and the limit for peak stack depth, in bytes. The first suffix that matches an entry
    /// point's name applies.
    pub const STACK_DEPTH: [(&str, u64, u64); 3] =
        [("Blk::new", 2048, 2048), ("Blk::read", 1024, 2240), ("::new", 3072, 3072)];

    /// Page frames for 16 buffers of 4096 bytes.
    pub const PAGE_FRAMES: usize = 18;
}

/// Each has a program named `stack_*`.
const DRIVERS: [&str; 12] = [
    "blk", "net", "gpu", "input", "console", "vsock", "rng", "ninep", "fs", "balloon", "sound",
    "rtc",
];

/// `opt-level` "z" and 3. Both use LTO, which gives the call graph one LLVM module to read.
const STACK_PROFILES: [&str; 2] = ["small", "fast"];

/// Each profile and its ring formats, and the targets on which they must link no panic.
const PANIC_BUILDS: [(&str, Rings, &[&str]); 4] = [
    ("release", Rings::Split, &[RISCV64]),
    ("release", Rings::Both, &[RISCV64, RISCV32I, THUMB]),
    ("small", Rings::Split, &[RISCV64]),
    ("small", Rings::Both, &[RISCV64]),
];

#[derive(clap::Args)]
pub struct Footprint {
    /// Only the measurements whose names contain one of these. The names are
    /// `code/{blk,four_drivers}/{default,split}`, `stack/DRIVER/{small,fast}`, `stack/peer`,
    /// `stack/planted`, `frames` and `panics`.
    filters: Vec<String>,
    /// Also list each program's functions by size, and each entry point's deepest call chain.
    #[arg(long, short)]
    verbose: bool,
}

/// The limits that were exceeded.
type Failures = Vec<String>;

impl Footprint {
    pub fn run(self) -> Result<()> {
        let measurements = [
            self.measure_code()?,
            self.measure_stack()?,
            self.measure_page_frames()?,
            self.find_panics()?,
        ];
        let is_any_selected = measurements.iter().any(Option::is_some);
        ensure!(is_any_selected, "no measurement's name contains any of {:?}", self.filters);
        let failures: Failures = measurements.into_iter().flatten().flatten().collect();
        ensure!(failures.is_empty(), "over the limits:\n{}", failures.join("\n"));
        Ok(())
    }

    fn is_selected(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    fn measure_code(&self) -> Result<Option<Failures>> {
        let mut failures = Failures::new();
        let mut table = new_table(
            &["program", "features"],
            &["code", "peer's code", "ratio", "target", "limit", "constants", "peer's constants"],
        );
        for (name, rings, target, limit) in limits::CODE_RATIO {
            let label = format!("code/{name}/{rings}");
            if !self.is_selected(&label) {
                continue;
            }
            let program = Build::new("small", rings).link(name)?;
            let peer = Build::with_peer("small").link(&format!("peer_{name}"))?;
            let ratio = program.code_size as f64 / peer.code_size as f64;
            table.add_row([
                format!("`{name}`"),
                rings.to_string(),
                program.code_size.to_string(),
                peer.code_size.to_string(),
                format!("{ratio:.2}"),
                target.to_string(),
                limit.to_string(),
                program.constant_size.to_string(),
                peer.constant_size.to_string(),
            ]);
            if ratio > limit {
                let (size, max_size) = (program.code_size, (peer.code_size as f64 * limit) as u64);
                failures.push(format!("{label}: {size} bytes of code, limit {max_size}"));
            }
            if self.verbose {
                println!("\n{label}\n  code  frame  function");
                for function in &program.functions {
                    println!("{:6} {:6}  {}", function.size, function.frame_size, function.name);
                }
            }
        }
        Ok((!table.is_empty()).then(|| {
            println!("\n### Code size\n\n{table}");
            failures
        }))
    }

    fn measure_stack(&self) -> Result<Option<Failures>> {
        let mut failures = Failures::new();
        let is_planted_selected = self.is_selected("stack/planted");
        if is_planted_selected {
            let depths = self.measure_depths(Build::new("small", Rings::Both), "planted")?;
            let is_expected = matches!(depths[..], [(_, 2000..2400)]);
            ensure!(is_expected, "two planted frames of 1000 bytes measured as {depths:?}");
        }
        let peer_depths = match self.is_selected("stack/peer") {
            true => self.measure_depths(Build::with_peer("small"), "peer")?,
            false => Vec::new(),
        };
        // For each entry point, its depth under each profile.
        let mut rows: Vec<(String, [Option<u64>; 2])> = Vec::new();
        for (driver, (column, profile)) in iproduct!(DRIVERS, STACK_PROFILES.iter().enumerate()) {
            if !self.is_selected(&format!("stack/{driver}/{profile}")) {
                continue;
            }
            for (name, depth) in self.measure_depths(Build::new(profile, Rings::Both), driver)? {
                if let Some((_, limit)) = get_stack_limits(&name)
                    && depth > limit
                {
                    failures.push(format!(
                        "stack/{driver}/{profile}: {name} needs {depth} bytes, limit {limit}"
                    ));
                }
                let index = rows.iter().position(|row| row.0 == name).unwrap_or_else(|| {
                    rows.push((name, [None; 2]));
                    rows.len() - 1
                });
                rows[index].1[column] = Some(depth);
            }
        }
        let mut table =
            new_table(&["entry point"], &["small", "fast", "target", "limit", "peer, small"]);
        for (name, [small, fast]) in &rows {
            let peer = peer_depths.iter().find(|peer| peer.0 == *name).map(|peer| peer.1);
            let (target, limit) = get_stack_limits(name).unzip();
            let cells = [*small, *fast, target, limit, peer]
                .map(|bytes| bytes.map_or_else(String::new, |bytes| bytes.to_string()));
            table.add_row([format!("`{name}`")].into_iter().chain(cells));
        }
        if !rows.is_empty() {
            println!("\n### Peak stack depth\n\n{table}");
        }
        Ok((is_planted_selected || !peer_depths.is_empty() || !rows.is_empty()).then_some(failures))
    }

    /// Returns the name and peak stack depth of each entry point of the program `stack_{name}`.
    fn measure_depths(&self, build: Build, name: &str) -> Result<Vec<(String, u64)>> {
        let (program, llvm_ir) = build.link_with_llvm_ir(&format!("stack_{name}"))?;
        let mut graph = CallGraph::new(&program, &llvm_ir);
        let mut depths = Vec::new();
        for (index, function) in program.functions.iter().enumerate() {
            let Some(entry_point) = function.symbol.strip_prefix("entry:") else { continue };
            let chain = graph.find_deepest_chain(index);
            if self.verbose {
                println!("\nstack/{name}/{}: {entry_point}, {} bytes", build.profile, chain.depth);
                for function in chain.functions.iter().rev().map(|&index| &program.functions[index])
                {
                    println!("{:6}  {}", function.frame_size, function.name);
                }
            }
            depths.push((entry_point.to_owned(), chain.depth));
        }
        ensure!(!depths.is_empty(), "stack_{name} has no entry point");
        depths.sort_by_key(|(name, _)| (!name.ends_with("::new"), name.clone()));
        Ok(depths)
    }

    fn measure_page_frames(&self) -> Result<Option<Failures>> {
        if !self.is_selected("frames") {
            return Ok(None);
        }
        let (count, limit) = (page_frames::count_for_buffers(16, 4096)?, limits::PAGE_FRAMES);
        let summary =
            format!("16 buffers of 4096 bytes take {count} page frames; the limit is {limit}");
        println!("\n### Page frames\n\n{summary}.");
        Ok(Some(Vec::from_iter((count > limit).then(|| format!("frames: {summary}")))))
    }

    fn find_panics(&self) -> Result<Option<Failures>> {
        if !self.is_selected("panics") {
            return Ok(None);
        }
        // The compiler gives every `async fn` a panic, for a poll after completion, so `tasks` has one.
        const PROGRAMS: [&str; 6] = ["blk", "four_drivers", "zero_copy", "pci", "tasks", "panics"];
        let mut failures = Failures::new();
        let mut table = new_table(&["target", "profile", "features"], &PROGRAMS[..5]);
        for (profile, rings, targets) in PANIC_BUILDS {
            for (target, programs) in
                targets.iter().zip(Build::new(profile, rings).link_all(targets, &PROGRAMS)?)
            {
                let mut cells = vec![target.to_string(), profile.into(), rings.to_string()];
                for (name, program) in PROGRAMS.into_iter().zip(programs) {
                    let (label, panics) =
                        (format!("{target} {profile} {rings}"), program.find_panics());
                    if name == "panics" {
                        ensure!(!panics.is_empty(), "{label}: the planted panic was not found");
                        continue;
                    }
                    let note = if panics.is_empty() { "" } else { ", links a panic" };
                    cells.push(format!("{}{note}", program.code_size));
                    if !panics.is_empty() && name != "tasks" {
                        failures
                            .push(format!("panics: {label}: {name} links {}", panics.join(", ")));
                    }
                }
                table.add_row(cells);
            }
        }
        println!("\n### Code size and panics on each target\n\n{table}");
        Ok(Some(failures))
    }
}

/// The target and the limit for `entry_point`.
fn get_stack_limits(entry_point: &str) -> Option<(u64, u64)> {
    let row = limits::STACK_DEPTH.iter().find(|(suffix, ..)| entry_point.ends_with(suffix));
    row.map(|&(_, target, limit)| (target, limit))
}
