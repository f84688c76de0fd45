//! Exclusive access to the selector registers, and to the registers that they select.

use core::ops::Deref;

use portable_atomic::AtomicU32;
use portable_atomic::Ordering::{Acquire, Release};

use super::Registers;
use crate::wire::{DeviceAddress, Features, QueueIndex, Width};

/// Serialises access to a transport's feature and queue registers. The transport accesses those
/// through [`Control`] only, and never accesses its other registers through it.
///
/// One word holds either `LOCKED` or the guard's `queue_bound`. A `SpinMutex` would take twice the
/// code in each method, and every method of a `dyn Transport` is linked.
#[derive(Debug)]
pub(super) struct ControlLock(AtomicU32);

const LOCKED: u32 = u32::MAX;

impl ControlLock {
    /// An earlier driver may have left any of the first `queue_count` queues enabled.
    pub(super) const fn new(queue_count: u16) -> Self {
        Self(AtomicU32::new(queue_count as u32))
    }

    #[inline(always)]
    pub(super) fn lock<P>(&self, registers: P) -> Control<'_, P> {
        loop {
            // Pairs with the release in `Control::drop`.
            match self.0.swap(LOCKED, Acquire) {
                LOCKED => core::hint::spin_loop(),
                queue_bound => return Control { registers, lock: self, queue_bound },
            }
        }
    }
}

/// The guard of a [`ControlLock`]. `P` points to the registers.
pub(super) struct Control<'a, P> {
    registers: P,
    lock: &'a ControlLock,
    /// Every queue from this index up is known to be disabled.
    queue_bound: u32,
}

impl<P> Drop for Control<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.0.store(self.queue_bound, Release);
    }
}

impl<P: Deref<Target: Registers>> Control<'_, P> {
    #[inline(always)]
    pub(super) fn read(&self, offset: usize, width: Width) -> u32 {
        // SAFETY: every access to this register holds the lock.
        unsafe { self.registers.read_exclusive(offset, width) }
    }

    #[inline(always)]
    pub(super) fn write(&self, offset: usize, width: Width, value: u32) {
        // SAFETY: every access to this register holds the lock.
        unsafe { self.registers.write_exclusive(offset, width, value) }
    }

    /// Writes `address` as two 32-bit halves, the low one at `offset`.
    #[inline(always)]
    pub(super) fn write_address(&self, offset: usize, address: DeviceAddress) {
        self.write(offset, Width::Word, address.get() as u32);
        self.write(offset + 4, Width::Word, (address.get() >> 32) as u32);
    }

    /// Reads feature word 0 and, unless `is_legacy`, word 1 from the register at `offset`.
    #[inline(always)]
    pub(super) fn read_features(
        &self,
        selector: usize,
        offset: usize,
        is_legacy: bool,
    ) -> Features {
        self.write(selector, Width::Word, 0);
        let mut bits = u64::from(self.read(offset, Width::Word));
        if !is_legacy {
            self.write(selector, Width::Word, 1);
            bits |= u64::from(self.read(offset, Width::Word)) << 32;
        }
        Features::from_bits_retain(bits)
    }

    /// Writes 32 feature bits, from bit `32 * word` up, to the register at `offset`.
    #[inline(always)]
    pub(super) fn write_features(
        &self,
        selector: usize,
        offset: usize,
        features: Features,
        word: u32,
    ) {
        self.write(selector, Width::Word, word);
        self.write(offset, Width::Word, (features.bits() >> (32 * word)) as u32);
    }

    /// Includes `queue` in the next [`are_queues_disabled`](Self::are_queues_disabled).
    #[inline(always)]
    pub(super) fn mark_enabled(&mut self, queue: QueueIndex) {
        self.queue_bound = self.queue_bound.max(u32::from(queue.0) + 1);
    }

    /// Whether every queue is disabled. Status 0 alone does not confirm a reset: Firecracker before
    /// 1.17 reports it on PCI and continues to process its queues.
    ///
    /// A call resumes where the last one stopped, so a device with 65535 queues cannot multiply the
    /// cost of each poll.
    #[inline(always)]
    pub(super) fn are_queues_disabled(
        mut self,
        is_enabled: impl Fn(&Self, QueueIndex) -> bool,
    ) -> bool {
        while let Some(index) = self.queue_bound.checked_sub(1) {
            if is_enabled(&self, QueueIndex(index as u16)) {
                return false;
            }
            self.queue_bound = index;
        }
        true
    }
}
