//! A queue of reusable buffers for the device to read.

use core::{fmt, mem};

use super::pool::{BufferGuard, BufferPoolConfig, PoolQueue};
use crate::device::{Device, Setup};
use crate::dma::{Direction, PlatformBox};
use crate::wait::Source;
use crate::wire::QueueIndex;
use crate::{Buffer, Error, RequestError};

/// A transmit queue that recycles its buffers.
///
/// [`push`](Self::push) fills one, and [`kick`](Self::kick) submits the filled ones as a batch. Used
/// lengths are ignored.
///
/// Dropping it submits what was pushed, and waits a bounded time for the device to read everything.
/// The device's other queues keep running.
///
/// ```
/// use virtq::device::{Needs, Setup};
/// use virtq::queue::{BufferPoolConfig, Transmitter};
/// use virtq::{DeviceType, Features, Options, Spin, wait, wire::QueueIndex};
/// # let machine = virtq_emu::Machine::new();
/// # let emulated = machine.attach_mmio(virtq_emu::NetDevice::new());
/// # let (transport, platform) = (emulated.transport(), machine.platform());
/// # let needs = Needs { device_type: DeviceType::NETWORK, features: Features::empty(), queues: 2 };
///
/// let mut setup = Setup::new(transport, platform, needs, Options::new())?;
/// let mut sender = Transmitter::new(&mut setup, QueueIndex(1), BufferPoolConfig::new(8, 1514).header(12))?;
/// setup.finish()?;
///
/// wait::block_on(&mut sender, Spin, |sender| sender.push(|frame| frame.set_len(60)))?;
/// wait::block_on(&mut sender, Spin, |sender| Ok(sender.is_drained()?.then_some(())))?;
/// # assert_eq!(emulated.with(|net| net.take_sent()), [[0; 60]]);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Transmitter(PlatformBox<State>);

struct State {
    pool: PoolQueue,
    /// A stack: `..free_count` are free, and `free_count..held_count` are pushed, the oldest last.
    buffers: PlatformBox<[Option<Buffer>]>,
    free_count: usize,
    held_count: usize,
}

impl Transmitter {
    /// Creates the device's queue `index`, and its buffers.
    pub fn new(
        setup: &mut Setup,
        index: QueueIndex,
        config: BufferPoolConfig,
    ) -> Result<Self, Error> {
        let pool = PoolQueue::new(setup, index, config)?;
        let buffers = pool.allocate_buffers()?;
        let state = State { pool, free_count: buffers.len(), held_count: buffers.len(), buffers };
        PlatformBox::new(setup.device().platform(), state).map(Self)
    }

    /// Whether a buffer is free. If none is, it first kicks and reclaims used buffers.
    #[inline(always)]
    pub fn can_send(&mut self) -> Result<bool, Error> {
        if self.is_full() {
            self.reclaim()?;
        }
        Ok(!self.is_full())
    }

    /// Passes a free buffer to `fill`, and adds it to the next batch unless `fill` fails. `None`
    /// means that no buffer is free.
    ///
    /// The buffer has the pool's buffer length, and its previous contents. `fill` may leave it empty
    /// only if a header shares its descriptor.
    #[inline(always)]
    pub fn push<T>(
        &mut self,
        fill: impl FnOnce(&mut BufferGuard<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.can_send()?;
        let state = &mut *self.0;
        let top = state.free_count.wrapping_sub(1);
        let Some(Some(buffer)) = state.buffers.get_mut(top) else { return Ok(None) };
        buffer.set_len(state.pool.config.len)?;
        let value = fill(&mut state.pool.guard(buffer))?;
        if buffer.is_empty() && state.pool.requires_data() {
            return Err(RequestError::Empty.into());
        }
        state.free_count = top;
        Ok(Some(value))
    }

    /// As [`push`](Self::push) and then [`kick`](Self::kick).
    #[inline(always)]
    pub fn try_send<T>(
        &mut self,
        fill: impl FnOnce(&mut BufferGuard<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let value = self.push(fill)?;
        self.kick().map(|()| value)
    }

    /// Submits the pushed buffers as one batch, and notifies the device. It fails if the device is
    /// known to have stopped.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn kick(&mut self) -> Result<(), Error> {
        let state = &mut *self.0;
        match state.buffers.get_mut(state.free_count..state.held_count) {
            // One buffer needs no loop.
            Some([slot]) if cfg!(not(optimize_for_size)) => {
                state.held_count = state.free_count;
                state.pool.submit_all([slot].into_iter(), Option::take, Direction::ToDevice)?;
            }
            Some([_, ..]) => state.submit_pushed()?,
            _ => return state.pool.queue.device().check_cached_status(),
        }
        state.pool.queue.kick();
        state.pool.queue.device().check_cached_status()
    }

    /// Kicks, and frees every buffer that the device has used.
    pub fn reclaim(&mut self) -> Result<(), Error> {
        self.kick()?;
        let state = &mut *self.0;
        let mut slots = state.buffers.get_mut(state.held_count..).unwrap_or_default().iter_mut();
        state.held_count += state.pool.reap(slots.len(), |buffer, _| {
            if let Some(slot) = slots.next() {
                // The slot is empty, and forgetting its value saves a check.
                mem::forget(slot.replace(buffer));
            }
        })?;
        state.free_count = state.held_count;
        Ok(())
    }

    /// Kicks, and returns whether the device has used every buffer that was pushed.
    pub fn is_drained(&mut self) -> Result<bool, Error> {
        self.reclaim().map(|()| self.in_flight() == 0)
    }

    /// Whether every buffer is pushed or in flight. It does not read the ring.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.free_count == 0
    }

    /// The number of buffers that have been submitted and not [reclaimed](Self::reclaim).
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.0.pool.queue.in_flight()
    }

    /// The length of each buffer, excluding the header.
    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.0.pool.config.len
    }

    /// As [`Queue::arm`](crate::Queue::arm).
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.0.pool.queue.arm()
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.0.pool.queue.disarm();
    }

    /// The device that the queue belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.pool.queue.device()
    }
}

impl State {
    #[inline(never)]
    fn submit_pushed(&mut self) -> Result<(), Error> {
        let pushed = self.free_count..mem::replace(&mut self.held_count, self.free_count);
        let slots = self.buffers.get_mut(pushed).unwrap_or_default().iter_mut().rev();
        self.pool.submit_all(slots, Option::take, Direction::ToDevice)
    }
}

impl Drop for Transmitter {
    fn drop(&mut self) {
        // The queue's own drop waits for the device. An error means that it has stopped.
        let _ = self.kick();
    }
}

impl Source for Transmitter {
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

impl fmt::Debug for Transmitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transmitter").field(&self.0.pool).finish()
    }
}
