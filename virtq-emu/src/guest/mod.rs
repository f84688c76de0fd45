//! The driver's side: a machine in one process, a vhost-user front end, and malformed rings.

pub mod fuzz;
#[allow(unsafe_code)]
mod machine;
pub mod malformed;
#[cfg(vhost_user)]
pub mod vhost_user;
#[cfg(feature = "virtio-drivers")]
#[allow(unsafe_code)]
pub mod virtio_drivers;

pub use machine::{Attached, Machine, MachinePlatform, PciFunction, Port, Threading};
