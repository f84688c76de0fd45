//! The registers of virtio-mmio, modern and legacy (§4.2).

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use virtq::wire::{DeviceAddress, InterruptCause, QueueIndex, RingLayout, Status, Width, mmio};

use crate::rules::violation;
use crate::state::{DeviceState, Monitor, QueueSetup, SharedState, get_word, lock, replace_word};
use crate::{Violation, rules};

/// "virq".
const VENDOR: u32 = u32::from_le_bytes(*b"virq");

pub(crate) struct MmioModel {
    shared: Arc<SharedState>,
    /// Locked only inside the shared's lock.
    selectors: Mutex<SelectorRegisters>,
    /// Which of the first three registers, that identify the device, have been read.
    probed: AtomicU8,
    has_read_interrupt_status: AtomicBool,
}

const PROBED: u8 = 0b111;

/// The registers that only this transport has.
#[derive(Default)]
struct SelectorRegisters {
    device_features_word: Option<u32>,
    driver_features_word: Option<u32>,
    queue: u32,
    /// A queue that was disabled, and whose QueueReady has not been read back.
    unverified_disable: Option<u32>,
    /// A legacy driver may write it once, before any reset.
    page_size: u32,
    queue_align: u32,
}

impl MmioModel {
    /// The size of the register block, as QEMU has it.
    pub(crate) const SIZE: usize = 0x200;

    pub(crate) fn new(shared: Arc<SharedState>) -> Self {
        Self {
            shared,
            selectors: Mutex::default(),
            probed: AtomicU8::new(0),
            has_read_interrupt_status: AtomicBool::new(false),
        }
    }

    /// Reports the first access that precedes identification of the device.
    fn check_probed(&self, offset: usize) {
        let probed = self.probed.load(Relaxed);
        if probed == PROBED || offset == mmio::VENDOR_ID {
            return;
        }
        if offset <= mmio::DEVICE_ID {
            self.probed.fetch_or(1 << (offset / 4), Relaxed);
            return;
        }
        self.probed.store(PROBED, Relaxed);
        let unread = ["MagicValue", "Version", "DeviceID"][probed.trailing_ones() as usize];
        let message = format!("{} is accessed before {unread} is read", describe_register(offset));
        self.shared.record_violation(Violation::new(rules::MMIO_PROBE, message).with_hint(
            "check MagicValue, Version and DeviceID first: a slot may be empty, or legacy",
        ));
    }

    fn handle_kick(&self, value: u32) {
        if value >> 16 != 0 && !self.shared.has_notification_data() {
            self.shared.record_violation(violation!(
                rules::NOTIFY_DATA,
                "a kick is written as {value:#x}",
                "without NOTIFICATION_DATA, a kick is the queue's index alone",
                value
            ));
        }
        self.shared.handle_kick(value);
    }

    fn acknowledge_interrupt(&self, value: u32) {
        let cause = InterruptCause::from_bits_truncate(value as u8);
        self.shared.acknowledge_interrupt(cause);
        const HINT: &str =
            "read InterruptStatus, and acknowledge those of its two bits that are handled";
        let violation = if value != u32::from(cause.bits()) {
            violation!(
                rules::MMIO_IRQ_ACK,
                "InterruptACK is written as {value:#x}, which has undefined bits",
                "{HINT}",
                value
            )
        } else if value != 0 && !self.has_read_interrupt_status.load(Relaxed) {
            violation!(
                rules::MMIO_IRQ_ACK,
                "InterruptACK is written, and InterruptStatus has never been read",
                "{HINT}"
            )
        } else {
            return;
        };
        self.shared.record_violation(violation);
    }

    pub(crate) fn read(&self, offset: usize, width: Width) -> u32 {
        self.check_probed(offset);
        let result = check_width(offset, width).and_then(|()| match offset {
            mmio::STATUS => Ok(self.shared.read_status().bits().into()),
            mmio::INTERRUPT_STATUS => {
                self.has_read_interrupt_status.store(true, Relaxed);
                Ok(self.shared.read_interrupt_status().bits().into())
            }
            _ => self.shared.with_state(|state| {
                let value = match offset.checked_sub(mmio::CONFIG) {
                    Some(field) => state.read_config(field, width.bytes()),
                    None => lock(&self.selectors).read(state, offset),
                };
                value.ok_or_else(|| invalid_access(state, "read", offset))
            }),
        });
        result.unwrap_or_else(|violation| {
            self.shared.record_violation(violation);
            0
        })
    }

