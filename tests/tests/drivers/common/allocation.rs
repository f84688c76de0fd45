//! In the steady state, no device model allocates for a request, a packet or an event, and neither does
//! the serving loop or the driver.

use std::io::{Read, Write};

use virtq::console::{PortId, Ports};
use virtq::gpu::{Pixel, Point, Rect, Scanout};
use virtq::input::{Event, Key, KeyState, Led};
use virtq::vsock::{Address, Port};
use virtq::wire::QueueSize;
use virtq::{Console, Gpu, Input, NineP, Rng, Spin, Vsock};
use virtq_emu::devices::console::HostPort;
use virtq_emu::devices::ninep::message;
use virtq_emu::faults::Quirk;
use virtq_emu::queue::Outcome;
use virtq_emu::{
    ConsoleDevice, Device, GpuDevice, InputDevice, Interface, Model, NinePDevice, RngDevice,
    VsockDevice,
};
use virtq_tests::{CountingAllocator, Fixture, expire_after, heap_use};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const ROUND_COUNT: usize = 40;
/// Less than [`ROUND_COUNT`], since the checker's tables grow until every buffer id has been used.
const QUEUE_SIZE: QueueSize = QueueSize::new(32).unwrap();
const PORT: PortId = PortId(0);

/// `create_round` starts a driver, and returns one round of work. The first [`ROUND_COUNT`] rounds
/// let buffers grow, and the next are counted.
fn assert_no_allocation<D: Device>(
    create_device: impl Fn() -> D,
    create_round: impl Fn(&Fixture<D>) -> Box<dyn FnMut() + '_>,
) {
    // The quirk raises interrupts, which a polling driver has suppressed.
    let interrupting = |interface| {
        Model::new(interface).max_queue_size(QUEUE_SIZE).personality(Quirk::SpuriousInterrupts)
    };
    for fixture in [
        Fixture::new(create_device(), interrupting(Interface::LegacyMmio)),
        Fixture::new(create_device(), interrupting(Interface::Mmio).unwatched()),
        Fixture::new(create_device(), interrupting(Interface::Pci)).with_msix(),
    ] {
        fixture.device.on_interrupt(|_| {});
        let mut round = create_round(&fixture);
        let mut run_rounds = || {
            for _ in 0..ROUND_COUNT {
                round();
                fixture.machine.step();
            }
            (heap_use().allocations, fixture.device.counters())
        };
        let [(initial_count, before), (final_count, after)] = [run_rounds(), run_rounds()];
        assert_ne!(initial_count, 0, "the allocator counts nothing");
        assert!(after.requests - before.requests >= ROUND_COUNT as u64, "{before:?} {after:?}");
        assert!(after.interrupts > before.interrupts, "{before:?} {after:?}");
        assert_eq!(final_count - initial_count, 0, "allocations in {ROUND_COUNT} rounds");
    }
}

#[test]
fn console_data() {
    assert_no_allocation(ConsoleDevice::new, |fixture| {
        let mut console = Console::new(fixture.transport(), fixture.machine.platform()).unwrap();
        Box::new(move || {
            let mut bytes = [0; 3000];
            console.output.write_all(&[7; 3000], Spin).unwrap();
            fixture.device.with(|host| {
                assert_eq!(host.port(PORT).receive_slice(), [7; 3000]);
                host.port(PORT).send(&bytes[..100]);
            });
            assert_eq!(console.input.read(&mut bytes, Spin), Ok(100));
        })
    });
}

#[test]
fn console_control_messages() {
    let create_device = || ConsoleDevice::multiport(2).with_port(PortId(1), HostPort::console());
    assert_no_allocation(create_device, |fixture| {
        let mut ports = Ports::new(fixture.transport(), fixture.machine.platform()).unwrap();
        let mut is_open = false;
        Box::new(move || {
            is_open ^= true;
            fixture.device.with(|host| host.port(PortId(1)).set_open(is_open));
            while ports.info(PortId(1)).is_none_or(|info| info.host_open != is_open) {
                ports.next_change(expire_after(1000)).unwrap();
            }
        })
    });
}

#[test]
fn vsock_packets() {
    assert_no_allocation(VsockDevice::new, |fixture| {
        let host = fixture.device.with(|host| host.clone());
        host.listen(Port(1));
        let vsock = Vsock::new(fixture.transport(), fixture.machine.platform()).unwrap();
        let mut stream = vsock.connect(Address::host(Port(1)), Spin).unwrap();
        let mut peer = host.accept(Port(1)).unwrap();
        Box::new(move || {
            let mut bytes = [7; 5000];
            stream.output.write_all(&bytes, Spin).unwrap();
            fixture.device.step();
            peer.read_exact(&mut bytes).unwrap();
            peer.write_all(&bytes).unwrap();
            let mut offset = 0;
            while offset < bytes.len() {
                offset += stream.input.read(&mut bytes[offset..], Spin).unwrap();
            }
            // The host replies with RST.
            assert!(vsock.connect(Address::host(Port(2)), Spin).is_err());
        })
    });
}

