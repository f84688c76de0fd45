//! The memory balloon, which gives the kernel's free pages to the host.
//!
//! ```
//! use virtq::balloon::{Page, Stat};
//! use virtq::{Balloon, Buffer, Spin};
//! use virtq_emu::{BalloonDevice, Machine};
//!
//! /// A kernel's own would hold a frame from its allocator, and free that in `Drop`.
//! struct Frame(Buffer);
//!
//! // SAFETY: a frame owns its 16 KiB, and this machine's device addresses are physical ones.
//! unsafe impl Page for Frame {
//!     const SIZE: usize = 16 * 1024;
//!
//!     fn physical_address(&self) -> u64 {
//!         self.0.address().get()
//!     }
//! }
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(BalloonDevice::new());
//! let allocate = || Buffer::new(&machine.platform(), Frame::SIZE).ok().map(Frame);
//! let mut balloon = Balloon::<Frame>::new(device.transport(), machine.platform())?;
//!
//! // A kernel does this at start-up, and after each `Device::config_change`.
//! device.with(|host| host.set_target(64));
//! let target = balloon.target()?;
//! assert_eq!(balloon.resize(target, allocate, Spin)?, 64);
//!
//! if let Some(statistics) = &mut balloon.statistics {
//!     statistics.wait_for_request(Spin)?;
//!     statistics.send([Stat::new(Stat::MEMFREE, 1 << 20)])?;
//! }
//! if let Some(reporter) = &mut balloon.reporter {
//!     reporter.report(std::iter::from_fn(allocate).take(4), Spin)?;
//! }
//! device.assert_no_violations();
//! # Ok::<(), virtq::Error>(())
//! ```
//!
//! The driver owns each [`Page`] that it is given, and returns it to the kernel by dropping it. It does so only
//! once the host has completed the request that releases the page, or has confirmed a reset. Otherwise the page
//! leaks. A page that comes back has arbitrary contents.

mod driver;
mod page_stack;
mod reporter;
mod statistics;

pub use driver::Balloon;
pub use reporter::Reporter;
pub use statistics::Statistics;

pub use crate::dma::Page;
pub use crate::wire::balloon::Stat;
