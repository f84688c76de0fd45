//! The buffer pool's configuration, and the request and guard types for one of its buffers.

use core::hint::cold_path;
use core::mem;
use core::ops::{Deref, DerefMut, Range};

use crate::device::{Device, Setup};
use crate::dma::{Direction, Domain, PAGE_SIZE, PlatformBox};
use crate::queue::map_while::MapWhile;
use crate::queue::ring::{Chain, Queue, Request, Written};
use crate::transport::QueueLimit;
use crate::wire::QueueIndex;
use crate::{Buffer, Error, Platform, RequestError};

/// The buffers of a [`Receiver`](super::Receiver) or a [`Transmitter`](super::Transmitter).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct BufferPoolConfig {
    pub(super) len: usize,
    min_total_len: usize,
    pub(super) min_posted_len: usize,
    pub(super) count: u16,
    pub(super) header_len: u8,
    is_header_separate: bool,
}

impl BufferPoolConfig {
    /// `count` buffers of `len` bytes; both are at least 1. The queue's depth limits `count`.
    #[inline]
    pub fn new(count: u16, len: usize) -> Self {
        Self {
            len: len.max(1),
            min_total_len: 0,
            min_posted_len: 0,
            count: count.max(1),
            header_len: 0,
            is_header_separate: false,
        }
    }

    /// Puts a header of `len` bytes, at most [`Buffer::HEADROOM`], before each buffer's data.
    #[inline]
    pub fn header(self, len: usize) -> Self {
        Self { header_len: len.min(Buffer::HEADROOM) as u8, ..self }
    }

    /// Whether the header takes its own descriptor, as legacy devices without `ANY_LAYOUT` require.
    #[inline]
    pub fn separate_header(self, is_header_separate: bool) -> Self {
        Self { is_header_separate, ..self }
    }

    /// Lengthens the buffers, if necessary, so that their data totals at least `len` bytes.
    #[inline]
    pub fn min_total_len(self, len: usize) -> Self {
        Self { min_total_len: len, ..self }
    }

    /// The number of bytes, headers included, that the device needs posted in order to deliver. If
    /// the pool has more, a [`Receiver`](super::Receiver) never holds more than the surplus, and
    /// saves kicks by reposting released buffers only when it has a batch or the queue is idle.
    #[inline]
    pub fn min_posted_len(self, len: usize) -> Self {
        Self { min_posted_len: len, ..self }
    }

    /// An upper bound on the platform's memory that queue `index` takes with these buffers, for an
    /// error message. The queue must not be in use.
    #[inline(never)]
    pub fn estimate_memory(&self, setup: &mut Setup, index: QueueIndex) -> usize {
        /// A split ring's bytes for each entry, which exceed a packed ring's.
        const RING_ENTRY_LEN: usize = 26;
        /// A buffer's headroom, alignment and bookkeeping.
        const BUFFER_OVERHEAD: usize = 256;
        let max_depth = setup.options_mut().queue_size;
        let ring_size = match setup.device().queue_limit(index) {
            Some(QueueLimit::Exactly(size)) => size.get(),
            Some(QueueLimit::UpTo(size)) => size.get().min(max_depth.max(256)),
            None => 0,
        };
        let count = usize::from(self.count.min(max_depth));
        let data_len = count.saturating_mul(self.len).max(self.min_total_len);
        let ring_len = usize::from(ring_size) * RING_ENTRY_LEN + 2 * PAGE_SIZE;
        data_len.saturating_add(count * BUFFER_OVERHEAD + ring_len)
    }
}

/// A queue, and the configuration of its buffers after fitting them to its depth.
#[derive(Debug)]
pub(super) struct PoolQueue {
    pub(super) queue: PlatformBox<Queue<PoolRequest>>,
    pub(super) config: BufferPoolConfig,
}

impl PoolQueue {
    pub(super) fn new(
        setup: &mut Setup,
        index: QueueIndex,
        mut config: BufferPoolConfig,
    ) -> Result<Self, Error> {
        config.is_header_separate &= config.header_len != 0;
        let needed = 1 + u16::from(config.is_header_separate);
        let options = *setup.options_mut();
        *setup.options_mut() =
            options.queue_depth(config.count.saturating_mul(needed)).indirect_entries(0);
        let queue = create_queue(setup, index);
        *setup.options_mut() = options;
        let queue = queue?;
        let entries = queue.size().get();
        config.count = config.count.min(entries / needed);
        if config.count == 0 {
            return Err(Error::QueueTooSmall { entries, needed });
        }
        config.len = config.len.max(div_ceil(config.min_total_len, config.count.into()));
        Ok(Self { queue, config })
    }

