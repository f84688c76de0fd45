//! What each register in a BAR does. The two interfaces have mostly the same ones, at other offsets.

use std::collections::BTreeSet;

use virtq::wire::Width::{self, Byte, Half, Word};
use virtq::wire::pci::{CapabilityType, NO_VECTOR, common, legacy};
use virtq::wire::{DeviceAddress, QueueIndex, RingFormat, RingLayout};

use super::space::Region;
use crate::state::{DeviceState, QueueSetup, get_word, replace_word};
use crate::{Violation, rules};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Register {
    DeviceFeatureSelect,
    DeviceFeature,
    DriverFeatureSelect,
    DriverFeature,
    ConfigVector,
    NumQueues,
    Status,
    Generation,
    QueueSelect,
    QueueSize,
    QueueVector,
    QueueEnable,
    QueueNotifyOff,
    QueueNotifConfigData,
    QueueReset,
    QueueAddress { area: usize, half: u32 },
    QueueFrame,
    Doorbell,
    Isr,
    Config { offset: usize, len: usize },
    MsixTable(usize),
    MsixPending(usize),
}

impl Register {
    /// The register that an aligned access reaches. `has_msix_registers` is whether a legacy
    /// header has its two vector registers.
    pub(super) fn decode(
        region: Region,
        offset: usize,
        width: Width,
        has_msix_registers: bool,
    ) -> Result<Self, Violation> {
        let config = |offset| Some((Self::Config { offset, len: width.bytes() }, width));
        let found = match region {
            Region::Virtio(CapabilityType::Common) => Self::decode_common(offset),
            Region::Virtio(CapabilityType::Notify) => Some((Self::Doorbell, width)),
            Region::Virtio(CapabilityType::Isr) => Some((Self::Isr, Byte)),
            Region::Virtio(CapabilityType::Device) => config(offset),
            Region::Legacy => offset
                .checked_sub(legacy::config_offset(has_msix_registers))
                .map_or_else(|| Self::decode_legacy(offset), config),
            Region::MsixTable => Some((Self::MsixTable(offset), Word)),
            Region::MsixPending => Some((Self::MsixPending(offset), Word)),
        };
        found
            .filter(|&(_, field_width)| field_width == width)
            .map(|(register, _)| register)
            .ok_or_else(|| {
                let region_name = match region {
                    Region::Virtio(structure) => format!("the {structure} structure"),
                    Region::Legacy => "the legacy header".into(),
                    Region::MsixTable => "the MSI-X table".into(),
                    Region::MsixPending => "the MSI-X pending bits".into(),
                };
                let bits = 8 * width.bytes();
                Violation::new(
                    rules::PCI_WIDTH,
                    format!("{region_name} has no {bits}-bit field at offset {offset}"),
                )
                .with_hint("access each field at its own width, and a 64-bit one as two halves")
            })
    }

    fn decode_common(offset: usize) -> Option<(Self, Width)> {
        Some(match offset {
            common::DEVICE_FEATURE_SELECT => (Self::DeviceFeatureSelect, Word),
            common::DEVICE_FEATURE => (Self::DeviceFeature, Word),
            common::DRIVER_FEATURE_SELECT => (Self::DriverFeatureSelect, Word),
            common::DRIVER_FEATURE => (Self::DriverFeature, Word),
            common::CONFIG_MSIX_VECTOR => (Self::ConfigVector, Half),
            common::NUM_QUEUES => (Self::NumQueues, Half),
            common::DEVICE_STATUS => (Self::Status, Byte),
            common::CONFIG_GENERATION => (Self::Generation, Byte),
            common::QUEUE_SELECT => (Self::QueueSelect, Half),
            common::QUEUE_SIZE => (Self::QueueSize, Half),
            common::QUEUE_MSIX_VECTOR => (Self::QueueVector, Half),
            common::QUEUE_ENABLE => (Self::QueueEnable, Half),
            common::QUEUE_NOTIFY_OFF => (Self::QueueNotifyOff, Half),
            common::QUEUE_DESC..common::QUEUE_NOTIF_CONFIG_DATA => {
                let word = (offset - common::QUEUE_DESC) / 4;
                (Self::QueueAddress { area: word / 2, half: word as u32 % 2 }, Word)
            }
            common::QUEUE_NOTIF_CONFIG_DATA => (Self::QueueNotifConfigData, Half),
            common::QUEUE_RESET => (Self::QueueReset, Half),
            _ => return None,
        })
    }

    fn decode_legacy(offset: usize) -> Option<(Self, Width)> {
        Some(match offset {
            legacy::DEVICE_FEATURES => (Self::DeviceFeature, Word),
            legacy::DRIVER_FEATURES => (Self::DriverFeature, Word),
            legacy::QUEUE_PFN => (Self::QueueFrame, Word),
            legacy::QUEUE_SIZE => (Self::QueueSize, Half),
            legacy::QUEUE_SELECT => (Self::QueueSelect, Half),
            legacy::QUEUE_NOTIFY => (Self::Doorbell, Half),
            legacy::DEVICE_STATUS => (Self::Status, Byte),
            legacy::ISR => (Self::Isr, Byte),
            legacy::CONFIG_MSIX_VECTOR => (Self::ConfigVector, Half),
            legacy::QUEUE_MSIX_VECTOR => (Self::QueueVector, Half),
            _ => return None,
        })
    }

