//! Giving queues to a device, and getting their memory back.

use core::mem::ManuallyDrop;

use portable_atomic::Ordering::Relaxed;
use spin::mutex::SpinMutexGuard;

use super::state::{Control, Device, QueueMemory, phase};
use crate::Error;
use crate::dma::PlatformBox;
use crate::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess};
use crate::transport::{Doorbell, QueueLimit};
use crate::wire::{DeviceType, Features, QueueAreas, QueueIndex};

/// What a device holds of a queue that is being released.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueUse {
    /// Nothing: the queue is not enabled.
    Disabled,
    /// Only memory that can be freed later, on any thread.
    Deferrable,
    /// Requests that must be released now.
    Busy,
}

impl Device {
    pub(crate) fn queue_limit(&self, queue: QueueIndex) -> Option<QueueLimit> {
        let mut control = self.lock();
        let limit = self.queue_waker(queue).and_then(|_| self.transport().queue_limit(queue));
        // Two queues on one waker would lose each other's wake-ups.
        let is_last = usize::from(queue.0) + 2 >= self.0.wakers.len();
        limit.filter(|_| !is_last || *control.last_queue.get_or_insert(queue) == queue)
    }

    /// Counts a new queue, until `release_queue`.
    pub(crate) fn retain_queue(&self) {
        self.lock().queue_count += 1;
    }

    /// Gives a queue to the device.
    ///
    /// # Safety
    ///
    /// As for [`Transport::enable_queue`](crate::Transport::enable_queue).
    pub(crate) unsafe fn enable_queue(
        &self,
        queue: QueueIndex,
        areas: &QueueAreas,
    ) -> Result<Doorbell, Error> {
        let _control = self.lock();
        self.check_cached_status()?;
        // The device must see the ring zeroed.
        AtomicAccess::barrier(Barrier::Doorbell, BarrierScope::Dma);
        // While a queue is being reset, another can take its index, and its limit can change.
        match self.transport().queue_limit(queue) {
            Some(QueueLimit::UpTo(max) | QueueLimit::Exactly(max)) if areas.size <= max => {
                // SAFETY: the caller's guarantee.
                unsafe { self.transport().enable_queue(queue, areas) }
            }
            _ => Err(Error::NoQueue(queue)),
        }
    }

    /// Whether a queue reset stops the requests in flight. QEMU confirms one for every device, but only
    /// its network device implements it, and Linux resets no other device's queues.
    pub(crate) fn has_reliable_queue_reset(&self) -> bool {
        self.features().contains(Features::RING_RESET)
            && self.transport().device_type() == DeviceType::NETWORK
    }

    /// Resets one queue, which needs `RING_RESET`, and returns whether the device confirmed that.
    pub(crate) fn reset_queue(&self, queue: QueueIndex) -> bool {
        let _control = self.lock();
        self.check_cached_status().is_ok() && {
            self.transport().start_queue_reset(queue);
            self.poll_transport(&mut || self.transport().queue_reset_done(queue))
        }
    }

    /// Takes a queue from the device, which is reset if this is its last queue or if there is no other
    /// way. It returns `memory` if the device has released it.
    ///
    /// Otherwise `Deferrable` memory is freed at the next confirmed reset, and `Busy` memory leaks.
    ///
    /// It never resets the queue alone. QEMU then discards the frame that the other queue of a network
    /// pair is sending, and aborts if a second one is waiting.
    #[inline(never)]
    pub(crate) fn release_queue(
        &self,
        usage: QueueUse,
        memory: PlatformBox<QueueMemory>,
    ) -> Option<PlatformBox<QueueMemory>> {
        let mut memory = ManuallyDrop::new(memory);
        let mut control = self.lock();
        control.queue_count -= 1;
        // A set-up that failed to make its first queue can carry on.
        let is_last =
            control.queue_count == 0 && (usage != QueueUse::Disabled || control.setup_count == 0);
        let needs_reset = is_last || usage == QueueUse::Busy;
        if needs_reset {
            self.reset_locked(&mut control);
        }
        let mut released = None;
        if control.is_reset_complete || usage == QueueUse::Disabled {
            released = Some(ManuallyDrop::into_inner(memory));
        } else if usage == QueueUse::Deferrable {
            memory.next = ManuallyDrop::new(control.deferred.take());
            control.deferred = ManuallyDrop::new(Some(ManuallyDrop::into_inner(memory)));
        }
        #[cfg(feature = "log")]
        let is_reset_overdue = needs_reset && !control.is_reset_complete;
        Self::free_deferred(control);
        // A `Drop` has no other way to report the leak.
        #[cfg(feature = "log")]
        if is_reset_overdue {
            crate::logging::log_error(self.transport().device_type(), Error::ResetTimedOut);
        }
        if needs_reset {
            self.wake_all();
        }
        released
    }

    /// Resets the whole device, which stops all of its queues, and returns whether it confirmed that.
    pub(crate) fn stop(&self) -> bool {
        let is_confirmed = self.reset_locked(&mut self.lock());
        self.wake_all();
        is_confirmed
    }

    /// Records a reset that the kernel has performed itself.
    ///
    /// # Safety
    ///
    /// The device no longer accesses any queue of this handle.
    pub(crate) unsafe fn assume_reset(&self) {
        // The poll issues the barrier that must follow the kernel's register read.
        self.lock().is_reset_complete = self.poll_transport(&mut || true);
    }

    fn reset_locked(&self, control: &mut Control) -> bool {
        // A device that has had its time already gets one poll from each further caller.
        let is_overdue = self.0.phase.swap(phase::STOPPED, Relaxed) == phase::STOPPED;
        if !control.is_reset_complete && (!is_overdue || self.transport().is_reset_complete()) {
            control.is_reset_complete = self.reset_transport();
        }
        control.is_reset_complete
    }

    /// Unlocks the device and, if it has confirmed a reset, frees the memory of queues that are gone.
    pub(super) fn free_deferred(mut control: SpinMutexGuard<'_, Control>) {
        if !control.is_reset_complete {
            return;
        }
        let mut deferred = control.deferred.take();
        drop(control);
        while let Some(mut memory) = deferred {
            deferred = memory.next.take();
        }
    }
}
