//! The library's server, with a device that is not the library's.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use virtq::wire::RingFormat::{self, Packed, Split};
use virtq::wire::{ByteOrder, DeviceType, QueueIndex};
use virtq_emu::devices::Queues;
use virtq_emu::queue::Outcome;
use virtq_emu::transport::vhost_user::{Event, Server, Socket};
use virtq_emu::{Device, Violation};
use zerocopy::IntoBytes;

use super::TIMEOUT;
use super::raw_front_end::{GET_VRING_BASE, RawFrontEnd, SET_BACKEND_REQ_FD, WRITE};
use crate::Scratch;

/// Replies to each request with the number of requests since its last reset.
struct Counter {
    count: u8,
    config: u8,
    /// If set, the device signals that it has seen a request, and leaves the request in the ring.
    stalling: Option<mpsc::Sender<()>>,
    /// Called with the count, while each request is served.
    on_request: Option<Box<dyn FnMut(u8) + Send>>,
}

impl Device for Counter {
    fn device_type(&self) -> DeviceType {
        DeviceType(200)
    }

    /// Queue 0 is for tests that need a second ring.
    fn queue_count(&self) -> u16 {
        2
    }

    fn config(&self, _: ByteOrder) -> Vec<u8> {
        vec![self.config]
    }

    fn reset(&mut self) {
        self.count = 0;
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(QueueIndex(1), |chain| {
            if self.stalling.as_ref().is_some_and(|seen| seen.send(()).is_ok()) {
                return Ok(Outcome::Later);
            }
            self.count += 1;
            self.on_request.iter_mut().for_each(|on_request| on_request(self.count));
            chain.writer.write(&[self.count]);
            Ok(Outcome::Done)
        })
    }
}

fn start_front_end(scratch: &Scratch, format: RingFormat) -> RawFrontEnd {
    let mut front_end = RawFrontEnd::connect_queue(&scratch.path("socket"), format, 1);
    front_end.restart();
    front_end
}

fn with_server(test: impl FnOnce(&Server<Counter>, &Scratch, Receiver<Event>)) {
    let scratch = Scratch::new();
    let socket = Socket::bind(scratch.path("socket")).unwrap();
    let server = Arc::new(
        Server::new(Counter { count: 0, config: 0, stalling: None, on_request: None }).unwrap(),
    );
    let ((sender, events), shared) = (mpsc::channel(), Arc::clone(&server));
    let serving = thread::spawn(move || shared.serve(&socket, |event| drop(sender.send(event))));
    test(&server, &scratch, events);
    server.stop();
    serving.join().unwrap().unwrap();
}

#[test]
fn a_device_is_reset_by_a_reboot_and_by_a_new_front_end_but_not_by_a_pause() {
    with_server(|_, scratch, _| {
        for format in [Split, Split, Packed] {
            let mut front_end = start_front_end(scratch, format);
            assert_eq!(front_end.write(0, 0), 1);
            front_end.start(front_end.stop());
            assert_eq!(front_end.write(0, 0), 2);
            front_end.stop();
            front_end.restart();
            assert_eq!(front_end.write(0, 0), 1);
        }
    });
}

/// The checker copies what is offered, so such a driver could otherwise fill the host's memory.
#[test]
fn a_driver_that_laps_a_packed_ring_is_reported() {
    with_server(|server, scratch, events| {
        let (stalling, seen) = mpsc::channel();
        server.with(|device| device.stalling = Some(stalling));
        let mut front_end = start_front_end(scratch, Packed);
        (0..8).for_each(|_| front_end.offer(&[(0x5000, 1, 0)]));
        front_end.kick();
        seen.recv_timeout(TIMEOUT).unwrap();
        front_end.offer(&[(0x5000, 1, 0)]);
        let violation = loop {
            if let Event::Violation(violation) = events.recv_timeout(TIMEOUT).unwrap() {
                break violation;
            }
        };
        assert_eq!(violation.rule().id, "packed.driver-owns");
    });
}

#[test]
fn a_reboot_is_seen_when_the_first_ring_to_restart_had_served_nothing() {
    with_server(|_, scratch, _| {
        for format in [Split, Packed] {
            let mut front_end = start_front_end(scratch, format);
            front_end.start_idle_queue(0);
            for _ in 0..2 {
                assert_eq!(front_end.write(0, 0), 1);
                front_end.send_request(GET_VRING_BASE, &[0; 8], &[]).unwrap();
                front_end.stop();
                front_end.start_idle_queue(0);
                front_end.restart();
            }
        }
    });
}

#[test]
fn a_reboot_is_seen_when_a_packed_ring_stopped_at_its_initial_position() {
    with_server(|_, scratch, _| {
        let mut front_end = start_front_end(scratch, Packed);
        (1..=16).for_each(|count| assert_eq!(front_end.write(0, 0), count));
        assert_eq!(front_end.stop(), 0x8000_8000);
        front_end.restart();
        assert_eq!(front_end.write(0, 0), 1);
    });
}

#[test]
fn a_change_of_configuration_is_announced() {
    with_server(|server, scratch, _| {
        let front_end = start_front_end(scratch, Split);
        let (mut channel, peer) = UnixStream::pair().unwrap();
        channel.set_read_timeout(Some(TIMEOUT)).unwrap();
        front_end.send_acked(SET_BACKEND_REQ_FD, &[], &[&File::from(OwnedFd::from(peer))]);
        server.with(|device| device.config = 1);
        let mut header = [0u32; 3];
        channel.read_exact(header.as_mut_bytes()).unwrap();
        assert_eq!(header, [2, 1, 0]);
    });
}

/// If the server is killed then, the next one can serve the whole batch again.
#[test]
fn a_packed_ring_is_unchanged_while_a_batch_is_served() {
    with_server(|server, scratch, _| {
        let mut front_end = RawFrontEnd::connect_queue(&scratch.path("socket"), Packed, 1);
        (0..3).for_each(|_| front_end.offer(&[(0x5000, 8, WRITE)]));
        let expected: [u8; 48] = front_end.read_memory(0);
        let (memory, (sender, tables)) = (front_end.memory.try_clone().unwrap(), mpsc::channel());
        let copy_table = move |_| {
            let mut table = [0; 48];
            memory.read_exact_at(&mut table, 0).unwrap();
            sender.send(table).unwrap();
        };
        server.with(|device| device.on_request = Some(Box::new(copy_table)));
        front_end.start(0x8000_8000);
        front_end.kick();
        front_end.wait_for_completion();
        assert_eq!(Vec::from_iter(tables.try_iter()), [expected; 3]);
    });
}
