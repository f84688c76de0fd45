//! Checks requests and writes their descriptors, for both ring formats.

use core::hint::cold_path;

use super::cached::Cached;
use super::descriptors::{Extent, Id};
use super::ops::{MIN_PREFETCH_BATCH, RingOps, Segment};
use super::request::{Chain, Describe, Written};
use super::state::QueueState;
use crate::dma::{Direction, Span};
use crate::mem::{FIRST_HEADER, MemoryAccess, header_block_len};
use crate::wire::{DescriptorFlags, DeviceAddress, Wire};
use crate::{Error, RequestError};

const DESCRIPTOR_LEN: usize = 16;

/// What a submission may assume. Callers pass a constant, which leaves a loop more registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    /// Buffers are coherent, and the queue has no indirect tables.
    Direct,
    /// Buffers are coherent.
    Coherent,
    General,
}

/// One batch of requests on its way into a ring, which may be a batch of one. Only [`add`](Self::add) is
/// generic in the request, so a build for size shares the other methods.
pub(super) struct Submission<'q, F, M, const IS_BATCH: bool> {
    ring: Cached<'q, F, IS_BATCH>,
    state: Cached<'q, QueueState<M>, IS_BATCH>,
    /// The free descriptors before the batch.
    free_count: usize,
    request_count: usize,
    has_readable: bool,
    variant: Variant,
    chain: ChainState,
}

/// The chain that is being written. Only this pass over a request is trusted: `describe` is safe code,
/// and may name different spans each time.
///
/// An invalid span is written like any other, to a descriptor that the device cannot reach yet, and
/// `end_chain` retracts it. That keeps the code for a request of fixed shape free of branches that rejoin.
struct ChainState {
    expected: usize,
    written: usize,
    readable_len: u64,
    writable_len: u64,
    /// Where the next header goes in the request's block, and how much of that block the request may use.
    header_offset: usize,
    header_limit: usize,
    /// The offset of that block in the header area.
    block_offset: usize,
    head: Id,
    /// The id of the last descriptor, and the one after it.
    last: Id,
    next: Id,
    is_indirect: bool,
    has_writable: bool,
    error: Option<RequestError>,
}

impl ChainState {
    #[inline(always)]
    fn new(head: Id) -> Self {
        Self {
            expected: 0,
            written: 0,
            readable_len: 0,
            writable_len: 0,
            header_offset: FIRST_HEADER,
            header_limit: 0,
            block_offset: 0,
            head,
            last: head,
            next: head,
            is_indirect: false,
            has_writable: false,
            error: None,
        }
    }
}

/// Why a request was not added.
#[derive(Clone, Copy)]
pub(super) enum Rejection {
    Full,
    Invalid(RequestError),
}

impl From<Rejection> for Error {
    #[inline]
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Full => Self::QueueFull,
            Rejection::Invalid(error) => error.into(),
        }
    }
}

