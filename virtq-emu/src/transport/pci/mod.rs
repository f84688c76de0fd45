//! A virtio function on PCI, modern or legacy (§4.1): its configuration space and its BARs.

mod registers;
mod space;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Arc, Mutex};

use virtq::wire::pci::{CapabilityType, Command, header, legacy};
use virtq::wire::{Features, QueueIndex, Status, Width};

use self::registers::{Register, SelectorRegisters};
use self::space::{BarLayout, ConfigSpace, NOTIFY_MULTIPLIER, Region};
use crate::rules::violation;
use crate::state::{DeviceState, SharedState, lock};
use crate::{Monitor, Violation, rules};

pub(crate) struct PciModel {
    shared: Arc<SharedState>,
    layout: BarLayout,
    has_isr: bool,
    /// Nothing else is locked while this is.
    space: Mutex<ConfigSpace>,
    /// Locked only inside the shared's lock.
    selectors: Mutex<SelectorRegisters>,
    // Kicks, the status and the ISR take no lock, so what they depend on is kept here.
    command: AtomicU16,
    has_notification_data: AtomicBool,
    is_reset_unconfirmed: AtomicBool,
}

impl PciModel {
    pub(crate) fn new(shared: Arc<SharedState>) -> Self {
        let (layout, space) = shared.with_state(|state| {
            let layout = BarLayout::new(state);
            let space = ConfigSpace::new(state, &layout);
            (layout, space)
        });
        Self {
            has_isr: shared.with_state(|state| state.monitor().is_none_or(Monitor::has_isr)),
            shared,
            layout,
            space: Mutex::new(space),
            selectors: Mutex::default(),
            command: AtomicU16::new(0),
            has_notification_data: AtomicBool::new(false),
            is_reset_unconfirmed: AtomicBool::new(false),
        }
    }

    pub(crate) fn bar_size(&self, bar: u8) -> Option<usize> {
        self.layout.bar_size(bar)
    }

    /// The BAR that holds a bus address now, and the offset within it.
    pub(crate) fn decode(&self, is_io: bool, address: u64) -> Option<(u8, usize)> {
        (0..6).filter(|&bar| is_io == (space::get_decode_bit(bar) == Command::IO)).find_map(|bar| {
            let size = self.bar_size(bar)?;
            let offset = address.checked_sub(lock(&self.space).bar_address(bar))?;
            (offset < size as u64).then_some((bar, offset as usize))
        })
    }

    pub(crate) fn read_config(&self, offset: u8, width: Width) -> u32 {
        self.finish_read(width, || {
            check_alignment("configuration space", offset.into(), width)?;
            if let Some((region, offset, width)) = self.resolve_window(offset)? {
                return self.read_region(region, offset, width);
            }
            let mut word = lock(&self.space).read(offset & !3, Width::Word);
            if offset & !3 == header::COMMAND && !self.shared.interrupt_status().is_empty() {
                word |= u32::from(header::STATUS_INTERRUPT) << 16;
            }
            Ok(word >> (8 * (offset & 3)))
        })
    }

    pub(crate) fn write_config(&self, offset: u8, width: Width, value: u32) {
        self.finish_write(|| {
            check_alignment("configuration space", offset.into(), width)?;
            if let Some((region, offset, width)) = self.resolve_window(offset)? {
                return self.write_region(region, offset, width, value);
            }
            self.shared.with_state(|state| {
                let mut space = lock(&self.space);
                space.write(offset, width, value)?;
                self.command.store(space.command().bits(), Relaxed);
                state.router.set_control(space.msix_control());
                state.router.line_disabled = space.command().contains(Command::INTX_DISABLE);
                // The pin is a level, so it rises for whatever is still unacknowledged.
                if !state.router.line_disabled {
                    let held = std::mem::take(&mut state.router.held);
                    if !self.shared.interrupt_status().is_empty() {
                        state.pending_interrupts.extend(held);
                    }
                }
                Ok(())
            })
        });
    }

