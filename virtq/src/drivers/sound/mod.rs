//! Sound devices (§5.14): playback, capture, jacks and channel maps.
//!
//! ```
//! use virtq::sound::{Format, Params, Sound};
//! use virtq::Spin;
//! use virtq_emu::{Machine, SoundDevice};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(SoundDevice::new());
//! let mut sound = Sound::new(device.transport(), machine.platform())?;
//! assert!(sound.control.stream_info(0, Spin)?.rates().any(|rate| rate == 48_000));
//!
//! let params = Params { format: Format::S16, rate: 48_000, channels: 2, period_len: 1920, period_count: 4 };
//! let mut speaker = sound.control.open(0, params, Spin)?;
//! let frames: Vec<u8> = (0..20_000_i16).flat_map(i16::to_le_bytes).collect();
//! speaker.write_all(&frames, Spin)?;
//! speaker.drain(Spin)?;
//! assert_eq!(device.with(|host| host.take_played(0)), frames);
//!
//! let (mut microphone, mut recorded) = (sound.control.open(1, params, Spin)?, [0; 1920]);
//! device.with(|host| host.feed(1, &frames));
//! microphone.read_exact(&mut recorded, Spin)?;
//! assert_eq!(recorded, frames[..1920]);
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! A *frame* is one sample for each channel, and a *period* is the frames in one request. [`Stream`] also
//! has zero-copy calls on periods. [`Control`], [`Events`] and each `Stream` can go to a task of its own.

mod control;
mod driver;
mod period;
mod ring;
mod slices;
mod state;
mod stream;

pub use control::Control;
pub use driver::{Events, Sound};
pub use period::{Completion, Params};
pub use stream::Stream;

pub use crate::wire::snd::{
    ChannelMap, ChannelPosition, Direction, Event, Format, JackInfo, StreamInfo,
};
