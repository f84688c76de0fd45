//! Connections from start to end, with a peer that keeps the rules.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;

use virtq::vsock::{Address, Cid, Port};
use virtq::wire::vsock::STREAM;
use virtq::{Blocking, DeviceType, Error, Options, SocketError, Vsock};
use virtq_emu::VsockDevice;
use virtq_emu::devices::vsock::HostStream;
use virtq_tests::{Fixture, default_timeout, expire_after, missing_features, random_bytes};

use super::{
    HOST_WINDOW, PORT, SERVICE, VsockFixture, WINDOW, device, drain, for_each_model, next_read,
    read_to_end, small_options, socket_error,
};

#[test]
fn bytes_go_each_way_whichever_side_connects() {
    for_each_model(|fixture| {
        let mut outgoing = fixture.connect();
        assert_eq!(outgoing.1.ports(), (PORT, outgoing.0.port()));
        let mut listener = fixture.vsock.listen(PORT, 1).unwrap();
        assert_eq!(listener.accept(expire_after(20)).err(), Some(Error::TimedOut));
        let peer = fixture.host.connect(PORT);
        let mut incoming = (listener.accept(fixture.halt()).unwrap(), peer);
        assert_eq!(incoming.0.peer(), Address::host(incoming.1.ports().0));
        fixture.exchange(&mut incoming);
        fixture.exchange(&mut outgoing);
    });
}

#[test]
fn a_halted_caller_is_woken_for_data_credit_and_buffers() {
    for_each_model(|fixture| {
        let (mut stream, mut peer) = fixture.connect();
        let sent = random_bytes(3, HOST_WINDOW);
        for _ in 0..3 {
            for chunk in sent.chunks(100) {
                assert_eq!(stream.output.write(chunk, fixture.halt()), Ok(chunk.len()));
            }
            stream.output.flush(fixture.halt()).unwrap();
            assert_eq!(stream.output.write(b"more", expire_after(30)), Err(Error::TimedOut));
            assert_eq!(drain(&mut peer), sent);
        }
        peer.write_all(b"x").unwrap();
        assert_eq!(stream.input.read(&mut [0; 9], fixture.halt()), Ok(1));
        stream.close(fixture.halt()).unwrap();
        assert!(peer.is_closed());
    });
}

#[test]
fn a_stalled_reader_loses_nothing_and_blocks_no_other() {
    for_each_model(|fixture| {
        let ((mut stalled, mut peer), sent) = (fixture.connect(), random_bytes(4, 5 * WINDOW));
        peer.write_all(&sent).unwrap();
        fixture.exchange(&mut fixture.connect());
        assert_eq!(peer.flush().unwrap_err().kind(), ErrorKind::WouldBlock);
        drop(peer);
        assert_eq!(read_to_end(&mut stalled), (sent, Ok(())));
    });
}

#[test]
fn receiving_goes_on_while_the_transmit_queue_is_full() {
    for_each_model(|fixture| {
        let mut listener = fixture.vsock.listen(PORT, 1).unwrap();
        let (mut stream, mut peer) = fixture.connect();
        fixture.host.pause_transmit(true);
        let written = (0..100).map_while(|_| stream.output.try_write(b"w").unwrap()).count();
        assert!(written <= 4);

        // Each of these needs a reply, and there are more than the receive queue holds.
        let mut refused = Vec::from_iter((0..20).map(|_| fixture.host.connect(Port(9))));
        let mut late = fixture.host.connect(PORT);
        late.write_all(b"late").unwrap();
        peer.write_all(&random_bytes(5, WINDOW)).unwrap();
        let mut received = vec![0; WINDOW];
        embedded_io::Read::read_exact(&mut Blocking(&mut stream, default_timeout()), &mut received)
            .unwrap();
        assert_eq!(received, random_bytes(5, WINDOW));
        let mut accepted = listener.accept(default_timeout()).unwrap();

        fixture.host.pause_transmit(false);
        assert_eq!(accepted.input.read(&mut received, fixture.halt()), Ok(4));
        assert_eq!(drain(&mut peer).len(), written);
        assert!(
            refused.iter_mut().all(|peer| next_read(peer) == Err(ErrorKind::ConnectionRefused))
        );
    });
}

