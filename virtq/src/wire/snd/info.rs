//! What a device reports, decoded and checked.

use core::ops::RangeInclusive;

use super::codes::{ChannelPosition, Format, RATES_HZ};
use super::messages::{ChmapInfo, D_INPUT, D_OUTPUT, PcmInfo, RawEvent, RawJackInfo};
use crate::wire::Le32;

/// The direction of a stream's frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Direction {
    /// Playback.
    Output = D_OUTPUT,
    /// Capture.
    Input = D_INPUT,
}

impl Direction {
    fn parse(code: u8) -> Option<Self> {
        [Self::Output, Self::Input].get(usize::from(code)).copied()
    }
}

/// The capabilities of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamInfo {
    raw: PcmInfo,
    direction: Direction,
}

impl StreamInfo {
    /// `None` if the direction or the range of channels is invalid.
    pub fn parse(raw: PcmInfo) -> Option<Self> {
        let direction = Direction::parse(raw.direction)?;
        (1..=raw.channels_max).contains(&raw.channels_min).then_some(Self { raw, direction })
    }

    /// Whether it plays or captures.
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// The HDA function group, which relates it to jacks and channel maps.
    pub fn function_group(&self) -> u32 {
        self.raw.hda_fn_nid.get()
    }

    /// The supported channel counts.
    #[doc(alias = "channel_range_supported")]
    pub fn channels(&self) -> RangeInclusive<u8> {
        self.raw.channels_min..=self.raw.channels_max
    }

    /// The supported formats, of those that the standard defines.
    #[doc(alias = "formats_supported")]
    pub fn formats(&self) -> impl Iterator<Item = Format> + use<> {
        let mask = self.raw.formats.get();
        (0..=Format::IEC958_SUBFRAME.0).filter(move |code| mask >> code & 1 != 0).map(Format)
    }

    /// The supported frame rates, in hertz.
    #[doc(alias = "rates_supported")]
    pub fn rates(&self) -> impl Iterator<Item = u32> + use<> {
        let mask = self.raw.rates.get();
        (0..).zip(RATES_HZ).filter_map(move |(code, rate)| (mask >> code & 1 != 0).then_some(rate))
    }

    /// Whether the device sends [`Event::Xrun`] for it.
    #[doc(alias = "features_supported")]
    pub fn reports_xruns(&self) -> bool {
        self.raw.features.get() & PcmInfo::F_EVT_XRUNS != 0
    }
}

/// A jack. Its registers are those of a pin in the High Definition Audio (HDA) specification.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct JackInfo {
    /// The HDA function group, which relates it to streams.
    pub function_group: u32,
    /// The Configuration Default register: location, colour, association, sequence and so on.
    pub default_config: u32,
    /// The Pin Capabilities parameter.
    pub capabilities: u32,
    /// Whether something is plugged in.
    pub is_connected: bool,
    /// Whether its association and sequence numbers can be changed.
    pub can_remap: bool,
}

impl JackInfo {
    /// `None` if `connected` is neither 0 nor 1.
    pub fn parse(raw: RawJackInfo) -> Option<Self> {
        Some(Self {
            function_group: raw.hda_fn_nid.get(),
            default_config: raw.hda_reg_defconf.get(),
            capabilities: raw.hda_reg_caps.get(),
            is_connected: raw.connected.try_into().ok()?,
            can_remap: raw.features.get() & RawJackInfo::F_REMAP != 0,
        })
    }
}

impl From<JackInfo> for RawJackInfo {
    fn from(jack: JackInfo) -> Self {
        Self {
            hda_fn_nid: Le32::new(jack.function_group),
            features: Le32::new(if jack.can_remap { Self::F_REMAP } else { 0 }),
            hda_reg_defconf: Le32::new(jack.default_config),
            hda_reg_caps: Le32::new(jack.capabilities),
            connected: jack.is_connected.into(),
            padding: [0; 7],
        }
    }
}

/// The order of channels in a frame, for the streams of one direction in one function group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelMap {
    raw: ChmapInfo,
    direction: Direction,
}

impl ChannelMap {
    /// `None` if the direction or the channel count is invalid.
    pub fn parse(raw: ChmapInfo) -> Option<Self> {
        let direction = Direction::parse(raw.direction)?;
        (usize::from(raw.channels) <= raw.positions.len()).then_some(Self { raw, direction })
    }

    /// The direction of its streams.
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// The HDA function group of its streams.
    pub fn function_group(&self) -> u32 {
        self.raw.hda_fn_nid.get()
    }

    /// The position of each channel.
    pub fn positions(&self) -> impl ExactSizeIterator<Item = ChannelPosition> + use<> {
        self.raw.positions.into_iter().take(self.raw.channels.into()).map(ChannelPosition)
    }
}

/// A notification from the device, with the id of a jack or a stream.
#[doc(alias = "Notification")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// Something was plugged into the jack.
    JackConnected(u32),
    /// The jack was unplugged.
    JackDisconnected(u32),
    /// A period has elapsed. It is meant for streams in shared memory; for others, a completion means that.
    PeriodElapsed(u32),
    /// An underrun of an output stream, or an overrun of an input stream.
    #[doc(alias = "underrun", alias = "overrun")]
    Xrun(u32),
    /// Any other event.
    Other {
        /// Its type.
        code: u32,
        /// Its argument.
        data: u32,
    },
}

impl From<RawEvent> for Event {
    fn from(raw: RawEvent) -> Self {
        let data = raw.data.get();
        match raw.code.get() {
            RawEvent::JACK_CONNECTED => Self::JackConnected(data),
            RawEvent::JACK_DISCONNECTED => Self::JackDisconnected(data),
            RawEvent::PCM_PERIOD_ELAPSED => Self::PeriodElapsed(data),
            RawEvent::PCM_XRUN => Self::Xrun(data),
            code => Self::Other { code, data },
        }
    }
}

impl From<Event> for RawEvent {
    fn from(event: Event) -> Self {
        let (code, data) = match event {
            Event::JackConnected(id) => (Self::JACK_CONNECTED, id),
            Event::JackDisconnected(id) => (Self::JACK_DISCONNECTED, id),
            Event::PeriodElapsed(id) => (Self::PCM_PERIOD_ELAPSED, id),
            Event::Xrun(id) => (Self::PCM_XRUN, id),
            Event::Other { code, data } => (code, data),
        };
        Self { code: Le32::new(code), data: Le32::new(data) }
    }
}
