//! A keyboard, mouse or tablet. The kernel describes it, and prints the events that the host sends.

use virtq::dma::AnyPlatform;
use virtq::input::{Event, EventKind, Key, Led};
use virtq::{AnyTransport, Error, Halt, Input, Spin};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, console, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut input = Input::new(transport, platform)?;
    attach(input.device());
    describe_device(&mut input)?;

    print_events(|| input.next_event(Spin))?;
    print_events(|| {
        loop {
            if let Some(event) = input.try_next_event()? {
                return Ok(event);
            }
        }
    })?;
    repeat_until_interrupted(|| print_events(|| input.next_event(Halt(arch::sleep))))?;
    repeat_until_interrupted(|| print_events(|| interrupts::block_on(input.next_event_async())))?;

    if !input.leds()?.is_empty() {
        input.send(Event::Led(Led::LED_NUML, true), Spin)?;
        input.send(Event::Led(Led::LED_SCROLLL, true), Halt(arch::sleep))?;
        interrupts::block_on(input.send_async(Event::Led(Led::LED_CAPSL, true)))?;
        input.send(Event::Led(Led::LED_NUML, false), Spin)?;
    }
    println!("waiting: to end");
    console::wait_for_host();
    Ok(())
}

fn describe_device(input: &mut Input) -> Result<(), Error> {
    println!("name: {}", input.name()?);
    println!("serial: {}", input.serial()?);
    if let Some(ids) = input.ids()? {
        println!("ids: {:x} {:x} {:x}", ids.bus, ids.vendor, ids.product);
    }
    println!("properties: {:?}", input.properties()?);
    let keys = input.keys()?;
    println!(
        "letters and buttons: {:?}",
        [Key::KEY_A, Key::BTN_LEFT].map(|key| keys.contains(key))
    );
    println!("repeats: {}", input.codes(EventKind::EV_REP)?.is_some());
    println!("leds: {:?}", input.leds()?);
    println!("relative axes: {:?}", input.relative_axes()?);
    for axis in input.absolute_axes()?.iter() {
        let info = input.axis(axis)?.expect("an axis has a range");
        println!("{axis:?}: {} to {}", info.min, info.max);
    }
    Ok(())
}

/// Asks the host for a group of events, and prints them.
fn print_events(mut next: impl FnMut() -> Result<Event, Error>) -> Result<(), Error> {
    println!("waiting: for events");
    loop {
        match next()? {
            Event::Report => return Ok(()),
            event => println!("event: {event:?}"),
        }
    }
}
