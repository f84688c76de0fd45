//! A keyboard, mouse or tablet that a test controls (§5.8).

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use virtq::wire::input::{
    AbsInfo, AbsoluteAxis, AxisInfo, Config, DevIds, EVENTQ, Event, EventKind, Ids, Key, KeyState,
    Led, Property, RawEvent, RelativeAxis, STATUSQ,
};
use virtq::wire::{ByteOrder, DeviceType, QueueIndex};
use zerocopy::IntoBytes;

use super::{ConfigRules, Device, Queues};
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

const BUTTONS: [Key; 3] = [Key::BTN_LEFT, Key::BTN_RIGHT, Key::BTN_MIDDLE];

/// An input device. Events wait for the driver's buffers, so none is dropped.
///
/// ```
/// use virtq::input::{AbsoluteAxis, Event, Input};
/// use virtq::Spin;
/// use virtq_emu::{InputDevice, Machine};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(InputDevice::tablet().with_serial("pen-1"));
/// let mut tablet = Input::new(device.transport(), machine.platform())?;
/// assert_eq!(tablet.serial()?, "pen-1");
///
/// let moved = Event::Absolute(AbsoluteAxis::ABS_X, 100);
/// device.with(|host| host.inject([moved, Event::Report]));
/// assert_eq!(tablet.next_event(Spin)?, moved);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct InputDevice {
    /// The configuration data for each `select` and `subselect`.
    responses: BTreeMap<[u8; 2], Vec<u8>>,
    query: [u8; 2],
    /// Which of `select` and `subsel` have been written since a response was last read.
    is_written: [bool; 2],
    events: VecDeque<Event>,
    status_events: Vec<Event>,
    lit_leds: BTreeSet<Led>,
}

impl InputDevice {
    /// The maximum number of events that [`take_status`](Self::take_status) keeps.
    pub const MAX_STATUS: usize = 1 << 16;

    /// A device with a name and no capabilities.
    pub fn new(name: impl Into<Vec<u8>>) -> Self {
        Self::default().with_answer(Config::ID_NAME, 0, name)
    }

    /// A device with keys 1 to 127, and the three usual LEDs.
    pub fn keyboard() -> Self {
        let leds = [Led::LED_NUML, Led::LED_CAPSL, Led::LED_SCROLLL];
        Self::new("virtq keyboard")
            .with_codes(EventKind::EV_KEY, 1..128_u16)
            .with_codes(EventKind::EV_LED, leds)
    }

    /// A device with three buttons, two relative axes and a wheel.
    pub fn mouse() -> Self {
        let axes = [RelativeAxis::REL_X, RelativeAxis::REL_Y, RelativeAxis::REL_WHEEL];
        Self::new("virtq mouse")
            .with_codes(EventKind::EV_KEY, BUTTONS)
            .with_codes(EventKind::EV_REL, axes)
    }

    /// A device with three buttons, and two absolute axes from 0 to 32767.
    pub fn tablet() -> Self {
        let range = AxisInfo { max: 32767, ..AxisInfo::default() };
        let tablet = Self::new("virtq tablet").with_codes(EventKind::EV_KEY, BUTTONS);
        tablet.with_axis(AbsoluteAxis::ABS_X, range).with_axis(AbsoluteAxis::ABS_Y, range)
    }

    /// Sets the serial number.
    #[must_use]
    pub fn with_serial(self, serial: impl Into<Vec<u8>>) -> Self {
        self.with_answer(Config::ID_SERIAL, 0, serial)
    }

    /// Sets the bus type, vendor, product and version.
    #[must_use]
    pub fn with_ids(self, ids: Ids) -> Self {
        self.with_answer(Config::ID_DEVIDS, 0, DevIds::from(ids).as_bytes())
    }

    /// Adds properties.
    ///
    /// # Panics
    ///
    /// If one is over 1023, which the configuration cannot represent.
    #[must_use]
    #[track_caller]
    pub fn with_properties(self, properties: impl IntoIterator<Item = Property>) -> Self {
        self.set_bits([Config::PROP_BITS, 0], properties)
    }

    /// Adds a kind of event, and keys, axes or LEDs of that kind.
    ///
    /// # Panics
    ///
    /// If the kind is over 255 or a code is over 1023, which the configuration cannot represent.
    #[must_use]
    #[track_caller]
    pub fn with_codes(self, kind: EventKind, codes: impl IntoIterator<Item: Into<u16>>) -> Self {
        self.set_bits([Config::EV_BITS, kind.0.try_into().expect("a kind is under 256")], codes)
    }

    /// Adds an absolute axis.
    ///
    /// # Panics
    ///
    /// If its code is over 255, which the configuration cannot represent.
    #[must_use]
    #[track_caller]
    pub fn with_axis(self, axis: AbsoluteAxis, info: AxisInfo) -> Self {
        let subselect = axis.0.try_into().expect("an axis is under 256");
        let device = self.with_codes(EventKind::EV_ABS, [axis]);
        device.with_answer(Config::ABS_INFO, subselect, AbsInfo::from(info).as_bytes())
    }

    /// Sets the response to one configuration query, valid or not. If it has more than 128 bytes, `size`
    /// reports that, up to 255.
    #[must_use]
    pub fn with_answer(mut self, select: u8, subselect: u8, response: impl Into<Vec<u8>>) -> Self {
        self.responses.insert([select, subselect], response.into());
        self
    }

