//! Real-time clocks and their alarms (§5.23).
//!
//! Each request is a [`Command`], which [`Rtc`] sends by polling, blocking or `async`.
//!
//! ```
//! use core::time::Duration;
//! use virtq::rtc::{ClockId, ClockType, Command};
//! use virtq::{Rtc, Spin};
//! use virtq_emu::{Machine, RtcDevice};
//!
//! let (machine, now) = (Machine::new(), Duration::from_secs(1_800_000_000));
//! let device = machine.attach_mmio(RtcDevice::new().with_clock(ClockType::UTC, now).with_alarm());
//! let mut rtc = Rtc::new(device.transport(), machine.platform())?;
//!
//! let clock = ClockId(0);
//! assert_eq!(rtc.call(Command::read_capabilities(clock), Spin)?.clock_type, ClockType::UTC);
//! assert_eq!(rtc.call(Command::read(clock), Spin)?, now);
//!
//! let mut alarms = rtc.take_alarms().expect("the device has alarms");
//! rtc.call(Command::set_alarm(clock, now + Duration::from_secs(60), true), Spin)?;
//! device.with(|host| host.advance(Duration::from_secs(60)));
//! assert_eq!(alarms.next_alarm(Spin)?, clock);
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```

mod command;
mod driver;

pub use command::{Alarm, Capabilities, Command, CrossTimestamp};
pub use driver::{Alarms, Rtc};

pub use crate::wire::rtc::{ClockId, ClockType, Counter, Smearing};
