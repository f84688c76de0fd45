//! The standard's rules for drivers, and the report of a violation.

pub mod handshake;
pub(crate) mod hints;
mod log;
mod table;
mod violation;
pub(crate) mod violations;

pub use table::*;
pub use violation::Violation;

pub(crate) use log::Log;
pub(crate) use violation::violation;
