//! Waiting on driver state that several handles share.

use core::future::poll_fn;
use core::pin::pin;
use core::task::Poll;
use core::{fmt, mem};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::WaitQueue;
use super::source::{self, Source};
use super::strategy::Wait;
use crate::Error;
use crate::device::Device;
use crate::dma::{PlatformArc, PlatformBox};
use crate::wire::QueueIndex;

/// The state in a [`Shared`]: queues whose completions any caller may reap for any other.
pub trait SharedState {
    /// Arms each queue on which a caller may be waiting, and returns whether one has completions
    /// already. It must not disarm any.
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    fn arm(&mut self) -> bool;

    /// Disarms every queue.
    fn disarm(&mut self);

    /// Takes the index of a channel whose condition may have changed, if there is one.
    fn take_wakeup(&mut self) -> Option<usize>;
}

/// A cloneable handle to locked driver state, on which any number of tasks and cores can wait.
///
/// A task waits on a numbered *channel*, such as one for each socket. An interrupt wakes one task,
/// which reaps for all, and the state [names](SharedState::take_wakeup) the channels to wake. So, as
/// with an `async` mutex, a future that has been woken must be polled or dropped. Wakers are cloned,
/// called and dropped outside the lock, which is a spin lock that an interrupt handler must not take.
///
/// The driver must decline [`EVENT_IDX`](crate::Features::EVENT_IDX). Only an interrupt ends a
/// [`Halt`](super::Halt), and a caller that reaps a sleeper's completion and then moves the event index
/// can cancel that interrupt. Without the feature, every completion interrupts until the last sleeper
/// has left.
///
/// ```
/// use virtq::device::{Needs, Setup};
/// use virtq::queue::{BufferPoolConfig, Receiver};
/// use virtq::wait::{Shared, SharedState};
/// use virtq::{DeviceType, Features, Options, Spin, wire::QueueIndex};
/// # let machine = virtq_emu::Machine::new();
/// # let emulated = machine.attach_mmio(virtq_emu::RngDevice::seeded(1));
/// # let (transport, platform) = (emulated.transport(), machine.platform());
///
/// /// All tasks use channel 0, so they are served in order and need no other wake-up.
/// struct Entropy(Receiver);
///
/// impl SharedState for Entropy {
///     fn arm(&mut self) -> bool { self.0.arm() }
///     fn disarm(&mut self) { self.0.disarm() }
///     fn take_wakeup(&mut self) -> Option<usize> { None }
/// }
///
/// let needs = Needs { device_type: DeviceType::ENTROPY, features: Features::empty(), queues: 1 };
/// let mut setup = Setup::new(transport, platform, needs, Options::new().without(Features::EVENT_IDX))?;
/// let state = Entropy(Receiver::new(&mut setup, QueueIndex(0), BufferPoolConfig::new(4, 64))?);
/// let shared = Shared::new(&setup.finish()?, &[QueueIndex(0)], 1, state)?;
/// shared.with(|state| state.0.kick());
///
/// let read_byte = |state: &mut Entropy| {
///     let byte = state.0.fill_buf()?.first().copied();
///     Ok(byte.inspect(|_| state.0.consume(1)))
/// };
/// shared.block_on(Spin, read_byte)?;
/// pollster::block_on(shared.clone().await_on(0, read_byte))?;
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Shared<S>(PlatformArc<Inner<S>>);

struct Inner<S> {
    locked: SpinMutex<Locked<S>>,
    device: Device,
    queues: PlatformBox<[QueueIndex]>,
    channels: PlatformBox<[WaitQueue]>,
    /// The tasks that have registered for the queues' interrupts. The registration is the first's.
    interrupt_waiters: WaitQueue,
}

struct Locked<S> {
    state: S,
    task_count: usize,
    /// The number of blocking callers that only an interrupt wakes.
    sleeper_count: usize,
}

impl<S: SharedState> Shared<S> {
    /// Moves `state`, which owns `queues` of `device`, into private memory.
    #[inline(never)]
    pub fn new(
        device: &Device,
        queues: &[QueueIndex],
        channel_count: usize,
        state: S,
    ) -> Result<Self, Error> {
        let platform = device.platform();
        let inner = Inner {
            device: device.clone(),
            queues: PlatformBox::slice(platform, queues.len(), |index| queues[index])?,
            channels: PlatformBox::slice(platform, channel_count, |_| WaitQueue::default())?,
            interrupt_waiters: WaitQueue::default(),
            locked: SpinMutex::new(Locked { state, task_count: 0, sleeper_count: 0 }),
        };
        PlatformArc::new(platform, inner).map(Self)
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Calls `action` under the lock, and then wakes the channels that the state names. `action` must
    /// not use another handle to this state.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut S) -> T) -> T {
        self.with_locked(
            #[inline(always)]
            |locked| action(&mut locked.state),
        )
    }

