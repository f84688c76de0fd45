//! Front ends that break the protocol. Each is disconnected, and the next is served.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use virtq::wire::RingFormat::{Packed, Split};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use super::raw_front_end::*;
use super::{ServerProcess, create_scratch};

#[track_caller]
fn assert_serves(server: &ServerProcess) {
    assert_eq!(RawFrontEnd::with_running_ring(&server.socket, Split).write(0, 7), 0);
}

#[test]
fn a_bad_message_is_named_with_its_reason() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let (whole, short) = (create_memory(MEMORY_LEN), create_memory(4096));
    let zero = File::open("/dev/zero").unwrap();
    let read_only = File::open(scratch.path("image")).unwrap();
    let (one, two) = (
        encode_memory_table(&[(0, MEMORY_LEN)]),
        encode_memory_table(&[(0, MEMORY_LEN), (4096, 4096)]),
    );
    let cases: [(_, &[u8], &[&File], _); _] = [
        (SET_FEATURES, &[0; 3], &[], "SET_FEATURES: its request, flags, length"),
        (SET_FEATURES, &[0xff; 8], &[], "features 0x200000000 are not offered"),
        (SET_VRING_NUM, &[9; 8], &[], "and the device has 1"),
        (SET_VRING_BASE, [0u32, 0x8008].as_bytes(), &[], "cannot be at base 0x80088008"),
        (SET_VRING_BASE, [0u32, 0x8001_8000].as_bytes(), &[], "cannot be at base 0x80018000"),
        (SET_VRING_KICK, &[0; 8], &[], "SET_VRING_KICK: its request"),
        (SET_VRING_KICK, &[0; 8], &[&zero], "SET_VRING_KICK: its descriptor is a file"),
        (SET_VRING_CALL, &[0; 8], &[&whole], "SET_VRING_CALL: its descriptor is a file"),
        (SET_MEM_TABLE, &one, &[], "SET_MEM_TABLE: its request"),
        (SET_MEM_TABLE, &one, &[&short], "does not lie within a file"),
        (SET_MEM_TABLE, &one, &[&read_only], "cannot be mapped"),
        (SET_MEM_TABLE, &two, &[&whole, &whole], "two regions overlap"),
        (REM_MEM_REG, &encode_memory_table(&[(0, 4096)]), &[], "no such region"),
        (SET_STATUS, &[0; 8], &[], "SET_STATUS: "),
    ];
    for (request, body, files, reason) in cases {
        let front_end = RawFrontEnd::with_running_ring(&server.socket, Packed);
        assert_ne!(front_end.send_request(request, body, files).ok(), Some([0; 8]), "{reason}");
        server.wait_for_report(reason);
    }
    assert_serves(&server);
    server.terminate("TERM", 0);
}

#[test]
fn a_message_may_come_a_byte_at_a_time() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let front_end = RawFrontEnd::connect(&server.socket, Split);
    for request in [SET_VRING_NUM, SET_VRING_ENABLE] {
        for byte in encode_message(request.into(), [0u32, 1].as_bytes()) {
            (&front_end.stream).write_all(&[byte]).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        let mut reply = [0xff; 20];
        (&front_end.stream).read_exact(&mut reply).unwrap();
        assert_eq!(reply[12..], [0; 8]);
    }
}

#[test]
fn a_stalled_front_end_is_disconnected() {
    let stalls: [fn(&mut UnixStream); _] = [
        |stream| stream.write_all(&encode_message(1, &[])[..5]).unwrap(),
        |stream| stream.write_all(&encode_message(2, &[0; 8])[..12]).unwrap(),
        // Too many descriptors lose the bytes that came with them.
        |stream| {
            stream
                .send_with_fds(&[&encode_message(1, &[])[..]], &[stream.as_raw_fd(); 40])
                .unwrap();
        },
        |stream| while stream.write_all(&encode_message(1, &[]).repeat(100)).is_ok() {},
    ];
    std::thread::scope(|scope| {
        for stall in stalls {
            scope.spawn(move || {
                let scratch = create_scratch();
                let server = ServerProcess::blk(&scratch, "");
                let mut stream = UnixStream::connect(&server.socket).unwrap();
                stall(&mut stream);
                assert_serves(&server);
                server.wait_for_report("incomplete, or its reply unread");
            });
        }
    });
}

#[test]
fn a_full_or_closed_descriptor_does_not_block_the_server() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut front_end = RawFrontEnd::with_running_ring(&server.socket, Split);
    front_end.call.write_all((u64::MAX - 1).as_bytes()).unwrap();
    front_end.offer_write(0, 7);
    front_end.kick();
    while front_end.stop() == 0 {
        front_end.start(0);
    }

    let (reader, _) = io::pipe().unwrap();
    front_end.send_acked(SET_VRING_KICK, &[0; 8], &[&File::from(OwnedFd::from(reader))]);
    server.wait_for_report("queue 0's kick cannot be read");
    assert_serves(&server);
}

#[test]
fn a_second_front_end_waits_for_the_first() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut first = RawFrontEnd::with_running_ring(&server.socket, Split);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_serves(&server));
        server.wait_for_report("another front end is waiting");
        assert_eq!(first.write(0, 7), 0);
        drop(first);
    });
}

#[test]
fn random_messages_do_not_stop_the_server() {
    let scratch = create_scratch();
    let server = ServerProcess::blk(&scratch, "");
    let mut random = fastrand::Rng::with_seed(1);
    let words = [0, 0, 0, 0, 1, 1, 8, 0x100, 0x1000, 0x8000, 0x7000_0000, u32::MAX];
    for round in 0..300 {
        let mut front_end =
            RawFrontEnd::with_running_ring(&server.socket, [Split, Packed][round % 2]);
        front_end.offer_write(0, 7);
        front_end.kick();
        for _ in 0..4 {
            let len = random.choice([0, 2, 2, 2, 4, 10]).unwrap();
            let body: Vec<_> = (0..len).map(|_| random.choice(words).unwrap()).collect();
            let file = random
                .choice([None, None, Some(&front_end.kick), Some(&front_end.memory)])
                .unwrap();
            let files = Vec::from_iter(file.map(AsRawFd::as_raw_fd));
            let message = encode_message(random.u32(..46), body.as_bytes());
            // It may have been disconnected already.
            let _ = front_end.stream.send_with_fds(&[&message[..]], &files);
        }
        front_end.stream.shutdown(Shutdown::Write).unwrap();
        let ended = front_end.stream.read_to_end(&mut Vec::new());
        assert!(!ended.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock));
    }
    assert_serves(&server);
    let open = std::fs::read_dir(format!("/proc/{}/fd", server.child.id())).unwrap().count();
    assert!(open < 30, "{open} descriptors are open");
}
