//! The rate limit on reports, and the reports that are exempt from it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::net::sockopt::set_socket_send_buffer_size;
use virtq::wire::RingFormat::Split;

use super::raw_front_end::{MEMORY_LEN, RawFrontEnd, wait_for_signal};
use super::{SECTOR_COUNT, ServerProcess, create_scratch};

/// Connects often enough to reach the rate limit. Each connection is reported twice.
fn exhaust_rate_limit(server: &ServerProcess) {
    (0..80).for_each(|_| drop(RawFrontEnd::connect(&server.socket, Split)));
}

#[test]
fn the_first_violation_of_a_rule_is_printed_despite_the_rate_limit() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    exhaust_rate_limit(&server);
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    assert_eq!(front_end.write(SECTOR_COUNT, 7), 1);
    front_end.offer(&[(MEMORY_LEN, 16, 0)]);
    front_end.kick();
    wait_for_signal(&front_end.error);
    let log = server.terminate("TERM", 1);
    assert!(log.contains("blk.bounds") && log.contains("buffer.address"), "{log}");
}

#[test]
fn each_host_error_is_printed_despite_the_rate_limit_and_an_immediate_exit() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    exhaust_rate_limit(&server);
    let image = File::options().write(true).open(scratch.path("image")).unwrap();
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    for len in [1024, 512] {
        image.set_len(len).unwrap();
        assert_eq!(front_end.write(SECTOR_COUNT - 1, 7), 1);
    }
    let log = server.terminate("TERM", 0);
    assert!(log.contains("shrunk to 1024") && log.contains("shrunk to 512"), "{log}");
}

#[test]
fn a_guest_cannot_flood_the_reports() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    (0..50).for_each(|extra| assert_eq!(front_end.write(SECTOR_COUNT + extra, 7), 1));
    front_end.stop();
    front_end.restart();
    front_end.offer(&[(MEMORY_LEN, 16, 0)]);
    front_end.kick();
    server.wait_for_report("buffer.address");
    assert_eq!(server.read_log().matches("blk.bounds").count(), 4);

    for _ in 0..300 {
        front_end.stop();
        front_end.restart();
        assert_eq!(front_end.write(SECTOR_COUNT, 7), 1);
    }
    let log = server.terminate("TERM", 1);
    assert!(log.matches("blk.bounds").count() < 200 && log.contains("suppressed"), "{log}");
}

#[test]
fn unread_reports_do_not_block_the_server() {
    let scratch = create_scratch();
    let (_unread, stderr) = UnixStream::pair().unwrap();
    set_socket_send_buffer_size(&stderr, 1).unwrap();
    let server = ServerProcess::with_stderr(OwnedFd::from(stderr), &scratch, "socket", "blk image");
    for _ in 0..50 {
        assert_eq!(RawFrontEnd::with_running_ring(&server.socket, Split).write(SECTOR_COUNT, 7), 1);
    }
    server.terminate("TERM", 1);
    assert_eq!(scratch.list_files(), ["image"]);
}
