//! `serve --trace`, and the history in a report.

use std::fs;
use std::process::{Command, Stdio};

use virtq::wire::RingFormat::{Packed, Split};

use super::raw_front_end::{MEMORY_LEN, RawFrontEnd, wait_for_signal};
use super::{SECTOR_COUNT, ServerProcess, create_scratch};
use crate::PROGRAM;
use crate::trace::{count_events, list_spans, parse_events};

#[test]
fn the_trace_is_complete_after_either_signal() {
    for (signal, format) in [("INT", Split), ("TERM", Packed)] {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, "--trace trace.json");
        let mut front_end = RawFrontEnd::with_running_ring(&server.socket, format);
        assert_eq!([0, 1, SECTOR_COUNT].map(|sector| front_end.write(sector, 7)), [0, 0, 1]);
        front_end.offer(&[(MEMORY_LEN, 16, 0)]);
        front_end.kick();
        wait_for_signal(&front_end.error);
        let log = server.terminate(signal, 1);
        assert!(log.contains("528 bytes readable, 1 of 1 written\n  |   interrupt\n"), "{log}");
        assert_eq!(scratch.list_files(), ["image", "socket.log", "trace.json"]);

        let events = parse_events(&fs::read(scratch.path("trace.json")).unwrap());
        let completions = list_spans(&events).into_iter().map(|span| span.is_completed);
        assert_eq!(Vec::from_iter(completions), [true, true, true, false]);
        let names = ["interrupt", "violation: blk.bounds", "violation: buffer.address"];
        assert_eq!(names.map(|name| count_events(&events, name)), [3, 1, 1]);
        assert_ne!(count_events(&events, "kick"), 0);
    }
}

#[test]
fn an_existing_file_is_replaced_only_with_force() {
    let scratch = create_scratch();
    fs::write(scratch.path("old"), "old").unwrap();
    for (options, reason) in [
        ("--trace old", "add --force"),
        ("--trace ./image --force", "names the image"),
        ("--trace socket --force", "exists already"),
        ("--trace missing/new", "cannot create a file"),
        ("--trace new --unchecked", "cannot be used with"),
    ] {
        scratch.assert_refuses(&format!("serve blk image --socket socket {options}"), reason);
    }
    let server = ServerProcess::blk(&scratch, "--trace old --force --trace-events 2");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    (0..5).for_each(|sector| assert_eq!(front_end.write(sector, 7), 0));
    assert_eq!(fs::read(scratch.path("old")).unwrap(), b"old");
    assert!(server.terminate("TERM", 0).contains("events dropped from the trace"));
    assert!(list_spans(&parse_events(&fs::read(scratch.path("old")).unwrap())).len() <= 2);
}

#[test]
fn a_write_error_is_reported_and_leaves_no_file() {
    let scratch = create_scratch();
    let script = r#"ulimit -f 0; exec "$0" serve entropy --socket socket --trace trace.json"#;
    let mut command = Command::new("sh");
    command.args(["-c", script, PROGRAM]).current_dir(scratch.path(""));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    super::send_signal(&child, "TERM");
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(stderr.contains(r#"error: cannot write "trace.json": File too large"#), "{stderr}");
    assert_eq!((output.status.code(), scratch.list_files()), (Some(2), vec!["image".into()]));
}