    pub(crate) fn read(&self, bar: u8, offset: usize, width: Width) -> u32 {
        self.finish_read(width, || {
            let (region, offset) = self.locate(bar, offset, width)?;
            self.read_region(region, offset, width)
        })
    }

    pub(crate) fn write(&self, bar: u8, offset: usize, width: Width, value: u32) {
        self.finish_write(|| {
            let (region, offset) = self.locate(bar, offset, width)?;
            self.write_region(region, offset, width, value)
        });
    }

    /// A read that breaks a rule returns all ones, as an unclaimed read does.
    fn finish_read(&self, width: Width, read: impl FnOnce() -> Result<u32, Violation>) -> u32 {
        let value = read().unwrap_or_else(|violation| {
            self.shared.record_violation(violation);
            u32::MAX
        });
        truncate(value, width)
    }

    fn finish_write(&self, write: impl FnOnce() -> Result<(), Violation>) {
        write().unwrap_or_else(|violation| self.shared.record_violation(violation));
    }

    fn command(&self) -> Command {
        Command::from_bits_retain(self.command.load(Relaxed))
    }

    fn locate(&self, bar: u8, offset: usize, width: Width) -> Result<(Region, usize), Violation> {
        let decode_bit = space::get_decode_bit(bar);
        if !self.command().contains(decode_bit) {
            let hint = format!("set bit {} of the command register", decode_bit.bits().ilog2());
            let message = format!("BAR {bar} is accessed while the function does not answer there");
            return Err(Violation::new(rules::PCI_COMMAND, message).with_hint(hint));
        }
        check_alignment("a BAR", offset, width)?;
        self.layout.find(bar, offset).ok_or_else(|| {
            Violation::new(rules::PCI_REGISTER, format!("BAR {bar} has nothing at {offset:#x}"))
                .with_hint("take each structure's BAR and offset from its capability")
        })
    }

    /// The access that the PCI_CFG capability describes, if `offset` is that of its data.
    fn resolve_window(&self, offset: u8) -> Result<Option<(Region, usize, Width)>, Violation> {
        let Some((bar, bar_offset, len)) = lock(&self.space).window(offset) else {
            return Ok(None);
        };
        let width = Width::for_field(len as usize);
        match self.layout.find(bar, bar_offset as usize) {
            Some((region @ Region::Virtio(_), region_offset))
                if width.bytes() == len as usize && bar_offset.is_multiple_of(len) =>
            {
                Ok(Some((region, region_offset, width)))
            }
            _ => {
                let message =
                    format!("the window shows {len} bytes at {bar_offset:#x} in BAR {bar}");
                Err(Violation::new(rules::PCI_CFG_WINDOW, message))
            }
        }
    }

    fn read_region(&self, region: Region, offset: usize, width: Width) -> Result<u32, Violation> {
        match self.find_register(region, offset, width)? {
            Register::Status => {
                let status = self.shared.read_status();
                if status.is_empty() {
                    self.is_reset_unconfirmed.store(false, Relaxed);
                }
                Ok(status.bits().into())
            }
            Register::Isr => {
                let cause = self.shared.take_interrupt_status();
                Ok(if self.has_isr { cause.bits().into() } else { 0 })
            }
            register => self.shared.with_state(|state| lock(&self.selectors).read(state, register)),
        }
    }

    fn write_region(
        &self,
        region: Region,
        offset: usize,
        width: Width,
        value: u32,
    ) -> Result<(), Violation> {
        let value = truncate(value, width);
        let register = match self.find_register(region, offset, width)? {
            Register::Doorbell => return self.handle_kick(region, offset, width, value),
            register => register,
        };
        let result = self.shared.with_state(|state| {
            let result = match register {
                Register::Status => {
                    self.write_status(state, Status::from_bits_retain(value as u8));
                    Ok(())
                }
                _ if region == Region::Virtio(CapabilityType::Common)
                    && let Some(preset) = &mut state.preset
                    && preset.intercept_common_write(
                        register == Register::QueueSelect,
                        &state.negotiation,
                    ) =>
                {
                    Ok(())
                }
                _ => lock(&self.selectors).write(state, register, value),
            };
            self.has_notification_data
                .store(state.negotiation.accepted.contains(Features::NOTIFICATION_DATA), Relaxed);
            result
        });
        self.shared.wake_thread();
        result
    }

