//! Closing or dropping a stream loses no accepted data, or reports that it did.

use std::io::{ErrorKind, Read};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use virtq::wire::Le32;
use virtq::wire::vsock::Header;
use virtq::{Error, SocketError, Vsock};
use virtq_tests::{Fixture, Task, default_timeout, expire_after, random_bytes};

use super::bad_peer::{header, inject};
use super::{SERVICE, VsockFixture, device, small_options, socket_error};
use crate::stepping_transport::SteppingTransport;

#[test]
fn dropping_the_last_handle_delivers_data_and_then_end_of_file() {
    // 1 byte leaves transmit buffers free for the shutdown; 1000 bytes fill all four.
    for len in [1, 1000] {
        virtq_tests::for_each_model(device, |base| {
            let (mut stream, mut peer) = VsockFixture::new(base, small_options()).connect();
            let (sent, mut received) = (random_bytes(1, len), Vec::new());
            let len = stream.output.write(&sent, default_timeout()).unwrap();
            drop(stream);
            peer.read_to_end(&mut received).unwrap();
            assert_eq!(received, sent[..len]);
        });
    }
}

#[test]
fn dropping_a_half_sends_its_shutdown_through_a_full_transmit_queue() {
    super::for_each_model(|fixture| {
        let (mut stream, mut peer) = fixture.connect();
        let len = (0..).map_while(|_| stream.output.try_write(b"x").unwrap()).count();
        drop(stream.output);
        fixture.settle();
        assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), len);
    });
}

#[test]
fn dropping_a_listener_resets_its_backlog_through_a_full_transmit_queue() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let listener = fixture.vsock.listen(super::PORT, 1).unwrap();
    let mut peer = fixture.host.connect(super::PORT);
    let (mut stream, _peer) = fixture.connect();
    fixture.exchange_packets();
    while stream.output.try_write(b"x").unwrap().is_some() {}
    drop(listener);
    fixture.settle();
    assert_eq!(super::next_read(&mut peer), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_closing_connection_with_unacknowledged_data_is_not_evicted() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options().connections(1).buffers(4, 16));
    let (mut stream, mut peer) = fixture.connect();
    fixture.host.pause_transmit(true);
    stream.output.write(b"last", default_timeout()).unwrap();
    drop(stream);
    let started = fixture.vsock.start_connect(SERVICE).map(drop);
    assert_eq!(started, socket_error(SocketError::TooManyConnections { max: 1 }));
    assert_eq!(fixture.vsock.connect(SERVICE, expire_after(50)).err(), Some(Error::TimedOut));

    // `connect` waits for the slot.
    fixture.host.pause_transmit(false);
    drop(fixture.block_on(fixture.vsock.connect_async(SERVICE)).unwrap());
    assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), 4);
    assert_eq!(fixture.host.take_unmatched_packets(), []);
}

/// Firecracker does this two seconds after a shutdown, if the host's socket is not read.
#[test]
fn close_fails_if_the_peer_resets_without_acknowledging_all_data() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let (mut stream, _peer) = fixture.connect();
    stream.output.write_all(b"lost", default_timeout()).unwrap();
    fixture.host.pause_transmit(true);
    let (port, task, mut close) = (stream.port(), Task::default(), pin!(stream.close_async()));
    for op in [Header::CREDIT_UPDATE, Header::RST] {
        assert!(task.poll(close.as_mut()).is_pending());
        inject(&fixture, header(port, op, 0), 0);
        fixture.settle();
    }
    fixture.host.pause_transmit(false);
    fixture.settle();
    assert_eq!(task.poll(close), Poll::Ready(socket_error(SocketError::Unacknowledged { len: 4 })));
}

/// vhost-device-vsock does this, so `close` must have asked for `fwd_cnt` before.
#[test]
fn close_succeeds_if_credit_covers_the_data_and_the_reset_has_no_fwd_cnt() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let (mut stream, mut peer) = fixture.connect();
    stream.output.write_all(b"read", default_timeout()).unwrap();
    peer.read_exact(&mut [0; 4]).unwrap();
    let (port, task, mut close) = (stream.port(), Task::default(), pin!(stream.close_async()));
    fixture.host.pause_transmit(true);
    assert!(task.poll(close.as_mut()).is_pending());
    fixture.host.pause_transmit(false);
    fixture.settle();
    fixture.host.pause_transmit(true);
    assert!(task.poll(close.as_mut()).is_pending());
    inject(&fixture, Header { buf_alloc: Le32::new(0), ..header(port, Header::RST, 0) }, 0);
    fixture.settle();
    fixture.host.pause_transmit(false);
    assert_eq!(fixture.block_on(close), Ok(()));
}

#[test]
fn drops_end_on_a_device_that_takes_no_packets() {
    let (host, is_paused) = (device(), Arc::default());
    let base = Fixture::mmio(host.clone());
    let transport = SteppingTransport::pausable(base.device.transport(), &is_paused);
    let vsock = Vsock::with_options(transport, base.machine.platform(), small_options()).unwrap();
    let mut stream = vsock.connect(SERVICE, default_timeout()).unwrap();
    host.pause_transmit(true);
    while stream.output.try_write(b"x").unwrap().is_some() {}
    drop((vsock, stream));
    assert!(base.device.status().is_empty());
}

/// vhost-device-vsock never sends `RST` if it had data left to forward at the shutdown.
#[test]
fn close_finishes_when_credit_covers_the_data_after_the_shutdown() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options().buffers(4, 8));
    let (mut stream, _peer) = fixture.connect();
    stream.output.write_all(b"slow", default_timeout()).unwrap();
    fixture.host.pause_transmit(true);
    let served_count = fixture.device.counters().requests;
    let (port, task, mut close) = (stream.port(), Task::default(), pin!(stream.close_async()));
    for fwd_cnt in [0, 4].map(Le32::new) {
        assert!(task.poll(close.as_mut()).is_pending());
        inject(&fixture, Header { fwd_cnt, ..header(port, Header::CREDIT_UPDATE, 0) }, 0);
        fixture.settle();
    }
    assert!(task.poll(close.as_mut()).is_pending());
    fixture.host.pause_transmit(false);
    assert_eq!(fixture.block_on(close), Ok(()));
    // Two injected packets, `CREDIT_REQUEST`, a `SHUTDOWN` for each flag, `RST`, and the host's `RST`.
    assert_eq!(fixture.device.counters().requests - served_count, 7);
}
