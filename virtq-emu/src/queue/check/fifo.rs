//! A queue of chain copies that reuses their allocations.

use super::chain::ChainCopy;
use super::reader::RingReader;

/// A circular buffer whose slots stay initialized. `VecDeque` would drop or move a copy to remove it.
#[derive(Debug, Default)]
pub(super) struct ChainFifo {
    /// The length is 0 or a power of two.
    slots: Vec<ChainCopy>,
    /// Free-running indices.
    front: usize,
    back: usize,
}

impl ChainFifo {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.back.wrapping_sub(self.front)
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.front == self.back
    }

    pub(super) fn clear(&mut self) {
        self.front = self.back;
    }

    /// Returns the slot that [`commit_back`](Self::commit_back) appends. It contains an older chain.
    #[inline(always)]
    pub(super) fn reserve_back(&mut self, reader: &RingReader) -> &mut ChainCopy {
        if self.len() == self.slots.len() {
            self.grow(reader);
        }
        self.get_slot(self.back)
    }

    #[inline(always)]
    pub(super) fn commit_back(&mut self) {
        self.back = self.back.wrapping_add(1);
    }

    #[inline(always)]
    pub(super) fn pop_front(&mut self) -> Option<&mut ChainCopy> {
        if self.is_empty() {
            return None;
        }
        let index = self.front;
        self.front = index.wrapping_add(1);
        Some(self.get_slot(index))
    }

    /// The ids of the chains after the oldest `skip_count`.
    pub(super) fn iter_ids(&self, skip_count: usize) -> impl Iterator<Item = u16> {
        let mask = self.slots.len().wrapping_sub(1);
        (skip_count..self.len())
            .map(move |offset| self.slots[self.front.wrapping_add(offset) & mask].id)
    }

    #[inline(always)]
    fn get_slot(&mut self, index: usize) -> &mut ChainCopy {
        let mask = self.slots.len().wrapping_sub(1);
        &mut self.slots[index & mask]
    }

    /// Doubles a full buffer.
    #[cold]
    fn grow(&mut self, reader: &RingReader) {
        let len = self.slots.len();
        self.slots.rotate_left(self.front & len.saturating_sub(1));
        self.slots.resize_with((2 * len).max(1), || reader.create_chain());
        (self.front, self.back) = (0, len);
    }
}
