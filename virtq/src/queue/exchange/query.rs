//! The most common request: one message out, and one back.

use zerocopy::IntoBytes;

use crate::device::{Device, Setup};
use crate::dma::{Coherence, Direction, PlatformBox};
use crate::queue::ring::{Chain, Completion, Queue, Request, Written};
use crate::wait::Source;
use crate::wire::{ByteOrder, Features, QueueIndex, QueueSize, Wire};
use crate::{Buffer, Error, Platform};

/// A message for the device to read, and space for its response, in one reusable buffer.
///
/// ```
/// use virtq::queue::{Exchange, Query};
/// use virtq::wire::{Le64, QueueIndex, blk};
/// # use virtq::device::{Needs, Setup};
/// # use virtq::{DeviceType, Features, Options, Spin};
/// # let machine = virtq_emu::Machine::new();
/// # let disk = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(4096));
/// # let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
/// # let mut setup = Setup::new(disk.transport(), machine.platform(), needs, Options::new())?;
///
/// let mut requests = Exchange::new(&mut setup, QueueIndex(0))?;
/// setup.finish()?;
///
/// let read = blk::Header { sector: Le64::new(3), ..Default::default() };
/// let query = Query::new(requests.device(), read, 513)?;
/// let done = requests.call(query, Spin)?;
/// assert_eq!(done.answer::<[u8; 513]>()?, [0; 513]);
/// assert_eq!(done.answer::<[u8; 514]>(), Err(virtq::Error::BadReply));
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Query {
    /// The request and then the response. Every byte past its length is `fill_byte`.
    buffer: Buffer,
    request_len: u32,
    /// Neither field has padding or a niche, which would make each move several times larger.
    fill_byte: u32,
    features: Features,
}

impl Query {
    /// Allocates a query for `request`, in the device's byte order, and a response of up to
    /// `response_len` bytes.
    pub fn new(device: &Device, request: impl Wire, response_len: usize) -> Result<Self, Error> {
        let capacity = size_of_val(&request).saturating_add(response_len);
        let mut query = Self::with_capacity(device, capacity)?;
        query.set(device.byte_order().convert(request).as_bytes(), response_len)?;
        Ok(query)
    }

    /// Allocates an empty query, for requests and responses of `capacity` bytes together.
    pub fn with_capacity(device: &Device, capacity: usize) -> Result<Self, Error> {
        let mut buffer = Buffer::new(device.platform(), capacity)?;
        // Bouncing substitutes 0xff. Elsewhere a value that is rare in valid data is more useful.
        let is_bounced = device.platform().profile().coherence == Coherence::Bounced;
        let fill_byte = if is_bounced { 0xff } else { 0xf5 };
        buffer.fill(fill_byte);
        let mut query = Self {
            buffer,
            request_len: 0,
            fill_byte: fill_byte.into(),
            features: device.features(),
        };
        query.wipe();
        Ok(query)
    }

    /// Replaces the contents with `request`, as it is, and space for `response_len` bytes. It fails if
    /// they exceed the capacity.
    #[inline]
    pub fn set(&mut self, request: &[u8], response_len: usize) -> Result<(), Error> {
        self.wipe();
        self.buffer.set_len(request.len().saturating_add(response_len))?;
        self.request_len = request.len() as u32;
        // The buffer is long enough.
        let _ = request.write_to_prefix(&mut self.buffer);
        Ok(())
    }

    /// Overwrites the request and the response, and any bounced copy of them, and empties the query.
    #[inline]
    pub fn wipe(&mut self) {
        if !self.buffer.is_empty() {
            self.buffer.fill(self.fill_byte as u8);
            self.buffer.span().sync_for_device(Direction::ToDevice);
            self.request_len = 0;
            let _ = self.buffer.set_len(0);
        }
    }

    /// The value of each byte of the response that the device does not write. No standard status has
    /// it, so a device that writes nothing has not succeeded.
    #[inline]
    pub fn fill_byte(&self) -> u8 {
        self.fill_byte as u8
    }

    /// All of the space for the response, whatever length the device reports.
    #[inline]
    pub fn response_buffer(&self) -> &[u8] {
        self.buffer.get(self.request_len as usize..).unwrap_or_default()
    }
}

impl Request for Query {
    #[inline]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let (request, response) = self.buffer.span().split_at(self.request_len as usize);
        if !request.is_empty() {
            chain.readable(request);
        }
        if !response.is_empty() {
            chain.writable(response);
        }
    }
}

impl Completion<Query> {
    /// The bytes that the device reports having written.
    #[inline]
    pub fn response(&self) -> Result<&[u8], Error> {
        self.request.response_buffer().get(..self.written.get()?).ok_or(Error::BadReply)
    }

