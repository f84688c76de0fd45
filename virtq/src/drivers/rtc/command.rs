//! Each request, and the decoding of its response.

use core::time::Duration;

use zerocopy::FromBytes;

use crate::Error;
use crate::drivers::support::copy;
use crate::wire::rtc::*;
use crate::wire::{Features, Le16, Le64, Wire};

/// The length of the longest request, and of the longest response.
pub(super) const MAX_MESSAGE_LEN: usize = 24;

/// What a clock counts, and whether it has an alarm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Its time standard.
    pub clock_type: ClockType,
    /// How it spreads out a leap second.
    pub smearing: Smearing,
    /// Whether the alarm commands work on it.
    pub has_alarm: bool,
}

/// A clock's reading and a hardware counter's value, at the same instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CrossTimestamp {
    /// The time since the clock's epoch.
    pub time: Duration,
    /// The value that the first CPU would have read from the counter.
    pub counter_cycles: u64,
}

/// The state of a clock's one alarm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Alarm {
    /// The clock reading at which it expires.
    pub time: Duration,
    /// Whether it is enabled. It stays enabled after it expires.
    pub is_enabled: bool,
}

/// A request's bytes, and what the driver needs to know to send it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Message {
    bytes: [u8; MAX_MESSAGE_LEN],
    len: u8,
    pub(super) response_len: u8,
    clock: ClockId,
    pub(super) required_features: Features,
}

impl Message {
    pub(super) fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }
}

/// A request to an [`Rtc`](super::Rtc), whose response is a `T`.
///
/// One that names a clock which the device lacks fails with [`Error::NoClock`]. An alarm command fails with
/// [`Error::MissingFeatures`] on a device with no alarms, and with [`Error::NoAlarm`] on a clock with none.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Command<T> {
    pub(super) message: Message,
    /// Decodes a successful response, given the negotiated features. It is `None` if that is too short.
    decode: fn(&[u8], Features) -> Option<T>,
}

impl<T> Command<T> {
    fn new<R: Wire>(
        request: impl Wire,
        clock: ClockId,
        decode: fn(&[u8], Features) -> Option<T>,
    ) -> Self {
        let mut bytes = [0; MAX_MESSAGE_LEN];
        let (len, response_len) =
            (copy(&mut bytes, request.as_bytes()) as u8, size_of::<R>() as u8);
        Self {
            message: Message {
                bytes,
                len,
                response_len,
                clock,
                required_features: Features::empty(),
            },
            decode,
        }
    }

    fn require_alarm(mut self) -> Self {
        self.message.required_features = ALARM;
        self
    }

    pub(super) fn decode_response(&self, response: &[u8], features: Features) -> Result<T, Error> {
        match response.first().copied() {
            Some(RespHead::S_OK) => (self.decode)(response, features).ok_or(Error::BadReply),
            Some(RespHead::S_EOPNOTSUPP) if self.message.required_features == ALARM => {
                Err(Error::NoAlarm(self.message.clock.0))
            }
            Some(RespHead::S_EOPNOTSUPP) => Err(Error::Unsupported),
            Some(RespHead::S_ENODEV) => Err(Error::NoClock(self.message.clock.0)),
            Some(RespHead::S_EINVAL | RespHead::S_EIO) => Err(Error::Io),
            _ => Err(Error::BadReply),
        }
    }
}

impl Command<u16> {
    /// Reads the number of clocks.
    pub fn count_clocks() -> Self {
        Self::new::<RespCfg>(Head::new(Head::REQ_CFG), ClockId(0), |bytes, _| {
            Some(RespCfg::read_from_bytes(bytes).ok()?.num_clocks.get())
        })
    }
}