#[test]
fn entropy_requests() {
    for create_device in [|| RngDevice::seeded(1), || RngDevice::from_host().unwrap()] {
        assert_no_allocation(create_device, |fixture| {
            let mut rng = Rng::new(fixture.transport(), fixture.machine.platform()).unwrap();
            Box::new(move || rng.fill(&mut [0; 5000], Spin).unwrap())
        });
    }
}

#[test]
#[cfg(target_os = "linux")]
fn host_entropy_is_read_in_blocks() {
    let count_reads = || -> u32 {
        let statistics = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        statistics.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap()
    };
    let fixture = Fixture::mmio(RngDevice::from_host().unwrap());
    let mut rng = Rng::new(fixture.transport(), fixture.machine.platform()).unwrap();
    let (initial_count, mut keys) = (count_reads(), [[0; 32]; 200]);
    keys.iter_mut().for_each(|key| rng.fill(key, Spin).unwrap());
    let read_count = count_reads() - initial_count;
    // Reading the statistics takes a few calls too.
    assert!((1..20).contains(&read_count), "{read_count} reads for {} requests", keys.len());
    keys.sort_unstable();
    assert!(keys.windows(2).all(|pair| pair[0] != pair[1]), "bytes were served twice");
}

#[test]
fn sound_periods() {
    assert_no_allocation(virtq_emu::SoundDevice::new, |fixture| {
        let mut control =
            virtq::Sound::new(fixture.transport(), fixture.machine.platform()).unwrap().control;
        let [mut speaker, mut microphone] =
            [0, 1].map(|id| control.open(id, crate::sound::PARAMS, Spin).unwrap());
        Box::new(move || {
            speaker.write_all(&[1; 640], Spin).unwrap();
            fixture.device.with(|host| {
                assert!(!host.take_played_slice(0).is_empty());
                host.feed(1, &[2; 640]);
            });
            microphone.read_exact(&mut [0; 640], Spin).unwrap();
        })
    });
}

#[test]
fn ninep_requests() {
    let create_device = || {
        NinePDevice::with_handler("share", |request, reply| {
            reply.write(request);
            Outcome::Done
        })
    };
    assert_no_allocation(create_device, |fixture| {
        let mut share = NineP::new(fixture.transport(), fixture.machine.platform()).unwrap();
        let request = message(120, 1, &[7; 993]);
        Box::new(move || {
            let mut reply = [0; 1000];
            assert_eq!(share.request(&request, &mut reply, Spin), Ok(1000));
            assert_eq!(reply[..], request);
            fixture.device.with(|_| {});
        })
    });
}

#[test]
fn input_events() {
    const PRESS: Event = Event::Key(Key::KEY_A, KeyState::Pressed);
    assert_no_allocation(InputDevice::keyboard, |fixture| {
        let mut keyboard = Input::new(fixture.transport(), fixture.machine.platform()).unwrap();
        // The device keeps each status event until it is taken, and then reuses the space.
        for _ in 0..2 * ROUND_COUNT {
            keyboard.send(Event::Report, Spin).unwrap();
        }
        fixture.device.step();
        fixture.device.with(InputDevice::take_status);
        let mut is_lit = false;
        Box::new(move || {
            fixture.device.with(|host| host.inject([PRESS]));
            assert_eq!(keyboard.next_event(Spin), Ok(PRESS));
            is_lit ^= true;
            keyboard.send(Event::Led(Led::LED_CAPSL, is_lit), Spin).unwrap();
        })
    });
}

#[test]
fn display_frames_and_cursor_updates() {
    assert_no_allocation(
        || GpuDevice::new(16, 16),
        |fixture| {
            let mut gpu = Gpu::new(fixture.transport(), fixture.machine.platform()).unwrap();
            gpu.fit(Scanout(0), Spin).unwrap();
            let (area, mut level) = (Rect::new(0, 0, 4, 4), 0);
            Box::new(move || {
                level += 1;
                let pixel = Pixel::rgb(level, 0, 0);
                gpu.canvas(Scanout(0)).unwrap().fill(area, pixel);
                gpu.show_cursor(Scanout(0), Point::new(0, 0)).unwrap().fill(area, pixel);
                gpu.flush(Spin).unwrap();
                fixture.device.with(|host| {
                    assert_eq!(host.screen(Scanout(0)).unwrap()[(0, 0)], pixel);
                    assert_eq!(host.cursor(Scanout(0)).unwrap().image[(0, 0)], pixel);
                });
            })
        },
    );
}