#[test]
fn each_direction_shuts_down_alone() {
    for_each_model(|fixture| {
        let (mut stream, mut peer) = fixture.connect();
        stream.output.write(b"question", default_timeout()).unwrap();
        stream.output.shutdown().unwrap();
        stream.output.flush(default_timeout()).unwrap();
        assert_eq!(stream.output.try_write(b"x"), socket_error(SocketError::Closed));
        assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), 8);
        peer.write_all(b"answer").unwrap();
        drop(peer);
        assert_eq!(read_to_end(&mut stream), (b"answer".into(), Ok(())));

        let (mut stream, mut peer) = fixture.connect();
        peer.shutdown(Shutdown::Write);
        assert_eq!(read_to_end(&mut stream), (Vec::new(), Ok(())));
        stream.output.write_all(b"still open", default_timeout()).unwrap();
        assert_eq!(drain(&mut peer), b"still open");
        peer.shutdown(Shutdown::Read);
        fixture.exchange_packets();
        assert_eq!(stream.output.try_write(b"x"), socket_error(SocketError::Closed));
        assert!(peer.is_closed());

        let (stream, mut peer) = fixture.connect();
        let (input, mut output) = (stream.input, stream.output);
        peer.write_all(&random_bytes(6, 2 * WINDOW)).unwrap();
        drop(input);
        output.write_all(b"last", default_timeout()).unwrap();
        assert_eq!(peer.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
        drop(output);
        fixture.exchange_packets();
        assert_eq!((next_read(&mut peer), next_read(&mut peer)), (Ok(4), Ok(0)));
        assert!(peer.is_closed());
    });
}

#[test]
fn a_reset_is_not_mistaken_for_the_end() {
    for_each_model(|fixture| {
        let nobody = Address::host(Port(1));
        assert_eq!(
            fixture.vsock.connect(nobody, default_timeout()).map(drop),
            socket_error(SocketError::Refused)
        );

        let (mut stream, mut peer) = fixture.connect();
        peer.write_all(b"part").unwrap();
        fixture.settle();
        peer.reset();
        assert_eq!(read_to_end(&mut stream), (b"part".into(), socket_error(SocketError::Reset)));
        assert_eq!(stream.output.try_write(b"x"), socket_error(SocketError::Reset));
        assert_eq!(stream.is_connected(), Ok(true));

        let (stream, mut peer) = fixture.connect();
        stream.reset().unwrap();
        fixture.exchange_packets();
        assert_eq!(next_read(&mut peer), Err(ErrorKind::ConnectionReset));
    });
}

#[test]
fn a_transport_reset_keeps_listeners_and_old_handles_reach_nothing_new() {
    for_each_model(|fixture| {
        let mut listener = fixture.vsock.listen(PORT, 1).unwrap();
        let (mut old, mut peer) = fixture.connect();
        let _unaccepted = fixture.host.connect(PORT);
        fixture.exchange_packets();
        peer.write_all(b"before").unwrap();
        fixture.settle();
        for cid in [Cid(0x0a0b_0c0d), Cid(3), Cid(3), Cid(7), Cid(8), Cid(9)] {
            fixture.host.reset_transport(cid);
            fixture.exchange_packets();
            assert_eq!(fixture.vsock.cid(), cid);
        }
        let reset_error = socket_error(SocketError::TransportReset);
        assert_eq!(read_to_end(&mut old), (b"before".into(), reset_error));

        let peer = fixture.host.connect(PORT);
        let mut new = [
            (listener.accept(default_timeout()).unwrap(), peer),
            fixture.connect(),
            fixture.connect(),
        ];
        assert_eq!(old.output.try_write(b"stale").map(drop), reset_error);
        old.reset().unwrap();
        new.iter_mut().for_each(|connection| fixture.exchange(connection));
    });
}

#[test]
fn a_request_that_follows_a_transport_reset_survives_it() {
    for cid in [Cid(3), Cid(4)] {
        let base = Fixture::mmio(device());
        let fixture = VsockFixture::new(&base, small_options());
        let mut listener = fixture.vsock.listen(PORT, 1).unwrap();
        fixture.host.reset_transport(cid);
        let peer = fixture.host.connect(PORT);
        fixture.settle();
        fixture.exchange(&mut (listener.accept(default_timeout()).unwrap(), peer));
    }
}

#[test]
fn limits_refuse_and_then_recover() {
    for_each_model(|fixture| {
        let mut listener = fixture.vsock.listen(PORT, 2).unwrap();
        assert_eq!(
            fixture.vsock.listen(PORT, 1).map(drop),
            socket_error(SocketError::PortInUse(PORT))
        );
        let others = [1, 2, 3].map(|port| fixture.vsock.listen(Port(port), 9).unwrap());
        assert_eq!(
            fixture.vsock.listen(Port(4), 1).map(drop),
            socket_error(SocketError::TooManyListeners { max: 4 })
        );

        let mut peers =
            [PORT, PORT, PORT, Port(1), Port(1), Port(1)].map(|port| fixture.host.connect(port));
        fixture.exchange_packets();
        let (waits, refused) = (Err(ErrorKind::WouldBlock), Err(ErrorKind::ConnectionRefused));
        assert_eq!(peers.each_mut().map(next_read), [waits, waits, refused, waits, waits, refused]);
        let full = fixture.vsock.start_connect(SERVICE).map(drop);
        assert_eq!(full, socket_error(SocketError::TooManyConnections { max: 4 }));

        assert_eq!(listener.accept(default_timeout()).unwrap().peer().port, peers[0].ports().0);
        drop((listener, others));
        fixture.exchange_packets();
        assert!(peers.iter().all(HostStream::is_closed));
        drop([(); 4].map(|()| fixture.connect()));
    });
}

