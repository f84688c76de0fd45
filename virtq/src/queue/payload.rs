//! Data in any number of spans.

use core::iter;

use super::ring::Tagged;
use crate::Buffer;
use crate::dma::{AsSpan, RawSpan, Span};

/// The memory of a transfer: a [`Buffer`], a [`RawSpan`], a [`Scattered`] list, or any of them [`Tagged`]
/// with the caller's context.
pub trait Payload: 'static {
    /// The spans, less the first `skip`. Any may be empty.
    fn spans(&mut self, skip: usize) -> impl Iterator<Item = Span<'_>>;
}

impl Payload for Buffer {
    #[inline(always)]
    fn spans(&mut self, skip: usize) -> impl Iterator<Item = Span<'_>> {
        (skip == 0).then(|| self.span()).into_iter()
    }
}

impl Payload for RawSpan {
    #[inline(always)]
    fn spans(&mut self, skip: usize) -> impl Iterator<Item = Span<'_>> {
        (skip == 0).then(|| self.span()).into_iter()
    }
}

impl<P: Payload, T: 'static> Payload for Tagged<P, T> {
    #[inline(always)]
    fn spans(&mut self, skip: usize) -> impl Iterator<Item = Span<'_>> {
        self.inner.spans(skip)
    }
}

/// A transfer in several segments: further [`Buffer`]s, or the kernel's own pages as
/// [`RawSpan`]s.
///
/// `L` is any list of them: an array, an array of `Option`s, a `Vec`. A request moves by value, so
/// keep a list of hundreds behind a pointer.
///
/// ```
/// use virtq::blk::{Blk, Request, Scattered};
/// use virtq::{Buffer, Options, Spin};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let (transport, platform) = (device.transport(), machine.platform());
///
/// let first = Buffer::new(&platform, 100)?;
/// let rest = [Buffer::new(&platform, 400)?, Buffer::new(&platform, 12)?];
/// let mut disk = Blk::with_options(transport, platform, Options::new())?;
/// disk.call(Request::read(0, Scattered { first, rest }), Spin)?.result?;
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct Scattered<L> {
    /// The first segment, which may be empty.
    pub first: Buffer,
    /// The other segments, in order.
    pub rest: L,
}

impl<L: 'static, S: AsSpan> Payload for Scattered<L>
where
    for<'a> &'a mut L: IntoIterator<Item = &'a mut S>,
{
    #[inline]
    fn spans(&mut self, skip: usize) -> impl Iterator<Item = Span<'_>> {
        iter::once(&mut self.first)
            .skip(skip)
            .map(Buffer::span)
            .chain((&mut self.rest).into_iter().skip(skip.saturating_sub(1)).map(S::as_span))
    }
}
