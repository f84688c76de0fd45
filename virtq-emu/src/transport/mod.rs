//! The register models of virtio-mmio and PCI, and the vhost-user back end.

mod mmio;
mod pci;
#[cfg(vhost_user)]
pub mod vhost_user;

pub use crate::state::{Counters, Interface, Interrupt, Model, Monitor};

pub(crate) use mmio::MmioModel;
pub(crate) use pci::PciModel;
