//! The sound driver.

use std::pin::pin;

use virtq::sound::{ChannelPosition, Direction, Event, Format, JackInfo, Params, Sound, Stream};
use virtq::wire::snd::{CONTROLQ, PcmInfo, RXQ, S_OK};
use virtq::wire::{ByteOrder, Le32, Le64};
use virtq::{Buffer, DeviceType, Error, Features, Options, RequestError, SoundError};
use virtq_emu::devices::Queues;
use virtq_emu::faults::Quirk;
use virtq_emu::queue::Outcome;
use virtq_emu::{Device, Interface, Machine, Model, Personality, SoundDevice, Violation};
use virtq_tests::{
    Executor, Fixture, Task, TrackingPlatform, default_timeout, expire_after, for_each_model,
    random_bytes,
};

pub const PARAMS: Params =
    Params { format: Format::S16, rate: 48_000, channels: 2, period_len: 64, period_count: 3 };
const PERIOD_LEN: usize = PARAMS.period_len as usize;

fn open_sound<D: Device>(fixture: &Fixture<D>) -> Sound {
    let sound = Sound::new(fixture.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(sound.device());
    sound
}

fn open_stream(sound: &mut Sound, id: u32) -> Stream {
    sound.control.open(id, PARAMS, default_timeout()).unwrap()
}

fn create_period(stream: &Stream, byte: u8, len: usize) -> Buffer {
    let mut buffer = Buffer::new(stream.device().platform(), len).unwrap();
    buffer.fill(byte);
    buffer
}

fn poll_until_ready<D: Device, T>(
    fixture: &Fixture<D>,
    mut attempt: impl FnMut() -> Result<Option<T>, Error>,
) -> T {
    let mut step = |_| (attempt().unwrap(), fixture.device.step()).0;
    (0..1000).find_map(&mut step).expect("no result in 1000 steps")
}

fn create_two_outputs() -> SoundDevice {
    SoundDevice::from_streams([SoundDevice::default_stream(Direction::Output); 2])
}

#[test]
fn every_style_plays_and_captures_each_byte_in_order() {
    let frames = random_bytes(1, 4 * 301);
    let parts: Vec<_> = frames.chunks(301).collect();
    for_each_model(SoundDevice::new, |fixture| {
        let mut sound = open_sound(fixture);
        let mut speaker = fixture.block_on(sound.control.open_async(0, PARAMS)).unwrap();
        speaker.write_all(parts[0], default_timeout()).unwrap();
        speaker.write_all(parts[1], fixture.halt()).unwrap();
        fixture.block_on(speaker.write_all_async(parts[2])).unwrap();
        let mut rest = parts[3];
        while !rest.is_empty() {
            rest = &rest[poll_until_ready(fixture, || speaker.try_write(rest))..];
        }
        fixture.block_on(speaker.drain_async()).unwrap();
        assert!(fixture.device.with(|host| host.take_played(0)) == frames);

        let mut microphone = poll_until_ready(fixture, || sound.control.try_open(1, PARAMS));
        let mut captured = [[0; 301]; 4];
        fixture.device.with(|host| host.feed(1, &[&frames[..], &[0; PERIOD_LEN]].concat()));
        microphone.read_exact(&mut captured[0], default_timeout()).unwrap();
        microphone.read_exact(&mut captured[1], fixture.halt()).unwrap();
        fixture.block_on(microphone.read_exact_async(&mut captured[2])).unwrap();
        let mut len = 0;
        while len < 301 {
            len += poll_until_ready(fixture, || microphone.try_read(&mut captured[3][len..]));
        }
        assert!(captured.concat() == frames);
    });
}

#[test]
fn streams_jacks_and_channel_maps_are_described() {
    let jack = JackInfo {
        function_group: 7,
        default_config: 0x0101_4010,
        capabilities: 0x14,
        is_connected: false,
        can_remap: true,
    };
    let stream = PcmInfo {
        formats: Le64::new(1 << 5 | 1 << 19 | 1 << 60),
        rates: Le64::new(1 << 6 | 1 << 15 | 1 << 60),
        features: Le32::new(0),
        ..SoundDevice::default_stream(Direction::Input)
    };
    let positions = [ChannelPosition::FL, ChannelPosition::FR, ChannelPosition::LFE];
    let create_device = || {
        let device = SoundDevice::from_streams([stream]).with_jack(JackInfo::default());
        device.with_jack(jack).with_channel_map(Direction::Input, &positions)
    };
    for_each_model(create_device, |fixture| {
        let Sound { mut control, mut events } = open_sound(fixture);
        assert_eq!(
            [control.stream_count(), control.jack_count(), control.channel_map_count()],
            [1, 2, 1]
        );
        let info = control.stream_info(0, fixture.halt()).unwrap();
        assert_eq!(
            (info.direction(), info.channels(), info.reports_xruns()),
            (Direction::Input, 1..=8, false)
        );
        assert_eq!(Vec::from_iter(info.formats()), [Format::S16, Format::FLOAT]);
        assert_eq!(Vec::from_iter(info.rates()), [44_100, 24_000]);
        let map = fixture.block_on(control.channel_map_async(0)).unwrap();
        assert_eq!(
            (map.direction(), Vec::from_iter(map.positions())),
            (Direction::Input, positions.to_vec())
        );

        assert_eq!(control.jack_info(1, default_timeout()), Ok(jack));
        assert_eq!(control.remap_jack(0, 1, 2, default_timeout()), Err(Error::Unsupported));
        control.remap_jack(1, 3, 4, default_timeout()).unwrap();
        fixture.device.with(|host| host.set_jack_connected(1, true));
        assert_eq!(fixture.block_on(events.next_event_async()), Ok(Event::JackConnected(1)));
        let expected = JackInfo { default_config: 0x0101_4034, is_connected: true, ..jack };
        assert_eq!(poll_until_ready(fixture, || control.try_jack_info(1)), expected);
    });
}

#[test]
fn invalid_descriptions_are_errors() {
    let valid = SoundDevice::default_stream(Direction::Output);
    let streams = [
        PcmInfo { direction: 2, ..valid },
        PcmInfo { channels_min: 0, ..valid },
        PcmInfo { channels_min: 9, ..valid },
    ];
    let device = SoundDevice::from_streams(streams.into_iter().chain([valid; 100]));
    let fixture =
        Fixture::mmio(device.with_channel_map(Direction::Output, &[ChannelPosition::NA; 19]));
    let mut sound = open_sound(&fixture);
    for id in 0..3 {
        assert_eq!(sound.control.stream_info(id, default_timeout()), Err(Error::BadReply));
    }
    assert_eq!(sound.control.channel_map(0, default_timeout()), Err(Error::BadReply));
    assert_eq!((sound.control.stream_count(), open_stream(&mut sound, 62).id()), (63, 62));
}

#[test]
fn invalid_arguments_never_reach_the_device() {
    let fixture = Fixture::mmio(SoundDevice::new());
    let mut sound = open_sound(&fixture);
    let period_error = |max_len| SoundError::PeriodLength { frame_len: 4, max_len };
    for (id, params, expected) in [
        (2, PARAMS, SoundError::IdOutOfRange { id: 2, count: 2 }),
        (0, Params { rate: 12_000, ..PARAMS }, SoundError::UnsupportedParams(0)),
        (0, Params { rate: 7, ..PARAMS }, SoundError::UnsupportedParams(0)),
        (0, Params { channels: 0, ..PARAMS }, SoundError::UnsupportedParams(0)),
        (0, Params { format: Format(200), ..PARAMS }, SoundError::UnsupportedParams(0)),
        (0, Params { period_len: 0, ..PARAMS }, period_error(u32::MAX / 3)),
        (0, Params { period_len: 66, ..PARAMS }, period_error(u32::MAX / 3)),
        (0, Params { period_len: 1 << 31, ..PARAMS }, period_error(u32::MAX / 3)),
        (0, Params { period_count: 0, ..PARAMS }, SoundError::PeriodCount { max: 128 }),
        (0, Params { period_count: 129, ..PARAMS }, SoundError::PeriodCount { max: 128 }),
    ] {
        assert_eq!(sound.control.open(id, params, default_timeout()).unwrap_err(), expected.into());
    }
    let expected = SoundError::IdOutOfRange { id: 0, count: 0 };
    assert_eq!(sound.control.try_jack_info(0), Err(expected.into()));
    assert_eq!(fixture.device.with(|host| host.params(0)), None);

    let (mut speaker, mut microphone) = (open_stream(&mut sound, 0), open_stream(&mut sound, 1));
    assert_eq!(sound.control.try_open(0, PARAMS).unwrap_err(), SoundError::StreamInUse(0).into());
    assert_eq!(speaker.try_read(&mut [0]), Err(SoundError::WrongDirection.into()));
    assert_eq!(microphone.try_write(&[0]), Err(SoundError::WrongDirection.into()));
    assert_eq!(speaker.try_next_period().unwrap_err(), SoundError::NoPeriod.into());
    for len in [0, 6, PERIOD_LEN + 4] {
        let rejected = speaker.submit(create_period(&speaker, 0, len)).unwrap_err();
        assert_eq!((rejected.request.len(), rejected.error), (len, period_error(64).into()));
    }
    let rejected = microphone.submit(create_period(&microphone, 0, 60)).unwrap_err();
    assert_eq!(rejected.error, Error::BufferTooSmall { needed: PERIOD_LEN });

    let foreign = Buffer::new(&Machine::new().platform(), PERIOD_LEN).unwrap();
    assert_eq!(speaker.submit(foreign).unwrap_err().error, RequestError::PlatformMismatch.into());

    speaker.write_all(b"abcdef", default_timeout()).unwrap();
    assert_eq!(speaker.drain(default_timeout()), Err(period_error(64).into()));
    speaker.write_all(b"gh", default_timeout()).unwrap();
    speaker.drain(default_timeout()).unwrap();
    assert_eq!(fixture.device.with(|host| host.take_played(0)), b"abcdefgh");
    fixture.device.assert_no_violations();
}

#[test]
fn playback_starts_with_every_period_queued_and_reports_an_underrun() {
    let frames = random_bytes(2, 4 * PERIOD_LEN);
    for_each_model(
        || SoundDevice::new().with_manual_clock(),
        |fixture| {
            let mut sound = open_sound(fixture);
            let mut speaker = open_stream(&mut sound, 0);
            let params = fixture.device.with(|host| host.params(0)).unwrap();
            assert_eq!((params.buffer_bytes.get(), params.rate, params.format), (192, 7, 5));
            let (first, last) = frames.split_at(3 * PERIOD_LEN);
            speaker.write_all(first, default_timeout()).unwrap();
            fixture.settle();
            assert!(!fixture.device.with(|host| host.is_running(0)));

            assert_eq!(speaker.write(last, expire_after(200)), Err(Error::TimedOut));
            assert!(Task::default().poll(pin!(speaker.write_async(last))).is_pending());
            assert_eq!((speaker.queued_count(), sound.events.try_next_event()), (3, Ok(None)));
            fixture.device.with(|host| host.advance_clock(0, 64));
            assert_eq!(speaker.write(last, fixture.halt()), Ok(PERIOD_LEN));

            speaker.stop(fixture.halt()).unwrap();
            fixture.device.with(|host| host.advance_clock(0, 196));
            fixture.settle();
            assert_eq!(fixture.device.with(|host| host.take_played(0)), frames[..64]);
            fixture.block_on(speaker.start_async()).unwrap();
            assert_eq!(sound.events.next_event(fixture.halt()), Ok(Event::Xrun(0)));
            assert_eq!(fixture.device.with(|host| host.take_played(0)), frames[64..]);
        },
    );
}

#[test]
fn cancel_returns_every_buffer_and_the_stream_continues() {
    for_each_model(SoundDevice::new, |fixture| {
        let mut sound = open_sound(fixture);
        let (mut speaker, mut microphone) =
            (open_stream(&mut sound, 0), open_stream(&mut sound, 1));
        for byte in 1..=3 {
            speaker.submit(create_period(&speaker, byte, PERIOD_LEN)).unwrap();
            microphone.submit(create_period(&microphone, 0, 100)).unwrap();
        }
        assert_eq!(
            speaker.submit(create_period(&speaker, 0, 4)).unwrap_err().error,
            Error::QueueFull
        );
        speaker.cancel(fixture.halt()).unwrap();
        for byte in 1..=3 {
            assert_eq!(*speaker.pop().unwrap().unwrap().buffer, [byte; PERIOD_LEN]);
        }
        speaker.write_all(b"next", default_timeout()).unwrap();
        speaker.drain(default_timeout()).unwrap();
        assert_eq!(fixture.device.with(|host| host.take_played(0)), b"next");

        fixture.device.with(|host| host.feed(1, &[7; PERIOD_LEN + 60]));
        microphone.start(default_timeout()).unwrap();
        fixture.block_on(microphone.cancel_async()).unwrap();
        for len in [PERIOD_LEN, 60, 0] {
            let done = microphone.pop().unwrap().unwrap();
            assert_eq!((done.buffer.to_vec(), done.result), (vec![7; len], Ok(64)));
        }
    });
}

#[test]
fn a_period_that_follows_an_unfinished_cancel_waits_until_the_stream_is_prepared() {
    let fixture = Fixture::mmio(SoundDevice::new());
    let mut speaker = open_stream(&mut open_sound(&fixture), 0);
    speaker.write_all(&[1; PERIOD_LEN], default_timeout()).unwrap();
    while fixture.device.with(|host| host.is_prepared(0)) {
        assert_eq!(speaker.try_cancel(), Ok(None));
        fixture.settle();
    }
    assert_eq!(speaker.try_write(&[3; PERIOD_LEN]), Ok(Some(PERIOD_LEN)));
    fixture.settle();
    speaker.drain(default_timeout()).unwrap();
    assert_eq!(fixture.device.with(|host| host.take_played(0)), [3; PERIOD_LEN]);
    fixture.device.assert_no_violations();
}

#[test]
fn a_late_response_reaches_only_a_call_with_the_same_arguments() {
    let jacks = [1, 2].map(|function_group| JackInfo { function_group, ..JackInfo::default() });
    let fixture = Fixture::mmio(SoundDevice::new().with_jack(jacks[0]).with_jack(jacks[1]));
    let mut sound = open_sound(&fixture);
    assert_eq!(sound.control.try_jack_info(0), Ok(None));
    assert_eq!(sound.control.jack_info(1, default_timeout()), Ok(jacks[1]));
    // An open is abandoned after its first request, and after its second.
    for request_count in 1..=2 {
        for _ in 0..request_count {
            assert!(sound.control.try_open(0, Params { rate: 8000, ..PARAMS }).unwrap().is_none());
            fixture.settle();
        }
        let _speaker = open_stream(&mut sound, 0);
        assert_eq!(fixture.device.with(|host| host.params(0)).unwrap().rate, 7);
    }
    fixture.device.assert_no_violations();
}

#[test]
fn dropping_a_stream_releases_it_before_its_periods_are_freed() {
    for_each_model(
        || SoundDevice::new().with_manual_clock(),
        |fixture| {
            let platform = TrackingPlatform::new(&fixture.machine);
            let mut sound = Sound::new(fixture.transport(), platform.clone()).unwrap();
            for is_started in [false, true] {
                let (mut speaker, mut microphone) =
                    (open_stream(&mut sound, 0), open_stream(&mut sound, 1));
                speaker.write_all(&[1; 3 * PERIOD_LEN], default_timeout()).unwrap();
                assert_eq!(microphone.try_read(&mut [0]), Ok(None));
                if is_started {
                    speaker.start(default_timeout()).unwrap();
                }
                drop((speaker, microphone));
                let is_prepared = fixture.device.with(|host| [0, 1].map(|id| host.is_prepared(id)));
                assert_eq!(is_prepared, [false; 2]);
            }
            drop(sound);
            assert_eq!(platform.live_count(), 0);
        },
    );
}

#[test]
fn the_streams_of_one_direction_reserve_their_descriptors() {
    let fixture = Fixture::mmio(create_two_outputs());
    let options = Options::new().queue_size(16).without(Features::INDIRECT_DESC);
    let mut sound =
        Sound::with_options(fixture.transport(), fixture.machine.platform(), options).unwrap();
    let first = open_stream(&mut sound, 0);
    let error = sound.control.open(1, PARAMS, default_timeout()).unwrap_err();
    assert_eq!(error, SoundError::PeriodCount { max: 2 }.into());
    drop(first);
    assert_eq!(open_stream(&mut sound, 1).id(), 1);
}

/// Lets a personality complete periods in any order.
#[derive(Default)]
struct ScriptedDevice {
    model: SoundDevice,
    /// What to write to each of the next capture periods.
    responses: Vec<Vec<u8>>,
    /// Every control request succeeds, and no period completes.
    holds_periods: bool,
}

impl Device for ScriptedDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::SOUND
    }

    fn queue_count(&self) -> u16 {
        4
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        self.model.config(order)
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        if self.holds_periods {
            return queues.serve(CONTROLQ, |chain| {
                chain.writer.write(&S_OK.to_le_bytes());
                Ok(Outcome::Done)
            });
        }
        queues.serve(RXQ, |chain| {
            if self.responses.is_empty() {
                return Ok(Outcome::Later);
            }
            chain.writer.write(&self.responses.remove(0));
            Ok(Outcome::Done)
        })?;
        self.model.serve(queues)
    }
}

