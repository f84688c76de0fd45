//! `bench --socket`, on servers.

use std::fs;

use itertools::Itertools;
use serde_json::Value;

use super::{ServerProcess, create_scratch};
use crate::stdout_of;

const BENCH: &str = "bench --device net --time 1ms --rounds 2 --timeout 1m";

#[test]
fn a_back_end_with_one_queue_is_refused_as_a_network_device() {
    let scratch = create_scratch();
    let _server = ServerProcess::start(&scratch, "socket", "entropy");
    scratch
        .assert_refuses(&format!("{BENCH} --socket socket"), "check that it is a network device");
}

#[test]
fn two_network_back_ends_are_measured_side_by_side() {
    let scratch = create_scratch();
    let servers = ["first", "second"].map(|socket| ServerProcess::start(&scratch, socket, "net"));
    let sweep = "--in-order off --wait poll,interrupt --bytes 60,9014 --size 32 --depth 3";
    let command = format!("{BENCH} --socket first --socket second {sweep} --json");
    let json = stdout_of(&mut scratch.command(&command));
    let results: Vec<Value> = serde_json::from_str(&json).unwrap();
    let sockets = results.iter().map(|result| result["socket"].as_str().unwrap()).collect_vec();
    assert_eq!(sockets, ["first", "second"].repeat(8));
    for result in &results {
        assert!(result["device"] == "net" && result["latency_p50_ns"] != 0, "{result}");
    }

    fs::write(scratch.path("baseline"), json).unwrap();
    let repeat = format!("{BENCH} --socket second --baseline baseline --threshold 99.9999");
    let report = stdout_of(&mut scratch.command(&repeat));
    assert!(report.contains("frames/s") && !report.contains("no baseline"), "{report}");
    for (options, reason) in [
        ("--socket first --bytes 59", "which is from 60 to 9014"),
        ("--socket first --socket first", "is given twice"),
    ] {
        scratch.assert_refuses(&format!("{BENCH} {options}"), reason);
    }
    for server in servers {
        server.terminate("TERM", 0);
    }
}
