//! One [`DeviceTarget`](super::target::DeviceTarget) for each device type.

pub mod balloon;
pub mod blk;
pub mod console;
pub mod fs;
pub mod gpu;
pub mod input;
pub mod net;
pub mod ninep;
pub mod rng;
pub mod rtc;
pub mod sound;
pub mod vsock;
