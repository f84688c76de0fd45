//! Drivers that each violate one rule of the real-time clock.

use std::time::Duration;

use virtq::device::{Needs, Setup};
use virtq::queue::SerialQueue;
use virtq::wire::QueueIndex;
use virtq::wire::rtc::{ALARM, ALARMQ, ClockType, REQUESTQ, RespHead};
use virtq::{DeviceType, Features, Options};
use virtq_emu::{Machine, RtcDevice, Violation, rules};

use super::Case;

/// Sends `request` with `response_len` writable bytes. The device must respond with `status`, or stop.
fn send(
    features: Features,
    index: QueueIndex,
    request: &[u8],
    response_len: usize,
    status: Option<u8>,
) -> Vec<Violation> {
    let machine = Machine::new();
    let device = machine
        .attach_mmio(RtcDevice::new().with_clock(ClockType::UTC, Duration::ZERO).with_alarm());
    let needs = Needs { device_type: DeviceType::RTC, features, queues: 2 };
    let mut setup =
        Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
    let mut queue = SerialQueue::new(&mut setup, index, 64).unwrap();
    setup.finish().unwrap();
    queue.send(request, response_len).unwrap();
    device.step();
    assert_eq!(queue.pop().ok().flatten().map(|done| done.response().unwrap()[0]), status);
    assert_eq!(device.violations()[0].is_fatal(), status.is_none());
    device.violations()
}

/// Sends a request of 16 bytes.
fn send_request(head: u64, body: u64, response_len: usize, status: u8) -> Vec<Violation> {
    send(
        ALARM,
        REQUESTQ,
        [head, body].map(u64::to_le_bytes).as_flattened(),
        response_len,
        Some(status),
    )
}

const EINVAL: u8 = RespHead::S_EINVAL;
const EOPNOTSUPP: u8 = RespHead::S_EOPNOTSUPP;

/// Each case violates its rule.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::RTC_REQUEST, || send(ALARM, REQUESTQ, &[0, 0x10, 0, 0, 0, 0, 0, 0], 0, None)),
    (rules::RTC_REQUEST, || send(ALARM, REQUESTQ, &[0, 0x10], 16, Some(EINVAL))),
    (rules::RTC_REQUEST, || send_request(0x1000, 0, 15, EINVAL)),
    (rules::RTC_REQUEST, || send_request(0x1004, 0, 8, EINVAL)),
    (rules::RTC_RESERVED, || send_request(0x9_1000, 0, 16, EINVAL)),
    (rules::RTC_RESERVED, || send_request(0x0001, 1 << 16, 16, EINVAL)),
    (rules::RTC_RESERVED, || send_request(0x1005, 2 << 16, 8, EINVAL)),
    (rules::RTC_COUNTER, || send_request(0x0002, 0xff << 16, 24, EOPNOTSUPP)),
    (rules::RTC_ALARM, || send(Features::empty(), REQUESTQ, &0x1003_u128.to_le_bytes(), 24, Some(EOPNOTSUPP))),
    (rules::RTC_ALARM, || send(ALARM, ALARMQ, &[], 15, None)),
    (rules::RTC_ALARM, || send(ALARM, ALARMQ, &[0], 16, None)),
];
