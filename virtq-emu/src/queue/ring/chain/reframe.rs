//! Nonconforming ways to serve a chain, which the monitor presets reproduce.

use std::ptr::NonNull;

use virtq::mem::{AtomicAccess, MemoryAccess};

use super::request::Chain;
use super::stream::{Reader, Segment, StreamCursor, Writer};

impl Chain<'_> {
    /// The length of each descriptor, in order.
    pub(crate) fn descriptor_lens(&self) -> Vec<u64> {
        let descriptors = self.segments.chunk_by(|a, b| a.index == b.index);
        descriptors.map(|parts| parts.iter().map(|part| u64::from(part.len)).sum()).collect()
    }

    /// Hides the writable bytes that lie more than `len` ahead.
    pub(crate) fn truncate_writable(&mut self, len: u64) {
        let hidden = self.writer.remaining().saturating_sub(len);
        self.writer.0.remaining -= hidden;
        self.writable_len -= hidden;
    }

    /// Makes the used length `len`, whatever has been written.
    pub(crate) fn set_used_len(&mut self, len: u64) {
        self.writable_len = self.writer.remaining() + len;
    }

    /// Runs `handler` on this chain, which nothing has written to, with its writable buffers replaced
    /// by private memory.
    pub(crate) fn defer_writes<T>(
        &mut self,
        handler: impl FnOnce(&mut Chain<'_>) -> T,
    ) -> (T, DeferredWrite) {
        let destinations = self.segments[self.writer.0.segment_index..].to_vec();
        let len = u32::try_from(self.writable_len).unwrap_or(u32::MAX);
        let mut bytes = vec![0; len as usize];
        let host = NonNull::from(bytes.as_mut_slice()).cast();
        let segments = &[Segment { host, len, index: 0 }];
        let mut shadow = Chain {
            reader: Reader(StreamCursor { ..self.reader.0 }),
            writer: Writer(StreamCursor::new(segments, 0, len.into(), self.writer.0.order)),
            segments: self.segments,
            writable_len: len.into(),
            notes: self.notes,
            queue: self.queue,
        };
        let value = handler(&mut shadow);
        let used_len = shadow.used_len();
        bytes.truncate(used_len as usize);
        self.set_used_len(used_len.into());
        (value, DeferredWrite { destinations, bytes })
    }
}

/// A reply that has yet to reach guest memory. Its owner keeps that memory mapped.
pub(crate) struct DeferredWrite {
    destinations: Vec<Segment>,
    bytes: Vec<u8>,
}

impl DeferredWrite {
    pub(crate) fn apply(self) {
        let mut rest = &self.bytes[..];
        for destination in self.destinations {
            let part;
            (part, rest) = rest.split_at(rest.len().min(destination.len as usize));
            // SAFETY: the segment is in guest memory, which the device that owns this keeps mapped.
            // The driver made it available, and has seen neither a completion nor a device reset.
            unsafe { AtomicAccess::write_bytes(destination.host, part) }
        }
    }
}

impl std::fmt::Debug for DeferredWrite {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "DeferredWrite({} bytes)", self.bytes.len())
    }
}
