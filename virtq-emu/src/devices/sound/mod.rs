//! A sound device whose loudspeakers and microphones a test controls (§5.14).

mod stream;

use std::collections::VecDeque;

use virtq::wire::snd::{
    self, ChannelPosition, ChmapInfo, Config, Direction, Event, JackInfo, JackRemap, PcmHeader,
    PcmInfo, PcmSetParams, QueryInfo, RawEvent, RawJackInfo,
};
use virtq::wire::{ByteOrder, DeviceType, Le32, Le64, QueueIndex, QueueSize, Wire};
use zerocopy::IntoBytes;

use self::stream::{PcmStream, Phase, write_status};
use super::{ConfigRules, Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

/// A sound device. [`virtq::sound`] has an example.
///
/// A running output stream plays each period at once, unless the device has a
/// [manual clock](Self::with_manual_clock). A running input stream fills a period once the test has
/// [fed](Self::feed) it enough. Each queue is served in order, so a period that waits delays those of the
/// other streams in its direction.
///
/// The methods that take the id of a stream or a jack panic if there is none.
///
/// ```
/// use virtq::sound::{Event, Format, Params, Sound};
/// use virtq::Spin;
/// use virtq_emu::{Machine, SoundDevice};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(SoundDevice::new().with_manual_clock());
/// let mut sound = Sound::new(device.transport(), machine.platform())?;
/// let params = Params { format: Format::U8, rate: 8000, channels: 1, period_len: 4, period_count: 2 };
/// let mut speaker = sound.control.open(0, params, Spin)?;
/// speaker.write_all(b"12345678", Spin)?;
/// speaker.start(Spin)?;
///
/// device.with(|host| host.advance_clock(0, 12));
/// assert_eq!(sound.events.next_event(Spin)?, Event::Xrun(0));
/// assert_eq!(device.with(|host| host.take_played(0)), b"12345678");
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct SoundDevice {
    streams: Vec<PcmStream>,
    jacks: Vec<JackInfo>,
    channel_maps: Vec<ChmapInfo>,
    events: VecDeque<Event>,
    has_manual_clock: bool,
    /// The `RELEASE` at the head of the control queue has taken effect, and waits for its stream's periods.
    is_flushing: bool,
}

impl Default for SoundDevice {
    fn default() -> Self {
        Self::new()
    }
}

impl SoundDevice {
    /// The maximum number of bytes that [`take_played`](Self::take_played) keeps for a stream.
    pub const MAX_PLAYED_LEN: usize = stream::MAX_PLAYED_LEN;

    /// A device with output stream 0, input stream 1, and no jacks or channel maps.
    pub fn new() -> Self {
        Self::from_streams([Direction::Output, Direction::Input].map(Self::default_stream))
    }

    /// A device with these streams, valid or not.
    pub fn from_streams(streams: impl IntoIterator<Item = PcmInfo>) -> Self {
        Self {
            streams: streams.into_iter().map(PcmStream::new).collect(),
            jacks: Vec::new(),
            channel_maps: Vec::new(),
            events: VecDeque::new(),
            has_manual_clock: false,
            is_flushing: false,
        }
    }

    /// A stream with every format, the rates of virtio 1.2, 1 to 8 channels, and xrun events.
    pub fn default_stream(direction: Direction) -> PcmInfo {
        PcmInfo {
            features: Le32::new(PcmInfo::F_EVT_XRUNS),
            formats: Le64::new((2 << snd::Format::IEC958_SUBFRAME.0) - 1),
            rates: Le64::new((1 << 14) - 1),
            direction: direction as u8,
            channels_min: 1,
            channels_max: 8,
            ..PcmInfo::default()
        }
    }

    /// Adds a jack.
    #[must_use]
    pub fn with_jack(mut self, jack: JackInfo) -> Self {
        self.jacks.push(jack);
        self
    }

    /// Adds a channel map. One of more than 18 positions is invalid, and reports its whole count.
    #[must_use]
    pub fn with_channel_map(mut self, direction: Direction, positions: &[ChannelPosition]) -> Self {
        let channels = positions.len().try_into().unwrap_or(u8::MAX);
        let mut map = ChmapInfo { direction: direction as u8, channels, ..ChmapInfo::default() };
        map.positions.iter_mut().zip(positions).for_each(|(code, position)| *code = position.0);
        self.channel_maps.push(map);
        self
    }

    /// Makes output streams play only as [`advance_clock`](Self::advance_clock) allows.
    #[must_use]
    pub fn with_manual_clock(self) -> Self {
        Self { has_manual_clock: true, ..self }
    }

    /// Lets an output stream play `len` more bytes. It is an underrun if the stream runs out of periods first.
    #[track_caller]
    pub fn advance_clock(&mut self, stream: u32, len: u64) {
        let credit = &mut self.streams[stream as usize].clock_credit;
        *credit = credit.saturating_add(len);
    }

    /// Takes the bytes that an output stream has played: the first [`MAX_PLAYED_LEN`](Self::MAX_PLAYED_LEN)
    /// since the last call.
    #[track_caller]
    pub fn take_played(&mut self, stream: u32) -> Vec<u8> {
        self.streams[stream as usize].frames.take_vec()
    }

    /// As [`take_played`](Self::take_played), with no allocation.
    #[track_caller]
    pub fn take_played_slice(&mut self, stream: u32) -> &[u8] {
        self.streams[stream as usize].frames.pop(usize::MAX)
    }

    /// Adds bytes for an input stream to capture. They wait for the driver's periods, so none is dropped.
    #[track_caller]
    pub fn feed(&mut self, stream: u32, frames: &[u8]) {
        self.streams[stream as usize].frames.push(frames);
    }

    /// The parameters that the driver has set for a stream.
    #[track_caller]
    pub fn params(&self, stream: u32) -> Option<PcmSetParams> {
        self.streams[stream as usize].params
    }

    /// Whether a stream has been started and not stopped.
    #[track_caller]
    pub fn is_running(&self, stream: u32) -> bool {
        self.streams[stream as usize].phase == Phase::Running
    }

    /// Whether a stream has been prepared and not released.
    #[track_caller]
    pub fn is_prepared(&self, stream: u32) -> bool {
        self.streams[stream as usize].is_prepared()
    }

    /// Plugs or unplugs a jack, and sends the event.
    #[track_caller]
    pub fn set_jack_connected(&mut self, jack: u32, is_connected: bool) {
        self.jacks[jack as usize].is_connected = is_connected;
        let event = if is_connected { Event::JackConnected } else { Event::JackDisconnected };
        self.inject(event(jack));
    }

    /// Sends `event` unchecked.
    pub fn inject(&mut self, event: Event) {
        self.events.push_back(event);
    }

    fn build_config(&self) -> Config {
        let counts = [self.jacks.len(), self.streams.len(), self.channel_maps.len()];
        zerocopy::transmute!(counts.map(|count| Le32::new(count as u32)))
    }

    fn handle_request(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if readable < 4 || writable < 4 {
            return Err(violation!(
                rules::SND_REQUEST,
                "a control request has {readable} readable and {writable} writable bytes",
                "it needs a readable 4-byte code, and a writable 4-byte status",
                readable,
                writable
            ));
        }
        let mut bytes = [0; size_of::<PcmSetParams>()];
        let len = chain.reader.read(&mut bytes);
        let is_flushed = std::mem::take(&mut self.is_flushing);
        let result =
            if is_flushed { Ok(Some(snd::S_OK)) } else { self.execute(&bytes[..len], chain) };
        let status = match result {
            Ok(None) if self.is_flushing => return Ok(Outcome::Later),
            Ok(None) => return Ok(Outcome::Done),
            Ok(Some(status)) => status,
            Err(violation) => {
                chain.note(violation);
                snd::S_BAD_MSG
            }
        };
        chain.writer.write(&status.to_le_bytes());
        Ok(Outcome::Done)
    }

    /// Returns the status, unless the response has been written or must wait for a flush.
    fn execute(&mut self, request: &[u8], chain: &mut Chain<'_>) -> Result<Option<u32>, Violation> {
        match decode::<Le32>(request)?.get() {
            snd::R_JACK_INFO => {
                write_items(request, chain, self.jacks.iter().map(|&jack| RawJackInfo::from(jack)))
            }
            snd::R_PCM_INFO => {
                write_items(request, chain, self.streams.iter().map(|stream| stream.info))
            }
            snd::R_CHMAP_INFO => write_items(request, chain, self.channel_maps.iter().copied()),
            snd::R_JACK_REMAP => {
                let JackRemap { jack_id, association, sequence, .. } = decode(request)?;
                let jack = get_item(&mut self.jacks, jack_id)?;
                if !jack.can_remap {
                    return Ok(Some(snd::S_NOT_SUPP));
                }
                let numbers = (association.get() & 0xf) << 4 | sequence.get() & 0xf;
                jack.default_config = jack.default_config & !0xff | numbers;
                Ok(Some(snd::S_OK))
            }
            snd::R_PCM_SET_PARAMS => {
                let params: PcmSetParams = decode(request)?;
                get_item(&mut self.streams, params.hdr.stream_id)?.set_params(params)?;
                Ok(Some(snd::S_OK))
            }
            code @ snd::R_PCM_PREPARE..=snd::R_PCM_STOP => {
                let header: PcmHeader = decode(request)?;
                get_item(&mut self.streams, header.stream_id)?.change_phase(code)?;
                self.is_flushing = code == snd::R_PCM_RELEASE;
                Ok((!self.is_flushing).then_some(snd::S_OK))
            }
            code => Err(violation!(rules::SND_REQUEST, "code {code:#x} is not a request", code)),
        }
    }

    fn handle_period(
        &mut self,
        chain: &mut Chain<'_>,
        direction: Direction,
    ) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        let is_valid = match direction {
            Direction::Output => readable >= 4 && writable == 8,
            Direction::Input => readable == 4 && writable >= 8,
        };
        if !is_valid {
            return Err(violation!(
                rules::SND_IO,
                "an I/O message has {readable} readable and {writable} writable bytes",
                "it is a readable 4-byte id, frames (readable on queue 2, writable on queue 3), and a writable 8-byte status",
                readable,
                writable
            ));
        }
        let mut id = Le32::new(0);
        chain.reader.read(id.as_mut_bytes());
        let outcome = get_item(&mut self.streams, id)
            .and_then(|stream| stream.transfer(chain, direction, self.has_manual_clock));
        Ok(outcome.unwrap_or_else(|violation| {
            chain.note(violation);
            chain.writer.write_zeroes(writable - 8);
            write_status(chain, snd::S_IO_ERR, 0)
        }))
    }

    fn serve_periods(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        for (queue, direction) in [(snd::TXQ, Direction::Output), (snd::RXQ, Direction::Input)] {
            let mut is_empty = true;
            // A release or an underrun depends on every period in the ring.
            queues.serve_up_to(queue, QueueSize::MAX.entries(), |chain| {
                self.handle_period(chain, direction)
                    .inspect(|&outcome| is_empty = outcome == Outcome::Done)
            })?;
            if is_empty && direction == Direction::Output {
                let streams = (0..).zip(&mut self.streams);
                let underruns =
                    streams.filter_map(|(id, stream)| stream.take_underrun().then_some(id));
                self.events.extend(underruns.map(Event::Xrun));
            }
        }
        Ok(())
    }

    fn send_event(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if readable != 0 || writable < size_of::<RawEvent>() as u64 {
            return Err(violation!(
                rules::SND_EVENTS,
                "an event buffer has {readable} readable and {writable} writable bytes",
                "queue 1 takes buffers of 8 bytes, with WRITE set",
                readable,
                writable
            ));
        }
        let Some(event) = self.events.pop_front() else { return Ok(Outcome::Later) };
        chain.writer.write(RawEvent::from(event).as_bytes());
        Ok(Outcome::Done)
    }
}

