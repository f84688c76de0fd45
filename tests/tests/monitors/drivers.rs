//! Every driver, with its default options and a 256 KiB pool, on every preset that has its device.

use std::io::{Read, Write};

use virtq::blk::{Request, Scattered};
use virtq::console::{PortId, Ports};
use virtq::gpu::{Pixel, Point, Rect, Scanout};
use virtq::input::{Event, Input, Key, KeyState, Led};
use virtq::vsock::{Address, Port};
use virtq::{Blk, Buffer, Console, Gpu, Net, NineP, Options, Rng, Vsock};
use virtq_emu::devices::console::HostPort;
use virtq_emu::devices::ninep::message;
use virtq_emu::{
    BlkDevice, ConsoleDevice, GpuDevice, InputDevice, Monitor, NetDevice, NinePDevice, RngDevice,
    VsockDevice,
};

use crate::fixture::{call, for_each_case, for_each_case_of, make_pattern};

/// More than the largest queue of any preset, so that each ring wraps.
const ROUND_COUNT: usize = 260;

fn make_disk() -> BlkDevice {
    BlkDevice::in_memory(1 << 18).with_id("serial")
}

#[test]
fn block_slices() {
    for_each_case(make_disk, |fixture| {
        let mut disk = Blk::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(disk.device());
        for (sector, len) in
            (0..ROUND_COUNT / 2).map(|sector| (sector, 512)).chain([(3, 160 << 10)])
        {
            let (data, mut read_back) = (make_pattern(len, sector), vec![0; len]);
            call!(fixture, disk, write | write_async, sector as u64, &data);
            fixture
                .device
                .with(|host| assert!(host.memory().unwrap()[sector * 512..][..len] == data));
            call!(fixture, disk, read | read_async, sector as u64, &mut read_back);
            assert!(read_back == data, "sector {sector}");
        }
        call!(fixture, disk, flush | flush_async);
        assert_eq!(call!(fixture, disk, id | id_async).as_bytes(), b"serial");
    });
}

#[test]
fn block_scattered_requests() {
    for_each_case(make_disk, |fixture| {
        let make_payload = |bytes: &[u8]| {
            let [first, second, third] = [0..1024, 1024..1536, 1536..4096].map(|range| {
                let mut buffer = Buffer::new(&fixture.platform, range.len()).unwrap();
                buffer.copy_from_slice(&bytes[range]);
                buffer
            });
            Scattered { first, rest: [second, third] }
        };
        let platform = fixture.platform.clone();
        let mut disk = Blk::with_options(fixture.transport(), platform, Options::new()).unwrap();
        fixture.connect_interrupts(disk.device());

        let data = make_pattern(4096, 1);
        let request = Request::write(8, make_payload(&data));
        call!(fixture, disk, call | call_async, request).result.unwrap();
        fixture.device.with(|host| assert!(host.memory().unwrap()[4096..8192] == data));

        let request = Request::read(8, make_payload(&[0; 4096]));
        let completion = call!(fixture, disk, call | call_async, request);
        completion.result.unwrap();
        let Scattered { first, rest } = completion.request.payload;
        assert!([&first[..], &rest[0], &rest[1]].concat() == data);
    });
}

#[test]
fn block_flush_request() {
    for_each_case(make_disk, |fixture| {
        let mut disk = Blk::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(disk.device());
        let request = Request::flush(Buffer::new(&fixture.platform, 0).unwrap());
        call!(fixture, disk, call | call_async, request).result.unwrap();
    });
}

#[test]
fn network() {
    for_each_case(NetDevice::new, |fixture| {
        let mut net = Net::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(net.device());
        let mut buffer = [0; 1518];
        for round in 0..ROUND_COUNT {
            let frame = make_pattern(if round % 20 == 0 { 1514 } else { 60 }, round);
            call!(fixture, net.tx, send | send_async, &frame);
            call!(fixture, net.tx, flush | flush_async);
            assert_eq!(fixture.device.with(NetDevice::take_sent), std::slice::from_ref(&frame));
            fixture.device.with(|host| host.inject(&frame)).unwrap();
            let len = call!(fixture, net.rx, receive | receive_async, &mut buffer);
            assert_eq!(buffer[..len], frame);
        }
    });
}

#[test]
fn console() {
    for_each_case(ConsoleDevice::new, |fixture| {
        let mut console = Console::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(console.device());
        let mut buffer = [0; 16];
        for round in 0..ROUND_COUNT {
            let line = make_pattern(8, round);
            call!(fixture, console.output, write_all | write_all_async, &line);
            assert_eq!(fixture.device.with(|host| host.port(PortId(0)).receive()), line);
            fixture.device.with(|host| host.port(PortId(0)).send(&line));
            let len = call!(fixture, console.input, read | read_async, &mut buffer);
            assert_eq!(buffer[..len], line);
        }
    });
}

