//! The transport-independent state of a device.
//!
//! Each file uses only those above it.
//!
//! | file | job |
//! |---|---|
//! | `interface`, `register` | The register interfaces, and 64-bit values in 32-bit registers |
//! | `interrupt`, `interrupt_router`, `interrupt_counter`, `interrupt_line` | Interrupts, their MSI-X vectors, and threads that wait for them |
//! | `interrupt_ack` | Whether a virtio-mmio driver acknowledges its interrupts |
//! | `negotiation` | The device status and the feature bits |
//! | `config` | The configuration space and its generation |
//! | `queue_table` | Each queue's registers, and the active queues |
//! | `monitor` | Presets that imitate a virtual machine monitor |
//! | `model` | The options that a device is attached with |
//! | `device` | [`DeviceState`], which sequences all of the above |
//! | `diagnosis` | Reports on a `DeviceState` |
//! | `shared` | A `DeviceState` that several threads access |

mod config;
mod device;
mod diagnosis;
mod interface;
mod interrupt;
mod interrupt_ack;
mod interrupt_counter;
mod interrupt_line;
mod interrupt_router;
mod model;
mod monitor;
mod negotiation;
mod queue_table;
mod register;
mod shared;

pub use interface::Interface;
pub use interrupt::Interrupt;
pub use model::Model;
pub use monitor::Monitor;
pub use shared::Counters;

pub(crate) use device::DeviceState;
#[cfg(vhost_user)]
pub(crate) use diagnosis::Diagnosis;
#[cfg(vhost_user)]
pub(crate) use interrupt_counter::InterruptCounter;
pub(crate) use interrupt_line::lock;
pub(crate) use queue_table::QueueSetup;
pub(crate) use register::{get_word, replace_word};
pub(crate) use shared::{PollMode, SharedState};
