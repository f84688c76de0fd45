//! The real-time clock's driver, with its model and with scripted responses.

use std::time::Duration;

use virtq::rtc::{Alarm, ClockId, ClockType, Command, Counter, CrossTimestamp, Smearing};
use virtq::wire::rtc::{ALARM, ALARMQ, REQUESTQ};
use virtq::{DeviceType, Error, Features, Options, Rtc};
use virtq_emu::devices::Queues;
use virtq_emu::queue::Outcome;
use virtq_emu::{Device, Interface, Model, Personality, RtcDevice, Violation};
use virtq_tests::{Fixture, default_timeout, expire_after, for_each_model, missing_features};

pub const UTC: ClockId = ClockId(0);
const SMEARED: ClockId = ClockId(1);
pub const START: Duration = Duration::new(1_800_000_000, 123);
pub const SECOND: Duration = Duration::from_secs(1);

pub fn create_clocks() -> RtcDevice {
    RtcDevice::new()
        .with_clock(ClockType::UTC, START)
        .with_alarm()
        .with_smeared_clock(Smearing::UTC_SLS, START + SECOND)
        .with_counter(Counter::ARM_VCT, 50_000_000)
}

fn start_driver<D: Device>(fixture: &Fixture<D>) -> Rtc {
    Rtc::new(fixture.transport(), fixture.machine.platform()).unwrap()
}

fn call<T>(rtc: &mut Rtc, command: Command<T>) -> Result<T, Error> {
    rtc.call(command, default_timeout())
}

#[test]
fn reads_capabilities_times_and_cross_timestamps() {
    for_each_model(create_clocks, |fixture| {
        let rtc = &mut start_driver(fixture);
        assert_eq!(call(rtc, Command::count_clocks()), Ok(2));
        let capabilities =
            [UTC, SMEARED].map(|clock| call(rtc, Command::read_capabilities(clock)).unwrap());
        assert_eq!(
            capabilities.map(|clock| (clock.clock_type, clock.smearing, clock.has_alarm)),
            [
                (ClockType::UTC, Smearing::UNSPECIFIED, true),
                (ClockType::UTC_SMEARED, Smearing::UTC_SLS, false)
            ]
        );
        fixture.device.with(|host| host.advance(SECOND));
        assert_eq!(call(rtc, Command::read(SMEARED)), Ok(START + 2 * SECOND));
        assert_eq!(call(rtc, Command::read(ClockId(2))), Err(Error::NoClock(2)));

        assert_eq!(call(rtc, Command::supports_cross(UTC, Counter::ARM_VCT)), Ok(true));
        assert_eq!(call(rtc, Command::supports_cross(UTC, Counter::X86_TSC)), Ok(false));
        let expected = CrossTimestamp { time: START + SECOND, counter_cycles: 50_000_000 };
        assert_eq!(call(rtc, Command::read_cross(UTC, Counter::ARM_VCT)), Ok(expected));
        assert_eq!(call(rtc, Command::read_cross(UTC, Counter::X86_TSC)), Err(Error::Unsupported));
    });
}

#[test]
fn an_alarm_expires_once_each_time_that_the_clock_reaches_it() {
    for_each_model(create_clocks, |fixture| {
        let rtc = &mut start_driver(fixture);
        let mut alarms = rtc.take_alarms().unwrap();
        let mut count_alarms = || {
            fixture.settle();
            std::iter::from_fn(|| alarms.try_next_alarm().unwrap())
                .inspect(|&clock| assert_eq!(clock, UTC))
                .count()
        };
        let set_time = |time| fixture.device.with(|host| host.set_time(UTC, time));
        let time = START + SECOND;
        call(rtc, Command::set_alarm(UTC, time, true)).unwrap();
        assert_eq!(call(rtc, Command::read_alarm(UTC)), Ok(Alarm { time, is_enabled: true }));
        // More than the driver has buffers for.
        for _ in 0..6 {
            set_time(time - Duration::from_nanos(1));
            assert_eq!(count_alarms(), 0);
            set_time(time);
            assert_eq!(count_alarms(), 1);
            set_time(time + SECOND);
            assert_eq!(count_alarms(), 0);
        }
        set_time(START);
        call(rtc, Command::set_alarm_enabled(UTC, false)).unwrap();
        set_time(time);
        assert_eq!(count_alarms(), 0);
        assert_eq!(call(rtc, Command::read_alarm(UTC)), Ok(Alarm { time, is_enabled: false }));
        call(rtc, Command::set_alarm_enabled(UTC, true)).unwrap();
        assert_eq!(count_alarms(), 1);
        let errors = [
            call(rtc, Command::set_alarm(SMEARED, time, true)).unwrap_err(),
            call(rtc, Command::set_alarm_enabled(SMEARED, true)).unwrap_err(),
            call(rtc, Command::read_alarm(SMEARED)).unwrap_err(),
        ];
        assert!(errors[0].to_string().starts_with("clock 1 has no alarm"), "{}", errors[0]);
        assert_eq!(errors, [Error::NoAlarm(SMEARED.0); 3]);
    });
}

