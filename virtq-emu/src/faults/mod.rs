//! Quirks and fault injection for any device.
//!
//! A [`Personality`] goes in a [`Model`](crate::Model). Its [`Quirk`]s conform to the standard, and a
//! driver must work under all of them. Its [`Fault`]s do not, and a driver should answer each with an
//! error and lose no data. On a stepped machine, one seed always produces the same run.

mod corruption;
mod injector;
mod personality;

pub use personality::{Fault, Personality, Quirk, UnknownName};

pub(crate) use corruption::{force_completion, mutate_response};
pub(crate) use injector::{FaultInjector, InjectorAction};
