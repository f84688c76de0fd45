//! A stream's parameters, and its periods as the device sees them.

use core::hint::cold_path;
use core::mem;

use zerocopy::{FromBytes, transmute};

use crate::dma;
use crate::queue::{Chain, Request, Written};
use crate::wire::Le32;
use crate::wire::snd::{self, Direction, Format, PcmHeader, PcmInfo, PcmSetParams, PcmStatus};
use crate::{Buffer, Error, SoundError};

/// The stream id, the frames and the status.
pub(super) const SPANS_PER_PERIOD: usize = 3;

/// The format and the buffering of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Params {
    /// The encoding of a sample.
    pub format: Format,
    /// The number of frames in a second.
    pub rate: u32,
    /// The number of samples in a frame, which are interleaved.
    pub channels: u8,
    /// The length of a period in bytes: a whole number of frames.
    pub period_len: u32,
    /// The maximum number of periods in flight. More tolerate a longer delay in refilling, and add latency.
    pub period_count: u16,
}

impl Params {
    /// Checks the parameters against stream `id`, and returns the request and the length of a frame.
    pub(super) fn encode(
        self,
        id: u32,
        info: &snd::StreamInfo,
    ) -> Result<(PcmSetParams, u32), SoundError> {
        let Self { format, rate, channels, period_len, period_count } = self;
        let is_supported = info.channels().contains(&channels)
            && info.formats().any(|supported| supported == format)
            && info.rates().any(|supported| supported == rate);
        let rate_code = snd::RATES_HZ.iter().position(|&defined| defined == rate);
        let (true, Some(rate_code), Some(frame_len)) =
            (is_supported, rate_code, format.frame_len(channels))
        else {
            return Err(SoundError::UnsupportedParams(id));
        };
        check_period_len(
            period_len as usize,
            frame_len,
            u32::MAX / u32::from(period_count.max(2)),
        )?;
        let request = PcmSetParams {
            hdr: PcmHeader { code: Le32::new(snd::R_PCM_SET_PARAMS), stream_id: Le32::new(id) },
            buffer_bytes: Le32::new(period_len * u32::from(period_count)),
            period_bytes: Le32::new(period_len),
            features: Le32::new(if info.reports_xruns() { PcmInfo::F_EVT_XRUNS } else { 0 }),
            channels,
            format: format.0,
            rate: rate_code as u8,
            padding: 0,
        };
        Ok((request, frame_len))
    }
}

/// QEMU never completes a period that ends inside a frame.
pub(super) fn check_period_len(len: usize, frame_len: u32, max_len: u32) -> Result<(), SoundError> {
    let is_valid = (1..=max_len as usize).contains(&len) && len.is_multiple_of(frame_len as usize);
    is_valid.ok_or(SoundError::PeriodLength { frame_len, max_len })
}

/// A period that the device has finished with.
#[derive(Debug)]
#[must_use = "the period may have failed"]
pub struct Completion {
    /// The buffer. After a capture it holds the frames: fewer than a period if the stream was
    /// [cancelled](super::Stream::cancel), and none after an error.
    pub buffer: Buffer,
    /// Whether the period succeeded, and if so the device's latency in bytes.
    pub result: Result<u32, Error>,
}

/// An I/O message.
pub(super) struct Period {
    pub(super) buffer: Buffer,
    pub(super) stream: u8,
    pub(super) direction: Direction,
    /// The index in its stream's ring.
    pub(super) slot: u16,
}

impl Request for Period {
    const HEADER_LEN: usize = 8;

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        // As bytes, so that a legacy transport does not change their order.
        chain.header(u32::from(self.stream).to_le_bytes());
        let direction = match self.direction {
            Direction::Output => dma::Direction::ToDevice,
            Direction::Input => dma::Direction::FromDevice,
        };
        chain.push(self.buffer.span(), direction);
        chain.wide_status();
    }
}

