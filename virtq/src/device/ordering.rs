//! Orders later requests after writes that timed out or were cancelled, which the device may still
//! perform.

use core::ops::Range;

use portable_atomic::Ordering::{Acquire, Release};

use super::state::Device;
use crate::Error;

/// One queue's share of its device's abandoned writes. Drop it after the queue.
pub(crate) struct AbandonedWrites {
    device: Device,
    count: usize,
}

impl AbandonedWrites {
    pub(crate) fn new(device: Device) -> Self {
        Self { device, count: 0 }
    }

    /// Whether no queue of the device has an abandoned write.
    #[inline(always)]
    pub(crate) fn is_device_clear(&self) -> bool {
        self.device.0.abandoned_count.load(Acquire) == 0
    }

    /// Records an abandoned write to `range`, until `remove`.
    pub(crate) fn add(&mut self, range: Range<u64>) {
        let mut control = self.device.lock();
        let covered = &mut control.abandoned_range;
        *covered = match self.device.0.abandoned_count.fetch_add(1, Release) {
            0 => range,
            _ => covered.start.min(range.start)..covered.end.max(range.end),
        };
        self.count += 1;
    }

    /// Records that the device has finished `count` of this queue's abandoned writes.
    pub(crate) fn remove(&mut self, count: usize) {
        self.count -= count;
        self.device.0.abandoned_count.fetch_sub(count, Release);
    }

    /// Whether this queue has an abandoned write, whose completion it can wait for.
    pub(crate) fn is_pending(&self) -> bool {
        self.count != 0
    }

    /// Fails if a request for `range` could be overtaken by an abandoned write.
    #[inline]
    pub(crate) fn check(&self, range: &Range<u64>) -> Result<(), Error> {
        if self.is_device_clear() || !self.overlaps(range) {
            return Ok(());
        }
        // A failed device never completes the write, so a caller must not retry.
        self.device.check().and(Err(Error::WritePending))
    }

    #[cold]
    fn overlaps(&self, range: &Range<u64>) -> bool {
        let covered = &self.device.lock().abandoned_range;
        covered.start.max(range.start) < covered.end.min(range.end)
    }
}

impl Drop for AbandonedWrites {
    /// A queue that is dropped waits for its requests, or stops the whole device.
    fn drop(&mut self) {
        self.remove(self.count);
    }
}
