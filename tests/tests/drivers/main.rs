//! Each driver, with its emulated device.

mod balloon;
mod blk;
mod common;
mod console;
mod fs;
mod gpu;
mod input;
mod net;
mod ninep;
mod rng;
mod rtc;
mod sound;
mod stepping_transport;
mod vsock;
