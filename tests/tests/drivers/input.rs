//! The input driver.

use std::pin::pin;

use virtq::input::{
    AbsoluteAxis, AxisInfo, Event, EventKind, Ids, Key, KeyState, Led, Property, RelativeAxis,
};
use virtq::wire::input::{Config, RawEvent};
use virtq::{Error, Input};
use virtq_emu::faults::Fault;
use virtq_emu::{InputDevice, Interface, Model, Personality};
use virtq_tests::{Fixture, Task, default_timeout, expire_after, for_each_model};
use zerocopy::{FromBytes, IntoBytes};

fn open_input(fixture: &Fixture<InputDevice>) -> Input {
    let input = Input::new(fixture.device.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(input.device());
    input
}

/// Events of every kind, known or not.
fn generate_events(count: usize) -> Vec<Event> {
    let mut random = fastrand::Rng::with_seed(1);
    let event = |_| {
        let (kind, code) = (EventKind(random.u16(..20)), random.u16(..5));
        let value = if random.bool() { random.i32(0..4) } else { random.i32(..) };
        let raw = RawEvent::from(Event::Other { kind, code, value });
        assert_eq!(RawEvent::from(Event::from(raw)), raw);
        raw.into()
    };
    (0..count).map(event).collect()
}

#[test]
fn events_have_the_bytes_of_evdev() {
    let other = |kind, code, value| Event::Other { kind, code, value };
    for (bytes, event) in [
        ([0, 0, 0, 0, 0, 0, 0, 0], Event::Report),
        ([0, 0, 3, 0, 0, 0, 0, 0], Event::Dropped),
        ([1, 0, 30, 0, 0, 0, 0, 0], Event::Key(Key::KEY_A, KeyState::Released)),
        ([1, 0, 0x10, 1, 1, 0, 0, 0], Event::Key(Key::BTN_LEFT, KeyState::Pressed)),
        ([1, 0, 30, 0, 2, 0, 0, 0], Event::Key(Key::KEY_A, KeyState::Repeated)),
        ([1, 0, 30, 0, 3, 0, 0, 0], other(EventKind::EV_KEY, 30, 3)),
        ([2, 0, 1, 0, 0xfe, 0xff, 0xff, 0xff], Event::Relative(RelativeAxis::REL_Y, -2)),
        ([3, 0, 0, 0, 2, 1, 0, 0], Event::Absolute(AbsoluteAxis::ABS_X, 0x102)),
        ([0x11, 0, 1, 0, 1, 0, 0, 0], Event::Led(Led::LED_CAPSL, true)),
        ([0, 1, 0, 0, 0, 0, 0, 0], other(EventKind(0x100), 0, 0)),
    ] {
        assert_eq!(Event::from(RawEvent::read_from_bytes(&bytes).unwrap()), event);
        assert_eq!(RawEvent::from(event).as_bytes(), bytes);
    }
}

#[test]
fn every_style_returns_each_event_once_and_in_order() {
    let sent = generate_events(400);
    for_each_model(InputDevice::keyboard, |fixture| {
        let mut input = open_input(fixture);
        assert_eq!(input.next_event(expire_after(20)), Err(Error::TimedOut));
        assert!(Task::default().poll(pin!(input.next_event_async())).is_pending());
        // One at a time, so that each wait sleeps, and then more than the buffers hold.
        for (number, group) in sent[..20].chunks(1).chain([&sent[20..]]).enumerate() {
            fixture.device.with(|host| host.inject(group.iter().copied()));
            for (style, &event) in (number..).zip(group) {
                let got = match style % 4 {
                    0 => input.next_event(default_timeout()),
                    1 => input.next_event(fixture.halt()),
                    2 => fixture.block_on(input.next_event_async()),
                    _ => loop {
                        if let Some(outcome) = input.try_next_event().transpose() {
                            break outcome;
                        }
                        fixture.device.step();
                    },
                };
                assert_eq!(got, Ok(event));
            }
        }
        fixture.settle();
        assert_eq!(input.try_next_event(), Ok(None));
    });
}

#[test]
fn the_host_receives_led_events_in_every_style() {
    for_each_model(InputDevice::keyboard, |fixture| {
        let mut input = open_input(fixture);
        let leds = [Led::LED_NUML, Led::LED_CAPSL, Led::LED_SCROLLL];
        let lit = || fixture.device.with(|host| leds.map(|led| host.is_lit(led)));
        input.send(Event::Led(Led::LED_NUML, true), default_timeout()).unwrap();
        assert_eq!(lit(), [true, false, false]);
        fixture.block_on(input.send_async(Event::Led(Led::LED_CAPSL, true))).unwrap();
        assert_eq!(lit(), [true, true, false]);
        input.send(Event::Led(Led::LED_NUML, false), fixture.halt()).unwrap();
        assert_eq!(lit(), [false, true, false]);
        assert_eq!(fixture.device.with(InputDevice::take_status).len(), 3);

        // The device is not stepped, so the queue fills, and the next call has to wait for a free buffer.
        let sent = generate_events(20);
        let capacity =
            sent.iter().take_while(|&&event| input.try_send(event).unwrap().is_some()).count();
        assert!((4..=8).contains(&capacity), "{capacity}");
        input.send(sent[capacity], fixture.halt()).unwrap();
        assert_eq!(fixture.device.with(InputDevice::take_status), sent[..=capacity]);
        drop(input);
        assert_eq!(lit(), [false; 3]);
    });
}

#[test]
fn a_device_is_described() {
    const IDS: Ids = Ids { bus: 6, vendor: 0x0102, product: 0x0304, version: 0x0506 };
    const TILT: AxisInfo = AxisInfo { min: -90, max: 0x0102_0304, fuzz: 1, flat: 2, resolution: 3 };
    let pen = || {
        let pen = InputDevice::tablet().with_serial("s".repeat(128)).with_ids(IDS);
        pen.with_properties([Property::INPUT_PROP_DIRECT])
            .with_axis(AbsoluteAxis::ABS_TILT_X, TILT)
            .with_codes(EventKind::EV_KEY, [Key(1023)])
            .with_codes(EventKind::EV_REP, [0_u16; 0])
    };
    for_each_model(pen, |fixture| {
        let mut pen = open_input(fixture);
        assert_eq!(pen.name().unwrap(), "virtq tablet");
        assert_eq!(pen.serial().unwrap(), &*"s".repeat(128));
        assert_eq!(pen.ids(), Ok(Some(IDS)));
        assert!(pen.properties().unwrap().iter().eq([Property::INPUT_PROP_DIRECT]));
        let keys = pen.keys().unwrap();
        assert_eq!(format!("{keys:?}"), "{BTN_LEFT, BTN_RIGHT, BTN_MIDDLE, Key(1023)}");
        assert!(keys.contains(Key::BTN_LEFT) && !keys.contains(Key(u16::MAX)) && !keys.is_empty());
        assert_eq!(format!("{:?}", pen.absolute_axes().unwrap()), "{ABS_X, ABS_Y, ABS_TILT_X}");
        assert_eq!(pen.axis(AbsoluteAxis::ABS_TILT_X), Ok(Some(TILT)));
        assert!(pen.leds().unwrap().is_empty() && pen.relative_axes().unwrap().is_empty());
        assert!(pen.codes(EventKind::EV_REP).unwrap().unwrap().is_empty());
        assert_eq!(pen.codes(EventKind::EV_SND), Ok(None));
        // Neither is the one that its low byte names.
        assert_eq!(pen.axis(AbsoluteAxis(0x100)), Ok(None));
        assert_eq!(pen.codes(EventKind(0x101)), Ok(None));
    });
    let fixture = Fixture::mmio(InputDevice::mouse());
    let mut mouse = open_input(&fixture);
    assert_eq!(format!("{:?}", mouse.relative_axes().unwrap()), "{REL_X, REL_Y, REL_WHEEL}");
    assert_eq!((mouse.ids(), mouse.axis(AbsoluteAxis::ABS_X)), (Ok(None), Ok(None)));
    assert_eq!(mouse.serial().unwrap(), "");
}

#[test]
fn an_invalid_response_fails_one_query() {
    let device = InputDevice::new(*b"\x1b[2J\xff\0padding")
        .with_serial([b's'; 129])
        .with_answer(Config::ID_DEVIDS, 0, [1; 7])
        .with_answer(Config::ABS_INFO, 0, [1; 19])
        .with_answer(Config::EV_BITS, 1, [1; 255]);
    let fixture = Fixture::mmio(device);
    let (mut input, wrong) = (open_input(&fixture), Some(Error::BadConfig(2)));
    assert_eq!([input.serial().err(), input.ids().err(), input.keys().err()], [wrong; 3]);
    assert_eq!(input.axis(AbsoluteAxis::ABS_X).err(), wrong);
    assert_eq!(input.name().unwrap().to_string(), r"\u{1b}[2J\xff");
}

#[test]
fn a_position_scales_whatever_the_range() {
    let range = |min, max| AxisInfo { min, max, ..AxisInfo::default() };
    let positions = [i32::MIN, -1, 0, i32::MAX];
    for (axis, pixels, expected) in [
        (range(i32::MIN, i32::MAX), u32::MAX, [0, (1 << 31) - 2, (1 << 31) - 1, u32::MAX - 1]),
        (range(-2, 1), 4, [0, 1, 2, 3]),
        (range(0, 0), 640, [0; 4]),
        (range(9, -9), 640, [0; 4]),
        (range(0, 9), 0, [0; 4]),
    ] {
        assert_eq!(positions.map(|position| axis.scale(position, pixels)), expected);
    }
}

#[test]
fn an_invalid_length_discards_one_event() {
    for fault in [Fault::LengthTooLong, Fault::LengthZero] {
        let model = Model::new(Interface::Mmio).personality(Personality::from(fault).after(2));
        let fixture = Fixture::new(InputDevice::keyboard(), model);
        let (mut input, sent) = (open_input(&fixture), generate_events(4));
        fixture.device.with(|host| host.inject(sent.clone()));
        let [first, second, third, fourth] = [(); 4].map(|()| input.next_event(default_timeout()));
        assert_eq!([first, second, fourth], [sent[0], sent[1], sent[3]].map(Ok));
        match third {
            Err(Error::BadLength { capacity: 8, .. }) if fault == Fault::LengthTooLong => {}
            Err(Error::BadReply) if fault == Fault::LengthZero => {}
            other => panic!("{fault} gave {other:?}"),
        }
    }
}
