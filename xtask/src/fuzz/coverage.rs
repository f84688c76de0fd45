//! `cargo xtask fuzz --coverage`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools::{cargo, new_table, output, root, run};

/// Each row of the report, and its source directory.
const ROWS: [(&str, &str); 8] = [
    ("The driver's rings", "virtq/src/queue/ring"),
    ("Calls, pipelines and direct DMA", "virtq/src/queue/exchange"),
    ("Receive and transmit queues", "virtq/src/queue/buffered"),
    ("Transports", "virtq/src/transport"),
    ("Drivers", "virtq/src/drivers"),
    ("The device's rings", "virtq-emu/src/queue/ring"),
    ("The ring checker and inspector", "virtq-emu/src/queue/check"),
    ("Device models", "virtq-emu/src/devices"),
];

pub fn report_coverage() -> Result<()> {
    let [profdata, cov] = [find_llvm_tool("llvm-profdata")?, find_llvm_tool("llvm-cov")?];
    let directory = root().join("target/fuzz-coverage");
    let [raw, merged] = ["replay.profraw", "replay.profdata"].map(|name| directory.join(name));
    let replay = build_replay_test(&directory)?;
    // The filter leaves out tests that generate their own inputs.
    run(Command::new(&replay)
        .arg("seeds_pass")
        .env("LLVM_PROFILE_FILE", &raw)
        .env("VIRTQ_REPLAY", "corpus"))?;
    run(Command::new(profdata).args(["merge", "-sparse"]).arg(&raw).arg("-o").arg(&merged))
        .context("LLVM's tools must match rustc's: run `rustup component add llvm-tools`")?;

    let mut table = new_table(&["code", "directory"], &["lines", "reached"]);
    for (title, source) in ROWS {
        // `llvm-cov` would report on every file instead.
        ensure!(root().join(source).is_dir(), "{source} is not a directory");
        let mut export = Command::new(&cov);
        export.args(["export", "--summary-only", "--instr-profile"]).args([&merged, &replay]);
        let summary: Value = serde_json::from_str(&output(export.arg(root().join(source)))?)?;
        let lines = &summary["data"][0]["totals"]["lines"];
        let percent = lines["percent"].as_f64().context("llvm-cov reported no line coverage")?;
        let (source, count) = (format!("`{source}`"), lines["count"].to_string());
        table.add_row([title, &source, &count, &format!("{percent:.1}%")]);
    }
    println!("{table}");
    Ok(())
}

/// Builds `fuzz/tests/replay.rs` with coverage instrumentation, and returns its path.
fn build_replay_test(target_directory: &Path) -> Result<PathBuf> {
    let messages = output(
        cargo()
            .env("RUSTFLAGS", "-Cinstrument-coverage")
            .env("LLVM_PROFILE_FILE", target_directory.join("build.profraw"))
            .args(["test", "--package=virtq-fuzz", "--test=replay", "--no-run"])
            .args(["--message-format=json-render-diagnostics", "--target-dir"])
            .arg(target_directory),
    )?;
    let parse_executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    messages.lines().rev().find_map(parse_executable).context("cargo built no test")
}

/// Returns rustup's copy of an LLVM tool if it has one, and otherwise the one in `PATH`.
fn find_llvm_tool(name: &str) -> Result<PathBuf> {
    let library_directory = output(Command::new("rustc").args(["--print", "target-libdir"]))?;
    let rustup_directory = Path::new(library_directory.trim()).with_file_name("bin");
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = [rustup_directory].into_iter().chain(env::split_paths(&path));
    let tool = directories.map(|directory| directory.join(name)).find(|tool| tool.exists());
    tool.with_context(|| format!("no {name}: run `rustup component add llvm-tools`"))
}
