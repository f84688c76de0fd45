//! Messages in a caller's slices, which are copied or used by direct DMA.

use zerocopy::IntoBytes;

use super::buffers::{Completion, Transaction, Validated, clear_header};
use super::protocol::{Protocol, validate_request};
use crate::dma::{DirectSlice, PAGE_SIZE, SegmentLimits};
use crate::queue::exchange::{DirectRequest, Exchange, StagingPool};
use crate::queue::ring::{Readable, Request, Writable};
use crate::{Buffer, Error, Wait};

/// It fits a reply that holds a path of 4096 bytes, or a file's attributes.
const MIN_STAGED_REPLY_LEN: usize = 2 * PAGE_SIZE;

/// Less data is copied, since the server's error message may not fit in its place.
const MIN_DIRECT_LEN: usize = 256;

/// The parts of one call. At most one of the two data slices has any bytes.
pub(super) struct Slices<'a> {
    pub(super) request: &'a [u8],
    pub(super) request_data: &'a [u8],
    pub(super) reply: &'a mut [u8],
    pub(super) reply_data: &'a mut [u8],
}

impl<'a> Slices<'a> {
    pub(super) fn new(request: &'a [u8], reply: &'a mut [u8]) -> Self {
        Self { request, request_data: &[], reply, reply_data: &mut [] }
    }

    fn request_len(&self) -> usize {
        self.request.len().saturating_add(self.request_data.len())
    }

    fn reply_capacity(&self) -> usize {
        self.reply.len().saturating_add(self.reply_data.len())
    }

    pub(super) fn validate<P: Protocol>(&self) -> Result<(), Error> {
        validate_request::<P>(self.request, self.request_len(), self.reply.len())
    }

    /// QEMU stops the device and `virtiofsd` exits if a reply does not fit, so short slices get more.
    fn staged_reply_len<P: Protocol>(&self) -> usize {
        let min_len = if P::REPLY_HEADER_LEN == 0 { 0 } else { MIN_STAGED_REPLY_LEN };
        self.reply_capacity().max(P::max_reply_len(self.request)).max(min_len)
    }

    /// A copy of the whole request, with space for the whole reply.
    pub(super) fn stage<P: Protocol>(
        &self,
        staging: &StagingPool,
    ) -> Result<Validated<P, Transaction>, Error> {
        let mut staged = take_buffers(staging, self.request_len(), self.staged_reply_len::<P>())?;
        // The two parts fill the buffer exactly.
        let _ = self.request.write_to_prefix(&mut staged.request);
        let _ = self.request_data.write_to_suffix(&mut staged.request);
        Ok(Validated::new(staged)?)
    }

    /// Copies the reply of a [staged](Self::stage) request, and recycles its buffers.
    pub(super) fn unstage(
        &mut self,
        done: Completion,
        staging: &StagingPool,
    ) -> Result<usize, Error> {
        let result = done.len.and_then(|len| {
            if len > self.reply_capacity() {
                return Err(Error::BufferTooSmall { needed: len });
            }
            let staged = done.reply()?;
            let (start, data) = staged.split_at_checked(self.reply.len()).unwrap_or((staged, &[]));
            // The length was checked.
            let _ = (start.write_to_prefix(self.reply), data.write_to_prefix(self.reply_data));
            Ok(len)
        });
        put_buffers(staging, done.transaction);
        result
    }

    /// Gives the device the data slice itself, and copies the rest. `None` means that nothing was sent.
    pub(super) fn call_direct<P: Protocol>(
        &mut self,
        exchange: &mut Exchange<impl Request>,
        staging: &StagingPool,
        wait: impl Wait,
    ) -> Result<Option<usize>, Error> {
        let is_read = self.request_data.is_empty();
        // The reply to a read must be known to fit, since its slices get no further space.
        let (is_eligible, reply_len) = if is_read {
            let fits = (1..=self.reply_capacity()).contains(&P::max_reply_len(self.request));
            (fits && self.reply_data.len() >= MIN_DIRECT_LEN, self.reply.len())
        } else {
            (self.request_data.len() >= MIN_DIRECT_LEN, self.staged_reply_len::<P>())
        };
        if !is_eligible || reply_len == 0 || wait.has_deadline() {
            return Ok(None);
        }
        let Transaction { mut request, mut reply } =
            take_buffers(staging, self.request.len(), reply_len)?;
        let _ = self.request.write_to_prefix(&mut request);
        clear_header::<P>(&mut reply);
        let (data, reply_before, mut after) = match is_read {
            true => (DirectSlice::writable(self.reply_data), Some(Writable(reply)), None),
            false => (DirectSlice::readable(self.request_data), None, Some(Writable(reply))),
        };
        let mut before = (P::get_access(self.request), Readable(request), reply_before);
        // A message cannot be divided, so `min_len` requires all of the data.
        let limits = SegmentLimits {
            max_segments: exchange.size().get().saturating_sub(2).into(),
            max_segment_len: u32::MAX,
            block_size: 1,
            min_len: u32::MAX,
        };
        let sent = exchange.call_direct(
            DirectRequest { before: &mut before, data, after: &mut after, limits },
            wait,
        )?;
        let (_, Readable(request), reply_before) = before;
        let Writable(reply) = reply_before.or(after).ok_or(Error::NoReply)?;
        let staged = Transaction { request, reply };
        match sent {
            Some((_, written)) => {
                self.unstage(Completion::new::<P>(staged, written), staging).map(Some)
            }
            None => {
                put_buffers(staging, staged);
                Ok(None)
            }
        }
    }
}

/// The larger buffer is taken first and returned first, so large reads and writes share one.
fn take_buffers(
    staging: &StagingPool,
    request_len: usize,
    reply_len: usize,
) -> Result<Transaction, Error> {
    let larger = take_buffer(staging, request_len.max(reply_len))?;
    let smaller = take_buffer(staging, request_len.min(reply_len))?;
    Ok(match request_len > reply_len {
        true => Transaction { request: larger, reply: smaller },
        false => Transaction { request: smaller, reply: larger },
    })
}

/// A buffer of `len` bytes. Its capacity is rounded up, so that calls of similar sizes can reuse it.
fn take_buffer(staging: &StagingPool, len: usize) -> Result<Buffer, Error> {
    let mask = if len <= 256 { 255 } else { PAGE_SIZE - 1 };
    let capacity = len.saturating_add(mask) & !mask;
    let mut buffer = staging.take(capacity, capacity)?;
    buffer.set_len(len).map(|()| buffer)
}

fn put_buffers(staging: &StagingPool, Transaction { request, reply }: Transaction) {
    let is_write = request.capacity() > reply.capacity();
    let (larger, smaller) = if is_write { (request, reply) } else { (reply, request) };
    staging.put(larger);
    staging.put(smaller);
}
