//! A function's configuration space, and where its structures lie in its BARs.

use std::ops::Range;

use virtq::wire::pci::{self, CapabilityType, Command, capability, common, header, legacy, msix};
use virtq::wire::{DeviceType, Width};

use crate::state::DeviceState;
use crate::{Monitor, Violation, rules};

const LEGACY_BAR: u8 = 0;
const MSIX_BAR: u8 = 1;
const MODERN_BAR: u8 = 4;

/// Structures start this far apart, unless one needs more.
const PAGE: usize = 0x1000;

/// The bytes from one queue's doorbell to the next.
pub(super) const NOTIFY_MULTIPLIER: usize = 4;

/// A structure within a BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Region {
    Virtio(CapabilityType),
    Legacy,
    MsixTable,
    MsixPending,
}

/// A region, and the bytes of a BAR that it occupies.
#[derive(Clone, Debug)]
struct RegionLocation {
    region: Region,
    bar: u8,
    bytes: Range<usize>,
}

/// The location of each region. It never changes.
#[derive(Debug, Default)]
pub(super) struct BarLayout(Vec<RegionLocation>);

impl BarLayout {
    pub(super) fn new(state: &DeviceState) -> Self {
        let mut layout = Self::default();
        let (config, vectors) =
            (state.config.bytes.len(), usize::from(state.router.vector_count()));
        if state.is_legacy() {
            layout.add_region(
                Region::Legacy,
                LEGACY_BAR,
                (legacy::config_offset(true) + config).next_power_of_two(),
            );
        } else {
            let doorbells = NOTIFY_MULTIPLIER * state.queues.setups.len().max(1);
            layout.add_region(Region::Virtio(CapabilityType::Common), MODERN_BAR, common::SIZE);
            layout.add_region(Region::Virtio(CapabilityType::Isr), MODERN_BAR, 1);
            layout.add_region(Region::Virtio(CapabilityType::Device), MODERN_BAR, config);
            layout.add_region(Region::Virtio(CapabilityType::Notify), MODERN_BAR, doorbells);
        }
        layout.add_region(Region::MsixTable, MSIX_BAR, vectors * msix::ENTRY_SIZE);
        layout.add_region(Region::MsixPending, MSIX_BAR, vectors.div_ceil(64) * 8);
        layout
    }

    fn add_region(&mut self, region: Region, bar: u8, len: usize) {
        let start = self.end(bar).unwrap_or(0).next_multiple_of(PAGE);
        self.0.extend((len != 0).then_some(RegionLocation {
            region,
            bar,
            bytes: start..start + len,
        }));
    }

    fn end(&self, bar: u8) -> Option<usize> {
        self.0.iter().rfind(|location| location.bar == bar).map(|location| location.bytes.end)
    }

    fn get(&self, region: Region) -> Option<&RegionLocation> {
        self.0.iter().find(|location| location.region == region)
    }

    pub(super) fn bar_size(&self, bar: u8) -> Option<usize> {
        self.end(bar).map(usize::next_power_of_two)
    }

    /// The region that contains `offset`, and the offset within that.
    pub(super) fn find(&self, bar: u8, offset: usize) -> Option<(Region, usize)> {
        let location = self
            .0
            .iter()
            .find(|location| location.bar == bar && location.bytes.contains(&offset))?;
        Some((location.region, offset - location.bytes.start))
    }
}

/// The bit of the command register that enables a BAR.
pub(super) fn get_decode_bit(bar: u8) -> Command {
    if bar == LEGACY_BAR { Command::IO } else { Command::MEMORY }
}

/// The bytes, and which of their bits a driver can change. BAR sizing follows from that.
pub(super) struct ConfigSpace {
    bytes: [u8; 256],
    writable: [u8; 256],
    /// The pointer that the next capability is linked from, and where that capability goes.
    tail: (u8, u8),
    virtio_capabilities: Range<u8>,
    msix: Option<u8>,
    window: Option<u8>,
}

