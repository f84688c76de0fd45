//! The buffers of a request and of its reply.

use core::iter;
use core::marker::PhantomData;

use super::protocol::{Protocol, validate_request};
use crate::dma::{Direction, Span};
use crate::queue::payload::Payload;
use crate::queue::ring::{self, Access, Chain, Request, Written};
use crate::{Buffer, Error, SubmitError};

/// A request, and a buffer for its reply.
///
/// ```
/// use virtq::ninep::{Header, Transaction};
/// use virtq::zerocopy::IntoBytes;
/// use virtq::{Buffer, NineP, Spin, wait};
/// # use virtq_emu::{Machine, NinePDevice};
/// # let machine = Machine::new();
/// # let device = machine.attach_mmio(NinePDevice::new("echo", |request| Some(request.to_vec())));
/// # let platform = machine.platform();
///
/// let mut share = NineP::new(device.transport(), platform.clone())?;
/// for tag in 0..3 {
///     let mut request = Buffer::new(&platform, 7)?;
///     request.copy_from_slice(Header::new(7, 120, tag).as_bytes());
///     share.submit(Transaction { request, reply: Buffer::new(&platform, 8192)? })?;
/// }
/// share.kick();
/// for _ in 0..3 {
///     let done = wait::block_on(&mut share, Spin, NineP::pop)?;
///     assert_eq!(done.reply()?.len(), 7);
/// }
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Transaction {
    /// One whole message, and nothing more.
    pub request: Buffer,
    /// Space for the longest reply that the request can have. Its length is not changed.
    pub reply: Buffer,
}

/// For a plain [`Queue`](crate::Queue), which checks and orders nothing.
impl Request for Transaction {
    #[inline]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        chain.readable(self.request.span());
        chain.writable(self.reply.span());
    }
}

/// As a [`Transaction`], with a file's data in separate memory, such as the kernel's page cache.
///
/// ```
/// use virtq::dma::Direction;
/// use virtq::ninep::{Scattered, Transfer};
/// use virtq::{Buffer, NineP, Options, Spin};
/// # use virtq_emu::devices::ninep::message;
/// # use virtq_emu::{Machine, NinePDevice};
/// # let machine = Machine::new();
/// # let rread = message(117, 1, &[&5000_u32.to_le_bytes()[..], &[7; 5000]].concat());
/// # let device = machine.attach_mmio(NinePDevice::new("share", move |_| Some(rread.clone())));
/// # let platform = machine.platform();
/// # let mut request = Buffer::new(&platform, 23)?;
/// # request.copy_from_slice(&message(116, 1, &[&[0; 12][..], &8192_u32.to_le_bytes()].concat()));
///
/// let mut share = NineP::with_payload(device.transport(), platform.clone(), Options::new())?;
/// // `request` is a `Tread` of two pages. An `Rread` has 11 bytes before its data.
/// let reply = Buffer::new(&platform, 11)?;
/// let data = Scattered { first: Buffer::new(&platform, 4096)?, rest: [Buffer::new(&platform, 4096)?] };
/// let done = share.call(Transfer { request, reply, data, direction: Direction::FromDevice }, Spin)?;
/// assert_eq!(done.data_len()?, 5000);
/// assert_eq!(*done.transaction.data.first, [7; 4096]);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Transfer<D> {
    /// The request, up to any data.
    pub request: Buffer,
    /// Space for the reply, up to any data. The device fills all of it before it writes to `data`.
    pub reply: Buffer,
    /// The data. Its empty spans are skipped, so a request may have none.
    pub data: D,
    /// `ToDevice` if `data` is the rest of the request, or `FromDevice` if it is space for the rest of the reply.
    pub direction: Direction,
}

/// A [`Transaction`], or a [`Transfer`] of any [`Payload`].
pub trait Message: 'static {
    /// The buffers for the start of the request, and of the reply.
    fn get_buffers(&self) -> (&Buffer, &Buffer);

    /// The same buffers, and the data's direction and spans.
    fn split_mut(
        &mut self,
    ) -> (&mut Buffer, &mut Buffer, Direction, impl Iterator<Item = Span<'_>>);
}

impl Message for Transaction {
    fn get_buffers(&self) -> (&Buffer, &Buffer) {
        (&self.request, &self.reply)
    }

    #[inline]
    fn split_mut(
        &mut self,
    ) -> (&mut Buffer, &mut Buffer, Direction, impl Iterator<Item = Span<'_>>) {
        (&mut self.request, &mut self.reply, Direction::FromDevice, iter::empty())
    }
}

