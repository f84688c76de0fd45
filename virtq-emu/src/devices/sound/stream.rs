//! One PCM stream: its lifecycle, its parameters and its frames.

use virtq::wire::Le32;
use virtq::wire::snd::{self, Direction, Format, PcmInfo, PcmSetParams, PcmStatus};
use zerocopy::IntoBytes;

use crate::devices::byte_queue::ByteQueue;
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

pub(super) const MAX_PLAYED_LEN: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Unconfigured,
    Configured,
    Prepared,
    Running,
    Stopped,
    Released,
}

#[derive(Debug)]
pub(super) struct PcmStream {
    pub(super) info: PcmInfo,
    pub(super) params: Option<PcmSetParams>,
    pub(super) phase: Phase,
    /// The bytes that have been played, or that have yet to be captured.
    pub(super) frames: ByteQueue,
    /// The number of bytes that a manual clock still allows it to play.
    pub(super) clock_credit: u64,
}

impl PcmStream {
    pub(super) fn new(info: PcmInfo) -> Self {
        let (phase, frames) = (Phase::Unconfigured, ByteQueue::default());
        Self { info, params: None, phase, frames, clock_credit: 0 }
    }

    pub(super) fn reset(&mut self) {
        (self.params, self.phase, self.clock_credit) = (None, Phase::Unconfigured, 0);
    }

    pub(super) fn is_prepared(&self) -> bool {
        matches!(self.phase, Phase::Prepared | Phase::Running | Phase::Stopped)
    }

    pub(super) fn change_phase(&mut self, code: u32) -> Result<(), Violation> {
        use Phase::{Configured, Prepared, Released, Running, Stopped, Unconfigured};
        let (name, valid, next): (_, &[_], _) = match code {
            snd::R_PCM_SET_PARAMS => {
                ("SET_PARAMS", &[Unconfigured, Configured, Prepared, Released], Configured)
            }
            snd::R_PCM_PREPARE => ("PREPARE", &[Configured, Prepared, Released], Prepared),
            snd::R_PCM_START => ("START", &[Prepared, Stopped], Running),
            snd::R_PCM_STOP => ("STOP", &[Running], Stopped),
            _ => ("RELEASE", &[Prepared, Stopped], Released),
        };
        if !valid.contains(&self.phase) {
            return Err(violation!(
                rules::SND_STATE,
                "{name} is sent to a stream that is {phase:?}",
                "it is valid only if the stream is one of {valid:?}",
                name,
                phase = self.phase,
                valid
            ));
        }
        self.phase = next;
        Ok(())
    }

    pub(super) fn set_params(&mut self, params: PcmSetParams) -> Result<(), Violation> {
        let is_offered = |mask: u64, code: u8| mask.unbounded_shr(code.into()) & 1 != 0;
        let (info, period_len) = (self.info, params.period_bytes.get());
        let checks = [
            ("features", params.features.get() & !info.features.get() == 0),
            ("format", is_offered(info.formats.get(), params.format)),
            ("rate", is_offered(info.rates.get(), params.rate)),
            ("channels", (info.channels_min..=info.channels_max).contains(&params.channels)),
            ("period_bytes", params.buffer_bytes.get().checked_rem(period_len) == Some(0)),
            ("padding", params.padding == 0),
        ];
        if let Some((field, _)) = checks.into_iter().find(|&(_, is_valid)| !is_valid) {
            return Err(violation!(
                rules::SND_PARAMS,
                "`{field}` is invalid in {params:?}",
                "`format` and `rate` are bit numbers in PCM_INFO's masks, and `period_bytes` divides `buffer_bytes`",
                field,
                params
            ));
        }
        self.change_phase(snd::R_PCM_SET_PARAMS)?;
        self.params = Some(params);
        Ok(())
    }

    /// Plays or fills the period in `chain`, whose stream id has been read.
    pub(super) fn transfer(
        &mut self,
        chain: &mut Chain<'_>,
        direction: Direction,
        has_manual_clock: bool,
    ) -> Result<Outcome, Violation> {
        let len = chain.reader.remaining() + chain.writer.remaining() - 8;
        if self.info.direction != direction as u8 {
            return Err(violation!(
                rules::SND_IO,
                "a period in the {direction:?} queue is for a stream of the other direction",
                direction
            ));
        }
        let Some(params) = self.params.filter(|_| self.phase != Phase::Configured) else {
            return Err(violation!(
                rules::SND_STATE,
                "a period is sent to a stream that is {phase:?}",
                "send PREPARE first",
                phase = self.phase
            ));
        };
        let frame_len = Format(params.format).frame_len(params.channels).unwrap_or(1);
        if !len.is_multiple_of(frame_len.into()) {
            return Err(violation!(
                rules::SND_IO,
                "a period of {len} bytes ends inside a frame of {frame_len}",
                len,
                frame_len
            ));
        }
        match (direction, self.phase) {
            (Direction::Output, Phase::Released) => {}
            (Direction::Output, Phase::Running)
                if !has_manual_clock || self.clock_credit >= len =>
            {
                self.clock_credit = self.clock_credit.saturating_sub(len);
                let capacity = MAX_PLAYED_LEN.saturating_sub(self.frames.len());
                self.frames.push_from(&mut chain.reader, capacity);
            }
            (Direction::Input, Phase::Running | Phase::Released) => {
                let available = self.frames.len() - self.frames.len() % frame_len.max(1) as usize;
                if self.phase == Phase::Running && (available as u64) < len {
                    return Ok(Outcome::Later);
                }
                // As in QEMU, the status of a short capture follows its frames.
                self.frames.pop_to(&mut chain.writer, len.min(available as u64) as usize);
            }
            _ => return Ok(Outcome::Later),
        }
        Ok(write_status(chain, snd::S_OK, params.period_bytes.get()))
    }

    /// For a queue with no periods: whether the clock has run past the last one, and the driver selected xrun events.
    pub(super) fn take_underrun(&mut self) -> bool {
        self.phase == Phase::Running
            && std::mem::take(&mut self.clock_credit) != 0
            && self.params.is_some_and(|params| params.features.get() & PcmInfo::F_EVT_XRUNS != 0)
    }
}

pub(super) fn write_status(chain: &mut Chain<'_>, status: u32, latency: u32) -> Outcome {
    let status = PcmStatus { status: Le32::new(status), latency_bytes: Le32::new(latency) };
    chain.writer.write(status.as_bytes());
    Outcome::Done
}