    fn find_register(
        &self,
        region: Region,
        offset: usize,
        width: Width,
    ) -> Result<Register, Violation> {
        // What follows the fixed part of the legacy header depends on MSI-X, which needs the lock.
        let uses_msix = || self.shared.with_state(|state| state.router.uses_msix());
        let has_msix_registers =
            region == Region::Legacy && offset >= legacy::config_offset(false) && uses_msix();
        Register::decode(region, offset, width, has_msix_registers)
    }

    /// A kick that breaks a rule is still served, since it is unambiguous.
    fn handle_kick(
        &self,
        region: Region,
        offset: usize,
        width: Width,
        value: u32,
    ) -> Result<(), Violation> {
        if region != Region::Virtio(CapabilityType::Notify) {
            self.shared.handle_kick(value);
            return Ok(());
        }
        // As in QEMU, the address picks the queue.
        let queue = QueueIndex((offset / NOTIFY_MULTIPLIER) as u16);
        self.shared.handle_kick(value & !0xffff | u32::from(queue.0));
        let written_index = QueueIndex(value as u16);
        let expected =
            if self.has_notification_data.load(Relaxed) { Width::Word } else { Width::Half };
        let violation = if width != expected {
            violation!(
                rules::PCI_NOTIFY_WIDTH,
                "the kick is {bits} bits wide",
                "write 16 bits, or 32 if NOTIFICATION_DATA was negotiated",
                bits = 8 * width.bytes()
            )
        } else if written_index != queue || !offset.is_multiple_of(NOTIFY_MULTIPLIER) {
            violation!(
                rules::PCI_NOTIFY_ADDR,
                "a kick for queue {written_index} is written at offset {offset}",
                "the offset is queue_notify_off times notify_off_multiplier",
                written_index,
                offset
            )
        } else {
            return Ok(());
        };
        Err(violation.in_queue(queue))
    }

    fn write_status(&self, state: &mut DeviceState, status: Status) {
        let mut selectors = lock(&self.selectors);
        if status.is_empty() {
            *selectors = SelectorRegisters::default();
            self.is_reset_unconfirmed.store(!state.is_legacy(), Relaxed);
            return self.shared.reset(state);
        }
        if self.is_reset_unconfirmed.swap(false, Relaxed) {
            state.log.record(
                Violation::new(
                    rules::PCI_RESET,
                    "the status is written before a reset is confirmed",
                )
                .with_hint("after writing 0, read the status until it is 0"),
            );
        }
        if (status - state.negotiation.status).contains(Status::DRIVER_OK) {
            if !self.command().contains(Command::BUS_MASTER) {
                state.log.record(
                    Violation::new(
                        rules::PCI_COMMAND,
                        "DRIVER_OK is set while bus mastering is off",
                    )
                    .with_hint("set bit 2 of the command register, or no request is ever seen"),
                );
            }
            selectors.check_vectors(state);
        }
        state.write_status(status);
    }
}

fn truncate(value: u32, width: Width) -> u32 {
    value & u32::MAX >> (32 - 8 * width.bytes())
}

fn check_alignment(space_name: &str, offset: usize, width: Width) -> Result<(), Violation> {
    if offset.is_multiple_of(width.bytes()) {
        return Ok(());
    }
    let message =
        format!("offset {offset:#x} of {space_name} is accessed {} bits wide", 8 * width.bytes());
    Err(Violation::new(rules::PCI_WIDTH, message).with_hint("align each access to its width"))
}
