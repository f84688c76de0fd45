//! The same disk on PCI, with no firmware: assign BARs, scan, set up MSI-X and read.

#![no_std]
#![no_main]

use footprint as _;
use virtq::pci::{self, Apertures, Ecam, Mapping, Message};
use virtq::{Blk, Error, Pci, Pool, Spin};

static DMA: Pool<{ 256 * 1024 }> = Pool::new();

#[unsafe(no_mangle)]
fn _start(
    base: *mut u8,
    apertures: Apertures,
    mapping: Mapping,
    messages: &[Message],
    data: &mut [u8],
) -> Result<(), Error> {
    // SAFETY: this never runs.
    unsafe {
        let bus = Ecam::new(base, 256 << 20)?;
        pci::assign_bars(&bus, apertures)?;
        for function in pci::scan(&bus) {
            if let Some(transport) = Pci::probe_msix(function, mapping, messages)? {
                Blk::new(transport, DMA.identity_mapped())?.read(0, data, Spin)?;
            }
        }
    }
    Ok(())
}
