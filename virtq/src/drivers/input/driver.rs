//! The event queue and the status queue.

use zerocopy::{FromBytes, IntoBytes};

use crate::device::{Device, Needs, Setup};
use crate::drivers::support::copy;
use crate::logging::log_errors;
use crate::queue::{BufferPoolConfig, Receiver, Transmitter};
use crate::wait::{self, forward_source};
use crate::wire::input::{EVENTQ, Event, RawEvent, STATUSQ};
use crate::{DeviceType, Error, Features, Options, Platform, Transport, Wait};

/// The size of QEMU's event queue.
const EVENT_BUFFERS: u16 = 64;
const STATUS_BUFFERS: u16 = 8;

/// An input device. The [module](super) has an example.
///
/// The driver buffers up to 64 events, so a timeout or a dropped future loses none. A
/// [wait](crate::wait) on the driver ends with an event. Dropping it delivers the status events that
/// it accepted, as [`Transmitter`] describes, and then resets the device.
#[derive(Debug)]
pub struct Input {
    events: Receiver,
    status: Transmitter,
}

const NEEDS: Needs =
    Needs { device_type: DeviceType::INPUT, features: Features::empty(), queues: 2 };

impl Input {
    /// Initialises the device with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Initialises the device.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(INPUT, Self::create_queues(Setup::new(transport, platform, NEEDS, options)?))
    }

    fn create_queues(mut setup: Setup) -> Result<Self, Error> {
        let config = |count| BufferPoolConfig::new(count, size_of::<RawEvent>());
        let mut events = Receiver::new(&mut setup, EVENTQ, config(EVENT_BUFFERS))?;
        let status = Transmitter::new(&mut setup, STATUSQ, config(STATUS_BUFFERS))?;
        setup.finish()?;
        events.kick();
        Ok(Self { events, status })
    }

    /// Takes the oldest event, if there is one.
    ///
    /// One that is too short is [`Error::BadReply`], and one that is too long is
    /// [`Error::BadLength`]. Either discards only that event.
    pub fn try_next_event(&mut self) -> Result<Option<Event>, Error> {
        let Some(buffer) = self.events.peek()? else { return Ok(None) };
        let raw = RawEvent::read_from_bytes(&buffer).or(Err(Error::BadReply));
        self.events.release();
        Ok(Some(raw?.into()))
    }

    /// Waits for an event.
    pub fn next_event(&mut self, wait: impl Wait) -> Result<Event, Error> {
        wait::block_on(self, wait, Self::try_next_event)
    }

    /// As [`next_event`](Self::next_event), on any executor.
    pub async fn next_event_async(&mut self) -> Result<Event, Error> {
        wait::await_on(self, Self::try_next_event).await
    }

    /// Sends the device an event, such as an [`Event::Led`]. `None` means that no buffer is
    /// free until the device has read earlier ones.
    pub fn try_send(&mut self, event: Event) -> Result<Option<()>, Error> {
        submit_status(&mut self.status, event)
    }

    /// As [`try_send`](Self::try_send), waiting until the device has read the event. After a
    /// timeout, it may still read it.
    #[doc(alias = "set_led")]
    pub fn send(&mut self, event: Event, wait: impl Wait) -> Result<(), Error> {
        wait::block_on(&mut self.status, wait, send_once(event))
    }

    /// As [`send`](Self::send), on any executor.
    pub async fn send_async(&mut self, event: Event) -> Result<(), Error> {
        wait::await_on(&mut self.status, send_once(event)).await
    }

    /// Asks for an interrupt at the next event, as [`Queue::arm`](crate::Queue::arm) does.
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.events.arm()
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.events.disarm();
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.events.device()
    }
}

fn submit_status(status: &mut Transmitter, event: Event) -> Result<Option<()>, Error> {
    status.try_send(|buffer| Ok(_ = copy(buffer, RawEvent::from(event).as_bytes())))
}

/// A poll function that submits `event` once, and completes when the device has read it.
fn send_once(event: Event) -> impl FnMut(&mut Transmitter) -> Result<Option<()>, Error> {
    let mut is_sent = false;
    move |status| {
        is_sent = is_sent || submit_status(status, event)?.is_some();
        Ok((is_sent && status.is_drained()?).then_some(()))
    }
}

forward_source!(Input => events);
