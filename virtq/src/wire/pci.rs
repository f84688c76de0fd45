//! PCI configuration space, and the registers of virtio over PCI (§4.1). All are little-endian, and
//! named by byte offset.

use core::fmt;

use bitflags::bitflags;

/// The vendor id of every virtio device.
pub const VENDOR: u16 = 0x1af4;
/// The first device id of those that have the legacy interface. The subsystem id is their type.
pub const TRANSITIONAL_ID: u16 = 0x1000;
/// Any other device's id is this plus its type.
pub const MODERN_ID: u16 = 0x1040;
/// The last device id.
pub const LAST_ID: u16 = 0x107f;
/// In a vector register: the event raises no interrupt.
pub const NO_VECTOR: u16 = 0xffff;

/// The bus, device and function numbers of a function.
///
/// ```
/// let address = virtq::pci::PciAddress::new(0, 31, 2).unwrap();
/// assert_eq!(address.to_string(), "00:1f.2");
/// ```
#[doc(alias = "bdf")]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress(u16);

impl PciAddress {
    /// `None` unless `device` is below 32 and `function` is below 8.
    pub const fn new(bus: u8, device: u8, function: u8) -> Option<Self> {
        if device < 32 && function < 8 {
            Some(Self(u16::from_be_bytes([bus, device << 3 | function])))
        } else {
            None
        }
    }

    /// The address with these [`bits`](Self::bits).
    pub const fn from_bits(bits: u16) -> Self {
        Self(bits)
    }

    /// The bus, device and function in 8, 5 and 3 bits, as both access mechanisms take them.
    pub const fn bits(self) -> u16 {
        self.0
    }

    /// The bus number.
    pub const fn bus(self) -> u8 {
        (self.0 >> 8) as u8
    }

    /// The device number, or slot.
    pub const fn device(self) -> u8 {
        self.0 as u8 >> 3
    }

    /// The function number.
    pub const fn function(self) -> u8 {
        self.0 as u8 & 7
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}:{:02x}.{}", self.bus(), self.device(), self.function())
    }
}

impl fmt::Debug for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An MSI-X message: the write by which a device raises one interrupt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Message {
    /// The address of the interrupt controller.
    pub address: u64,
    /// The value to write, which identifies the interrupt.
    pub data: u32,
}

/// The type of structure that a virtio capability locates (§4.1.4).
#[doc(alias = "cfg_type")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CapabilityType {
    /// Features, status and queues: see [`common`].
    Common = 1,
    /// The notification registers.
    Notify = 2,
    /// The one-byte interrupt status. Reading it clears it.
    Isr = 3,
    /// The device-specific configuration.
    Device = 4,
}

impl fmt::Display for CapabilityType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Common => "common configuration",
            Self::Notify => "notification",
            Self::Isr => "ISR status",
            Self::Device => "device configuration",
        })
    }
}

bitflags! {
    /// The command register.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Command: u16 {
        /// The function decodes its I/O BARs.
        const IO = 1;
        /// The function decodes its memory BARs.
        const MEMORY = 2;
        /// The function may perform DMA, and send MSI-X messages.
        const BUS_MASTER = 4;
        /// The function does not assert its INTx pin.
        const INTX_DISABLE = 1 << 10;

        const _ = !0;
    }
}

/// The start of a function's configuration space.
pub mod header {
    /// 16 bits: the vendor ID. All ones if the function is absent.
    pub const VENDOR_ID: u8 = 0x00;
    /// 16 bits: the device ID.
    pub const DEVICE_ID: u8 = 0x02;
    /// 16 bits: a [`Command`](super::Command).
    pub const COMMAND: u8 = 0x04;
    /// 16 bits. Writing a 1 clears an error bit.
    pub const STATUS: u8 = 0x06;
    /// 8 bits: 0 on a device that has the legacy interface.
    pub const REVISION_ID: u8 = 0x08;
    /// 16 bits: the class, above the subclass.
    pub const CLASS: u8 = 0x0a;
    /// 8 bits: [`ENDPOINT`] or [`BRIDGE`], and [`MULTI_FUNCTION`].
    pub const HEADER_TYPE: u8 = 0x0e;
    /// The base address registers, of 32 bits each: six in an endpoint, and two in a bridge.
    pub const BARS: u8 = 0x10;
    /// 16 bits: the subsystem vendor ID.
    pub const SUBSYSTEM_VENDOR_ID: u8 = 0x2c;
    /// 16 bits: a transitional device's type.
    pub const SUBSYSTEM_ID: u8 = 0x2e;
    /// 8 bits: the offset of the first capability.
    pub const CAPABILITY_LIST: u8 = 0x34;
    /// 8 bits: the interrupt that firmware routed the pin to.
    pub const INTERRUPT_LINE: u8 = 0x3c;
    /// 8 bits: 1 to 4 for INTA to INTD, or 0.
    pub const INTERRUPT_PIN: u8 = 0x3d;
    /// The length of the header, and the minimum offset of a capability.
    pub const SIZE: u8 = 0x40;

