use std::assert_matches;
use std::mem::DropGuard;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use vhost::vhost_user::message::FrontendReq as Message;
use virtq::wire::{Status, blk};
use virtq::{Blk, DeviceType, Error, Features, Options, RingError, Spin, Transport, Wait};
use virtq_emu::guest::vhost_user::{Limits, RemoteError};
use virtq_emu::transport::vhost_user::{Server, Socket};
use virtq_emu::{BlkDevice, Machine, Remote};

use super::mock::{self, Action, Behavior, MockBackEnd};
use crate::Scratch;

/// For a test that lets it expire. It is long enough for a busy machine to send the other replies.
const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

fn connect(behavior: Behavior, timeout: Duration) -> (MockBackEnd, Result<Remote, RemoteError>) {
    let scratch = Scratch::new();
    let mock = MockBackEnd::start(&scratch.path("socket"), behavior);
    let limits = Limits { timeout, ..Limits::default() };
    (mock, Remote::with_limits(scratch.path("socket"), DeviceType::BLOCK, limits))
}

fn connect_with_long_timeout(behavior: Behavior) -> (MockBackEnd, Remote) {
    let (mock, remote) = connect(behavior, Duration::from_secs(60));
    (mock, remote.unwrap())
}

fn open_driver(remote: &Remote) -> Result<Blk, Error> {
    Blk::new(remote.transport(), remote.platform())
}

#[test]
fn every_way_of_waiting_works() {
    let (mock, remote) = connect_with_long_timeout(Behavior::Conforming);
    let mut disk = open_driver(&remote).unwrap();
    let mut sectors = [[0; 512]; 3];
    disk.write(9, &[7; 512], remote.sleep()).unwrap();
    disk.read(9, &mut sectors[0], remote.spin()).unwrap();
    disk.read(1, &mut sectors[1], Spin).unwrap();
    {
        let mut read = pin!(disk.read_async(2, &mut sectors[2]));
        while read.as_mut().poll(&mut Context::from_waker(Waker::noop())) != Poll::Ready(Ok(())) {
            assert_eq!(remote.wait_for_interrupt(remote.timeout()), Ok(true));
            assert!(!disk.device().interrupts().handle().is_empty());
        }
    }
    assert_eq!(sectors[0], [7; 512]);
    assert_eq!(sectors[1..].concat(), mock::create_disk()[512..1536]);

    mock.record.lock().unwrap().disk.truncate(4096);
    assert_eq!(disk.refresh_capacity().unwrap().0, 8);
}

#[test]
fn a_new_transport_disconnects_the_last_and_a_foreign_platform_is_refused() {
    let (_mock, remote) = connect_with_long_timeout(Behavior::Conforming);
    let foreign = Blk::new(remote.transport(), Machine::new().platform());
    assert_eq!(foreign.err(), Some(Error::PlatformMismatch));
    let first = open_driver(&remote).unwrap();
    let mut second = open_driver(&remote).unwrap();
    // Its reset must not reach the device.
    first.close(drop).unwrap();
    second.read(0, &mut [0; 512], remote.sleep()).unwrap();
}

#[test]
fn a_packed_ring_starts_with_both_wrap_counters_set() {
    for (more, base) in [(0, 0), (mock::PACKED, 0x8000_8000)] {
        let (mock, remote) = connect_with_long_timeout(Behavior::Offers(more));
        open_driver(&remote).unwrap();
        assert_eq!(mock.record.lock().unwrap().bases, [base]);
    }
}

#[test]
fn features_that_need_more_of_a_front_end_are_hidden() {
    let hidden = Features::ACCESS_PLATFORM | Features::NOTIFICATION_DATA | Features::RING_RESET;
    let (_mock, remote) = connect_with_long_timeout(Behavior::Offers(hidden.bits() | 1 << 26));
    assert_eq!(remote.features(), Features::VERSION_1 | Features::INDIRECT_DESC);
}

