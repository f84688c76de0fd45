//! Finds the device of a run as a kernel would.

use virtq::pci::{self, Apertures, ConfigAccess, Message, PciAddress};
use virtq::{AnyTransport, Error, Pci};
use virtq_emu::Device;
use virtq_emu::fuzz::{FuzzContext, FuzzInput, FuzzPciFunction, FuzzPort};

/// As [`FuzzContext::transport`]. On PCI, `input` selects BAR assignment, MSI-X and an aliased bus.
pub fn probe_device<D: Device>(
    context: &FuzzContext<'_, D>,
    input: &mut FuzzInput<'_>,
) -> Result<AnyTransport<FuzzPort, FuzzPort>, Error> {
    if !context.interface.is_pci() {
        return context.transport();
    }
    let flags = input.read_u8();
    let is_aliased = flags & 8 != 0 && context.has_faulty_registers();
    // SAFETY: the device is stepped, so it runs only within the driver's calls.
    let bus = Bus { function: unsafe { context.pci_function() }, is_aliased };
    if flags & 4 != 0 {
        let apertures = Apertures { memory: 0x4000_0000..0x8000_0000, io: 0..0x1_0000 };
        // SAFETY: nothing uses the bus yet.
        unsafe { pci::assign_bars(&bus, apertures) }?;
    }
    let function = pci::scan(&bus).last().ok_or(Error::Unsupported)?;
    let messages = [Message::x86(0, 0x40), Message::x86(0, 0x41)];
    let messages = &messages[..usize::from(flags & 3) % 3];
    // SAFETY: nothing else drives the function, and the model writes no message to memory.
    let probed =
        unsafe { Pci::probe_msix(function, |window| bus.function.window(window), messages) }?;
    probed.map(Into::into).ok_or(Error::Unsupported)
}

/// A PCI bus with one function. If `is_aliased`, that appears in two slots on each of ten buses.
struct Bus {
    function: FuzzPciFunction,
    is_aliased: bool,
}

impl Bus {
    fn resolve_alias(&self, address: PciAddress) -> PciAddress {
        let is_alias = address.bus() < 10 && address.device() < 2 && address.function() == 0;
        if self.is_aliased && is_alias { PciAddress::default() } else { address }
    }
}

impl ConfigAccess for Bus {
    fn read(&self, address: PciAddress, offset: u8) -> u32 {
        self.function.read(self.resolve_alias(address), offset)
    }

    unsafe fn write(&self, address: PciAddress, offset: u8, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.function.write(self.resolve_alias(address), offset, value) }
    }
}
