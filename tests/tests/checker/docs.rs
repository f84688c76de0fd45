//! The docs' tables and sample reports come from the code.

use std::{env, fs};

use virtq::{Error, RequestError, RingError};
use virtq_emu::faults::{Fault, Quirk};
use virtq_emu::rules;

use virtq_tests::raw_driver::blk::*;

/// Checks the text between two marks in a page, or with `VIRTQ_BLESS` set, rewrites it.
fn assert_generated(page: &str, name: &str, text: &str) {
    let path = format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let old = fs::read_to_string(&path).unwrap();
    let (open, close) = (format!("<!-- generated: {name} -->\n"), "<!-- end -->");
    let (before, rest) = old.split_once(&open).unwrap();
    let new = format!("{before}{open}{text}{close}{}", rest.split_once(close).unwrap().1);
    if env::var_os("VIRTQ_BLESS").is_some() {
        fs::write(&path, &new).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == new,
        "docs/{page} is stale; run `VIRTQ_BLESS=1 cargo test -p virtq-tests --test checker docs`"
    );
}

fn format_table(header: &str, rows: impl Iterator<Item = String>) -> String {
    let rule = "|---".repeat(header.split('|').count());
    format!("| {header} |\n{rule}|\n{}", rows.map(|row| format!("| {row} |\n")).collect::<String>())
}

#[test]
fn the_rule_table_is_current() {
    let rows = rules::ALL
        .iter()
        .map(|rule| format!("`{}` | {} | {}", rule.id, rule.section, rule.summary));
    assert_generated("rules.md", "rules", &format_table("id | § | rule", rows));
}

#[test]
fn the_guide_is_current() {
    let page = "testing-your-driver.md";
    let quirks = Quirk::ALL.iter().map(|quirk| format!("`{quirk:?}` | {}", quirk.summary()));
    assert_generated(page, "quirks", &format_table("`Quirk` | the device", quirks));
    let faults = Fault::ALL.iter().map(|fault| format!("`{fault:?}` | {}", fault.summary()));
    assert_generated(page, "faults", &format_table("`Fault` | the device", faults));

    let driver = RawBlkDriver::running(SPLIT);
    driver.publish_read();
    driver.write_descriptor(DESCRIPTORS, 1, DATA & 0xffff_ffff, 513, [WRITE, 0]);
    driver.trigger_violation();
    assert_generated(page, "report", &format!("```text\n{}\n```\n", driver.device.report()));
}

/// The rule ids that `text` cites as `[id, id, virtio 1.4 ...]`.
fn find_cited_ids(text: &str) -> Vec<&str> {
    let citations =
        text.match_indices(", virtio 1.4 §").filter_map(|(end, _)| text[..end].rsplit('[').next());
    citations.flat_map(|ids| ids.split(", ")).collect()
}

#[test]
fn every_rule_that_a_driver_error_cites_is_in_the_rules_page() {
    let page = include_str!("../../../docs/rules.md");
    let ids = find_cited_ids(concat!(
        include_str!("../../../virtq/src/error/mod.rs"),
        include_str!("../../../virtq/src/error/devices.rs"),
        include_str!("../../../virtq/src/error/pci.rs")
    ));
    assert!(ids.len() >= 20, "{ids:?}");
    let undefined: Vec<_> =
        ids.iter().filter(|id| !page.contains(&format!("\n| `{id}` | "))).collect();
    assert!(undefined.is_empty(), "docs/rules.md does not define {undefined:?}");
}

#[test]
fn errors_of_both_ring_formats_cite_more_than_a_split_rule() {
    let errors: [Error; _] = [
        RingError::InvalidUsedId(9).into(),
        Error::BadLength { reported: 2, capacity: 1 },
        RequestError::TooManySpans.into(),
        RequestError::ReadableAfterWritable.into(),
    ];
    for message in errors.map(|error| error.to_string()) {
        assert!(find_cited_ids(&message).iter().any(|id| !id.starts_with("split.")), "{message}");
    }
}
