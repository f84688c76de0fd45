//! `probe` and the back end's process: starting it, seeing it crash, and stopping it.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use quick_xml::events::Event;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::mock::{Behavior, MockBackEnd};
use super::mock_process::{PANIC_MESSAGE, build_command_line, build_probe_command, run_for_json};
use crate::{Scratch, assert_refused};

const ONE_LOOP: &str = "--fault loop --shrink-time 1ms";

#[track_caller]
fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(60), "the condition never held");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_crash_is_told_from_a_refusal_and_from_a_normal_exit() {
    let null = Value::Null;
    let cases = [
        ("refuse/stay", "refused", "signalled an error", null.clone(), null.clone()),
        ("refuse/exit", "refused", "signalled an error", json!(0), null.clone()),
        ("refuse/linger", "refused", "signalled an error", null.clone(), null.clone()),
        ("abort/stay", "died", "SIGABRT", null.clone(), json!(6)),
        ("abort/rebind", "died", "SIGABRT", null.clone(), json!(6)),
        ("abort/exit", "died", "SIGABRT", null.clone(), json!(6)),
        ("exit/stay", "died", "(exit status: 3): cannot serve", json!(3), null.clone()),
        ("exit/exit", "died", "(exit status: 3): cannot serve", json!(3), null.clone()),
        ("panic/stay", "died", "a thread crashed: panicked at", null.clone(), null.clone()),
        ("panic/exit", "died", "(exit status: 0): panicked at", json!(0), null.clone()),
        ("spin/stay", "hung", "still running", null.clone(), null),
    ];
    thread::scope(|scope| {
        for (scenario, verdict, evidence, exit_status, signal) in cases {
            scope.spawn(move || {
                let scratch = Scratch::new();
                let options = format!("{ONE_LOOP} --json --timeout 2s");
                let (status, report) =
                    run_for_json(&mut build_probe_command(&scratch, &options, scenario));
                let ring = &report["rings"][0];
                assert_eq!(ring["verdict"], verdict, "{scenario}: {report:#}");
                assert!(
                    ring["evidence"].as_str().unwrap().contains(evidence),
                    "{scenario}: {ring:#}"
                );
                assert_eq!(
                    (&ring["exit_status"], &ring["signal"]),
                    (&exit_status, &signal),
                    "{scenario}"
                );
                let has_message = ring["stderr"].as_str().unwrap().contains("the mock aborts");
                assert_eq!(has_message, scenario.starts_with("abort"), "{scenario}: {ring:#}");
                assert_eq!(status, i32::from(verdict != "refused"), "{scenario}");
            });
        }
    });
}

