//! The register protocol of the modern (§4.1.4) and legacy (§4.1.4.10) interfaces.

use core::ops::Range;

use portable_atomic::{AtomicBool, Ordering::Relaxed};

use super::BarRegisters;
use super::bars::Subregion;
use crate::dma::AddressSpace;
use crate::transport::control::{Control, ControlLock};
use crate::transport::{Doorbell, QueueLimit, Registers, Transport};
use crate::wire::Width::{self, Byte, Half, Word};
use crate::wire::pci::{common, legacy};
use crate::wire::{
    DeviceType, Features, InterruptCause, Notification, QueueAreas, QueueIndex, QueueSize, Status,
};
use crate::{Error, PciError};

/// A virtio device on PCI, modern or legacy. A transitional device uses its modern interface.
/// The [module documentation](super) has an example.
#[derive(Debug)]
pub struct Pci<R = BarRegisters> {
    /// The common configuration, or all of the legacy interface.
    pub(super) common: Subregion<R>,
    pub(super) modern: Option<Modern<R>>,
    pub(super) control: ControlLock,
    pub(super) device_type: DeviceType,
    /// The number of MSI-X vectors in use. With 0, the function uses INTx.
    pub(super) vector_count: u16,
    pub(super) has_interrupt_pin: bool,
    /// Whether `NOTIFICATION_DATA` is negotiated, which makes a notification 32 bits wide.
    pub(super) has_notification_data: AtomicBool,
}

/// The structures that only the modern interface has.
#[derive(Debug)]
pub(super) struct Modern<R> {
    pub(super) notify: Subregion<R>,
    pub(super) notify_off_multiplier: u32,
    pub(super) isr: Subregion<R>,
    pub(super) config: Option<Subregion<R>>,
}

impl<R: Registers> Pci<R> {
    /// The offset of a register that both interfaces have.
    fn choose_offset(&self, modern_offset: usize, legacy_offset: usize) -> usize {
        if self.is_legacy() { legacy_offset } else { modern_offset }
    }

    fn lock(&self) -> Control<'_, &Subregion<R>> {
        self.control.lock(&self.common)
    }

    fn select_queue(&self, control: &Control<'_, &Subregion<R>>, queue: QueueIndex) {
        let offset = self.choose_offset(common::QUEUE_SELECT, legacy::QUEUE_SELECT);
        control.write(offset, Half, queue.0.into());
    }

    /// Selects `queue`, and leaves it selected.
    fn is_queue_enabled(&self, control: &Control<'_, &Subregion<R>>, queue: QueueIndex) -> bool {
        self.select_queue(control, queue);
        match self.modern {
            Some(_) => control.read(common::QUEUE_ENABLE, Half) != 0,
            None => control.read(legacy::QUEUE_PFN, Word) != 0,
        }
    }

    fn notify_width(&self) -> Width {
        if self.has_notification_data.load(Relaxed) { Word } else { Half }
    }

    /// Maps MSI-X vectors to configuration changes and to the selected `queue` (§4.1.5.1.2). A reset
    /// unmaps them, so this is part of enabling each queue.
    fn map_vectors(
        &self,
        control: &Control<'_, &Subregion<R>>,
        queue: QueueIndex,
    ) -> Result<(), PciError> {
        let Some(last_vector) = self.vector_count.checked_sub(1) else { return Ok(()) };
        let map_vector = |offset, vector: u16| {
            control.write(offset, Half, vector.into());
            let is_mapped = control.read(offset, Half) == vector.into();
            is_mapped.then_some(()).ok_or(PciError::VectorRefused(vector))
        };
        map_vector(self.choose_offset(common::CONFIG_MSIX_VECTOR, legacy::CONFIG_MSIX_VECTOR), 0)?;
        let offset = self.choose_offset(common::QUEUE_MSIX_VECTOR, legacy::QUEUE_MSIX_VECTOR);
        map_vector(offset, queue.0.saturating_add(1).min(last_vector))
    }

    /// The offsets of a legacy configuration field's bytes, which are accessed one at a time: the
    /// field is in the guest's byte order, the bus is little-endian, and devices disagree on the
    /// result of a wider access.
    fn locate_legacy_config(&self, offset: usize, width: Width) -> Option<Range<usize>> {
        let start = offset.checked_add(legacy::config_offset(self.vector_count != 0))?;
        self.common.contains(start, width).then(|| start..start + width.bytes())
    }
}

