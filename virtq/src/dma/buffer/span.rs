//! The bytes that one descriptor names.

use crate::dma::allocation::SharedAllocation;
use crate::dma::boxed::PlatformArc;
use crate::dma::platform::{Direction, Domain, Profile};
use crate::wire::DeviceAddress;

/// Part of a [`Buffer`](crate::Buffer), borrowed for a request. Like a `&mut [u8]`, it can be split but not copied.
///
/// ```
/// # let platform = virtq_emu::Machine::new().platform();
/// let mut buffer = virtq::Buffer::new(&platform, 100)?;
/// let (request, response) = buffer.span().split_at(16);
/// assert_eq!((request.len(), response.len()), (16, 84));
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Span<'a> {
    address: DeviceAddress,
    len: u32,
    /// `None` for a raw span.
    owner: Option<(&'a PlatformArc<SharedAllocation>, Domain)>,
}

impl<'a> Span<'a> {
    /// A span of no bytes.
    pub const EMPTY: Self = Self { address: DeviceAddress::new(0), len: 0, owner: None };

    /// # Safety
    ///
    /// As for [`RawSpan::new`].
    #[inline(always)]
    pub(crate) unsafe fn from_raw(address: DeviceAddress, len: u32) -> Self {
        Self { address, len, owner: None }
    }

    /// The caller borrows these bytes of `allocation` exclusively for `'a`.
    #[inline(always)]
    pub(super) fn of_buffer(
        address: DeviceAddress,
        len: u32,
        domain: Domain,
        allocation: &'a PlatformArc<SharedAllocation>,
    ) -> Self {
        let owner = Some((allocation, domain));
        Self { address, len, owner }
    }

    /// The device address of the first byte.
    #[inline(always)]
    pub fn address(&self) -> DeviceAddress {
        self.address
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    /// Whether the length is 0. Queues refuse such a span.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first `len` bytes, or all if there are fewer, and the rest.
    #[inline(always)]
    pub fn split_at(self, len: usize) -> (Self, Self) {
        let len = len.min(self.len());
        let rest = Self {
            address: self.address.offset(len),
            len: self.len - len as u32,
            owner: self.owner,
        };
        (Self { len: len as u32, ..self }, rest)
    }

    /// Whether the queues of a platform with this `profile` accept the span.
    #[inline]
    pub fn is_usable_with(&self, profile: Profile) -> bool {
        self.belongs_to(profile.domain())
    }

    /// Whether a queue of `domain` can use the span.
    #[inline(always)]
    pub(crate) fn belongs_to(&self, domain: Domain) -> bool {
        self.owner.is_none_or(|(_, own)| own == domain)
    }

    /// Bounces or cleans the bytes before a device reads or writes them. A queue does this for every
    /// span of a request, so a driver calls it only for memory that a message names by address.
    #[inline]
    pub fn sync_for_device(&mut self, direction: Direction) {
        if let Some((allocation, domain)) = self.owner
            && !domain.is_coherent()
        {
            // SAFETY: a span lies within its buffer, and is the only way to its bytes.
            unsafe { allocation.sync_for_device(self.address, self.len(), direction) }
        }
    }

    /// Invalidates or bounces the bytes after the device has written them.
    #[inline]
    pub(crate) fn sync_for_cpu(self) {
        if let Some((allocation, _)) = self.owner {
            // SAFETY: a span lies within its buffer, and is the only way to its bytes.
            unsafe { allocation.sync_for_cpu(self.address, self.len()) }
        }
    }
}

impl core::fmt::Debug for Span<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Span({} bytes at {})", self.len, self.address)
    }
}

/// Memory that the kernel manages itself, such as a page of its cache, named by device address.
///
/// This is the only way for a request to name an arbitrary address.
///
/// ```
/// use virtq::{DeviceAddress, dma::RawSpan};
///
/// // SAFETY: this span is never submitted.
/// let mut page = unsafe { RawSpan::new(DeviceAddress::new(0x8020_0000), 4096) };
/// assert_eq!(page.span().len(), 4096);
/// ```
#[derive(Debug)]
pub struct RawSpan {
    address: DeviceAddress,
    len: u32,
    /// It lies in the padding, and lets a queue store an `Option` of a request at no cost.
    _niche: bool,
}

impl RawSpan {
    /// Names `len` bytes that are contiguous for the device. Memory that crosses into a frame
    /// elsewhere takes two spans.
    ///
    /// # Safety
    ///
    /// Whenever a request holds this span, from submission until the queue hands the request back
    /// or drops it, the device may read and write those bytes: they stay allocated, and nothing
    /// else uses them. The caller does any bouncing and cache maintenance.
    ///
    /// From [`Gpu::import_framebuffer`](crate::Gpu::import_framebuffer) until the driver drops the span, the
    /// device only reads the bytes: they stay allocated, and may be written at any time.
    pub const unsafe fn new(address: DeviceAddress, len: u32) -> Self {
        Self { address, len, _niche: false }
    }

    /// The memory, for a request.
    #[inline(always)]
    pub fn span(&mut self) -> Span<'_> {
        Span { address: self.address, len: self.len, owner: None }
    }
}

/// Memory that a request names as one span: a [`Buffer`](crate::Buffer), a [`RawSpan`], or an `Option` of
/// either, which is empty when it is `None`.
pub trait AsSpan: 'static {
    /// All of the memory.
    fn as_span(&mut self) -> Span<'_>;
}

impl AsSpan for RawSpan {
    #[inline(always)]
    fn as_span(&mut self) -> Span<'_> {
        self.span()
    }
}

impl<S: AsSpan> AsSpan for Option<S> {
    #[inline(always)]
    fn as_span(&mut self) -> Span<'_> {
        self.as_mut().map_or(Span::EMPTY, S::as_span)
    }
}
