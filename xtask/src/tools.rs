//! Running other programs.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use comfy_table::{CellAlignment, Table, presets};

/// The workspace's directory.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// The cargo that built this program, in the workspace's directory.
pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(root());
    command
}

/// Runs `command` to its end, and fails unless it succeeds.
pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// As [`run`], and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run `{name}`; is it installed?"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

/// A cargo command, such as `build` or `test`, for another target.
///
/// It uses the target's standard library if rustup has installed one, and otherwise builds `crates`
/// (such as `core`) from the `rust-src` component.
///
/// Give it a target directory of its own. Build scripts watch `RUSTC_BOOTSTRAP`, so this build and an
/// ordinary one would each make the other start again.
pub fn cargo_for(subcommand: &str, target: &str, crates: &str) -> Result<Command> {
    cargo_for_each(subcommand, &[target], crates)
}

/// As [`cargo_for`], for several targets side by side. If one has no library, all build theirs.
pub fn cargo_for_each(subcommand: &str, targets: &[&str], crates: &str) -> Result<Command> {
    let mut command = cargo();
    command.arg(subcommand).args(targets.iter().flat_map(|target| ["--target", target]));
    if targets.iter().all(|target| target.contains("-none")) {
        // The kernels then share their builds of `core` and of the procedural macros.
        command.env("CARGO_BUILD_BUILD_DIR", root().join("target/bare-metal"));
    }
    let sysroot = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    let rustlib = Path::new(sysroot.trim()).join("lib/rustlib");
    let is_missing = |target: &&&str| !rustlib.join(target).join("lib").exists();
    let Some(target) = targets.iter().find(is_missing) else { return Ok(command) };
    ensure!(
        rustlib.join("src/rust/library").exists(),
        "no library for {target}: run `rustup component add rust-src`"
    );
    command.env("RUSTC_BOOTSTRAP", "1").arg(format!("-Zbuild-std={crates}"));
    Ok(command)
}

/// A Markdown table with left-aligned `text_columns` and then right-aligned `number_columns`.
pub fn new_table(text_columns: &[&str], number_columns: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(text_columns.iter().chain(number_columns));
    for column in table.column_iter_mut().skip(text_columns.len()) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}
