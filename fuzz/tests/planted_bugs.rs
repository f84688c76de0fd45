//! The mutations of `cargo xtask fuzz --planted` match the source and the docs. Nothing is built here.

#[path = "../../xtask/src/fuzz/bugs.rs"]
mod bugs;

use std::path::Path;

#[test]
fn every_planted_bug_applies() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    bugs::plant_bugs(&root).unwrap_or_else(|message| panic!("{message}"));
}

#[test]
fn docs_list_every_planted_bug() {
    let docs = include_str!("../../docs/fuzzing.md");
    for bug in bugs::BUGS {
        let row = format!("| {} | `{}` |", bug.description, bug.target);
        assert!(docs.contains(&row), "docs/fuzzing.md has no row `{row}`");
    }
}
