//! The input driver and the input device.

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::input::{AbsoluteAxis, Event, EventKind, Ids, Led};
use virtq::{Error, Input, Options, Platform, Transport};
use virtq_emu::InputDevice;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

/// The device has this many events.
const MAX_OPERATIONS: i32 = 256;

#[derive(Arbitrary, Clone, Copy)]
pub struct InputTarget;

#[derive(Arbitrary)]
enum Operation {
    NextEvent,
    TryNextEvent,
    NextEventAsync,
    SendLed(u8, bool),
    TrySendLed(u8, bool),
    QueryConfig(Query, u8),
}

#[derive(Arbitrary)]
enum Query {
    Name,
    Ids,
    Codes,
    Axis,
}

/// The device's events count up, so one that is lost or repeated is detected.
fn make_event(index: i32) -> Event {
    Event::Absolute(AbsoluteAxis::ABS_X, index)
}

impl DeviceTarget for InputTarget {
    type Model = InputDevice;
    type Driver = Input;

    fn new_model(self) -> InputDevice {
        let mut tablet = InputDevice::tablet().with_ids(Ids::default());
        tablet.inject((0..MAX_OPERATIONS).map(make_event));
        tablet
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Input, Error> {
        Input::with_options(transport, platform, options)
    }

    fn get_device(tablet: &Input) -> &Device {
        tablet.device()
    }

    fn run_operations(
        self,
        mut tablet: Input,
        context: &DriverContext<'_, InputDevice>,
        input: &mut FuzzInput<'_>,
    ) {
        let make_led_event = |code: u8, is_on| Event::Led(Led(u16::from(code % 16)), is_on);
        let mut event_count = 0;
        for _ in 0..MAX_OPERATIONS {
            let Some(operation) = input.next_operation() else { break };
            let result = match operation {
                Operation::NextEvent => tablet.next_event(context.timeout()).map(Some),
                Operation::TryNextEvent => tablet.try_next_event(),
                Operation::NextEventAsync => context.poll_once(tablet.next_event_async()),
                Operation::SendLed(code, is_on) => {
                    tablet.send(make_led_event(code, is_on), context.timeout()).map(|()| None)
                }
                Operation::TrySendLed(code, is_on) => {
                    tablet.try_send(make_led_event(code, is_on)).map(|_| None)
                }
                Operation::QueryConfig(query, code) => {
                    query_config(&mut tablet, query, u16::from(code % 8)).map(|is_expected| {
                        context.expect(is_expected, "a configuration query returned a wrong value");
                        None
                    })
                }
            };
            if let Some(event) = context.check(result).flatten() {
                context.expect(event == make_event(event_count), "an event was lost or repeated");
                event_count += 1;
            }
        }
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        // An event buffer, and EV_LED for LED_CAPSL.
        vec![Vec::new(), vec![0x11, 0, 1, 0, 1, 0, 0, 0]]
    }
}

/// Returns whether the result is the tablet's own.
fn query_config(tablet: &mut Input, query: Query, code: u16) -> Result<bool, Error> {
    Ok(match query {
        Query::Name => tablet.name()? == "virtq tablet",
        Query::Ids => tablet.ids()? == Some(Ids::default()),
        Query::Codes => {
            let count = tablet.codes(EventKind(code))?.map_or(0, |codes| codes.iter().count());
            count == [0, 3, 0, 2, 0, 0, 0, 0][usize::from(code)]
        }
        Query::Axis => {
            let info = tablet.axis(AbsoluteAxis(code))?;
            assert!(info.is_none_or(|info| info.scale(i32::MAX, 640) < 640), "{info:?}");
            info.map(|info| info.max) == (code < 2).then_some(32767)
        }
    })
}
