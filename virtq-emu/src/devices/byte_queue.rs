//! A FIFO of bytes between a chain and the host.

use std::fmt;

use crate::queue::{Reader, Writer};

/// Unlike a `VecDeque<u8>`, its spare capacity stays initialised, so that a chain is read straight
/// into it. It allocates only when it grows, to at most four times the longest length that it has had.
#[derive(Default)]
pub(super) struct ByteQueue {
    buffer: Vec<u8>,
    /// The contents are `buffer[start..end]`.
    start: usize,
    end: usize,
}

impl ByteQueue {
    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    pub(super) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub(super) fn clear(&mut self) {
        (self.start, self.end) = (0, 0);
    }

    /// Appends `len` bytes of unspecified value, for the caller to overwrite.
    #[inline]
    pub(super) fn append_space(&mut self, len: usize) -> &mut [u8] {
        if self.buffer.len() - self.end < len {
            self.compact(len);
        }
        self.end += len;
        &mut self.buffer[self.end - len..self.end]
    }

    /// Leaves space for `additional` bytes, and for the current length again, so that the cost of
    /// moving the contents is amortised.
    #[cold]
    fn compact(&mut self, additional: usize) {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.len());
        let needed = 2 * self.end + additional;
        if self.buffer.len() < needed {
            self.buffer.resize(needed, 0);
        }
    }

    /// Removes up to `max_len` bytes from the front, and returns them.
    #[inline]
    pub(super) fn pop(&mut self, max_len: usize) -> &[u8] {
        let range = self.start..self.start + max_len.min(self.len());
        self.start = range.end;
        if self.is_empty() {
            self.clear();
        }
        &self.buffer[range]
    }

    /// Removes all the bytes, and leaves space for as many again.
    pub(super) fn take_vec(&mut self) -> Vec<u8> {
        let len = self.len();
        if self.start != 0 || len < self.buffer.len().div_ceil(2) {
            return self.pop(len).to_vec();
        }
        // Zeroing a new buffer is faster than copying this one.
        let mut bytes = std::mem::replace(&mut self.buffer, vec![0; len]);
        self.clear();
        bytes.truncate(len);
        bytes
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.append_space(bytes.len()).copy_from_slice(bytes);
    }

    /// Appends up to `max_len` bytes from `reader`.
    pub(super) fn push_from(&mut self, reader: &mut Reader<'_>, max_len: usize) {
        let len = reader.remaining().min(max_len as u64) as usize;
        reader.read(self.append_space(len));
    }

    /// Moves as many bytes as fit to `bytes`, and returns the count.
    pub(super) fn pop_into(&mut self, bytes: &mut [u8]) -> usize {
        let front = self.pop(bytes.len());
        bytes[..front.len()].copy_from_slice(front);
        front.len()
    }

    /// Moves up to `max_len` bytes to `writer`, and returns the count.
    pub(super) fn pop_to(&mut self, writer: &mut Writer<'_>, max_len: usize) -> usize {
        writer.write(self.pop(writer.remaining().min(max_len as u64) as usize))
    }
}

impl fmt::Debug for ByteQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ByteQueue({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::ByteQueue;

    #[test]
    fn matches_a_deque_within_bounded_memory() {
        const MAX_LEN: usize = 100;
        let mut random = fastrand::Rng::with_seed(1);
        let (mut queue, mut expected) = (ByteQueue::default(), VecDeque::new());
        for _ in 0..2000 {
            let len = random.usize(..=MAX_LEN - expected.len());
            let bytes: Vec<_> = (0..len).map(|_| random.u8(..)).collect();
            queue.push(&bytes);
            expected.extend(bytes);
            let max_len = random.usize(..MAX_LEN);
            let front: Vec<_> = expected.drain(..max_len.min(expected.len())).collect();
            assert_eq!(queue.pop(max_len), front);
            if random.u8(..8) == 0 {
                assert_eq!(queue.take_vec(), Vec::from(std::mem::take(&mut expected)));
            }
            assert_eq!(queue.len(), expected.len());
            assert!(queue.buffer.capacity() <= 4 * MAX_LEN);
        }
    }
}