impl<R: Registers> Modern<R> {
    fn locate_config(&self, offset: usize, width: Width) -> Option<&Subregion<R>> {
        self.config.as_ref().filter(|config| config.contains(offset, width))
    }
}

// SAFETY: each method is the register protocol of the one function that the subregions belong to.
unsafe impl<R: Registers> Transport for Pci<R> {
    fn device_type(&self) -> DeviceType {
        self.device_type
    }

    fn is_legacy(&self) -> bool {
        self.modern.is_none()
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        self.common.registers.reaches(space)
    }

    fn status(&self) -> Status {
        let offset = self.choose_offset(common::DEVICE_STATUS, legacy::DEVICE_STATUS);
        Status::from_bits_retain(self.common.read(offset, Byte) as u8)
    }

    fn set_status(&self, status: Status) {
        let offset = self.choose_offset(common::DEVICE_STATUS, legacy::DEVICE_STATUS);
        self.common.write(offset, Byte, status.bits().into());
    }

    fn is_reset_complete(&self) -> bool {
        self.status().is_empty()
            && self
                .lock()
                .are_queues_disabled(|control, queue| self.is_queue_enabled(control, queue))
    }

    fn offered_features(&self) -> Features {
        let control = self.lock();
        if self.is_legacy() {
            return Features::from_bits_retain(control.read(legacy::DEVICE_FEATURES, Word).into());
        }
        let mut features =
            control.read_features(common::DEVICE_FEATURE_SELECT, common::DEVICE_FEATURE, false);
        if !self.common.contains(common::QUEUE_RESET, Half) {
            features -= Features::RING_RESET;
        }
        features
    }

    fn accept_features(&self, features: Features) {
        let control = self.lock();
        if self.is_legacy() {
            return control.write(legacy::DRIVER_FEATURES, Word, features.bits() as u32);
        }
        for word in 0..2 {
            control.write_features(
                common::DRIVER_FEATURE_SELECT,
                common::DRIVER_FEATURE,
                features,
                word,
            );
        }
        self.has_notification_data.store(features.contains(Features::NOTIFICATION_DATA), Relaxed);
    }

    fn queue_limit(&self, queue: QueueIndex) -> Option<QueueLimit> {
        let control = self.lock();
        let exists =
            self.is_legacy() || u32::from(queue.0) < control.read(common::NUM_QUEUES, Half);
        if !exists || self.is_queue_enabled(&control, queue) {
            return None;
        }
        if self.is_legacy() {
            let size = QueueSize::new(control.read(legacy::QUEUE_SIZE, Half) as u16);
            return size.map(QueueLimit::Exactly);
        }
        let reported = control.read(common::QUEUE_SIZE, Half);
        let max_size = QueueSize::new((reported as u16).min(QueueSize::MAX.get()))?;
        // kvmtool ignores the size that the driver writes, so test whether a smaller one reads back.
        if let Some(log2) = (max_size.get() - 1).checked_ilog2() {
            control.write(common::QUEUE_SIZE, Half, 1 << log2);
            if control.read(common::QUEUE_SIZE, Half) == reported {
                return QueueSize::new(reported as u16).map(QueueLimit::Exactly);
            }
            control.write(common::QUEUE_SIZE, Half, max_size.get().into());
        }
        Some(QueueLimit::UpTo(max_size))
    }