    pub(crate) fn write(&self, offset: usize, width: Width, value: u32) {
        self.check_probed(offset);
        if let Err(violation) = check_width(offset, width) {
            return self.shared.record_violation(violation);
        }
        match offset {
            mmio::QUEUE_NOTIFY => self.handle_kick(value),
            mmio::INTERRUPT_ACK => self.acknowledge_interrupt(value),
            _ => self.shared.with_state(|state| {
                let mut selectors = lock(&self.selectors);
                let result = match offset {
                    mmio::STATUS if value == 0 => {
                        *selectors = SelectorRegisters {
                            page_size: selectors.page_size,
                            ..SelectorRegisters::default()
                        };
                        self.shared.reset(state);
                        Ok(())
                    }
                    mmio::CONFIG.. => {
                        let written =
                            state.write_config(offset - mmio::CONFIG, width.bytes(), value);
                        written.ok_or_else(|| invalid_access(state, "written", offset))
                    }
                    _ => selectors.write(state, offset, value),
                };
                result.unwrap_or_else(|violation| state.log.record(violation));
                self.shared.wake_thread();
            }),
        }
    }
}

fn check_width(offset: usize, width: Width) -> Result<(), Violation> {
    if offset.is_multiple_of(width.bytes()) && (width == Width::Word || offset >= mmio::CONFIG) {
        return Ok(());
    }
    Err(Violation::deferred(rules::MMIO_WIDTH, (offset, 8 * width.bytes()), |&(offset, bits)| {
        let (location, hint) = match offset.checked_sub(mmio::CONFIG) {
            Some(field_offset) => (
                format!("offset {field_offset} of the configuration"),
                "access each field at its own offset and width; 64 bits as two aligned halves of 32",
            ),
            None => (
                describe_register(offset),
                "use one volatile, aligned 32-bit access for each register",
            ),
        };
        let message = match offset.is_multiple_of(bits / 8) {
            true => format!("{location} is accessed {bits} bits wide"),
            false => format!("{location} is misaligned for a {bits}-bit access"),
        };
        (message, Some(hint.into()))
    }))
}

/// Each register's offset, name and direction. Those that are only legacy have an `L`, and those
/// that are only modern an `M`.
#[rustfmt::skip]
const REGISTERS: &[(usize, &str, &str)] = &[
    (mmio::MAGIC_VALUE, "MagicValue", "R"), (mmio::VERSION, "Version", "R"),
    (mmio::DEVICE_ID, "DeviceID", "R"), (mmio::VENDOR_ID, "VendorID", "R"),
    (mmio::DEVICE_FEATURES, "DeviceFeatures", "R"), (mmio::DEVICE_FEATURES_SEL, "DeviceFeaturesSel", "W"),
    (mmio::DRIVER_FEATURES, "DriverFeatures", "W"), (mmio::DRIVER_FEATURES_SEL, "DriverFeaturesSel", "W"),
    (mmio::GUEST_PAGE_SIZE, "GuestPageSize", "WL"), (mmio::QUEUE_SEL, "QueueSel", "W"),
    (mmio::QUEUE_NUM_MAX, "QueueSizeMax", "R"), (mmio::QUEUE_NUM, "QueueSize", "W"),
    (mmio::QUEUE_ALIGN, "QueueAlign", "WL"), (mmio::QUEUE_PFN, "QueuePFN", "RWL"),
    (mmio::QUEUE_READY, "QueueReady", "RWM"), (mmio::QUEUE_NOTIFY, "QueueNotify", "W"),
    (mmio::INTERRUPT_STATUS, "InterruptStatus", "R"), (mmio::INTERRUPT_ACK, "InterruptACK", "W"),
    (mmio::STATUS, "Status", "RW"), (mmio::QUEUE_RESET, "QueueReset", "RWM"),
    (mmio::QUEUE_DESC_LOW, "QueueDescLow", "WM"), (mmio::QUEUE_DESC_HIGH, "QueueDescHigh", "WM"),
    (mmio::QUEUE_DRIVER_LOW, "QueueDriverLow", "WM"), (mmio::QUEUE_DRIVER_HIGH, "QueueDriverHigh", "WM"),
    (mmio::QUEUE_DEVICE_LOW, "QueueDeviceLow", "WM"), (mmio::QUEUE_DEVICE_HIGH, "QueueDeviceHigh", "WM"),
    (mmio::CONFIG_GENERATION, "ConfigGeneration", "RM"),
];

