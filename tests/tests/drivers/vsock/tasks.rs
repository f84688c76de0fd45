//! Several tasks on one device. Each is polled only when it has been woken, so a lost wake-up shows.

use std::cell::RefCell;
use std::io::Write;
use std::pin::pin;
use std::thread::{self};
use std::time::Duration;

use virtq::vsock::{Cid, Input, Output, Stream};
use virtq::{Error, SocketError, Vsock};
use virtq_emu::Machine;
use virtq_emu::devices::vsock::HostStream;
use virtq_tests::{Executor, Fixture, Task, block_on, connect_interrupt, random_bytes};

use super::{
    PORT, SERVICE, VsockFixture, device, drain, for_each_model, small_options, socket_error,
};

/// The host's end of an echo.
fn echo(peer: &mut HostStream) {
    let bytes = drain(peer);
    if !bytes.is_empty() {
        peer.write_all(&bytes).unwrap();
    }
}

async fn send(mut output: Output, seed: u64, len: usize) -> Output {
    for chunk in random_bytes(seed, len).chunks(170 * (1 + seed as usize)) {
        output.write_all_async(chunk).await.unwrap();
    }
    output
}

async fn expect(mut input: Input, seed: u64, len: usize) {
    let mut received = vec![0; len];
    embedded_io_async::Read::read_exact(&mut input, &mut received).await.unwrap();
    assert_eq!(received, random_bytes(seed, len));
}

#[test]
fn readers_writers_and_a_listener_all_finish() {
    for_each_model(|fixture| {
        let (mut tasks, mut peers) = (Executor::new(), Vec::new());
        let mut listener = fixture.vsock.listen(PORT, 1).unwrap();
        tasks.start(async move {
            listener.accept_async().await.unwrap().close_async().await.unwrap();
        });
        for seed in 0..3 {
            let Stream { input, output } =
                fixture.block_on(fixture.vsock.connect_async(SERVICE)).unwrap();
            peers.push(fixture.host.accept(PORT).unwrap());
            tasks.start(expect(input, seed, 2500));
            tasks.start(async move { drop(send(output, seed, 2500).await) });
        }
        tasks.run_until(1, || {
            fixture.device.step();
            peers.iter_mut().for_each(echo);
        });
        let peer = fixture.host.connect(PORT);
        tasks.run_until(0, || _ = fixture.device.step());
        assert!(peer.is_closed());
    });
}

#[test]
fn a_waiting_task_is_woken_whoever_waited_after_it_and_however_that_ended() {
    for_each_model(|fixture| {
        let [(mut first, mut peer), (mut second, mut other)] = [(); 2].map(|()| fixture.connect());
        for ending in 0..4 {
            let mut tasks = Executor::new();
            tasks.start(async { assert_eq!(first.input.read_async(&mut [0]).await, Ok(1)) });
            let mut byte = [0];
            if ending == 0 {
                assert!(
                    Task::default().poll(pin!(second.input.read_async(&mut byte))).is_pending()
                );
            } else {
                other.write_all(b"2").unwrap();
                let read = match ending {
                    1 => fixture.block_on(second.input.read_async(&mut byte)),
                    _ => second.input.read(&mut byte, fixture.halt()),
                };
                assert_eq!(read, Ok(1));
            }
            peer.write_all(b"1").unwrap();
            if ending == 3 {
                // Another caller takes the packet from the ring.
                fixture.exchange_packets();
            }
            tasks.run_until(0, || _ = fixture.device.step());
        }
    });
}

#[test]
fn a_waiting_task_sends_what_another_caller_left_pending() {
    for_each_model(|fixture| {
        let [(mut idle, _peer), (mut busy, peer)] = [(); 2].map(|()| fixture.connect());
        let mut tasks = Executor::new();
        tasks.start(async move { _ = idle.input.read_async(&mut [0]).await });
        fixture.host.pause_transmit(true);
        while busy.output.try_write(b"x").unwrap().is_some() {}
        drop(busy);
        fixture.host.pause_transmit(false);

        for _ in 0..100 {
            fixture.device.step();
            tasks.poll_woken();
            assert_eq!(tasks.pending_count(), 1);
        }
        assert!(peer.is_closed());
    });
}