impl ConfigSpace {
    /// As firmware leaves it: the BARs have addresses, and the command register is 0.
    pub(super) fn new(state: &DeviceState, layout: &BarLayout) -> Self {
        let mut space = Self {
            bytes: [0; 256],
            writable: [0; 256],
            tail: (header::CAPABILITY_LIST, header::SIZE),
            virtio_capabilities: 0..0,
            msix: None,
            window: None,
        };
        space.write_identity(state.device.device_type(), state.is_legacy());
        space.define_read_only(
            header::INTERRUPT_PIN,
            1,
            state.monitor().is_none_or(Monitor::has_interrupt_pin),
        );
        for (bar, address) in [
            (LEGACY_BAR, 0x8000 | u64::from(header::BAR_IO)),
            (MSIX_BAR, 0xc000_0000),
            // Above 4 GiB, so that a driver which drops the high half is caught.
            (MODERN_BAR, 0x80_0000_0000 | u64::from(header::BAR_64)),
        ] {
            let Some(size) = layout.bar_size(bar) else { continue };
            let len = if bar == MODERN_BAR { 8 } else { 4 };
            space.define(header::BARS + 4 * bar, len, address, !(size as u64 - 1));
        }
        space.add_virtio_capabilities(layout);
        space.add_msix(layout, state.router.vector_count());
        space
    }

    fn define(&mut self, offset: u8, len: usize, value: u64, writable: u64) {
        self.bytes[offset.into()..][..len].copy_from_slice(&value.to_le_bytes()[..len]);
        self.writable[offset.into()..][..len].copy_from_slice(&writable.to_le_bytes()[..len]);
    }

    fn define_read_only(&mut self, offset: u8, len: usize, value: impl Into<u64>) {
        self.define(offset, len, value.into(), 0);
    }

    fn write_identity(&mut self, device_type: DeviceType, is_legacy: bool) {
        let number = device_type.0 as u16;
        let id = match device_type {
            // A legacy driver goes by the subsystem id, which can hold any type.
            DeviceType::NETWORK if is_legacy => pci::TRANSITIONAL_ID,
            DeviceType::BLOCK if is_legacy => pci::TRANSITIONAL_ID + 1,
            DeviceType::BALLOON if is_legacy => pci::TRANSITIONAL_ID + 2,
            DeviceType::CONSOLE if is_legacy => pci::TRANSITIONAL_ID + 3,
            DeviceType::ENTROPY if is_legacy => pci::TRANSITIONAL_ID + 5,
            DeviceType::NINE_P if is_legacy => pci::TRANSITIONAL_ID + 9,
            _ if is_legacy => pci::MODERN_ID - 1,
            _ => pci::MODERN_ID.saturating_add(number),
        };
        let commands = Command::IO | Command::MEMORY | Command::BUS_MASTER | Command::INTX_DISABLE;
        self.define_read_only(header::VENDOR_ID, 2, pci::VENDOR);
        self.define_read_only(header::DEVICE_ID, 2, id);
        self.define(header::COMMAND, 2, 0, commands.bits().into());
        self.define_read_only(header::REVISION_ID, 1, !is_legacy);
        // The class for devices that fit no other.
        self.define_read_only(header::CLASS, 2, 0xff00u16);
        self.define_read_only(header::SUBSYSTEM_VENDOR_ID, 2, pci::VENDOR);
        self.define_read_only(header::SUBSYSTEM_ID, 2, if is_legacy { number } else { 0x40 });
        self.define(header::INTERRUPT_LINE, 1, 0, 0xff);
    }

    fn add_capability(&mut self, id: u8, len: u8) -> u8 {
        let (link, base) = self.tail;
        self.define_read_only(header::STATUS, 2, header::STATUS_CAP_LIST);
        self.define_read_only(link, 1, base);
        self.define_read_only(base + capability::ID, 1, id);
        self.tail = (base + capability::NEXT, base + len);
        base
    }

    fn add_virtio_capability(&mut self, kind: u8, len: u8) -> u8 {
        let base = self.add_capability(capability::VENDOR, len);
        self.define_read_only(base + capability::LEN, 1, len);
        self.define_read_only(base + capability::CFG_TYPE, 1, kind);
        base
    }