fn describe_register(offset: usize) -> String {
    match REGISTERS.iter().find(|register| register.0 == offset) {
        Some((_, name, _)) => format!("{name} ({offset:#x})"),
        None => format!("offset {offset:#x}"),
    }
}

fn invalid_access(state: &DeviceState, verb: &'static str, offset: usize) -> Violation {
    let access = REGISTERS.iter().find(|register| register.0 == offset).map(|register| register.2);
    let hint = match access {
        Some(access) if access.contains('L') && !state.is_legacy() => {
            "only legacy devices have it, and this one's Version is 2; for a legacy driver, attach the \
             device with `Interface::LegacyMmio`"
        }
        Some(access) if access.contains('M') && state.is_legacy() => {
            "only modern devices have it, and this one's Version is 1"
        }
        Some(access) if access.contains('W') => {
            "it is write-only, so a driver must remember what it wrote"
        }
        Some(_) => "it is read-only",
        None if offset >= mmio::CONFIG => "it is past the end of the device's configuration",
        None => "offsets count bytes; adding one to a `*mut u32` moves it four times as far",
    };
    Violation::deferred(rules::MMIO_DIRECTION, (offset, verb, hint), |&(offset, verb, hint)| {
        (format!("{} cannot be {verb}", describe_register(offset)), Some(hint.into()))
    })
}

/// The word index in a feature selector, which is 0 if the driver has not written it.
fn get_selected_word(state: &mut DeviceState, selector: Option<u32>, register: &str) -> u32 {
    selector.unwrap_or_else(|| {
        let message = format!("{register} is accessed before {register}Sel is written");
        let hint = "features have 64 bits: select word 0, and then word 1";
        state.log.record(Violation::new(rules::MMIO_FEATURE_SEL, message).with_hint(hint));
        0
    })
}

impl SelectorRegisters {
    fn read(&mut self, state: &mut DeviceState, offset: usize) -> Option<u32> {
        let is_legacy = state.is_legacy();
        let setup = state.queues.setups.get(self.queue as usize).copied();
        let ready = setup.filter(|setup| setup.ready);
        Some(match offset {
            mmio::MAGIC_VALUE => mmio::MAGIC,
            mmio::VERSION if is_legacy => mmio::LEGACY,
            mmio::VERSION => mmio::MODERN,
            mmio::DEVICE_ID => state.device.device_type().0,
            mmio::VENDOR_ID => state.monitor().map_or(VENDOR, Monitor::mmio_vendor_id),
            mmio::DEVICE_FEATURES => get_word(
                state.negotiation.offered.bits(),
                get_selected_word(state, self.device_features_word, "DeviceFeatures"),
            ),
            mmio::QUEUE_NUM_MAX if state.hides_queues() => 0,
            mmio::QUEUE_NUM_MAX => setup
                .map_or(0, |_| state.queues.max_size(QueueIndex(self.queue as u16)).get().into()),
            mmio::QUEUE_PFN if is_legacy => ready
                .and_then(|setup| setup.areas[0].checked_div(self.page_size.into()))
                .unwrap_or(0) as u32,
            _ if is_legacy => return None,
            mmio::QUEUE_READY => {
                self.unverified_disable.take_if(|queue| *queue == self.queue);
                ready.is_some().into()
            }
            mmio::QUEUE_RESET => state.queues.read_reset_register(self.queue),
            mmio::SHM_LEN_LOW | mmio::SHM_LEN_HIGH | mmio::SHM_BASE_LOW | mmio::SHM_BASE_HIGH => {
                u32::MAX
            }
            mmio::CONFIG_GENERATION => state.config.generation,
            _ => return None,
        })
    }