#[test]
fn a_busy_writer_starves_no_other_and_a_cancelled_one_leaves_the_wait_queue() {
    let base = Fixture::mmio(device().with_buf_alloc(1 << 20));
    let fixture = VsockFixture::new(&base, small_options());
    let [(mut busy, _first), (mut cancelled, _second), (mut occasional, _third)] =
        [(); 3].map(|()| fixture.connect());
    let busy_len = RefCell::new(0);
    fixture.host.pause_transmit(true);
    let mut tasks = Executor::new();
    tasks.start(async {
        loop {
            let len = busy.output.write_async(&[0; 9000]).await.unwrap();
            *busy_len.borrow_mut() += len;
        }
    });
    tasks.start(async { _ = cancelled.output.write_async(b"never").await });
    tasks.start(async { _ = occasional.output.write_async(b"once").await });
    tasks.cancel(1);
    fixture.host.pause_transmit(false);
    tasks.run_until(1, || _ = fixture.device.step());
    assert!(*busy_len.borrow() <= 3 * 4 * 300);
}

#[test]
fn a_packet_wakes_no_more_tasks_when_more_are_waiting() {
    let polls = [4, 200].map(|count| {
        let base = Fixture::mmio(device());
        let fixture = VsockFixture::new(&base, small_options().connections(count));
        let (streams, mut peers): (Vec<_>, Vec<_>) = (0..count).map(|_| fixture.connect()).unzip();
        let mut tasks = Executor::new();
        for stream in streams {
            tasks.start(async move {
                let Stream { input, output: _output } = stream;
                expect(input, 0, 50).await;
            });
        }
        let mut bytes = random_bytes(0, 50).into_iter();
        tasks.run_until(usize::from(count) - 1, || {
            fixture.device.step();
            if let Some(byte) = bytes.next() {
                peers[0].write_all(&[byte]).unwrap();
            }
        });
        tasks.poll_count
    });
    assert!(polls[1] <= polls[0] + 2, "{polls:?}");
}

#[test]
fn a_transport_reset_wakes_every_task() {
    for_each_model(|fixture| {
        let (mut tasks, reset_error) = (Executor::new(), socket_error(SocketError::TransportReset));
        let _peers = [(); 3].map(|()| {
            let (Stream { mut input, mut output }, peer) = fixture.connect();
            tasks.start(async move {
                assert_eq!(input.read_async(&mut [0]).await.map(drop), reset_error)
            });
            tasks.start(async move {
                assert_eq!(output.write_all_async(&[0; 9000]).await, reset_error)
            });
            peer
        });
        fixture.host.reset_transport(Cid(5));
        tasks.run_until(0, || _ = fixture.device.step());
    });
}

#[test]
fn halves_work_from_threads_of_their_own() -> Result<(), Error> {
    const LEN: usize = 20_000;
    let (machine, host) = (Machine::threaded(), device());
    let device = machine.attach_mmio(host.clone());
    let vsock = Vsock::with_options(device.transport(), machine.platform(), small_options())?;
    connect_interrupt(&device, vsock.device());
    thread::scope(|scope| {
        let mut peers = [0, 1].map(|seed| {
            let Stream { input, output } = block_on(vsock.connect_async(SERVICE)).unwrap();
            let reader = scope.spawn(move || block_on(expect(input, seed, LEN)));
            scope.spawn(move || block_on(send(output, seed, LEN)));
            (host.accept(PORT).unwrap(), reader)
        });
        while peers.iter().any(|(_, reader)| !reader.is_finished()) {
            peers.iter_mut().for_each(|(peer, _)| echo(peer));
            thread::sleep(Duration::from_micros(100));
        }
    });
    device.assert_no_violations();
    Ok(())
}
