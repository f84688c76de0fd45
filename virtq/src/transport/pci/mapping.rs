//! Translating the bus addresses in BARs to registers that the CPU can access.

use core::ptr;

#[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
use crate::transport::PortIoRegion;
use crate::transport::{MmioRegion, Registers};
use crate::wire::Width;

/// A PCI address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarSpace {
    /// Memory space.
    Memory,
    /// I/O space.
    Io,
}

/// A part of a BAR that the transport needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BarRegion {
    /// Its address space.
    pub space: BarSpace,
    /// Its address on the bus: a multiple of 4, and not always of the page size.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// Maps BARs: a [`Mapping`], or a closure that returns any [`Registers`].
///
/// ```no_run
/// use virtq::Pci;
/// use virtq::pci::{BarRegion, BarSpace, Function};
/// use virtq::transport::MmioRegion;
/// # fn map_device_memory(address: u64, len: usize) -> Option<*mut u8> { None }
/// # fn attach(function: Function<'_>) -> Result<(), virtq::Error> {
///
/// let map = |region: BarRegion| match region.space {
///     // SAFETY: the kernel has just mapped these registers, permanently.
///     BarSpace::Memory => unsafe {
///         MmioRegion::new(map_device_memory(region.address, region.len)?, region.len).ok()
///     },
///     BarSpace::Io => None,
/// };
/// // SAFETY: no other driver uses the function.
/// let transport = unsafe { Pci::probe(function, map) }?;
/// # Ok(()) }
/// ```
pub trait MapBars {
    /// The type of a mapped region.
    type Registers: Registers;

    /// The registers in `region`, or `None` if the kernel cannot map them. Regions may share a
    /// page.
    ///
    /// # Safety
    ///
    /// The region is part of a BAR of a function that no other driver uses, and this value
    /// describes the machine correctly.
    unsafe fn map(&mut self, region: BarRegion) -> Option<Self::Registers>;
}

impl<R: Registers, F: FnMut(BarRegion) -> Option<R>> MapBars for F {
    type Registers = R;

    unsafe fn map(&mut self, region: BarRegion) -> Option<R> {
        self(region)
    }
}

/// For kernels that have all of the bus's memory space mapped already, as device memory.
///
/// On x86, I/O BARs are ports. Elsewhere they require [`io_at`](Self::io_at).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Mapping {
    memory: usize,
    io: Option<usize>,
}

impl Mapping {
    /// Virtual addresses are equal to bus addresses.
    pub const IDENTITY: Self = Self::offset(0);

    /// A virtual address is a bus address plus `offset`, wrapping, as in a higher-half kernel.
    pub const fn offset(offset: usize) -> Self {
        Self { memory: offset, io: None }
    }

    /// The host bridge exposes I/O space as 64 KiB of memory, mapped at the virtual address `base`.
    pub const fn io_at(mut self, base: usize) -> Self {
        self.io = Some(base);
        self
    }
}

impl MapBars for Mapping {
    type Registers = BarRegisters;

    unsafe fn map(&mut self, region: BarRegion) -> Option<BarRegisters> {
        let BarRegion { space, len, .. } = region;
        let address = usize::try_from(region.address).ok()?;
        let last = address.checked_add(len.saturating_sub(1))?;
        let base = match (space, self.io) {
            (BarSpace::Memory, _) => self.memory,
            (BarSpace::Io, _) if last > u16::MAX.into() => return None,
            (BarSpace::Io, Some(base)) => base,
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            (BarSpace::Io, None) => {
                // SAFETY: the caller promises that the ports are this function's.
                return unsafe { PortIoRegion::new(address as u16, len) }
                    .ok()
                    .map(BarRegisters::PortIo);
            }
            #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
            (BarSpace::Io, None) => return None,
        };
        let start = base.wrapping_add(address);
        start.checked_add(len.saturating_sub(1))?;
        // SAFETY: the caller promises that the region is this function's, and is mapped here.
        let mmio = unsafe { MmioRegion::new(ptr::with_exposed_provenance_mut(start), len) };
        mmio.ok().map(BarRegisters::Mmio)
    }
}

/// The registers that a [`Mapping`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub enum BarRegisters {
    /// Memory space, or I/O space that is mapped in memory.
    Mmio(MmioRegion),
    /// I/O space on x86.
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    PortIo(PortIoRegion),
}

macro_rules! dispatch {
    ($this:expr, $registers:ident => $body:expr) => {
        match $this {
            BarRegisters::Mmio($registers) => $body,
            #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
            BarRegisters::PortIo($registers) => $body,
        }
    };
}

// SAFETY: every call goes to the one block inside.
unsafe impl Registers for BarRegisters {
    fn size(&self) -> usize {
        dispatch!(self, registers => registers.size())
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        dispatch!(self, registers => registers.read(offset, width))
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        dispatch!(self, registers => registers.write(offset, width, value));
    }

    unsafe fn read_exclusive(&self, offset: usize, width: Width) -> u32 {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(self, registers => registers.read_exclusive(offset, width)) }
    }

    unsafe fn write_exclusive(&self, offset: usize, width: Width, value: u32) {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(self, registers => registers.write_exclusive(offset, width, value)) }
    }
}
