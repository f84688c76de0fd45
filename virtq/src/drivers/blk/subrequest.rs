//! How a request that exceeds the disk's limits is divided.

use core::mem;

use super::limits::Limits;
use super::request::Operation;
use crate::dma::Span;
use crate::queue::Payload;
use crate::wire::blk::{ID_BYTES, SECTOR_SIZE};
use crate::{Error, RequestError};

/// As much of a request as the disk takes at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct SubRequest {
    /// The sectors that earlier subrequests covered, and those that this one does.
    pub(super) offset: u32,
    pub(super) sectors: u32,
    pub(super) start: Cursor,
    /// The most bytes in one of its descriptors. See [`Limits::max_segment_len`].
    pub(super) max_segment_len: u32,
}

/// A byte of a payload: how many whole spans lie before it, and how much of the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cursor {
    pub(super) spans: u32,
    bytes: u32,
}

impl SubRequest {
    /// The empty subrequest at the start of a request.
    #[inline(always)]
    pub(super) fn new(operation: Operation, limits: &Limits) -> Self {
        Self {
            offset: 0,
            sectors: 0,
            start: Cursor::default(),
            max_segment_len: limits.max_segment_len(operation),
        }
    }

    /// The longest subrequest that follows this one, in a request of `total_sectors`. There is one, since
    /// the caller has checked that sectors remain.
    #[inline(never)]
    pub(super) fn next(
        mut self,
        operation: Operation,
        payload: &mut impl Payload,
        total_sectors: u32,
        limits: &Limits,
    ) -> Result<Self, Error> {
        let has_data = matches!(operation, Operation::Read | Operation::Write);
        if has_data {
            self.start = self.measure(payload, limits).1;
        }
        self.offset += self.sectors;
        self.sectors = limits.max_sectors(operation).min(total_sectors - self.offset);
        if has_data {
            let bytes = self.measure(payload, limits).0;
            self.sectors = limits.round_down_to_blocks(bytes / SECTOR_SIZE as u32);
        }
        if self.sectors == 0 { Err(RequestError::TooManySpans.into()) } else { Ok(self) }
    }

    /// How many of its bytes fit the disk's number of descriptors, and where they end.
    #[inline(never)]
    fn measure(&self, payload: &mut impl Payload, limits: &Limits) -> (u32, Cursor) {
        let mut segments = self.segments(Operation::Read, payload.spans(self.start.spans as usize));
        let fitting = segments.by_ref().take(limits.data.max_segments as usize);
        (fitting.map(|span| span.len() as u32).sum(), segments.cursor)
    }

    /// The data descriptors. `spans` starts with the one that `start` is in.
    #[inline(always)]
    pub(super) fn segments<'a, I>(&self, operation: Operation, mut spans: I) -> Segments<'a, I>
    where
        I: Iterator<Item = Span<'a>>,
    {
        let remaining = match operation {
            Operation::Read | Operation::Write => self.sectors * SECTOR_SIZE as u32,
            Operation::GetId => ID_BYTES as u32,
            _ => 0,
        };
        let span = spans.next().unwrap_or(Span::EMPTY).split_at(self.start.bytes as usize).1;
        Segments { span, rest: spans, cursor: self.start, remaining, max_len: self.max_segment_len }
    }
}

pub(super) struct Segments<'a, I> {
    /// What is left of the span that `cursor` is in.
    span: Span<'a>,
    rest: I,
    cursor: Cursor,
    remaining: u32,
    max_len: u32,
}

impl<'a, I: Iterator<Item = Span<'a>>> Iterator for Segments<'a, I> {
    type Item = Span<'a>;

    #[inline(never)]
    fn next(&mut self) -> Option<Span<'a>> {
        if self.remaining == 0 {
            return None;
        }
        while self.span.is_empty() {
            self.span = self.rest.next()?;
            self.cursor = Cursor { spans: self.cursor.spans.checked_add(1)?, bytes: 0 };
        }
        let whole = mem::replace(&mut self.span, Span::EMPTY);
        let (segment, after) = whole.split_at(self.remaining.min(self.max_len) as usize);
        self.span = after;
        self.remaining -= segment.len() as u32;
        self.cursor.bytes += segment.len() as u32;
        Some(segment)
    }
}
