//! The queues that all streams share, and each stream's lifecycle (§5.14.6.6.1).

use core::hint::cold_path;
use core::mem;

use zerocopy::{IntoBytes, transmute};

use super::period::{Period, SPANS_PER_PERIOD, Slot, decode_response};
use crate::device::{Kick, Setup};
use crate::dma::PlatformBox;
use crate::drivers::support::copy;
use crate::queue::{Completion, SerialQueue};
use crate::wait::{SharedState, Source};
use crate::wire::snd::{self, Direction, PcmHeader, PcmInfo, PcmSetParams, QueryInfo, StreamInfo};
use crate::wire::{Le32, Wire};
use crate::{Error, Queue, SoundError};

/// Each stream has a bit in [`State::wakeups`], and so does `Control`.
pub(super) const MAX_STREAMS: u32 = u64::BITS - 1;

/// A control request, padded with zeroes to the longest.
type Message = [u8; size_of::<PcmSetParams>()];
/// The part of a control response after its status, likewise.
type Payload = [u8; size_of::<PcmInfo>()];

/// The last request of a stream's lifecycle that the device confirmed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// Also before and after `SET_PARAMS`.
    #[default]
    Released,
    Prepared,
    Running,
    Stopped,
}

/// The condition that [`State::advance`] sends requests to reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Running,
    NotRunning,
    /// The period in this slot has completed.
    Period(usize),
    /// Prepared, with no period in flight.
    Empty,
    Released,
}

#[derive(Default)]
pub(super) struct StreamState {
    info: Option<StreamInfo>,
    /// The parameters that the device confirmed.
    params: Option<PcmSetParams>,
    phase: Phase,
    /// The failure of its last control request, until a call returns that.
    error: Option<Error>,
    /// While the stream is open, a copy of its ring for the periods that a wait or another stream reaps.
    pub(super) parked: Option<PlatformBox<[Slot]>>,
    has_parked_periods: bool,
    in_flight: usize,
    /// It is prepared, and `RELEASE` has not been sent.
    accepts_periods: bool,
    /// A period has been submitted since its last control request.
    has_new_periods: bool,
}

impl StreamState {
    fn get_parked(&mut self, slot: usize) -> Option<&mut Slot> {
        self.parked.as_mut()?.get_mut(slot)
    }
}

#[derive(Default)]
struct LastCall {
    /// The last request on the control queue.
    request: Message,
    /// The last request about a jack or a channel map, and its outcome, until a call returns that.
    reply: Option<(Message, Result<Payload, Error>)>,
}

pub(super) struct State {
    control: SerialQueue,
    /// It is boxed, so that set-up moves little around the stack.
    last: PlatformBox<LastCall>,
    /// Indexed by [`Direction`].
    queues: [Queue<Period>; 2],
    streams: PlatformBox<[StreamState]>,
    wakeups: u64,
}

pub(super) fn create_query<T>(code: u32, id: u32) -> QueryInfo {
    transmute!([code, id, 1, size_of::<T>() as u32].map(Le32::new))
}

fn pad<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    copy(&mut padded, bytes);
    padded
}

impl State {
    #[inline(never)]
    pub(super) fn new(setup: &mut Setup, stream_count: u32) -> Result<Self, Error> {
        let capacity = size_of::<(Message, Le32, Payload)>();
        let control = SerialQueue::new(setup, snd::CONTROLQ, capacity)?;
        let mut queues = [Queue::new(setup, snd::TXQ)?, Queue::new(setup, snd::RXQ)?];
        queues.iter_mut().for_each(Queue::set_deferred_free);
        let platform = setup.device().platform();
        let streams = PlatformBox::slice(platform, stream_count as usize, |_| <_>::default())?;
        let last = PlatformBox::new(platform, LastCall::default())?;
        Ok(Self { control, last, queues, streams, wakeups: 0 })
    }

    pub(super) fn get_stream(&mut self, id: u32) -> Result<&mut StreamState, SoundError> {
        let count = self.streams.len() as u32;
        self.streams.get_mut(id as usize).ok_or(SoundError::IdOutOfRange { id, count })
    }

