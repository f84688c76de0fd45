//! A wrapper for a stepped machine's transport that changes when the device runs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use virtq::dma::AddressSpace;
use virtq::transport::{Doorbell, QueueLimit};
use virtq::wire::{InterruptCause, Notification, QueueAreas, QueueIndex, Status, Width};
use virtq::{DeviceType, Error, Features, Transport};

/// Its `max_polls` is small, so that tests reach it quickly.
pub struct SteppingTransport<T> {
    inner: T,
    steps_per_kick: u32,
    is_paused: Arc<AtomicBool>,
}

impl<T> SteppingTransport<T> {
    /// The device serves each request within its kick, as QEMU's console can.
    pub fn synchronous(inner: T) -> Self {
        Self { inner, steps_per_kick: 3, is_paused: Arc::default() }
    }

    /// While `is_paused` is set, the device runs only when the test steps it.
    pub fn pausable(inner: T, is_paused: &Arc<AtomicBool>) -> Self {
        Self { inner, steps_per_kick: 0, is_paused: is_paused.clone() }
    }
}

macro_rules! forward {
    ($($method:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)+) => {$(
        fn $method(&self, $($argument: $type),*) $(-> $output)? {
            self.inner.$method($($argument),*)
        }
    )+};
}

// SAFETY: every method that concerns memory is the inner transport's.
unsafe impl<T: Transport> Transport for SteppingTransport<T> {
    forward! {
        device_type() -> DeviceType;
        is_legacy() -> bool;
        reaches(space: AddressSpace) -> bool;
        status() -> Status;
        set_status(status: Status);
        is_reset_complete() -> bool;
        offered_features() -> Features;
        accept_features(features: Features);
        queue_limit(queue: QueueIndex) -> Option<QueueLimit>;
        start_queue_reset(queue: QueueIndex);
        queue_reset_done(queue: QueueIndex) -> bool;
        acknowledge() -> InterruptCause;
        config_generation() -> u32;
        read_config(offset: usize, width: Width) -> Option<u32>;
        write_config(offset: usize, width: Width, value: u32) -> Option<()>;
    }

    unsafe fn enable_queue(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
    ) -> Result<Doorbell, Error> {
        // SAFETY: the caller's guarantee.
        unsafe { self.inner.enable_queue(queue, areas) }
    }

    fn notify(&self, doorbell: Doorbell, notification: Notification) {
        self.inner.notify(doorbell, notification);
        (0..self.steps_per_kick).for_each(|_| self.inner.idle());
    }

    fn idle(&self) {
        if !self.is_paused.load(Relaxed) {
            self.inner.idle();
        }
    }

    fn max_polls(&self) -> u32 {
        200
    }
}
