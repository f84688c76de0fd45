//! A device's registers, as the driver of a fuzz run sees them.

use std::sync::Arc;

use virtq::dma::AddressSpace;
use virtq::pci::{BarRegion, ConfigAccess, PciAddress};
use virtq::transport::Registers;
use virtq::wire::Width;

use super::interceptor::{Interceptor, Region};
use crate::guest::{PciFunction, Port};

/// A [`Port`] that steps the device when the driver kicks or polls.
///
/// An access panics if it is misaligned or outside the block, or if the run has exceeded a limit.
#[derive(Debug)]
pub struct FuzzPort {
    port: Port,
    region: Region,
    interceptor: Arc<Interceptor>,
}

impl FuzzPort {
    pub(in crate::guest) fn new(port: Port, interceptor: Arc<Interceptor>) -> Self {
        Self { port, region: Region::Mmio, interceptor }
    }
}

// SAFETY: each access goes to the one port inside. Reads are changed by register faults, which are
// `unsafe` to enable, and after a finding, when the device no longer runs.
unsafe impl Registers for FuzzPort {
    fn size(&self) -> usize {
        self.port.size()
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        assert!(self.contains(offset, width), "register read outside its region, at {offset:#x}");
        let value = self.interceptor.read(self.region, offset, || self.port.read(offset, width));
        value & u32::MAX >> (32 - 8 * width.bytes())
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        assert!(self.contains(offset, width), "register write outside its region, at {offset:#x}");
        self.port.write(offset, width, value);
        self.interceptor.record_write(self.region, offset, value);
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        self.port.reaches(space)
    }

    fn idle(&self) {
        self.interceptor.poll();
    }

    fn max_polls(&self) -> u32 {
        self.port.max_polls()
    }
}

/// A [`PciFunction`] whose BARs are [`FuzzPort`]s. As a [`ConfigAccess`] it is a bus with this one
/// function at `00:00.0`.
#[derive(Clone, Debug)]
pub struct FuzzPciFunction {
    function: PciFunction,
    interceptor: Arc<Interceptor>,
}

impl FuzzPciFunction {
    pub(in crate::guest) fn new(function: PciFunction, interceptor: Arc<Interceptor>) -> Self {
        Self { function, interceptor }
    }

    /// The registers at a bus address, if one BAR holds them all now.
    pub fn window(&self, window: BarRegion) -> Option<FuzzPort> {
        let (port, region) = (self.function.window(window)?, Region::Bar(window.address));
        Some(FuzzPort { port, region, interceptor: Arc::clone(&self.interceptor) })
    }
}

impl ConfigAccess for FuzzPciFunction {
    fn read(&self, address: PciAddress, offset: u8) -> u32 {
        assert!(offset.is_multiple_of(4), "misaligned configuration read at {offset:#x}");
        if address != PciAddress::default() {
            return u32::MAX;
        }
        let read_register = || self.function.read_config(offset, Width::Word);
        self.interceptor.read(Region::PciConfig, offset.into(), read_register)
    }

    unsafe fn write(&self, address: PciAddress, offset: u8, value: u32) {
        assert!(offset.is_multiple_of(4), "misaligned configuration write at {offset:#x}");
        if address == PciAddress::default() {
            self.function.write_config(offset, Width::Word, value);
            self.interceptor.record_write(Region::PciConfig, offset.into(), value);
        }
    }
}