    /// Passes `submit` the queue of stream `id`, if that accepts periods, and returns how many it submitted.
    #[inline(always)]
    pub(super) fn submit_with(
        &mut self,
        id: u8,
        direction: Direction,
        submit: impl FnOnce(&mut Queue<Period>),
    ) -> usize {
        let stream = self.streams.get_mut(usize::from(id));
        let Some(stream) = stream.filter(|stream| stream.accepts_periods) else { return 0 };
        let queue = &mut self.queues[direction as usize];
        let initial_count = queue.in_flight();
        submit(queue);
        let count = queue.in_flight() - initial_count;
        stream.in_flight += count;
        stream.has_new_periods |= count != 0;
        count
    }

    #[inline(always)]
    pub(super) fn prepare_kick(&mut self, direction: Direction) -> Option<Kick> {
        self.queues[direction as usize].prepare_kick()
    }

    /// Moves the completed periods of stream `id` to `slots`, and parks those of other streams.
    #[inline(always)]
    pub(super) fn collect_periods(
        &mut self,
        id: u8,
        direction: Direction,
        slots: &mut [Slot],
    ) -> Result<(), Error> {
        if let Some(stream) = self.streams.get_mut(usize::from(id))
            && mem::take(&mut stream.has_parked_periods)
        {
            cold_path();
            let parked = stream.parked.as_deref_mut().unwrap_or_default();
            let pairs =
                parked.iter_mut().zip(&mut *slots).filter(|(parked, _)| parked.buffer.is_some());
            pairs.for_each(|(parked, slot)| mem::swap(parked, slot));
        }
        self.reap_periods(direction, id, slots)
    }

    /// Reaps one queue into the `slots` of stream `id`. Other periods are parked, or freed if their stream is closed.
    #[inline(never)]
    fn reap_periods(
        &mut self,
        direction: Direction,
        id: u8,
        slots: &mut [Slot],
    ) -> Result<(), Error> {
        /// Returns the channel to wake. Only `Control` waits for the periods of a closed stream, to reopen it.
        #[inline(never)]
        fn park(streams: &mut [StreamState], id: u8, index: u16, used: Slot) -> usize {
            let control_channel = streams.len();
            let Some(stream) = streams.get_mut(usize::from(id)) else { return control_channel };
            (stream.in_flight, stream.has_parked_periods) = (stream.in_flight - 1, true);
            let Some(slot) = stream.get_parked(index.into()) else { return control_channel };
            *slot = used;
            id.into()
        }
        let (streams, wakeups, mut parked_count) = (&mut self.streams, &mut self.wakeups, 0);
        let count = self.queues[direction as usize].reap_with_status(
            usize::MAX,
            #[inline(always)]
            |Completion { request: Period { buffer, stream, slot, .. }, written }, status| {
                if let Some(slot) = slots.get_mut(usize::from(slot)).filter(|_| stream == id) {
                    (slot.written, slot.status) = (written, status);
                    return slot.fill(buffer);
                }
                cold_path();
                let used = Slot { buffer: Some(buffer), written, status };
                *wakeups |= 1 << park(streams, stream, slot, used);
                parked_count += 1;
            },
        )?;
        if let Some(stream) = streams.get_mut(usize::from(id)) {
            stream.in_flight -= count - parked_count;
        }
        Ok(())
    }

