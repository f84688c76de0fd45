//! The typed queue, which owns its requests while the device holds them.

use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::descriptors::Id;
use super::raw::RawQueue;
use super::request::{Completion, Request, sync_for_cpu};
use super::state::Reaped;
use crate::device::{Device, Kick, Setup};
use crate::dma::{Domain, ErasedSlice, PlatformBox};
use crate::mem::{AtomicAccess, MemoryAccess, header_block_len};
use crate::wait::Source;
use crate::wire::{Features, QueueAreas, QueueIndex, QueueSize};
use crate::{Error, SubmitError};

/// A virtqueue of `R`s, in whichever ring format was negotiated.
///
/// Submitting moves a request in, and completion returns it, so no buffer can be accessed or freed while
/// the device holds it. Nothing that the device writes is trusted: an invalid completion breaks the
/// queue, with an error that persists until the device is reset.
///
/// Dropping a queue that sends data first waits for its requests, for as long as the device makes
/// progress. The device is then reset if this is its last queue, or if it still holds requests and the
/// queue has no [deferred free](Self::set_deferred_free). Memory that the device never releases is leaked.
///
/// ```
/// use virtq::device::{Needs, Setup};
/// use virtq::queue::{Readable, Writable};
/// use virtq::wire::QueueIndex;
/// use virtq::{Buffer, DeviceType, Features, Options, Queue, Spin, wait};
/// # let machine = virtq_emu::Machine::new();
/// # let emulated = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let (transport, platform) = (emulated.transport(), machine.platform());
///
/// let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
/// let mut setup = Setup::new(transport, platform, needs, Options::new())?;
/// let mut queue = Queue::new(&mut setup, QueueIndex(0))?;
/// let device = setup.finish()?;
///
/// // A header of zeroes reads sector 0. The response is its data and a status byte.
/// let header = Buffer::new(device.platform(), 16)?;
/// let response = Buffer::new(device.platform(), 512 + 1)?;
/// queue.submit((Readable(header), Writable(response)))?;
/// queue.kick();
/// let done = wait::block_on(&mut queue, Spin, Queue::pop)?;
/// assert_eq!(done.written.get()?, 513);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Queue<R, M: MemoryAccess = AtomicAccess> {
    raw: PlatformBox<RawQueue<M>>,
    requests: Requests<R>,
}

/// A view of the array that holds the request of each id. `RawQueue` owns the array, with its type
/// erased, and frees it when the device has released the requests.
///
/// It is invariant in `R`, since the array is dropped as the type that it was made for:
///
/// ```compile_fail
/// use virtq::queue::{Queue, Readable, Tagged};
///
/// type CallbackQueue<F> = Queue<Tagged<Readable, F>>;
///
/// fn to_supertype(queue: CallbackQueue<fn(&u8)>) -> CallbackQueue<fn(&'static u8)> {
///     queue
/// }
/// ```
struct Requests<R>(NonNull<Option<R>>, PhantomData<*mut R>);

// SAFETY: the view moves with the queue that owns the requests.
unsafe impl<R: Send> Send for Requests<R> {}

impl<R: Request> Requests<R> {
    #[inline(always)]
    fn view(&self) -> Self {
        Self(self.0, PhantomData)
    }

    #[inline(always)]
    fn store(&self, id: Id, request: R) {
        // SAFETY: an `Id` is in bounds, and a free id has no request to drop.
        unsafe { self.0.add(id.get()).write(Some(request)) }
    }

    /// Takes a request that the device has released, and makes its response visible.
    ///
    /// # Safety
    ///
    /// `index` is below the queue's depth, and the array has not been freed.
    #[inline(always)]
    unsafe fn take(&self, index: usize, domain: Domain) -> Option<R> {
        // SAFETY: the caller's guarantee.
        let slot = unsafe { self.0.add(index).as_mut() };
        sync_for_cpu(slot.as_mut()?, domain);
        slot.take()
    }
}

impl<R: Request> Queue<R> {
    /// Makes the device's queue number `index`, as large as the [`Options`](crate::Options) and the
    /// device allow.
    #[inline]
    pub fn new(setup: &mut Setup, index: QueueIndex) -> Result<Self, Error> {
        Self::with_memory_access(setup, index)
    }
}

impl<R: Request, M: MemoryAccess> Queue<R, M> {
    /// As [`Queue::new`], with every ring access going through `M`: for model checkers and audits.
    #[doc(hidden)]
    #[inline(always)]
    pub fn with_memory_access(setup: &mut Setup, index: QueueIndex) -> Result<Self, Error> {
        let mut first = NonNull::dangling();
        let header_stride = const { header_block_len(R::HEADER_LEN) };
        let raw = RawQueue::new(setup, index, header_stride, &mut |device, depth| {
            let requests = PlatformBox::slice(device.platform(), depth, |_| None::<R>)?;
            first = requests.as_ptr().cast();
            // SAFETY: the array leaves the queue's thread only after `set_deferred_free`.
            Ok(unsafe { ErasedSlice::new(requests) })
        })?;
        Ok(Self { raw, requests: Requests(first, PhantomData) })
    }

