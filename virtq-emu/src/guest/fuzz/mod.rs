//! Fuzzing a driver or a device model of your own.
//!
//! [`DriverHarness::run`] and [`device`] each turn any bytes into one deterministic run, and panic on a
//! finding. So each is the whole body of a `cargo fuzz` target. Under `cargo test`, a [`Campaign`] calls
//! the same function with random inputs.

mod behavior;
mod campaign;
#[allow(unsafe_code)]
mod context;
mod device_harness;
mod driver_harness;
mod input;
mod interceptor;
mod machine;
#[allow(unsafe_code)]
mod malformed_ring;
mod mutating_device;
mod register_faults;
#[allow(unsafe_code)]
mod registers;
mod report;
mod timeout;

pub use behavior::DeviceBehavior;
pub use campaign::{Campaign, Finding};
pub use context::FuzzContext;
pub use device_harness::{ServedRequest, device};
pub use driver_harness::DriverHarness;
pub use input::FuzzInput;
#[cfg(feature = "virtio-drivers")]
pub(super) use interceptor::Interceptor;
pub use machine::assert_no_leaks;
pub use mutating_device::MutatingDevice;
pub use registers::{FuzzPciFunction, FuzzPort};
pub use report::{IdleCause, RunReport};