    unsafe fn enable_queue(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
    ) -> Result<Doorbell, Error> {
        let mut control = self.lock();
        control.mark_enabled(queue);
        self.select_queue(&control, queue);
        let Some(Modern { notify, notify_off_multiplier, .. }) = &self.modern else {
            let pfn = areas.legacy_pfn().ok_or(Error::UnusableAddress(areas.descriptors.get()))?;
            self.map_vectors(&control, queue)?;
            control.write(legacy::QUEUE_PFN, Word, pfn);
            return Ok(Doorbell::default());
        };
        // A saturated offset is odd, so `contains` rejects it.
        let offset =
            control.read(common::QUEUE_NOTIFY_OFF, Half).saturating_mul(*notify_off_multiplier);
        if !notify.contains(offset as usize, self.notify_width()) {
            return Err(PciError::BadNotifyOffset { queue, offset, len: notify.len }.into());
        }
        self.map_vectors(&control, queue)?;
        control.write(common::QUEUE_SIZE, Half, areas.size.get().into());
        control.write_address(common::QUEUE_DESC, areas.descriptors);
        control.write_address(common::QUEUE_DRIVER, areas.driver);
        control.write_address(common::QUEUE_DEVICE, areas.device);
        control.write(common::QUEUE_ENABLE, Half, 1);
        Ok(Doorbell(offset as usize))
    }

    // The legacy interface has 32 feature bits, which exclude `RING_RESET`.
    fn start_queue_reset(&self, queue: QueueIndex) {
        if !self.is_legacy() {
            let control = self.lock();
            self.select_queue(&control, queue);
            control.write(common::QUEUE_RESET, Half, 1);
        }
    }

    fn queue_reset_done(&self, queue: QueueIndex) -> bool {
        let control = self.lock();
        self.select_queue(&control, queue);
        !self.is_legacy()
            && control.read(common::QUEUE_RESET, Half) == 0
            && control.read(common::QUEUE_ENABLE, Half) == 0
    }

    fn notify(&self, doorbell: Doorbell, notification: Notification) {
        let (region, offset) = match &self.modern {
            Some(modern) => (&modern.notify, doorbell.0),
            None => (&self.common, legacy::QUEUE_NOTIFY),
        };
        region.write(offset, self.notify_width(), notification.bits());
    }

    fn acknowledge(&self) -> InterruptCause {
        let (region, offset) = match &self.modern {
            Some(modern) => (&modern.isr, 0),
            None => (&self.common, legacy::ISR),
        };
        let mut cause = InterruptCause::from_bits_truncate(region.read(offset, Byte) as u8);
        // Under MSI-X the ISR does not report queues, and no other device shares the vector.
        if self.vector_count != 0 {
            cause |= InterruptCause::QUEUE;
        }
        cause
    }

    fn config_generation(&self) -> u32 {
        if self.is_legacy() { 0 } else { self.common.read(common::CONFIG_GENERATION, Byte) }
    }

    fn read_config(&self, offset: usize, width: Width) -> Option<u32> {
        if let Some(modern) = &self.modern {
            return Some(modern.locate_config(offset, width)?.read(offset, width));
        }
        let mut value = 0;
        for (index, offset) in self.locate_legacy_config(offset, width)?.enumerate() {
            value |= (self.common.read(offset, Byte) & 0xff) << (8 * index);
        }
        Some(value)
    }

    fn write_config(&self, offset: usize, width: Width, value: u32) -> Option<()> {
        if let Some(modern) = &self.modern {
            modern.locate_config(offset, width)?.write(offset, width, value);
            return Some(());
        }
        for (index, offset) in self.locate_legacy_config(offset, width)?.enumerate() {
            self.common.write(offset, Byte, value >> (8 * index) & 0xff);
        }
        Some(())
    }

    fn idle(&self) {
        self.common.registers.idle();
    }

    fn has_interrupts(&self) -> bool {
        self.has_interrupt_pin || self.vector_count != 0
    }

    fn max_polls(&self) -> u32 {
        self.common.registers.max_polls()
    }
}