impl<'q, F: RingOps<M>, M: MemoryAccess, const IS_BATCH: bool> Submission<'q, F, M, IS_BATCH> {
    /// Starts a batch on a queue that is not broken.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub(super) fn begin(ring: &'q mut F, state: &'q mut QueueState<M>, variant: Variant) -> Self {
        state.is_broken = true;
        ring.begin_batch();
        let (front, free_count) = (state.descriptors.front(), state.descriptors.free_count());
        let (ring, chain) = (Cached::<F, IS_BATCH>::new(ring), ChainState::new(front));
        Self {
            ring,
            state: Cached::new(state),
            free_count,
            request_count: 0,
            has_readable: false,
            variant,
            chain,
        }
    }

    /// Hints that `request_count` requests follow.
    #[inline(always)]
    pub(super) fn prefetch(&self, request_count: usize) {
        let (free_count, last_batch) = (self.free_count, self.state.last_batch);
        let request_count = request_count.min(free_count);
        if request_count >= MIN_PREFETCH_BATCH {
            // A batch as long as the last one probably takes as many entries.
            let entries = if request_count == last_batch.0 { last_batch.1 } else { request_count };
            self.ring.prefetch(
                request_count,
                entries.min(free_count),
                self.state.descriptors.front(),
            );
        }
    }

    /// Writes a request's descriptors, and returns its id.
    #[inline(always)]
    pub(super) fn add<R: Describe>(&mut self, request: &mut R) -> Result<Id, Rejection> {
        self.begin_chain(request.count_spans(), const { header_block_len(R::MAX_HEADER_LEN) })?;
        // Each copy is compiled for one kind of chain.
        if cfg!(not(optimize_for_size)) && self.chain.is_indirect {
            request.write_chain(self);
            return self.end_chain();
        }
        request.write_chain(self);
        self.end_chain()
    }

    /// The token of the request that `add` just returned `id` for.
    #[inline(always)]
    pub(super) fn token(&mut self, id: Id) -> &mut u16 {
        self.state.descriptors.token(id)
    }

    /// Publishes the requests that were added, and returns how many.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub(super) fn end(&mut self) -> usize {
        let (request_count, has_readable) = (self.request_count, self.has_readable);
        let entries = self.free_count - self.state.descriptors.free_count();
        if request_count != 0 {
            self.ring.publish(entries);
            self.ring.write_back(F::copy_available);
            self.state
                .write_back(|state, copy| state.descriptors.copy_allocated(&copy.descriptors));
        }
        let state = self.state.original();
        state.in_flight += request_count;
        if has_readable {
            state.has_sent_data = true;
        }
        if request_count > 1 {
            state.last_batch = (request_count, entries);
        }
        state.is_broken = false;
        request_count
    }

    #[cfg_attr(not(optimize_for_size), inline(always))]
    fn begin_chain(&mut self, span_count: usize, header_limit: usize) -> Result<(), Rejection> {
        if span_count == 0 {
            return Err(Rejection::Invalid(RequestError::Empty));
        } else if header_limit > self.state.areas.headers.stride() {
            return Err(Rejection::Invalid(RequestError::HeadersTooLong));
        }
        let is_indirect = self.variant != Variant::Direct
            && span_count > 1
            && span_count <= self.state.areas.table_len;
        let entries = if is_indirect { 1 } else { span_count };
        if entries > self.state.descriptors.free_count() {
            cold_path();
            let fits = entries <= self.state.descriptors.depth();
            return Err(if fits {
                Rejection::Full
            } else {
                Rejection::Invalid(RequestError::TooManySpans)
            });
        }
        let head = self.state.descriptors.front();
        let next = self.state.descriptors.next(head);
        self.chain = ChainState {
            expected: span_count,
            header_limit,
            block_offset: self.state.areas.headers.offset_of(head.get()),
            next,
            is_indirect,
            ..ChainState::new(head)
        };
        Ok(())
    }

    #[cfg_attr(not(optimize_for_size), inline(always))]
    fn write_segment(&mut self, address: DeviceAddress, len: usize, direction: Direction) {
        if self.chain.written == self.chain.expected {
            return self.reject(RequestError::Inconsistent);
        } else if len == 0 {
            self.reject(RequestError::Empty);
        }
        let mut flags = DescriptorFlags::empty();
        if direction == Direction::FromDevice {
            self.chain.writable_len += len as u64;
            (self.chain.has_writable, flags) = (true, DescriptorFlags::WRITE);
        } else {
            self.chain.readable_len += len as u64;
            self.has_readable = true;
            if self.chain.has_writable {
                self.reject(RequestError::ReadableAfterWritable);
            }
        }
        let chain = &mut self.chain;
        let index = chain.written;
        chain.written += 1;
        flags.set(DescriptorFlags::NEXT, chain.written < chain.expected);
        let segment = Segment { address, len: len as u32, flags };
        if chain.is_indirect {
            let first = chain.last.get() * self.state.areas.table_len;
            return self.ring.write_indirect(&self.state.areas.tables, first, index, segment);
        }
        if self.ring.has_id_per_descriptor() && index != 0 {
            (chain.last, chain.next) = (chain.next, self.state.descriptors.next(chain.next));
        }
        self.ring.write_descriptor(segment, index, chain.last, chain.next);
    }

    /// Copies `bytes` to `offset` in the request's header block, and adds them to the chain.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    fn write_header(&mut self, offset: usize, bytes: &[u8], direction: Direction) {
        if offset.saturating_add(bytes.len()) > self.chain.header_limit {
            return self.reject(RequestError::HeadersTooLong);
        }
        let (areas, offset) = (&self.state.areas, self.chain.block_offset + offset);
        let address = areas.headers_address.offset(offset);
        // SAFETY: `begin_chain` checked that a block has `header_limit` bytes, and the head is free.
        unsafe { areas.headers.write(offset, bytes) };
        self.write_segment(address, bytes.len(), direction);
    }

    #[inline(always)]
    fn reject(&mut self, error: RequestError) {
        cold_path();
        self.chain.error = Some(error);
    }

    #[cfg_attr(not(optimize_for_size), inline(always))]
    fn end_chain(&mut self) -> Result<Id, Rejection> {
        let ChainState { expected, written, is_indirect, head, last, next, .. } = self.chain;
        let error = match self.chain.error {
            None if written != expected => Some(RequestError::Inconsistent),
            None if self.chain.readable_len + self.chain.writable_len > u32::MAX.into() => {
                Some(RequestError::TooLong)
            }
            error => error,
        };
        if let Some(error) = error {
            cold_path();
            self.ring.retract(if is_indirect { 0 } else { written });
            return Err(Rejection::Invalid(error));
        }
        if is_indirect {
            let offset = head.get() * self.state.areas.table_len * DESCRIPTOR_LEN;
            let table = Segment {
                address: self.state.areas.tables_address.offset(offset),
                len: (written * DESCRIPTOR_LEN) as u32,
                flags: DescriptorFlags::INDIRECT,
            };
            self.ring.write_descriptor(table, 0, head, next);
        }
        self.ring.commit_chain(head);
        let (writable, entries) =
            (self.chain.writable_len as u32, if is_indirect { 1 } else { written });
        self.state.descriptors.allocate(head, Extent { writable, entries, last }, next);
        self.request_count += 1;
        Ok(head)
    }
}

