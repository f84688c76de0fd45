//! Legal messages that QEMU 7.2 does not send.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use virtq::wire::RingFormat::{Packed, Split};
use zerocopy::IntoBytes;

use super::raw_front_end::*;
use super::{ServerProcess, create_scratch};

#[test]
fn a_memory_table_may_be_padded() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    for unused_region_count in [1, 7] {
        let padded =
            [encode_memory_table(&[(0, MEMORY_LEN)]), vec![0; 32 * unused_region_count]].concat();
        front_end.send_acked(SET_MEM_TABLE, &padded, &[&front_end.memory]);
        assert_eq!(front_end.write(0, 7), 0);
    }
}

#[test]
fn the_channel_for_back_end_requests_is_offered_and_stays_open() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    let offered =
        u64::from_ne_bytes(front_end.send_request(GET_PROTOCOL_FEATURES, &[], &[]).unwrap());
    assert_ne!(offered & 1 << 5, 0);
    let (mut channel, peer) = UnixStream::pair().unwrap();
    front_end.send_acked(SET_BACKEND_REQ_FD, &[], &[&File::from(OwnedFd::from(peer))]);
    assert_eq!(front_end.write(0, 7), 0);
    channel.write_all(&[0]).unwrap();
}

#[test]
fn a_new_packed_ring_may_start_at_base_0() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::connect(&server.socket, Packed);
    // User-mode Linux never stops a ring: it disables it, and later describes a new one.
    for request_count in [3, 16, 1] {
        front_end.clear_ring();
        front_end.start(0);
        front_end.set_enabled(true);
        (0..request_count).for_each(|sector| assert_eq!(front_end.write(sector, 7), 0));
        front_end.set_enabled(false);
    }
    server.terminate("TERM", 0);
}

#[test]
fn reading_outside_the_configuration_gets_the_error_reply() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::connect(&server.socket, Split);
    let request = encode_message(GET_CONFIG.into(), [0x100u32, 8, 0, 0, 0].as_bytes());
    front_end.stream.write_all(&request).unwrap();
    let mut header = [0u32; 3];
    front_end.stream.read_exact(header.as_mut_bytes()).unwrap();
    assert_eq!(header, [GET_CONFIG.into(), 5, 0]);
    // A front end that waits for the whole payload regardless sees the connection close.
    assert_eq!(front_end.stream.read(&mut [0]).unwrap(), 0);
    server.wait_for_report("GET_CONFIG: offset 0x100 is outside");
}

#[test]
fn the_call_and_error_descriptors_survive_a_device_reset() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    front_end.send_acked(RESET_DEVICE, &[], &[]);
    front_end.set_features();
    front_end.set_enabled(true);
    front_end.restart();
    front_end.offer(&[(MEMORY_LEN, 16, 0)]);
    front_end.kick();
    wait_for_signal(&front_end.error);
}

#[test]
fn a_disabled_transmit_queue_discards_its_frames() {
    for format in [Split, Packed] {
        let scratch = create_scratch();
        let server = ServerProcess::start(&scratch, "socket", "net");
        let mut front_end = RawFrontEnd::connect_queue(&server.socket, format, 1);
        front_end.restart();
        front_end.set_enabled(false);
        for _ in 0..20 {
            // The model would report a frame this short, if it got it.
            front_end.offer(&[(0x5000, 1, 0)]);
            front_end.kick();
            wait_for_signal(&front_end.call);
        }
        assert_eq!(front_end.stop(), front_end.base());
        server.terminate("TERM", 0);
    }
}

#[test]
fn a_disabled_disk_queue_keeps_its_requests() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    front_end.set_enabled(false);
    front_end.offer_write(0, 7);
    front_end.kick();
    assert_eq!(front_end.stop(), 0);
    front_end.start(0);
    front_end.set_enabled(true);
    assert_eq!(front_end.wait_for_completion(), 0);
}
