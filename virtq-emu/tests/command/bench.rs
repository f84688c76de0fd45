use std::fs;
use std::os::unix::fs::symlink;

use itertools::Itertools;
use serde_json::Value;

use crate::{Scratch, stdout_of};

const QUICK: &str = "bench --time 1ms --rounds 1";

fn rows(arguments: &str) -> Vec<Value> {
    let json = stdout_of(&mut Scratch::new().command(&format!("{QUICK} --json {arguments}")));
    serde_json::from_str(&json).unwrap()
}

fn number(row: &Value, key: &str) -> f64 {
    row[key].as_f64().unwrap_or_else(|| panic!("{key} in {row}"))
}

#[test]
fn by_default_it_compares_the_ring_formats() {
    let table = stdout_of(&mut Scratch::new().command(QUICK));
    let words =
        table.lines().skip(2).map(|line| line.split_whitespace().collect_vec()).collect_vec();
    assert_eq!(
        words[0].join(" "),
        "ring in-order requests/s descriptors/s p50 p99 p99.9 kicks/req interrupts/req spread"
    );
    let cases = words[1..].iter().map(|row| row[..2].join(" ")).collect_vec();
    assert_eq!(cases, ["split off", "packed off", "split on", "packed on"]);
}

#[test]
fn every_combination_of_switches_runs_and_verifies() {
    let rows = rows(
        "--indirect off,on --event-idx off,on --threads 1,2 --wait poll,interrupt --touch off,on \
         --segments 3 --bytes 4099 --size 64",
    );
    let switches = ["ring", "in_order", "indirect", "event_idx", "threads", "wait", "touch"];
    assert_eq!(
        rows.iter().map(|row| switches.map(|key| row[key].to_string())).unique().count(),
        128
    );
    for row in &rows {
        assert_eq!(row["depth"], if row["indirect"] == true { 64 } else { 21 });
        let ratio = number(row, "descriptors_per_second") / number(row, "requests_per_second");
        assert!((ratio - 3.0).abs() < 1e-9, "{row}");
        let latencies = ["p50", "p99", "p999"].map(|at| number(row, &format!("latency_{at}_ns")));
        assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{row}");
    }
}

#[test]
fn the_extremes_run() {
    for (arguments, count) in [
        ("--size 1 --bytes 1", 2),
        ("--ring packed --size 7,100 --segments 1,2,4,7 --bytes 13 --indirect off,on", 16),
        ("--size 32k --batch 32k", 2),
        ("--size 32k --segments 32k", 2),
        ("--size 2k --segments 2k --indirect --depth 2", 2),
        ("--depth 3 --batch 2 --bytes 1M", 2),
    ] {
        assert_eq!(rows(&format!("--in-order --threads 1 --touch {arguments}")).len(), count);
    }
}

#[test]
fn the_default_depth_makes_room_for_large_requests() {
    let rows = rows("--ring split --in-order off --bytes 100M");
    assert!(rows[0]["depth"] == 3 && rows[0]["batch"] == 3, "{}", rows[0]);
}

#[test]
fn kicks_and_interrupts_are_counted() {
    // On one thread the device has always run dry, and asked for a kick, when a batch arrives.
    let rows = rows("--threads 1 --batch 8 --depth 8 --wait poll,interrupt --event-idx off,on");
    assert_eq!(rows.len(), 16);
    for row in &rows {
        assert_eq!(row["kicks_per_request"], 0.125, "{row}");
        if row["wait"] == "interrupt" {
            assert_eq!(row["interrupts_per_request"], 0.125, "{row}");
        } else {
            assert!(number(row, "interrupts_per_request") < 0.01, "{row}");
        }
    }
}

#[test]
fn the_rate_and_both_spreads_summarise_the_rounds() {
    let arguments = "bench --time 1ms --rounds 5 --ring split --in-order off --json";
    let json: Value =
        serde_json::from_str(&stdout_of(&mut Scratch::new().command(arguments))).unwrap();
    let rounds = json[0]["rounds"].as_array().unwrap().iter().map(|rate| rate.as_f64().unwrap());
    let (min, lower, median, upper, max) =
        rounds.sorted_by(f64::total_cmp).collect_tuple().unwrap();
    assert_eq!(number(&json[0], "requests_per_second"), median);
    assert!((number(&json[0], "spread") - (max - min) / median).abs() < 1e-9);
    assert!((number(&json[0], "interquartile_spread") - (upper - lower) / median).abs() < 1e-9);
}

#[test]
fn sizes_are_read_as_people_type_them() {
    let sizes = "4096,4k,4K,4kb,4KiB,4 KiB, 4k";
    let scratch = Scratch::new();
    let mut command = scratch.command(QUICK);
    command.args(["--ring=Packed", "--in-order", "--json", "--size", "4k", "--bytes", sizes]);
    let rows: Vec<Value> = serde_json::from_str(&stdout_of(&mut command)).unwrap();
    assert_eq!(rows.len(), 7);
    assert!(rows.iter().all(|row| row["bytes"] == 4096 && row["size"] == 4096));
}

