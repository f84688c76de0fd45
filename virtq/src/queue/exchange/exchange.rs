//! The exchange's public methods.

use core::fmt;
use core::marker::PhantomData;

use spin::mutex::SpinMutex;

use super::blocking;
use super::direct::{self, DirectRequest};
use super::entries::Entries;
use super::pipeline::Pipeline;
use super::pipeline_async::{AsyncPipeline, SharedExchange};
use super::polled::Polled;
use super::state::{AllocateEntries, CallList, ExchangeState};
use crate::device::{Device, Kick, Setup};
use crate::dma::PlatformBox;
use crate::mem::{AtomicAccess, MemoryAccess, header_block_len};
use crate::queue::ring::{Completion, Request, Written};
use crate::wait::{Source, Wait, WaitQueue};
use crate::wire::{QueueIndex, QueueSize};
use crate::{Error, SubmitError};

/// A [`Queue`](crate::Queue) for request and response, in three styles that mix freely:
///
/// | style | calls |
/// |---|---|
/// | Polling | [`submit`](Self::submit), [`kick`](Self::kick), [`pop`](Self::pop) and their batch forms |
/// | Blocking | [`call`](Self::call) |
/// | `async`, from any number of tasks | [`call_async`](Self::call_async) |
///
/// A call waits its turn if the queue is full. One that times out or is cancelled leaves its request
/// with the device; the request is dropped once it completes, and its response reaches no one else. Later
/// requests are ordered after it as their [`Access`](crate::queue::Access) requires.
///
/// ```
/// use virtq::device::{Needs, Setup};
/// use virtq::queue::{Exchange, Readable, Writable};
/// use virtq::{Buffer, DeviceType, Features, Options, Spin, wire::QueueIndex};
/// # let machine = virtq_emu::Machine::new();
/// # let emulated = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let (transport, platform) = (emulated.transport(), machine.platform());
/// # let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
///
/// let mut setup = Setup::new(transport, platform.clone(), needs, Options::new())?;
/// let mut exchange = Exchange::new(&mut setup, QueueIndex(0))?;
/// setup.finish()?;
///
/// let request = (Readable(Buffer::new(&platform, 16)?), Writable(Buffer::new(&platform, 513)?));
/// let done = exchange.call(request, Spin)?;
/// assert_eq!(done.written.get()?, 513);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Exchange<R, M: MemoryAccess = AtomicAccess> {
    /// It is boxed, so that a driver is small enough to move around a kernel's stack.
    shared: PlatformBox<SharedExchange<M>>,
    index: QueueIndex,
    size: QueueSize,
    /// The table was made for `R`s, which tasks on any thread move in and out.
    requests: PhantomData<SpinMutex<R>>,
}

/// A call that ended with no response.
pub struct CallError<R> {
    /// The request, unless it was given to the device.
    pub request: Option<R>,
    /// The reason.
    pub error: Error,
}

#[inline(never)]
fn new_shared<M: MemoryAccess>(
    setup: &mut Setup,
    index: QueueIndex,
    header_stride: usize,
    allocate: AllocateEntries,
) -> Result<PlatformBox<SharedExchange<M>>, Error> {
    let shared = PlatformBox::new_uninit(setup.device().platform())?;
    let state = SpinMutex::new(ExchangeState::new(setup, index, header_stride, allocate)?);
    let (device, (submitters, pollers)) =
        (setup.device().clone(), <(WaitQueue, WaitQueue)>::default());
    Ok(shared.write(SharedExchange { state, submitters, pollers, device }))
}

impl<R: Request> Exchange<R> {
    /// Makes the device's queue number `index`, as [`Queue::new`](crate::Queue::new) does.
    #[inline]
    pub fn new(setup: &mut Setup, index: QueueIndex) -> Result<Self, Error> {
        Self::with_memory_access(setup, index)
    }
}

impl<R: Request, M: MemoryAccess> Exchange<R, M> {
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_memory_access(setup: &mut Setup, index: QueueIndex) -> Result<Self, Error> {
        let header_stride = const { header_block_len(R::HEADER_LEN) };
        let mut shared = new_shared(setup, index, header_stride, Entries::allocate::<R>)?;
        Ok(Self {
            index,
            size: shared.state.get_mut().queue.shape.depth,
            shared,
            requests: PhantomData,
        })
    }