    fn write(
        &mut self,
        state: &mut DeviceState,
        offset: usize,
        value: u32,
    ) -> Result<(), Violation> {
        let is_legacy = state.is_legacy();
        match offset {
            mmio::STATUS => state.write_status(Status::from_bits_retain(value as u8)),
            mmio::DEVICE_FEATURES_SEL => self.device_features_word = Some(value),
            mmio::DRIVER_FEATURES_SEL => self.driver_features_word = Some(value),
            mmio::DRIVER_FEATURES => {
                let word = get_selected_word(state, self.driver_features_word, "DriverFeatures");
                state.negotiation.write_features(word, value, &mut state.log);
            }
            mmio::QUEUE_SEL => self.queue = value,
            // A legacy queue's setup is always writable, and takes effect with its frame number.
            mmio::QUEUE_NUM if is_legacy => {
                let queue = state.queues.resolve_selector(self.queue)?;
                state.queues.setups[usize::from(queue.0)].size = value;
            }
            mmio::QUEUE_NUM => self.get_writable_setup(state)?.size = value,
            mmio::GUEST_PAGE_SIZE if is_legacy => self.page_size = value,
            mmio::QUEUE_ALIGN if is_legacy => self.queue_align = value,
            mmio::QUEUE_PFN if is_legacy && value == 0 => {
                state.queues.disable(state.queues.resolve_selector(self.queue)?)
            }
            mmio::QUEUE_PFN if is_legacy => {
                let (size, queue) = (
                    self.get_writable_setup(state)?.size,
                    state.queues.resolve_selector(self.queue)?,
                );
                match self.compute_legacy_areas(state, size, value) {
                    Ok(areas) => {
                        self.get_writable_setup(state)?.areas = areas;
                        state.write_queue_enable(queue);
                    }
                    Err(violation) => state.fail(violation.in_queue(queue)),
                }
            }
            _ if is_legacy => return Err(invalid_access(state, "written", offset)),
            mmio::QUEUE_DESC_LOW
            | mmio::QUEUE_DESC_HIGH
            | mmio::QUEUE_DRIVER_LOW
            | mmio::QUEUE_DRIVER_HIGH
            | mmio::QUEUE_DEVICE_LOW
            | mmio::QUEUE_DEVICE_HIGH => {
                let area = &mut self.get_writable_setup(state)?.areas
                    [(offset - mmio::QUEUE_DESC_LOW) / 0x10];
                *area = replace_word(*area, (offset % 0x10 / 4) as u32, value);
            }
            mmio::QUEUE_READY if value == 0 => {
                let queue = state.queues.resolve_selector(self.queue)?;
                if let Some(preset) = &mut state.preset
                    && preset.intercept_queue_disable(queue, &state.negotiation)
                {
                    return Ok(());
                }
                if state.queues.setups[usize::from(queue.0)].ready {
                    self.unverified_disable = Some(self.queue);
                }
                state.queues.disable(queue);
            }
            mmio::QUEUE_READY => {
                self.get_writable_setup(state)?;
                state.write_queue_enable(state.queues.resolve_selector(self.queue)?);
            }
            mmio::QUEUE_RESET if value != 0 => {
                state.reset_queue(state.queues.resolve_selector(self.queue)?)
            }
            mmio::QUEUE_RESET | mmio::SHM_SEL => {}
            _ => return Err(invalid_access(state, "written", offset)),
        }
        Ok(())
    }

    /// The selected queue's setup, which may change only while the queue is disabled.
    fn get_writable_setup<'a>(
        &self,
        state: &'a mut DeviceState,
    ) -> Result<&'a mut QueueSetup, Violation> {
        let queue = state.queues.resolve_selector(self.queue)?;
        if self.unverified_disable == Some(self.queue) {
            let message = "the set-up is written before QueueReady is read back as 0";
            state.log.record(Violation::new(rules::MMIO_READY_LOCK, message).in_queue(queue));
        }
        match &mut state.queues.setups[usize::from(queue.0)] {
            setup if setup.ready => Err(Violation::new(
                rules::MMIO_READY_LOCK,
                "the set-up is written while the queue is ready",
            )
            .in_queue(queue)
            .with_hint(
                "the write is ignored; enable a queue last, and write QueueSel before the next one",
            )),
            setup => Ok(setup),
        }
    }

    fn compute_legacy_areas(
        &self,
        state: &DeviceState,
        size: u32,
        frame: u32,
    ) -> Result<[u64; 3], Violation> {
        let Self { page_size, queue_align, .. } = *self;
        // The bound keeps the layout's sums within a 32-bit host's `usize`.
        if !page_size.is_power_of_two() || !queue_align.is_power_of_two() || queue_align > 1 << 30 {
            let message =
                format!("the page size is {page_size} and the alignment is {queue_align}");
            return Err(Violation::new(rules::MMIO_V1_QUEUE, message).with_hint(
                "write GuestPageSize and QueueAlign, usually 4096 each, before QueuePFN",
            ));
        }
        let size = state.queues.validate_size(
            QueueIndex(self.queue as u16),
            size,
            state.negotiation.accepted,
        )?;
        let base = DeviceAddress::new(u64::from(frame) * u64::from(page_size));
        let areas = RingLayout::legacy(size, queue_align as usize).to_areas(base, size);
        Ok([areas.descriptors, areas.driver, areas.device].map(DeviceAddress::get))
    }
}