fn decode<T: Wire>(request: &[u8]) -> Result<T, Violation> {
    let (len, expected) = (request.len(), size_of::<T>());
    T::read_from_prefix(request).map(|(value, _)| value).map_err(|_| {
        violation!(
            rules::SND_REQUEST,
            "a request has {len} bytes, and its struct has {expected}",
            len,
            expected
        )
    })
}

fn get_item<T>(items: &mut [T], id: Le32) -> Result<&mut T, Violation> {
    let (id, count) = (id.get(), items.len());
    items.get_mut(id as usize).ok_or_else(|| {
        violation!(
            rules::SND_ID,
            "id {id} is not below the configuration's count of {count}",
            id,
            count
        )
    })
}

/// Writes the response to an information request, with each item cut or padded to the requested size.
fn write_items<T: Wire>(
    request: &[u8],
    chain: &mut Chain<'_>,
    items: impl ExactSizeIterator<Item = T>,
) -> Result<Option<u32>, Violation> {
    let QueryInfo { start_id, count, size, .. } = decode(request)?;
    let [start, count, size] = [start_id, count, size].map(|field| u64::from(field.get()));
    let (total, needed, writable) =
        (items.len() as u64, 4 + count * size, chain.writer.remaining());
    if start + count > total {
        return Err(violation!(
            rules::SND_ID,
            "start_id {start} + count {count} exceeds {total}",
            start,
            count,
            total
        ));
    } else if writable < needed {
        return Err(violation!(
            rules::SND_REQUEST,
            "a response needs {needed} bytes, and {writable} are writable",
            "provide 4 + count * size",
            needed,
            writable
        ));
    }
    chain.writer.write(&snd::S_OK.to_le_bytes());
    for item in items.skip(start as usize).take(count as usize) {
        let len = chain.writer.write(&item.as_bytes()[..size_of::<T>().min(size as usize)]);
        chain.writer.write_zeroes(size - len as u64);
    }
    Ok(None)
}

impl Device for SoundDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::SOUND
    }

    fn queue_count(&self) -> u16 {
        4
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        queue != snd::CONTROLQ
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<Config>()
    }

    fn config(&self, _: ByteOrder) -> Vec<u8> {
        self.build_config().as_bytes().to_vec()
    }

    fn config_equals(&self, bytes: &[u8], _: ByteOrder) -> bool {
        self.build_config().as_bytes() == bytes
    }

    fn reset(&mut self) {
        self.streams.iter_mut().for_each(PcmStream::reset);
        self.is_flushing = false;
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(snd::CONTROLQ, |chain| self.handle_request(chain))?;
        self.serve_periods(queues)?;
        if self.is_flushing {
            queues.serve_up_to(snd::CONTROLQ, 1, |chain| self.handle_request(chain))?;
        }
        queues.serve(snd::EVENTQ, |chain| self.send_event(chain))
    }
}