    /// Makes one request available to the device, or returns it with the reason. The device may not
    /// notice it until it is [kicked](Self::kick).
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn submit(&mut self, mut request: R) -> Result<(), SubmitError<R>> {
        match self.raw.submit(&mut request) {
            Ok(id) => self.requests.store(id, request),
            Err(error) => return Err(SubmitError { request, error }),
        }
        Ok(())
    }

    /// Submits requests as one batch, and returns how many there were.
    ///
    /// If one is rejected, as when the queue fills, it is returned in the error. Those before it are in
    /// flight, and those after it are still in `requests`.
    #[inline(always)]
    pub fn submit_all(
        &mut self,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, SubmitError<R>> {
        let array = self.requests.view();
        self.raw.submit_all(
            requests,
            #[inline(always)]
            move |id, _, request| array.store(id, request),
        )
    }

    /// Notifies the device of new requests, unless it has suppressed notifications.
    #[inline]
    pub fn kick(&mut self) {
        self.raw.kick();
    }

    /// The first half of [`kick`](Self::kick). A notification is slow, so a kernel may unlock the queue
    /// before it calls [`Device::ring`].
    #[inline]
    pub fn prepare_kick(&mut self) -> Option<Kick> {
        self.raw.prepare_kick()
    }

    /// Takes the next completion, if there is one. They come in whatever order the device chose.
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn pop(&mut self) -> Result<Option<Completion<R>>, Error> {
        let Some(Reaped { id, written, .. }) = self.raw.pop(R::HEADER_LEN != 0)? else {
            return Ok(None);
        };
        // SAFETY: an `Id` is in bounds.
        let request = unsafe { self.requests.take(id.get(), self.domain()) };
        Ok(request.map(|request| Completion { request, written }))
    }

    /// Passes up to `limit` completions to `each`, as one batch, and returns how many there were.
    ///
    /// A fault that follows valid completions ends the batch, and the next call reports it.
    #[inline(always)]
    pub fn reap(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion<R>),
    ) -> Result<usize, Error> {
        let (array, domain) = (self.requests.view(), self.domain());
        self.raw.reap(
            limit,
            R::HEADER_LEN != 0,
            #[inline(always)]
            move |Reaped { id, written, .. }| {
                // SAFETY: an `Id` is in bounds.
                if let Some(request) = unsafe { array.take(id.get(), domain) } {
                    each(Completion { request, written });
                }
            },
        )
    }

    /// As [`reap`](Self::reap), and also passes each request's [8-byte status](super::Chain::wide_status). A byte
    /// that the device has not written is [`Written::NO_STATUS`](super::Written::NO_STATUS).
    #[inline(always)]
    pub fn reap_with_status(
        &mut self,
        limit: usize,
        mut each: impl FnMut(Completion<R>, [u8; 8]),
    ) -> Result<usize, Error> {
        let (array, domain) = (self.requests.view(), self.domain());
        let headers = self.raw.state.areas.headers;
        self.raw.reap(
            limit,
            false,
            #[inline(always)]
            move |Reaped { id, written, .. }| {
                // SAFETY: an `Id` is in bounds.
                if let Some(request) = unsafe { array.take(id.get(), domain) } {
                    each(Completion { request, written }, headers.read_wide_status(id.get()));
                }
            },
        )
    }

    /// The number of requests of `span_count` spans that fit the queue together.
    #[inline]
    pub fn max_in_flight(&self, span_count: usize) -> usize {
        let is_indirect = span_count <= self.raw.shape.table_len.into();
        self.size().entries() / if is_indirect { 1 } else { span_count.max(1) }
    }

    /// Whether [`pop`](Self::pop) has a completion or an error to return. It is cheaper than an empty `pop`.
    #[inline(always)]
    pub fn can_pop(&mut self) -> bool {
        self.raw.can_pop()
    }