    /// Sends `events` unchecked. A real device ends each group with an [`Event::Report`].
    pub fn inject(&mut self, events: impl IntoIterator<Item = Event>) {
        self.events.extend(events);
    }

    /// Presses a key and releases it, with a report after each.
    pub fn tap(&mut self, key: Key) {
        for state in [KeyState::Pressed, KeyState::Released] {
            self.inject([Event::Key(key, state), Event::Report]);
        }
    }

    /// Whether the driver has turned this LED on. A reset turns it off.
    pub fn is_lit(&self, led: Led) -> bool {
        self.lit_leds.contains(&led)
    }

    /// Takes the events that the driver sent: the first [`MAX_STATUS`](Self::MAX_STATUS) since the
    /// last call.
    pub fn take_status(&mut self) -> Vec<Event> {
        #[expect(clippy::drain_collect, reason = "`mem::take` would make the next event allocate")]
        self.status_events.drain(..).collect()
    }

    #[track_caller]
    fn set_bits(mut self, query: [u8; 2], codes: impl IntoIterator<Item: Into<u16>>) -> Self {
        let bitmap = self.responses.entry(query).or_insert_with(|| vec![0]);
        for code in codes {
            let code = usize::from(code.into());
            assert!(code < 1024, "a code is under 1024, and {code} is not");
            bitmap.resize(bitmap.len().max(code / 8 + 1), 0);
            bitmap[code / 8] |= 1 << (code % 8);
        }
        self
    }

    fn build_config(&self) -> Config {
        let [select, subsel] = self.query;
        let data = self.responses.get(&self.query).map_or(&[][..], Vec::as_slice);
        let size = data.len().try_into().unwrap_or(u8::MAX);
        let mut config = Config { select, subsel, size, ..Config::default() };
        let len = data.len().min(config.u.len());
        config.u[..len].copy_from_slice(&data[..len]);
        config
    }

    fn send_event(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
        if readable != 0 || writable < size_of::<RawEvent>() as u64 {
            return Err(invalid_buffer("an event buffer", chain)
                .with_hint("queue 0 takes buffers of 8 bytes, with WRITE set"));
        }
        let Some(event) = self.events.pop_front() else { return Ok(Outcome::Later) };
        chain.writer.write(RawEvent::from(event).as_bytes());
        Ok(Outcome::Done)
    }

    fn handle_status_event(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        if chain.reader.remaining() < size_of::<RawEvent>() as u64 {
            return Err(invalid_buffer("a status buffer", chain)
                .with_hint("queue 1 takes events of 8 bytes, with WRITE clear"));
        }
        let mut raw = RawEvent::default();
        chain.reader.read(raw.as_mut_bytes());
        let event = Event::from(raw);
        match event {
            Event::Led(led, false) => _ = self.lit_leds.remove(&led),
            // Any value but 0 turns an LED on.
            _ if raw.type_.get() == EventKind::EV_LED.0 => {
                _ = self.lit_leds.insert(Led(raw.code.get()))
            }
            _ => {}
        }
        if self.status_events.len() < Self::MAX_STATUS {
            self.status_events.push(event);
        }
        Ok(Outcome::Done)
    }
}

fn invalid_buffer(subject: &str, chain: &Chain<'_>) -> Violation {
    let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
    let message = format!("{subject} has {readable} readable and {writable} writable bytes");
    Violation::new(rules::INPUT_EVENTS, message)
}

impl Device for InputDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::INPUT
    }

    fn queue_count(&self) -> u16 {
        2
    }

    fn is_stream(&self, queue: QueueIndex) -> bool {
        queue == EVENTQ
    }

    fn config_rules(&self) -> ConfigRules {
        let hint = "write `select` at 0 and `subsel` at 1, a byte each; the device sets the rest";
        ConfigRules::default().read_only(2..size_of::<Config>(), rules::INPUT_QUERY, hint)
    }

    fn config(&self, _: ByteOrder) -> Vec<u8> {
        self.build_config().as_bytes().to_vec()
    }

    fn config_equals(&self, bytes: &[u8], _: ByteOrder) -> bool {
        self.build_config().as_bytes() == bytes
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], _: ByteOrder) {
        self.query.iter_mut().skip(offset).zip(bytes).for_each(|(field, &byte)| *field = byte);
        self.is_written.iter_mut().skip(offset).take(bytes.len()).for_each(|flag| *flag = true);
    }

    fn check_config_read(&mut self, offset: usize, len: usize) -> Result<(), Violation> {
        if offset + len <= self.query.len() {
            return Ok(());
        }
        let (written, missing) = match std::mem::take(&mut self.is_written) {
            [true, false] => ("select", "subsel"),
            [false, true] => ("subsel", "select"),
            _ => return Ok(()),
        };
        Err(violation!(
            rules::INPUT_SELECT,
            "a query writes `{written}` and not `{missing}`",
            "write both before reading `size`, even if one is 0 or unchanged",
            written,
            missing
        ))
    }

    fn reset(&mut self) {
        (self.query, self.is_written) = ([0; 2], [false; 2]);
        self.lit_leds.clear();
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(STATUSQ, |chain| self.handle_status_event(chain))?;
        queues.serve(EVENTQ, |chain| self.send_event(chain))
    }
}
