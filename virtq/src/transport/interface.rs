//! The interface that every transport implements.

use super::registers::DEFAULT_MAX_POLLS;
use crate::Error;
use crate::dma::AddressSpace;
use crate::wire::{
    DeviceType, Features, InterruptCause, Notification, QueueAreas, QueueIndex, QueueSize, Status,
    Width,
};

/// One device's control registers.
///
/// No method waits for the device, and none issues a barrier. [`notify`](Self::notify),
/// [`acknowledge`](Self::acknowledge), [`status`](Self::status) and [`idle`](Self::idle) may be
/// called at any time, from any CPU, and `acknowledge` and `status` from interrupt handlers too,
/// so they take no lock. Nor does [`write_config`](Self::write_config), which a panic handler calls
/// through [`Emergency`](crate::console::Emergency). With that exception, a driver never overlaps
/// calls that select a queue or access the configuration.
///
/// # Safety
///
/// The methods act on one device, which no other driver uses, and return what it reports. That
/// device accesses memory only through the queues that are enabled here, and translates addresses as
/// the platforms that [`reaches`](Self::reaches) accepts describe. No safe method exposes memory to
/// it, whatever its arguments: a [`Doorbell`] may be another device's.
pub unsafe trait Transport: Send + Sync + 'static {
    /// The device type.
    fn device_type(&self) -> DeviceType;

    /// Whether this is a legacy interface: no `FEATURES_OK`, no generation, and one ring layout.
    fn is_legacy(&self) -> bool;

    /// Whether the device can use addresses from `space`.
    fn reaches(&self, _space: AddressSpace) -> bool {
        true
    }

    /// Reads the device status.
    fn status(&self) -> Status;

    /// Writes the device status. An empty `status` starts a reset.
    fn set_status(&self, status: Status);

    /// Whether the reset that [`set_status`](Self::set_status) started is complete, so that the device
    /// no longer accesses memory. [`Mmio`](super::Mmio) and [`Pci`](super::Pci) require status 0 and
    /// that their queues read as disabled.
    fn is_reset_complete(&self) -> bool {
        self.status().is_empty()
    }

    /// The features that the device offers and this transport supports.
    fn offered_features(&self) -> Features;

    /// Writes the features that the driver accepts.
    fn accept_features(&self, features: Features);

    /// The valid sizes of `queue`, or `None` if it does not exist or is enabled.
    fn queue_limit(&self, queue: QueueIndex) -> Option<QueueLimit>;

    /// Writes the size and addresses of `queue`, and enables it. After an error it is not enabled.
    ///
    /// # Safety
    ///
    /// The areas, and the buffers that their descriptors refer to, stay valid for DMA until the
    /// device confirms a reset.
    unsafe fn enable_queue(&self, queue: QueueIndex, areas: &QueueAreas)
    -> Result<Doorbell, Error>;

    /// Starts a reset of `queue`. It requires `RING_RESET`.
    fn start_queue_reset(&self, queue: QueueIndex);

    /// Whether the reset of `queue` is complete.
    fn queue_reset_done(&self, queue: QueueIndex) -> bool;

    /// Sends an available buffer notification.
    fn notify(&self, doorbell: Doorbell, notification: Notification);

    /// Reads and acknowledges the interrupt status, which deasserts the line.
    fn acknowledge(&self) -> InterruptCause;

    /// A value that changes whenever the configuration does. It is not called on a legacy interface.
    fn config_generation(&self) -> u32;

    /// Reads the configuration, as a little-endian value. `None` means that the access is out of bounds.
    fn read_config(&self, offset: usize, width: Width) -> Option<u32>;

    /// Writes the configuration, as a little-endian value. `None` means that the access is out of bounds.
    fn write_config(&self, offset: usize, width: Width, value: u32) -> Option<()>;

    /// Called on each iteration of a wait. A stepped emulator does its work here.
    fn idle(&self) {}

    /// Whether the device can raise an interrupt as it is configured. If it cannot, a wait that would
    /// sleep fails instead.
    fn has_interrupts(&self) -> bool {
        true
    }

    /// The maximum number of polls of a device that makes no progress, where the caller cannot pass a
    /// deadline: during a reset, and while a queue is dropped. Each poll reads [`status`](Self::status),
    /// which takes a microsecond or more in a virtual machine.
    fn max_polls(&self) -> u32 {
        DEFAULT_MAX_POLLS
    }
}

/// The valid sizes of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueLimit {
    /// Any size up to this maximum.
    UpTo(QueueSize),
    /// Only this size: on legacy PCI, and where the device ignores the size that the driver writes.
    Exactly(QueueSize),
}

/// The location of a queue's notification register, in a form that its transport defines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doorbell(pub usize);

/// Implements every method of [`Transport`] as a call to the same method of `self.inner()`.
macro_rules! forward_transport {
    () => {
        forward_transport! {
            device_type() -> $crate::wire::DeviceType;
            is_legacy() -> bool;
            reaches(space: $crate::dma::AddressSpace) -> bool;
            status() -> $crate::wire::Status;
            set_status(status: $crate::wire::Status);
            is_reset_complete() -> bool;
            offered_features() -> $crate::wire::Features;
            accept_features(features: $crate::wire::Features);
            queue_limit(queue: $crate::wire::QueueIndex) -> Option<$crate::transport::QueueLimit>;
            start_queue_reset(queue: $crate::wire::QueueIndex);
            queue_reset_done(queue: $crate::wire::QueueIndex) -> bool;
            notify(doorbell: $crate::transport::Doorbell, notification: $crate::wire::Notification);
            acknowledge() -> $crate::wire::InterruptCause;
            config_generation() -> u32;
            read_config(offset: usize, width: $crate::wire::Width) -> Option<u32>;
            write_config(offset: usize, width: $crate::wire::Width, value: u32) -> Option<()>;
            idle();
            has_interrupts() -> bool;
            max_polls() -> u32;
        }

        unsafe fn enable_queue(
            &self,
            queue: $crate::wire::QueueIndex,
            areas: &$crate::wire::QueueAreas,
        ) -> Result<$crate::transport::Doorbell, $crate::Error> {
            // SAFETY: the caller's guarantee.
            unsafe { self.inner().enable_queue(queue, areas) }
        }
    };
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)+) => {$(
        fn $method(&self, $($argument: $type),*) $(-> $output)? {
            self.inner().$method($($argument),*)
        }
    )+};
}

pub(crate) use forward_transport;
