//! The real-time clock's driver and device.

use std::time::Duration;

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::rtc::{Alarm, ClockId, ClockType, Command, Counter};
use virtq::wire::rtc::{REQUESTQ, RespHead};
use virtq::{Error, Options, Platform, Rtc, Transport};
use virtq_emu::RtcDevice;
use virtq_emu::fuzz::{FuzzInput, ServedRequest};

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

const CLOCK: ClockId = ClockId(0);
const START: Duration = Duration::from_secs(1 << 30);

#[derive(Arbitrary, Clone, Copy)]
pub struct RtcTarget;

#[derive(Arbitrary)]
enum Operation {
    CountClocks,
    ReadCapabilities,
    Read,
    TryRead,
    ReadAsync,
    ReadCross,
    Advance(u8),
    /// Sets an alarm that is this many nanoseconds ahead, and waits for it.
    WaitForAlarm(u8),
}

impl DeviceTarget for RtcTarget {
    type Model = RtcDevice;
    type Driver = Rtc;

    fn new_model(self) -> RtcDevice {
        RtcDevice::new()
            .with_clock(ClockType::TAI, START)
            .with_alarm()
            .with_counter(Counter::X86_TSC, 1_000_000_000)
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Rtc, Error> {
        Rtc::with_options(transport, platform, options)
    }

    fn get_device(rtc: &Rtc) -> &Device {
        rtc.device()
    }

    fn run_operations(
        self,
        mut rtc: Rtc,
        context: &DriverContext<'_, RtcDevice>,
        input: &mut FuzzInput<'_>,
    ) {
        let (mut alarms, mut now) = (rtc.take_alarms(), START);
        let advance = |now: &mut Duration, duration| {
            context.device.with(|device| device.model.advance(duration));
            *now += duration;
        };
        while let Some(operation) = input.next_operation() {
            let (read, wait) = (Command::read(CLOCK), context.timeout());
            let is_expected = match operation {
                Operation::CountClocks => {
                    rtc.call(Command::count_clocks(), wait).map(|count| count == 1)
                }
                Operation::ReadCapabilities => rtc
                    .call(Command::read_capabilities(CLOCK), wait)
                    .map(|clock| clock.clock_type == ClockType::TAI && clock.has_alarm),
                Operation::Read => rtc.call(read, wait).map(|time| time == now),
                // An earlier `TryRead` may have sent the request.
                Operation::TryRead => rtc
                    .try_call(read)
                    .map(|time| time.is_none_or(|time| (START..=now).contains(&time))),
                Operation::ReadAsync => context
                    .poll_once(rtc.call_async(read))
                    .map(|time| time.is_none_or(|time| time == now)),
                Operation::ReadCross => {
                    rtc.call(Command::read_cross(CLOCK, Counter::X86_TSC), wait).map(|found| {
                        found.time == now
                            && Duration::from_nanos(found.counter_cycles) == now - START
                    })
                }
                Operation::Advance(nanos) => {
                    advance(&mut now, Duration::from_nanos(nanos.into()));
                    continue;
                }
                Operation::WaitForAlarm(nanos) => {
                    let Some(alarms) = &mut alarms else { continue };
                    let delay = Duration::from_nanos(nanos.into());
                    let expected = Alarm { time: now + delay, is_enabled: true };
                    rtc.call(Command::set_alarm(CLOCK, expected.time, true), wait).and_then(|()| {
                        advance(&mut now, delay);
                        let alarm = rtc.call(Command::read_alarm(CLOCK), context.timeout())?;
                        Ok(alarms.next_alarm(context.timeout())? == CLOCK && alarm == expected)
                    })
                }
            };
            if let Some(is_expected) = context.check(is_expected) {
                context.expect(is_expected, "a response differs from the clock's state");
            }
        }
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        // Each type's head, and a body that names clock 0 with the TSC or the flag to enable.
        let requests: [&[u64]; 8] = [
            &[1, 0],
            &[2, 1 << 16],
            &[0x1000],
            &[0x1001, 0],
            &[0x1002, 1 << 16],
            &[0x1003, 0],
            &[0x1004, 5, 1 << 16],
            &[0x1005, 1 << 16],
        ];
        let encode = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        requests.into_iter().map(encode).chain([Vec::new()]).collect()
    }

    fn request_checker() -> impl FnMut(ServedRequest<'_, RtcDevice>) {
        |served| {
            let is_valid = match served.response {
                _ if served.queue != REQUESTQ => served.response.len() == 16,
                [RespHead::S_OK, ..] => matches!(served.response.len(), 8 | 16 | 24),
                [RespHead::S_EOPNOTSUPP..=RespHead::S_EINVAL, ..] => {
                    served.response.len() == served.writable_len.min(8)
                }
                _ => false,
            };
            assert!(is_valid, "an invalid response in {served:?}");
        }
    }
}
