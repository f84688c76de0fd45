//! Emulated virtio devices that share memory with a driver in one process, and explain what the
//! driver did wrong.
//!
//! ```
//! use virtq::{Blk, Spin};
//! use virtq_emu::{BlkDevice, Machine};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(BlkDevice::in_memory(1 << 20));
//! let mut disk = Blk::new(device.transport(), machine.platform())?;
//! disk.write(7, &[1; 512], Spin)?;
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! Depend on it with `default-features = false`, which leaves out the command and its dependencies.
//! The `vhost-user` feature adds devices and drivers in other processes, `virtio-drivers` an adapter for
//! that crate, and `trace` the JSON form of a [`Trace`]. [`Device`] models a type of your own, and [`fuzz`]
//! fuzzes either side.
//!
//! Each module uses only those above it in this table. Only [`guest`] uses more of `virtq` than its
//! `wire` and `mem` modules, so neither half of a ring calls the other.
//!
//! | module | job |
//! |---|---|
//! | [`memory`] | Guest memory |
//! | [`rules`] | The standard's rules, and the report of a broken one |
//! | [`trace`] | A timeline of requests, kicks, interrupts and violations |
//! | [`queue`] | The device's half of split and packed rings |
//! | [`devices`] | The [`Device`] trait, and one module for each device type |
//! | [`faults`] | What makes any device awkward or hostile |
//! | `state` | A device's status, features, configuration and active queues, and [`Monitor`] presets |
//! | [`transport`] | The register models and the vhost-user back end |
//! | [`guest`] | [`Machine`]: the driver's side of all this |

#![cfg_attr(docsrs, feature(doc_cfg))]
#![deny(unsafe_code)]

#[allow(unsafe_code)]
pub mod memory;

pub mod rules;

pub mod trace;

pub mod queue;

pub mod devices;

pub mod faults;

mod state;

pub mod transport;

pub mod guest;

pub use devices::Device;
pub use devices::balloon::BalloonDevice;
pub use devices::blk::BlkDevice;
pub use devices::console::ConsoleDevice;
pub use devices::fs::FsDevice;
pub use devices::gpu::GpuDevice;
pub use devices::input::InputDevice;
pub use devices::net::NetDevice;
pub use devices::ninep::NinePDevice;
pub use devices::rng::RngDevice;
pub use devices::rtc::RtcDevice;
pub use devices::sound::SoundDevice;
pub use devices::vsock::VsockDevice;
pub use faults::Personality;
#[cfg(vhost_user)]
pub use guest::vhost_user::Remote;
pub use guest::{Attached, Machine, fuzz};
pub use rules::Violation;
pub use state::{Interface, Model, Monitor};
pub use trace::Trace;
