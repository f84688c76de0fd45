//! Finding devices.

use virtq::pci::{self, Function, Mapping};
use virtq::{AnyTransport, Error, Mmio, Pci};

use crate::{arch, interrupts};

/// A row of virtio-mmio slots, as the machine's device tree would describe it.
pub struct MmioSlots {
    pub base: usize,
    pub count: usize,
    pub stride: usize,
    /// The first slot's interrupt line. The others follow it.
    pub first_line: usize,
}

/// A location that may hold a virtio device.
pub enum Slot<'a> {
    Mmio { base: usize, len: usize },
    Pci(Function<'a>, Mapping),
}

impl Slot<'_> {
    /// The way to the device, if there is one.
    ///
    /// # Safety
    ///
    /// The machine has this slot. Its last transport has been dropped, with the driver and each `Device` and
    /// `Interrupts` that shared it.
    pub unsafe fn open(&self) -> Result<Option<AnyTransport>, Error> {
        Ok(match *self {
            Self::Mmio { base, len } => {
                // SAFETY: the machine has a slot here, and nothing else drives it.
                unsafe { Mmio::probe(base as *mut u8, len) }?.map(Into::into)
            }
            Self::Pci(function, mapping) => {
                let messages = interrupts::list_messages(function.msix_vectors().into());
                // SAFETY: nothing else drives the function, and each message has a handler.
                unsafe { Pci::probe_msix(function, mapping, &messages) }?.map(Into::into)
            }
        })
    }
}

/// Calls `visit` for each MMIO slot and each PCI function.
pub fn for_each_slot(visit: fn(&Slot) -> Result<(), Error>) -> Result<(), Error> {
    let MmioSlots { base, count, stride, first_line } = arch::mmio();
    for index in 0..count {
        arch::enable_line(first_line + index);
        visit(&Slot::Mmio { base: base + index * stride, len: stride })?;
    }
    let (bus, mapping) = arch::pci()?;
    pci::scan(&bus).try_for_each(|function| visit(&Slot::Pci(function, mapping)))
}
