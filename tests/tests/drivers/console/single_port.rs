//! A console with one port.

use std::assert_matches;
use std::fmt::Write as _;
use std::pin::pin;
use std::task::Poll;
use std::thread;

use virtq::console::{Emergency, PortId, Size};
use virtq::wire::console::{EMERG_WRITE, SIZE};
use virtq::{Blocking, Console, DeviceType, Error, Halt, Options};
use virtq_emu::devices::console::HostPort;
use virtq_emu::faults::Fault;
use virtq_emu::{ConsoleDevice, Interface, Machine, Model, RngDevice};
use virtq_tests::{
    Fixture, Task, default_timeout, expire_after, for_each_model, missing_features, random_bytes,
};

fn open_console(fixture: &Fixture<ConsoleDevice>) -> Console {
    let console = Console::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(console.device());
    console
}

pub fn with_host_port<T>(
    fixture: &Fixture<ConsoleDevice>,
    port: u8,
    action: impl FnOnce(&mut HostPort) -> T,
) -> T {
    fixture.device.with(|host| action(host.port(PortId(port))))
}

/// Has the host send three chunks of bytes, and each style of call echo one.
pub fn assert_echoes(
    fixture: &Fixture<ConsoleDevice>,
    Console { input, output }: &mut Console,
    port: u8,
) {
    const CHUNK_LEN: usize = 6000;
    let (sent, mut buffer) = (random_bytes(port.into(), 3 * CHUNK_LEN), [0; 700]);
    with_host_port(fixture, port, |host| host.send(&sent));

    let mut left = CHUNK_LEN;
    while left != 0 {
        let len = input.read(&mut buffer[..left.min(700)], fixture.halt()).unwrap();
        output.write_all(&buffer[..len], fixture.halt()).unwrap();
        left -= len;
    }
    let mut kept = vec![0; CHUNK_LEN];
    fixture.block_on(async {
        embedded_io_async::Read::read_exact(input, &mut kept).await.unwrap();
        output.write_all_async(&kept).await.unwrap();
    });
    let (mut read, mut written) = (0, 0);
    while written < CHUNK_LEN || !output.is_flushed().unwrap() {
        read += input.try_read(&mut kept[read..]).unwrap().unwrap_or(0);
        written += output.try_write(&kept[written..read]).unwrap().unwrap_or(0);
        fixture.device.step();
    }
    assert!(with_host_port(fixture, port, HostPort::receive) == sent);
}

#[test]
fn every_style_echoes() {
    for_each_model(ConsoleDevice::new, |fixture| {
        // Twice, so that a reset is part of it.
        (0..2).for_each(|_| assert_echoes(fixture, &mut open_console(fixture), 0));
    });
}

#[test]
fn the_smallest_queue_echoes() {
    let (fixture, options) = (Fixture::mmio(ConsoleDevice::new()), Options::new().queue_size(1));
    let console =
        Console::with_options(fixture.device.transport(), fixture.machine.platform(), options);
    let mut console = console.unwrap();
    fixture.route_interrupts(console.device());
    assert_echoes(&fixture, &mut console, 0);
}

#[test]
fn it_drives_port_0_of_a_device_with_several() {
    let make = || ConsoleDevice::multiport(3).with_port(PortId(0), HostPort::console());
    for_each_model(make, |fixture| assert_echoes(fixture, &mut open_console(fixture), 0));
}

#[test]
fn a_slow_reader_that_keeps_timing_out_loses_nothing() {
    for_each_model(ConsoleDevice::new, |fixture| {
        let (mut console, mut random) = (open_console(fixture), fastrand::Rng::with_seed(2));
        let (sent, mut got) = (random_bytes(2, 20_000), Vec::<u8>::new());
        with_host_port(fixture, 0, |host| host.send(&sent[..10_000]));
        fixture.settle();
        assert!((1..10_000).contains(&with_host_port(fixture, 0, |host| host.unsent())));

        let mut pieces = sent[10_000..].chunks(97);
        let mut given_up = 0;
        while got.len() < sent.len() {
            let buffer = &mut vec![0; random.usize(1..300)];
            let len = if random.bool() {
                console.input.read(buffer, expire_after(2)).ok()
            } else {
                match Task::default().poll(pin!(console.input.read_async(buffer))) {
                    Poll::Ready(len) => Some(len.unwrap()),
                    Poll::Pending => None,
                }
            };
            got.extend(&buffer[..len.unwrap_or(0)]);
            if len.is_none() {
                given_up += 1;
                with_host_port(fixture, 0, |host| host.send(pieces.next().unwrap_or_default()));
            }
        }
        assert!(got == sent && given_up > 100);
    });
}

#[test]
fn a_slow_host_applies_backpressure_and_loses_nothing() {
    let fixture = Fixture::mmio(ConsoleDevice::new());
    let (mut output, sent) =
        (open_console(&fixture).output, random_bytes(3, HostPort::CAPACITY + 20_000));
    let mut len = 0;
    while let Ok(more) = output.write(&sent[len..], expire_after(20)) {
        len += more;
    }
    assert!((HostPort::CAPACITY..sent.len()).contains(&len));
    assert_eq!(output.is_ready(), Ok(false));
    assert_eq!(output.flush(expire_after(20)), Err(Error::TimedOut));
    assert!(Task::default().poll(pin!(output.write_async(b"cancelled"))).is_pending());

    let mut got = with_host_port(&fixture, 0, HostPort::receive);
    assert_eq!(got.len(), HostPort::CAPACITY);
    output.write_all(&sent[len..], default_timeout()).unwrap();
    got.extend(with_host_port(&fixture, 0, HostPort::receive));
    assert!(got == sent);
    assert_eq!(
        with_host_port(&fixture, 0, |host| (host.send(&sent), host.dropped())),
        (HostPort::CAPACITY, 0)
    );
}

