//! What a guest does to its rings.

use std::fs;

use virtq::wire::RingFormat::{Packed, Split};
use zerocopy::IntoBytes;

use super::raw_front_end::*;
use super::{SECTOR_COUNT, ServerProcess, create_scratch};

#[test]
fn a_ring_resumes_after_a_pause_and_in_other_memory() {
    for format in [Split, Packed] {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, "");
        let mut front_end = RawFrontEnd::connect(&server.socket, format);
        if format == Split {
            // From another back end, and about to wrap.
            front_end.offered = 65530;
            for area in [DRIVER, DEVICE] {
                front_end.write_memory(area + 2, &front_end.offered.to_le_bytes());
            }
        }
        front_end.start(front_end.base());
        if format == Split {
            // That back end may have had an interrupt pending.
            wait_for_signal(&front_end.call);
        }
        // Three descriptors at a time stop at every slot of both laps.
        for sector in 0..40 {
            assert_eq!(front_end.write(sector, sector as u8), 0);
            let base = front_end.stop();
            assert_eq!(base, front_end.base());
            // Offered during the pause, and never kicked. Some front ends send half a base.
            front_end.offer_write(sector, sector as u8 + 1);
            front_end.start(if sector < 20 { base } else { base & 0xffff });
            assert_eq!(front_end.wait_for_completion(), 0);

            let contents: [u8; MEMORY_LEN as usize] = front_end.read_memory(0);
            front_end.memory = create_memory(MEMORY_LEN);
            front_end.write_memory(0, &contents);
            let table = encode_memory_table(&[(0, MEMORY_LEN)]);
            if sector % 2 == 0 {
                front_end.send_acked(SET_MEM_TABLE, &table, &[&front_end.memory]);
            } else {
                front_end.send_acked(REM_MEM_REG, &table, &[]);
                front_end.send_acked(ADD_MEM_REG, &table, &[&front_end.memory]);
            }
        }
        assert!(server.terminate("TERM", 0).contains("requests served: 80"));
        let expected: Vec<u8> = (1..=40).flat_map(|byte| [byte; 512]).collect();
        assert!(fs::read(scratch.path("image")).unwrap().starts_with(&expected));
    }
}

#[test]
fn a_broken_rule_is_explained_at_once_and_a_reset_recovers_the_device() {
    for (format, rule) in [(Split, "split.read-first"), (Packed, "packed.chain-count")] {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, "");
        let mut front_end = RawFrontEnd::with_running_ring(&server.socket, format);
        front_end.offer(&[(0x5000, 1, WRITE | NEXT), (0x6000, 16, 0)]);
        front_end.kick();
        wait_for_signal(&front_end.error);
        server.wait_for_report(rule);
        front_end.stop();
        front_end.restart();
        assert_eq!(front_end.write(SECTOR_COUNT, 7), 1);
        server.wait_for_report("blk.bounds");
        assert!(server.terminate("INT", 1).contains("the device stopped here"));
        assert_eq!(fs::read(scratch.path("image")).unwrap(), [0; SECTOR_COUNT as usize * 512]);
    }
}

#[test]
fn a_pause_does_not_recover_the_device() {
    for (format, request_count) in [(Split, 0), (Split, 1), (Packed, 0), (Packed, 1)] {
        let scratch = create_scratch();
        let server = ServerProcess::blk(&scratch, "");
        let mut front_end = RawFrontEnd::with_running_ring(&server.socket, format);
        (0..request_count).for_each(|sector| assert_eq!(front_end.write(sector, 7), 0));
        front_end.offer(&[(0x5000, 1, WRITE | NEXT), (0x6000, 16, 0)]);
        front_end.kick();
        wait_for_signal(&front_end.error);
        front_end.start(front_end.stop());
        front_end.kick();
        front_end.stop();
        front_end.restart();
        assert_eq!(front_end.write(0, 7), 0);
        let log = server.terminate("INT", 1);
        let counts = ["the device stopped here", "started"].map(|text| log.matches(text).count());
        assert_eq!(counts, [1, 2], "{log}");
    }
}

#[test]
fn an_invalid_ring_address_and_a_missing_kick_are_explained() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::connect(&server.socket, Split);
    for (descriptors, rule) in [(8, "split.align"), (MEMORY_LEN, "queue.memory")] {
        front_end.configure_ring(0, descriptors);
        front_end.send_acked(SET_VRING_KICK, &[0; 8], &[&front_end.kick]);
        wait_for_signal(&front_end.error);
        server.wait_for_report(rule);
        front_end.stop();
    }
    front_end.restart();
    front_end.offer_write(0, 7);
    server.wait_for_report("queue.kick");
}

#[test]
fn a_ring_with_no_kick_descriptor_is_polled() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::connect(&server.socket, Split);
    front_end.configure_ring(0, 0);
    front_end.send_acked(SET_VRING_KICK, 0x100u64.as_bytes(), &[]);
    front_end.offer_write(0, 7);
    assert_eq!(front_end.wait_for_completion(), 0);
}

#[test]
fn a_personality_reaches_the_ring() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "--personality late,batch,length-zero --after 2");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    let lengths = [0, 1, 2].map(|used| {
        front_end.write(0, 7);
        u32::from_le_bytes(front_end.read_memory(DEVICE + 8 + 8 * used))
    });
    assert_eq!(lengths, [1, 1, 0]);
    assert!(server.terminate("TERM", 0).contains("injected the fault length-zero"));
}
