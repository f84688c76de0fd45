use std::thread;

use vhost::vhost_user::message::FrontendReq as Message;

use super::mock::{self, Action, Behavior, MockBackEnd};
use crate::{PROGRAM, Scratch, assert_refused, stdout_of};

/// The exit status and the report of probing a back end with this behaviour.
fn run_probe(behavior: Behavior, options: &str) -> (i32, String, MockBackEnd) {
    let scratch = Scratch::new();
    let mock = MockBackEnd::start(&scratch.path("socket"), behavior);
    let output = scratch.command(&format!("probe --socket socket {options}")).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text, mock)
}

#[test]
fn each_reaction_is_distinguished_from_the_others() {
    let cases = [
        (Behavior::AtLoop(Action::Refuse), "refused", "signalled an error"),
        (Behavior::AtLoop(Action::Close), "refused", "closed the connection"),
        (Behavior::AtLoop(Action::PartialReply), "refused", "returned the request empty"),
        (Behavior::AtLoop(Action::NoReply), "unanswered", "did not complete the request"),
        (Behavior::Unvalidated, "accepted", "completed the request"),
        (Behavior::AtLoop(Action::Stall), "hung", "GET_VRING_BASE"),
        (Behavior::AtLoop(Action::StallAll), "hung", "no further ring is offered"),
        (Behavior::AtLoop(Action::Exit), "died", "nothing listens"),
        (Behavior::AtLoop(Action::Restart), "died", "started again"),
    ];
    thread::scope(|scope| {
        for (behavior, reaction, evidence) in cases {
            scope.spawn(move || {
                let (status, report, _) =
                    run_probe(behavior, "--fault loop --seed 3 --timeout 1s --shrink-time 1ms");
                assert!(
                    report.starts_with(reaction) && report.contains(evidence),
                    "{behavior:?}: {report}"
                );
                assert!(report.contains(&format!("1 {reaction}")), "{report}");
                assert_eq!(status, i32::from(matches!(reaction, "hung" | "died")), "{report}");
            });
        }
    });
}

#[test]
fn the_printed_command_replays_the_ring() {
    let scratch = Scratch::new();
    let socket = "-it's here";
    let _mock = MockBackEnd::start(&scratch.path(socket), Behavior::Conforming);
    let mut probe = scratch.command("probe --random 2 --seed 5 --timeout 90s");
    let report = stdout_of(probe.arg(format!("--socket={socket}")));
    let lines: Vec<_> = report.lines().collect();
    assert_eq!(lines.len(), 25 + 2 + 1);
    for line in &lines[24..27] {
        let words = shlex::split(line).unwrap();
        let again = stdout_of(scratch.command("").args(&words[2..]));
        assert_eq!(again.lines().next(), Some(*line));
    }
}

#[test]
fn a_back_end_without_validation_writes_only_with_allow_writes() {
    thread::scope(|scope| {
        for (options, expects_write) in
            [("--random 20", false), ("--fault loop --allow-writes", true)]
        {
            scope.spawn(move || {
                let (status, report, mock) = run_probe(Behavior::Unvalidated, options);
                assert_eq!(status, 0, "{report}");
                assert_eq!(mock.record.lock().unwrap().disk != mock::create_disk(), expects_write);
            });
        }
        // Nor does it matter if the user names the wrong device.
        for options in ["--device entropy --random 0", "--device net --random 0"] {
            scope.spawn(move || {
                let (status, report, mock) = run_probe(Behavior::Unvalidated, options);
                assert_eq!(status, 0, "{report}");
                assert!(mock.record.lock().unwrap().disk == mock::create_disk());
            });
        }
    });
}

#[test]
fn a_back_end_with_no_protocol_features_is_probed() {
    let (status, report, _) = run_probe(Behavior::NoProtocolFeatures, "--fault loop");
    assert!(status == 0 && report.starts_with("refused"), "{report}");
}

#[test]
fn a_queue_beyond_the_reported_count_is_not_set_up() {
    let scratch = Scratch::new();
    let mut probe = scratch.command("probe --socket socket --device entropy --queue 1 --");
    let output = probe.args([PROGRAM, "serve", "entropy", "--socket", "socket"]).output().unwrap();
    assert_refused(&output, "queue count is 1, and the template needs 2");
}

#[test]
fn invalid_options_and_unusable_back_ends_are_refused() {
    for (behavior, options, reason) in [
        (Behavior::Conforming, "--fault lop", "the faults are area-misaligned, "),
        (Behavior::Conforming, "--fault wrong-marks", "a split ring cannot have"),
        (Behavior::Conforming, "--ring packed", "does not offer packed rings"),
        (Behavior::Conforming, "--seed -1", "invalid digit"),
        (Behavior::AtRequest(Action::Refuse), "", "check that it is a `--device blk`"),
        (Behavior::AtRequest(Action::Refuse), "--queue 2", "`--device blk`, and has queue 2"),
        (Behavior::AtMessage(Message::SET_VRING_NUM, Action::Refuse), "", "refused SET_VRING_NUM"),
    ] {
        let (status, report, _) = run_probe(behavior, options);
        assert!(
            status == 2 && report.starts_with("error: ") && report.contains(reason),
            "{report}"
        );
    }
}
