//! A test that hangs never reaches an assertion, so the emulator reports the cause on standard error.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use virtq::Features;
use virtq_emu::guest::Threading;
use virtq_emu::{Interface, Model};

use virtq_tests::raw_driver::blk::*;

/// Set in a copy of this test that hangs.
const CASE: &str = "VIRTQ_TEST_HANG";

const CASES: [(&str, &str); 5] = [
    ("no kick", "[queue.kick"),
    ("no kick, threaded", "[queue.kick"),
    ("fatal", "[buffer.address"),
    ("not offered", "the available index is still 0"),
    ("no step", "nothing steps the machine"),
];

fn simulate_hang(case: &str) {
    let threading =
        if case.ends_with("threaded") { Threading::Threaded } else { Threading::Stepped };
    // Beside a healthy device that is left idle, which must not be reported.
    let [healthy, driver] = [Threading::Stepped, threading].map(|threading| {
        RawBlkDriver::running_on(
            Model::new(Interface::Mmio),
            threading,
            SPLIT | Features::EVENT_IDX,
        )
    });
    healthy.publish_read();
    healthy.kick();
    healthy.settle();

    driver.write_chain(0, 1);
    if case == "fatal" {
        driver.write_descriptor(DESCRIPTORS, 1, 8, 513, [WRITE, 0]);
    }
    if case != "not offered" {
        driver.publish_head(0, 0);
    }
    if !case.starts_with("no kick") {
        driver.kick();
    }
    // The parent ends this as soon as it has read the reason.
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(120) {
        if case != "no step" {
            driver.device.step();
        }
        thread::yield_now();
    }
}

#[test]
fn a_hung_test_prints_the_cause() {
    if let Ok(case) = env::var(CASE) {
        return simulate_hang(&case);
    }
    let children = CASES.map(|(case, _)| {
        Command::new(env::current_exe().unwrap())
            .args(["--exact", "hangs::a_hung_test_prints_the_cause"])
            .env(CASE, case)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    });
    let messages = children.map(|mut child| {
        let lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let first: Vec<_> =
            lines.skip_while(String::is_empty).take_while(|line| !line.is_empty()).collect();
        child.kill().and_then(|()| child.wait()).unwrap();
        first.join("\n")
    });
    for ((case, words), message) in CASES.into_iter().zip(messages) {
        println!("{message}\n");
        assert!(message.contains(words), "{case}: {message}");
    }
}
