use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use vhost::vhost_user::message::FrontendReq as Message;

use super::mock::{self, Action, Behavior, MockBackEnd};
use crate::{Scratch, stdout_of};

const BENCH: &str = "bench --time 5ms --rounds 1 --event-idx off";

#[test]
fn run_copies_a_disk_and_bench_times_it_and_both_only_read() {
    let scratch = Scratch::new();
    let mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Conforming);
    let report = stdout_of(&mut scratch.command("run --socket socket --out copy"));
    assert!(report.contains("\"socket\" (1048576 bytes)\nrequests    8 "), "{report}");
    assert!(fs::read(scratch.path("copy")).unwrap() == mock::create_disk());
    assert_eq!(fs::metadata(scratch.path("copy")).unwrap().mode() & 0o777, 0o600);

    let options = "--socket socket --json --wait poll,interrupt --indirect off,on";
    let json = stdout_of(&mut scratch.command(&format!("{BENCH} {options}")));
    let cases: Vec<serde_json::Value> = serde_json::from_str(&json).unwrap();
    // The back end has neither packed rings nor in-order.
    assert_eq!(cases.len(), 4);
    let mut request_count = 0;
    for case in &cases {
        let number = |key: &str| case[key].as_u64().unwrap();
        assert_eq!((number("bytes"), number("depth")), (4096, 32));
        assert!(number("requests") >= 32 && number("latency_p50_ns") != 0, "{case}");
        request_count += number("requests") + number("latency_samples");
    }
    let record = mock.record.lock().unwrap();
    assert!(
        record.types.len() as u64 > request_count && record.types.iter().all(|&kind| kind == 0)
    );
    assert!(record.disk == mock::create_disk());
}

#[test]
fn an_unusable_socket_is_refused_with_the_cause() {
    let scratch = Scratch::new();
    fs::write(scratch.path("file"), "data").unwrap();
    drop(UnixListener::bind(scratch.path("stale")).unwrap());
    let _unresponsive = UnixListener::bind(scratch.path("unresponsive")).unwrap();
    let invalid_reply = Behavior::AtMessage(Message::GET_FEATURES, Action::InvalidReply);
    let _other = MockBackEnd::start(&scratch.path("other"), invalid_reply);
    for command in ["run --out copy", BENCH, "probe"] {
        for (socket, reason) in [
            ("missing", "no such socket"),
            ("file", "not a socket"),
            ("stale", "no back end is listening"),
            ("unresponsive --timeout 10ms", "no complete reply to GET_FEATURES within 10ms"),
            ("other", "not valid vhost-user"),
            (&"n".repeat(200), "at most 108 bytes"),
        ] {
            scratch.assert_refuses(&format!("{command} --socket {socket}"), reason);
        }
    }
}

#[test]
fn options_that_do_not_fit_the_back_end_are_refused() {
    let scratch = Scratch::new();
    let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Conforming);
    let _old = MockBackEnd::start(&scratch.path("old"), Behavior::NoProtocolFeatures);
    scratch.assert_refuses("run", "required");
    scratch.assert_refuses("run image --socket socket", "cannot be used with");
    scratch.assert_refuses("run --socket socket --raw", "cannot be used with '--raw'");
    scratch.assert_refuses("run image --timeout 1s", "cannot be used with '--timeout");
    scratch.assert_refuses("run --socket old", "not a block device");
    for (options, reason) in [
        ("--ring packed", "does not offer RING_PACKED"),
        ("--bytes 100", "in blocks of 512"),
        ("--bytes 100", "--bytes 100 is not a multiple of the block size"),
        ("--bytes 2M", "the disk has 1048576 bytes"),
        ("--touch", "cannot be used with"),
        ("--segments 2", "cannot be used with"),
    ] {
        scratch.assert_refuses(&format!("{BENCH} --socket socket {options}"), reason);
    }
}

#[test]
fn a_back_end_that_fails_midway_is_a_fault_and_leaves_no_copy() {
    for command in ["run --out copy", BENCH] {
        for (action, reason) in [
            (Action::Exit, "closed the connection"),
            (Action::NoReply, "completed no request within 500ms; check that it is a block device"),
            (Action::Refuse, "signalled an error"),
            (Action::InvalidReply, "not in flight"),
        ] {
            let scratch = Scratch::new();
            let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::AtRequest(action));
            let timeout = if action == Action::NoReply { "500ms" } else { "1m" };
            let mut command =
                scratch.command(&format!("{command} --socket socket --timeout {timeout}"));
            let output = command.output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(1) && stderr.contains(reason),
                "{action:?}: {stderr}"
            );
            assert_eq!(scratch.list_files(), ["socket"]);
        }
    }
}
