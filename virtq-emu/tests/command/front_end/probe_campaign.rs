//! `probe`'s findings: shrinking, merging, saving, replaying and accepting them.

use std::fs;
use std::process::Command;

use serde_json::Value;
use virtq::wire::{Features, RingFormat};
use virtq_emu::guest::malformed::{Case, DeviceKind, Framing, Generator, Template};
use virtq_emu::guest::vhost_user::probe::{Campaign, Probe, Reaction, Settings};

use super::mock::{Action, Behavior, MockBackEnd, create_disk};
use super::mock_process::{build_probe_command, run_for_json};
use crate::{Scratch, stdout_of};

fn list_findings(report: &Value) -> Vec<&Value> {
    let mut findings = Vec::from_iter(report["findings"].as_array().unwrap());
    // A loaded machine can exceed a short timeout once.
    findings.retain(|finding| finding["reproduced"] == true);
    findings.sort_by_key(|finding| finding["id"].as_str());
    findings
}

#[test]
fn a_planted_crash_hang_and_stray_write_are_found_shrunk_and_replayed() {
    let scratch = Scratch::new();
    let run_probe = |options: &str| {
        let options = format!("--json --timeout 2s --shrink-time 10m {options}");
        run_for_json(&mut build_probe_command(&scratch, &options, "planted/stay"))
    };
    let (status, report) = run_probe("--random 40");
    assert_eq!(status, 1);
    let findings = list_findings(&report);
    let ids = Vec::from_iter(findings.iter().map(|finding| finding["id"].as_str().unwrap()));
    let expected = [
        "corrupted-split-valid-ring-start-index",
        "died-mock-c-7-serve-assertion-len-0-failed",
        "hung-split-index-range",
    ];
    assert_eq!(ids, expected);

    for finding in &findings {
        let file = finding["file"].as_str().unwrap();
        let case = Case::load(scratch.path(file)).unwrap();
        let mutation_counts =
            Vec::from_iter(case.requests().map(|request| request.mutations.len()));
        let is_stray_write = finding["verdict"] == "corrupted";
        assert_eq!(mutation_counts, [usize::from(!is_stray_write)], "{case:#?}");
        assert_eq!(
            (case.steps.len(), case.start_index >= 0x8000),
            (1, is_stray_write),
            "{case:#?}"
        );
        assert!(finding["drawing"].as_str().unwrap().contains("split ring of "), "{finding:#}");

        let (status, replay) = run_probe(&format!("--replay {file}"));
        assert_eq!((status, &replay["ring_count"]), (1, &Value::from(1)));
        for key in ["id", "verdict", "evidence", "signal"] {
            assert_eq!(replay["findings"][0][key], finding[key]);
        }
    }
    // Every ring with a finding's verdict was merged into it.
    for finding in &findings[..2] {
        assert_eq!(finding["ring_count"], report["verdicts"][finding["verdict"].as_str().unwrap()]);
    }

    let mut fixed = build_probe_command(&scratch, "--json --replay probe-findings", "refuse/stay");
    assert_eq!(run_for_json(&mut fixed).0, 0);
}

#[test]
fn only_known_findings_leave_the_status_0() {
    let scratch = Scratch::new();
    let run_probe = |options: &str, scenario| {
        let options = format!("--json --fault loop --shrink-time 1ms {options}");
        let (status, report) = run_for_json(&mut build_probe_command(&scratch, &options, scenario));
        let findings = report["findings"].as_array().unwrap().iter();
        (status, Vec::from_iter(findings.map(|finding| finding["known"] == true)))
    };
    assert_eq!(run_probe("--save known", "panic/stay"), (1, vec![false]));
    // As after an edit that moves the panic, the file's name is no longer the finding's id.
    let saved = fs::read_dir(scratch.path("known")).unwrap().next().unwrap().unwrap().path();
    fs::rename(saved, scratch.path("known/old.json")).unwrap();
    assert_eq!(run_probe("--known known", "panic/stay"), (0, vec![true]));
    assert_eq!(run_probe("--known known", "refuse/stay"), (0, vec![]));
    assert!(!scratch.path("probe-findings").exists());

    let valid = Generator::new(Template::new(DeviceKind::Block));
    let valid = valid.generate_valid(RingFormat::Split, Framing::Conventional).unwrap();
    valid.save(scratch.path("known/old.json")).unwrap();
    assert_eq!(run_probe("--known known", "panic/stay"), (1, vec![false]));
}

#[test]
fn a_rejected_framing_is_a_finding_and_the_run_goes_on_without_it() {
    let scratch = Scratch::new();
    let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Restrictive);
    let (status, report) =
        run_for_json(&mut scratch.command("probe --socket socket --json --random 60"));
    let findings = list_findings(&report);
    let ids = Vec::from_iter(findings.iter().map(|finding| finding["id"].as_str().unwrap()));
    assert_eq!(ids, ["rejected-framing-indirect-tail", "rejected-framing-split-header"]);
    assert_eq!((status, &findings[1]["ring_count"]), (1, &Value::from(1)));
    assert_eq!(report["rings"].as_array().unwrap().len(), 25 + 60);
    assert!(report["verdicts"]["served"].as_u64().unwrap() > 0);
}

