//! Detects a virtio-mmio driver that handles interrupts and never writes InterruptACK (§4.2.2.2).
//!
//! A driver that polls its rings need not acknowledge anything, so only a read of a non-zero
//! InterruptStatus shows that an interrupt was handled.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use portable_atomic::AtomicU64;

use crate::rules::{self, Violation, violation};

#[derive(Default)]
pub(super) struct AckTracker {
    has_acknowledged: AtomicBool,
    /// The number of reads that found an interrupt pending, before any acknowledgement.
    read_count: AtomicU32,
    kick_count_at_read: AtomicU64,
}

impl AckTracker {
    pub(super) fn reset(&self) {
        self.has_acknowledged.store(false, Relaxed);
        self.read_count.store(0, Relaxed);
    }

    /// Records a read of a non-zero InterruptStatus, after `get_kick_count()` kicks.
    pub(super) fn record_read(&self, get_kick_count: impl FnOnce() -> u64) {
        if !self.has_acknowledged.load(Relaxed) {
            self.kick_count_at_read.store(get_kick_count(), Relaxed);
            self.read_count.update(Relaxed, Relaxed, |count| count.saturating_add(1));
        }
    }

    /// Records a write to InterruptACK that clears a pending bit.
    pub(super) fn record_acknowledgement(&self) {
        self.has_acknowledged.store(true, Relaxed);
    }

    /// The violation of a driver that has handled an interrupt, and has then kicked or handled another.
    /// Its first acknowledgement withdraws it.
    pub(super) fn find_violation(&self, kick_count: u64) -> Option<Violation> {
        let has_continued = match self.read_count.load(Relaxed) {
            0 => false,
            1 => self.kick_count_at_read.load(Relaxed) != kick_count,
            _ => true,
        };
        (has_continued && !self.has_acknowledged.load(Relaxed)).then(|| {
            violation!(
                rules::MMIO_IRQ_UNACKNOWLEDGED,
                "InterruptStatus is read as non-zero, and the interrupt is never acknowledged",
                "write the handled bits to InterruptACK (0x64); until then the line stays asserted"
            )
        })
    }
}
