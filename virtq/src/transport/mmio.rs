//! Virtio over MMIO, modern and legacy (§4.2).

use core::hint::assert_unchecked;
use core::ops::Deref;

use super::control::{Control, ControlLock};
use super::{Doorbell, MmioRegion, QueueLimit, Registers, Transport};
use crate::Error;
use crate::dma::AddressSpace;
use crate::wire::Width::{self, Word};
use crate::wire::{
    DeviceType, Features, InterruptCause, Notification, QueueAreas, QueueIndex, QueueSize,
    RingLayout, Status, mmio,
};

const QEMU_VENDOR_ID: u32 = u32::from_le_bytes(*b"QEMU");
const KVMTOOL_VENDOR_ID: u32 = u32::from_le_bytes(*b"LKVM");

/// A virtio-mmio device, modern or legacy. The [crate documentation](crate) has an example.
#[derive(Debug)]
pub struct Mmio<R = MmioRegion> {
    registers: R,
    control: ControlLock,
    device_type: DeviceType,
    is_legacy: bool,
}

/// Registers that extend to [`mmio::CONFIG`] at least. It tells the compiler so, which removes the
/// bounds check from each access at a constant offset.
struct Slot<'a, R>(&'a R);

impl<R: Registers> Deref for Slot<'_, R> {
    type Target = R;

    #[inline(always)]
    fn deref(&self) -> &R {
        // SAFETY: `Mmio::new` checked the size, and `Registers` promises that it never changes.
        unsafe { assert_unchecked(self.0.size() >= mmio::CONFIG) };
        self.0
    }
}

impl Mmio {
    /// Probes the slot that is mapped at `base`. An empty slot returns `None`.
    ///
    /// # Safety
    ///
    /// As for [`MmioRegion::new`].
    #[inline]
    pub unsafe fn probe(base: *mut u8, len: usize) -> Result<Option<Self>, Error> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { MmioRegion::new(base, len) }?)
    }
}

impl<R: Registers> Mmio<R> {
    /// Probes the slot behind `registers`. An empty slot returns `None`.
    #[inline]
    pub fn new(registers: R) -> Result<Option<Self>, Error> {
        if registers.size() < mmio::CONFIG {
            return Err(Error::RegionTooShort(registers.size()));
        }
        // SAFETY: this function owns the registers.
        let read = |offset| unsafe { registers.read_exclusive(offset, Word) };
        match read(mmio::MAGIC_VALUE) {
            mmio::MAGIC => {}
            magic => return Err(Error::BadMagic(magic)),
        }
        let is_legacy = match read(mmio::VERSION) {
            version @ (mmio::LEGACY | mmio::MODERN) => version == mmio::LEGACY,
            version => return Err(Error::BadVersion(version)),
        };
        let device_type = DeviceType(read(mmio::DEVICE_ID));
        // No register reports the number of queues, but every device has queue 0.
        let control = ControlLock::new(1);
        Ok((device_type.0 != 0).then_some(Self { registers, control, device_type, is_legacy }))
    }

    #[inline(always)]
    fn slot(&self) -> Slot<'_, R> {
        Slot(&self.registers)
    }

    #[inline(always)]
    fn lock(&self) -> Control<'_, Slot<'_, R>> {
        self.control.lock(self.slot())
    }

    #[inline(always)]
    fn select_queue(&self, queue: QueueIndex) -> Control<'_, Slot<'_, R>> {
        let control = self.lock();
        control.write(mmio::QUEUE_SEL, Word, queue.0.into());
        control
    }

    /// Whether the selected queue is enabled.
    #[inline(always)]
    fn is_queue_enabled(&self, control: &Control<'_, Slot<'_, R>>) -> bool {
        match self.is_legacy {
            true => control.read(mmio::QUEUE_PFN, Word) != 0,
            false => control.read(mmio::QUEUE_READY, Word) != 0,
        }
    }

    #[inline(always)]
    fn locate_config(&self, offset: usize, width: Width) -> Option<usize> {
        let offset = offset.saturating_add(mmio::CONFIG);
        if self.registers.contains(offset, width) { Some(offset) } else { None }
    }
}

// SAFETY: each method is the register protocol of the one device that `Registers` promises.
unsafe impl<R: Registers> Transport for Mmio<R> {
    fn device_type(&self) -> DeviceType {
        self.device_type
    }

    fn is_legacy(&self) -> bool {
        self.is_legacy
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        self.registers.reaches(space)
    }

    fn status(&self) -> Status {
        Status::from_bits_retain(self.slot().read(mmio::STATUS, Word) as u8)
    }

