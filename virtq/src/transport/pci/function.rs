//! One function's header and capabilities.

use core::fmt;

use super::{ConfigAccess, PciAddress};
use crate::wire::pci::{self, Command, capability, header};
use crate::{DeviceType, PciError};

/// A function on the bus, of any vendor. Its methods only read.
#[derive(Clone, Copy)]
pub struct Function<'a> {
    config: &'a dyn ConfigAccess,
    address: PciAddress,
}

impl<'a> Function<'a> {
    /// The function at `address`. An empty slot returns `None`.
    pub fn at(config: &'a dyn ConfigAccess, address: PciAddress) -> Option<Self> {
        let function = Self { config, address };
        // Some host bridges return zeroes for an empty slot.
        (!matches!(function.vendor_id(), 0 | u16::MAX)).then_some(function)
    }

    /// Its bus, device and function numbers.
    pub fn address(self) -> PciAddress {
        self.address
    }

    /// The vendor ID.
    pub fn vendor_id(self) -> u16 {
        self.read_u16(header::VENDOR_ID)
    }

    /// The PCI device ID.
    pub fn device_id(self) -> u16 {
        self.read_u16(header::DEVICE_ID)
    }

    /// The virtio device type, or `None` if it is not a virtio device.
    pub fn device_type(self) -> Option<DeviceType> {
        if self.vendor_id() != pci::VENDOR || self.header_type() != header::ENDPOINT {
            return None;
        }
        let id = match self.device_id() {
            pci::TRANSITIONAL_ID..pci::MODERN_ID => self.read_u16(header::SUBSYSTEM_ID),
            id @ pci::MODERN_ID..=pci::LAST_ID => id - pci::MODERN_ID,
            _ => 0,
        };
        (id != 0).then_some(DeviceType(id.into()))
    }

    /// Its interrupt pin: 0 to 3 for INTA to INTD. Its routing depends on the machine.
    pub fn interrupt_pin(self) -> Option<u8> {
        self.read_u8(header::INTERRUPT_PIN).checked_sub(1).filter(|&pin| pin < 4)
    }

    /// The interrupt that firmware routed its pin to. It is undefined without firmware.
    pub fn interrupt_line(self) -> u8 {
        self.read_u8(header::INTERRUPT_LINE)
    }

    pub(super) fn header_type(self) -> u8 {
        self.read_u8(header::HEADER_TYPE) & !header::MULTI_FUNCTION
    }

    pub(super) fn command(self) -> Command {
        Command::from_bits_retain(self.read_u16(header::COMMAND))
    }

    /// The offset of each capability with this `id`, after checking that the list terminates.
    pub(super) fn find_capabilities(self, id: u8) -> Result<Capabilities<'a>, PciError> {
        let has_list = self.read_u16(header::STATUS) & header::STATUS_CAP_LIST != 0;
        let first = if has_list { self.read_u8(header::CAPABILITY_LIST) & !3 } else { 0 };
        let mut list =
            Capabilities { function: self, id, next: first, remaining: MAX_CAPABILITIES };
        while list.advance().is_some() {}
        if list.next != 0 {
            return Err(PciError::BadCapabilityList);
        }
        Ok(Capabilities { next: first, remaining: MAX_CAPABILITIES, ..list })
    }

    pub(super) fn read_u32(self, offset: u8) -> u32 {
        self.config.read(self.address, offset & !3)
    }

    pub(super) fn read_u16(self, offset: u8) -> u16 {
        (self.read_u32(offset) >> (8 * (offset & 3))) as u16
    }

    pub(super) fn read_u8(self, offset: u8) -> u8 {
        self.read_u16(offset) as u8
    }
}

impl fmt::Debug for Function<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{:04x}:{:04x}]", self.address, self.vendor_id(), self.device_id())
    }
}

/// The number of capabilities that fit after the header. A longer list has a cycle.
const MAX_CAPABILITIES: u8 = (u8::MAX - header::SIZE) / 4 + 1;

/// The offsets of the capabilities with one id. It checks each link again, because the device may
/// return different values than it did to `find_capabilities`.
pub(super) struct Capabilities<'a> {
    function: Function<'a>,
    id: u8,
    next: u8,
    remaining: u8,
}

impl Capabilities<'_> {
    fn advance(&mut self) -> Option<u8> {
        let start = Some(self.next).filter(|&start| start >= header::SIZE)?;
        self.remaining = self.remaining.checked_sub(1)?;
        self.next = self.function.read_u8(start | capability::NEXT) & !3;
        Some(start)
    }
}

impl Iterator for Capabilities<'_> {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        loop {
            let start = self.advance()?;
            if self.function.read_u8(start | capability::ID) == self.id {
                return Some(start);
            }
        }
    }
}

/// A function whose configuration space this module may write.
#[derive(Clone, Copy)]
pub(super) struct FunctionMut<'a>(Function<'a>);

impl<'a> FunctionMut<'a> {
    /// # Safety
    ///
    /// Each write through this value keeps the promise of [`ConfigAccess::write`].
    pub(super) unsafe fn new(function: Function<'a>) -> Self {
        Self(function)
    }

    pub(super) fn write_u32(self, offset: u8, value: u32) {
        // SAFETY: the promise made to `new`.
        unsafe { self.config.write(self.address, offset, value) }
    }

    pub(super) fn set_command(self, command: Command) {
        // The status register shares the dword, and writing zeroes leaves it unchanged.
        self.write_u32(header::COMMAND, command.bits().into());
    }
}

impl<'a> core::ops::Deref for FunctionMut<'a> {
    type Target = Function<'a>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