/// A period's buffer while the driver has it, and after completion what the device reported.
#[derive(Debug, Default)]
pub(super) struct Slot {
    pub(super) buffer: Option<Buffer>,
    pub(super) written: Written,
    pub(super) status: [u8; 8],
}

impl Slot {
    /// The slot is empty, so there is nothing to drop.
    #[inline(always)]
    pub(super) fn fill(&mut self, buffer: Buffer) {
        mem::forget(self.buffer.replace(buffer));
    }

    /// Checks the report, and returns it with the `buffer` that was taken from this slot.
    #[inline(always)]
    pub(super) fn decode(
        &self,
        mut buffer: Buffer,
        direction: Direction,
        frame_len: u32,
    ) -> Completion {
        let Self { written, status, .. } = *self;
        if direction == Direction::Output {
            return Completion { buffer, result: decode_status(status) };
        }
        let captured =
            written.get().and_then(|used_len| decode_capture(&buffer, status, used_len, frame_len));
        // The length does not grow.
        let _ = buffer.set_len(captured.map_or(0, |(len, _)| len));
        Completion { buffer, result: captured.map(|(_, latency)| latency) }
    }
}

/// Returns the number of bytes captured, and the latency.
fn decode_capture(
    frames: &[u8],
    mut status: [u8; 8],
    used_len: usize,
    frame_len: u32,
) -> Result<(usize, u32), Error> {
    let len = used_len.checked_sub(status.len()).ok_or(Error::BadReply)?;
    // The status of a short capture may be in its own span. QEMU writes it directly after the frames.
    if status[7] == Written::NO_STATUS {
        let bytes = frames.iter().skip(len).copied().chain(status);
        status.iter_mut().zip(bytes).for_each(|(byte, written)| *byte = written);
    }
    let latency = decode_status(status)?;
    len.is_multiple_of(frame_len as usize).ok_or(Error::BadReply).map(|()| (len, latency))
}

#[inline(always)]
fn decode_status(bytes: [u8; 8]) -> Result<u32, Error> {
    let PcmStatus { status, latency_bytes } = transmute!(bytes);
    check_status(status).map(|()| latency_bytes.get())
}

#[inline(always)]
fn check_status(status: Le32) -> Result<(), Error> {
    if status.get() == snd::S_OK {
        return Ok(());
    }
    cold_path();
    Err(match status.get() {
        snd::S_BAD_MSG => SoundError::BadMessage.into(),
        snd::S_NOT_SUPP => Error::Unsupported,
        snd::S_IO_ERR => Error::Io,
        _ => Error::BadReply,
    })
}

/// Checks the status of a control response, and returns the bytes after it. As in Linux, the used length is
/// ignored: the bytes that a device does not write are invalid in every response.
pub(super) fn decode_response(response: &[u8]) -> Result<&[u8], Error> {
    let (status, payload) = Le32::read_from_prefix(response).or(Err(Error::BadReply))?;
    check_status(status).map(|()| payload)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STATUS: [u8; 8] = [0, 0x80, 0, 0, 9, 0, 0, 0];

    #[test]
    fn the_status_of_a_short_capture_is_found_in_either_position() {
        for len in (0..=16).step_by(2) {
            assert_eq!(decode_capture(&[7; 16], STATUS, len + 8, 2), Ok((len, 9)));
            let mut chain = [Written::NO_STATUS; 24];
            chain[len..][..8].copy_from_slice(&STATUS);
            let (frames, status) = chain.split_last_chunk().unwrap();
            assert_eq!(decode_capture(frames, *status, len + 8, 2), Ok((len, 9)));
        }
    }

    #[test]
    fn a_capture_needs_a_status_and_whole_frames() {
        for (status, used_len) in [(STATUS, 7), (STATUS, 11), ([Written::NO_STATUS; 8], 24)] {
            assert_eq!(decode_capture(&[7; 16], status, used_len, 2), Err(Error::BadReply));
        }
    }
}