#[test]
fn a_crash_under_a_restart_loop_is_seen_from_the_process_id() {
    let scratch = Scratch::new();
    // The socket is new for each connection, so it shows nothing.
    let words = build_command_line("abort/rebind");
    let start_back_end = || {
        let _ = fs::remove_file(scratch.path("socket"));
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(scratch.path("")).stdout(Stdio::null());
        command.stderr(Stdio::null()).spawn().unwrap()
    };
    let mut back_end = start_back_end();
    wait_until(|| scratch.path("socket").exists());
    let mut probe = scratch.command(&format!("probe --socket socket {ONE_LOOP} --timeout 60s"));
    let mut probe = probe.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| {
        if back_end.try_wait().unwrap().is_some() {
            back_end = start_back_end();
        }
        probe.try_wait().unwrap().is_some()
    });
    back_end.kill().unwrap();
    back_end.wait().unwrap();
    let output = probe.wait_with_output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.starts_with("died") && report.contains("started again: process "), "{report}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn text_from_the_back_end_stays_text() {
    let scratch = Scratch::new();
    let options = format!("{ONE_LOOP} --junit report.xml");
    let output = build_probe_command(&scratch, &options, "panic/stay").output().unwrap();
    let escaped = r"\u{1b}]0;title\u{7} </failure> & \0";
    let terminal = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let xml = fs::read_to_string(scratch.path("report.xml")).unwrap();
    for text in [&terminal, &xml] {
        assert!(
            !text.contains(|character: char| character.is_control() && character != '\n'),
            "{text}"
        );
    }
    assert!(terminal.contains(escaped) && !terminal.contains(PANIC_MESSAGE), "{terminal}");

    let (mut reader, mut elements) = (quick_xml::Reader::from_str(&xml), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Start(element) => elements.push(element.name().as_ref().to_owned()),
            Event::Eof => break,
            _ => {}
        }
    }
    let expected = ["testsuites", "testsuite", "testcase", "failure", "system-err", "testcase"];
    assert_eq!(elements, expected, "{xml}");
    assert!(xml.contains(r#"tests="2" failures="1" errors="0" skipped="0""#), "{xml}");
}

#[test]
fn every_process_is_stopped_however_the_run_ends() {
    for signal in [None, Some(Signal::INT), Some(Signal::TERM), Some(Signal::KILL)] {
        let scratch = Scratch::new();
        // Nothing can find a process in another session once `probe` has been killed.
        let daemon = if signal == Some(Signal::KILL) { "" } else { "setsid" };
        let script = format!(
            "trap '' TERM; sleep 600 & echo $! >>pids; ({daemon} sleep 600 & echo $! >>pids); \
             echo $$ >>pids; trap - TERM; exec \"$@\""
        );
        let options = if signal.is_some() { "--time 10m" } else { ONE_LOOP };
        let mut command = scratch.command(&format!("probe --socket socket {options} -- sh -c"));
        command.args([&script, "sh"]).args(build_command_line("refuse/stay"));
        let mut probe = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(probe.stdout.take().unwrap()).lines();
        lines.next().unwrap().unwrap();
        signal.inspect(|&signal| kill_process(Pid::from_child(&probe), signal).unwrap());
        if signal == Some(Signal::TERM) {
            // `timeout` signals its child, and then its process group.
            thread::sleep(Duration::from_millis(1));
            kill_process(Pid::from_child(&probe), Signal::TERM).unwrap();
        }
        let last_line = lines.last().transpose().unwrap().unwrap_or_default();
        assert_eq!(probe.wait().unwrap().signal(), signal.map(Signal::as_raw));
        assert_eq!(last_line.starts_with("total"), signal != Some(Signal::KILL), "{last_line}");
        assert_eq!(scratch.path("socket").exists(), signal == Some(Signal::KILL));

        let pids = fs::read_to_string(scratch.path("pids")).unwrap();
        assert_eq!(pids.lines().count(), 3);
        // A zombie has no command line.
        let has_ended =
            |pid| fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty();
        wait_until(|| pids.lines().all(has_ended));
    }
}

#[test]
fn a_command_that_serves_nothing_is_reported_with_its_output() {
    let scratch = Scratch::new();
    let run_script = |options: &str, script: &str| {
        let mut command = scratch.command(&format!("probe --socket socket {options} -- sh -c"));
        command.arg(script).output().unwrap()
    };
    assert_refused(&run_script("", "echo bad option >&2; exit 9"), "(exit status: 9)\nbad option");
    assert_refused(&run_script("", "true"), "stay in the foreground");
    assert_refused(&run_script("--start-timeout 50ms", "sleep 600"), "there is no such socket");
    scratch.assert_refuses("probe --socket socket -- ./missing", "cannot run \"./missing\"");

    fs::write(scratch.path("socket"), "data").unwrap();
    assert_refused(&run_script("--start-timeout 50ms", "sleep 600"), "it is not a socket");
    assert_eq!(fs::read(scratch.path("socket")).unwrap(), b"data");

    let _mock = MockBackEnd::start(&scratch.path("live"), Behavior::Conforming);
    scratch.assert_refuses("probe --socket live -- true", "another process listens");
}

#[test]
fn a_single_connection_back_end_needs_its_command() {
    let scratch = Scratch::new();
    let words = build_command_line("refuse/exit");
    let mut back_end = Command::new(&words[0]);
    back_end.args(&words[1..]).current_dir(scratch.path("")).stdout(Stdio::null());
    let mut back_end = back_end.spawn().unwrap();
    wait_until(|| scratch.path("socket").exists());
    scratch.assert_refuses("probe --socket socket --timeout 2s", "give its command after `--`");
    assert!(back_end.wait().unwrap().success());
}
