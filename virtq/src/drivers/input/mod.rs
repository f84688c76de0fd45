//! Keyboards, mice and tablets (§5.8).
//!
//! ```
//! use virtq::input::{Event, Input, Key, KeyState, Led};
//! use virtq::Spin;
//! use virtq_emu::{InputDevice, Machine};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(InputDevice::keyboard());
//! let mut keyboard = Input::new(device.transport(), machine.platform())?;
//! assert!(keyboard.keys()?.contains(Key::KEY_CAPSLOCK));
//!
//! device.with(|host| host.tap(Key::KEY_CAPSLOCK));
//! if let Event::Key(Key::KEY_CAPSLOCK, KeyState::Pressed) = keyboard.next_event(Spin)? {
//!     keyboard.send(Event::Led(Led::LED_CAPSL, true), Spin)?;
//! }
//! assert!(device.with(|host| host.is_lit(Led::LED_CAPSL)));
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! A device does not report its type. A mouse has [`relative_axes`](Input::relative_axes), a
//! tablet has [`absolute_axes`](Input::absolute_axes), and a keyboard has letters among its
//! [`keys`](Input::keys). Key codes are physical positions, so the kernel applies the layout.

mod axis;
mod driver;
mod queries;

pub use driver::Input;
pub use queries::{Codes, InputName};

pub use crate::wire::input::{
    AbsoluteAxis, AxisInfo, Event, EventKind, Ids, Key, KeyState, Led, Property, RelativeAxis,
};
