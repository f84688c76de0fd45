//! The input device (§5.8).
//!
//! It has no legacy form. Where a legacy transport carries one, it is little-endian all the same.

mod codes;
mod event;

pub use codes::{AbsoluteAxis, EventKind, Key, Led, Property, RelativeAxis};
pub use event::{Event, KeyState};

use super::{Le16, Le32, QueueIndex};

/// The queue of events from the device.
pub const EVENTQ: QueueIndex = QueueIndex(0);
/// The queue of events from the driver, such as changes to LEDs.
pub const STATUSQ: QueueIndex = QueueIndex(1);

crate::wire_struct! {
    /// The device's configuration, which shows the result of one query at a time.
    #[doc(alias = "virtio_input_config")]
    #[repr(C, align(4))]
    pub struct Config: size 136, align 4 {
        /// The query: one of this struct's constants.
        0 => select: u8,
        /// The event type or axis that the query refers to, or 0.
        1 => subsel: u8,
        /// The length of the result, or 0 if there is none.
        2 => size: u8,
        /// Unused.
        3 => reserved: [u8; 5],
        /// The result. A device's configuration may end with its longest result.
        8 => u: [u8; 128],
    }

    /// The result of [`Config::ABS_INFO`]. Each value is signed.
    #[doc(alias = "virtio_input_absinfo")]
    #[repr(C, align(4))]
    pub struct AbsInfo: size 20, align 4 {
        /// The minimum position.
        0 => min: Le32,
        /// The maximum position.
        4 => max: Le32,
        /// The noise threshold.
        8 => fuzz: Le32,
        /// The size of the dead zone.
        12 => flat: Le32,
        /// Units in a millimetre or a radian.
        16 => res: Le32,
    }

    /// The result of [`Config::ID_DEVIDS`].
    #[doc(alias = "virtio_input_devids")]
    #[repr(C, align(2))]
    pub struct DevIds: size 8, align 2 {
        /// The type of bus.
        0 => bustype: Le16,
        /// The vendor ID.
        2 => vendor: Le16,
        /// The product ID.
        4 => product: Le16,
        /// The product version.
        6 => version: Le16,
    }

    /// The message on both queues. It converts to and from an [`Event`] losslessly.
    #[doc(alias = "virtio_input_event")]
    #[repr(C, align(4))]
    pub struct RawEvent: size 8, align 4 {
        /// An [`EventKind`].
        0 => type_: Le16,
        /// The key, axis or LED.
        2 => code: Le16,
        /// Its state, position or movement, signed.
        4 => value: Le32,
    }
}

impl Config {
    /// Selects the name, as text.
    pub const ID_NAME: u8 = 0x01;
    /// Selects the serial number, as text.
    pub const ID_SERIAL: u8 = 0x02;
    /// Selects the [`DevIds`].
    pub const ID_DEVIDS: u8 = 0x03;
    /// Selects the [`Property`] bitmap.
    pub const PROP_BITS: u8 = 0x10;
    /// Selects the bitmap of supported codes for the event type in `subsel`.
    pub const EV_BITS: u8 = 0x11;
    /// Selects the [`AbsInfo`] of the axis in `subsel`.
    pub const ABS_INFO: u8 = 0x12;
}

/// A device's identity, as in Linux's `input_id`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ids {
    /// The type of bus: 3 for USB, or 6 for a virtual device.
    pub bus: u16,
    /// The vendor ID.
    pub vendor: u16,
    /// The product ID.
    pub product: u16,
    /// The product version.
    pub version: u16,
}

/// An absolute axis, as the device describes it. Its events may be outside the range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisInfo {
    /// The minimum position.
    pub min: i32,
    /// The maximum position.
    pub max: i32,
    /// Changes up to this size may be noise.
    pub fuzz: i32,
    /// The radius of the dead zone around the centre.
    pub flat: i32,
    /// Units in a millimetre or a radian, or 0 if that is not known.
    pub resolution: i32,
}

macro_rules! convert {
    ($raw:ident, $plain:ident, $endian:ident: $($raw_field:ident = $field:ident),+) => {
        impl From<$raw> for $plain {
            fn from(raw: $raw) -> Self {
                Self { $($field: raw.$raw_field.get() as _),+ }
            }
        }

        impl From<$plain> for $raw {
            fn from(plain: $plain) -> Self {
                Self { $($raw_field: $endian::new(plain.$field as _)),+ }
            }
        }
    };
}

convert!(DevIds, Ids, Le16: bustype = bus, vendor = vendor, product = product, version = version);
convert!(AbsInfo, AxisInfo, Le32: min = min, max = max, fuzz = fuzz, flat = flat, res = resolution);
