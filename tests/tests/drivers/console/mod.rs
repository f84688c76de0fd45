//! The console driver and the console device.

pub mod multiport;
pub mod single_port;