#[test]
fn an_invalid_reply_to_any_message_is_named() {
    let messages = [
        (Message::GET_FEATURES, "GET_FEATURES"),
        (Message::GET_PROTOCOL_FEATURES, "GET_PROTOCOL_FEATURES"),
        (Message::SET_OWNER, "SET_OWNER"),
        (Message::SET_FEATURES, "SET_FEATURES"),
        (Message::SET_MEM_TABLE, "SET_MEM_TABLE"),
        (Message::GET_CONFIG, "GET_CONFIG"),
        (Message::SET_VRING_ADDR, "SET_VRING_ADDR"),
        (Message::GET_VRING_BASE, "GET_VRING_BASE"),
    ];
    let check = |(request, message): (Message, &'static str), action| {
        let timeout = 2 * SHORT_TIMEOUT;
        let expected = match action {
            Action::Close => RemoteError::Closed,
            Action::InvalidReply => RemoteError::InvalidReply(message),
            Action::Refuse if message.starts_with("GET") => return,
            Action::Refuse => RemoteError::Refused(message),
            _ => RemoteError::Timeout { message, timeout },
        };
        let (_mock, remote) = connect(Behavior::AtMessage(request, action), timeout);
        let result = remote.and_then(|remote| {
            let closed = open_driver(&remote).and_then(|disk| disk.close(drop));
            // A ring that was not seen to stop keeps its memory.
            assert!(closed.is_err_and(
                |error| request != Message::GET_VRING_BASE || error == Error::ResetTimedOut
            ));
            remote.check()
        });
        assert_eq!(result, Err(expected), "{action:?}");
    };
    thread::scope(|scope| {
        for message in messages {
            scope.spawn(move || {
                [Action::Close, Action::InvalidReply, Action::Refuse]
                    .map(|action| check(message, action))
            });
            scope.spawn(move || check(message, Action::NoReply));
            scope.spawn(move || check(message, Action::PartialReply));
        }
    });
}

#[test]
fn a_back_end_that_dies_ends_even_a_wait_with_no_deadline() {
    for sleeps in [false, true] {
        let (_mock, remote) = connect_with_long_timeout(Behavior::AtRequest(Action::Exit));
        let mut disk = open_driver(&remote).unwrap();
        let result = match sleeps {
            true => disk.read(0, &mut [0; 512], remote.sleep()),
            false => disk.read(0, &mut [0; 512], Spin),
        };
        assert_eq!((result, remote.check()), (Err(Error::NeedsReset), Err(RemoteError::Closed)));
        assert!(open_driver(&remote).is_err());
    }
}

#[test]
fn a_back_end_that_stalls_times_out() {
    let (_mock, remote) = connect(Behavior::AtRequest(Action::NoReply), SHORT_TIMEOUT);
    let remote = remote.unwrap();
    let sector = &mut [0; 512];
    assert_eq!(open_driver(&remote).unwrap().read(0, sector, remote.sleep()), Err(Error::TimedOut));
    assert_eq!(open_driver(&remote).unwrap().read(0, sector, remote.spin()), Err(Error::TimedOut));
}

#[test]
fn an_invalid_used_id_breaks_the_queue() {
    let (_mock, remote) = connect_with_long_timeout(Behavior::AtRequest(Action::InvalidReply));
    let result = open_driver(&remote).unwrap().read(0, &mut [0; 512], remote.sleep());
    assert_eq!(result, Err(RingError::InvalidUsedId(0xffff).into()));
}

#[test]
fn a_reset_clears_an_error_in_a_ring() {
    let (_mock, remote) = connect_with_long_timeout(Behavior::AtRequest(Action::Refuse));
    let mut disk = open_driver(&remote).unwrap();
    assert_eq!(disk.read(0, &mut [0; 512], remote.sleep()), Err(Error::NeedsReset));
    assert_eq!(remote.check(), Err(RemoteError::Ring));
    disk.close(drop).unwrap();
    assert_eq!((open_driver(&remote).err(), remote.check()), (None, Ok(())));
}