#[test]
fn console_ports() {
    let make_device = || ConsoleDevice::multiport(4).with_port(PortId(2), HostPort::named("agent"));
    for_each_case_of(Monitor::Qemu, make_device, |fixture| {
        let mut ports = Ports::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(ports.device());
        let mut agent = call!(fixture, ports, open | open_async, "agent");
        call!(fixture, agent.output, write_all | write_all_async, b"ready");
        assert_eq!(fixture.device.with(|host| host.port(PortId(2)).receive()), b"ready");
    });
}

#[test]
fn entropy() {
    let expected = make_pattern(4 * ROUND_COUNT, 0);
    for_each_case(
        || RngDevice::scripted(expected.clone()),
        |fixture| {
            let mut rng = Rng::new(fixture.transport(), fixture.platform.clone()).unwrap();
            fixture.connect_interrupts(rng.device());
            let mut bytes = vec![0; expected.len()];
            for chunk in bytes.chunks_mut(4) {
                call!(fixture, rng, fill | fill_async, chunk);
            }
            assert_eq!(bytes, expected);
        },
    );
}

#[test]
fn sockets() {
    for_each_case(VsockDevice::new, |fixture| {
        let host = fixture.device.with(|host| host.clone());
        host.listen(Port(1234));
        let vsock = Vsock::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(vsock.device());
        let mut stream = call!(fixture, vsock, connect | connect_async, Address::host(Port(1234)));
        let (mut peer, mut buffer) = (host.accept(Port(1234)).unwrap(), [0; 100]);
        for round in 0..ROUND_COUNT {
            let data = make_pattern(buffer.len(), round);
            call!(fixture, stream.output, write_all | write_all_async, &data);
            peer.read_exact(&mut buffer).unwrap();
            assert_eq!(buffer[..], data);
            peer.write_all(&data).unwrap();
            let mut received = Vec::<u8>::new();
            while received.len() < data.len() {
                let len = call!(fixture, stream.input, read | read_async, &mut buffer);
                assert_ne!(len, 0, "the stream ended in round {round}");
                received.extend(&buffer[..len]);
            }
            assert_eq!(received, data);
        }
        call!(fixture, stream, close | close_async);
    });
}

#[test]
fn display() {
    for_each_case(
        || GpuDevice::new(64, 48),
        |fixture| {
            let mut gpu = Gpu::new(fixture.transport(), fixture.platform.clone()).unwrap();
            fixture.connect_interrupts(gpu.device());
            let (scanout, orange) = (Scanout(0), Pixel::rgb(255, 128, 0));
            call!(fixture, gpu, fit | fit_async, scanout).fill(Rect::new(2, 2, 20, 10), orange);
            gpu.show_cursor(scanout, Point::default()).unwrap().set(0, 0, orange);
            call!(fixture, gpu, flush | flush_async);
            fixture.device.with(|host| {
                assert_eq!(host.screen(scanout).unwrap()[(21, 11)], orange);
                assert!(host.cursor(scanout).is_some());
            });
        },
    );
}

#[test]
fn input() {
    for_each_case(InputDevice::keyboard, |fixture| {
        let mut keyboard = Input::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(keyboard.device());
        fixture.device.with(|host| host.tap(Key::KEY_CAPSLOCK));
        let event = call!(fixture, keyboard, next_event | next_event_async);
        assert_eq!(event, Event::Key(Key::KEY_CAPSLOCK, KeyState::Pressed));
        call!(fixture, keyboard, send | send_async, Event::Led(Led::LED_CAPSL, true));
        assert!(fixture.device.with(|host| host.is_lit(Led::LED_CAPSL)));
    });
}

#[test]
fn nine_p() {
    let make_device = || NinePDevice::new("share", |request| Some(message(101, 1, &request[7..])));
    for_each_case(make_device, |fixture| {
        let mut share = NineP::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(share.device());
        assert_eq!(share.mount_tag().unwrap(), "share");
        let mut reply = [0; 64];
        for round in 0..ROUND_COUNT {
            let body = make_pattern(20, round);
            let request = message(100, 1, &body);
            let len = call!(fixture, share, request | request_async, &request, &mut reply);
            assert_eq!(reply[..len], message(101, 1, &body));
        }
    });
}
