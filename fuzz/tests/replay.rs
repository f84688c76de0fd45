//! Replays each target's seeds, which include past findings, with no fuzzing engine.
//!
//! `VIRTQ_REPLAY` names a further directory beside `seeds`, such as `corpus` or `artifacts`.

use std::path::Path;
use std::{env, fs};

use strum::VariantArray;
use virtq_fuzz::registers::{self, DeviceKind, Event};

/// Returns the result of `run` for each of `target`'s inputs.
fn replay_inputs<T>(target: &str, run: fn(&[u8]) -> T) -> Vec<T> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let list_directory = |name: &str| fs::read_dir(root.join(name).join(target));
    let seeds: Vec<_> = list_directory("seeds").unwrap().collect();
    assert!(!seeds.is_empty(), "{target} has no seeds");
    let further = env::var("VIRTQ_REPLAY").ok().and_then(|name| list_directory(&name).ok());
    Vec::from_iter(seeds.into_iter().chain(further.into_iter().flatten()).map(|entry| {
        let path = entry.unwrap().path();
        let input = fs::read(&path).unwrap();
        let result = std::panic::catch_unwind(|| run(&input));
        result.unwrap_or_else(|_| panic!("{} fails", path.display()))
    }))
}

#[test]
fn driver_seeds_pass() {
    replay_inputs("driver", virtq_fuzz::driver::run);
}

#[test]
fn device_seeds_pass() {
    replay_inputs("device", virtq_fuzz::device::run);
}

#[test]
fn inspect_seeds_pass() {
    replay_inputs("inspect", virtq_fuzz::inspect::run);
}

/// `virtio-queue` builds on 64-bit targets only.
#[cfg(target_pointer_width = "64")]
#[test]
fn peer_seeds_pass() {
    replay_inputs("peer", virtq_fuzz::peer::run);
}

#[test]
fn registers_seeds_pass_and_reach_every_event() {
    let traces = replay_inputs("registers", registers::trace);
    for &kind in DeviceKind::VARIANTS {
        for event in list_reachable_events(kind) {
            let is_reached = traces.iter().any(|trace| trace.0 == kind && trace.1.contains(&event));
            assert!(is_reached, "no seed reaches {event} in the {kind} driver");
        }
    }
}

/// A mutated response counts as consumed if the driver returns an error or wrong data in a run with no
/// other injected fault. Runs with no fault at all are the control, and must have neither.
#[test]
fn every_driver_consumes_mutated_responses() {
    let mut random = fastrand::Rng::with_seed(1);
    for (index, &kind) in (0..).zip(DeviceKind::VARIANTS) {
        let (mut run_count, mut consumed_count) = (0, 0);
        while consumed_count < 10 {
            assert!(run_count < 1000, "{kind}: {consumed_count} consumed in {run_count} runs");
            let mut input = [0; 128];
            random.fill(&mut input);
            // Scenario 0 fuzzes the driver.
            (input[0], input[1]) = (index, 0);
            let (_, events) = registers::trace(&input);
            assert!(!events.contains(&Event::UnexplainedResult), "{kind}: {input:?}");
            consumed_count += usize::from(events.contains(&Event::MutatedResponseConsumed));
            run_count += 1;
        }
        println!("{kind}: consumed a mutated response in {consumed_count} of {run_count} runs");
    }
}

fn list_reachable_events(kind: DeviceKind) -> impl Iterator<Item = Event> {
    Event::VARIANTS.iter().copied().filter(move |event| match event {
        Event::MutatedResponseConsumed | Event::Recovery | Event::Cancellation => true,
        // These devices have no configuration.
        Event::MutatedConfigConsumed => !matches!(kind, DeviceKind::Rng | DeviceKind::Rtc),
        Event::DirectDma | Event::PipelinedCopy | Event::AbandonedWrite => kind == DeviceKind::Blk,
        Event::UnexplainedResult => false,
    })
}
