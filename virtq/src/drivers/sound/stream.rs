//! An open stream: its lifecycle, and its zero-copy calls.

use super::period::{Completion, Params, Slot, check_period_len};
use super::ring::PeriodRing;
use super::state::{State, Target};
use crate::device::Device;
use crate::dma::{Domain, PlatformBox};
use crate::wait::Shared;
use crate::wire::snd::Direction;
use crate::{Buffer, Error, Platform, RequestError, SoundError, SubmitError, Wait};

/// An open playback or capture stream, from [`Control::open`](super::Control::open).
///
/// The calls on slices copy through periods that the stream allocates; the [module](super) has an example.
/// The zero-copy calls pass the caller's own buffers, and return them in order:
///
/// ```
/// use virtq::sound::{Format, Params, Sound};
/// use virtq::{Buffer, Spin};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::SoundDevice::new());
/// # let mut sound = Sound::new(device.transport(), machine.platform())?;
///
/// let params = Params { format: Format::U8, rate: 8000, channels: 1, period_len: 80, period_count: 3 };
/// let mut speaker = sound.control.open(0, params, Spin)?;
/// for _ in 0..params.period_count {
///     speaker.submit(Buffer::new(sound.device().platform(), 80)?)?;
/// }
/// for level in 1..=10 {
///     let mut done = speaker.next_period(Spin)?;
///     done.result?;
///     done.buffer.fill(level);
///     speaker.submit(done.buffer)?;
///     speaker.kick();
/// }
/// speaker.drain(Spin)?;
/// assert_eq!(device.with(|host| host.take_played(0)).len(), 13 * 80);
/// # Ok::<(), virtq::Error>(())
/// ```
///
/// A call that needs a period to complete [starts](Self::start) the stream, so playback begins with every
/// period queued. Streams share a spin lock: an interrupt handler may use one only if the kernel masks that
/// interrupt around its other calls.
///
/// Dropping a stream stops and releases it, which discards the periods that have not been played. That takes
/// up to [`max_polls`](crate::Transport::max_polls). QEMU needs it, since it keeps periods across a reset.
#[derive(Debug)]
pub struct Stream {
    pub(super) shared: Shared<State>,
    pub(super) params: Params,
    pub(super) ring: PeriodRing,
    frame_len: u32,
    domain: Domain,
    /// The period that the calls on slices are filling or reading, and their offset in it.
    pub(super) partial: Option<Buffer>,
    pub(super) offset: usize,
}

