//! A guest that hangs is diagnosed, and a driver is not blamed for an injected fault.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::thread;

use virtq::wire::Features;
use virtq::wire::RingFormat::Split;
use zerocopy::IntoBytes;

use super::raw_front_end::*;
use super::{SECTOR_COUNT, ServerProcess, create_scratch};

/// Starts a split ring with `features`.
fn start_with_features(server: &ServerProcess, features: Features) -> RawFrontEnd {
    let mut front_end = RawFrontEnd::connect(&server.socket, Split);
    front_end.send_acked(SET_FEATURES, features.bits().as_bytes(), &[]);
    front_end.restart();
    front_end
}

/// Waits until the used index has reached the available index, without an interrupt.
fn poll_used_index(front_end: &RawFrontEnd) {
    let start = std::time::Instant::now();
    while front_end.read_memory(DEVICE + 2) != front_end.offered.to_le_bytes() {
        assert!(start.elapsed() < super::TIMEOUT, "the request is not completed");
        thread::yield_now();
    }
    // The server replies only after the poll in which it decides about the interrupt.
    front_end.send_request(GET_FEATURES, &[], &[]).unwrap();
}

#[test]
fn a_guest_that_never_sets_driver_ok_is_not_clean() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let front_end = RawFrontEnd::connect_without_features(&server.socket);
    let log = server.terminate("TERM", 1);
    assert!(log.contains("never set DRIVER_OK") && !log.contains("QueueReady"), "{log}");
    drop(front_end);
}

#[test]
fn a_guest_that_enables_no_queue_is_diagnosed_while_it_runs() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let _front_end = RawFrontEnd::connect(&server.socket, Split);
    server.wait_for_report("QueueReady");
    assert_eq!(server.terminate("TERM", 1).matches("no queue was started").count(), 1);
}

#[test]
fn version_1_is_required_unless_the_ring_has_the_legacy_layout() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    drop(start_with_features(&server, Features::empty()));
    assert!(server.terminate("TERM", 1).contains("[feat.version-1"));

    let server = ServerProcess::blk(&scratch, "");
    let front_end = RawFrontEnd::connect(&server.socket, Split);
    front_end.send_acked(SET_FEATURES, 0_u64.as_bytes(), &[]);
    front_end.configure_ring(0, DRIVER - 16 * u64::from(QUEUE_SIZE));
    front_end.send_acked(SET_VRING_KICK, 0_u64.as_bytes(), &[&front_end.kick]);
    assert!(server.terminate("TERM", 0).contains("without VERSION_1"));
}

#[test]
fn an_unused_event_index_is_a_stall_until_the_driver_continues() {
    let run = |continues: bool| {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, "");
        let mut front_end = start_with_features(&server, Features::VERSION_1 | Features::EVENT_IDX);
        let write_sector = |front_end: &mut RawFrontEnd| {
            front_end.offer_write(0, 7);
            front_end.kick();
            poll_used_index(front_end);
        };
        (0..2).for_each(|_| write_sector(&mut front_end));
        // A pause does not hide the stall.
        front_end.start(front_end.stop());
        server.wait_for_report("used_event is still 0");
        if continues {
            write_sector(&mut front_end);
        }
        let log = server.terminate("TERM", (!continues).into());
        let served = "served chain 0: 528 bytes readable, 1 of 1 written";
        assert!(
            log.contains(&format!("{served}\n  |   interrupt suppressed by the driver")),
            "{log}"
        );
        assert!(log.contains("features EVENT_IDX | VERSION_1"), "{log}");
    };
    thread::scope(|scope| {
        scope.spawn(|| run(false));
        run(true);
    });
}

#[test]
fn a_kick_with_no_available_chain_is_diagnosed() {
    for (used_index, cause) in [(0, "available index is still 0"), (1, "used rings are swapped")] {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, "");
        let front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
        // The length of descriptor 0.
        front_end.write_memory(8, &[16]);
        front_end.write_memory(DEVICE + 2, &[used_index]);
        front_end.kick();
        server.wait_for_report(cause);
        server.terminate("TERM", 1);
    }
}

#[test]
fn a_violation_after_an_injected_fault_does_not_fail_the_run() {
    let scratch = create_scratch();
    for (after, status) in [(0, 0), (2, 1)] {
        let server =
            ServerProcess::blk(&scratch, &format!("--personality length-zero --after {after}"));
        let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
        assert_eq!([front_end.write(0, 7), front_end.write(SECTOR_COUNT, 7)], [0, 1]);
        let log = server.terminate("TERM", status);
        assert!(log.contains("blk.bounds"), "{log}");
        assert_eq!(log.contains("follows an injected fault"), status == 0, "{log}");
    }
}

#[test]
fn a_garbage_configuration_excuses_the_driver_across_resets() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "--personality garbage-config");
    let mut front_end = RawFrontEnd::connect(&server.socket, Split);
    // The reply repeats the offset, the length and the flags, and then has the capacity.
    front_end.send_request(GET_CONFIG, [0_u32, 8, 0, 0, 0].as_bytes(), &[]).unwrap();
    front_end.stream.read_exact(&mut [0; 12]).unwrap();
    front_end.send_acked(SET_FEATURES, Features::VERSION_1.bits().as_bytes(), &[]);
    front_end.restart();
    assert_eq!(front_end.write(SECTOR_COUNT, 7), 1);
    assert!(server.terminate("TERM", 0).contains("follows an injected fault"));
}

#[test]
fn the_options_for_both_transports_are_printed() {
    let scratch = create_scratch();
    for (arguments, pci, mmio) in [
        ("blk image", "vhost-user-blk-pci,", "vhost-user-blk,"),
        ("entropy", "vhost-user-rng-pci,", "vhost-user-rng,"),
        ("net", "virtio-net-pci,", "virtio-net-device,"),
    ] {
        let mut command =
            scratch.command(&format!("serve {arguments} --socket socket --transport mmio"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let options = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        child.kill().unwrap();
        let stderr = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert!(options.contains(mmio) && options.contains("force-legacy=false"), "{options}");
        assert!(stderr.contains(pci), "{stderr}");
    }
}