#[test]
fn a_saved_framing_keeps_its_id_under_allow_writes() {
    let scratch = Scratch::new();
    let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Restrictive);
    let mut generator = Generator::new(Template::new(DeviceKind::Block));
    generator.features = Features::INDIRECT_DESC;
    let case = generator.generate_valid(RingFormat::Split, Framing::SplitHeader).unwrap();
    case.save(scratch.path("case")).unwrap();
    let mut command = scratch.command("probe --socket socket --json --allow-writes --replay case");
    assert_eq!(run_for_json(&mut command).1["findings"][0]["id"], "rejected-framing-split-header");
}

#[test]
fn a_time_budget_ends_the_run_after_at_least_one_malformed_ring() {
    let scratch = Scratch::new();
    let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Conforming);
    let (status, report) =
        run_for_json(&mut scratch.command("probe --socket socket --json --time 1ms"));
    assert_eq!((status, &report["ring_count"]), (0, &Value::from(1)), "{report:#}");
    let stderr = scratch.command("probe --socket socket --time 1ms").output().unwrap().stderr;
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(stderr.contains("--time expired after 1 of the catalogue's 25 rings"), "{stderr}");
}

#[test]
fn generated_and_mutated_rings_find_nothing_in_a_conforming_back_end() {
    let scratch = Scratch::new();
    let mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Conforming);
    let probe = Probe::new(scratch.path("socket"), Settings::default()).unwrap();
    let mut campaign = Campaign::new(&probe, 1);
    campaign.check_framings().unwrap();
    (0..100).for_each(|_| drop(campaign.run_next_case().unwrap()));
    assert!(campaign.findings().is_empty(), "{:#?}", campaign.findings());
    let counts = campaign.reaction_counts();
    assert_eq!(counts.values().sum::<usize>(), 100);
    assert!(
        [Reaction::Refused, Reaction::Accepted, Reaction::Served]
            .iter()
            .all(|key| counts.contains_key(key))
    );
    assert!(mock.record.lock().unwrap().disk == create_disk());
}

#[test]
fn a_run_that_serves_no_valid_request_fails() {
    for (action, reason) in [
        (Action::PartialReply, "every valid request was returned empty"),
        (Action::NoReply, "a valid request was not completed within 1s"),
    ] {
        let scratch = Scratch::new();
        let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::AtRequest(action));
        let mut command =
            scratch.command("probe --socket socket --json --junit report.xml --timeout 1s");
        let (status, report) = run_for_json(&mut command);
        let error = report["error"].as_str().unwrap();
        assert!(
            status == 2 && error.contains(reason) && error.contains("nothing was tested"),
            "{error}"
        );
        assert!(fs::read_to_string(scratch.path("report.xml")).unwrap().contains(r#"errors="1""#));
    }
}

#[test]
fn a_described_request_goes_to_the_selected_queue() {
    let scratch = Scratch::new();
    let mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Conforming);
    let options =
        "probe --socket socket --json --fault loop --device r16=08000000,w20,w1 --queue 2";
    let (status, report) = run_for_json(&mut scratch.command(options));
    assert_eq!((status, &report["queue"], &report["used_lengths"][0]), (0, &2.into(), &21.into()));
    assert!(report["rings"][0]["command"].as_str().unwrap().contains(" --queue 2 "));
    assert!(mock.record.lock().unwrap().types.iter().all(|&request_type| request_type == 8));
}

#[test]
fn unusable_files_are_refused() {
    let scratch = Scratch::new();
    let _mock = MockBackEnd::start(&scratch.path("socket"), Behavior::Conforming);
    let generator = Generator::new(Template::new(DeviceKind::Block).with_allow_writes(true));
    let case = generator.generate_valid(RingFormat::Split, Framing::Conventional).unwrap();
    case.save(scratch.path("writes")).unwrap();
    let text = fs::read_to_string(scratch.path("writes")).unwrap();
    fs::write(scratch.path("damaged"), &text[..text.len() / 2]).unwrap();
    fs::write(scratch.path("large"), " ".repeat(2 << 20)).unwrap();
    fs::create_dir(scratch.path("empty")).unwrap();
    fs::create_dir(scratch.path("pipes")).unwrap();
    stdout_of(Command::new("mkfifo").arg(scratch.path("pipes/case.json")));
    for (options, reason) in [
        ("--replay damaged", "damaged: not a valid case file"),
        ("--known damaged", "damaged: not a valid case file"),
        ("--replay large", "a case file has at most"),
        ("--replay pipes/case.json", "case.json: it is a pipe, socket or device"),
        ("--known pipes/case.json", "case.json: it is a pipe, socket or device"),
        ("--replay pipes", "pipes/case.json: it is a pipe, socket or device"),
        ("--replay empty", "has no case file"),
        ("--replay writes", "needs --allow-writes"),
        ("--junit writes", "it exists already, and is not XML"),
        ("--device disk", "invalid value 'disk'"),
    ] {
        scratch.assert_refuses(&format!("probe --socket socket {options}"), reason);
    }
    assert_eq!(fs::read_to_string(scratch.path("writes")).unwrap(), text);
}