#[test]
fn each_stream_gets_its_own_periods_in_order_of_submission() {
    for seed in 0..20 {
        let model =
            Model::new(Interface::Mmio).personality(Personality::from(Quirk::Reorder).seed(seed));
        let fixture = Fixture::new(
            ScriptedDevice { model: create_two_outputs(), ..Default::default() },
            model,
        );
        let mut sound = open_sound(&fixture);
        let mut streams = [0, 1].map(|id| open_stream(&mut sound, id));
        streams.iter_mut().for_each(|stream| stream.start(default_timeout()).unwrap());
        for byte in 0..6 {
            let stream = &mut streams[usize::from(byte % 2)];
            stream.submit(create_period(stream, byte, 4)).unwrap();
        }
        for byte in [1, 3, 5, 0, 2, 4] {
            let done = streams[usize::from(byte % 2)].next_period(default_timeout()).unwrap();
            assert_eq!((&*done.buffer, done.result), (&[byte; 4][..], Ok(64)));
        }
    }
}

#[test]
fn an_invalid_capture_fails_one_read_and_an_empty_one_is_skipped() {
    let respond = |frames: &[u8], code: u8| [frames, &[code, 0x80, 0, 0, 0, 0, 0, 0]].concat();
    let failures = [
        (respond(b"1234", 1), SoundError::BadMessage.into()),
        (respond(&[9; PERIOD_LEN], 3), Error::Io),
        (respond(b"1234", 4), Error::BadReply),
        (respond(b"123", 0), Error::BadReply),
        (Vec::new(), Error::BadReply),
    ];
    let fixture = Fixture::mmio(ScriptedDevice::default());
    let params = Params { period_count: 1, ..PARAMS };
    let mut microphone = open_sound(&fixture).control.open(1, params, default_timeout()).unwrap();
    for (response, expected) in failures {
        let responses = [vec![response], vec![respond(b"", 0); 7], vec![respond(b"good", 0)]];
        fixture.device.with(|host| host.responses = responses.concat());
        let mut frames = *b"-----";
        assert_eq!(microphone.read(&mut frames, default_timeout()), Err(expected));
        assert_eq!(fixture.block_on(microphone.read_async(&mut frames)), Ok(4));
        assert_eq!(&frames, b"good-");
    }
}

