//! `bench --baseline`. Each baseline is so fast or so slow that no verdict depends on this host's speed.

use std::fs;
use std::mem::discriminant;
use std::process::Output;

use serde_json::{Value, json};

use crate::{Scratch, stdout_of};

/// The output of `bench --json --ring split --in-order off --threads 1` in the first release.
const VERSION_1: &str = include_str!("bench-version-1.json");

const QUICK: &str = "bench --time 1ms --rounds 10 --baseline baseline.json";

/// Returns [`VERSION_1`], with each of `changes` applied to a copy of its result.
fn create_baseline(changes: &[Value]) -> String {
    let original: Value = serde_json::from_str(VERSION_1).unwrap();
    let apply = |change: &Value| {
        let mut result = original[0].clone();
        result.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        result
    };
    Value::from_iter(changes.iter().map(apply)).to_string()
}

fn run_with_baseline(baseline: impl AsRef<[u8]>, options: &str) -> (Option<i32>, String, String) {
    let scratch = Scratch::new();
    fs::write(scratch.path("baseline.json"), baseline).unwrap();
    let Output { status, stdout, stderr } =
        scratch.command(&format!("{QUICK} {options}")).output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn a_released_file_is_repeated_and_every_key_of_it_is_still_written() {
    let original: Value = serde_json::from_str(VERSION_1).unwrap();
    let saved_on_windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    let utf16 = saved_on_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let appended_twice = VERSION_1.repeat(2);
    for text in [Vec::from(VERSION_1), saved_on_windows.into(), utf16, appended_twice.into()] {
        let (_, stdout, stderr) = run_with_baseline(text, "--json");
        assert!(stderr.contains("warning: the baseline records no version"), "{stderr}");
        assert!(stderr.contains("the change is not adjusted for the host's speed"), "{stderr}");
        let results: Vec<Value> = serde_json::from_str(&stdout).unwrap();
        let [result] = &results[..] else { panic!("{stdout}") };
        for (key, value) in original[0].as_object().unwrap() {
            assert_eq!(discriminant(&result[key]), discriminant(value), "{key}");
        }
        assert_eq!((&result["threads"], &result["ring"]), (&json!(1), &json!("split")));
        let rates = original[0]["rounds"].as_array().unwrap().iter();
        let mean = rates.map(|rate| rate.as_f64().unwrap()).product::<f64>().powf(0.2);
        let recorded = result["baseline"]["requests_per_second"].as_f64().unwrap();
        assert!((recorded / mean - 1.0).abs() < 1e-9, "{recorded} {mean}");
    }
}

#[test]
fn a_regression_is_named_with_status_1_after_further_rounds() {
    let slow = json!({"rounds": [1e-9, 1.01e-9]});
    let fast = json!({"rounds": [1e18, 1.01e18], "ring": "packed"});
    let baseline = create_baseline(&[slow, fast]);
    let (status, stdout, stderr) = run_with_baseline(&baseline, "--json --threshold 2.5%");
    assert_eq!(status, Some(1), "{stderr}");
    assert!(stderr.contains("1 of 2 combinations, the rate is more than 2.5%"), "{stderr}");
    let results: Vec<Value> = serde_json::from_str(&stdout).unwrap();
    for (result, (verdict, round_count)) in results.iter().zip([("pass", 10), ("regression", 40)]) {
        assert_eq!(result["baseline"]["verdict"], verdict);
        assert_eq!(result["rounds"].as_array().unwrap().len(), round_count);
    }

    let (status, stdout, stderr) = run_with_baseline(&baseline, "--threads 1 --ring split");
    assert!(stderr.contains("omits 1 of the baseline's 2 combinations"), "{stderr}");
    let rows: Vec<_> = stdout.lines().rev().take(3).collect();
    assert!(rows[2].ends_with("95% interval      verdict"), "{stdout}");
    assert!(rows[1].ends_with("pass") && rows[0].ends_with("no baseline"), "{stdout}");
    assert_eq!(status, Some(0));
}

#[test]
fn the_rounds_of_repeated_combinations_are_pooled() {
    let baseline = create_baseline(&[json!({"rounds": [1, 1]}), json!({"rounds": [4, 4]})]);
    let results: Value = serde_json::from_str(&run_with_baseline(baseline, "--json").1).unwrap();
    let mean = results[0]["baseline"]["requests_per_second"].as_f64().unwrap();
    assert!((mean - 2.0).abs() < 1e-9, "{mean}");
}

#[test]
fn each_threads_processor_is_timed_and_the_change_is_adjusted_for_it() {
    let scratch = Scratch::new();
    let command = "bench --time 100ms --rounds 2 --ring split --in-order off --json";
    let own = stdout_of(&mut scratch.command(&format!("{command} --threads 1,2")));
    let mut results: Value = serde_json::from_str(&own).unwrap();
    for (index, thread_count) in [(0, 1), (1, 2)] {
        let rounds = results[index]["reference_times_ns"].as_array().unwrap();
        let mut counts = rounds.iter().map(|times| times.as_array().unwrap().len());
        assert!(counts.any(|count| count == thread_count), "{own}");
    }

    results[0]["reference_times_ns"] = json!([[1], [1]]);
    fs::write(scratch.path("baseline.json"), results.to_string()).unwrap();
    let command = format!("{command} --threads 1 --baseline baseline.json");
    let output = scratch.command(&command).output().unwrap();
    let results: Value = serde_json::from_slice(&output.stdout).unwrap();
    let [change, raw_change] =
        ["change", "raw_change"].map(|key| results[0]["baseline"][key].as_f64().unwrap());
    assert!((change - raw_change).abs() > 1e-6, "{results}");
}

#[test]
fn another_version_or_processor_is_a_warning_in_plain_text() {
    let command = "bench --time 1ms --rounds 2 --ring split --in-order off --threads 1 --json";
    let own = stdout_of(&mut Scratch::new().command(command));
    let (_, _, stderr) = run_with_baseline(&own, "");
    assert!(!stderr.contains("the baseline's is") && !stderr.contains("records no"), "{stderr}");

    let other = create_baseline(&[json!({"version": "9.9", "processor": "Z80\u{1b}[2J"})]);
    let (_, _, stderr) = run_with_baseline(&other, "");
    assert!(stderr.contains(r#"the baseline's is "9.9""#), "{stderr}");
    assert!(stderr.contains(r#"the baseline's is "Z80\u{1b}[2J""#), "{stderr}");
}

#[test]
fn a_run_that_could_compare_nothing_is_refused() {
    let scratch = Scratch::new();
    let command = "bench --baseline baseline.json";
    scratch.assert_refuses(command, "No such file");
    scratch.assert_refuses("bench --baseline /dev/zero", "larger than 64 MiB");
    let other_count = if core_affinity::get_core_ids().unwrap().len() == 1 { 2 } else { 1 };
    for (baseline, reason) in [
        (String::new(), "it is empty"),
        ("[]".into(), "it has no results"),
        (VERSION_1[..100].into(), "EOF while parsing"),
        (format!("Measuring 1 × 5 rounds\n{VERSION_1}"), "not the standard output of"),
        (create_baseline(&[json!({"rounds": [1.0]})]), "--rounds 2 or more"),
        (create_baseline(&[json!({}), json!({"rounds": [1, 0]})]), "result 2: `rounds` has 0.0"),
        (create_baseline(&[json!({"reference_times_ns": [[1]]})]), "differ in length"),
        (
            create_baseline(&[json!({"round_trips_ns": [1, 1, 0, 1, 1]})]),
            "`round_trips_ns` has 0.0",
        ),
        (create_baseline(&[json!({"run_queue_waits": [0, 0, 1, 0, 0]})]), "outside 0.0..=0.99"),
        (create_baseline(&[json!({"segments": 0})]), "--segments is 0"),
        (
            create_baseline(&[json!({"threads": 2, "processor_count": other_count})]),
            "share a processor",
        ),
        (create_baseline(&[json!({"size": 1 << 20})]), "at most 32768"),
        (create_baseline(&[json!({"device": "net"})]), "with --socket and --device net"),
    ] {
        fs::write(scratch.path("baseline.json"), baseline).unwrap();
        scratch.assert_refuses(command, reason);
    }
    fs::write(scratch.path("baseline.json"), VERSION_1).unwrap();
    for (options, reason) in [
        ("--ring packed", "the baseline has none of these combinations"),
        ("--trace ./baseline.json --force", "--baseline and --trace name the same file"),
        ("--rounds 1", "--rounds 2 or more"),
        ("--threshold 100", "from 0 to below 100"),
        ("--threshold -5", "from 0 to below 100"),
        ("--threshold 0.05", "write 0.05% for that percentage, or 5% for that fraction"),
    ] {
        scratch.assert_refuses(&format!("{command} {options}"), reason);
    }
}
