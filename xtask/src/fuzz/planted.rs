//! `cargo xtask fuzz --planted`.
//!
//! One copy of the source holds every bug, and an environment variable enables one at a time, so the
//! targets are built once.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, anyhow, bail, ensure};
use walkdir::WalkDir;

use super::bugs::{BUGS, SELECTOR_VARIABLE, plant_bugs};
use super::target::{Target, create_cargo_fuzz};
use crate::tools::{new_table, output, root, run};

/// A count of inputs, unlike a time, does not depend on the machine.
const MAX_INPUTS: u32 = 2_000_000;

const UNCOPIED_DIRECTORIES: [&str; 5] = ["target", ".git", "seeds", "corpus", "artifacts"];

pub fn find_planted_bugs(targets: &[Target], options: &[String]) -> Result<()> {
    let directory = root().join("target/fuzz-planted");
    let [source, build] = ["source", "build"].map(|name| directory.join(name));
    let mut files = read_tree(root())?;
    for (path, text) in plant_bugs(root()).map_err(|message| anyhow!(message))? {
        files.insert(path.into(), text.into());
    }
    write_tree(&source, &files)?;
    // The oracles must find each bug without AddressSanitizer, which also halves the cost.
    run(create_cargo_fuzz("build", &build)?.arg("--sanitizer=none").current_dir(&source))?;
    let host = output(Command::new("rustc").args(["--print", "host-tuple"]))?;

    let mut table = new_table(&["planted bug", "target", "finding"], &["inputs"]);
    let mut missed_count = 0;
    for (index, bug) in BUGS.iter().enumerate() {
        let target: Target = bug.target.parse()?;
        if !targets.contains(&target) {
            continue;
        }
        let program = build.join(host.trim()).join("release").join(bug.target);
        let artifact = directory.join(format!("finding-{index}"));
        let mut fuzzer = Command::new(&program);
        fuzzer.env(SELECTOR_VARIABLE, index.to_string()).args(target.list_libfuzzer_options());
        fuzzer.args(["-seed=1", &format!("-runs={MAX_INPUTS}")]).args(options);
        let result = fuzzer.arg(format!("-exact_artifact_path={}", artifact.display())).output()?;
        let (finding, input_count) = parse_log(&result)?;
        if finding.is_some() {
            // The control: the finding is due to the planted bug, and to nothing else.
            let control =
                Command::new(&program).env_remove(SELECTOR_VARIABLE).arg(&artifact).output()?;
            ensure!(
                control.status.success(),
                "{} fails `{target}` with no planted bug:\n{}",
                artifact.display(),
                String::from_utf8_lossy(&control.stderr)
            );
        }
        missed_count += usize::from(finding.is_none());
        let finding = finding.as_deref().unwrap_or("NOT FOUND");
        eprintln!("{}: {finding}, after {input_count} inputs", bug.description);
        table.add_row([bug.description, &format!("`{target}`"), finding, &input_count]);
    }
    println!("{table}");
    ensure!(missed_count == 0, "{missed_count} planted bugs were not found");
    Ok(())
}

/// Returns the start of the panic message, if there was a panic, and the number of inputs run.
fn parse_log(result: &Output) -> Result<(Option<String>, String)> {
    let log = String::from_utf8_lossy(&result.stderr);
    let input_count =
        log.lines().find_map(|line| line.strip_prefix("stat::number_of_executed_units:"));
    let input_count = input_count.with_context(|| format!("libFuzzer printed no count:\n{log}"))?;
    let finding = match log.lines().skip_while(|line| !line.contains("panicked at")).nth(1) {
        None if result.status.success() => None,
        None => bail!("the target failed without a panic:\n{log}"),
        Some(message) => {
            // The message of an `assert_eq!` has a prefix, and values follow a colon or a comma.
            let message = message.split_once("` failed: ").map_or(message, |(_, own)| own);
            message.split([':', ',', '[']).next().map(|start| start.trim().to_owned())
        }
    };
    Ok((finding, input_count.trim().to_owned()))
}

/// Returns the contents of each source file under `directory`, by relative path.
fn read_tree(directory: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let is_copied = |entry: &walkdir::DirEntry| {
        !UNCOPIED_DIRECTORIES.iter().any(|&name| entry.file_name() == name)
    };
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(directory).min_depth(1).into_iter().filter_entry(is_copied) {
        let entry = entry?;
        if entry.path().is_file() {
            files.insert(entry.path().strip_prefix(directory)?.into(), fs::read(entry.path())?);
        }
    }
    Ok(files)
}

/// Makes `directory` hold exactly `files`. Unchanged files keep their times, so cargo reuses their builds.
fn write_tree(directory: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) -> Result<()> {
    fs::create_dir_all(directory)?;
    let existing = read_tree(directory)?;
    for path in existing.keys().filter(|&path| !files.contains_key(path)) {
        fs::remove_file(directory.join(path))?;
    }
    for (path, bytes) in files.iter().filter(|&(path, bytes)| existing.get(path) != Some(bytes)) {
        let path = directory.join(path);
        fs::create_dir_all(path.parent().unwrap_or(directory))?;
        fs::write(path, bytes)?;
    }
    Ok(())
}
