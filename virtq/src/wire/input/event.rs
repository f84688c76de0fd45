//! Decoded events.

use super::{AbsoluteAxis, EventKind, Key, Led, RawEvent, RelativeAxis};
use crate::wire::{Le16, Le32};

/// An input event from the device, or a status event from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// The end of a group of simultaneous events, such as the two axes of one movement.
    #[doc(alias = "SYN_REPORT")]
    Report,
    /// The host lost events, so those up to the next `Report` are an incomplete group.
    #[doc(alias = "SYN_DROPPED")]
    Dropped,
    /// A key or button changed.
    Key(Key, KeyState),
    /// A mouse or wheel moved by this much.
    Relative(RelativeAxis, i32),
    /// A pen, finger or stick is now at this position.
    Absolute(AbsoluteAxis, i32),
    /// An LED is on, or off.
    Led(Led, bool),
    /// Any other event. The standard asks drivers to ignore those that they do not know.
    Other {
        /// Its type.
        kind: EventKind,
        /// Its code.
        code: u16,
        /// Its value.
        value: i32,
    },
}

/// The value of a key event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KeyState {
    /// It was released.
    Released = 0,
    /// It was pressed.
    Pressed = 1,
    /// It is being held, and the host repeats it.
    Repeated = 2,
}

const REPORT: u16 = 0;
const DROPPED: u16 = 3;

impl From<RawEvent> for Event {
    fn from(raw: RawEvent) -> Self {
        let (kind, code) = (EventKind(raw.type_.get()), raw.code.get());
        match (kind, raw.value.get().cast_signed()) {
            (EventKind::EV_SYN, 0) if code == REPORT => Self::Report,
            (EventKind::EV_SYN, 0) if code == DROPPED => Self::Dropped,
            (EventKind::EV_KEY, 0) => Self::Key(Key(code), KeyState::Released),
            (EventKind::EV_KEY, 1) => Self::Key(Key(code), KeyState::Pressed),
            (EventKind::EV_KEY, 2) => Self::Key(Key(code), KeyState::Repeated),
            (EventKind::EV_REL, value) => Self::Relative(RelativeAxis(code), value),
            (EventKind::EV_ABS, value) => Self::Absolute(AbsoluteAxis(code), value),
            (EventKind::EV_LED, value @ (0 | 1)) => Self::Led(Led(code), value == 1),
            (_, value) => Self::Other { kind, code, value },
        }
    }
}

impl Event {
    /// Its evdev type, code and value.
    ///
    /// ```
    /// use virtq::input::{Event, Key, KeyState};
    ///
    /// assert_eq!(Event::Key(Key::KEY_A, KeyState::Pressed).to_evdev(), (1, 30, 1));
    /// ```
    pub fn to_evdev(self) -> (u16, u16, u32) {
        let (kind, code, value) = match self {
            Self::Report => (EventKind::EV_SYN, REPORT, 0),
            Self::Dropped => (EventKind::EV_SYN, DROPPED, 0),
            Self::Key(key, state) => (EventKind::EV_KEY, key.0, state as i32),
            Self::Relative(axis, value) => (EventKind::EV_REL, axis.0, value),
            Self::Absolute(axis, value) => (EventKind::EV_ABS, axis.0, value),
            Self::Led(led, on) => (EventKind::EV_LED, led.0, on.into()),
            Self::Other { kind, code, value } => (kind, code, value),
        };
        (kind.0, code, value.cast_unsigned())
    }
}

impl From<Event> for RawEvent {
    fn from(event: Event) -> Self {
        let (type_, code, value) = event.to_evdev();
        Self { type_: Le16::new(type_), code: Le16::new(code), value: Le32::new(value) }
    }
}
