//! Its console, entropy, input, 9P, display and sound drivers, in front of those devices.

use std::thread;

use virtio_drivers::device::console::VirtIOConsole;
use virtio_drivers::device::gpu::VirtIOGpu;
use virtio_drivers::device::input::VirtIOInput;
use virtio_drivers::device::rng::VirtIORng;
use virtio_drivers::device::sound::{PcmFeatures, PcmFormat, PcmRate, VirtIOSound};
use virtio_drivers::device::virtio_9p::VirtIO9p;
use virtq::console::{PortId, Size};
use virtq::gpu::{Pixel, Point, Scanout};
use virtq::input::{AbsoluteAxis, Event, Ids, Key, KeyState};
use virtq::sound::{ChannelPosition, Direction, JackInfo};
use virtq_emu::devices::ninep::message;
use virtq_emu::guest::virtio_drivers::{EmulatedHal, EmulatedTransport};
use virtq_emu::{
    Attached, ConsoleDevice, Device, GpuDevice, InputDevice, Interface, Machine, Model,
    NinePDevice, RngDevice, SoundDevice,
};

/// Runs `test` on each MMIO interface of a threaded machine, whose devices deliver input unprompted.
pub fn on_mmio<D: Device>(create_model: fn() -> D, test: fn(&Attached<D>, EmulatedTransport)) {
    let machine = Machine::threaded();
    for interface in [Interface::Mmio, Interface::LegacyMmio] {
        let device = machine.attach(create_model(), Model::new(interface));
        test(&device, super::create_transport(&machine, &device).unwrap());
    }
}

#[test]
fn its_console_echoes_and_reads_the_size() {
    on_mmio(ConsoleDevice::new, |device, transport| {
        let mut console = VirtIOConsole::<EmulatedHal, _>::new(transport).unwrap();
        device.with(|host| host.port(PortId(0)).resize(Size { columns: 132, rows: 43 }));
        let size = console.size().unwrap().unwrap();
        assert_eq!((size.columns, size.rows), (132, 43));

        device.with(|host| host.port(PortId(0)).send(b"hello"));
        for _ in b"hello" {
            let mut arrivals = (0..).filter_map(|_| {
                thread::yield_now();
                console.recv(true).unwrap()
            });
            let byte = arrivals.next().unwrap();
            console.send(byte).unwrap();
        }
        console.emergency_write(b'!').unwrap();
        assert_eq!(device.with(|host| host.port(PortId(0)).receive()), b"hello");
        assert_eq!(device.with(ConsoleDevice::take_emergency), b"!");
    });
}

#[test]
fn its_entropy_driver_gets_a_short_response() {
    on_mmio(
        || RngDevice::scripted(*b"chosen"),
        |_, transport| {
            let (mut rng, mut bytes) =
                (VirtIORng::<EmulatedHal, _>::new(transport).unwrap(), [0; 8]);
            assert_eq!(rng.request_entropy(&mut bytes), Ok(6));
            assert_eq!(&bytes[..6], b"chosen");
        },
    );
}

#[test]
fn its_clock_driver_reads_capabilities_and_times() {
    use virtio_drivers::device::rtc::{ClockType, SmearingVariant, VirtIORtc};
    let create_clocks = || {
        let time = std::time::Duration::from_nanos(0x0102_0304_0506);
        let device = virtq_emu::RtcDevice::new().with_clock(virtq::rtc::ClockType::TAI, time);
        device.with_smeared_clock(virtq::rtc::Smearing::UTC_SLS, 2 * time)
    };
    on_mmio(create_clocks, |device, transport| {
        let mut rtc = VirtIORtc::<EmulatedHal, _>::new(transport).unwrap();
        assert_eq!(rtc.num_clocks(), Ok(2));
        let clocks = [0, 1].map(|id| rtc.clock_cap(id).unwrap());
        assert_eq!(
            clocks.map(|clock| (clock.kind, clock.leap_second_smearing)),
            [(ClockType::Tai, None), (ClockType::UtcSmeared, Some(SmearingVariant::UtcSls))]
        );
        assert_eq!(
            [rtc.read(1), rtc.read(2)],
            [Ok(0x0204_0608_0a0c), Err(virtio_drivers::Error::InvalidParam)]
        );
        assert!(!device.report().contains("[rtc."), "{}", device.report());
    });
}

#[test]
fn its_input_driver_describes_a_tablet_and_gets_its_events() {
    let tablet = || {
        let ids = Ids { bus: 6, vendor: 0x0102, product: 3, version: 4 };
        InputDevice::tablet().with_serial("pen-1").with_ids(ids)
    };
    on_mmio(tablet, |device, transport| {
        let mut input = VirtIOInput::<EmulatedHal, _>::new(transport).unwrap();
        assert_eq!(
            [input.name().unwrap(), input.serial_number().unwrap()],
            ["virtq tablet", "pen-1"]
        );
        let (ids, axis) = (input.ids().unwrap(), input.abs_info(1).unwrap());
        assert_eq!([ids.bustype, ids.vendor, ids.product, ids.version], [6, 0x0102, 3, 4]);
        assert_eq!((axis.min, axis.max), (0, 32767));
        assert_eq!(*input.ev_bits(3).unwrap(), [0b11]);

        // More than it has buffers for.
        for y in 0..40 {
            let click = Event::Key(Key::BTN_LEFT, KeyState::Pressed);
            device.with(|host| host.inject([Event::Absolute(AbsoluteAxis::ABS_Y, y), click]));
        }
        let arrivals = (0..).filter_map(|_| {
            thread::yield_now();
            input.pop_pending_event().map(|event| (event.event_type, event.code, event.value))
        });
        assert!(arrivals.take(80).eq((0..40).flat_map(|y| [(3, 1, y), (1, 0x110, 1)])));
        // It kicks before DRIVER_OK, never reads FEATURES_OK back, and sets it on legacy too.
        let violated =
            Vec::from_iter(device.violations().iter().map(|violation| violation.rule().id));
        let known =
            matches!(violated[..], ["init.no-early-kick", "init.features-ok"] | ["legacy.init"]);
        assert!(known, "{violated:?}");
    });
}