#[test]
fn the_impossible_is_refused_before_anything_runs() {
    let many = (1..=100).join(",");
    let huge =
        format!("--size {many} --batch {many} --depth {many} --bytes {many} --segments {many}");
    for (arguments, reason) in [
        ("--ring split --size 100", "power of two"),
        ("--ring packed,split --size 256,100", "power of two"),
        ("--size 64k", "at most 32768"),
        ("--size 15E", "at most 32768"),
        ("--size 8 --segments 9", "more descriptors than the ring has entries"),
        ("--size 8 --segments 9 --indirect", "more descriptors than the ring has entries"),
        ("--batch 0", "at least 1"),
        ("--depth 0", "at least 1"),
        ("--segments 0", "at least 1"),
        ("--rounds 0", "at least 1"),
        ("--batch -1", "positive number"),
        ("--batch 1.5", "whole number"),
        ("--batch 1,,2", "positive number"),
        ("--bytes lots", "such as 4096"),
        ("--bytes 99999999999999999999999", "too large"),
        ("--bytes 2 --segments 3", "each segment needs a byte"),
        ("--batch 16 --depth 8", "more than --depth 8"),
        ("--batch 512", "allows 256"),
        ("--depth 86 --segments 3", "allows 85 in flight; raise --size, or add --indirect"),
        ("--bytes 1G", "the limit of 1.00 GiB"),
        ("--bytes 15E", "the limit of 1.00 GiB"),
        ("--size 32k --segments 32k --indirect --depth 1", "indirect tables"),
        ("--bytes 4M --depth 256", "the limit of 1.00 GiB"),
        ("--touch maybe", "on or off"),
        ("--threads 3", "1..=2"),
        ("--ring round", "split, packed"),
        ("--time 5", "200ms or 2s"),
        ("--time 0s", "at least 1ms"),
        ("--time 1h", "over an hour"),
        ("--time 1ms --rounds 10k --bytes 2M", "over an hour"),
        ("--time 500000000000y --rounds 15E", "over an hour"),
        (&huge, "more than 1024 combinations"),
    ] {
        Scratch::new().assert_refuses(&format!("bench --svg chart.svg {arguments}"), reason);
    }
}

#[test]
fn a_chart_replaces_a_file_only_when_forced() {
    let scratch = Scratch::new();
    fs::write(scratch.path("chart.svg"), "precious").unwrap();
    symlink("chart.svg", scratch.path("link")).unwrap();
    scratch.assert_refuses("bench --svg chart.svg", "add --force");
    scratch.assert_refuses("bench --svg link --force", "symbolic link");
    scratch.assert_refuses("bench --svg missing/chart.svg", r#"in "missing": No such file"#);
    assert_eq!(fs::read(scratch.path("chart.svg")).unwrap(), b"precious");

    let table = stdout_of(&mut scratch.command(&format!("{QUICK} --svg chart.svg --force")));
    let chart = fs::read_to_string(scratch.path("chart.svg")).unwrap();
    assert!(chart.starts_with("<svg") && chart.trim_end().ends_with("</svg>"));
    for row in table.lines().skip(3) {
        let (ring, in_order, rate) = row.split_whitespace().next_tuple().unwrap();
        assert!(chart.contains(&format!("{ring}, in-order {in_order}")) && chart.contains(rate));
    }
}

#[test]
fn a_trace_has_a_named_process_and_a_span_for_each_request_of_each_combination() {
    let scratch = Scratch::new();
    let command = format!("{QUICK} --in-order off --depth 64 --wait interrupt --trace trace.json");
    stdout_of(&mut scratch.command(&command));
    scratch.assert_refuses(&command, "add --force");
    scratch.assert_refuses("bench --trace same --svg same", "name the same file");
    stdout_of(&mut scratch.command(&format!("{command} --threads 1 --force")));

    let trace: Value =
        serde_json::from_slice(&fs::read(scratch.path("trace.json")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let processes = events.iter().filter(|event| event["name"] == "process_name");
    let names =
        processes.map(|event| event["args"]["name"].as_str().unwrap()).dedup().collect_vec();
    assert_eq!(names, ["split", "packed"]);
    let count_events =
        |key: &str, value: &str| events.iter().filter(|event| event[key] == value).count();
    assert_eq!([count_events("ph", "b"), count_events("ph", "e")], [2 * 2048; 2]);
    assert!(count_events("name", "kick") != 0 && count_events("name", "interrupt") != 0);
    let max_depth = events.iter().filter_map(|event| event["args"]["depth"].as_u64()).max();
    assert_eq!(max_depth, Some(64));
}