    /// Sends a request and waits for its response.
    #[inline]
    pub fn call(&mut self, request: R, wait: impl Wait) -> Result<Completion<R>, CallError<R>> {
        self.call_in_place(request, wait)
    }

    /// As [`call`](Self::call), for a request of any type that a [`pipeline`](Self::pipeline) accepts.
    #[inline(always)]
    pub fn call_as<T: Request + Send>(
        &mut self,
        request: T,
        wait: impl Wait,
    ) -> Result<Completion<T>, CallError<T>> {
        self.call_in_place(request, wait)
    }

    /// The exchange may keep the request, so `T` is `R` or is `Send`.
    #[inline(always)]
    fn call_in_place<T: Request>(
        &mut self,
        request: T,
        mut wait: impl Wait,
    ) -> Result<Completion<T>, CallError<T>> {
        let mut slot = Some(request);
        match (blocking::call::<T, R, M>(self.state(), &mut slot, &mut wait), slot) {
            (Ok(written), Some(request)) => Ok(Completion { request, written }),
            (result, request) => {
                Err(CallError { request, error: result.err().unwrap_or(Error::NoReply) })
            }
        }
    }

    /// Sends a request and waits for its response, on any executor. The kernel's interrupt handler must
    /// call [`Interrupts`](crate::Interrupts). Dropping the future cancels the call.
    ///
    /// The interrupt wakes one caller, which wakes the others. So, as with an `async` mutex, a future that
    /// has been woken must be polled or dropped.
    pub async fn call_async(&self, request: R) -> Result<Completion<R>, CallError<R>> {
        let (mut pipeline, mut request) =
            (AsyncPipeline::<R, R, M>::new(&self.shared, CallList::new()), Some(request));
        let finished = match pipeline.start_from(&mut request, |_| Err(Error::QueueFull)).await {
            Ok(_) => pipeline.finish().await,
            Err(error) => Err(error),
        };
        finished
            .and_then(|done| done.ok_or(Error::NoReply))
            .map_err(|error| CallError { request, error })
    }

    /// Sends as much of a slice as fits one request, with no copy, and waits for the response. It returns
    /// the number of bytes that the request carried.
    ///
    /// `None` means that nothing was sent, and the caller should copy: `wait` has a deadline, or the
    /// platform does not [translate](crate::Platform::translate) the slice. The headers must fit the
    /// [space](Request::HEADER_LEN) that `R` reserves.
    ///
    /// The call returns, or unwinds, only once the request has completed or the device has confirmed a
    /// reset. So after an error it may reset the device.
    ///
    /// ```
    /// use virtq::dma::{DirectSlice, SegmentLimits};
    /// use virtq::queue::{DirectRequest, Exchange, Header, Status, Writable};
    /// use virtq::wire::{QueueIndex, blk};
    /// # use virtq::device::{Needs, Setup};
    /// # use virtq::{DeviceType, Features, Options, Spin};
    /// # let machine = virtq_emu::Machine::new();
    /// # let disk = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(4096));
    /// # let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
    /// # let mut setup = Setup::new(disk.transport(), machine.platform(), needs, Options::new())?;
    ///
    /// let mut requests: Exchange<(Header<blk::Header>, Writable, Status)> = Exchange::new(&mut setup, QueueIndex(0))?;
    /// setup.finish()?;
    ///
    /// let mut sector = [0; 512];
    /// let request = DirectRequest {
    ///     before: &mut Header(blk::Header::default()),
    ///     data: DirectSlice::writable(&mut sector),
    ///     after: &mut Status,
    ///     limits: SegmentLimits { max_segments: 1, max_segment_len: u32::MAX, block_size: 512, min_len: 0 },
    /// };
    /// // An emulated machine's devices cannot reach this stack.
    /// assert_eq!(requests.call_direct(request, Spin)?, None);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    #[inline(always)]
    pub fn call_direct(
        &mut self,
        request: DirectRequest<'_, impl Request, impl Request>,
        wait: impl Wait,
    ) -> Result<Option<(usize, Written)>, Error> {
        let SharedExchange { state, device, .. } = &mut *self.shared;
        direct::call(state.get_mut(), device.platform(), request, wait)
    }

