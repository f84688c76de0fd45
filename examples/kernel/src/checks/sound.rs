//! Sound. A device with one stream plays to a file that the host checks, and one with two captures from a file.

use virtq::dma::AnyPlatform;
use virtq::sound::{Direction, Format, Params, Sound, Stream};
use virtq::{AnyTransport, Buffer, Error, Halt, Spin};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

const PERIOD_LEN: usize = 960;
const PARAMS: Params = Params {
    format: Format::S16,
    rate: 48_000,
    channels: 2,
    period_len: PERIOD_LEN as u32,
    period_count: 4,
};

/// The bytes that are played and captured. Frame `n`, from 1, is `n` times this, as a little-endian word.
const FRAME_MULTIPLIER: u32 = 0x9e37_79b1;

/// The number of bytes that have been generated.
struct Signal(u32);

impl Signal {
    fn fill(&mut self, bytes: &mut [u8]) {
        for byte in bytes {
            *byte =
                (self.0 / 4 + 1).wrapping_mul(FRAME_MULTIPLIER).to_le_bytes()[self.0 as usize % 4];
            self.0 += 1;
        }
    }

    /// A length that divides neither periods nor frames.
    fn generate_chunk(&mut self) -> [u8; 1501] {
        let mut chunk = [0; _];
        self.fill(&mut chunk);
        chunk
    }

    fn check(&mut self, captured: &[u8]) {
        for &byte in captured {
            let mut expected = [0];
            self.fill(&mut expected);
            assert_eq!([byte], expected, "captured byte {}", self.0 - 1);
        }
    }
}

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut control = Sound::new(transport, platform)?.control;
    attach(control.device());
    // QEMU counts jacks and channel maps, and describes neither.
    assert_eq!(control.jack_info(0, Spin), Err(Error::Unsupported));
    assert_eq!(control.channel_map(0, Spin), Err(Error::Unsupported));

    let id = control.stream_count() - 1;
    let info = control.stream_info(id, Halt(arch::sleep))?;
    assert_eq!(
        (info.channels(), info.formats().count(), info.rates().max()),
        (1..=2, 7, Some(384_000))
    );
    // Each of these periods would show in the data, if it outlived its stream.
    let mut stream = control.open(id, Params { channels: 1, ..PARAMS }, Spin)?;
    submit_periods(&mut stream, |period| period.fill(0x55))?;
    drop(stream);

    let mut stream = interrupts::block_on(control.open_async(id, PARAMS))?;
    submit_periods(&mut stream, |period| period.fill(0x55))?;
    stream.cancel(Halt(arch::sleep))?;
    while stream.queued_count() != 0 {
        let done = stream.pop()?.expect("`cancel` completes every period");
        done.result?;
        assert_eq!(done.buffer.is_empty(), info.direction() == Direction::Input);
    }
    if info.direction() == Direction::Output { play(stream) } else { capture(stream) }
}

fn submit_periods(stream: &mut Stream, mut fill: impl FnMut(&mut [u8])) -> Result<(), Error> {
    for _ in 0..PARAMS.period_count {
        let mut buffer = Buffer::new(stream.device().platform(), PERIOD_LEN)?;
        fill(&mut buffer);
        stream.submit(buffer)?;
    }
    Ok(())
}

fn play(mut stream: Stream) -> Result<(), Error> {
    let mut signal = Signal(0);
    submit_periods(&mut stream, |period| signal.fill(period))?;
    for _ in 0..8 {
        let mut done = stream.next_period(Spin)?;
        done.result?;
        signal.fill(&mut done.buffer);
        stream.submit(done.buffer)?;
        stream.kick();
    }
    repeat_until_interrupted(|| stream.write_all(&signal.generate_chunk(), Halt(arch::sleep)))?;
    repeat_until_interrupted(|| {
        interrupts::block_on(stream.write_all_async(&signal.generate_chunk()))
    })?;
    stream.stop(Halt(arch::sleep))?;
    stream.start(Spin)?;
    let mut rest = &signal.generate_chunk()[..];
    while !rest.is_empty() {
        rest = &rest[stream.try_write(rest)?.unwrap_or(0)..];
    }
    println!("bytes played: {}", signal.0);
    // A period completes when QEMU's mixer has it. This silence ends the last frame, and flushes the mixer.
    stream.write_all(&[0; 16384][signal.0 as usize % 4..], Halt(arch::sleep))?;
    stream.drain(Halt(arch::sleep))
}

fn capture(mut stream: Stream) -> Result<(), Error> {
    let (mut signal, mut chunk) = (Signal(0), [0; 1501]);
    submit_periods(&mut stream, |_| {})?;
    for _ in 0..8 {
        let done = stream.next_period(Spin)?;
        done.result?;
        signal.check(&done.buffer);
        stream.submit(done.buffer)?;
        stream.kick();
    }
    repeat_until_interrupted(|| {
        stream.read_exact(&mut chunk, Halt(arch::sleep)).map(|()| signal.check(&chunk))
    })?;
    repeat_until_interrupted(|| {
        interrupts::block_on(stream.read_exact_async(&mut chunk)).map(|()| signal.check(&chunk))
    })?;
    println!("bytes captured: {}", signal.0);
    Ok(())
}
