//! x86 port I/O.

use core::arch::asm;

use super::Registers;
use crate::Error;
use crate::wire::Width;

/// Registers in x86 I/O space. A read outside the region returns all ones, as on a bus.
#[derive(Debug)]
pub struct PortIoRegion {
    base: u16,
    len: u32,
}

impl PortIoRegion {
    /// The `len` ports from `base`.
    ///
    /// # Safety
    ///
    /// The CPU may use them, and no other driver uses their device. The device translates
    /// addresses as the platforms that it is used with describe.
    pub const unsafe fn new(base: u16, len: usize) -> Result<Self, Error> {
        if len > 0x1_0000 - base as usize {
            Err(Error::InvalidRegion { base: base as usize, len })
        } else {
            Ok(Self { base, len: len as u32 })
        }
    }

    fn locate(&self, offset: usize, width: Width) -> Option<u16> {
        self.contains(offset, width).then(|| self.base.wrapping_add(offset as u16))
    }
}

// SAFETY: `locate` bounds each access, and the caller of `new` is responsible for the device.
unsafe impl Registers for PortIoRegion {
    fn size(&self) -> usize {
        self.len as usize
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        let Some(port) = self.locate(offset, width) else { return u32::MAX };
        // A narrow read leaves the upper bits of `eax` unchanged.
        let mut value = 0;
        macro_rules! input {
            ($instruction:literal) => {
                // SAFETY: the port is one of this device's.
                unsafe {
                    asm!($instruction, in("dx") port, inout("eax") value, options(nostack, preserves_flags))
                }
            };
        }
        match width {
            Width::Byte => input!("in al, dx"),
            Width::Half => input!("in ax, dx"),
            Width::Word => input!("in eax, dx"),
        }
        value
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        let Some(port) = self.locate(offset, width) else { return };
        macro_rules! output {
            ($instruction:literal) => {
                // SAFETY: the port is one of this device's.
                unsafe {
                    asm!($instruction, in("dx") port, in("eax") value, options(nostack, preserves_flags))
                }
            };
        }
        match width {
            Width::Byte => output!("out dx, al"),
            Width::Half => output!("out dx, ax"),
            Width::Word => output!("out dx, eax"),
        }
    }
}