impl<D: Payload> Message for Transfer<D> {
    fn get_buffers(&self) -> (&Buffer, &Buffer) {
        (&self.request, &self.reply)
    }

    #[inline]
    fn split_mut(
        &mut self,
    ) -> (&mut Buffer, &mut Buffer, Direction, impl Iterator<Item = Span<'_>>) {
        (&mut self.request, &mut self.reply, self.direction, self.data.spans(0))
    }
}

/// A message that is valid in protocol `P`.
pub(super) struct Validated<P, M>(pub(super) M, PhantomData<fn(P)>);

impl<P: Protocol, M: Message> Validated<P, M> {
    pub(super) fn new(mut message: M) -> Result<Self, SubmitError<M>> {
        match Self::prepare(&mut message) {
            Ok(()) => Ok(Self(message, PhantomData)),
            Err(error) => Err(SubmitError { request: message, error }),
        }
    }

    fn prepare(message: &mut M) -> Result<(), Error> {
        let (request, reply, direction, data) = message.split_mut();
        let data_len = data.fold(0, |len, span| span.len().saturating_add(len));
        let (request_len, capacity) = match direction {
            Direction::ToDevice => (request.len().saturating_add(data_len), reply.len()),
            Direction::FromDevice => (request.len(), reply.len().saturating_add(data_len)),
        };
        validate_request::<P>(request, request_len, reply.len())?;
        let needed = P::min_reply_capacity(request);
        if capacity < needed {
            return Err(Error::BufferTooSmall { needed });
        }
        clear_header::<P>(reply);
        Ok(())
    }
}

/// If the device then writes nothing, the reply's length is invalid: 0, or `u32::MAX` under `Bounce`.
pub(super) fn clear_header<P: Protocol>(reply: &mut [u8]) {
    reply.iter_mut().take(P::REPLY_HEADER_LEN).for_each(|byte| *byte = 0);
}

impl<P: Protocol, M: Message> Request for Validated<P, M> {
    #[inline]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let (request, reply, direction, data) = self.0.split_mut();
        let mut reply = Some(reply.span()).filter(|span| !span.is_empty());
        chain.readable(request.span());
        if let Some(reply) = reply.take_if(|_| direction == Direction::FromDevice) {
            chain.writable(reply);
        }
        data.filter(|span| !span.is_empty()).for_each(|span| chain.push(span, direction));
        if let Some(reply) = reply {
            chain.writable(reply);
        }
    }

    fn access(&self) -> Access {
        P::get_access(self.0.get_buffers().0)
    }
}

/// A [`Transaction`] or a [`Transfer`] that the device has finished with.
#[derive(Debug)]
pub struct Completion<M = Transaction> {
    /// The buffers, which can be used again.
    pub transaction: M,
    /// The reply's total length.
    pub(super) len: Result<usize, Error>,
}

impl<M: Message> Completion<M> {
    pub(super) fn new<P: Protocol>(transaction: M, written: Written) -> Self {
        let (request, reply) = transaction.get_buffers();
        let len = match written.get() {
            // Nothing depends on the used length of a request that has no reply.
            _ if reply.is_empty() => Ok(0),
            Ok(0) if P::REPLY_HEADER_LEN == 0 => Ok(0),
            Ok(0) => Err(Error::NoReply),
            used_len => used_len.and_then(|used_len| P::validate_reply(request, reply, used_len)),
        };
        Self { transaction, len }
    }

    pub(super) fn from_used<P: Protocol>(done: ring::Completion<Validated<P, M>>) -> Self {
        Self::new::<P>(done.request.0, done.written)
    }

    /// The reply to this request: one whole message, or the part of it before a [`Transfer`]'s data. It may be
    /// the server's own report of an error. The errors here affect only this request:
    ///
    /// | error | the device |
    /// |---|---|
    /// | [`Error::NoReply`] | Wrote nothing, as it does after a `Tflush`, or for `FUSE_DESTROY` |
    /// | [`Error::BadLength`] | Reported more bytes than the buffers have |
    /// | [`Error::BadReply`] | Wrote another tag or `unique`, or a length under a header's or over the used length |
    /// | [`Error::ReplyByteOrder`] | Answered a FUSE request in the other byte order |
    pub fn reply(&self) -> Result<&[u8], Error> {
        let reply = self.transaction.get_buffers().1;
        Ok(reply.get(..self.len?).unwrap_or(reply))
    }

    /// How many bytes of the reply are in a [`Transfer`]'s `data`. It fails as [`reply`](Self::reply) does.
    pub fn data_len(&self) -> Result<usize, Error> {
        Ok(self.len?.saturating_sub(self.transaction.get_buffers().1.len()))
    }
}