    pub(super) fn allocate_buffers(&self) -> Result<PlatformBox<[Option<Buffer>]>, Error> {
        let platform = self.queue.device().platform();
        let mut buffers = PlatformBox::slice(platform, self.config.count.into(), |_| None)?;
        let allocated = Buffer::allocate_many(platform, buffers.len(), self.config.len);
        for (slot, buffer) in buffers.iter_mut().zip(allocated) {
            *slot = Some(buffer?);
        }
        Ok(buffers)
    }

    /// Whether a buffer with no data would need an empty descriptor.
    #[inline(always)]
    pub(super) fn requires_data(&self) -> bool {
        self.config.header_len == 0 || self.config.is_header_separate
    }

    /// Submits the buffers that `take` removes from `slots`. A build for size links no batch loop.
    #[inline(always)]
    pub(super) fn submit_all<S>(
        &mut self,
        mut slots: impl Iterator<Item = S>,
        mut take: impl FnMut(S) -> Option<Buffer>,
        direction: Direction,
    ) -> Result<(), Error> {
        // A rejected buffer would be freed, which an interrupt handler must not do.
        self.queue.check_fault()?;
        if cfg!(optimize_for_size) || self.config.is_header_separate {
            cold_path();
            return slots.map_while(take).try_for_each(|buffer| self.submit(buffer, direction));
        }
        let header_len = self.config.header_len;
        let request = |slot| Some(PoolRequest::new(take(slot)?, header_len, false, direction));
        Ok(self.queue.submit_all(&mut MapWhile(&mut slots, request)).map(drop)?)
    }

    /// Leaves the batch loop specialised for one descriptor per buffer.
    #[inline(never)]
    pub(super) fn submit(&mut self, buffer: Buffer, direction: Direction) -> Result<(), Error> {
        let BufferPoolConfig { header_len, is_header_separate, .. } = self.config;
        Ok(self.queue.submit(PoolRequest::new(
            buffer,
            header_len,
            is_header_separate,
            direction,
        ))?)
    }

    /// As [`Queue::reap`]. A build for size links no batch loop.
    #[inline(always)]
    pub(super) fn reap(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Buffer, Written),
    ) -> Result<usize, Error> {
        if cfg!(not(optimize_for_size)) {
            return self.queue.reap(
                limit,
                #[inline(always)]
                |done| each(done.request.buffer, done.written),
            );
        }
        for count in 0..limit {
            match self.queue.pop() {
                Ok(Some(done)) => each(done.request.buffer, done.written),
                Err(error) if count == 0 => return Err(error),
                _ => return Ok(count),
            }
        }
        Ok(limit)
    }

    #[inline(always)]
    pub(super) fn guard<'a>(&self, buffer: &'a mut Buffer) -> BufferGuard<'a> {
        BufferGuard::pooled(buffer, &self.config, self.queue.domain())
    }
}

/// It is not inlined, so that the queue is on the stack only here.
#[inline(never)]
fn create_queue(
    setup: &mut Setup,
    index: QueueIndex,
) -> Result<PlatformBox<Queue<PoolRequest>>, Error> {
    let queue = Queue::new(setup, index)?;
    let mut queue = PlatformBox::new(setup.device().platform(), queue)?;
    queue.set_deferred_free();
    Ok(queue)
}

/// A buffer and its header. Both directions use this one type, so that they share the queue's code.
pub(super) struct PoolRequest {
    buffer: Buffer,
    /// The header's length in the low byte, and the flags below. Separate fields would be stored
    /// one by one and loaded together, which defeats store forwarding.
    layout: u32,
}

impl PoolRequest {
    const SEPARATE_HEADER: u32 = 1 << 8;
    const WRITABLE: u32 = 1 << 9;

