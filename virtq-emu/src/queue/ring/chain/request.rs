//! The chain that a device's handler receives.

use std::fmt;
use std::ptr::NonNull;

use virtq::mem::AtomicAccess;
use virtq::wire::{ByteOrder, QueueIndex};

use super::stream::{Reader, Segment, StreamCursor, Writer};
use crate::Violation;
use crate::memory::GuestMemory;
use crate::rules::Log;

/// The size of a chain, or of a prefix of one.
#[derive(Clone, Copy, Default)]
pub(in crate::queue::ring) struct Extent {
    pub(in crate::queue::ring) segment_count: usize,
    pub(in crate::queue::ring) byte_count: u64,
}

/// One request from the driver: a stream to read, and a stream to write.
///
/// [`Device`](crate::Device) has an example.
pub struct Chain<'a, D = AtomicAccess> {
    /// The unread part of the device-readable buffers.
    pub reader: Reader<'a, D>,
    /// The unwritten part of the device-writable buffers.
    pub writer: Writer<'a, D>,
    pub(super) segments: &'a [Segment],
    pub(super) writable_len: u64,
    pub(super) notes: &'a mut Log,
    pub(super) queue: QueueIndex,
}

impl<'a, D> Chain<'a, D> {
    /// `segments` hold `byte_count` bytes, and start with the `readable` ones.
    #[inline(always)]
    pub(in crate::queue::ring) fn new(
        segments: &'a [Segment],
        byte_count: u64,
        readable: Extent,
        order: ByteOrder,
        notes: &'a mut Log,
        queue: QueueIndex,
    ) -> Self {
        let writable_len = byte_count - readable.byte_count;
        Self {
            reader: Reader(StreamCursor::new(segments, 0, readable.byte_count, order)),
            writer: Writer(StreamCursor::new(
                segments,
                readable.segment_count,
                writable_len,
                order,
            )),
            segments,
            writable_len,
            notes,
            queue,
        }
    }

    /// The host memory of each buffer, the readable ones first. Most devices do not need it.
    ///
    /// The queue does not see a write through these pointers: it is not in the used length, and
    /// needs [`GuestMemory::mark_dirty`].
    #[inline(always)]
    pub fn buffers(&self) -> impl ExactSizeIterator<Item = NonNull<[u8]>> {
        self.segments
            .iter()
            .map(|segment| NonNull::slice_from_raw_parts(segment.host, segment.len as usize))
    }

    /// The number of buffers, counting one that crosses regions once.
    pub(crate) fn descriptor_count(&self) -> usize {
        self.segments.chunk_by(|a, b| a.index == b.index).count()
    }

    /// Reports a violation that does not stop the queue.
    pub fn note(&mut self, violation: Violation) {
        self.notes.record(violation.in_queue(self.queue));
    }

    /// The length for the chain's used entry.
    #[inline(always)]
    pub(in crate::queue::ring) fn used_len(&self) -> u32 {
        u32::try_from(self.writable_len - self.writer.remaining()).unwrap_or(u32::MAX)
    }

    /// Marks the bytes that `writer` has passed in the dirty bitmap of `memory`.
    #[inline(always)]
    pub(in crate::queue::ring) fn mark_written_dirty(
        &self,
        readable: Extent,
        memory: &GuestMemory,
    ) {
        let StreamCursor { segment_index, offset, .. } = self.writer.0;
        for (index, buffer) in self.buffers().enumerate().skip(readable.segment_count) {
            if index == segment_index {
                return memory.mark_dirty(NonNull::slice_from_raw_parts(buffer.cast(), offset));
            }
            memory.mark_dirty(buffer);
        }
    }
}

impl<D> fmt::Debug for Chain<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Chain").field(&self.reader).field(&self.writer).finish()
    }
}
