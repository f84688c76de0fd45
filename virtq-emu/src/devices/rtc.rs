//! A real-time clock (§5.23).

use std::time::Duration;

use virtq::wire::rtc::*;
use virtq::wire::{DeviceType, Features, Le16, Le64, QueueIndex, Wire};
use zerocopy::IntoBytes;

use super::{Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation};

/// Clocks that stand still until a test moves them. Alarms survive a reset.
///
/// ```
/// use std::time::Duration;
/// use virtq::rtc::{ClockId, ClockType, Command, Counter};
/// use virtq::{Rtc, Spin};
/// use virtq_emu::{Machine, RtcDevice};
///
/// let machine = Machine::new();
/// let model = RtcDevice::new().with_clock(ClockType::MONOTONIC, Duration::ZERO);
/// let device = machine.attach_mmio(model.with_counter(Counter::X86_TSC, 2_000_000_000));
/// let mut rtc = Rtc::new(device.transport(), machine.platform())?;
/// device.with(|host| host.advance(Duration::from_nanos(5)));
/// let timestamp = rtc.call(Command::read_cross(ClockId(0), Counter::X86_TSC), Spin)?;
/// assert_eq!((timestamp.time.as_nanos(), timestamp.counter_cycles), (5, 10));
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct RtcDevice {
    clocks: Vec<Clock>,
    /// The hardware counter for cross-timestamps, and its frequency in hertz.
    counter: Option<(Counter, u64)>,
    /// The nanoseconds that the counter has run for.
    elapsed: u64,
}

#[derive(Debug)]
struct Clock {
    clock_type: ClockType,
    smearing: Smearing,
    /// In nanoseconds.
    time: u64,
    alarm: Option<Alarm>,
}

#[derive(Debug, Default)]
struct Alarm {
    time: u64,
    is_enabled: bool,
    /// It has expired, and the driver has not been notified.
    is_pending: bool,
}

impl Clock {
    fn set_time(&mut self, time: u64) {
        if let Some(alarm) = &mut self.alarm {
            // A step back before the alarm time makes an expiration obsolete.
            let is_new = alarm.is_enabled && self.time < alarm.time;
            alarm.is_pending = (alarm.is_pending || is_new) && alarm.time <= time;
        }
        self.time = time;
    }

    /// Expires the alarm if it is enabled and not in the future, and otherwise withdraws its notification.
    fn restart_alarm(&mut self) {
        if let Some(alarm) = &mut self.alarm {
            alarm.is_pending = alarm.is_enabled && alarm.time <= self.time;
        }
    }
}

impl RtcDevice {
    /// A device with no clock.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a clock that reads `time`, whose id is the number of earlier ones.
    #[must_use]
    pub fn with_clock(mut self, clock_type: ClockType, time: Duration) -> Self {
        let smearing = Smearing::UNSPECIFIED;
        self.clocks.push(Clock { clock_type, smearing, time: to_nanos(time), alarm: None });
        self
    }

    /// Adds a [`ClockType::UTC_SMEARED`] clock that reports `smearing`.
    #[must_use]
    pub fn with_smeared_clock(mut self, smearing: Smearing, time: Duration) -> Self {
        let clock_type = ClockType::UTC_SMEARED;
        self.clocks.push(Clock { clock_type, smearing, time: to_nanos(time), alarm: None });
        self
    }

    /// Gives an alarm to the clock that was added last.
    ///
    /// # Panics
    ///
    /// If there is no clock.
    #[must_use]
    #[track_caller]
    pub fn with_alarm(mut self) -> Self {
        self.clocks.last_mut().expect("call `with_clock` first").alarm = Some(Alarm::default());
        self
    }

    /// Supports cross-timestamps with `counter`, which starts at 0 and runs at `frequency` hertz.
    #[must_use]
    pub fn with_counter(mut self, counter: Counter, frequency: u64) -> Self {
        self.counter = Some((counter, frequency));
        self
    }

    /// Advances every clock and the counter, and expires the alarms that are then due.
    pub fn advance(&mut self, duration: Duration) {
        let nanos = to_nanos(duration);
        self.elapsed = self.elapsed.saturating_add(nanos);
        self.clocks.iter_mut().for_each(|clock| clock.set_time(clock.time.saturating_add(nanos)));
    }

    /// Steps one clock to `time`, forwards or backwards.
    ///
    /// # Panics
    ///
    /// If there is no such clock.
    #[track_caller]
    pub fn set_time(&mut self, clock: ClockId, time: Duration) {
        self.clocks[usize::from(clock.0)].set_time(to_nanos(time));
    }

