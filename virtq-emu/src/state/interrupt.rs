//! Interrupts, singly and as a set.

use virtq::wire::QueueIndex;
use virtq::wire::pci::Message;

/// An interrupt that a device raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    /// This queue has completions.
    Queue(QueueIndex),
    /// The configuration changed, or the device needs a reset.
    Config,
    /// Either of those, once the driver has enabled MSI-X. The message is not written to memory.
    Message(Message),
}

/// Interrupts that are raised and not yet delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct InterruptSet {
    /// One bit for each queue.
    pub(crate) queues: u64,
    pub(crate) config: bool,
}

impl InterruptSet {
    pub(super) fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.queues |= other.queues;
        self.config |= other.config;
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Interrupt> {
        let queues = iter_queue_mask(self.queues).map(Interrupt::Queue);
        queues.chain(self.config.then_some(Interrupt::Config))
    }
}

/// The queues whose bits are set in `mask`.
pub(super) fn iter_queue_mask(mut mask: u64) -> impl Iterator<Item = QueueIndex> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(QueueIndex(index as u16))
    })
}
