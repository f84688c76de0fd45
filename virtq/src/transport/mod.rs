//! The MMIO and PCI transports.
//!
//! A [`Transport`] implements a register protocol on top of [`Registers`], so the same code serves
//! mapped memory, port I/O, hypercalls and the emulator. The initialisation sequence and its barriers
//! belong to [`device`](crate::device).

#![allow(unsafe_code)]

mod any;
mod command_line;
mod control;
mod external;
mod interface;
mod mmio;
mod mmio_region;
pub mod pci;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
mod port_io;
mod registers;

pub use any::AnyTransport;
pub use command_line::{MmioParameter, MmioParameterError};
pub use interface::{Doorbell, QueueLimit, Transport};
pub use mmio::Mmio;
pub use mmio_region::MmioRegion;
pub use pci::Pci;
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
pub use port_io::PortIoRegion;
pub use registers::Registers;

pub(crate) use external::ExternalTransport;
pub(crate) use interface::forward_transport;
