//! Set-up, and the event queue.

use zerocopy::FromBytes;

use super::control::Control;
use super::state::{MAX_STREAMS, State};
use crate::device::{Device, Needs, Setup};
use crate::logging::log_errors;
use crate::queue::{BufferPoolConfig, Receiver};
use crate::wait::{self, Shared, forward_source};
use crate::wire::snd::{CONTROLQ, Config, EVENTQ, Event, RXQ, RawEvent, TXQ};
use crate::{DeviceType, Error, Features, Options, Platform, Transport, Wait, field};

const EVENT_BUFFERS: u16 = 16;

/// A sound device. The [module](super) has an example.
///
/// The device is reset once both parts and every [`Stream`](super::Stream) have been dropped.
#[doc(alias = "VirtIOSound")]
#[derive(Debug)]
pub struct Sound {
    /// Describes streams, jacks and channel maps, and opens streams.
    pub control: Control,
    /// Underruns, overruns, and changes to jacks.
    pub events: Events,
}

const NEEDS: Needs =
    Needs { device_type: DeviceType::SOUND, features: Features::empty(), queues: 4 };

impl Sound {
    /// Initialises the device with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Initialises the device. It declines `EVENT_IDX`, as [`Shared`] requires, and `IN_ORDER`, with which the
    /// periods of a stopped stream would block those of every other.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        let options = options.without(Features::EVENT_IDX | Features::IN_ORDER);
        log_errors!(SOUND, Self::create_queues(Setup::new(transport, platform, NEEDS, options)?))
    }

    fn create_queues(mut setup: Setup) -> Result<Self, Error> {
        let device = setup.device();
        // A second conversion restores little-endian order on a legacy transport.
        let read =
            |field| device.read_config(field).map(|count| device.byte_order().convert(count));
        let jack_count = read(field!(Config, jacks))?.get();
        let stream_count = read(field!(Config, streams))?.get().min(MAX_STREAMS);
        let channel_map_count = read(field!(Config, chmaps))?.get();

        let state = State::new(&mut setup, stream_count)?;
        let config = BufferPoolConfig::new(EVENT_BUFFERS, size_of::<RawEvent>());
        let mut events = Receiver::new(&mut setup, EVENTQ, config)?;
        let channel_count = stream_count as usize + 1;
        let shared = Shared::new(setup.device(), &[CONTROLQ, TXQ, RXQ], channel_count, state)?;
        setup.finish()?;
        events.kick();
        let control = Control { shared, stream_count, jack_count, channel_map_count };
        Ok(Self { control, events: Events(events) })
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.control.device()
    }
}

/// A sound device's notifications. It buffers up to 16, so a timeout or a dropped future loses none.
///
/// ```
/// use virtq::sound::{Event, JackInfo, Sound};
/// # use virtq::Spin;
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::SoundDevice::new().with_jack(JackInfo::default()));
///
/// let Sound { mut control, mut events } = Sound::new(device.transport(), machine.platform())?;
/// device.with(|host| host.set_jack_connected(0, true));
/// assert_eq!(events.next_event(Spin)?, Event::JackConnected(0));
/// assert!(control.jack_info(0, Spin)?.is_connected);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Events(Receiver);

impl Events {
    /// Takes the oldest event, if there is one. Its id is as the device sent it, and may be out of range.
    ///
    /// One that is too short is [`Error::BadReply`], and one that is too long is [`Error::BadLength`].
    /// Either discards only that event.
    #[doc(alias = "latest_notification")]
    pub fn try_next_event(&mut self) -> Result<Option<Event>, Error> {
        let Some(buffer) = self.0.peek()? else { return Ok(None) };
        let event = RawEvent::read_from_bytes(&buffer).map(Event::from).or(Err(Error::BadReply));
        self.0.release();
        event.map(Some)
    }

    /// Waits for an event.
    pub fn next_event(&mut self, wait: impl Wait) -> Result<Event, Error> {
        wait::block_on(self, wait, Self::try_next_event)
    }

    /// As [`next_event`](Self::next_event), on any executor.
    pub async fn next_event_async(&mut self) -> Result<Event, Error> {
        wait::await_on(self, Self::try_next_event).await
    }
}

forward_source!(Events => 0);