    fn get_clock(&mut self, id: Le16) -> Result<&mut Clock, u8> {
        self.clocks.get_mut(usize::from(id.get())).ok_or(RespHead::S_ENODEV)
    }

    /// Writes the response to a request, or returns the status of a failure.
    fn handle_request(&mut self, request: &mut Request<'_, '_>) -> Result<(), u8> {
        let Head { msg_type, reserved } = request.decode::<Head, RespHead>()?;
        request.check_reserved(&reserved)?;
        let head = RespHead::default();
        match msg_type.get() {
            Head::REQ_CFG => {
                request.decode::<Head, RespCfg>()?;
                let num_clocks = Le16::new(self.clocks.len().try_into().unwrap_or(u16::MAX));
                request.respond(RespCfg { num_clocks, ..Default::default() })
            }
            Head::REQ_CLOCK_CAP => {
                let clock = self.get_clock(request.decode_clock::<RespClockCap>()?)?;
                let flags = u8::from(request.has_alarms && clock.alarm.is_some()) * FLAG_ALARM_CAP;
                let (type_, leap_second_smearing) = (clock.clock_type.0, clock.smearing.0);
                request.respond(RespClockCap {
                    type_,
                    leap_second_smearing,
                    flags,
                    ..Default::default()
                })
            }
            Head::REQ_READ => {
                let clock_reading =
                    Le64::new(self.get_clock(request.decode_clock::<RespRead>()?)?.time);
                request.respond(RespRead { head, clock_reading })
            }
            Head::REQ_CROSS_CAP => {
                let (_, cycles) = self.read_cross::<RespCrossCap>(request)?;
                let flags = u8::from(cycles.is_some()) * FLAG_CROSS_CAP;
                request.respond(RespCrossCap { flags, ..Default::default() })
            }
            Head::REQ_READ_CROSS => {
                let (time, cycles) = self.read_cross::<RespReadCross>(request)?;
                let counter_cycles = Le64::new(cycles.ok_or(RespHead::S_EOPNOTSUPP)?);
                request.respond(RespReadCross {
                    head,
                    clock_reading: Le64::new(time),
                    counter_cycles,
                })
            }
            Head::REQ_READ_ALARM..=Head::REQ_SET_ALARM_ENABLED if !request.has_alarms => {
                let message = format!("msg_type {:#x} is sent without ALARM", msg_type.get());
                request.chain.note(Violation::new(rules::RTC_ALARM, message));
                Err(RespHead::S_EOPNOTSUPP)
            }
            Head::REQ_READ_ALARM => {
                let clock = self.get_clock(request.decode_clock::<RespReadAlarm>()?)?;
                let alarm = clock.alarm.as_ref().ok_or(RespHead::S_EOPNOTSUPP)?;
                let flags = u8::from(alarm.is_enabled) * FLAG_ALARM_ENABLED;
                request.respond(RespReadAlarm {
                    alarm_time: Le64::new(alarm.time),
                    flags,
                    ..Default::default()
                })
            }
            Head::REQ_SET_ALARM => {
                let message = request.decode::<ReqSetAlarm, RespHead>()?;
                request.check_reserved(&message.reserved)?;
                self.set_alarm(
                    request,
                    message.clock_id,
                    Some(message.alarm_time.get()),
                    message.flags,
                )
            }
            Head::REQ_SET_ALARM_ENABLED => {
                let message = request.decode::<ReqSetAlarmEnabled, RespHead>()?;
                request.check_reserved(&message.reserved)?;
                self.set_alarm(request, message.clock_id, None, message.flags)
            }
            _ => Err(RespHead::S_EOPNOTSUPP),
        }
    }

    /// Returns the requested clock's time, and the requested counter's value if the device has it.
    fn read_cross<R>(&mut self, request: &mut Request<'_, '_>) -> Result<(u64, Option<u64>), u8> {
        let ReqCross { clock_id, hw_counter, reserved, .. } = request.decode::<ReqCross, R>()?;
        let time = self.get_clock(clock_id)?.time;
        request.check_reserved(&reserved)?;
        if !matches!(
            Counter(hw_counter),
            Counter::ARM_VCT | Counter::X86_TSC | Counter(0xf0..=0xfe)
        ) {
            let message = format!("hw_counter {hw_counter:#x} is not defined");
            request.chain.note(Violation::new(rules::RTC_COUNTER, message));
            return Err(RespHead::S_EOPNOTSUPP);
        }
        let counter = self.counter.filter(|(counter, _)| counter.0 == hw_counter);
        let to_cycles =
            |frequency| u128::from(self.elapsed) * u128::from(frequency) / 1_000_000_000;
        Ok((time, counter.map(|(_, frequency)| to_cycles(frequency) as u64)))
    }

