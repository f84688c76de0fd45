//! Consoles and serial ports (§5.3).
//!
//! A [`Console`] is a stream of bytes in each direction:
//!
//! ```
//! use core::fmt::Write;
//! use virtq::{Blocking, Console, Spin, console::PortId};
//! use virtq_emu::{ConsoleDevice, Machine};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(ConsoleDevice::new());
//! let mut console = Console::new(device.transport(), machine.platform())?;
//!
//! writeln!(Blocking(&mut console, Spin), "{} cores online", 2)?;
//! assert_eq!(device.with(|host| host.port(PortId(0)).receive()), b"2 cores online\n");
//!
//! device.with(|host| host.port(PortId(0)).send(b"ls\n"));
//! let mut line = [0; 80];
//! let len = console.input.read(&mut line, Spin)?;
//! assert_eq!(&line[..len], b"ls\n");
//! device.assert_no_violations();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | Use a device's other ports, with hot plug | [`Ports`] |
//! | Print before set-up, or from a panic handler | [`Emergency`] |
//! | Use `core::fmt::Write`, or the `embedded-io` traits with that feature | [`Blocking`](crate::Blocking) |
//! | Use the `embedded-io-async` traits, with that feature | A [`Console`], [`Input`] or [`Output`] itself |

mod control;
mod emergency;
mod info;
mod ports;
mod queues;
mod stream;

pub use emergency::Emergency;
pub use info::{PortInfo, PortName, Selector};
pub use ports::Ports;
pub use stream::{Console, Input, Output};

pub use crate::wire::console::{PortId, Size};
