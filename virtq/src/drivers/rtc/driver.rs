//! The request queue and the alarm queue.

use zerocopy::FromBytes;

use super::command::{Command, MAX_MESSAGE_LEN, Message};
use crate::device::{Device, Needs, Setup};
use crate::logging::log_errors;
use crate::queue::{BufferPoolConfig, Receiver, SerialQueue};
use crate::wait::{self, Source, forward_source};
use crate::wire::rtc::{ALARM, ALARMQ, ClockId, ClockMessage, Head, REQUESTQ};
use crate::{DeviceType, Error, Options, Platform, Transport, Wait};

/// The device keeps a notification for which it has no buffer, so a few are enough.
const ALARM_BUFFERS: u16 = 4;

const NEEDS: Needs = Needs { device_type: DeviceType::RTC, features: ALARM, queues: 2 };

/// A device with any number of clocks. The [module](super) has an example.
///
/// One command is in flight at a time. After a timeout or a cancellation, the next call waits for the
/// earlier command and discards its response, so a reading is never stale and alarm changes stay in
/// order. The device is reset when this and its [`Alarms`] have both been dropped.
#[derive(Debug)]
pub struct Rtc {
    requests: SerialQueue,
    /// The command in flight, if [`try_call`](Self::try_call) sent it.
    polled: Option<Message>,
    alarms: Option<Alarms>,
}

impl Rtc {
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
        log_errors!(RTC, Self::create_queues(Setup::new(transport, platform, NEEDS, options)?))
    }

    fn create_queues(mut setup: Setup) -> Result<Self, Error> {
        let requests = SerialQueue::new(&mut setup, REQUESTQ, 2 * MAX_MESSAGE_LEN)?;
        let config = BufferPoolConfig::new(ALARM_BUFFERS, size_of::<ClockMessage>());
        let has_alarms = setup.device().features().contains(ALARM);
        let mut alarms =
            has_alarms.then(|| Receiver::new(&mut setup, ALARMQ, config)).transpose()?;
        setup.finish()?;
        alarms.iter_mut().for_each(Receiver::kick);
        Ok(Self { requests, polled: None, alarms: alarms.map(Alarms) })
    }

    /// Sends `command` unless the previous call of this method did, and takes its response if there is one.
    pub fn try_call<T>(&mut self, command: Command<T>) -> Result<Option<T>, Error> {
        let mut sent = self.polled.take();
        let result = self.poll_command(&command, &mut sent);
        self.polled = sent;
        result
    }

    /// Sends `command`, and waits for its response. After a timeout, the device may still perform it.
    pub fn call<T>(&mut self, command: Command<T>, wait: impl Wait) -> Result<T, Error> {
        let mut sent = None;
        self.polled = None;
        wait::block_on(self, wait, |rtc| rtc.poll_command(&command, &mut sent))
    }

    /// As [`call`](Self::call), on any executor.
    pub async fn call_async<T>(&mut self, command: Command<T>) -> Result<T, Error> {
        let mut sent = None;
        self.polled = None;
        wait::await_on(self, |rtc| rtc.poll_command(&command, &mut sent)).await
    }

    /// Takes the queue of alarm notifications, which another task or thread can then wait on. It is
    /// `None` if the device has no alarms, or after the first call.
    pub fn take_alarms(&mut self) -> Option<Alarms> {
        self.alarms.take()
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.requests.device()
    }

    /// `sent` is the message that the caller has in flight. The response to any other is discarded.
    fn poll_command<T>(
        &mut self,
        command: &Command<T>,
        sent: &mut Option<Message>,
    ) -> Result<Option<T>, Error> {
        let (message, features) = (command.message, self.device().features());
        if *sent != Some(message) {
            if !features.contains(message.required_features) {
                return Err(Error::missing_features(DeviceType::RTC, message.required_features));
            }
            *sent = None;
            if !self.requests.is_idle() && self.requests.pop()?.is_none() {
                return Ok(None);
            }
            self.requests.send(message.as_bytes(), message.response_len.into())?;
            *sent = Some(message);
        }
        let Some(done) = self.requests.pop()? else { return Ok(None) };
        *sent = None;
        command.decode_response(done.response()?, features).map(Some)
    }
}

forward_source!(Rtc => requests);

/// The alarm notifications of an [`Rtc`]. A timeout or a dropped future loses none.
///
/// An alarm may survive a reset, and a notification may be obsolete by the time that it is read. So
/// read the clock to confirm that the expected time has come.
#[derive(Debug)]
pub struct Alarms(Receiver);

impl Alarms {
    /// Takes the oldest notification, if there is one, and returns the clock whose alarm expired.
    ///
    /// One that is too short or has an unknown type is [`Error::BadReply`], and one that is too long is
    /// [`Error::BadLength`]. Either discards only that notification.
    pub fn try_next_alarm(&mut self) -> Result<Option<ClockId>, Error> {
        let Some(buffer) = self.0.peek()? else { return Ok(None) };
        let message = ClockMessage::read_from_bytes(&buffer).ok();
        self.0.release();
        let message = message.filter(|message| message.head.msg_type.get() == Head::NOTIF_ALARM);
        Ok(Some(ClockId(message.ok_or(Error::BadReply)?.clock_id.get())))
    }

    /// Waits for a notification.
    pub fn next_alarm(&mut self, wait: impl Wait) -> Result<ClockId, Error> {
        wait::block_on(self, wait, Self::try_next_alarm)
    }

    /// As [`next_alarm`](Self::next_alarm), on any executor.
    pub async fn next_alarm_async(&mut self) -> Result<ClockId, Error> {
        wait::await_on(self, Self::try_next_alarm).await
    }

    /// Requests an interrupt at the next notification, as [`Queue::arm`](crate::Queue::arm) does.
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.0.arm()
    }
}

forward_source!(Alarms => 0);