#[test]
fn its_9p_driver_gets_a_reply() {
    let share = || NinePDevice::new("share", |request| Some(message(101, 0xffff, &request[7..])));
    on_mmio(share, |_, transport| {
        let (mut share, mut reply) = (VirtIO9p::<EmulatedHal, _>::new(transport).unwrap(), [0; 32]);
        assert_eq!(share.request(&message(100, 0xffff, b"body"), &mut reply), Ok(11));
        assert_eq!(&reply[..11], b"\x0b\0\0\0\x65\xff\xffbody");
        assert_eq!(share.mount_tag(), "share");
    });
}

#[test]
fn its_display_driver_draws_resizes_and_has_a_cursor() {
    on_mmio(
        || GpuDevice::new(40, 24),
        |device, transport| {
            let mut gpu = VirtIOGpu::<EmulatedHal, _>::new(transport).unwrap();
            for (width, height) in [(40, 24), (33, 50)] {
                device.with(|host| host.resize(Scanout(0), width, height));
                assert_eq!(gpu.edid_preferred_resolution(), Ok((width, height)));
                assert_eq!(gpu.edid_supported_resolutions(), Ok(vec![(1920, 1080)]));
                let frame = gpu.setup_framebuffer().unwrap();
                let pixels =
                    (0..width * height).map(|index| [index as u8, (index >> 8) as u8, 7, 255]);
                frame
                    .as_chunks_mut()
                    .0
                    .iter_mut()
                    .zip(pixels.clone())
                    .for_each(|(to, from)| *to = from);
                gpu.flush().unwrap();
                let screen = device.with(|host| host.screen(Scanout(0)).unwrap().clone());
                assert_eq!(screen.size().width, width);
                assert!(
                    pixels.map(|[b, g, r, _]| Pixel::rgb(r, g, b)).eq(screen.pixels().to_vec())
                );
            }
            gpu.setup_cursor(&[1, 2, 3, 4].repeat(64 * 64), 5, 6, 7, 8).unwrap();
            gpu.move_cursor(9, 10).unwrap();
            let cursor = device.with(|host| host.cursor(Scanout(0)).unwrap().clone());
            assert_eq!((cursor.position, cursor.hot_spot), (Point::new(9, 10), Point::new(7, 8)));
            assert_eq!(cursor.image.pixels(), [Pixel::rgba(3, 2, 1, 4); 64 * 64]);

            // Its GET_DISPLAY_INFO reply holds one scanout of 16, and it uses the cursor's image
            // without a fence.
            let rules = device.violations().into_iter().map(|violation| violation.rule().id);
            assert_eq!(
                Vec::from_iter(rules.filter(|id| id.starts_with("gpu."))),
                ["gpu.request", "gpu.cursor-fence"]
            );
        },
    );
}

#[test]
fn its_sound_driver_describes_streams_and_plays() {
    let create_device = || {
        let device =
            SoundDevice::new().with_jack(JackInfo { can_remap: true, ..JackInfo::default() });
        device.with_channel_map(Direction::Output, &[ChannelPosition::FL, ChannelPosition::FR])
    };
    on_mmio(create_device, |device, transport| {
        let mut sound = VirtIOSound::<EmulatedHal, _>::new(transport).unwrap();
        assert_eq!([sound.jacks(), sound.streams(), sound.chmaps()], [1, 2, 1]);
        assert_eq!((sound.output_streams(), sound.input_streams()), (Ok(vec![0]), Ok(vec![1])));
        assert_eq!(sound.channel_range_supported(0), Ok(1..=8));
        sound.jack_remap(0, 1, 2).unwrap();

        let (features, frames) = (PcmFeatures::EVT_XRUNS, virtq_tests::random_bytes(1, 1000));
        sound.pcm_set_params(0, 512, 128, features, 2, PcmFormat::S16, PcmRate::Rate44100).unwrap();
        assert_eq!(device.with(|host| host.params(0)).map(|params| params.rate), Some(6));
        sound.pcm_prepare(0).unwrap();
        let token = sound.pcm_xfer_nb(0, &frames[..128]).unwrap();
        sound.pcm_start(0).unwrap();
        while sound.pcm_xfer_ok(token) == Err(virtio_drivers::Error::NotReady) {
            thread::yield_now();
        }
        sound.pcm_xfer(0, &frames[128..]).unwrap();
        sound.pcm_stop(0).and(sound.pcm_release(0)).unwrap();
        assert!(device.with(|host| host.take_played(0)) == frames);

        device.with(|host| host.set_jack_connected(0, true));
        let mut events = (0..).filter_map(|_| {
            thread::yield_now();
            sound.latest_notification().unwrap()
        });
        assert_eq!(events.next().unwrap().notification_type() as u32, 0x1000);
        let rules = device.violations().into_iter().map(|violation| violation.rule().id);
        assert_eq!(Vec::from_iter(rules.filter(|id| id.starts_with("snd."))), [""; 0]);
    });
}
