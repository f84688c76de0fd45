//! The GPU driver and the GPU device.

mod device;
pub mod driver;
mod edid;
mod framebuffers;
