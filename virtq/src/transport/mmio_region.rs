//! Memory-mapped registers.

use core::ptr::NonNull;

use super::Registers;
use crate::Error;
use crate::wire::Width;

/// Memory-mapped registers. A read outside the region returns all ones, as on a bus.
#[derive(Debug)]
pub struct MmioRegion {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: registers are not Rust memory, and each access is one bus transaction from any CPU.
unsafe impl Send for MmioRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for MmioRegion {}

impl MmioRegion {
    /// The `len` bytes of registers at `base`, which must be aligned to 4.
    ///
    /// # Safety
    ///
    /// They stay mapped as device memory, and no other driver uses their device. The device
    /// translates addresses as the platforms that it is used with describe.
    #[inline]
    pub unsafe fn new(base: *mut u8, len: usize) -> Result<Self, Error> {
        let invalid = Error::InvalidRegion { base: base.addr(), len };
        let base = NonNull::new(base).filter(|base| base.cast::<u32>().is_aligned());
        Ok(Self { base: base.ok_or(invalid)?, len })
    }

    #[inline(always)]
    fn locate(&self, offset: usize, width: Width) -> Option<NonNull<u8>> {
        // SAFETY: the offset is within the mapping.
        if self.contains(offset, width) { Some(unsafe { self.base.add(offset) }) } else { None }
    }
}

// SAFETY: `locate` bounds each access, and the caller of `new` is responsible for the device.
unsafe impl Registers for MmioRegion {
    #[inline(always)]
    fn size(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn read(&self, offset: usize, width: Width) -> u32 {
        let Some(register) = self.locate(offset, width) else { return u32::MAX };
        // SAFETY: the register is aligned and mapped.
        unsafe { load::<false>(register, width) }
    }

    #[inline(always)]
    fn write(&self, offset: usize, width: Width, value: u32) {
        let Some(register) = self.locate(offset, width) else { return };
        // SAFETY: the register is aligned and mapped.
        unsafe { store::<false>(register, width, value) }
    }

    #[inline(always)]
    unsafe fn read_exclusive(&self, offset: usize, width: Width) -> u32 {
        let Some(register) = self.locate(offset, width) else { return u32::MAX };
        // SAFETY: the register is aligned and mapped, and the caller has exclusive access.
        unsafe { load::<true>(register, width) }
    }

    #[inline(always)]
    unsafe fn write_exclusive(&self, offset: usize, width: Width, value: u32) {
        let Some(register) = self.locate(offset, width) else { return };
        // SAFETY: the register is aligned and mapped, and the caller has exclusive access.
        unsafe { store::<true>(register, width, value) }
    }
}

// On Arm a volatile access may compile to an instruction with base register write-back, which a
// hypervisor cannot decode. So the instructions are explicit.
#[cfg(any(target_arch = "aarch64", target_arch = "arm"))]
macro_rules! transfer {
    ($mnemonic:expr, $register:ident, $($value:tt)+) => {
        core::arch::asm!(
            #[cfg(target_arch = "aarch64")]
            concat!($mnemonic, " {0:w}, [{1}]"),
            #[cfg(target_arch = "arm")]
            concat!($mnemonic, " {0}, [{1}]"),
            $($value)+,
            in(reg) $register.as_ptr(),
            options(nostack, preserves_flags),
        )
    };
}

/// `VolatilePtr` requires that no other thread has access to its register. That cannot hold for the
/// registers that interrupt handlers, panic handlers and other CPUs use without a lock: status,
/// interrupt status, notification and configuration. Those take the primitive that it wraps.
///
/// # Safety
///
/// `register` is aligned and mapped. If `EXCLUSIVE`, no other thread accesses it during the call.
#[inline(always)]
unsafe fn load<const EXCLUSIVE: bool>(register: NonNull<u8>, width: Width) -> u32 {
    macro_rules! load {
        ($integer:ty, $mnemonic:literal) => {
            <$integer>::from_le(cfg_select! {
                any(target_arch = "aarch64", target_arch = "arm") => {{
                    let value: u32;
                    transfer!($mnemonic, register, out(reg) value);
                    value as $integer
                }}
                _ => match EXCLUSIVE {
                    true => volatile::VolatilePtr::new_read_only(register.cast()).read(),
                    false => register.cast().read_volatile(),
                },
            })
        };
    }
    // SAFETY: the caller's promise, and a `VolatilePtr` lives for this one access.
    unsafe {
        match width {
            Width::Byte => load!(u8, "ldrb").into(),
            Width::Half => load!(u16, "ldrh").into(),
            Width::Word => load!(u32, "ldr"),
        }
    }
}

/// # Safety
///
/// As for [`load`].
#[inline(always)]
unsafe fn store<const EXCLUSIVE: bool>(register: NonNull<u8>, width: Width, value: u32) {
    macro_rules! store {
        ($value:expr, $mnemonic:literal) => {
            cfg_select! {
                any(target_arch = "aarch64", target_arch = "arm") => {
                    transfer!($mnemonic, register, in(reg) u32::from($value))
                }
                _ => match EXCLUSIVE {
                    true => volatile::VolatilePtr::new(register.cast()).write_only().write($value),
                    false => register.cast().write_volatile($value),
                },
            }
        };
    }
    // SAFETY: the caller's promise, and a `VolatilePtr` lives for this one access.
    unsafe {
        match width {
            Width::Byte => store!(value as u8, "strb"),
            Width::Half => store!((value as u16).to_le(), "strh"),
            Width::Word => store!(value.to_le(), "str"),
        }
    }
}
