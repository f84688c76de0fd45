//! DMA straight to a caller's slice.

use core::marker::PhantomData;
use core::{fmt, iter};

use super::PAGE_SIZE;
use super::any::AnyPlatform;
use super::platform::{Direction, Platform, forward};
use crate::wire::DeviceAddress;

/// Lets devices reach any kernel address, so that blocking calls with no deadline give the device the
/// caller's slice instead of a copy.
///
/// Such a call returns, or unwinds, only once the request has completed or the device has confirmed a
/// reset. Calls with a deadline and `async` calls still copy, as does any call under
/// [`Bounce`](super::Bounce) or with caches to maintain.
///
/// ```no_run
/// use virtq::{Pool, dma::DirectDma};
///
/// static DMA: Pool<{ 256 * 1024 }> = Pool::new();
///
/// // SAFETY: all of this kernel's virtual addresses, its stacks' included, are physical ones.
/// let platform = unsafe { DirectDma::identity_mapped(DMA.identity_mapped()) };
/// ```
#[derive(Clone, Copy)]
pub struct DirectDma<P, F = ()> {
    platform: P,
    translate: F,
}

impl<P: Platform> DirectDma<P> {
    /// For a kernel whose virtual addresses are all physical ones.
    ///
    /// # Safety
    ///
    /// Each device that is given the platform sees every slice that the kernel passes to its driver,
    /// whether on a stack, on the heap or in a `static`, coherently and at the address that the CPU uses.
    pub const unsafe fn identity_mapped(platform: P) -> Self {
        Self { platform, translate: () }
    }
}

impl<P: Platform, F: Fn(usize) -> Option<DeviceAddress>> DirectDma<P, F> {
    /// For a paged kernel. `translate` takes the virtual address of a 4 KiB page, and returns its device
    /// address, or `None` to have that page copied.
    ///
    /// # Safety
    ///
    /// Each device that is given the platform sees the page coherently at the address that `translate`
    /// returns, and the page stays mapped there for as long as a slice in it is borrowed.
    pub const unsafe fn paged(platform: P, translate: F) -> Self {
        Self { platform, translate }
    }
}

// SAFETY: memory comes from the inner platform, and the constructor's caller vouched for addresses.
unsafe impl<P: Platform> Platform for DirectDma<P> {
    forward!(self => self.platform; shared, private, profile, cache);

    fn translate(&self, start: usize, len: usize) -> Option<(DeviceAddress, usize)> {
        Some((DeviceAddress::new(start as u64), len))
    }
}

// SAFETY: as above.
unsafe impl<P: Platform, F> Platform for DirectDma<P, F>
where
    F: Fn(usize) -> Option<DeviceAddress> + Send + Sync + 'static,
{
    forward!(self => self.platform; shared, private, profile, cache);

    fn translate(&self, start: usize, len: usize) -> Option<(DeviceAddress, usize)> {
        let offset = start % PAGE_SIZE;
        let address = (self.translate)(start - offset)?.offset(offset);
        let mut contiguous = PAGE_SIZE - offset;
        while contiguous < len
            && (self.translate)(start.wrapping_add(contiguous)) == Some(address.offset(contiguous))
        {
            contiguous += PAGE_SIZE;
        }
        Some((address, contiguous.min(len)))
    }
}

impl<P: fmt::Debug, F> fmt::Debug for DirectDma<P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DirectDma").field(&self.platform).finish()
    }
}

/// How a device lets the data of one request be divided into descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentLimits {
    /// The most descriptors.
    pub max_segments: u32,
    /// The most bytes in one descriptor.
    pub max_segment_len: u32,
    /// The total length is a multiple of this power of two.
    pub block_size: u32,
    /// A request that would carry only part of a slice, and fewer bytes than this, is not worth sending.
    pub min_len: u32,
}