#[test]
fn the_halves_work_on_threads_of_their_own() {
    let machine = Machine::threaded();
    let device = machine.attach_mmio(ConsoleDevice::new());
    let console = Console::new(device.transport(), machine.platform());
    let (Console { mut input, mut output }, sent) = (console.unwrap(), random_bytes(4, 50_000));
    device.with(|host| host.port(PortId(0)).send(&sent));
    thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || output.write_all(sent, Halt(thread::yield_now)).unwrap());
        let (mut reader, mut got) = (Blocking(&mut input, Halt(thread::yield_now)), sent.clone());
        got.fill(0);
        embedded_io::Read::read_exact(&mut reader, &mut got).unwrap();
        assert!(got == *sent);
    });
    assert!(device.with(|host| host.port(PortId(0)).receive()) == sent);
    assert!(!device.status().is_empty());
    drop(input);
    assert!(device.status().is_empty());
    device.assert_no_violations();
}

#[test]
fn formatted_text_has_arrived_when_the_macro_returns() {
    for_each_model(ConsoleDevice::new, |fixture| {
        let (mut console, width) = (Blocking(open_console(fixture), default_timeout()), 40);
        write!(console, "{:é>width$}|{:?}", 7, [1, 2]).unwrap();
        console.write_str("!").unwrap();
        drop(console);
        assert_eq!(
            with_host_port(fixture, 0, HostPort::receive),
            format!("{:é>40}|[1, 2]!", 7).as_bytes()
        );
    });
}

#[test]
fn it_is_an_embedded_io_stream() {
    use embedded_io::{Error as _, ErrorKind, Read, ReadReady, Write, WriteReady};

    let fixture = Fixture::mmio(ConsoleDevice::new());
    let (mut stream, mut bytes) = (Blocking(open_console(&fixture), expire_after(100)), [0; 4]);
    assert_eq!((stream.read_ready(), stream.write_ready()), (Ok(false), Ok(true)));
    assert_eq!((stream.read(&mut []), stream.write(&[])), (Ok(0), Ok(0)));
    with_host_port(&fixture, 0, |host| host.send(b"ping"));
    fixture.settle();
    assert_eq!((stream.read_ready(), stream.read_ready()), (Ok(true), Ok(true)));
    stream.read_exact(&mut bytes).unwrap();
    stream.write_all(&bytes).and_then(|()| stream.flush()).unwrap();
    assert_eq!(stream.read(&mut bytes).unwrap_err().kind(), ErrorKind::TimedOut);

    fixture.block_on(async {
        embedded_io_async::Write::write_all(&mut stream.0, b"pong").await.unwrap();
        embedded_io_async::Write::flush(&mut stream.0).await.unwrap();
    });
    assert_eq!(with_host_port(&fixture, 0, HostPort::receive), b"pingpong");
}

#[test]
fn the_size_follows_the_configuration() {
    let size = Size { columns: 0x0184, rows: 43 };
    for_each_model(ConsoleDevice::new, |fixture| {
        let console = open_console(fixture);
        assert_eq!(console.output.size(), Ok(None));
        with_host_port(fixture, 0, |host| host.resize(size));
        fixture.block_on(console.device().config_change());
        assert_eq!(console.output.size(), Ok(Some(size)));
    });
    let fixture = Fixture::new(ConsoleDevice::new(), Model::new(Interface::Mmio).without(SIZE));
    with_host_port(&fixture, 0, |host| host.resize(size));
    assert_eq!(open_console(&fixture).output.size(), Ok(None));
}

#[test]
fn emergency_writes_work_before_during_and_after_a_driver() {
    for_each_model(ConsoleDevice::new, |fixture| {
        let transport = fixture.device.transport();
        write!(Emergency::new(&transport).unwrap(), "before é ").unwrap();
        let console = Console::new(transport, fixture.machine.platform()).unwrap();
        let device = console.device().clone();
        let emergency = Emergency::of(&device).unwrap();
        // As if a panic came while the device was locked.
        let mut text = &b"during "[..];
        device.with_config(|_| emergency.write(std::mem::take(&mut text))).unwrap();
        drop(console);
        emergency.write(b"after").unwrap();
        let printed = fixture.device.with(ConsoleDevice::take_emergency);
        assert_eq!(printed, "before é during after".as_bytes());
    });
}

#[test]
fn emergency_writes_outlast_a_broken_ring() {
    let model = Model::new(Interface::Mmio).personality(Fault::IdOutOfRange);
    let fixture = Fixture::new(ConsoleDevice::new(), model);
    let mut console = open_console(&fixture);
    assert_matches!(console.output.write_all(b"lost", default_timeout()), Err(Error::Broken(_)));
    Emergency::of(console.device()).unwrap().write(b"help").unwrap();
    assert_eq!(fixture.device.with(ConsoleDevice::take_emergency), b"help");
}

#[test]
fn emergency_writes_need_a_console_that_offers_them() {
    let fixture =
        Fixture::new(ConsoleDevice::new(), Model::new(Interface::Mmio).without(EMERG_WRITE));
    let missing = Some(missing_features(DeviceType::CONSOLE, EMERG_WRITE));
    assert_eq!(Emergency::new(&fixture.device.transport()).err(), missing);
    assert_eq!(Emergency::of(open_console(&fixture).device()).err(), missing);
    let other = Fixture::mmio(RngDevice::seeded(1)).device.transport();
    assert!(matches!(Emergency::new(&other), Err(Error::WrongDevice { .. })));
}
