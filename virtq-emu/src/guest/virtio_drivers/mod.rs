//! Runs the unmodified drivers and transports of [`virtio-drivers`](::virtio_drivers) 0.14 against
//! emulated devices. It needs the feature `virtio-drivers`, and a little-endian host, as that crate does.
//!
//! ```
//! use virtio_drivers::device::blk::VirtIOBlk;
//! use virtq_emu::guest::virtio_drivers::{EmulatedHal, EmulatedTransport};
//! use virtq_emu::{BlkDevice, Machine};
//!
//! let machine = Machine::new();
//! let device = machine.attach_mmio(BlkDevice::in_memory(4096));
//! // SAFETY: the crate's drivers give the device only memory from `EmulatedHal`.
//! let transport = unsafe { EmulatedTransport::new(&machine, &device) }?;
//! let mut disk = VirtIOBlk::<EmulatedHal, _>::new(transport)?;
//! disk.write_blocks(7, &[1; 512])?;
//! assert_eq!(device.counters().requests, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! That crate's hooks have no `self`. So a driver stays on the thread that made its transport, and a
//! thread has transports of one machine at a time. The feature also sets the one `safe-mmio` backend that
//! a program can have, so no other code in it can use `safe-mmio`.

mod hal;
mod mmio;
mod transport;

pub use hal::EmulatedHal;
pub use transport::{EmulatedTransport, ProbeError};

use crate::Interface;
use crate::fuzz::DriverHarness;

/// Returns a harness with the interfaces that `virtio-drivers` has, and the 32 entries that its largest
/// queues need. It allows the rules that the crate's shared initialisation code breaks.
///
/// ```
/// use virtio_drivers::device::rng::VirtIORng;
/// use virtq_emu::guest::virtio_drivers::{EmulatedHal, EmulatedTransport, create_harness};
///
/// let input = &[0; 16];
/// let report = create_harness().run(input, virtq_emu::RngDevice::scripted([7; 8]), |context, _| {
///     // SAFETY: the crate's drivers give the device only memory from `EmulatedHal`.
///     let transport = unsafe { EmulatedTransport::from_context(context) }?;
///     let mut rng = VirtIORng::<EmulatedHal, _>::new(transport)?;
///     context.check(rng.request_entropy(&mut [0; 8]));
///     Ok(())
/// });
/// assert_eq!(report.request_count, 1);
/// ```
pub fn create_harness() -> DriverHarness {
    DriverHarness::new()
        .interfaces(&[Interface::Mmio, Interface::LegacyMmio, Interface::Pci])
        .min_queue_size(32)
        .allow_rules(&["init.features-ok", "legacy.init", "mmio.direction", "pci.reset"])
}