    /// Requests an interrupt at the next completion. A new queue requests none, unless
    /// [`Options::keep_interrupts_enabled`](crate::Options::keep_interrupts_enabled) is set.
    ///
    /// `true` means that a completion, or an error, is there already and may raise no interrupt: reap,
    /// and arm again. Each call guarantees one interrupt only; with that option, they last until `disarm`.
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.raw.arm()
    }

    /// Suppresses interrupts. One may still be on its way.
    pub fn disarm(&mut self) {
        self.raw.disarm();
    }

    /// Lets the queue be dropped with requests in flight while the device's other queues carry on. The
    /// requests are then dropped when the device is next reset, by whichever thread does that.
    pub fn set_deferred_free(&mut self)
    where
        R: Send,
    {
        self.raw.can_defer_free = true;
    }

    /// Lets the queue be dropped without waiting for the data that is in flight now. It suits a request that the
    /// device reads at once, and then holds indefinitely.
    pub fn skip_drain(&mut self) {
        self.raw.state.has_sent_data = false;
    }

    /// Keeps `owners` until the queue's ring is freed, which follows a confirmed reset. It suits buffers
    /// that messages name by address, in a driver's `Drop`. A second call leaks the first one's `owners`.
    pub fn free_with_ring<T: Send + 'static>(&mut self, owners: PlatformBox<[T]>) {
        if let Some(memory) = &mut *self.raw.memory {
            // SAFETY: `T` is `Send`.
            core::mem::forget(memory.attached.replace(unsafe { ErasedSlice::new(owners) }));
        }
    }

    /// As dropping the queue, but passes each request that was not reaped to `each`. The device may or
    /// may not have performed them.
    ///
    /// [`Error::ResetTimedOut`] means that the device did not confirm a reset. Requests that it may still
    /// hold are leaked.
    pub fn close(mut self, each: impl FnMut(R)) -> Result<(), Error> {
        self.raw.can_defer_free = false;
        let (array, is_released) = self.raw.release();
        if array.is_some() {
            // SAFETY: `release` returned the array, so the device holds none of its requests.
            unsafe { self.take_all(each) };
        }
        if is_released { Ok(()) } else { Err(Error::ResetTimedOut) }
    }

    /// Resets this queue while the device's others carry on, and passes each request that was not reaped
    /// to `each`. The device may or may not have performed them. It needs `RING_RESET`.
    ///
    /// Only network devices stop their requests at a queue reset, so only there does it repair a queue
    /// that broke with requests in flight. Any other device must complete them first, as must a working
    /// transmit queue: if it stops making progress, this fails with [`Error::TimedOut`], and the rest stay
    /// in flight. QEMU aborts if a receive queue is reset while its pair's transmit queue is stalled.
    pub fn reset(&mut self, mut each: impl FnMut(R)) -> Result<(), Error> {
        if !self.device().features().contains(Features::RING_RESET) {
            let device_type = self.device().transport().device_type();
            return Err(Error::missing_features(device_type, Features::RING_RESET));
        }
        let (array, domain) = (self.requests.view(), self.domain());
        // SAFETY: an `Id` is in bounds.
        let mut take =
            |id: Id| unsafe { array.take(id.get(), domain) }.into_iter().for_each(&mut each);
        // A network device transmits on odd queues, and QEMU aborts if one is reset with a backlog.
        let is_transmitting = self.index().0 % 2 == 1 && !self.raw.state.is_broken;
        let must_drain = is_transmitting || !self.device().has_reliable_queue_reset();
        if must_drain && !self.raw.drain(&mut take) {
            self.device().check_cached_status()?;
            let state = &self.raw.state;
            return Err(if state.is_broken { state.fault.into() } else { Error::TimedOut });
        }
        self.raw.disable()?;
        // SAFETY: the device has released the queue, and then no request is left.
        unsafe {
            self.take_all(each);
            self.raw.reenable()
        }
    }

    /// # Safety
    ///
    /// The array has not been freed, and the device holds none of its requests.
    unsafe fn take_all(&mut self, each: impl FnMut(R)) {
        // SAFETY: each index is below the depth.
        let take = |index| unsafe { self.requests.take(index, self.domain()) };
        (0..self.size().entries()).filter_map(take).for_each(each);
    }

    /// The number of requests that have been submitted and not reaped.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.raw.state.in_flight
    }

    /// The number of free descriptors. A request takes one for each span, or one in all if it fits an
    /// [indirect table](crate::Options::indirect_entries).
    #[inline]
    pub fn free_descriptor_count(&self) -> usize {
        self.raw.state.descriptors.free_count()
    }

    /// The number of descriptors that the driver uses, which is at most the [ring's](Self::ring_size).
    #[inline]
    pub fn size(&self) -> QueueSize {
        self.raw.shape.depth
    }

    /// The number of entries in the ring.
    #[inline]
    pub fn ring_size(&self) -> QueueSize {
        self.raw.shape.ring_size
    }

    /// Which of the device's queues this is.
    #[inline]
    pub fn index(&self) -> QueueIndex {
        self.raw.shape.index
    }

    /// The device that the queue belongs to.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.raw.device
    }

    pub(super) fn areas(&self) -> Option<QueueAreas> {
        self.raw.areas()
    }

    /// Fails if the queue is broken, and so would reject any request.
    #[inline(always)]
    pub(in crate::queue) fn check_fault(&self) -> Result<(), Error> {
        if self.raw.state.is_broken { Err(self.raw.state.fault.into()) } else { Ok(()) }
    }

    #[inline(always)]
    pub(in crate::queue) fn domain(&self) -> Domain {
        self.raw.state.domain
    }
}

impl<R: Request, M: MemoryAccess> Source for Queue<R, M> {
    fn device(&self) -> &Device {
        self.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [self.index()]
    }

    fn arm(&mut self) -> bool {
        self.arm()
    }
}

impl<R, M: MemoryAccess> fmt::Debug for Queue<R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RawQueue { shape, state, .. } = &*self.raw;
        f.debug_struct("Queue")
            .field("index", &shape.index)
            .field("size", &shape.depth)
            .field("in_flight", &state.in_flight)
            .field("fault", &state.is_broken.then_some(state.fault))
            .finish_non_exhaustive()
    }
}