#[test]
fn an_expired_alarm_reaches_the_next_driver() {
    let fixture = Fixture::mmio(create_clocks());
    call(&mut start_driver(&fixture), Command::set_alarm(UTC, START + SECOND, true)).unwrap();
    fixture.device.with(|host| host.advance(SECOND));
    assert_eq!(
        start_driver(&fixture).take_alarms().unwrap().next_alarm(default_timeout()),
        Ok(UTC)
    );
}

#[test]
fn alarm_commands_need_the_feature() {
    let fixture = Fixture::mmio(create_clocks());
    let options = Options::new().without(ALARM);
    let rtc =
        &mut Rtc::with_options(fixture.transport(), fixture.machine.platform(), options).unwrap();
    assert!(rtc.take_alarms().is_none());
    assert_eq!(call(rtc, Command::read_alarm(UTC)), Err(missing_features(DeviceType::RTC, ALARM)));
    let message = call(rtc, Command::set_alarm(UTC, START, true)).unwrap_err().to_string();
    assert!(message.starts_with("required features ALARM are not offered"), "{message}");
    assert!(!call(rtc, Command::read_capabilities(UTC)).unwrap().has_alarm);
    fixture.device.assert_no_violations();
}

#[test]
fn tasks_and_sleeping_calls_wake_on_an_awkward_device() {
    for (seed, interface) in (0..8).zip(Interface::ALL.into_iter().cycle()) {
        let fixture = Fixture::new(
            create_clocks(),
            Model::new(interface).personality(Personality::awkward(seed)),
        );
        let mut rtc = start_driver(&fixture);
        fixture.route_interrupts(rtc.device());
        let mut alarms = rtc.take_alarms().unwrap();
        assert_eq!(rtc.call(Command::read(UTC), fixture.halt()), Ok(START));
        assert_eq!(fixture.block_on(rtc.call_async(Command::set_alarm(UTC, START, true))), Ok(()));
        assert_eq!(fixture.block_on(alarms.next_alarm_async()), Ok(UTC));
        fixture.device.assert_no_violations();
    }
}

#[test]
fn the_response_to_an_abandoned_command_is_discarded() {
    let fixture = Fixture::mmio(create_clocks());
    let rtc = &mut start_driver(&fixture);
    let advance = || {
        fixture.settle();
        fixture.device.with(|host| host.advance(SECOND));
    };
    assert_eq!(rtc.call(Command::read(UTC), expire_after(0)), Err(Error::TimedOut));
    advance();
    assert_eq!(rtc.try_call(Command::read(UTC)), Ok(None));
    advance();
    assert_eq!(rtc.try_call(Command::read(UTC)), Ok(Some(START + SECOND)));
    assert_eq!(rtc.try_call(Command::read(UTC)), Ok(None));
    advance();
    assert_eq!(call(rtc, Command::read(UTC)), Ok(START + 3 * SECOND));
    assert_eq!(rtc.try_call(Command::read(SMEARED)), Ok(None));
    advance();
    assert_eq!(rtc.try_call(Command::count_clocks()), Ok(None));
    advance();
    assert_eq!(rtc.try_call(Command::count_clocks()), Ok(Some(2)));
}

/// Records the last request, responds to each with `response`, and sends each of `notifications` once.
#[derive(Default)]
struct ScriptedRtc {
    request: Vec<u8>,
    response: Vec<u8>,
    notifications: Vec<Vec<u8>>,
}

