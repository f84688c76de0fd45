//! Setting the device up.

use super::protocol::Fuse;
use crate::device::{Device, Needs, Setup};
use crate::dma::PlatformBox;
use crate::drivers::name::Name;
use crate::drivers::support::QueueIter;
use crate::logging::log_errors;
use crate::queue::message::{Message, MessageQueue, Transaction};
use crate::wire::QueueIndex;
use crate::wire::fs::{Config, FIRST_REQUESTQ, HIPRIO};
use crate::{DeviceType, Error, Features, Options, Platform, Transport, field};

/// The name that identifies one of the host's file systems.
pub type Tag = Name<36>;

/// Carries every request but `FORGET`, `BATCH_FORGET` and `INTERRUPT`. Unless one that timed out or was cancelled
/// only reads, or waits for a lock, later requests are ordered after it.
pub type RequestQueue<M = Transaction> = MessageQueue<Fuse<false>, M>;

/// Carries `FORGET`, `BATCH_FORGET` and `INTERRUPT`, however full the request queues are. A reply buffer may be
/// empty, and a request that gets no reply succeeds with one of length 0.
pub type HiprioQueue = MessageQueue<Fuse<true>>;

/// Its requests are short, and the server does not block on them.
const HIPRIO_DEPTH: u16 = 32;

/// A virtio-fs transport. The [module](super) has an example.
///
/// Each queue can move to its own task or core. The device is reset when the last one is dropped.
#[derive(Debug)]
pub struct Fs<M = Transaction> {
    /// The first request queue.
    pub requests: RequestQueue<M>,
    /// The high-priority queue.
    pub hiprio: HiprioQueue,
}

impl Fs {
    /// Sets the device up with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Sets the device up.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        Self::with_payload(transport, platform, options)
    }
}

impl<M: Message> Fs<M> {
    /// Sets the device up for zero-copy requests of any type, such as a [`Transfer`](super::Transfer).
    pub fn with_payload(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        Self::with_queues(transport, platform, options, 1).map(|(fs, _)| fs)
    }

    /// Sets the device up with as many request queues as it has, from one to `max_count`. The iterator has those
    /// after the first. They share one FUSE session.
    ///
    /// ```
    /// use virtq::{Fs, Options};
    /// # let machine = virtq_emu::Machine::new();
    /// # let device = machine.attach_mmio(virtq_emu::FsDevice::new("share", |_| None).with_queues(3));
    ///
    /// let (fs, others): (Fs, _) = Fs::with_queues(device.transport(), machine.platform(), Options::new(), 8)?;
    /// assert_eq!(others.len(), 2);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn with_queues<T: Transport, P: Platform>(
        transport: T,
        platform: P,
        options: Options,
        max_count: u16,
    ) -> Result<(Self, impl ExactSizeIterator<Item = RequestQueue<M>> + use<M, T, P>), Error> {
        log_errors!(FS, {
            let max_count = max_count.clamp(1, u16::MAX - 1);
            let needs = Needs {
                device_type: DeviceType::FS,
                features: Features::empty(),
                queues: max_count + 1,
            };
            let mut setup = Setup::new(transport, platform, needs, options)?;
            let count_field = field!(Config, num_request_queues);
            let count = setup.device().read_config(count_field)?.get().min(max_count.into());
            let other_count = count.checked_sub(1).ok_or(Error::BadConfig(count_field.offset()))?;
            let mut others =
                PlatformBox::slice(setup.device().platform(), other_count as usize, |_| None)?;

            *setup.options_mut() = options.queue_depth(HIPRIO_DEPTH).indirect_entries(0);
            let hiprio = MessageQueue::on_queue(&mut setup, HIPRIO)?;
            *setup.options_mut() = options;
            let requests = MessageQueue::on_queue(&mut setup, FIRST_REQUESTQ)?;
            for (slot, index) in others.iter_mut().zip(FIRST_REQUESTQ.0 + 1..=u16::MAX) {
                *slot = Some(MessageQueue::on_queue(&mut setup, QueueIndex(index))?);
            }
            setup.finish()?;
            Ok((Self { requests, hiprio }, QueueIter::new(others)))
        })
    }

    /// Reads the tag from the device.
    pub fn tag(&self) -> Result<Tag, Error> {
        let tag = self.device().with_config(|config| config.get(field!(Config, tag)))?;
        let name = tag.split(|&byte| byte == 0).next();
        name.and_then(Tag::parse).ok_or(Error::NameTooLong { max_len: Tag::MAX })
    }

    /// The device, for its [interrupts](Device::interrupts), features and platform.
    pub fn device(&self) -> &Device {
        self.requests.device()
    }
}