    fn set_status(&self, status: Status) {
        self.slot().write(mmio::STATUS, Word, status.bits().into());
    }

    fn is_reset_complete(&self) -> bool {
        self.status().is_empty()
            && self.lock().are_queues_disabled(|control, queue| {
                control.write(mmio::QUEUE_SEL, Word, queue.0.into());
                self.is_queue_enabled(control)
            })
    }

    fn offered_features(&self) -> Features {
        let control = self.lock();
        let mut features =
            control.read_features(mmio::DEVICE_FEATURES_SEL, mmio::DEVICE_FEATURES, self.is_legacy);
        // QEMU offers RING_RESET on every transport, but no version (7.2 to 11.2) has the QueueReset
        // register: it ignores the write, and the queue stays live.
        if control.read(mmio::VENDOR_ID, Word) == QEMU_VENDOR_ID {
            features -= Features::RING_RESET;
        }
        features
    }

    fn accept_features(&self, features: Features) {
        let control = self.lock();
        control.write_features(mmio::DRIVER_FEATURES_SEL, mmio::DRIVER_FEATURES, features, 0);
        if self.is_legacy {
            // It must precede every queue, and a reset may have cleared it.
            control.write(mmio::GUEST_PAGE_SIZE, Word, RingLayout::LEGACY_PAGE_SIZE as u32);
        } else {
            control.write_features(mmio::DRIVER_FEATURES_SEL, mmio::DRIVER_FEATURES, features, 1);
        }
    }

    fn queue_limit(&self, queue: QueueIndex) -> Option<QueueLimit> {
        let control = self.select_queue(queue);
        if self.is_queue_enabled(&control) {
            return None;
        }
        let max_size = control.read(mmio::QUEUE_NUM_MAX, Word).min(QueueSize::MAX.get().into());
        let max_size = QueueSize::new(max_size as u16)?;
        // kvmtool ignores QueueNum, and the register cannot be read back.
        Some(match control.read(mmio::VENDOR_ID, Word) {
            KVMTOOL_VENDOR_ID => QueueLimit::Exactly(max_size),
            _ => QueueLimit::UpTo(max_size),
        })
    }

    unsafe fn enable_queue(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
    ) -> Result<Doorbell, Error> {
        let mut control = self.select_queue(queue);
        control.mark_enabled(queue);
        control.write(mmio::QUEUE_NUM, Word, areas.size.get().into());
        if self.is_legacy {
            let pfn = areas.legacy_pfn().ok_or(Error::UnusableAddress(areas.descriptors.get()))?;
            control.write(mmio::QUEUE_ALIGN, Word, RingLayout::LEGACY_PAGE_SIZE as u32);
            control.write(mmio::QUEUE_PFN, Word, pfn);
        } else {
            control.write_address(mmio::QUEUE_DESC_LOW, areas.descriptors);
            control.write_address(mmio::QUEUE_DRIVER_LOW, areas.driver);
            control.write_address(mmio::QUEUE_DEVICE_LOW, areas.device);
            control.write(mmio::QUEUE_READY, Word, 1);
        }
        Ok(Doorbell::default())
    }

    fn start_queue_reset(&self, queue: QueueIndex) {
        self.select_queue(queue).write(mmio::QUEUE_RESET, Word, 1);
    }

    fn queue_reset_done(&self, queue: QueueIndex) -> bool {
        let control = self.select_queue(queue);
        control.read(mmio::QUEUE_RESET, Word) == 0 && control.read(mmio::QUEUE_READY, Word) == 0
    }

    fn notify(&self, _: Doorbell, notification: Notification) {
        self.slot().write(mmio::QUEUE_NOTIFY, Word, notification.bits());
    }

    fn acknowledge(&self) -> InterruptCause {
        let bits = self.slot().read(mmio::INTERRUPT_STATUS, Word);
        let cause = InterruptCause::from_bits_truncate(bits as u8);
        if !cause.is_empty() {
            self.slot().write(mmio::INTERRUPT_ACK, Word, cause.bits().into());
        }
        cause
    }

    fn config_generation(&self) -> u32 {
        self.slot().read(mmio::CONFIG_GENERATION, Word)
    }

    fn read_config(&self, offset: usize, width: Width) -> Option<u32> {
        Some(self.registers.read(self.locate_config(offset, width)?, width))
    }

    fn write_config(&self, offset: usize, width: Width, value: u32) -> Option<()> {
        self.registers.write(self.locate_config(offset, width)?, width, value);
        Some(())
    }

    fn idle(&self) {
        self.registers.idle();
    }

    fn max_polls(&self) -> u32 {
        self.registers.max_polls()
    }
}