#[test]
fn a_listener_with_a_full_backlog_times_out() {
    let scratch = Scratch::new();
    let path = scratch.path("socket");
    let listener = net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    net::bind(&listener, &SocketAddrUnix::new(&path).unwrap()).unwrap();
    net::listen(&listener, 0).unwrap();
    let _first = UnixStream::connect(&path).unwrap();
    let limits = Limits { timeout: Duration::from_millis(10), ..Limits::default() };
    let result = Remote::with_limits(&path, DeviceType::BLOCK, limits);
    assert_matches!(result, Err(RemoteError::Timeout { .. }));
}

#[test]
fn the_error_reply_to_get_config_is_a_refusal() {
    // The protocol's form, and that of the `vhost` crate.
    for payload_len in [0, 12] {
        let (_mock, remote) = connect(Behavior::ConfigError(payload_len), 10 * SHORT_TIMEOUT);
        let remote = remote.unwrap();
        assert!(open_driver(&remote).is_err());
        assert_eq!(remote.check(), Err(RemoteError::Refused("GET_CONFIG")));
    }
}

#[test]
fn multi_queue_needs_its_protocol_feature() {
    let (_mock, remote) = connect_with_long_timeout(Behavior::Offers(blk::MQ.bits()));
    assert!(!remote.features().contains(blk::MQ));
}

#[test]
fn a_reset_is_complete_only_when_no_request_is_in_flight() {
    for completes in [true, false] {
        let (mock, remote) = connect(Behavior::StopsEarly { completes }, 4 * SHORT_TIMEOUT);
        let remote = remote.unwrap();
        let mut disk = open_driver(&remote).unwrap();
        assert_eq!(disk.read(0, &mut [0; 512], Spin.until(|| true)), Err(Error::TimedOut));
        let transport = remote.transport();
        let request_count = mock.record.lock().unwrap().types.len();
        assert_eq!((transport.is_reset_complete(), request_count), (completes, completes.into()));
        assert_eq!(transport.status().contains(Status::NEEDS_RESET), !completes);
    }
}

/// Runs `test` on a disk with two queues.
fn with_two_queues(test: impl FnOnce(&Remote)) {
    let scratch = Scratch::new();
    let socket = Socket::bind(scratch.path("socket")).unwrap();
    let server = Server::new(BlkDevice::in_memory(4096).with_queues(2)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| server.serve(&socket, drop).unwrap());
        let _stop = DropGuard::new(&server, Server::stop);
        let limits = Limits { timeout: Duration::from_secs(30), ..Limits::default() };
        test(&Remote::with_limits(socket.path(), DeviceType::BLOCK, limits).unwrap());
    });
}

#[test]
fn a_queue_beyond_the_back_ends_count_does_not_exist() {
    with_two_queues(|remote| {
        let transport = remote.transport();
        let limits = [1, 2].map(|queue| transport.queue_limit(virtq::wire::QueueIndex(queue)));
        assert_matches!(limits, [Some(_), None]);
    });
}

#[test]
fn one_thread_does_not_consume_the_interrupt_of_another() {
    let (_mock, remote) = connect_with_long_timeout(Behavior::Conforming);
    let mut disk = open_driver(&remote).unwrap();
    disk.read(0, &mut [0; 512], remote.spin()).unwrap();
    let wait = |timeout| remote.wait_for_interrupt(timeout);
    let other_thread = thread::scope(|scope| scope.spawn(|| wait(remote.timeout())).join());
    assert_eq!(other_thread.unwrap(), Ok(true));
    assert_eq!([Duration::ZERO; 2].map(wait), [Ok(true), Ok(false)]);
}

#[test]
fn threads_with_a_queue_each_all_wake() {
    with_two_queues(|remote| {
        let disks = Blk::with_queues(remote.transport(), remote.platform(), Options::new(), 2);
        let disks: Vec<Blk> = disks.unwrap().collect();
        assert_eq!(disks.len(), 2);
        thread::scope(|scope| {
            for mut disk in disks {
                scope.spawn(move || {
                    for _ in 0..500 {
                        let mut sleep = remote.sleep();
                        disk.read(0, &mut [0; 512], &mut sleep).unwrap();
                        assert!(!sleep.expired(), "the wait ended only by its timeout");
                    }
                });
            }
        });
    });
}