    fn add_virtio_capabilities(&mut self, layout: &BarLayout) {
        for RegionLocation { region, bar, bytes } in &layout.0 {
            let Region::Virtio(structure) = *region else { continue };
            let extra = if structure == CapabilityType::Notify { 4 } else { 0 };
            let base = self.add_virtio_capability(structure as u8, capability::SIZE + extra);
            self.define_read_only(base + capability::BAR, 1, *bar);
            self.define_read_only(base + capability::OFFSET, 4, bytes.start as u64);
            self.define_read_only(base + capability::LENGTH, 4, bytes.len() as u64);
            self.define_read_only(
                base + capability::NOTIFY_OFF_MULTIPLIER,
                extra.into(),
                NOTIFY_MULTIPLIER as u64,
            );
        }
        self.virtio_capabilities = header::SIZE..self.tail.1;
        if !self.virtio_capabilities.is_empty() {
            let base = self.add_virtio_capability(capability::PCI_CFG, capability::SIZE + 4);
            self.define(base + capability::BAR, 1, 0, u64::MAX);
            for field in [capability::OFFSET, capability::LENGTH] {
                self.define(base + field, 4, 0, u64::MAX);
            }
            self.window = Some(base);
        }
    }

    fn add_msix(&mut self, layout: &BarLayout, vectors: u16) {
        let Some(last) = vectors.checked_sub(1) else { return };
        let base = self.add_capability(capability::MSIX, msix::SIZE);
        self.define(
            base + msix::CONTROL,
            2,
            last.into(),
            (msix::ENABLE | msix::FUNCTION_MASK).into(),
        );
        for (field, region) in [(msix::TABLE, Region::MsixTable), (msix::PBA, Region::MsixPending)]
        {
            let value = layout
                .get(region)
                .map_or(0, |location| location.bytes.start as u64 | u64::from(location.bar));
            self.define_read_only(base + field, 4, value);
        }
        self.msix = Some(base);
    }

    /// The access is aligned.
    pub(super) fn read(&self, offset: u8, width: Width) -> u32 {
        let bytes = &self.bytes[offset.into()..][..width.bytes()];
        bytes.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte))
    }

    /// The access is aligned.
    pub(super) fn write(&mut self, offset: u8, width: Width, value: u32) -> Result<(), Violation> {
        if self.virtio_capabilities.contains(&offset) {
            let message =
                format!("the virtio capability at configuration offset {offset:#x} is written");
            return Err(Violation::new(rules::PCI_CAP_LEN, message));
        }
        for (base, byte) in (usize::from(offset)..).zip(&value.to_le_bytes()[..width.bytes()]) {
            self.bytes[base] ^= (self.bytes[base] ^ byte) & self.writable[base];
        }
        Ok(())
    }

    pub(super) fn command(&self) -> Command {
        Command::from_bits_retain(self.read(header::COMMAND, Width::Half) as u16)
    }

    pub(super) fn msix_control(&self) -> u16 {
        self.msix.map_or(0, |base| self.read(base + msix::CONTROL, Width::Half) as u16)
    }

    /// The address in a BAR that exists.
    pub(super) fn bar_address(&self, bar: u8) -> u64 {
        let word = |bar| u64::from(self.read(header::BARS + 4 * bar, Width::Word));
        match bar {
            MODERN_BAR => word(bar + 1) << 32 | word(bar) & !0xf,
            _ => word(bar) & !3,
        }
    }

    /// If `offset` is the data of the PCI_CFG capability: the BAR, offset and length that it shows.
    pub(super) fn window(&self, offset: u8) -> Option<(u8, u32, u32)> {
        let base = self.window.filter(|base| offset == base + capability::PCI_CFG_DATA)?;
        let word = |field| self.read(base + field, Width::Word);
        Some((word(capability::BAR) as u8, word(capability::OFFSET), word(capability::LENGTH)))
    }
}
