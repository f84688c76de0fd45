//! Virtio over PCI, modern and legacy (§4.1).
//!
//! ```no_run
//! use virtq::pci::{self, Apertures, Ecam, Mapping};
//! use virtq::{Blk, DeviceType, Pci, Pool};
//!
//! static DMA: Pool<{ 256 * 1024 }> = Pool::new();
//!
//! // SAFETY: these are the addresses of QEMU's RISC-V `virt` machine, this kernel runs with virtual
//! // addresses equal to physical ones, and nothing else uses the bus.
//! unsafe {
//!     let platform = DMA.identity_mapped();
//!     let bus = Ecam::new(0x3000_0000 as *mut u8, 256 << 20)?;
//!     // Omit this where firmware has assigned the BARs.
//!     pci::assign_bars(&bus, Apertures { memory: 0x4000_0000..0x8000_0000, io: 0..0x1_0000 })?;
//!     let mapping = Mapping::IDENTITY.io_at(0x0300_0000);
//!
//!     let mut functions = pci::scan(&bus);
//!     if let Some(function) = functions.find(|function| function.device_type() == Some(DeviceType::BLOCK))
//!         && let Some(transport) = Pci::probe(function, mapping)?
//!     {
//!         let disk = Blk::new(transport, platform)?;
//!     }
//! }
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! A kernel can replace each step:
//!
//! | step | provided | replacement |
//! |---|---|---|
//! | Access configuration space | [`Ecam`], or `ConfigPorts` on x86 | [`ConfigAccess`] |
//! | Assign BAR addresses | [`assign_bars`] | Firmware, or any other code |
//! | Enumerate functions | [`scan`] | [`Function::at`] |
//! | Map the BARs | [`Mapping`] | A closure: see [`MapBars`] |

mod assign;
mod bars;
mod config;
mod function;
mod mapping;
mod msix;
mod probe;
mod scan;
mod transport;

pub use assign::{Apertures, assign_bars};
#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
pub use config::ConfigPorts;
pub use config::{ConfigAccess, Ecam};
pub use function::Function;
pub use mapping::{BarRegion, BarRegisters, BarSpace, MapBars, Mapping};
pub use scan::{Scan, scan};
pub use transport::Pci;

pub use crate::wire::pci::{Message, PciAddress};
