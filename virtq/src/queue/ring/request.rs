//! What goes into a queue, and what comes out.

use core::ops::Range;

use crate::dma::{AsSpan, Direction, Domain, Span};
use crate::wire::Wire;
use crate::{Buffer, Error};

/// Anything that owns buffers and can describe them to a device.
///
/// [`Readable`] and [`Writable`] buffers are requests, and so are a [`Header`], a [`Status`], and tuples,
/// arrays and options of requests. [`Tagged`] adds the caller's context. A driver with a layout of its own
/// implements the trait, with no `unsafe`:
///
/// ```
/// use virtq::Buffer;
/// use virtq::queue::{Chain, Request};
///
/// /// A 16-byte command, followed by space for the response.
/// struct Command(Buffer);
///
/// impl Request for Command {
///     fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
///         let (command, response) = self.0.span().split_at(16);
///         chain.readable(command);
///         chain.writable(response);
///     }
/// }
/// ```
pub trait Request: 'static {
    /// How many bytes the queue reserves for each request's [headers](Chain::header), each rounded up to
    /// a multiple of 8. A request with a [status byte](Chain::status) needs more than 0.
    const HEADER_LEN: usize = 0;

    /// Adds spans to `chain`: those that the device reads, and then those that it writes. The queue calls
    /// this more than once, and expects the same spans each time. Mark it `#[inline]`, so that the queue's
    /// loop is compiled for this shape of request.
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>);

    /// The part of the device's state that the request uses. An [`Exchange`](crate::queue::Exchange)
    /// orders requests by it.
    #[inline(always)]
    fn access(&self) -> Access {
        Access::NONE
    }
}

/// The part of a device's state that a request uses, in units of the driver's choice, such as sectors.
///
/// A write that times out or is cancelled may still be performed. Until it completes, a request that
/// overlaps it waits, or fails with [`Error::WritePending`] if it cannot wait: when it is submitted by
/// polling, or on another queue of the device.
///
/// A request with a range and no spans is only a barrier. It completes with status 0, unseen by the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// The units that the request reads or writes.
    pub range: Range<u64>,
    /// Whether it changes them.
    pub is_write: bool,
}

impl Access {
    /// The request is independent of all others.
    pub const NONE: Self = Self { range: 0..0, is_write: false };
}

/// Collects the spans of a [`Request`].
pub trait Chain<'a> {
    /// Adds a span.
    fn push(&mut self, span: Span<'a>, direction: Direction);

    /// Adds a span for the device to read.
    #[inline(always)]
    fn readable(&mut self, span: Span<'a>) {
        self.push(span, Direction::ToDevice);
    }

    /// Adds a span for the device to write.
    #[inline(always)]
    fn writable(&mut self, span: Span<'a>) {
        self.push(span, Direction::FromDevice);
    }

    /// Copies `header` to the queue's own memory, in the device's byte order, and adds that as a span for
    /// the device to read.
    fn header(&mut self, header: impl Wire);

    /// Adds a span of one byte in the queue's own memory for the device to write. [`Written::status`]
    /// returns it.
    fn status(&mut self);

    /// As [`status`](Self::status), for a span of 8 bytes, which
    /// [`Queue::reap_with_status`](crate::Queue::reap_with_status) returns.
    fn wide_status(&mut self);
}

/// A request as the ring sees it, which may borrow its memory.
pub(in crate::queue) trait Describe {
    const MAX_HEADER_LEN: usize;

    fn count_spans(&mut self) -> usize;

    fn write_chain<'a>(&'a mut self, chain: &mut impl Chain<'a>);
}

impl<R: Request> Describe for R {
    const MAX_HEADER_LEN: usize = R::HEADER_LEN;

    /// For a request of fixed shape, this is a constant.
    #[inline(always)]
    fn count_spans(&mut self) -> usize {
        let mut counter = SpanCounter(0);
        self.describe(&mut counter);
        counter.0
    }

    #[inline(always)]
    fn write_chain<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        self.describe(chain);
    }
}

struct SpanCounter(usize);

impl<'a> Chain<'a> for SpanCounter {
    #[inline(always)]
    fn push(&mut self, _: Span<'a>, _: Direction) {
        self.0 += 1;
    }

    #[inline(always)]
    fn header(&mut self, _: impl Wire) {
        self.0 += 1;
    }

    #[inline(always)]
    fn status(&mut self) {
        self.0 += 1;
    }

    #[inline(always)]
    fn wide_status(&mut self) {
        self.0 += 1;
    }
}

/// Bounces or invalidates the spans of a completed request that the device could write.
#[inline(always)]
pub(in crate::queue) fn sync_for_cpu<R: Request>(request: &mut R, domain: Domain) {
    #[cold]
    #[inline(never)]
    fn sync<R: Request>(request: &mut R) {
        request.describe(&mut SyncForCpu);
    }
    if !domain.is_coherent() {
        sync(request);
    }
}

struct SyncForCpu;

impl<'a> Chain<'a> for SyncForCpu {
    #[inline]
    fn push(&mut self, span: Span<'a>, direction: Direction) {
        if direction == Direction::FromDevice {
            span.sync_for_cpu();
        }
    }

    fn header(&mut self, _: impl Wire) {}

    fn status(&mut self) {}

    fn wide_status(&mut self) {}
}

