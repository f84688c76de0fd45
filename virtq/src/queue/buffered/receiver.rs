//! A queue that is kept full of buffers for the device to write.

use core::{fmt, mem};

use super::pool::{BufferGuard, BufferPoolConfig, PoolQueue, div_ceil};
use crate::device::{Device, Setup};
use crate::dma::{Direction, PlatformBox};
use crate::queue::ring::Written;
use crate::wait::Source;
use crate::wire::QueueIndex;
use crate::{Buffer, Error};

/// The most buffers that the driver holds at once.
const MAX_BATCH_LEN: usize = 32;

/// A receive queue that keeps its buffers posted.
///
/// [`peek`](Self::peek) at each used buffer and [`release`](Self::release) it, take them in batches
/// with [`reap_while`](Self::reap_while), or read their data as one byte stream with
/// [`fill_buf`](Self::fill_buf). Dropping it leaves the device's other queues running.
///
/// ```
/// use virtq::device::{Needs, Setup};
/// use virtq::queue::{Receiver, BufferPoolConfig};
/// use virtq::{DeviceType, Features, Options, Spin, wait, wire::QueueIndex};
/// # let machine = virtq_emu::Machine::new();
/// # let emulated = machine.attach_mmio(virtq_emu::NetDevice::new());
/// # let (transport, platform) = (emulated.transport(), machine.platform());
/// # let needs = Needs { device_type: DeviceType::NETWORK, features: Features::empty(), queues: 1 };
/// # emulated.with(|net| net.inject(&[7; 60])).unwrap();
///
/// let mut setup = Setup::new(transport, platform, needs, Options::new())?;
/// let mut receiver = Receiver::new(&mut setup, QueueIndex(0), BufferPoolConfig::new(8, 1514).header(12))?;
/// setup.finish()?;
/// receiver.kick();
///
/// let len = wait::block_on(&mut receiver, Spin, |receiver| {
///     Ok(receiver.peek()?.map(|frame| frame.len()))
/// })?;
/// receiver.release();
/// assert_eq!(len, 60);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Receiver(PlatformBox<State>);

struct State {
    pool: PoolQueue,
    /// The buffers that the driver holds: `..next` are released, and `next..end` are unread.
    batch: PlatformBox<[Option<(Buffer, Written)>]>,
    next: usize,
    end: usize,
    /// The number of bytes of `batch[next]` that have been consumed.
    consumed_len: usize,
    /// The number of released buffers at which they are reposted.
    refill_threshold: usize,
}

impl Receiver {
    /// Creates the device's queue `index`, and posts its buffers. Call [`kick`](Self::kick) after
    /// [`Setup::finish`].
    pub fn new(
        setup: &mut Setup,
        index: QueueIndex,
        config: BufferPoolConfig,
    ) -> Result<Self, Error> {
        let mut pool = PoolQueue::new(setup, index, config)?;
        for buffer in pool.allocate_buffers()?.iter_mut().filter_map(Option::take) {
            pool.submit(buffer, Direction::FromDevice)?;
        }
        let BufferPoolConfig { count, len, header_len, min_posted_len, .. } = pool.config;
        let count = usize::from(count);
        let surplus = count.saturating_sub(div_ceil(min_posted_len, len + usize::from(header_len)));
        // The device keeps at least half of the buffers, however slowly the caller reads.
        let mut batch_len = MAX_BATCH_LEN;
        while batch_len > 1 && (2 * batch_len > count || (1..batch_len).contains(&surplus)) {
            batch_len /= 2;
        }
        let refill_threshold = if (1..count).contains(&surplus) { batch_len } else { 1 };

        let platform = setup.device().platform();
        let batch = PlatformBox::slice(platform, batch_len, |_| None)?;
        let state = State { pool, batch, next: 0, end: 0, consumed_len: 0, refill_threshold };
        PlatformBox::new(platform, state).map(Self)
    }

    /// Notifies the device of the buffers that were posted during set-up.
    pub fn kick(&mut self) {
        self.0.pool.queue.kick();
    }

