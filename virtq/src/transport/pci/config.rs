//! Configuration space access.

use core::ops::RangeInclusive;

use super::PciAddress;
use crate::Error;
use crate::transport::{MmioRegion, Registers};
use crate::wire::Width;

/// The first 256 bytes of configuration space, for each function of one PCI segment.
///
/// Implement it to use the kernel's own PCI code. Offsets are multiples of 4, and values are in the
/// CPU's byte order: the implementation does any byte swapping.
pub trait ConfigAccess {
    /// Reads 32 bits. An absent function returns all ones.
    fn read(&self, address: PciAddress, offset: u8) -> u32;

    /// Writes 32 bits.
    ///
    /// # Safety
    ///
    /// No other driver uses the function, and the write directs it to no memory that is in use.
    unsafe fn write(&self, address: PciAddress, offset: u8, value: u32);

    /// The bus numbers of the segment. [`scan`](super::scan) and [`assign_bars`](super::assign_bars)
    /// take the first as the root bus.
    fn bus_range(&self) -> RangeInclusive<u8> {
        0..=u8::MAX
    }
}

/// The memory-mapped configuration space of PCI Express: 1 MiB for each bus.
#[doc(alias = "MMCONFIG", alias = "MCFG")]
#[derive(Debug)]
pub struct Ecam {
    region: MmioRegion,
    first_bus: u8,
}

impl Ecam {
    /// The `len` bytes at `base`, starting with bus 0. Buses outside them read as empty.
    ///
    /// # Safety
    ///
    /// They are configuration space, and stay mapped as device memory.
    pub unsafe fn new(base: *mut u8, len: usize) -> Result<Self, Error> {
        // SAFETY: the caller's promise; each write has its own precondition.
        unsafe { MmioRegion::new(base, len) }.map(|region| Self { region, first_bus: 0 })
    }

    /// Declares that the region starts with `first_bus`, as in a device tree's `bus-range`.
    ///
    /// The base address in an ACPI MCFG entry is that of bus 0, so add `first_bus << 20` to it.
    ///
    /// ```no_run
    /// // SAFETY: the configuration space of buses 64 to 127 is mapped here.
    /// let bus = unsafe { virtq::pci::Ecam::new(0x3400_0000 as *mut u8, 64 << 20) }?.with_first_bus(64);
    /// let functions = virtq::pci::scan(&bus);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    #[must_use]
    pub const fn with_first_bus(mut self, first_bus: u8) -> Self {
        self.first_bus = first_bus;
        self
    }

    fn locate(&self, address: PciAddress, offset: u8) -> Option<usize> {
        let function_index = address.bits().checked_sub(u16::from(self.first_bus) << 8)?;
        Some(usize::from(function_index) << 12 | usize::from(offset))
    }
}

impl ConfigAccess for Ecam {
    fn read(&self, address: PciAddress, offset: u8) -> u32 {
        self.locate(address, offset)
            .map_or(u32::MAX, |offset| self.region.read(offset, Width::Word))
    }

    unsafe fn write(&self, address: PciAddress, offset: u8, value: u32) {
        if let Some(offset) = self.locate(address, offset) {
            self.region.write(offset, Width::Word, value);
        }
    }

    fn bus_range(&self) -> RangeInclusive<u8> {
        let last_index =
            u8::try_from(self.region.size().saturating_sub(1) >> 20).unwrap_or(u8::MAX);
        self.first_bus..=self.first_bus.saturating_add(last_index)
    }
}

#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
pub use x86::ConfigPorts;

#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
mod x86 {
    use spin::mutex::{SpinMutex, SpinMutexGuard};

    use super::{ConfigAccess, PciAddress, Registers, Width};
    use crate::transport::PortIoRegion;

    const ADDRESS: usize = 0;
    const DATA: usize = 4;

    /// Locked, since an access takes two steps.
    // SAFETY: only a `ConfigPorts` uses them, and the caller of its `new` is responsible for them.
    static PORTS: SpinMutex<PortIoRegion> = match unsafe { PortIoRegion::new(0xcf8, 8) } {
        Ok(ports) => SpinMutex::new(ports),
        Err(_) => panic!("the ports lie within I/O space"),
    };

    /// Configuration space through ports `0xcf8` and `0xcfc`, which every PC has. It takes a lock,
    /// so it is not for interrupt handlers.
    #[derive(Debug)]
    pub struct ConfigPorts(());

    impl ConfigPorts {
        /// # Safety
        ///
        /// The CPU may use the two ports, and no other code does so during a call to this value.
        pub const unsafe fn new() -> Self {
            Self(())
        }

        fn select_register(
            &self,
            address: PciAddress,
            offset: u8,
        ) -> SpinMutexGuard<'static, PortIoRegion> {
            let ports = PORTS.lock();
            let selector = 1 << 31 | u32::from(address.bits()) << 8 | u32::from(offset & !3);
            ports.write(ADDRESS, Width::Word, selector);
            ports
        }
    }

    impl ConfigAccess for ConfigPorts {
        fn read(&self, address: PciAddress, offset: u8) -> u32 {
            self.select_register(address, offset).read(DATA, Width::Word)
        }

        unsafe fn write(&self, address: PciAddress, offset: u8, value: u32) {
            self.select_register(address, offset).write(DATA, Width::Word, value);
        }
    }
}