    fn invalid_access(self) -> Violation {
        let message = match self {
            Self::Config { offset, len } => {
                format!("the device's configuration has no {len} bytes at offset {offset}")
            }
            _ => format!("{self:?} cannot be read"),
        };
        Violation::new(rules::PCI_REGISTER, message)
    }
}

/// The registers that only this transport has.
#[derive(Default)]
pub(super) struct SelectorRegisters {
    device_features_word: u32,
    driver_features_word: u32,
    queue: u32,
    /// The device's generation at the driver's last read, and the value returned then. Counting only
    /// observed changes keeps 8 bits from wrapping between two reads.
    generation: (u32, u8),
    /// Vectors that were written and not read back: a queue's, or `None` for the configuration's.
    unverified: BTreeSet<Option<u32>>,
}

impl SelectorRegisters {
    pub(super) fn read(
        &mut self,
        state: &mut DeviceState,
        register: Register,
    ) -> Result<u32, Violation> {
        if let (Register::QueueSize, Some(preset)) = (register, &state.preset) {
            preset.handle_queue_size_read(self.queue, &mut state.queues);
        }
        let setup = state.queues.setups.get(self.queue as usize).copied();
        let read_setup = |field: &dyn Fn(&QueueSetup) -> u32| setup.as_ref().map_or(0, field);
        let value = match register {
            Register::DeviceFeatureSelect => self.device_features_word,
            Register::DeviceFeature => {
                get_word(state.negotiation.offered.bits(), self.device_features_word)
            }
            Register::DriverFeatureSelect => self.driver_features_word,
            Register::DriverFeature => {
                get_word(state.negotiation.accepted.bits(), self.driver_features_word)
            }
            Register::NumQueues => state.queues.setups.len() as u32,
            Register::Generation => {
                let (seen, count) = self.generation;
                let count = count.wrapping_add((seen != state.config.generation).into());
                self.generation = (state.config.generation, count);
                count.into()
            }
            Register::ConfigVector => {
                self.unverified.remove(&None);
                state.router.config_vector.into()
            }
            Register::QueueVector => {
                self.unverified.remove(&Some(self.queue));
                let vector = state.router.queue_vectors.get(self.queue as usize);
                vector.copied().unwrap_or(NO_VECTOR).into()
            }
            Register::QueueSelect => self.queue,
            Register::QueueSize if state.hides_queues() => 0,
            Register::QueueSize => {
                read_setup(&|setup| get_effective_size(state, QueueIndex(self.queue as u16), setup))
            }
            Register::QueueEnable => read_setup(&|setup| setup.ready.into()),
            Register::QueueNotifyOff | Register::QueueNotifConfigData => {
                read_setup(&|_| self.queue)
            }
            Register::QueueReset => state.queues.read_reset_register(self.queue),
            Register::QueueAddress { area, half: index } => {
                read_setup(&|setup| get_word(setup.areas[area], index))
            }
            Register::QueueFrame => {
                read_setup(&|setup| (setup.areas[0] / RingLayout::LEGACY_PAGE_SIZE as u64) as u32)
            }
            Register::Config { offset, len } => {
                state.read_config(offset, len).ok_or_else(|| register.invalid_access())?
            }
            Register::MsixTable(offset) => state.router.read_table(offset),
            Register::MsixPending(offset) => state.router.read_pending(offset),
            Register::Status | Register::Isr | Register::Doorbell => {
                return Err(register.invalid_access());
            }
        };
        Ok(value)
    }