impl Device for ScriptedRtc {
    fn device_type(&self) -> DeviceType {
        DeviceType(17)
    }

    fn features(&self) -> Features {
        Features::bit(0)
    }

    fn queue_count(&self) -> u16 {
        2
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(REQUESTQ, |chain| {
            self.request = vec![0; chain.reader.remaining() as usize];
            chain.reader.read(&mut self.request);
            chain.writer.write(&self.response);
            Ok(Outcome::Done)
        })?;
        queues.serve(ALARMQ, |chain| {
            let Some(notification) = self.notifications.pop() else { return Ok(Outcome::Later) };
            chain.writer.write(&notification);
            Ok(Outcome::Done)
        })
    }
}

fn encode_words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Each message is little-endian words of 8 bytes, with the standard's numbers.
#[test]
fn messages_have_the_standard_bytes() {
    #[track_caller]
    fn exchange<T>(command: Command<T>, request: &[u64], response: &[u64]) -> Result<T, Error> {
        let model = ScriptedRtc { response: encode_words(response), ..Default::default() };
        let fixture = Fixture::new(model, Model::new(Interface::LegacyMmio));
        let result = call(&mut start_driver(&fixture), command);
        assert_eq!(fixture.device.with(|host| host.request.clone()), encode_words(request));
        result
    }
    let (clock, time) = (ClockId(0x0102), Duration::from_nanos(0x0304_0506_0708));
    assert_eq!(exchange(Command::count_clocks(), &[0x1000], &[0, 0x0203]), Ok(0x0203));
    let found =
        exchange(Command::read_capabilities(clock), &[0x1001, 0x0102], &[0, 0x01_0103]).unwrap();
    assert_eq!(
        (found.clock_type, found.smearing, found.has_alarm),
        (ClockType::UTC_SMEARED, Smearing::NOON_LINEAR, true)
    );
    assert_eq!(exchange(Command::read(clock), &[1, 0x0102], &[0, 0x0304_0506_0708]), Ok(time));
    assert_eq!(
        exchange(Command::supports_cross(clock, Counter::X86_TSC), &[0x1002, 0x01_0102], &[0, 1]),
        Ok(true)
    );
    let found = exchange(
        Command::read_cross(clock, Counter::X86_TSC),
        &[2, 0x01_0102],
        &[0, 0x0304_0506_0708, 9],
    );
    assert_eq!(found, Ok(CrossTimestamp { time, counter_cycles: 9 }));
    let found = exchange(Command::read_alarm(clock), &[0x1003, 0x0102], &[0, 0x0304_0506_0708, 1]);
    assert_eq!(found, Ok(Alarm { time, is_enabled: true }));
    assert_eq!(
        exchange(
            Command::set_alarm(clock, time, true),
            &[0x1004, 0x0304_0506_0708, 0x01_0102],
            &[0]
        ),
        Ok(())
    );
    assert_eq!(
        exchange(
            Command::set_alarm(clock, Duration::MAX, false),
            &[0x1004, u64::MAX, 0x0102],
            &[0]
        ),
        Ok(())
    );
    assert_eq!(
        exchange(Command::set_alarm_enabled(clock, true), &[0x1005, 0x01_0102], &[0]),
        Ok(())
    );

    for (response, error) in [
        (&[][..], Error::BadReply),
        (&[0], Error::BadReply),
        (&[1, 0], Error::BadReply),
        (&[2], Error::Unsupported),
        (&[3], Error::NoClock(0x0102)),
        (&[4], Error::Io),
        (&[5, 7], Error::Io),
    ] {
        assert_eq!(exchange(Command::read(clock), &[1, 0x0102], response), Err(error));
    }
}

#[test]
fn an_invalid_notification_discards_only_itself() {
    let notifications = [&[0x2000, 0x0102][..], &[0x2001, 0], &[0x2000]].map(encode_words).into();
    let fixture = Fixture::mmio(ScriptedRtc { notifications, ..Default::default() });
    let mut alarms = start_driver(&fixture).take_alarms().unwrap();
    let results = [(); 3].map(|()| alarms.next_alarm(default_timeout()));
    assert_eq!(results, [Err(Error::BadReply), Err(Error::BadReply), Ok(ClockId(0x0102))]);
}
