//! The sound driver and the sound device.

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::sound::{ChannelPosition, Direction, Event, Format, JackInfo, Params, Sound, Stream};
use virtq::wire::snd;
use virtq::{Buffer, Error, Options, Platform, SoundError, Transport};
use virtq_emu::SoundDevice;
use virtq_emu::fuzz::{FuzzInput, ServedRequest};

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

/// The device captures only this byte, and the driver plays only the other.
const CAPTURED_BYTE: u8 = 0x5a;
const PLAYED_BYTE: u8 = 0xa5;
const PERIOD_LEN: usize = 8;
const JACK: JackInfo = JackInfo {
    function_group: 1,
    default_config: 0,
    capabilities: 2,
    is_connected: true,
    can_remap: true,
};

#[derive(Arbitrary, Clone, Copy)]
pub struct SoundTarget;

#[derive(Arbitrary)]
enum Operation {
    Transfer,
    TransferAsync,
    Submit,
    Pop,
    Drain,
    Start,
    StopAsync,
    Cancel,
    Close,
    JackInfo,
    RemapAsync,
    ChannelMap,
    NextEvent,
}

impl DeviceTarget for SoundTarget {
    type Model = SoundDevice;
    type Driver = Sound;

    fn new_model(self) -> SoundDevice {
        SoundDevice::new()
            .with_jack(JACK)
            .with_channel_map(Direction::Output, &[ChannelPosition::MONO])
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Sound, Error> {
        Sound::with_options(transport, platform, options)
    }

    fn get_device(sound: &Sound) -> &Device {
        sound.device()
    }

    fn run_operations(
        self,
        Sound { mut control, mut events }: Sound,
        context: &DriverContext<'_, SoundDevice>,
        input: &mut FuzzInput<'_>,
    ) {
        context.expect(control.stream_count() == 2, "the stream count is not the device's");
        let mut streams = [None, None];
        while let Some((operation, is_capture)) = input.next_operation::<(_, bool)>() {
            let slot = &mut streams[usize::from(is_capture)];
            let result = match (operation, &mut *slot) {
                (Operation::JackInfo, _) => control
                    .jack_info(0, context.timeout())
                    .map(|jack| context.expect(jack == JACK, "the jack is not the device's")),
                (Operation::RemapAsync, _) => {
                    context.poll_once(control.remap_jack_async(0, 0, 0)).map(drop)
                }
                (Operation::ChannelMap, _) => {
                    control.channel_map(0, context.timeout()).map(|map| {
                        context.expect(
                            map.positions().eq([ChannelPosition::MONO]),
                            "the map is not the device's",
                        );
                    })
                }
                (Operation::NextEvent, _) => {
                    context.device.with(|device| device.model.inject(Event::Xrun(1)));
                    let event = events.next_event(context.timeout());
                    event.map(|event| {
                        context.expect(event == Event::Xrun(1), "the event is not the device's")
                    })
                }
                (Operation::Close, _) => {
                    *slot = None;
                    Ok(())
                }
                (operation, Some(stream)) => use_stream(operation, stream, context, input),
                (_, None) => {
                    let (period_len, period_count) = (PERIOD_LEN as u32, input.choose(&[1, 2, 3]));
                    let params = Params {
                        format: Format::U8,
                        rate: 8000,
                        channels: 1,
                        period_len,
                        period_count,
                    };
                    control
                        .open(is_capture.into(), params, context.timeout())
                        .map(|stream| *slot = Some(stream))
                }
            };
            // The queue may be too small for the period count, and `submit` may exceed that.
            if !matches!(
                result,
                Err(Error::QueueFull | Error::Sound(SoundError::PeriodCount { .. }))
            ) {
                context.check(result);
            }
        }
        let played = context.device.with(|device| device.model.take_played(0));
        context.expect(played.iter().all(|&byte| byte == PLAYED_BYTE), "other bytes were played");
    }

    /// Each request for both streams, and a period for each.
    fn sample_requests(self) -> Vec<Vec<u8>> {
        let mut samples = vec![
            vec![snd::R_JACK_INFO, 0, 1, 24],
            vec![snd::R_JACK_REMAP, 0, 1, 2],
            vec![snd::R_PCM_INFO, 0, 2, 32],
            vec![snd::R_CHMAP_INFO, 0, 1, 24],
            vec![0, 7, 7],
            vec![1],
        ];
        for id in 0..2 {
            samples.push(vec![snd::R_PCM_SET_PARAMS, id, 64, 16, 0, 0x07_05_02]);
            samples.extend((snd::R_PCM_PREPARE..=snd::R_PCM_STOP).map(|code| vec![code, id]));
        }
        samples
            .iter()
            .map(|words| words.iter().flat_map(|word| word.to_le_bytes()).collect())
            .collect()
    }

    fn request_checker() -> impl FnMut(ServedRequest<'_, SoundDevice>) {
        |served| {
            if served.queue == snd::CONTROLQ {
                assert!(
                    matches!(served.response, [0..=3, 0x80, 0, 0, ..]),
                    "no status in {served:?}"
                );
            }
        }
    }
}

fn use_stream(
    operation: Operation,
    stream: &mut Stream,
    context: &DriverContext<'_, SoundDevice>,
    input: &mut FuzzInput<'_>,
) -> Result<(), Error> {
    let is_capture = stream.id() == 1;
    let check_captured = |bytes: &[u8]| {
        context
            .expect(bytes.iter().all(|&byte| byte == CAPTURED_BYTE), "other bytes were captured");
    };
    let frames = &mut [PLAYED_BYTE; 3 * PERIOD_LEN][..=input.choose_index(3 * PERIOD_LEN)];
    context.device.with(|device| device.model.feed(1, &[CAPTURED_BYTE; 4 * PERIOD_LEN]));
    match operation {
        Operation::Transfer if is_capture => {
            stream.read_exact(frames, context.timeout()).map(|()| check_captured(frames))
        }
        Operation::Transfer => stream.write_all(frames, context.timeout()),
        Operation::TransferAsync if is_capture => context
            .poll_once(stream.read_async(frames))
            .map(|len| check_captured(&frames[..len.unwrap_or(0)])),
        Operation::TransferAsync => context.poll_once(stream.write_all_async(frames)).map(drop),
        Operation::Submit => {
            let mut buffer = Buffer::new(stream.device().platform(), PERIOD_LEN)?;
            buffer.fill(PLAYED_BYTE);
            Ok(stream.submit(buffer)?)
        }
        Operation::Pop => stream.pop()?.map_or(Ok(()), |done| {
            assert!(done.buffer.len() <= PERIOD_LEN, "a period has {} bytes", done.buffer.len());
            done.result.map(|_| check_captured(if is_capture { &done.buffer } else { &[] }))
        }),
        Operation::Drain if !is_capture => stream.drain(context.timeout()),
        Operation::StopAsync => context.poll_once(stream.stop_async()).map(drop),
        Operation::Cancel => stream.cancel(context.timeout()),
        _ => stream.start(context.timeout()),
    }
}
