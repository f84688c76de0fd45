//! A queue for a kernel that has its own transport code.

use core::ops::Deref;

use super::queue::Queue;
use super::request::{Completion, Request};
use crate::device::{Needs, Setup};
use crate::transport::ExternalTransport;
use crate::wait::forward_source;
use crate::wire::{Features, Notification, QueueAreas, QueueIndex, QueueSize};
use crate::{Error, Options, Platform, SubmitError};

/// The features that change a ring's layout or protocol, so that the device and the queue must agree on them.
const RING_FEATURES: Features = Features::VERSION_1
    .union(Features::RING_PACKED)
    .union(Features::EVENT_IDX)
    .union(Features::IN_ORDER)
    .union(Features::ORDER_PLATFORM)
    .union(Features::NOTIFICATION_DATA);

/// A [`Queue`] with no [`Transport`](crate::Transport). The kernel negotiates, writes the ring's
/// [addresses](Self::areas) to the device, sends the notifications and resets the device.
///
/// It dereferences to a `Queue` for the getters, such as [`in_flight`](Queue::in_flight). It never gives out a
/// `&mut Queue`, because [`Queue::kick`] could not notify the device.
///
/// The queue cannot tell when the device has released its memory, so dropping it leaks the ring and the requests
/// in flight. [`close_after_reset`](Self::close_after_reset) frees them.
///
/// ```
/// use virtq::queue::{StandaloneQueue, Writable};
/// use virtq::wire::QueueIndex;
/// use virtq::{Buffer, Features};
/// # let machine = virtq_emu::Machine::new();
/// # let platform = machine.platform();
///
/// let negotiated = Features::VERSION_1 | Features::EVENT_IDX;
/// let mut queue = StandaloneQueue::new(platform.clone(), QueueIndex(0), 64, negotiated)?;
/// let areas = queue.areas(); // For the device's QueueDesc, QueueDriver and QueueDevice registers.
/// # let mut device = virtq_emu::queue::Queue::new(unsafe { machine.memory() }, QueueIndex(0), &areas, negotiated).unwrap();
/// # let mut write_queue_notify = |_| _ = device.serve(1, |_| Ok(virtq_emu::queue::Outcome::Done));
///
/// queue.submit(Writable(Buffer::new(&platform, 64)?))?;
/// queue.kick(|notification| write_queue_notify(notification.bits()));
/// assert!(queue.pop()?.is_some());
///
/// // SAFETY: this device has stopped.
/// unsafe { queue.close_after_reset(drop) };
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct StandaloneQueue<R> {
    queue: Queue<R>,
    areas: QueueAreas,
}

impl<R: Request> StandaloneQueue<R> {
    /// Allocates a ring of exactly `size` entries for the device's queue `index`, in the format that the
    /// negotiated `features` select. Without `VERSION_1` it has the legacy layout, aligned to 4096.
    pub fn new(
        platform: impl Platform,
        index: QueueIndex,
        size: u16,
        features: Features,
    ) -> Result<Self, Error> {
        Self::with_options(platform, index, size, features, Options::new())
    }

    /// As [`new`](Self::new). If `options` decline a ring feature that is in `features`, this fails with
    /// [`Error::MissingFeatures`].
    pub fn with_options(
        platform: impl Platform,
        index: QueueIndex,
        size: u16,
        features: Features,
        options: Options,
    ) -> Result<Self, Error> {
        let ring_size = QueueSize::new(size).ok_or(Error::BadQueueSize(size))?;
        let transport = ExternalTransport::new(features, ring_size);
        let needs = Needs { device_type: ExternalTransport::DEVICE_TYPE, features, queues: 1 };
        let mut setup = Setup::new(transport, platform, needs, options.queue_size(size))?;
        let missing = (features & RING_FEATURES) - setup.device().features();
        if !missing.is_empty() {
            return Err(Error::missing_features(needs.device_type, missing));
        }
        let queue = Queue::new(&mut setup, index)?;
        setup.finish()?;
        let areas = queue.areas().ok_or(Error::Stopped)?;
        Ok(Self { queue, areas })
    }

    /// The ring's size and its three addresses. A legacy device takes [`QueueAreas::legacy_pfn`].
    pub fn areas(&self) -> QueueAreas {
        self.areas
    }

    /// As [`Queue::submit`].
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn submit(&mut self, request: R) -> Result<(), SubmitError<R>> {
        self.queue.submit(request)
    }

    /// As [`Queue::submit_all`].
    #[inline(always)]
    pub fn submit_all(
        &mut self,
        requests: &mut impl Iterator<Item = R>,
    ) -> Result<usize, SubmitError<R>> {
        self.queue.submit_all(requests)
    }

    /// Calls `notify` if the device must be notified of new requests. `notify` writes the register, and needs no
    /// barrier of its own.
    #[inline]
    pub fn kick(&mut self, notify: impl FnOnce(Notification)) {
        if let Some(notification) = self.prepare_kick() {
            notify(notification);
        }
    }

    /// As [`kick`](Self::kick), for a kernel that unlocks the queue before it writes the register.
    #[inline]
    #[must_use = "the device is not notified until the kernel writes the notification to it"]
    pub fn prepare_kick(&mut self) -> Option<Notification> {
        let kick = self.queue.prepare_kick()?;
        // This issues the barrier, and reaches no register.
        self.queue.device().ring(kick);
        Some(kick.notification)
    }

    /// As [`Queue::pop`].
    #[cfg_attr(not(optimize_for_size), inline(always))]
    pub fn pop(&mut self) -> Result<Option<Completion<R>>, Error> {
        self.queue.pop()
    }

    /// As [`Queue::reap`].
    #[inline(always)]
    pub fn reap(&mut self, limit: usize, each: impl FnMut(Completion<R>)) -> Result<usize, Error> {
        self.queue.reap(limit, each)
    }

    /// As [`Queue::reap_with_status`].
    #[inline(always)]
    pub fn reap_with_status(
        &mut self,
        limit: usize,
        each: impl FnMut(Completion<R>, [u8; 8]),
    ) -> Result<usize, Error> {
        self.queue.reap_with_status(limit, each)
    }

    /// As [`Queue::can_pop`].
    #[inline(always)]
    pub fn can_pop(&mut self) -> bool {
        self.queue.can_pop()
    }

    /// As [`Queue::arm`].
    #[must_use = "true means poll again before sleeping; for more than one interrupt, see `Options::keep_interrupts_enabled`"]
    pub fn arm(&mut self) -> bool {
        self.queue.arm()
    }

    /// As [`Queue::disarm`].
    pub fn disarm(&mut self) {
        self.queue.disarm();
    }

    /// As [`Queue::skip_drain`].
    pub fn skip_drain(&mut self) {
        self.queue.skip_drain();
    }

    /// Frees the ring, and passes each request that was not reaped to `each`. The device may or may not have
    /// performed them.
    ///
    /// # Safety
    ///
    /// The device will not access the ring at [`areas`](Self::areas) or its requests again: it was never given the
    /// ring, or it has confirmed a reset.
    pub unsafe fn close_after_reset(self, each: impl FnMut(R)) {
        // SAFETY: the caller's guarantee, and that ring is the only queue of its device.
        unsafe { self.queue.device().assume_reset() };
        // Only an unconfirmed reset is an error.
        let _ = self.queue.close(each);
    }
}

impl<R> Deref for StandaloneQueue<R> {
    type Target = Queue<R>;

    #[inline(always)]
    fn deref(&self) -> &Queue<R> {
        &self.queue
    }
}

forward_source!(StandaloneQueue<R: Request> => queue);
