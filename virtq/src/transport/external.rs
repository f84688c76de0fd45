//! The transport of a device whose registers the kernel accesses itself.

use portable_atomic::Ordering::Relaxed;
use portable_atomic::{AtomicBool, AtomicU8};

use super::interface::{Doorbell, QueueLimit, Transport};
use crate::Error;
use crate::wire::{
    DeviceType, Features, InterruptCause, Notification, QueueAreas, QueueIndex, QueueSize, Status,
    Width,
};

/// It reports what the kernel has negotiated, and reaches no register. Once its queue is enabled it confirms no
/// reset, so that queue's memory is not freed.
pub(crate) struct ExternalTransport {
    features: Features,
    ring_size: QueueSize,
    status: AtomicU8,
    is_enabled: AtomicBool,
}

impl ExternalTransport {
    /// The reserved device id, since the type is unknown.
    pub(crate) const DEVICE_TYPE: DeviceType = DeviceType(0);

    #[inline]
    pub(crate) fn new(features: Features, ring_size: QueueSize) -> Self {
        Self { features, ring_size, status: AtomicU8::new(0), is_enabled: AtomicBool::new(false) }
    }
}

// SAFETY: no method exposes memory to a device, and none reports that a device has released any.
unsafe impl Transport for ExternalTransport {
    fn device_type(&self) -> DeviceType {
        Self::DEVICE_TYPE
    }

    fn is_legacy(&self) -> bool {
        !self.features.contains(Features::VERSION_1)
    }

    fn status(&self) -> Status {
        Status::from_bits_retain(self.status.load(Relaxed))
    }

    fn set_status(&self, status: Status) {
        self.status.store(status.bits(), Relaxed);
    }

    fn is_reset_complete(&self) -> bool {
        !self.is_enabled.load(Relaxed)
    }

    fn offered_features(&self) -> Features {
        self.features - Features::RING_RESET
    }

    fn accept_features(&self, _: Features) {}

    fn queue_limit(&self, _: QueueIndex) -> Option<QueueLimit> {
        Some(QueueLimit::Exactly(self.ring_size))
    }

    unsafe fn enable_queue(&self, _: QueueIndex, _: &QueueAreas) -> Result<Doorbell, Error> {
        self.is_enabled.store(true, Relaxed);
        Ok(Doorbell::default())
    }

    fn start_queue_reset(&self, _: QueueIndex) {}

    fn queue_reset_done(&self, _: QueueIndex) -> bool {
        false
    }

    fn notify(&self, _: Doorbell, _: Notification) {}

    fn acknowledge(&self) -> InterruptCause {
        InterruptCause::QUEUE
    }

    fn config_generation(&self) -> u32 {
        0
    }

    fn read_config(&self, _: usize, _: Width) -> Option<u32> {
        None
    }

    fn write_config(&self, _: usize, _: Width, _: u32) -> Option<()> {
        None
    }

    /// Polling cannot change what this reports.
    fn max_polls(&self) -> u32 {
        1
    }
}