/// A caller's slice, for [`Exchange::call_direct`](crate::queue::Exchange::call_direct), which has an
/// example.
#[derive(Debug)]
pub struct DirectSlice<'a> {
    start: usize,
    len: usize,
    direction: Direction,
    borrows: PhantomData<&'a mut [u8]>,
}

impl<'a> DirectSlice<'a> {
    /// `data`, for the device to read.
    #[inline(always)]
    pub fn readable(data: &'a [u8]) -> Self {
        let start = data.as_ptr().expose_provenance();
        Self { start, len: data.len(), direction: Direction::ToDevice, borrows: PhantomData }
    }

    /// `data`, for the device to write.
    #[inline(always)]
    pub fn writable(data: &'a mut [u8]) -> Self {
        let start = data.as_mut_ptr().expose_provenance();
        Self { start, len: data.len(), direction: Direction::FromDevice, borrows: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn direction(&self) -> Direction {
        self.direction
    }

    /// The slice's device address, and how many of its bytes are contiguous there.
    #[inline(always)]
    pub(crate) fn translate(&self, platform: &AnyPlatform) -> Option<(DeviceAddress, usize)> {
        if self.len == 0 { None } else { platform.translate(self.start, self.len) }
    }

    /// Whether one descriptor can carry the slice, of which `contiguous_len` bytes are contiguous.
    #[inline(always)]
    pub(crate) fn is_one_segment(&self, contiguous_len: usize, limits: SegmentLimits) -> bool {
        contiguous_len == self.len
            && self.len <= limits.max_segment_len as usize
            && self.len <= MAX_REQUEST_LEN
            && self.len & (limits.block_size as usize).wrapping_sub(1) == 0
            && limits.max_segments != 0
    }
}

/// A chain totals less than 4 GiB.
const MAX_REQUEST_LEN: usize = 1 << 30;

/// The longest prefix of a [`DirectSlice`] that a device can reach in one request.
#[derive(Clone, Copy)]
pub(crate) struct MappedSlice<'a> {
    pub(crate) direction: Direction,
    pub(crate) segment_count: usize,
    pub(crate) len: usize,
    platform: &'a AnyPlatform,
    start: usize,
    max_segment_len: usize,
}

impl<'a> MappedSlice<'a> {
    /// `None` means that the prefix is empty, or shorter than `limits` allow.
    #[inline(always)]
    pub(crate) fn new(
        platform: &'a AnyPlatform,
        data: &DirectSlice<'_>,
        limits: SegmentLimits,
    ) -> Option<Self> {
        let whole = Self {
            platform,
            direction: data.direction,
            segment_count: 0,
            start: data.start,
            len: data.len.min(MAX_REQUEST_LEN),
            max_segment_len: limits.max_segment_len as usize,
        };
        let block_mask = (limits.block_size as usize).wrapping_neg();
        let (mut end, mut prefix) = (0, Self { len: 0, ..whole });
        for (segment_count, (_, len)) in (1..=limits.max_segments as usize).zip(whole.segments()) {
            end += len as usize;
            if end & block_mask > prefix.len {
                prefix = Self { len: end & block_mask, segment_count, ..whole };
            }
        }
        (prefix.len >= data.len.min(limits.min_len as usize).max(1)).then_some(prefix)
    }

    /// The address and length of each segment.
    #[inline(always)]
    pub(crate) fn segments(self) -> impl Iterator<Item = (DeviceAddress, u32)> + Clone {
        let mut offset = 0;
        iter::from_fn(move || {
            let (address, len) = self.translate_at(offset)?;
            offset += len;
            Some((address, len as u32))
        })
    }

    fn translate_at(&self, offset: usize) -> Option<(DeviceAddress, usize)> {
        let max_len = (self.len - offset).min(self.max_segment_len);
        if max_len == 0 {
            return None;
        }
        let (address, len) = self.platform.translate(self.start + offset, max_len)?;
        (len != 0).then_some((address, len.min(max_len)))
    }
}
