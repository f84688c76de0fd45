//! Queries about streams, jacks and channel maps, and opening a stream.

use zerocopy::transmute;

use super::period::Params;
use super::state::{State, create_query};
use super::stream::Stream;
use crate::device::Device;
use crate::wait::Shared;
use crate::wire::snd::{self, ChannelMap, ChmapInfo, JackInfo, JackRemap, RawJackInfo, StreamInfo};
use crate::wire::{Le32, Wire};
use crate::{Error, SoundError, Wait};

/// The control interface of a sound device. Streams, jacks and channel maps are each numbered from 0.
///
/// A call that times out or is cancelled leaves its request with the device, and the next call with the same
/// arguments continues it.
///
/// ```
/// use virtq::sound::{Direction, Format, Sound};
/// # use virtq::Spin;
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::SoundDevice::new());
///
/// let mut control = Sound::new(device.transport(), machine.platform())?.control;
/// for id in 0..control.stream_count() {
///     let info = control.stream_info(id, Spin)?;
///     assert_eq!(info.direction() == Direction::Output, id == 0);
///     assert!(info.formats().any(|format| format == Format::S16) && info.channels().contains(&2));
/// }
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Control {
    pub(super) shared: Shared<State>,
    pub(super) stream_count: u32,
    pub(super) jack_count: u32,
    pub(super) channel_map_count: u32,
}

/// Declares the blocking, `async` and polling forms of each call, from one attempt on the [`State`].
macro_rules! calls {
    ($(
        $(#[$attribute:meta])*
        fn $blocking:ident / $asynchronous:ident / $polling:ident ($($argument:ident: $kind:ty),+) -> $output:ty
            = |$control:ident, $state:ident| $attempt:expr;
    )+) => {$(
        $(#[$attribute])*
        pub fn $blocking(&mut self, $($argument: $kind,)+ wait: impl Wait) -> Result<$output, Error> {
            let $control = &*self;
            self.shared.block_on(wait, |state| state.reap_then(|$state| $attempt))
        }

        #[doc = concat!("As [`", stringify!($blocking), "`](Self::", stringify!($blocking), "), on any executor.")]
        pub async fn $asynchronous(&mut self, $($argument: $kind),+) -> Result<$output, Error> {
            let ($control, channel) = (&*self, self.stream_count as usize);
            self.shared.await_on(channel, |state| state.reap_then(|$state| $attempt)).await
        }

        #[doc = concat!("As [`", stringify!($blocking), "`](Self::", stringify!($blocking), "), without waiting.")]
        /// After `None`, call it again with the same arguments.
        pub fn $polling(&mut self, $($argument: $kind),+) -> Result<Option<$output>, Error> {
            let $control = &*self;
            self.shared.with(|state| state.reap_then(|$state| $attempt))
        }
    )+};
}

impl Control {
    /// The number of streams, of which the driver uses at most 63.
    pub fn stream_count(&self) -> u32 {
        self.stream_count
    }

    /// The number of jacks.
    pub fn jack_count(&self) -> u32 {
        self.jack_count
    }

    /// The number of channel maps.
    pub fn channel_map_count(&self) -> u32 {
        self.channel_map_count
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    pub fn device(&self) -> &Device {
        self.shared.device()
    }

    calls! {
        /// The direction and the capabilities of stream `id`. Only the first call reaches the device.
        #[doc(alias = "output_streams", alias = "input_streams")]
        fn stream_info / stream_info_async / try_stream_info (id: u32) -> StreamInfo
            = |_control, state| state.query_stream(id);

        /// Sets the parameters of stream `id`, and prepares it. Descriptors for all of its periods are reserved,
        /// so no other stream can block it.
        #[doc(alias = "pcm_set_params", alias = "pcm_prepare")]
        fn open / open_async / try_open (id: u32, params: Params) -> Stream
            = |control, state| Stream::open(&control.shared, state, id, params);

        /// The description and the current state of jack `id`.
        fn jack_info / jack_info_async / try_jack_info (id: u32) -> JackInfo = |control, state| {
            query_item::<RawJackInfo, _>(state, snd::R_JACK_INFO, id, control.jack_count, JackInfo::parse)
        };

        /// Sets the association and sequence numbers of jack `id`, which must [allow](JackInfo::can_remap) that.
        #[doc(alias = "jack_remap")]
        fn remap_jack / remap_jack_async / try_remap_jack (id: u32, association: u32, sequence: u32) -> ()
            = |control, state| {
                check_id(id, control.jack_count)?;
                let request: JackRemap = transmute!([snd::R_JACK_REMAP, id, association, sequence].map(Le32::new));
                Ok(state.call::<[u8; 0]>(request)?.map(drop))
            };

        /// Channel map `id`.
        fn channel_map / channel_map_async / try_channel_map (id: u32) -> ChannelMap = |control, state| {
            query_item::<ChmapInfo, _>(state, snd::R_CHMAP_INFO, id, control.channel_map_count, ChannelMap::parse)
        };
    }
}

fn check_id(id: u32, count: u32) -> Result<(), SoundError> {
    (id < count).ok_or(SoundError::IdOutOfRange { id, count })
}

fn query_item<Raw: Wire, T>(
    state: &mut State,
    code: u32,
    id: u32,
    count: u32,
    parse: fn(Raw) -> Option<T>,
) -> Result<Option<T>, Error> {
    check_id(id, count)?;
    let raw = state.call(create_query::<Raw>(code, id))?;
    raw.map(|raw| parse(raw).ok_or(Error::BadReply)).transpose()
}