    /// In [`STATUS`]: an INTx interrupt is pending.
    pub const STATUS_INTERRUPT: u16 = 1 << 3;
    /// In [`STATUS`]: [`CAPABILITY_LIST`] is valid.
    pub const STATUS_CAP_LIST: u16 = 1 << 4;
    /// In [`CLASS`]: the bridge between the CPUs and the bus.
    pub const HOST_BRIDGE: u16 = 0x0600;
    /// In [`HEADER_TYPE`]: an endpoint.
    pub const ENDPOINT: u8 = 0;
    /// In [`HEADER_TYPE`]: a [bridge](super::bridge) to another bus.
    pub const BRIDGE: u8 = 1;
    /// In [`HEADER_TYPE`] of function 0: the device has other functions.
    pub const MULTI_FUNCTION: u8 = 0x80;
    /// In a BAR: it is in I/O space.
    pub const BAR_IO: u32 = 1;
    /// In a memory BAR: the next BAR holds the high half of the address.
    pub const BAR_64: u32 = 4;
}

/// The part of the header that only a bridge has. Each register has 32 bits.
pub mod bridge {
    /// From the low byte up: the primary, secondary and subordinate bus numbers.
    pub const PRIMARY_BUS: u8 = 0x18;
    /// Bits 8 to 15 of the first and last I/O address that it forwards, in units of [`IO_UNIT`].
    pub const IO_BASE: u8 = 0x1c;
    /// Bits 16 to 31 of the first and last memory address, in units of [`MEMORY_UNIT`].
    pub const MEMORY_BASE: u8 = 0x20;
    /// As [`MEMORY_BASE`], for prefetchable memory.
    pub const PREF_MEMORY_BASE: u8 = 0x24;
    /// Bits 32 to 63 of the first prefetchable address.
    pub const PREF_BASE_UPPER32: u8 = 0x28;
    /// Bits 32 to 63 of the last prefetchable address.
    pub const PREF_LIMIT_UPPER32: u8 = 0x2c;
    /// Bits 16 to 31 of the first and last I/O address.
    pub const IO_BASE_UPPER16: u8 = 0x30;

    /// A bridge forwards I/O space in blocks of this size.
    pub const IO_UNIT: u32 = 1 << 12;
    /// A bridge forwards memory in blocks of this size.
    pub const MEMORY_UNIT: u32 = 1 << 20;
}

/// A capability, and the fields of a virtio one (§4.1.4).
#[doc(alias = "virtio_pci_cap")]
pub mod capability {
    /// 8 bits: [`VENDOR`], [`MSIX`] or another.
    pub const ID: u8 = 0;
    /// 8 bits: the offset of the next capability, or 0.
    pub const NEXT: u8 = 1;
    /// 8 bits: the length of this capability.
    pub const LEN: u8 = 2;
    /// 8 bits: a [`CapabilityType`](super::CapabilityType), [`PCI_CFG`] or another.
    pub const CFG_TYPE: u8 = 3;
    /// 8 bits: the BAR that holds the structure.
    pub const BAR: u8 = 4;
    /// 32 bits: the offset of the structure in the BAR.
    pub const OFFSET: u8 = 8;
    /// 32 bits: the length of the structure.
    pub const LENGTH: u8 = 12;
    /// The length of the fields that every virtio capability has.
    pub const SIZE: u8 = 16;
    /// 32 bits, in the notification capability: the unit of `queue_notify_off`.
    pub const NOTIFY_OFF_MULTIPLIER: u8 = 16;
    /// 32 bits, in the [`PCI_CFG`] capability: the register that the other fields select.
    pub const PCI_CFG_DATA: u8 = 16;

    /// In [`ID`]: on a virtio device, a virtio capability.
    pub const VENDOR: u8 = 0x09;
    /// In [`ID`]: [MSI-X](super::msix).
    pub const MSIX: u8 = 0x11;
    /// In [`CFG_TYPE`]: access to the BARs through configuration space.
    #[doc(alias = "VIRTIO_PCI_CAP_PCI_CFG")]
    pub const PCI_CFG: u8 = 5;
}

/// The MSI-X capability, and its table.
pub mod msix {
    /// 16 bits: [`ENABLE`], [`FUNCTION_MASK`] and [`TABLE_SIZE`].
    pub const CONTROL: u8 = 2;
    /// 32 bits: the table's offset, with its BAR in the low three bits.
    pub const TABLE: u8 = 4;
    /// 32 bits: the same for the pending bit array.
    pub const PBA: u8 = 8;
    /// The length of the capability.
    pub const SIZE: u8 = 12;

    /// In [`CONTROL`]: the function uses MSI-X, and not INTx.
    pub const ENABLE: u16 = 1 << 15;
    /// In [`CONTROL`]: every vector is masked.
    pub const FUNCTION_MASK: u16 = 1 << 14;
    /// In [`CONTROL`]: the number of vectors, less one.
    pub const TABLE_SIZE: u16 = 0x7ff;