    fn set_alarm(
        &mut self,
        request: &mut Request<'_, '_>,
        id: Le16,
        time: Option<u64>,
        flags: u8,
    ) -> Result<(), u8> {
        let clock = self.get_clock(id)?;
        let alarm = clock.alarm.as_mut().ok_or(RespHead::S_EOPNOTSUPP)?;
        request.check_reserved(&[flags & !FLAG_ALARM_ENABLED])?;
        (alarm.time, alarm.is_enabled) = (time.unwrap_or(alarm.time), flags != 0);
        clock.restart_alarm();
        request.respond(RespHead::default())
    }

    fn notify_alarm(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if readable != 0 || writable < size_of::<ClockMessage>() as u64 {
            let message =
                format!("an alarmq buffer has {readable} readable and {writable} writable bytes");
            return Err(Violation::new(rules::RTC_ALARM, message));
        }
        for (id, clock) in (0..=u16::MAX).zip(&mut self.clocks) {
            if clock.alarm.as_mut().is_some_and(|alarm| std::mem::take(&mut alarm.is_pending)) {
                chain.writer.write(ClockMessage::new(Head::NOTIF_ALARM, ClockId(id)).as_bytes());
                return Ok(Outcome::Done);
            }
        }
        Ok(Outcome::Later)
    }
}

/// A chain of the request queue. Each error is a status.
struct Request<'a, 'b> {
    chain: &'a mut Chain<'b>,
    bytes: &'a [u8],
    /// Whether [`ALARM`] was negotiated.
    has_alarms: bool,
}

impl Request<'_, '_> {
    /// Decodes the request as an `M`, and checks that a response of type `R` fits.
    fn decode<M: Wire, R>(&mut self) -> Result<M, u8> {
        let (writable, response_len) = (self.chain.writer.remaining(), size_of::<R>());
        let message = match M::read_from_prefix(self.bytes) {
            Ok((request, _)) if writable >= response_len as u64 => return Ok(request),
            Ok(_) => {
                format!("a response of {response_len} bytes does not fit {writable} writable bytes")
            }
            Err(_) => {
                format!("a request has {} of {} readable bytes", self.bytes.len(), size_of::<M>())
            }
        };
        self.chain.note(Violation::new(rules::RTC_REQUEST, message));
        Err(RespHead::S_EINVAL)
    }

    fn decode_clock<R>(&mut self) -> Result<Le16, u8> {
        let message = self.decode::<ClockMessage, R>()?;
        self.check_reserved(&message.reserved).and(Ok(message.clock_id))
    }

    fn check_reserved(&mut self, reserved: &[u8]) -> Result<(), u8> {
        if reserved.iter().all(|&byte| byte == 0) {
            return Ok(());
        }
        let message =
            format!("a reserved field, or the undefined part of flags, holds {reserved:02x?}");
        self.chain.note(
            Violation::new(rules::RTC_RESERVED, message)
                .with_hint("zero a request before filling it in"),
        );
        Err(RespHead::S_EINVAL)
    }

    fn respond(&mut self, response: impl Wire) -> Result<(), u8> {
        self.chain.writer.write(response.as_bytes());
        Ok(())
    }
}

fn to_nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Device for RtcDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::RTC
    }

    fn features(&self) -> Features {
        if self.clocks.iter().any(|clock| clock.alarm.is_some()) {
            ALARM
        } else {
            Features::empty()
        }
    }

    fn queue_count(&self) -> u16 {
        1 + u16::from(self.features() == ALARM)
    }

    /// Reads of one clock complete in order.
    fn is_stream(&self, queue: QueueIndex) -> bool {
        queue == REQUESTQ
    }

    fn reset(&mut self) {
        self.clocks.iter_mut().for_each(Clock::restart_alarm);
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let has_alarms = queues.features().contains(ALARM);
        queues.serve(REQUESTQ, |chain| {
            if chain.writer.remaining() == 0 {
                return Err(Violation::new(
                    rules::RTC_REQUEST,
                    "a request has no writable byte for its status",
                ));
            }
            let mut bytes = [0; size_of::<ReqSetAlarm>()];
            let len = chain.reader.read(&mut bytes);
            if let Err(status) =
                self.handle_request(&mut Request { chain, bytes: &bytes[..len], has_alarms })
            {
                chain.writer.write(RespHead { status, reserved: [0; 7] }.as_bytes());
            }
            Ok(Outcome::Done)
        })?;
        if has_alarms { queues.serve(ALARMQ, |chain| self.notify_alarm(chain)) } else { Ok(()) }
    }
}