    /// Applies the response to a control request, whether or not its caller still waits.
    fn reap_control(&mut self) -> Result<(), Error> {
        let Some(done) = self.control.pop()? else { return Ok(()) };
        let result = decode_response(done.request.response_buffer()).map(pad);
        // Any caller may be waiting for the queue.
        self.wakeups = u64::MAX >> (MAX_STREAMS as usize - self.streams.len());
        let request: PcmSetParams = transmute!(self.last.request);
        let code = request.hdr.code.get();
        if !(snd::R_PCM_INFO..=snd::R_PCM_STOP).contains(&code) {
            self.last.reply = Some((self.last.request, result));
            return Ok(());
        }
        let stream = self.get_stream(request.hdr.stream_id.get())?;
        match (code, result) {
            (_, Err(error)) => stream.error = Some(error),
            // The first is kept, since QEMU lowers `channels_max` to the count that was last prepared.
            (snd::R_PCM_INFO, Ok(payload)) => {
                stream.info = stream.info.or(StreamInfo::parse(transmute!(payload)));
                stream.error = stream.info.is_none().then_some(Error::BadReply);
            }
            (snd::R_PCM_SET_PARAMS, _) => stream.params = Some(request),
            (snd::R_PCM_PREPARE, _) => stream.phase = Phase::Prepared,
            (snd::R_PCM_START, _) => stream.phase = Phase::Running,
            (snd::R_PCM_STOP, _) => stream.phase = Phase::Stopped,
            _ => stream.phase = Phase::Released,
        }
        stream.accepts_periods = stream.phase != Phase::Released;
        Ok(())
    }

