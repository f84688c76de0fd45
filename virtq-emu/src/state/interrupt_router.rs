//! Routes each interrupt to the wired line or to an MSI-X vector (§4.1.5.1.2).

use smallvec::SmallVec;
use virtq::wire::InterruptCause;
use virtq::wire::pci::{Message, NO_VECTOR, msix};

use super::interrupt::{Interrupt, InterruptSet};
use super::register::replace_word;

/// On virtio-mmio it keeps its initial state, and every interrupt goes to the line.
pub(crate) struct InterruptRouter {
    /// The MSI-X control register's `ENABLE` and `FUNCTION_MASK`.
    control: u16,
    table: Vec<MsixEntry>,
    pub(crate) config_vector: u16,
    pub(crate) queue_vectors: Vec<u16>,
    pub(crate) line_disabled: bool,
    /// The interrupts that were raised while the line was disabled.
    pub(crate) held: InterruptSet,
    /// Messages to deliver once the lock is released. Up to 8 in one poll need no allocation.
    pub(crate) messages: SmallVec<[Message; 8]>,
}

#[derive(Clone, Copy)]
struct MsixEntry {
    message: Message,
    masked: bool,
    pending: bool,
}

impl InterruptRouter {
    pub(crate) fn new(queue_count: usize, vector_count: u16) -> Self {
        let entry = MsixEntry { message: Message::default(), masked: true, pending: false };
        Self {
            control: 0,
            table: vec![entry; vector_count.into()],
            config_vector: NO_VECTOR,
            queue_vectors: vec![NO_VECTOR; queue_count],
            line_disabled: false,
            held: InterruptSet::default(),
            messages: SmallVec::new(),
        }
    }

    /// A virtio reset. The table belongs to the PCI function, and stays.
    pub(crate) fn reset(&mut self) {
        self.config_vector = NO_VECTOR;
        self.queue_vectors.fill(NO_VECTOR);
        self.held = InterruptSet::default();
        self.table.iter_mut().for_each(|entry| entry.pending = false);
    }

    /// A reset of the PCI function.
    pub(super) fn reset_function(&mut self) {
        *self = Self::new(self.queue_vectors.len(), self.vector_count());
    }

    pub(crate) fn vector_count(&self) -> u16 {
        self.table.len() as u16
    }

    pub(crate) fn uses_msix(&self) -> bool {
        self.control & msix::ENABLE != 0
    }

    /// Returns the bits to set in the interrupt status, and the interrupts that assert the line. The
    /// others are queued as messages.
    pub(crate) fn route(&mut self, raised: InterruptSet) -> (InterruptCause, InterruptSet) {
        let mut cause = InterruptCause::empty();
        cause.set(InterruptCause::QUEUE, raised.queues != 0 && !self.uses_msix());
        cause.set(InterruptCause::CONFIG, raised.config);
        if self.uses_msix() {
            raised.iter().for_each(|interrupt| self.signal_vector(interrupt));
        } else if self.line_disabled {
            self.held.extend(raised);
        } else {
            return (cause, raised);
        }
        (cause, InterruptSet::default())
    }

    fn signal_vector(&mut self, interrupt: Interrupt) {
        let vector = match interrupt {
            Interrupt::Queue(queue) => self.queue_vectors[usize::from(queue.0)],
            _ => self.config_vector,
        };
        if let Some(entry) = self.table.get_mut(usize::from(vector)) {
            entry.pending = true;
            self.send_if_unmasked(vector.into());
        }
    }

    /// Sends a vector's message, if it is pending and nothing masks it.
    fn send_if_unmasked(&mut self, vector: usize) {
        let entry = &mut self.table[vector];
        if entry.pending && !entry.masked && self.control == msix::ENABLE {
            entry.pending = false;
            self.messages.push(entry.message);
        }
    }

    pub(crate) fn set_control(&mut self, control: u16) {
        self.control = control & (msix::ENABLE | msix::FUNCTION_MASK);
        (0..self.table.len()).for_each(|vector| self.send_if_unmasked(vector));
    }

    /// The offset is aligned, and within the table.
    pub(crate) fn read_table(&self, offset: usize) -> u32 {
        let entry = self.table[offset / msix::ENTRY_SIZE];
        match offset % msix::ENTRY_SIZE {
            msix::ADDRESS_LOW => entry.message.address as u32,
            msix::ADDRESS_HIGH => (entry.message.address >> 32) as u32,
            msix::DATA => entry.message.data,
            _ => entry.masked.into(),
        }
    }

    /// The offset is aligned, and within the table.
    pub(crate) fn write_table(&mut self, offset: usize, value: u32) {
        let vector = offset / msix::ENTRY_SIZE;
        let MsixEntry { message, masked, .. } = &mut self.table[vector];
        match offset % msix::ENTRY_SIZE {
            msix::ADDRESS_LOW => message.address = replace_word(message.address, 0, value),
            msix::ADDRESS_HIGH => message.address = replace_word(message.address, 1, value),
            msix::DATA => message.data = value,
            _ => *masked = value & msix::MASKED != 0,
        }
        self.send_if_unmasked(vector);
    }

    /// 32 pending bits.
    pub(crate) fn read_pending(&self, offset: usize) -> u32 {
        let entries = self.table.iter().skip(8 * offset).take(32);
        entries.rfold(0, |bits, entry| bits << 1 | u32::from(entry.pending))
    }
}