impl Command<Capabilities> {
    /// Reads what `clock` counts.
    pub fn read_capabilities(clock: ClockId) -> Self {
        Self::new::<RespClockCap>(
            ClockMessage::new(Head::REQ_CLOCK_CAP, clock),
            clock,
            |bytes, features| {
                let response = RespClockCap::read_from_bytes(bytes).ok()?;
                Some(Capabilities {
                    clock_type: ClockType(response.type_),
                    smearing: Smearing(response.leap_second_smearing),
                    has_alarm: features.contains(ALARM) && response.flags & FLAG_ALARM_CAP != 0,
                })
            },
        )
    }
}

impl Command<Duration> {
    /// Reads the time since `clock`'s epoch.
    pub fn read(clock: ClockId) -> Self {
        Self::new::<RespRead>(ClockMessage::new(Head::REQ_READ, clock), clock, |bytes, _| {
            Some(Duration::from_nanos(RespRead::read_from_bytes(bytes).ok()?.clock_reading.get()))
        })
    }
}

impl Command<bool> {
    /// Reads whether [`read_cross`](Command::read_cross) works on `clock` and `counter`.
    pub fn supports_cross(clock: ClockId, counter: Counter) -> Self {
        Self::new::<RespCrossCap>(
            encode_cross(Head::REQ_CROSS_CAP, clock, counter),
            clock,
            |bytes, _| Some(RespCrossCap::read_from_bytes(bytes).ok()?.flags & FLAG_CROSS_CAP != 0),
        )
    }
}

impl Command<CrossTimestamp> {
    /// Reads `clock` and `counter` together, so that the request's latency does not affect the result.
    pub fn read_cross(clock: ClockId, counter: Counter) -> Self {
        Self::new::<RespReadCross>(
            encode_cross(Head::REQ_READ_CROSS, clock, counter),
            clock,
            |bytes, _| {
                let response = RespReadCross::read_from_bytes(bytes).ok()?;
                let time = Duration::from_nanos(response.clock_reading.get());
                Some(CrossTimestamp { time, counter_cycles: response.counter_cycles.get() })
            },
        )
    }
}

impl Command<Alarm> {
    /// Reads `clock`'s alarm.
    pub fn read_alarm(clock: ClockId) -> Self {
        Self::new::<RespReadAlarm>(
            ClockMessage::new(Head::REQ_READ_ALARM, clock),
            clock,
            |bytes, _| {
                let response = RespReadAlarm::read_from_bytes(bytes).ok()?;
                let time = Duration::from_nanos(response.alarm_time.get());
                Some(Alarm { time, is_enabled: response.flags & FLAG_ALARM_ENABLED != 0 })
            },
        )
        .require_alarm()
    }
}

impl Command<()> {
    /// Sets `clock`'s alarm to `time`, which saturates at 2^64 - 1 ns. An enabled alarm that is not in the
    /// future expires at once.
    pub fn set_alarm(clock: ClockId, time: Duration, is_enabled: bool) -> Self {
        let request = ReqSetAlarm {
            head: Head::new(Head::REQ_SET_ALARM),
            alarm_time: Le64::new(time.as_nanos().try_into().unwrap_or(u64::MAX)),
            clock_id: Le16::new(clock.0),
            flags: u8::from(is_enabled) * FLAG_ALARM_ENABLED,
            reserved: [0; 5],
        };
        Self::new::<RespHead>(request, clock, |_, _| Some(())).require_alarm()
    }

    /// Enables or disables `clock`'s alarm, and keeps its time.
    pub fn set_alarm_enabled(clock: ClockId, is_enabled: bool) -> Self {
        let request = ReqSetAlarmEnabled {
            head: Head::new(Head::REQ_SET_ALARM_ENABLED),
            clock_id: Le16::new(clock.0),
            flags: u8::from(is_enabled) * FLAG_ALARM_ENABLED,
            reserved: [0; 5],
        };
        Self::new::<RespHead>(request, clock, |_, _| Some(())).require_alarm()
    }
}

fn encode_cross(msg_type: u16, clock: ClockId, counter: Counter) -> ReqCross {
    ReqCross {
        head: Head::new(msg_type),
        clock_id: Le16::new(clock.0),
        hw_counter: counter.0,
        reserved: [0; 5],
    }
}