    pub(super) fn write(
        &mut self,
        state: &mut DeviceState,
        register: Register,
        value: u32,
    ) -> Result<(), Violation> {
        match register {
            Register::DeviceFeatureSelect => self.device_features_word = value,
            Register::DriverFeatureSelect => self.driver_features_word = value,
            Register::DriverFeature => {
                state.negotiation.write_features(self.driver_features_word, value, &mut state.log)
            }
            Register::ConfigVector => {
                state.router.config_vector = self.map_vector(state, None, value as u16);
            }
            Register::QueueVector => {
                let queue = state.queues.resolve_selector(self.queue)?;
                let vector = self.map_vector(state, Some(self.queue), value as u16);
                state.router.queue_vectors[usize::from(queue.0)] = vector;
                // The legacy interface has no queue_enable that must be written last.
                if vector != NO_VECTOR && !state.is_legacy() {
                    self.get_writable_setup(state)?;
                }
            }
            Register::QueueSelect => self.queue = value,
            Register::QueueSize if !state.is_legacy() => {
                let is_packed =
                    RingFormat::from_features(state.negotiation.accepted) == RingFormat::Packed;
                let (queue, setup) = self.get_writable_setup(state)?;
                setup.size = value;
                if !(value.is_power_of_two() || is_packed && value != 0) {
                    let message = format!("the size is written as {value}");
                    return Err(Violation::new(rules::PCI_QUEUE_SIZE, message).in_queue(queue));
                }
            }
            Register::QueueAddress { area, half } => {
                let area = &mut self.get_writable_setup(state)?.1.areas[area];
                *area = replace_word(*area, half, value);
            }
            Register::QueueEnable if value != 1 => {
                let message = format!("queue_enable is written as {value}");
                return Err(Violation::new(rules::PCI_ENABLE, message)
                    .in_queue(state.queues.resolve_selector(self.queue)?)
                    .with_hint("only a reset, of the device or of the queue, disables a queue"));
            }
            Register::QueueEnable => self.enable_queue(state, None)?,
            Register::QueueFrame if value != 0 => self.enable_queue(state, Some(value))?,
            Register::QueueFrame => {
                let queue = state.queues.resolve_selector(self.queue)?;
                state.queues.disable(queue);
                state.queues.setups[usize::from(queue.0)] = QueueSetup::default();
            }
            Register::QueueReset if value != 0 => {
                let queue = state.queues.resolve_selector(self.queue)?;
                state.router.queue_vectors[usize::from(queue.0)] = NO_VECTOR;
                state.reset_queue(queue);
            }
            Register::QueueReset => {}
            Register::Config { offset, len } => {
                state.write_config(offset, len, value).ok_or_else(|| register.invalid_access())?;
            }
            Register::MsixTable(offset) => state.router.write_table(offset, value),
            _ => {
                let message = format!("{register:?} is written, but can only be read");
                return Err(Violation::new(rules::PCI_READONLY, message));
            }
        }
        Ok(())
    }

    /// Enables the selected queue: a legacy one at `frame`, or a modern one as it was set up.
    fn enable_queue(&self, state: &mut DeviceState, frame: Option<u32>) -> Result<(), Violation> {
        let (queue, &mut mut setup) = self.get_writable_setup(state)?;
        setup.size = get_effective_size(state, queue, &setup);
        if let Some(frame) = frame {
            let size = state.queues.validate_size(queue, setup.size, state.negotiation.accepted)?;
            let base = DeviceAddress::new(u64::from(frame) * RingLayout::LEGACY_PAGE_SIZE as u64);
            let areas = RingLayout::legacy(size, RingLayout::LEGACY_PAGE_SIZE).to_areas(base, size);
            setup.areas = [areas.descriptors, areas.driver, areas.device].map(DeviceAddress::get);
        }
        state.queues.setups[usize::from(queue.0)] = setup;
        state.write_queue_enable(queue);
        Ok(())
    }

    /// The selected queue's setup, which may change only while the queue is disabled.
    fn get_writable_setup<'a>(
        &self,
        state: &'a mut DeviceState,
    ) -> Result<(QueueIndex, &'a mut QueueSetup), Violation> {
        let queue = state.queues.resolve_selector(self.queue)?;
        match &mut state.queues.setups[usize::from(queue.0)] {
            setup if setup.ready => Err(Violation::new(
                rules::PCI_ENABLE,
                "the set-up is written after the queue is enabled",
            )
            .in_queue(queue)),
            setup => Ok((queue, setup)),
        }
    }

    /// What a vector register holds once `vector` is written to it.
    fn map_vector(&mut self, state: &mut DeviceState, event: Option<u32>, vector: u16) -> u16 {
        let count = state.router.vector_count();
        if vector < count {
            self.unverified.insert(event);
            return vector;
        }
        if vector != NO_VECTOR {
            let message = format!("vector {vector} is mapped, in a table of {count}");
            state.log.record(
                Violation::new(rules::PCI_MSIX_MAP, message)
                    .with_hint("the capability's table size is the number of the last vector"),
            );
        }
        NO_VECTOR
    }

    /// Called when the driver sets DRIVER_OK.
    pub(super) fn check_vectors(&mut self, state: &mut DeviceState) {
        for queue in std::mem::take(&mut self.unverified) {
            let violation =
                Violation::new(rules::PCI_MSIX_MAP, "a vector is mapped, and not read back")
                    .with_hint("a device that cannot map a vector reads back 0xffff instead");
            state.log.record(match queue {
                Some(queue) => violation.in_queue(QueueIndex(queue as u16)),
                None => violation,
            });
        }
    }
}

/// A queue has the largest size that its format allows until the driver writes another.
fn get_effective_size(state: &DeviceState, queue: QueueIndex, setup: &QueueSetup) -> u32 {
    match setup.size {
        0 => RingFormat::from_features(state.negotiation.accepted)
            .round_down_size(state.queues.max_size(queue))
            .get()
            .into(),
        written => written,
    }
}