/// A struct for the device to read, which needs no buffer: see [`Chain::header`].
///
/// ```
/// use virtq::queue::{Exchange, Header, Status, Writable};
/// use virtq::wire::{Le64, QueueIndex, blk};
/// # use virtq::device::{Needs, Setup};
/// # use virtq::{Buffer, DeviceType, Features, Options, Spin};
/// # let machine = virtq_emu::Machine::new();
/// # let disk = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(4096));
/// # let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
/// # let mut setup = Setup::new(disk.transport(), machine.platform(), needs, Options::new())?;
/// # let mut requests = Exchange::new(&mut setup, QueueIndex(0))?;
/// # let device = setup.finish()?;
///
/// let header = Header(blk::Header { sector: Le64::new(3), ..Default::default() });
/// let data = Writable(Buffer::new(device.platform(), 512)?);
/// let done = requests.call((header, data, Status), Spin)?;
/// assert_eq!(done.written.status(), blk::S_OK);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Header<T>(pub T);

impl<T: Wire> Request for Header<T> {
    const HEADER_LEN: usize = size_of::<T>().next_multiple_of(8);

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        chain.header(self.0);
    }
}

/// A byte for the device to write, which needs no buffer: see [`Chain::status`] and [`Header`].
#[derive(Clone, Copy, Debug)]
pub struct Status;

impl Request for Status {
    const HEADER_LEN: usize = 1;

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        chain.status();
    }
}

/// A [`Buffer`] or [`RawSpan`](crate::dma::RawSpan) for the device to read.
#[derive(Debug)]
pub struct Readable<B = Buffer>(pub B);

/// A [`Buffer`] or [`RawSpan`](crate::dma::RawSpan) for the device to write.
#[derive(Debug)]
pub struct Writable<B = Buffer>(pub B);

impl<B: AsSpan> Request for Readable<B> {
    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        chain.readable(self.0.as_span());
    }
}

impl<B: AsSpan> Request for Writable<B> {
    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        chain.writable(self.0.as_span());
    }
}

/// A value with the caller's context beside it, which comes back with the completion.
#[derive(Debug)]
pub struct Tagged<R, T> {
    /// The request or payload.
    pub inner: R,
    /// The context. The device never sees it.
    pub tag: T,
}

impl<R: Request, T: 'static> Request for Tagged<R, T> {
    const HEADER_LEN: usize = R::HEADER_LEN;

    #[inline(always)]
    fn access(&self) -> Access {
        self.inner.access()
    }

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        self.inner.describe(chain);
    }
}

impl<R: Request> Request for Option<R> {
    const HEADER_LEN: usize = R::HEADER_LEN;

    #[inline(always)]
    fn access(&self) -> Access {
        self.as_ref().map_or(Access::NONE, R::access)
    }

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        if let Some(request) = self {
            request.describe(chain);
        }
    }
}

impl<R: Request, const N: usize> Request for [R; N] {
    const HEADER_LEN: usize = N * R::HEADER_LEN;

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        for request in self {
            request.describe(chain);
        }
    }
}

macro_rules! tuple {
    ($($part:ident $index:tt),+) => {
        impl<$($part: Request),+> Request for ($($part,)+) {
            const HEADER_LEN: usize = 0 $(+ $part::HEADER_LEN)+;

            /// That of the first part.
            #[inline(always)]
            fn access(&self) -> Access {
                self.0.access()
            }

            #[inline(always)]
            fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
                $(self.$index.describe(chain);)+
            }
        }
    };
}

tuple!(A 0, B 1);
tuple!(A 0, B 1, C 2);
tuple!(A 0, B 1, C 2, D 3);

/// An [`Access`] as the first part of a tuple gives the whole request that access. It has no spans.
impl Request for Access {
    #[inline(always)]
    fn describe<'a>(&'a mut self, _: &mut impl Chain<'a>) {}

    #[inline(always)]
    fn access(&self) -> Access {
        self.clone()
    }
}

/// A request that the device has finished with.
#[derive(Debug)]
pub struct Completion<R> {
    /// The request, with its buffers.
    pub request: R,
    /// What the device reported.
    pub written: Written,
}

impl<R> Completion<R> {
    /// Changes the request, keeping the length.
    #[inline(always)]
    pub fn map<S>(self, change: impl FnOnce(R) -> S) -> Completion<S> {
        Completion { request: change(self.request), written: self.written }
    }
}

/// The length that a device reported, which cannot be used unchecked, and its status byte.
///
/// Real devices get the length wrong where it does not matter, as on transmit, so an invalid one is an
/// error only for a caller that reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Written {
    pub(super) reported: u32,
    pub(super) capacity: u32,
    /// A whole word, so that the struct has no padding to be moved a byte at a time.
    pub(super) status: u32,
}

impl Written {
    /// What a [status byte](Chain::status) holds unless the device writes it. No standard status has this
    /// value.
    pub const NO_STATUS: u8 = 0xff;

    /// The outcome of a request that never reached the device.
    pub(in crate::queue) const UNANSWERED: Self =
        Self { reported: 0, capacity: 0, status: Self::NO_STATUS as u32 };

    /// The number of bytes written, from the first writable one. It fails if that exceeds the request's
    /// writable spans.
    #[inline]
    pub fn get(self) -> Result<usize, Error> {
        let Self { reported, capacity, .. } = self;
        if reported > capacity {
            return Err(Error::BadLength { reported, capacity });
        }
        Ok(reported as usize)
    }

    /// The request's [status byte](Chain::status). It is meaningless for a request that has none.
    #[inline]
    pub fn status(self) -> u8 {
        self.status as u8
    }
}