#[test]
fn playback_and_capture_run_in_separate_tasks() {
    let frames = random_bytes(3, 20 * PERIOD_LEN);
    for_each_model(SoundDevice::new, |fixture| {
        let mut sound = open_sound(fixture);
        let (mut speaker, mut microphone) =
            (open_stream(&mut sound, 0), open_stream(&mut sound, 1));
        let mut captured = vec![0; frames.len()];
        let mut executor = Executor::new();
        executor.spawn(async {
            speaker.write_all_async(&frames).await.and(speaker.drain_async().await).unwrap()
        });
        executor.spawn(async { microphone.read_exact_async(&mut captured).await.unwrap() });
        // The loudspeaker feeds the microphone.
        for _ in 0..500 {
            executor.poll_woken();
            fixture.device.step();
            fixture.device.with(|host| {
                let played = host.take_played(0);
                host.feed(1, &played);
            });
        }
        assert_eq!(executor.pending_count(), 0);
        drop(executor);
        assert!(captured == frames);
    });
}

#[test]
fn a_period_that_completes_after_its_release_wakes_the_task_that_reopens_the_stream() {
    let fixture = Fixture::mmio(ScriptedDevice::default());
    let mut sound = open_sound(&fixture);
    let [mut speaker, mut microphone] = [0, 1].map(|id| open_stream(&mut sound, id));
    speaker.start(default_timeout()).and(microphone.start(default_timeout())).unwrap();
    fixture.device.with(|host| host.holds_periods = true);
    for stream in [&mut speaker, &mut microphone] {
        stream.submit(create_period(stream, 0, PERIOD_LEN)).unwrap();
        stream.kick();
    }
    drop(speaker);

    let (open_task, capture_task) = (Task::default(), Task::default());
    let mut open = pin!(sound.control.open_async(0, PARAMS));
    let mut capture = pin!(microphone.next_period_async());
    assert!(open_task.poll(open.as_mut()).is_pending());
    // The interrupt goes to the task that waited last, which then reaps the playback period.
    assert!(capture_task.poll(capture.as_mut()).is_pending());
    fixture.device.with(|host| host.holds_periods = false);
    fixture.settle();
    assert!(capture_task.is_woken() && !open_task.is_woken());
    assert!(capture_task.poll(capture.as_mut()).is_pending());
    assert!(open_task.is_woken());
}