/// Declares the blocking, `async` and polling forms of each call that takes the stream to a [`Target`].
macro_rules! transitions {
    ($($(#[$attribute:meta])* fn $blocking:ident / $asynchronous:ident / $polling:ident = $target:expr;)+) => {$(
        $(#[$attribute])*
        pub fn $blocking(&mut self, wait: impl Wait) -> Result<(), Error> {
            self.wait_for($target, wait)
        }

        #[doc = concat!("As [`", stringify!($blocking), "`](Self::", stringify!($blocking), "), on any executor.")]
        pub async fn $asynchronous(&mut self) -> Result<(), Error> {
            self.wait_for_async($target).await
        }

        #[doc = concat!("As [`", stringify!($blocking), "`](Self::", stringify!($blocking), "), without waiting.")]
        /// After `None`, call it again.
        pub fn $polling(&mut self) -> Result<Option<()>, Error> {
            self.poll($target)
        }
    )+};
}

impl Stream {
    pub(super) fn open(
        shared: &Shared<State>,
        state: &mut State,
        id: u32,
        params: Params,
    ) -> Result<Option<Self>, Error> {
        let Some(info) = state.query_stream(id)? else { return Ok(None) };
        let ((request, frame_len), direction) = (params.encode(id, &info)?, info.direction());
        let Some(()) = state.configure(request, direction, params.period_count)? else {
            return Ok(None);
        };
        let (platform, capacity) = (shared.device().platform(), params.period_count.into());
        let ring = PeriodRing::new(platform, capacity, id as u8, direction)?;
        state.get_stream(id)?.parked =
            Some(PlatformBox::slice(platform, capacity, |_| Slot::default())?);
        Ok(Some(Self {
            shared: shared.clone(),
            params,
            ring,
            frame_len,
            domain: platform.profile().domain(),
            partial: None,
            offset: 0,
        }))
    }

    /// The id that [`Event::Xrun`](super::Event::Xrun) names.
    pub fn id(&self) -> u32 {
        self.ring.stream.into()
    }

    /// The parameters that it was opened with.
    pub fn params(&self) -> Params {
        self.params
    }

    /// The number of periods that have been submitted and not yet returned.
    pub fn queued_count(&self) -> usize {
        self.ring.len
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    pub fn device(&self) -> &Device {
        self.shared.device()
    }

    transitions! {
        /// Starts or resumes the stream.
        #[doc(alias = "pcm_start")]
        fn start / start_async / try_start = Target::Running;

        /// Pauses the stream. The device may keep its periods until it resumes.
        #[doc(alias = "pcm_stop")]
        fn stop / stop_async / try_stop = Target::NotRunning;

        /// Stops the stream, makes the device complete every period without playing or filling the rest, and
        /// prepares the stream again. [`pop`](Self::pop) then returns their buffers.
        #[doc(alias = "pcm_release")]
        fn cancel / cancel_async / try_cancel = Target::Empty;
    }

    /// Queues one period. The device gets it at the next [`kick`](Self::kick), or the next call that waits.
    ///
    /// For playback, `buffer` holds whole frames: a period of them, or fewer at the end of the stream. For
    /// capture, its length is set to that of a period. It fails with [`Error::QueueFull`] if
    /// [`period_count`](Params::period_count) periods are queued.
    #[doc(alias = "pcm_xfer_nb")]
    #[inline(always)]
    pub fn submit(&mut self, mut buffer: Buffer) -> Result<(), SubmitError<Buffer>> {
        let is_usual = !self.ring.is_full()
            && buffer.len() == self.params.period_len as usize
            && buffer.span().belongs_to(self.domain);
        if !is_usual {
            buffer = self.check_period(buffer)?;
        }
        self.ring.push(buffer);
        Ok(())
    }

    #[cold]
    fn check_period(&self, mut buffer: Buffer) -> Result<Buffer, SubmitError<Buffer>> {
        let period_len = self.params.period_len;
        let checked = match self.ring.direction {
            _ if self.ring.is_full() => Err(Error::QueueFull),
            _ if !buffer.span().belongs_to(self.domain) => {
                Err(RequestError::PlatformMismatch.into())
            }
            // QEMU captures a whole period, whatever the buffer's length.
            Direction::Input => buffer.set_len(period_len as usize),
            Direction::Output => {
                check_period_len(buffer.len(), self.frame_len, period_len).map_err(Error::from)
            }
        };
        match checked {
            Ok(()) => Ok(buffer),
            Err(error) => Err(SubmitError { request: buffer, error }),
        }
    }

    /// Gives the device the periods that have been submitted, as one batch, and notifies it with no lock held.
    pub fn kick(&mut self) {
        let ring = &mut self.ring;
        let kick = self.shared.with(
            #[inline(always)]
            |state| {
                ring.flush(state);
                state.prepare_kick(ring.direction)
            },
        );
        kick.into_iter().for_each(|kick| self.shared.device().ring(kick));
    }

    /// Takes the oldest period, if the device has completed it. It does not start the stream.
    #[doc(alias = "pcm_xfer_ok")]
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<Completion>, Error> {
        let (direction, frame_len) = (self.ring.direction, self.frame_len);
        loop {
            if let Some((buffer, slot)) = self.ring.pop() {
                return Ok(Some(slot.decode(buffer, direction, frame_len)));
            } else if !self.collect()? {
                return Ok(None);
            }
        }
    }

    /// Returns whether the oldest period has completed. A broken queue is an error only if it has not.
    fn collect(&mut self) -> Result<bool, Error> {
        let result = self.shared.with(|state| self.ring.collect(state));
        if self.ring.can_pop() { Ok(true) } else { result.map(|()| false) }
    }

    /// As [`pop`](Self::pop), but kicks and starts the stream if the period has not completed.
    pub fn try_next_period(&mut self) -> Result<Option<Completion>, Error> {
        if self.ring.len == 0 {
            return Err(SoundError::NoPeriod.into());
        }
        match self.pop()? {
            None if self.poll(self.period_target())?.is_some() => self.pop(),
            done => Ok(done),
        }
    }

    /// Waits for the oldest period. It fails with [`SoundError::NoPeriod`] if none is queued.
    pub fn next_period(&mut self, wait: impl Wait) -> Result<Completion, Error> {
        self.block_on(wait, Self::try_next_period)
    }

    /// As [`next_period`](Self::next_period), on any executor.
    pub async fn next_period_async(&mut self) -> Result<Completion, Error> {
        self.await_on(Self::try_next_period).await
    }

    fn period_target(&self) -> Target {
        Target::Period(self.ring.head)
    }

    fn poll(&mut self, target: Target) -> Result<Option<()>, Error> {
        let (shared, attempt) = self.begin_transition(target);
        shared.with(attempt)
    }

    fn wait_for(&mut self, target: Target, wait: impl Wait) -> Result<(), Error> {
        let (shared, attempt) = self.begin_transition(target);
        shared.block_on(wait, attempt)
    }

    async fn wait_for_async(&mut self, target: Target) -> Result<(), Error> {
        let channel = self.ring.stream.into();
        let (shared, attempt) = self.begin_transition(target);
        shared.await_on(channel, attempt).await
    }

    /// Returns the shared state, and the attempt on it that reaches `target`.
    fn begin_transition(
        &mut self,
        target: Target,
    ) -> (&Shared<State>, impl FnMut(&mut State) -> Result<Option<()>, Error>) {
        if target == Target::Empty && self.ring.direction == Direction::Output {
            self.offset = 0;
        }
        let ring = &mut self.ring;
        (&self.shared, move |state: &mut State| ring.advance(state, target))
    }

    /// Repeats `attempt`, which copies with no lock held, each time that the oldest period has completed.
    pub(super) fn block_on<T>(
        &mut self,
        mut wait: impl Wait,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        loop {
            if let Some(value) = attempt(self)? {
                return Ok(value);
            }
            if !self.ring.can_pop() {
                self.wait_for(self.period_target(), &mut wait)?;
            }
            crate::wait::check_deadline(&mut wait)?;
        }
    }

    /// As `block_on`, on any executor.
    pub(super) async fn await_on<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        loop {
            if let Some(value) = attempt(self)? {
                return Ok(value);
            }
            if !self.ring.can_pop() {
                self.wait_for_async(self.period_target()).await?;
            }
            crate::wait::yield_now().await;
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The first error may be that of a request from an earlier call.
        let mut error_count = 0;
        self.shared.device().poll_until(&mut || {
            let result = self.shared.with(|state| state.poll_release(self.id()));
            error_count += u32::from(result.is_err());
            result == Ok(Some(())) || error_count == 2
        });
        // The buffers are freed with no lock held.
        drop(self.shared.with(|state| state.get_stream(self.id()).ok()?.parked.take()));
    }
}