#[test]
fn a_peer_that_never_confirms_a_close_holds_no_slot() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options().connections(1).buffers(4, 16));
    let (stream, first) = fixture.connect();
    fixture.host.pause_transmit(true);
    drop(stream);
    let mut next = fixture.vsock.start_connect(SERVICE).unwrap();
    assert_eq!((next.is_connected(), next.output.try_write(b"x")), (Ok(false), Ok(None)));
    fixture.host.pause_transmit(false);
    fixture.exchange_packets();
    assert!(first.is_closed() && next.is_connected() == Ok(true));
    // The first reset crossed the host's own.
    assert_eq!(fixture.host.take_unmatched_packets().len(), 1);

    fixture.host.pause_transmit(true);
    assert_eq!(next.close(expire_after(50)), Err(Error::TimedOut));
    fixture.host.pause_transmit(false);
    fixture.exchange_packets();
    assert_eq!(fixture.host.take_unmatched_packets().len(), 1);
    fixture.device.assert_no_violations();
}

#[test]
fn many_connections_keep_their_own_bytes() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options().connections(500).window(8));
    let mut all = Vec::from_iter((0..500).map(|_| fixture.connect()));
    for (number, (_, peer)) in (0_u32..).zip(&mut all) {
        peer.write_all(&number.to_le_bytes()).unwrap();
    }
    for (number, (stream, _)) in (0..500_u32).zip(&mut all).rev() {
        let mut bytes = [0; 4];
        assert_eq!(stream.input.read(&mut bytes, default_timeout()), Ok(4));
        assert_eq!(bytes, number.to_le_bytes());
    }
}

#[test]
fn minimum_options_work() {
    let base = Fixture::mmio(device());
    let options = small_options().connections(0).listeners(0).window(0).packet_len(0).buffers(0, 0);
    let fixture = VsockFixture::new(&base, options);
    let (mut stream, mut peer) = fixture.connect();
    stream.output.write_all(b"narrow", fixture.halt()).unwrap();
    let received = drain(&mut peer);
    peer.write_all(&received).unwrap();
    drop(peer);
    assert_eq!(read_to_end(&mut stream), (b"narrow".into(), Ok(())));
    fixture.device.assert_no_violations();
}

#[test]
fn filled_buffers_go_as_one_batch_within_the_credit() {
    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options().buffers(4, 8));
    let (mut stream, mut peer) = fixture.connect();
    assert_eq!(stream.output.try_write_with(|_| 0), Ok(Some(0)));
    let (kicks, mut byte) = (fixture.device.counters().kicks, 0);
    let sent = stream.output.try_write_with(|packet| {
        byte += 1;
        packet.fill(byte);
        usize::MAX
    });
    assert_eq!((sent, fixture.device.counters().kicks), (Ok(Some(HOST_WINDOW)), kicks + 1));
    fixture.settle();
    assert_eq!(stream.output.try_write_with(|_| 1), Ok(None));
    assert_eq!(drain(&mut peer), [&[1; 300][..], &[2; 300], &[3; 300], &[4; 200]].concat());
}

#[test]
fn it_is_an_embedded_io_stream() {
    use embedded_io::{Error as _, ReadReady, Write, WriteReady};

    let base = Fixture::mmio(device());
    let fixture = VsockFixture::new(&base, small_options());
    let (stream, mut peer) = fixture.connect();
    let mut stream = Blocking(stream, default_timeout());
    assert_eq!((stream.read_ready(), stream.write_ready()), (Ok(false), Ok(true)));
    write!(stream, "{} up", 1).unwrap();
    stream.flush().unwrap();
    assert_eq!(drain(&mut peer), b"1 up");

    peer.write_all(b"down").unwrap();
    fixture.settle();
    assert_eq!(stream.read_ready(), Ok(true));
    fixture.block_on(async {
        let mut bytes = [0; 4];
        embedded_io_async::Read::read_exact(&mut stream.0.input, &mut bytes).await.unwrap();
        embedded_io_async::Write::write_all(&mut stream.0, &bytes).await.unwrap();
        embedded_io_async::Write::flush(&mut stream.0).await.unwrap();
    });
    assert_eq!(drain(&mut peer), b"down");
    drop(peer);
    fixture.settle();
    assert_eq!(stream.write(b"x").unwrap_err().kind(), embedded_io::ErrorKind::BrokenPipe);
}

#[test]
fn set_up_needs_streams_and_a_guest_cid() {
    let open = |host, options: Options| {
        let base = Fixture::mmio(host);
        Vsock::with_options(base.device.transport(), base.machine.platform(), options).map(drop)
    };
    assert_eq!(
        open(device(), Options::new().without(STREAM)),
        Err(missing_features(DeviceType::VSOCK, STREAM))
    );
    for reserved in [0, 1, 2, u32::MAX] {
        let host = VsockDevice::new();
        host.reset_transport(Cid(reserved));
        assert_eq!(open(host, Options::new()), Err(Error::BadConfig(0)));
    }
}