    /// As [`block_on`](super::block_on). The lock is released between attempts.
    pub fn block_on<T>(
        &self,
        wait: impl Wait,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let sleeps = wait.sleeps();
        source::block_on(&mut Caller::new(self, false), wait, |caller| {
            self.with_locked(|locked| {
                let result = attempt(&mut locked.state);
                // Arming before the unlock leaves no time for another caller to reap unannounced.
                if sleeps && matches!(result, Ok(None)) {
                    caller.join(locked);
                    caller.has_completions = locked.state.arm();
                }
                result
            })
        })
    }

    /// As [`await_on`](super::await_on). Tasks on one `channel` make their attempts in FIFO order.
    ///
    /// # Panics
    ///
    /// If `channel` is not below the `channel_count` given to [`new`](Self::new).
    pub async fn await_on<T>(
        &self,
        channel: usize,
        mut attempt: impl FnMut(&mut S) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        let (channel, mut caller) = (&self.0.channels[channel], Caller::new(self, true));
        let value = self.with_locked(|locked| {
            let is_next = locked.task_count == 0 || channel.is_empty();
            let result = if is_next { attempt(&mut locked.state) } else { Ok(None) };
            if matches!(result, Ok(None)) {
                caller.join(locked);
            }
            result
        })?;
        if let Some(value) = value {
            return Ok(value);
        }
        let channel_waiter = pin!(channel.waiter());
        let interrupt_waiter = pin!(self.0.interrupt_waiters.waiter());
        poll_fn(|context| {
            if !channel_waiter.as_ref().enqueue(context.waker()) {
                return Poll::Pending;
            }
            let mut has_registered = false;
            let poll = source::poll(&mut caller, context, |_| {
                let result = self.with(&mut attempt);
                if matches!(result, Ok(None)) {
                    interrupt_waiter.as_ref().promote(context.waker());
                    has_registered = true;
                }
                result
            });
            // This registration may have replaced that of a task which was promoted in the meantime.
            if has_registered && !interrupt_waiter.is_first() {
                self.0.interrupt_waiters.wake_one();
            }
            poll
        })
        .await
    }

    fn disarm(&self, locked: &mut Locked<S>) {
        if !self.device().keeps_interrupts_enabled() {
            locked.state.disarm();
        }
    }

    #[inline(always)]
    fn with_locked<T>(&self, action: impl FnOnce(&mut Locked<S>) -> T) -> T {
        let mut locked = self.0.locked.lock();
        let value = action(&mut locked);
        if locked.task_count != 0 {
            self.unlock_and_wake(locked);
        }
        value
    }

    #[inline(never)]
    fn unlock_and_wake<'a>(&'a self, mut locked: SpinMutexGuard<'a, Locked<S>>) {
        while let Some(channel) = locked.state.take_wakeup() {
            drop(locked);
            self.0.channels.get(channel).into_iter().for_each(WaitQueue::wake_one);
            locked = self.0.locked.lock();
        }
    }
}

/// One call that may wait. The queues stay armed while any is counted.
struct Caller<'a, S: SharedState> {
    shared: &'a Shared<S>,
    is_task: bool,
    is_counted: bool,
    /// A sleeper's last attempt found completions that may have raised no interrupt.
    has_completions: bool,
}

impl<'a, S: SharedState> Caller<'a, S> {
    fn new(shared: &'a Shared<S>, is_task: bool) -> Self {
        Self { shared, is_task, is_counted: false, has_completions: false }
    }

    fn join(&mut self, locked: &mut Locked<S>) {
        if !mem::replace(&mut self.is_counted, true) {
            *self.counter(locked) += 1;
        }
    }

    fn counter<'b>(&self, locked: &'b mut Locked<S>) -> &'b mut usize {
        if self.is_task { &mut locked.task_count } else { &mut locked.sleeper_count }
    }
}

impl<S: SharedState> Source for Caller<'_, S> {
    fn device(&self) -> &Device {
        self.shared.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        self.shared.0.queues.iter().copied()
    }

    fn arm(&mut self) -> bool {
        self.has_completions
            || self.shared.with_locked(|locked| {
                // This stops interrupts from queues on which no task waits any more.
                if locked.sleeper_count == 0 {
                    self.shared.disarm(locked);
                }
                locked.state.arm()
            })
    }
}

impl<S: SharedState> Drop for Caller<'_, S> {
    #[inline]
    fn drop(&mut self) {
        if self.is_counted {
            self.shared.with_locked(|locked| {
                *self.counter(locked) -= 1;
                if locked.task_count == 0 && locked.sleeper_count == 0 {
                    self.shared.disarm(locked);
                }
            });
        }
    }
}

impl<S> Clone for Shared<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Shared<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.device.fmt(f)
    }
}
