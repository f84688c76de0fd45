//! Disks (§5.2).
//!
//! Calls on plain slices copy through buffers that the driver owns, unless the platform has
//! [direct DMA](crate::dma::DirectDma):
//!
//! ```
//! use virtq::{Blk, Spin};
//! use virtq_emu::{BlkDevice, Machine};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(BlkDevice::in_memory(1 << 20));
//! let mut disk = Blk::new(device.transport(), machine.platform())?;
//!
//! disk.write(7, &[0xab; 1024], Spin)?;
//! disk.flush(Spin)?;
//! let mut sector = [0; 512];
//! disk.read(8, &mut sector, Spin)?;
//! assert_eq!(sector, [0xab; 512]);
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! [`Request`]s own their buffers, so nothing is copied and a whole queue can be in flight:
//!
//! ```
//! use virtq::{Blk, Buffer, Spin, blk::Request, wait};
//! # let machine = virtq_emu::Machine::new();
//! # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
//! # let platform = machine.platform();
//! # let mut disk = Blk::new(device.transport(), machine.platform())?;
//!
//! for block in 0..32 {
//!     disk.submit(Request::read(block * 8, Buffer::new(&platform, 4096)?))?;
//! }
//! disk.kick();
//! for _ in 0..32 {
//!     let done = wait::block_on(&mut disk, Spin, Blk::pop)?;
//!     done.result?;
//!     assert_eq!(done.request.payload.len(), 4096);
//! }
//! # Ok::<(), virtq::Error>(())
//! ```

mod command;
mod driver;
mod id;
mod limits;
mod protocol;
mod request;
#[cfg(feature = "embedded-sdmmc")]
mod sdmmc;
mod setup;
mod slices;
mod subrequest;
mod transfer;

pub use driver::Blk;
pub use id::Id;
pub use request::{Completion, Operation, Request, Sector};

pub use crate::queue::{Payload, Scattered};