impl<'a, F: RingOps<M>, M: MemoryAccess, const IS_BATCH: bool> Chain<'a>
    for Submission<'_, F, M, IS_BATCH>
{
    #[cfg_attr(not(optimize_for_size), inline(always))]
    fn push(&mut self, span: Span<'a>, direction: Direction) {
        if !span.belongs_to(self.state.domain) {
            self.reject(RequestError::PlatformMismatch);
        }
        let (address, len) = (span.address(), span.len());
        if self.variant == Variant::General && !self.state.domain.is_coherent() {
            cold_path();
            { span }.sync_for_device(direction);
        }
        self.write_segment(address, len, direction);
    }

    #[inline(always)]
    fn header(&mut self, header: impl Wire) {
        let (header, offset) =
            (self.state.areas.byte_order.convert(header), self.chain.header_offset);
        // `describe` may add any number of headers after one is rejected.
        self.chain.header_offset = offset.saturating_add(size_of_val(&header).next_multiple_of(8));
        self.write_header(offset, header.as_bytes(), Direction::ToDevice);
    }

    #[inline(always)]
    fn status(&mut self) {
        self.write_header(0, &[Written::NO_STATUS], Direction::FromDevice);
    }

    #[inline(always)]
    fn wide_status(&mut self) {
        self.write_header(0, &[Written::NO_STATUS; FIRST_HEADER], Direction::FromDevice);
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture::{HEADER_STRIDE, create_queue};
    use super::*;
    use crate::wire::Le64;

    /// A `describe` reaches this offset on a 32-bit target by adding 4 GiB of headers.
    #[test]
    fn the_header_offset_does_not_wrap() {
        let queue = &mut *create_queue();
        let mut submission =
            Submission::<_, _, false>::begin(&mut queue.ring, &mut queue.state, Variant::General);
        assert!(submission.begin_chain(1, HEADER_STRIDE).is_ok());
        submission.chain.header_offset = usize::MAX - 7;
        submission.header(Le64::new(1));
        let result = submission.end_chain();
        assert!(matches!(result, Err(Rejection::Invalid(RequestError::HeadersTooLong))));
    }
}
