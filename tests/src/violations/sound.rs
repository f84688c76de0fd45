//! Minimal drivers that violate each rule of the sound device.

use virtq::device::{Needs, Setup};
use virtq::queue::{Query, Readable, Writable};
use virtq::wire::{QueueIndex, snd};
use virtq::{DeviceType, Features, Options, Queue};
use virtq_emu::{Machine, SoundDevice, Violation, rules};

use super::Case;
use super::stream::send;

/// A queue, the readable words, and the number of writable bytes.
type Message<'a> = (u16, &'a [u32], usize);

/// The last word of `SET_PARAMS`: 2 channels of S16 at 48 kHz.
const STEREO: u32 = 0x07_05_02;
const SET_PARAMS: Message<'_> = (0, &[snd::R_PCM_SET_PARAMS, 0, 64, 16, 0, STEREO], 4);
const PREPARE: Message<'_> = (0, &[snd::R_PCM_PREPARE, 0], 4);
const START: Message<'_> = (0, &[snd::R_PCM_START, 0], 4);

/// Each case violates its rule and no other.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    (rules::SND_REQUEST, || send_messages(&[(0, &[snd::R_PCM_START, 0], 3)])),
    (rules::SND_REQUEST, || send_messages(&[(0, &[snd::R_PCM_START], 4)])),
    (rules::SND_REQUEST, || send_messages(&[(0, &[0x0106, 0], 4)])),
    (rules::SND_REQUEST, || send_messages(&[(0, &[snd::R_PCM_INFO, 0, 2, 32], 67)])),
    (rules::SND_ID, || send_messages(&[(0, &[snd::R_PCM_INFO, u32::MAX, 2, 32], 68)])),
    (rules::SND_ID, || send_messages(&[(0, &[snd::R_JACK_REMAP, 0, 0, 0], 4)])),
    (rules::SND_ID, || send_messages(&[(0, &[snd::R_PCM_PREPARE, 2], 4)])),
    (rules::SND_ID, || send_messages(&[(2, &[2, 0], 8)])),
    (rules::SND_STATE, || send_messages(&[PREPARE])),
    (rules::SND_STATE, || send_messages(&[SET_PARAMS, START])),
    (rules::SND_STATE, || send_messages(&[SET_PARAMS, PREPARE, (0, &[snd::R_PCM_STOP, 0], 4)])),
    (rules::SND_STATE, || send_messages(&[SET_PARAMS, PREPARE, START, (0, &[snd::R_PCM_RELEASE, 0], 4)])),
    (rules::SND_STATE, || send_messages(&[SET_PARAMS, PREPARE, START, SET_PARAMS])),
    (rules::SND_STATE, || send_messages(&[SET_PARAMS, (2, &[0, 0], 8)])),
    (rules::SND_PARAMS, || set_params([64, 24, 0, STEREO])),
    (rules::SND_PARAMS, || set_params([0, 0, 0, STEREO])),
    (rules::SND_PARAMS, || set_params([64, 16, 1, STEREO])),
    (rules::SND_PARAMS, || set_params([64, 16, 0, 0x07_05_09])),
    (rules::SND_PARAMS, || set_params([64, 16, 0, 0x07_45_02])),
    (rules::SND_PARAMS, || set_params([64, 16, 0, 0x80_05_02])),
    (rules::SND_PARAMS, || set_params([64, 16, 0, 1 << 24 | STEREO])),
    (rules::SND_IO, || send_messages(&[(2, &[0, 0], 4)])),
    (rules::SND_IO, || send_messages(&[(2, &[0], 12)])),
    (rules::SND_IO, || send_messages(&[(3, &[1, 0], 8)])),
    (rules::SND_IO, || send_messages(&[SET_PARAMS, PREPARE, (3, &[0], 12)])),
    (rules::SND_IO, || send_messages(&[(0, &[snd::R_PCM_SET_PARAMS, 0, 6, 6, 0, 0x07_05_03], 4), PREPARE, (2, &[0, 0], 8)])),
    (rules::SND_EVENTS, || send(SoundDevice::new(), 1, Readable, &[&[0; 8]])),
    (rules::SND_EVENTS, || send(SoundDevice::new(), 1, Writable, &[&[0; 7]])),
];

fn set_params(fields: [u32; 4]) -> Vec<Violation> {
    send_messages(&[(0, &[&[snd::R_PCM_SET_PARAMS, 0][..], &fields].concat(), 4)])
}

fn send_messages(messages: &[Message<'_>]) -> Vec<Violation> {
    let needs = Needs { device_type: DeviceType::SOUND, features: Features::empty(), queues: 4 };
    let machine = Machine::new();
    let device = machine.attach_mmio(SoundDevice::new());
    let mut setup =
        Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
    let mut queues = [0, 1, 2, 3].map(|index| Queue::new(&mut setup, QueueIndex(index)).unwrap());
    let driver = setup.finish().unwrap();
    for &(index, words, writable_len) in messages {
        let mut query = Query::with_capacity(&driver, 128).unwrap();
        query
            .set(&Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())), writable_len)
            .unwrap();
        let queue = &mut queues[usize::from(index)];
        queue.submit(query).unwrap();
        queue.kick();
        device.step();
    }
    device.violations()
}
