//! The mock back end in a process of its own: this test binary, started again.

use std::os::unix::net::UnixListener;
use std::process::{self, Command};
use std::{env, fs, thread};

use serde_json::Value;

use super::mock::{Action, Behavior, serve_connection};
use crate::Scratch;

const SCENARIO_VARIABLE: &str = "VIRTQ_MOCK_SCENARIO";

/// Would retitle a terminal, and end an XML element.
pub const PANIC_MESSAGE: &str = "\x1b]0;title\x07 </failure> & \0";

/// The command line of a back end that listens on `socket` in the working directory. `scenario` is the
/// reaction to a chain that loops, a slash, and what the process does after each connection.
pub fn build_command_line(scenario: &str) -> Vec<String> {
    let program = env::current_exe().unwrap().display().to_string();
    let mut words = vec!["env".into(), format!("{SCENARIO_VARIABLE}={scenario}"), program];
    let test = "front_end::mock_process::run_back_end";
    words.extend(["--exact", test, "--ignored", "--nocapture"].map(String::from));
    words
}

pub fn build_probe_command(scratch: &Scratch, options: &str, scenario: &str) -> Command {
    let mut command = scratch.command(&format!("probe --socket socket {options} --"));
    command.args(build_command_line(scenario)).env("RUST_BACKTRACE", "0");
    command
}

/// Returns the exit status and the report of a command that has `--json`.
pub fn run_for_json(command: &mut Command) -> (i32, Value) {
    let output = command.output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    let report = report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    (output.status.code().unwrap(), report)
}

#[test]
#[ignore = "the entry point of a back end that other tests start"]
fn run_back_end() {
    let Ok(scenario) = env::var(SCENARIO_VARIABLE) else { return };
    let (fault, lifetime) = scenario.split_once('/').unwrap();
    let behavior = match fault {
        "refuse" => Behavior::Conforming,
        "planted" => Behavior::Planted,
        _ => Behavior::AtLoop(Action::Exit),
    };
    // As DPDK does, it fails on a socket that a killed process left.
    let mut listener = UnixListener::bind("socket").unwrap();
    loop {
        let stream = listener.accept().unwrap().0;
        match (serve_connection(&stream, behavior), fault) {
            (Action::Stall, _) => park_forever(),
            (Action::Exit, "panic") => drop(thread::spawn(|| panic!("{PANIC_MESSAGE}")).join()),
            (Action::Exit, "spin") => drop(thread::spawn(|| {
                loop {
                    std::hint::spin_loop();
                }
            })),
            (Action::Exit, "exit") => {
                eprintln!("cannot serve the chain");
                process::exit(3);
            }
            (Action::Exit, "planted") => {
                eprintln!("mock.c:7: serve: Assertion `len != 0' failed.");
                process::abort();
            }
            (Action::Exit, _) => {
                eprintln!("the mock aborts");
                process::abort();
            }
            _ => {}
        }
        drop(stream);
        match lifetime {
            "exit" => process::exit(0),
            "linger" => {
                drop(listener);
                park_forever();
            }
            "rebind" => {
                fs::remove_file("socket").unwrap();
                listener = UnixListener::bind("socket").unwrap();
            }
            _ => {}
        }
    }
}

fn park_forever() -> ! {
    loop {
        thread::park();
    }
}