    /// Starts a sequence of blocking calls, several of which can be in flight.
    ///
    /// Their type need not be `R`. It may be any of up to 32 bytes or the size of `R`, whose headers fit the
    /// [space](Request::HEADER_LEN) that `R` reserves.
    #[inline(always)]
    pub fn pipeline<T: Request + Send>(&mut self) -> Pipeline<'_, T, R, M> {
        Pipeline::new(self.state(), CallList::new())
    }

    /// As [`pipeline`](Self::pipeline), for `async` calls.
    pub fn pipeline_async<T: Request + Send>(&self) -> AsyncPipeline<'_, T, R, M> {
        AsyncPipeline::new(&self.shared, CallList::new())
    }

    /// As [`Queue::submit`](crate::Queue::submit).
    #[inline(always)]
    pub fn submit(&mut self, request: R) -> Result<(), SubmitError<R>> {
        self.polled().submit(request)
    }

    /// As [`submit`](Self::submit), but a request that finds no free descriptors waits in a backlog, which
    /// [`pop`](Self::pop) and [`reap`](Self::reap) submit. It suits the next part of a request that has just
    /// been reaped, for which the backlog always has space. It is not ordered after abandoned writes, since that
    /// request was when it was submitted. An interrupt handler may call it.
    pub fn submit_or_queue(&mut self, request: R) -> Result<(), SubmitError<R>> {
        self.polled().submit_checked(request, true)
    }

    /// As [`Queue::submit_all`](crate::Queue::submit_all).
    #[inline(always)]
    pub fn submit_all(
        &mut self,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, SubmitError<R>> {
        self.polled().submit_all(requests)
    }

    /// As [`Queue::kick`](crate::Queue::kick).
    #[inline]
    pub fn kick(&mut self) {
        self.state().queue.kick();
    }

    /// As [`Queue::prepare_kick`](crate::Queue::prepare_kick).
    #[inline]
    pub fn prepare_kick(&mut self) -> Option<Kick> {
        self.state().queue.prepare_kick()
    }

    /// Takes the next completion of a request from [`submit`](Self::submit), if there is one.
    ///
    /// It takes no lock, and neither allocates nor frees, so an interrupt handler may call it. An abandoned request
    /// that it finds is dropped by the next `submit`, or by the next call that waits.
    #[inline(always)]
    pub fn pop(&mut self) -> Result<Option<Completion<R>>, Error> {
        self.polled().pop()
    }

    /// As [`Queue::reap`](crate::Queue::reap), for the requests from [`submit`](Self::submit).
    #[inline(always)]
    pub fn reap(&mut self, limit: usize, each: impl FnMut(Completion<R>)) -> Result<usize, Error> {
        self.polled().reap(limit, each)
    }

    /// As [`Queue::arm`](crate::Queue::arm).
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.polled().arm()
    }

    /// As [`Queue::disarm`](crate::Queue::disarm).
    pub fn disarm(&mut self) {
        self.state().queue.disarm();
    }

    /// As [`Queue::close`](crate::Queue::close), for the requests from [`submit`](Self::submit).
    pub fn close(mut self, each: impl FnMut(R)) -> Result<(), Error> {
        // SAFETY: the exchange is dropped next.
        unsafe { self.polled().close(each) }
    }

    /// As [`Queue::size`](crate::Queue::size).
    #[inline]
    pub fn size(&self) -> QueueSize {
        self.size
    }

    /// The device that the queue belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    #[inline(always)]
    fn polled(&mut self) -> Polled<'_, R, M> {
        // SAFETY: the constructor made the table for `R`s.
        unsafe { Polled::new(self.state()) }
    }

    #[inline(always)]
    fn state(&mut self) -> &mut ExchangeState<M> {
        self.shared.state.get_mut()
    }
}

impl<R: Request, M: MemoryAccess> Source for Exchange<R, M> {
    fn device(&self) -> &Device {
        self.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [self.index]
    }

    fn arm(&mut self) -> bool {
        self.arm()
    }
}

impl<R, M: MemoryAccess> fmt::Debug for Exchange<R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange")
            .field("index", &self.index)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

impl<R> From<CallError<R>> for Error {
    fn from(failure: CallError<R>) -> Self {
        failure.error
    }
}

impl<R> fmt::Debug for CallError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallError").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<R> fmt::Display for CallError<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<R> core::error::Error for CallError<R> {}
