//! A driver's queue with no device behind it, so that the caller can act as the device.

use std::sync::{Arc, Mutex};

use virtq::device::{Needs, Setup};
use virtq::mem::MemoryAccess;
use virtq::queue::Request;
use virtq::transport::{Doorbell, QueueLimit};
use virtq::wire::{InterruptCause, Notification, QueueAreas, QueueIndex, QueueSize, Status, Width};
use virtq::{DeviceType, Error, Features, Options, Platform, Queue, Transport};

/// Every combination of ring format, in-order, indirect tables and event index, on a modern device.
pub fn ring_features() -> impl Iterator<Item = Features> + Clone {
    let choices =
        [Features::RING_PACKED, Features::IN_ORDER, Features::INDIRECT_DESC, Features::EVENT_IDX];
    (0..1 << choices.len()).map(move |mask| {
        let selected = choices.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 != 0);
        selected.fold(Features::VERSION_1, |all, (_, &feature)| all | feature)
    })
}

/// A transport that accepts every feature set and queue.
pub struct FakeTransport {
    features: Features,
    status: Mutex<Status>,
    areas: Arc<Mutex<Option<QueueAreas>>>,
    doorbell: Box<dyn Fn() + Send + Sync>,
}

impl FakeTransport {
    /// A running queue with exactly `features`, and its ring areas. Without `VERSION_1` it is a
    /// legacy one.
    ///
    /// # Safety
    ///
    /// Whatever acts as the device writes only to the ring and to buffers in flight, and stops before
    /// the queue is dropped, closed or reset.
    pub unsafe fn create_queue<R: Request, D: MemoryAccess>(
        platform: impl Platform,
        features: Features,
        options: Options,
    ) -> Result<(Queue<R, D>, QueueAreas), Error> {
        // SAFETY: the caller's guarantee.
        unsafe {
            Self::create_with_doorbell(
                platform,
                features,
                options,
                || (),
                Queue::with_memory_access,
            )
        }
    }

    /// As [`FakeTransport::create_queue`], for whatever `create` builds on queue 0, and with a doorbell.
    ///
    /// # Safety
    ///
    /// As for [`FakeTransport::create_queue`].
    pub unsafe fn create_with_doorbell<Q>(
        platform: impl Platform,
        features: Features,
        options: Options,
        doorbell: impl Fn() + Send + Sync + 'static,
        create: impl FnOnce(&mut Setup, QueueIndex) -> Result<Q, Error>,
    ) -> Result<(Q, QueueAreas), Error> {
        let (areas, doorbell) = (Arc::default(), Box::new(doorbell));
        let transport =
            Self { features, status: Mutex::default(), areas: Arc::clone(&areas), doorbell };
        let needs = Needs { device_type: transport.device_type(), features, queues: 1 };
        let mut setup = Setup::new(transport, platform, needs, options)?;
        let queue = create(&mut setup, QueueIndex(0))?;
        setup.finish()?;
        let areas = areas.lock().unwrap().expect("the queue was enabled");
        Ok((queue, areas))
    }
}

// SAFETY: its constructors are `unsafe`, and their callers guarantee the behaviour of the device.
unsafe impl Transport for FakeTransport {
    fn device_type(&self) -> DeviceType {
        // Only this type's queue reset is relied on to stop requests in flight.
        DeviceType::NETWORK
    }

    fn is_legacy(&self) -> bool {
        !self.features.contains(Features::VERSION_1)
    }

    /// The device does not run while the driver polls.
    fn max_polls(&self) -> u32 {
        1
    }

    fn status(&self) -> Status {
        *self.status.lock().unwrap()
    }

    fn set_status(&self, status: Status) {
        *self.status.lock().unwrap() = status;
    }

    fn offered_features(&self) -> Features {
        self.features
    }

    fn accept_features(&self, features: Features) {
        assert_eq!(features, self.features);
    }

    fn queue_limit(&self, _: QueueIndex) -> Option<QueueLimit> {
        Some(QueueLimit::UpTo(QueueSize::MAX))
    }

    unsafe fn enable_queue(&self, _: QueueIndex, areas: &QueueAreas) -> Result<Doorbell, Error> {
        *self.areas.lock().unwrap() = Some(*areas);
        Ok(Doorbell::default())
    }

    fn start_queue_reset(&self, _: QueueIndex) {}

    fn queue_reset_done(&self, _: QueueIndex) -> bool {
        true
    }

    fn notify(&self, _: Doorbell, _: Notification) {
        (self.doorbell)();
    }

    fn acknowledge(&self) -> InterruptCause {
        InterruptCause::QUEUE
    }

    fn config_generation(&self) -> u32 {
        0
    }

    fn read_config(&self, _: usize, _: Width) -> Option<u32> {
        None
    }

    fn write_config(&self, _: usize, _: Width, _: u32) -> Option<()> {
        None
    }
}