    /// Reaps every queue, and then calls `attempt`. A broken queue of periods fails only an attempt that
    /// would wait.
    pub(super) fn reap_then<T>(
        &mut self,
        attempt: impl FnOnce(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        self.reap_control()?;
        let reaped = self.reap_all_periods();
        attempt(self)?.map_or(reaped.map(|()| None), |value| Ok(Some(value)))
    }

    /// Parks every completed period.
    fn reap_all_periods(&mut self) -> Result<(), Error> {
        let output = self.reap_periods(Direction::Output, 0, &mut []);
        output.and(self.reap_periods(Direction::Input, 0, &mut []))
    }

    /// Sends `request` unless another is in flight. The result is that of an attempt that must be repeated.
    fn send<T>(&mut self, request: &[u8], payload_len: usize) -> Result<Option<T>, Error> {
        if self.control.is_idle() {
            self.control.send(request, size_of::<Le32>() + payload_len)?;
            self.last.request = pad(request);
        }
        Ok(None)
    }

    /// Sends a request about a jack or a channel map, or returns the payload of its response.
    pub(super) fn call<T: Wire>(&mut self, request: impl Wire) -> Result<Option<T>, Error> {
        match self.last.reply.take() {
            Some((sent, result)) if sent == pad(request.as_bytes()) => {
                Ok(Some(T::read_from_prefix(&result?).or(Err(Error::BadReply))?.0))
            }
            _ => self.send(request.as_bytes(), size_of::<T>()),
        }
    }

    fn send_info_query<T>(&mut self, id: u32) -> Result<Option<T>, Error> {
        self.send(create_query::<PcmInfo>(snd::R_PCM_INFO, id).as_bytes(), size_of::<PcmInfo>())
    }

    pub(super) fn query_stream(&mut self, id: u32) -> Result<Option<StreamInfo>, Error> {
        let stream = self.get_stream(id)?;
        if stream.info.is_some() {
            return Ok(stream.info);
        }
        stream.error.take().map_or_else(|| self.send_info_query(id), Err)
    }

    /// Takes a closed stream one step towards being prepared with `request`, with descriptors for all its periods.
    pub(super) fn configure(
        &mut self,
        request: PcmSetParams,
        direction: Direction,
        period_count: u16,
    ) -> Result<Option<()>, Error> {
        let id = request.hdr.stream_id.get();
        if self.get_stream(id)?.parked.is_some() {
            return Err(SoundError::StreamInUse(id).into());
        }
        let reserved = (0..).zip(&*self.streams).filter_map(|(other_id, other): (u32, _)| {
            let is_shared = other_id != id && other.info?.direction() == direction;
            is_shared.then(|| other.parked.as_ref().map_or(other.in_flight, |slots| slots.len()))
        });
        let capacity = self.queues[direction as usize].max_in_flight(SPANS_PER_PERIOD);
        let max = capacity.saturating_sub(reserved.sum()) as u16;
        if !(1..=max).contains(&period_count) {
            return Err(SoundError::PeriodCount { max }.into());
        } else if self.is_pending(id) {
            return Ok(None);
        } else if self.get_stream(id)?.params == Some(request) {
            return self.advance(id, Target::Empty);
        }
        let Some(()) = self.advance(id, Target::Released)? else { return Ok(None) };
        self.get_stream(id)?.params = None;
        self.send(request.as_bytes(), 0)
    }

    /// Whether a control request for stream `id` is in flight.
    fn is_pending(&self, id: u32) -> bool {
        let PcmSetParams { hdr, .. } = transmute!(self.last.request);
        let is_pcm = (snd::R_PCM_INFO..=snd::R_PCM_STOP).contains(&hdr.code.get());
        !self.control.is_idle() && is_pcm && hdr.stream_id.get() == id
    }

    /// Takes stream `id` one step towards [`Target::Released`], even if a queue of periods is broken.
    pub(super) fn poll_release(&mut self, id: u32) -> Result<Option<()>, Error> {
        self.reap_control()?;
        let _ = self.reap_all_periods();
        self.advance(id, Target::Released)
    }

    /// Takes stream `id` one step towards `target`.
    pub(super) fn advance(&mut self, id: u32, target: Target) -> Result<Option<()>, Error> {
        let (is_pending, can_send) = (self.is_pending(id), self.control.is_idle());
        let stream = self.get_stream(id)?;
        stream.error.take().map_or(Ok(()), Err)?;
        let is_empty = stream.in_flight == 0;
        let (direction, has_new_periods) =
            (stream.info.map(|info| info.direction()), stream.has_new_periods);
        let code = match (target, stream.phase) {
            (Target::Period(slot), _)
                if stream.get_parked(slot).is_some_and(|slot| slot.buffer.is_some()) =>
            {
                return Ok(Some(()));
            }
            _ if is_pending => None,
            (Target::Running, Phase::Running)
            | (Target::NotRunning, Phase::Released | Phase::Prepared | Phase::Stopped)
            | (Target::Released, Phase::Released) => return Ok(Some(())),
            (Target::Empty, Phase::Prepared) if is_empty => return Ok(Some(())),
            (Target::Period(_), Phase::Running) => None,
            (_, Phase::Released) => is_empty.then_some(snd::R_PCM_PREPARE),
            (Target::Running | Target::Period(_), _) => Some(snd::R_PCM_START),
            (_, Phase::Running) => Some(snd::R_PCM_STOP),
            // QEMU may handle two kicks in either order, and `RELEASE` completes only the periods that it has
            // taken from the ring. A round trip lets it take them all.
            _ if has_new_periods && !is_empty => Some(snd::R_PCM_INFO),
            _ => Some(snd::R_PCM_RELEASE),
        };
        let code = code.filter(|_| can_send);
        stream.has_new_periods &= code.is_none();
        stream.accepts_periods &= code != Some(snd::R_PCM_RELEASE);
        direction.into_iter().for_each(|direction| self.queues[direction as usize].kick());
        match code {
            None => Ok(None),
            Some(snd::R_PCM_INFO) => self.send_info_query(id),
            Some(code) => self
                .send(PcmHeader { code: Le32::new(code), stream_id: Le32::new(id) }.as_bytes(), 0),
        }
    }
}

impl SharedState for State {
    fn arm(&mut self) -> bool {
        let has_response = !self.control.is_idle() && self.control.arm();
        let busy_queues = self.queues.iter_mut().filter(|queue| queue.in_flight() != 0);
        busy_queues.fold(has_response, |has_completions, queue| queue.arm() | has_completions)
    }

    /// The control queue stays armed, since it interrupts only for a request that a caller has waited for.
    fn disarm(&mut self) {
        self.queues.iter_mut().for_each(Queue::disarm);
    }

    fn take_wakeup(&mut self) -> Option<usize> {
        let channel = self.wakeups.checked_ilog2()?;
        self.wakeups ^= 1 << channel;
        Some(channel as usize)
    }
}