    #[inline(always)]
    fn new(buffer: Buffer, header_len: u8, is_separate: bool, direction: Direction) -> Self {
        let separate = if is_separate { Self::SEPARATE_HEADER } else { 0 };
        let writable = if direction == Direction::FromDevice { Self::WRITABLE } else { 0 };
        Self { buffer, layout: u32::from(header_len) | separate | writable }
    }
}

impl Request for PoolRequest {
    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let is_writable = self.layout & Self::WRITABLE != 0;
        let direction = if is_writable { Direction::FromDevice } else { Direction::ToDevice };
        let header_len = usize::from(self.layout as u8);
        if self.layout & Self::SEPARATE_HEADER != 0 {
            let (header, data) = self.buffer.header_and_span(header_len);
            chain.push(header, direction);
            chain.push(data, direction);
        } else {
            chain.push(self.buffer.span_with_header(header_len), direction);
        }
    }
}

/// A borrowed buffer of a pool. It dereferences to the buffer's data, which excludes the header.
#[derive(Debug)]
pub struct BufferGuard<'a> {
    buffer: &'a mut Buffer,
    header_len: usize,
    /// The number of bytes at the end of the header that the device did not write.
    missing_len: usize,
    /// The capacity and the domain that a replacement buffer must have.
    min_capacity: usize,
    domain: Domain,
}

impl<'a> BufferGuard<'a> {
    /// Wraps a buffer that belongs to no pool, such as one in which a driver merges several others.
    /// It has no header, and can be swapped only with a buffer of at least its capacity.
    pub fn new(buffer: &'a mut Buffer, device: &Device) -> Self {
        let config = BufferPoolConfig::new(1, buffer.capacity());
        Self::pooled(buffer, &config, device.platform().profile().domain())
    }

    #[inline(always)]
    pub(super) fn pooled(
        buffer: &'a mut Buffer,
        config: &BufferPoolConfig,
        domain: Domain,
    ) -> Self {
        Self {
            buffer,
            header_len: config.header_len.into(),
            missing_len: 0,
            min_capacity: config.len,
            domain,
        }
    }

    /// Limits the header to the `used_len` bytes that the device wrote.
    #[inline(always)]
    pub(super) fn truncate_header(self, used_len: usize) -> Self {
        Self { missing_len: self.header_len.saturating_sub(used_len), ..self }
    }

    /// The header's range in the headroom, which every buffer of a pool has.
    #[inline(always)]
    fn header_range(&self) -> Range<usize> {
        let len = self.buffer.headroom().len();
        len.wrapping_sub(self.header_len)..len.wrapping_sub(self.missing_len)
    }

    /// The header. A received one is truncated if the device wrote only part of it.
    #[inline(always)]
    pub fn header(&self) -> &[u8] {
        self.buffer.headroom().get(self.header_range()).unwrap_or_else(|| empty_header())
    }

    /// The header, for writing.
    #[inline(always)]
    pub fn header_mut(&mut self) -> &mut [u8] {
        let range = self.header_range();
        self.buffer.headroom_mut().get_mut(range).unwrap_or_else(empty_header)
    }

    /// As [`Buffer::set_len`].
    #[inline(always)]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        self.buffer.set_len(len)
    }

    /// Exchanges this buffer with `other`, which transfers its data without a copy. `other` joins
    /// the pool, so it must come from the same platform and have the pool's buffer length.
    #[inline(always)]
    pub fn swap(&mut self, other: &mut Buffer) -> Result<(), Error> {
        if other.capacity() < self.min_capacity {
            return Err(Error::BufferTooSmall { needed: self.min_capacity });
        }
        if !other.span().belongs_to(self.domain) {
            return Err(RequestError::PlatformMismatch.into());
        }
        other.reserve_headroom()?;
        mem::swap(self.buffer, other);
        Ok(())
    }
}

/// The hint makes the bounds check a branch, where it would be several conditional moves.
#[inline(always)]
fn empty_header<'a>() -> &'a mut [u8] {
    cold_path();
    &mut []
}

impl Deref for BufferGuard<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.buffer
    }
}

impl DerefMut for BufferGuard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.buffer
    }
}

/// As `usize::div_ceil`, whose division by zero links a panic in a build for size. That gives 0 here.
pub(crate) fn div_ceil(dividend: usize, divisor: usize) -> usize {
    dividend.saturating_add(divisor).saturating_sub(1).checked_div(divisor).unwrap_or(0)
}
