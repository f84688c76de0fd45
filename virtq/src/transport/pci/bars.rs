//! Sizing and mapping BARs.

use super::function::FunctionMut;
use super::{BarRegion, BarSpace, MapBars};
use crate::PciError;
use crate::transport::Registers;
use crate::wire::Width;
use crate::wire::pci::{Command, header};

/// A decoded base address register.
#[derive(Clone, Copy)]
pub(super) struct Bar {
    /// Its offset in configuration space.
    register: u8,
    pub(super) space: BarSpace,
    is_64_bit: bool,
    size_log2: u8,
    /// A multiple of the size, or 0 if unassigned.
    address: u64,
}

impl Bar {
    pub(super) fn size(self) -> u64 {
        1 << self.size_log2
    }

    /// The command bit that enables decoding of its address space.
    pub(super) fn decode_bit(self) -> Command {
        match self.space {
            BarSpace::Memory => Command::MEMORY,
            BarSpace::Io => Command::IO,
        }
    }
}

impl FunctionMut<'_> {
    /// Each BAR by its index. One that is absent, malformed or the high half of another is `None`.
    pub(super) fn size_bars(self) -> [Option<Bar>; 6] {
        let count = match self.header_type() {
            header::ENDPOINT => 6,
            header::BRIDGE => 2,
            _ => 0,
        };
        // Sizing changes a BAR's address, so decoding must be disabled.
        let command = self.command();
        self.set_command(command - Command::IO - Command::MEMORY);
        let mut bars = [None; 6];
        let mut index = 0;
        while let Some(slot) = bars.get_mut(usize::from(index)).filter(|_| index < count) {
            let register = header::BARS + 4 * index;
            let is_64_bit = self.read_u32(register) & 7 == header::BAR_64;
            index += 1 + u8::from(is_64_bit);
            if index <= count {
                *slot = self.size_bar(register, is_64_bit);
            }
        }
        self.set_command(command);
        bars
    }

    fn size_bar(self, register: u8, is_64_bit: bool) -> Option<Bar> {
        let (low, low_mask) = self.probe_writable_bits(register);
        let (space, flags) = match low & 7 {
            bits if bits & header::BAR_IO != 0 => (BarSpace::Io, 0x3),
            0 | header::BAR_64 => (BarSpace::Memory, 0xf),
            _ => return None,
        };
        let (high, high_mask) =
            if is_64_bit { self.probe_writable_bits(register + 4) } else { (0, 0) };
        let join = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low & !flags);
        let (address, size_log2) = (join(low, high), join(low_mask, high_mask).trailing_zeros());
        let is_aligned = address & (1u64.checked_shl(size_log2)? - 1) == 0;
        is_aligned.then_some(Bar {
            register,
            space,
            is_64_bit,
            size_log2: size_log2 as u8,
            address,
        })
    }

    /// Returns a register's value, and what it reads after a write of all ones.
    fn probe_writable_bits(self, register: u8) -> (u32, u32) {
        let value = self.read_u32(register);
        self.write_u32(register, u32::MAX);
        let mask = self.read_u32(register);
        self.write_u32(register, value);
        (value, mask)
    }

    pub(super) fn set_bar_address(self, bar: Bar, address: u32) {
        self.write_u32(bar.register, address);
        if bar.is_64_bit {
            self.write_u32(bar.register + 4, 0);
        }
    }
}

/// Maps parts of one function's BARs.
pub(super) struct Mapper<'a, M> {
    pub(super) function: FunctionMut<'a>,
    bars: [Option<Bar>; 6],
    mapping: M,
}

impl<'a, M: MapBars> Mapper<'a, M> {
    /// # Safety
    ///
    /// As for [`MapBars::map`], for every part of the function's BARs.
    pub(super) unsafe fn new(function: FunctionMut<'a>, mapping: M) -> Self {
        Self { function, bars: function.size_bars(), mapping }
    }

    pub(super) fn get_bar(&self, index: u8) -> Result<Bar, PciError> {
        self.bars.get(usize::from(index)).copied().flatten().ok_or(PciError::BadBar(index))
    }

    /// Maps `len` bytes at `offset` in BAR `index`, and enables decoding of its address space.
    pub(super) fn map(
        &mut self,
        index: u8,
        offset: u32,
        len: u32,
    ) -> Result<Subregion<M::Registers>, PciError> {
        let bar = self.get_bar(index)?;
        if len == 0 || u64::from(offset) + u64::from(len) > bar.size() {
            return Err(PciError::BadBar(index));
        }
        if bar.address == 0 {
            return Err(PciError::UnassignedBar(index));
        }
        let error = match (bar.address >> 32) as u32 {
            0 => PciError::UnmappedBar(index),
            address_high => PciError::UnmappedHighBar { bar: index, address_high },
        };
        let start = offset as u8 & 3;
        let end = (len as usize).checked_add(start.into()).ok_or(error)?;
        let address = bar.address + u64::from(offset & !3);
        // SAFETY: the region is inside the BAR, so the promise made to `new` covers it.
        let registers =
            unsafe { self.mapping.map(BarRegion { space: bar.space, address, len: end }) };
        let registers = registers.filter(|registers| registers.size() >= end).ok_or(error)?;
        self.function.set_command(self.function.command() | bar.decode_bit());
        Ok(Subregion { registers, start, len })
    }
}

/// The `len` bytes of one structure, at `start` in a mapping that is aligned to 4.
///
/// A kernel may map more than was requested, and safe code can pass any `Doorbell`. So an access
/// outside the structure has no effect, and reads as all ones.
#[derive(Debug)]
pub(super) struct Subregion<R> {
    pub(super) registers: R,
    start: u8,
    pub(super) len: u32,
}

impl<R: Registers> Subregion<R> {
    /// The offset in `registers` of an access that is aligned and within the structure.
    fn locate(&self, offset: usize, width: Width) -> Option<usize> {
        let is_within = self.size().saturating_sub(offset) >= width.bytes();
        let offset = offset.wrapping_add(self.start.into());
        (is_within && offset & (width.bytes() - 1) == 0).then_some(offset)
    }
}

// SAFETY: `locate` bounds each access, which then goes to the registers inside.
unsafe impl<R: Registers> Registers for Subregion<R> {
    fn size(&self) -> usize {
        self.len as usize
    }

    fn contains(&self, offset: usize, width: Width) -> bool {
        self.locate(offset, width).is_some()
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        self.locate(offset, width).map_or(u32::MAX, |offset| self.registers.read(offset, width))
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        if let Some(offset) = self.locate(offset, width) {
            self.registers.write(offset, width, value);
        }
    }

    unsafe fn read_exclusive(&self, offset: usize, width: Width) -> u32 {
        let Some(offset) = self.locate(offset, width) else { return u32::MAX };
        // SAFETY: the caller's promise.
        unsafe { self.registers.read_exclusive(offset, width) }
    }

    unsafe fn write_exclusive(&self, offset: usize, width: Width, value: u32) {
        if let Some(offset) = self.locate(offset, width) {
            // SAFETY: the caller's promise.
            unsafe { self.registers.write_exclusive(offset, width, value) }
        }
    }
}
