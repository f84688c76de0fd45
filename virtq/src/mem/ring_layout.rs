//! This crate's placement of a modern queue's areas, which the standard leaves to the driver.

use crate::wire::{QueueSize, RingFormat, RingLayout};

impl RingLayout {
    /// Aligns each area to two cache lines, since each has a different writer and CPUs prefetch
    /// lines in pairs.
    #[inline]
    pub const fn modern(format: RingFormat, size: QueueSize) -> Self {
        const SPACING: usize = 128;
        let [descriptors, driver_len, device_len] = format.area_lens(size);
        let driver = descriptors.next_multiple_of(SPACING);
        let device = (driver + driver_len).next_multiple_of(SPACING);
        Self {
            driver,
            device,
            len: (device + device_len).next_multiple_of(SPACING),
            align: SPACING,
        }
    }
}