    /// The oldest used buffer, if there is one. It stays the oldest until it is released.
    ///
    /// After [`Error::BadLength`], the buffer with the invalid used length is already released.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn peek(&mut self) -> Result<Option<BufferGuard<'_>>, Error> {
        let state = &mut *self.0;
        // A buffer that is fetched alone is reposted as soon as it is released.
        state.fetch(state.refill_threshold)?;
        let Some(Some((_, written))) = state.batch.get(state.next) else { return Ok(None) };
        let used_len = written.get().inspect_err(|_| state.release())?;
        Ok(state.front().map(|guard| guard.truncate_header(used_len)))
    }

    /// As [`peek`](Self::peek), for a protocol whose header has a length field. The whole header is
    /// exposed whatever the used length is, and an invalid used length leaves the data empty.
    #[inline(always)]
    pub fn peek_raw(&mut self) -> Result<Option<BufferGuard<'_>>, Error> {
        self.0.fetch(usize::MAX)?;
        Ok(self.0.front())
    }

    /// Whether [`peek`](Self::peek) would return `Ok(None)` and repost nothing. It is cheaper, for a
    /// queue that is polled often and is usually empty.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        let queue = &mut self.0.pool.queue;
        let is_empty = !queue.can_pop() && queue.device().check_cached_status().is_ok();
        is_empty && self.0.end == 0
    }

    /// Releases the oldest used buffer, to be reposted.
    #[inline(always)]
    pub fn release(&mut self) {
        self.0.release();
    }

    /// Takes a batch of up to `limit` used buffers, passes each to `accept` and releases it, and
    /// returns their count.
    ///
    /// It stops at a buffer for which `accept` returns `false`, or whose used length is invalid or
    /// shorter than the header. That buffer and the rest of the batch are left for
    /// [`peek`](Self::peek), and this returns 0 until they are released.
    #[inline(always)]
    pub fn reap_while(
        &mut self,
        limit: usize,
        mut accept: impl FnMut(BufferGuard<'_>) -> bool,
    ) -> Result<usize, Error> {
        let state = &mut *self.0;
        if state.next != state.end {
            return Ok(0);
        }
        let (config, domain) = (state.pool.config, state.pool.queue.domain());
        let (mut count, mut is_accepting) = (0, true);
        state.fetch_with(
            limit,
            #[inline(always)]
            |buffer, written| {
                is_accepting = is_accepting
                    && written.get().is_ok_and(|len| len >= config.header_len.into())
                    && accept(BufferGuard::pooled(buffer, &config, domain));
                count += usize::from(is_accepting);
            },
        )?;
        state.advance(count);
        Ok(count)
    }

    /// The next bytes of the stream formed by the used buffers' data. It is empty if there are none.
    pub fn fill_buf(&mut self) -> Result<&[u8], Error> {
        // The device chooses how many buffers are empty, so the loop needs a bound.
        for _ in 0..self.buffer_count() {
            self.0.fetch(usize::MAX)?;
            match self.peek()?.map(|buffer| buffer.len()) {
                Some(0) => self.release(),
                _ => break,
            }
        }
        Ok(self.0.unread_bytes())
    }

    /// Consumes `len` of the bytes that [`fill_buf`](Self::fill_buf) returned, at most all of them.
    pub fn consume(&mut self, len: usize) {
        match self.0.unread_bytes().len() {
            0 => {}
            unread_len if len < unread_len => self.0.consumed_len += len,
            _ => self.release(),
        }
    }

    /// As [`Queue::arm`](crate::Queue::arm).
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.0.next != self.0.end || {
            self.0.refill_on_idle();
            self.0.pool.queue.arm()
        }
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.0.pool.queue.disarm();
    }

    /// The number of buffers.
    #[inline]
    pub fn buffer_count(&self) -> u16 {
        self.0.pool.config.count
    }

    /// The length of each buffer, excluding the header.
    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.0.pool.config.len
    }

    /// The device that the queue belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.pool.queue.device()
    }
}

impl State {
    #[inline(always)]
    fn front(&mut self) -> Option<BufferGuard<'_>> {
        let (buffer, _) = self.batch.get_mut(self.next)?.as_mut()?;
        Some(self.pool.guard(buffer))
    }

    fn unread_bytes(&self) -> &[u8] {
        match self.batch.get(self.next) {
            Some(Some((buffer, _))) => buffer.get(self.consumed_len..).unwrap_or_default(),
            _ => &[],
        }
    }

    #[inline(always)]
    fn release(&mut self) {
        if self.next != self.end {
            self.consumed_len = 0;
            self.advance(1);
        }
    }

    /// Releases `count` buffers. Afterwards `batch` has an unread buffer or a free slot.
    #[inline(always)]
    fn advance(&mut self, count: usize) {
        self.next += count;
        if self.next == self.end && self.end >= self.refill_threshold {
            self.refill();
        }
    }

    /// Takes up to `limit` used buffers from the ring, unless there are unread ones.
    #[inline(always)]
    fn fetch(&mut self, limit: usize) -> Result<(), Error> {
        #[inline(never)]
        fn fetch(state: &mut State, limit: usize) -> Result<(), Error> {
            state.fetch_with(limit, |_, _| {})
        }
        if self.next == self.end { fetch(self, limit) } else { Ok(()) }
    }

    #[inline(always)]
    fn fetch_with(
        &mut self,
        limit: usize,
        mut visit: impl FnMut(&mut Buffer, Written),
    ) -> Result<(), Error> {
        let header_len = usize::from(self.pool.config.header_len);
        let mut slots = self.batch.get_mut(self.end..).unwrap_or_default().iter_mut();
        let count = self.pool.reap(
            limit.min(slots.len()),
            #[inline(always)]
            |mut buffer, written| {
                // A valid used length fits the buffer, and an invalid one leaves it empty.
                let _ = buffer.set_len(written.get().unwrap_or(0).saturating_sub(header_len));
                visit(&mut buffer, written);
                if let Some(slot) = slots.next() {
                    // The slot is empty, and forgetting its value saves a check.
                    mem::forget(slot.replace((buffer, written)));
                }
            },
        )?;
        self.end += count;
        if count != 0 {
            return Ok(());
        }
        self.refill_on_idle();
        self.pool.queue.device().check_cached_status()
    }

    /// The device may be waiting for buffers, so the caller must not wait while it holds some.
    fn refill_on_idle(&mut self) {
        if self.end != 0 {
            self.refill();
        }
    }

    /// Reposts the released buffers.
    #[inline(never)]
    fn refill(&mut self) {
        let len = self.pool.config.len;
        let slots = self.batch.get_mut(..self.end).unwrap_or_default().iter_mut();
        let take = |slot: &mut Option<(Buffer, Written)>| {
            let (mut buffer, _) = slot.take()?;
            // Every buffer of the pool has this capacity.
            let _ = buffer.set_len(len);
            Some(buffer)
        };
        // Only a broken queue fails. The buffers then stay in `batch`, and every later fetch reports the fault.
        let _ = self.pool.submit_all(slots, take, Direction::FromDevice);
        (self.next, self.end) = (0, 0);
        self.pool.queue.kick();
    }
}

impl Source for Receiver {
    #[inline]
    fn device(&self) -> &Device {
        self.device()
    }

    #[inline]
    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [self.0.pool.queue.index()]
    }

    #[inline]
    fn arm(&mut self) -> bool {
        self.arm()
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.0.pool).finish()
    }
}