    /// In a table entry, 32 bits: the message's address, low half.
    pub const ADDRESS_LOW: usize = 0;
    /// In a table entry, 32 bits: the message's address, high half.
    pub const ADDRESS_HIGH: usize = 4;
    /// In a table entry, 32 bits: the message's data.
    pub const DATA: usize = 8;
    /// In a table entry, 32 bits: [`MASKED`], and bits that must keep their values.
    pub const VECTOR_CONTROL: usize = 12;
    /// The length of a table entry.
    pub const ENTRY_SIZE: usize = 16;
    /// In [`VECTOR_CONTROL`]: the message is not sent, and its pending bit is set instead.
    pub const MASKED: u32 = 1;
}

/// The common configuration of a modern device (§4.1.4.3).
#[doc(alias = "virtio_pci_common_cfg")]
pub mod common {
    /// 32 bits: which 32 features [`DEVICE_FEATURE`] shows.
    pub const DEVICE_FEATURE_SELECT: usize = 0;
    /// 32 bits, read-only: 32 of the offered features.
    pub const DEVICE_FEATURE: usize = 4;
    /// 32 bits: which 32 features [`DRIVER_FEATURE`] takes.
    pub const DRIVER_FEATURE_SELECT: usize = 8;
    /// 32 bits: 32 of the accepted features.
    pub const DRIVER_FEATURE: usize = 12;
    /// 16 bits: the MSI-X vector for configuration changes.
    pub const CONFIG_MSIX_VECTOR: usize = 16;
    /// 16 bits, read-only: the number of queues.
    pub const NUM_QUEUES: usize = 18;
    /// 8 bits: the device status. Writing 0 resets the device.
    pub const DEVICE_STATUS: usize = 20;
    /// 8 bits, read-only: a value that changes with the configuration.
    pub const CONFIG_GENERATION: usize = 21;
    /// 16 bits: the queue that the fields below refer to.
    pub const QUEUE_SELECT: usize = 22;
    /// 16 bits: the queue's size. After a reset it is the maximum, or 0 if the queue does not exist.
    pub const QUEUE_SIZE: usize = 24;
    /// 16 bits: the queue's MSI-X vector.
    pub const QUEUE_MSIX_VECTOR: usize = 26;
    /// 16 bits: 1 while the queue is in use.
    pub const QUEUE_ENABLE: usize = 28;
    /// 16 bits, read-only: the offset of the queue's notification register, before multiplication.
    pub const QUEUE_NOTIFY_OFF: usize = 30;
    /// Two halves of 32 bits: the address of the descriptor area.
    pub const QUEUE_DESC: usize = 32;
    /// Two halves of 32 bits: the address of the driver area.
    pub const QUEUE_DRIVER: usize = 40;
    /// Two halves of 32 bits: the address of the device area.
    pub const QUEUE_DEVICE: usize = 48;
    /// 16 bits, read-only: the queue's id in a notification, with `NOTIF_CONFIG_DATA`.
    pub const QUEUE_NOTIF_CONFIG_DATA: usize = 56;
    /// 16 bits: 1 resets the queue, and reads back until the reset is complete.
    pub const QUEUE_RESET: usize = 58;

    /// The length of the fields that every device has.
    pub const MIN_SIZE: usize = 56;
    /// The length of all these fields.
    pub const SIZE: usize = 60;
}

/// The registers of the legacy interface, at the start of BAR 0 (§4.1.4.10).
pub mod legacy {
    /// 32 bits, read-only: the offered features.
    pub const DEVICE_FEATURES: usize = 0;
    /// 32 bits: the accepted features.
    pub const DRIVER_FEATURES: usize = 4;
    /// 32 bits: the queue's frame number in 4096-byte pages, or 0.
    pub const QUEUE_PFN: usize = 8;
    /// 16 bits, read-only: the queue's size, or 0 if there is no such queue.
    pub const QUEUE_SIZE: usize = 12;
    /// 16 bits: the queue that the other queue registers refer to.
    pub const QUEUE_SELECT: usize = 14;
    /// 16 bits: an available buffer notification.
    pub const QUEUE_NOTIFY: usize = 16;
    /// 8 bits: the device status. Writing 0 resets the device.
    pub const DEVICE_STATUS: usize = 18;
    /// 8 bits, read-only: the interrupt status. Reading it clears it.
    pub const ISR: usize = 19;
    /// 16 bits, while MSI-X is enabled: the vector for configuration changes.
    pub const CONFIG_MSIX_VECTOR: usize = 20;
    /// 16 bits, while MSI-X is enabled: the queue's vector.
    pub const QUEUE_MSIX_VECTOR: usize = 22;

    /// The offset of the device-specific configuration, which depends on whether `msix` is enabled.
    pub const fn config_offset(msix: bool) -> usize {
        if msix { 24 } else { 20 }
    }
}
