//! Owned memory that a device can reach.

mod span;

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::{fmt, iter, slice};

pub use span::{AsSpan, RawSpan, Span};

use super::PAGE_SIZE;
use super::allocation::SharedAllocation;
use super::any::AnyPlatform;
use super::boxed::{PlatformArc, ThinBox};
use super::platform::{Domain, Platform, Usage};
use crate::Error;
use crate::wire::DeviceAddress;

/// The most bytes that [`Buffer::allocate_many`] takes in one allocation, unless one buffer needs more.
const MAX_SLAB_LEN: usize = 8 * PAGE_SIZE;

/// Bytes that a device can reach, used like a `[u8]` whose length can change up to a fixed
/// capacity.
///
/// A request owns its buffers, so the kernel cannot access them while the device does. The handle is
/// one word.
///
/// A buffer of whole pages is page-aligned, and takes exactly those pages. Any other has
/// [`Buffer::HEADROOM`] further bytes just before its data, for a packet's header.
///
/// ```
/// # let platform = virtq_emu::Machine::new().platform();
/// let mut buffer = virtq::Buffer::new(&platform, 4096)?;
/// buffer[..5].copy_from_slice(b"hello");
/// buffer.set_len(5)?;
/// assert_eq!(*buffer, *b"hello");
/// assert_eq!(buffer.capacity(), 4096);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct Buffer(ThinBox<Record>);

struct Record {
    /// The first byte of data, for the device and for the CPU.
    address: DeviceAddress,
    data: NonNull<u8>,
    len: u32,
    capacity: u32,
    /// 0 or `HEADROOM`.
    headroom: u32,
    domain: Domain,
    allocation: PlatformArc<SharedAllocation>,
}

// SAFETY: a buffer owns its part of the allocation, as a `Box` would.
unsafe impl Send for Record {}
// SAFETY: as for `Send`.
unsafe impl Sync for Record {}

/// An allocation that is being divided into buffers of one size.
struct Slab {
    allocation: PlatformArc<SharedAllocation>,
    domain: Domain,
    /// The offset of the next buffer's data, and the distance to the one after it.
    offset: usize,
    stride: usize,
    remaining: usize,
    len: u32,
    headroom: u32,
}

impl Slab {
    /// Allocates up to `count` buffers of `len` bytes, each at a multiple of `align`.
    #[inline(always)]
    fn new(
        platform: &AnyPlatform,
        count: usize,
        len: usize,
        align: usize,
        has_headroom: bool,
    ) -> Option<Self> {
        let profile = platform.profile();
        let align = align.max(profile.cache_line).max(Buffer::HEADROOM);
        let offset = if has_headroom { align } else { 0 };
        let stride = len.checked_add(offset)?.checked_add(align - 1)? & !(align - 1);
        u32::try_from(stride).ok()?;
        let count =
            if count == 1 { 1 } else { count.min(MAX_SLAB_LEN.checked_div(stride)?).max(1) };
        let allocation = SharedAllocation::new(platform, count * stride, align, Usage::Buffer)?;
        Some(Self {
            allocation: PlatformArc::new(platform, allocation).ok()?,
            domain: profile.domain(),
            offset,
            stride,
            remaining: count,
            len: len as u32,
            headroom: offset.min(Buffer::HEADROOM) as u32,
        })
    }

    /// The next buffer, unless there is none left or no memory for its record.
    #[inline(always)]
    fn carve(&mut self) -> Option<Buffer> {
        self.remaining = self.remaining.checked_sub(1)?;
        let start = self.allocation.start();
        let record = Record {
            address: start.address.offset(self.offset),
            // SAFETY: a buffer remained, so its data is within the allocation.
            data: unsafe { start.pointer.add(self.offset) },
            len: self.len,
            capacity: self.len,
            headroom: self.headroom,
            domain: self.domain,
            allocation: self.allocation.clone(),
        };
        self.offset = self.offset.wrapping_add(self.stride);
        ThinBox::new(self.allocation.platform(), record).map(Buffer)
    }
}

impl Buffer {
    /// The number of bytes before the data that drivers may use, in a buffer that has any.
    pub const HEADROOM: usize = 64;

    /// Allocates `len` zeroed bytes, on cache lines of their own.
    #[inline]
    pub fn new<P: Platform + Clone>(platform: &P, len: usize) -> Result<Self, Error> {
        Self::aligned(platform, len, 1)
    }

    /// Allocates `len` zeroed bytes at a multiple of `align`, rounded up to a power of two. Hosts
    /// that use direct I/O are faster with sector-aligned data. Unless the buffer is whole pages, it
    /// costs `align` further bytes.
    #[inline]
    pub fn aligned<P: Platform + Clone>(
        platform: &P,
        len: usize,
        align: usize,
    ) -> Result<Self, Error> {
        let platform = AnyPlatform::new(platform.clone())?;
        let align = align.checked_next_power_of_two();
        align
            .and_then(|align| Self::allocate(&platform, len, align))
            .ok_or(Error::OutOfMemory { bytes: len })
    }