    /// Decodes the start of the [response](Self::response), or fails with [`Error::BadReply`] if that is
    /// shorter than an `A`. A driver can decode a header first, and then the type that it indicates.
    pub fn answer<A: Wire>(&self) -> Result<A, Error> {
        let (answer, _) = A::read_from_prefix(self.response()?).or(Err(Error::BadReply))?;
        Ok(ByteOrder::from_features(self.request.features).convert(answer))
    }
}

/// A queue that reuses one [`Query`], for commands that depend on the one before.
///
/// Unlike an [`Exchange`](super::Exchange), it keeps the response to a call that timed out or was
/// cancelled for the next [`pop`](Self::pop), so a driver can track the device's state.
///
/// ```
/// use virtq::device::{Needs, Setup};
/// use virtq::queue::SerialQueue;
/// use virtq::{DeviceType, Features, Options, Spin, wait, wire::QueueIndex};
/// # let machine = virtq_emu::Machine::new();
/// # let emulated = machine.attach_mmio(virtq_emu::RngDevice::scripted(*b"abc"));
///
/// let needs = Needs { device_type: DeviceType::ENTROPY, features: Features::empty(), queues: 1 };
/// let mut setup = Setup::new(emulated.transport(), machine.platform(), needs, Options::new())?;
/// let mut queue = SerialQueue::new(&mut setup, QueueIndex(0), 64)?;
/// setup.finish()?;
///
/// queue.send(&[], 3)?;
/// let bytes = wait::block_on(&mut queue, Spin, |queue| queue.pop()?.map(|done| done.answer()).transpose());
/// assert_eq!(bytes, Ok(*b"abc"));
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct SerialQueue {
    queue: Queue<Query>,
    /// The query and its last completion, unless it is in flight.
    idle: Option<Completion<Query>>,
}

impl SerialQueue {
    /// Makes the device's queue number `index`, with two descriptors and a query of `capacity` bytes.
    #[inline(never)]
    pub fn new(setup: &mut Setup, index: QueueIndex, capacity: usize) -> Result<Self, Error> {
        let request = Query::with_capacity(setup.device(), capacity)?;
        let options = *setup.options_mut();
        *setup.options_mut() = options.queue_depth(2).indirect_entries(0);
        let queue = Queue::new(setup, index);
        *setup.options_mut() = options;
        let mut queue = queue?;
        queue.set_deferred_free();
        Ok(Self { queue, idle: Some(Completion { request, written: Written::default() }) })
    }

    /// Whether the query is free for the next [`send`](Self::send).
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.idle.is_some()
    }

    /// Raises the query's capacity to at least `capacity`. It fails with [`Error::QueueFull`] unless the
    /// queue is idle.
    pub fn reserve(&mut self, capacity: usize) -> Result<(), Error> {
        let query = &mut self.idle.as_mut().ok_or(Error::QueueFull)?.request;
        if query.buffer.capacity() < capacity {
            *query = Query::with_capacity(self.queue.device(), capacity)?;
        }
        Ok(())
    }

    /// [Sets](Query::set) the query, submits it, and kicks. It fails with [`Error::QueueFull`] unless
    /// the queue is idle.
    #[inline]
    pub fn send(&mut self, request: &[u8], response_len: usize) -> Result<(), Error> {
        self.idle.as_mut().ok_or(Error::QueueFull)?.request.set(request, response_len)?;
        if let Some(Completion { request, .. }) = self.idle.take()
            && let Err(rejected) = self.queue.submit(request)
        {
            self.idle = Some(Completion { request: rejected.request, written: Written::default() });
            return Err(rejected.error);
        }
        self.queue.kick();
        Ok(())
    }

    /// Takes the query's completion, if there is a new one.
    #[inline]
    pub fn pop(&mut self) -> Result<Option<&mut Completion<Query>>, Error> {
        Ok(self.queue.pop()?.map(|completion| self.idle.insert(completion)))
    }

    /// The number of descriptors. A query with both a request and a response needs two.
    #[inline]
    pub fn size(&self) -> QueueSize {
        self.queue.size()
    }

    /// As [`Queue::skip_drain`].
    #[inline]
    pub fn skip_drain(&mut self) {
        self.queue.skip_drain();
    }

    /// As [`Queue::free_with_ring`].
    #[inline]
    pub fn free_with_ring<T: Send + 'static>(&mut self, owners: PlatformBox<[T]>) {
        self.queue.free_with_ring(owners);
    }
}

impl Source for SerialQueue {
    #[inline]
    fn device(&self) -> &Device {
        self.queue.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [self.queue.index()]
    }

    fn arm(&mut self) -> bool {
        self.queue.arm()
    }
}
