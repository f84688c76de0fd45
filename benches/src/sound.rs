//! Whole sound drivers, virtq's and that of `virtio-drivers`, playing periods of 4 KiB to the null device.

use std::hint::black_box;
use std::time::Instant;

use virtio_drivers::device::sound::{PcmFeatures, PcmFormat, PcmRate, VirtIOSound};
use virtq::sound::{Format, Params, Sound, Stream};
use virtq::wire::snd::TXQ;
use virtq::{Buffer, DeviceType, Spin};
use virtq_timing::Run;

use crate::drivers::{Identity, peer_name, with_ram};
use crate::null_device::NullDevice;
use crate::ram::Ram;
use crate::row::Row;

const PERIOD_LEN: usize = 4096;

/// The periods in flight in the `full` row. The peer's `pcm_xfer` has at most 10.
const DEPTH: usize = 8;

/// The name of the peer's non-blocking calls, which copy each period.
const PEER_NON_BLOCKING: &str = "virtio-drivers, pcm_xfer_nb";

pub fn rows() -> Vec<Row> {
    let zero_copy = |name, depth| {
        Row::new(name, 2.0, move || {
            vec![
                ("virtq", submit_periods(depth)),
                (peer_name(false), transfer_blocking(depth, false)),
                (PEER_NON_BLOCKING, transfer_non_blocking(depth)),
            ]
        })
    };
    let copy = Row::new("sound/play/4k/copy", 2.0, || {
        vec![
            ("virtq", write_periods()),
            (peer_name(true), transfer_blocking(1, true)),
            (PEER_NON_BLOCKING, transfer_non_blocking(1)),
        ]
    });
    vec![zero_copy("sound/play/4k/single", 1), zero_copy("sound/play/4k/full", DEPTH), copy]
}

/// Times calls of `play`, each of which plays `depth` periods. The device completes them within the kick.
fn time_calls(device: NullDevice, depth: usize, mut play: impl FnMut() + 'static) -> Run {
    Box::new(move |period_count| {
        let (completed_before, start) = (device.completed_count(TXQ.0.into()), Instant::now());
        (0..period_count / depth).for_each(|_| play());
        let elapsed = start.elapsed();
        let completed = device.completed_count(TXQ.0.into()).wrapping_sub(completed_before);
        assert_eq!(completed, period_count as u16);
        elapsed
    })
}

fn open_ours(ram: &Ram) -> (NullDevice, Stream) {
    let device = NullDevice::new(DeviceType::SOUND, true);
    let (period_len, period_count) = (PERIOD_LEN as u32, DEPTH as u16);
    let params =
        Params { format: Format::S16, rate: 48_000, channels: 2, period_len, period_count };
    let mut sound = Sound::new(device.clone(), ram.clone()).unwrap();
    let mut stream = sound.control.open(0, params, Spin).unwrap();
    stream.start(Spin).unwrap();
    (device, stream)
}

fn submit_periods(depth: usize) -> Run {
    let ram = Ram::new(1);
    let (device, mut stream) = open_ours(&ram);
    // The oldest buffer is submitted again, as in a kernel's handler.
    (0..depth).for_each(|_| stream.submit(Buffer::new(&ram, PERIOD_LEN).unwrap()).unwrap());
    time_calls(device, depth, move || {
        stream.kick();
        for _ in 0..depth {
            let done = stream.pop().unwrap().unwrap();
            done.result.unwrap();
            stream.submit(done.buffer).unwrap();
        }
    })
}

fn write_periods() -> Run {
    let ram = Ram::new(1);
    let ((device, mut stream), mut frames) = (open_ours(&ram), ram.take_pages(PERIOD_LEN));
    time_calls(device, 1, move || stream.write_all(black_box(frames.as_mut_slice()), Spin).unwrap())
}

fn open_peer(ram: &Ram) -> (NullDevice, VirtIOSound<Identity, NullDevice>) {
    let device = NullDevice::new(DeviceType::SOUND, true);
    let mut sound = with_ram(ram, || VirtIOSound::new(device.clone())).unwrap();
    let (period_len, features) = (PERIOD_LEN as u32, PcmFeatures::empty());
    let buffer_len = DEPTH as u32 * period_len;
    sound
        .pcm_set_params(0, buffer_len, period_len, features, 2, PcmFormat::S16, PcmRate::Rate48000)
        .unwrap();
    sound.pcm_prepare(0).and(sound.pcm_start(0)).unwrap();
    (device, sound)
}

/// `pcm_xfer` gives the device the caller's own slice, or in a `copy` row a staging buffer.
fn transfer_blocking(depth: usize, is_copied: bool) -> Run {
    let ram = Ram::new(1);
    let (device, mut sound) = open_peer(&ram);
    let [mut frames, mut staging] = [(); 2].map(|()| ram.take_pages(depth * PERIOD_LEN));
    time_calls(device, depth, move || {
        if is_copied {
            staging.as_mut_slice().copy_from_slice(black_box(frames.as_mut_slice()));
        }
        sound.pcm_xfer(0, black_box(staging.as_mut_slice())).unwrap();
    })
}

fn transfer_non_blocking(depth: usize) -> Run {
    let ram = Ram::new(1);
    let ((device, mut sound), mut frames) = (open_peer(&ram), ram.take_pages(PERIOD_LEN));
    time_calls(device, depth, move || {
        let mut tokens = [0; DEPTH];
        for token in &mut tokens[..depth] {
            *token = sound.pcm_xfer_nb(0, black_box(frames.as_mut_slice())).unwrap();
        }
        tokens[..depth].iter().for_each(|&token| sound.pcm_xfer_ok(token).unwrap());
    })
}