    #[inline(never)]
    fn allocate(platform: &AnyPlatform, len: usize, align: usize) -> Option<Self> {
        let is_pages = len != 0 && len.is_multiple_of(PAGE_SIZE);
        let align = if is_pages { align.max(PAGE_SIZE) } else { align };
        Slab::new(platform, 1, len, align, !is_pages)?.carve()
    }

    /// Allocates `count` buffers of `len` zeroed bytes, each with headroom, from a few allocations of
    /// up to 32 KiB. An allocation is freed with its last buffer.
    ///
    /// ```
    /// use virtq::{Buffer, dma::AnyPlatform};
    /// # let platform = AnyPlatform::new(virtq_emu::Machine::new().platform())?;
    ///
    /// let buffers = Buffer::allocate_many(&platform, 64, 1514).collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!(buffers.len(), 64);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn allocate_many(
        platform: &AnyPlatform,
        mut count: usize,
        len: usize,
    ) -> impl Iterator<Item = Result<Self, Error>> {
        let mut slab: Option<Slab> = None;
        iter::from_fn(move || {
            count = count.checked_sub(1)?;
            if slab.as_ref().is_none_or(|slab| slab.remaining == 0) {
                // A fragmented platform may have no large block left.
                slab = [count + 1, 1]
                    .into_iter()
                    .find_map(|count| Slab::new(platform, count, len, 1, true));
            }
            Some(slab.as_mut().and_then(Slab::carve).ok_or(Error::OutOfMemory { bytes: len }))
        })
    }

    /// Gives a buffer of whole pages headroom, by moving its bytes to a new allocation. Any other
    /// buffer has it already.
    #[inline]
    pub fn reserve_headroom(&mut self) -> Result<(), Error> {
        if self.0.headroom == 0 { self.reallocate_with_headroom() } else { Ok(()) }
    }

    #[cold]
    fn reallocate_with_headroom(&mut self) -> Result<(), Error> {
        let capacity = self.capacity();
        let mut buffers = Self::allocate_many(self.0.allocation.platform(), 1, capacity);
        let mut moved = buffers.next().unwrap_or(Err(Error::OutOfMemory { bytes: capacity }))?;
        drop(buffers);
        // SAFETY: both buffers have this capacity, and are distinct.
        unsafe { self.0.data.copy_to_nonoverlapping(moved.0.data, capacity) };
        moved.0.len = self.0.len;
        *self = moved;
        Ok(())
    }

    /// The length that the buffer was allocated with.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Changes the length, up to the capacity. No byte changes.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        if len > self.capacity() {
            return Err(Error::BufferTooSmall { needed: len });
        }
        self.0.len = len as u32;
        Ok(())
    }

    /// The device address of the first byte of data.
    #[inline]
    pub fn address(&self) -> DeviceAddress {
        self.0.address
    }

    /// The bytes just before the data: [`Buffer::HEADROOM`] of them, or none.
    #[inline]
    pub fn headroom(&self) -> &[u8] {
        let len = self.0.headroom as usize;
        // SAFETY: this many initialised bytes before the data belong to the buffer.
        unsafe { slice::from_raw_parts(self.0.data.sub(len).as_ptr(), len) }
    }

    /// The bytes just before the data, for writing.
    #[inline]
    pub fn headroom_mut(&mut self) -> &mut [u8] {
        let len = self.0.headroom as usize;
        // SAFETY: as in `headroom`, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.data.sub(len).as_ptr(), len) }
    }

    /// The data, for a request.
    #[inline(always)]
    pub fn span(&mut self) -> Span<'_> {
        self.span_with_header(0)
    }

    /// The last `header_len` bytes of the headroom, at most all of it, and the data, as one span.
    #[inline(always)]
    pub fn span_with_header(&mut self, header_len: usize) -> Span<'_> {
        let header_len = header_len.min(self.0.headroom as usize) as u32;
        let address = DeviceAddress::new(self.0.address.get().wrapping_sub(header_len.into()));
        Span::of_buffer(address, self.0.len + header_len, self.0.domain, &self.0.allocation)
    }

    /// The last `header_len` bytes of the headroom, at most all of it, and the data, as two spans.
    #[inline(always)]
    pub fn header_and_span(&mut self, header_len: usize) -> (Span<'_>, Span<'_>) {
        let header_len = header_len.min(self.0.headroom as usize);
        self.span_with_header(header_len).split_at(header_len)
    }
}

impl AsSpan for Buffer {
    #[inline(always)]
    fn as_span(&mut self) -> Span<'_> {
        self.span()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and no device holds a buffer that can be borrowed.
        unsafe { slice::from_raw_parts(self.0.data.as_ptr(), self.0.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.data.as_ptr(), self.0.len as usize) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes at {})", self.len(), self.capacity(), self.address())
    }
}
