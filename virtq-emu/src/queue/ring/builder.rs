//! Validation and translation of one chain's buffers, for either ring format.

use std::hint::cold_path;

use virtq::mem::MemoryAccess;
use virtq::wire::{DescriptorFlags, DeviceAddress, Features, RingFormat};

use super::chain::{Extent, Segment};
use super::translation::{Indirect, TranslationCache, ranges_overlap};
use crate::Violation;
use crate::rules::violations;

/// Real drivers send indirect tables longer than the queue, and real devices serve this many entries.
const TOLERATED_TABLE_LEN: usize = 1024;

/// The longest chain that the batch loop reads inline: enough for a block request, a network frame
/// or a socket packet. Scratch space has at least this many segments.
pub(super) const SHORT_CHAIN_LEN: usize = 4;

/// Returns the maximum number of descriptors that are served from one indirect table.
#[inline(always)]
pub(super) fn max_table_len(queue_size: usize) -> usize {
    queue_size.max(TOLERATED_TABLE_LEN)
}

/// Allocates private space for the longest chain that can be served.
pub(super) fn allocate_scratch(cache: &TranslationCache) -> Box<[Segment]> {
    let size = cache.size.entries();
    let has_tables = cache.features.contains(Features::INDIRECT_DESC);
    let descriptor_count = size + if has_tables { max_table_len(size) } else { 0 };
    let segment_count = descriptor_count * cache.max_segments_per_buffer();
    vec![Segment::EMPTY; segment_count.max(SHORT_CHAIN_LEN)].into()
}

/// A private copy of a descriptor of either format.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    /// Its index in the ring or in the indirect table.
    pub(super) index: u16,
    pub(super) words: DescriptorWords,
}

/// A descriptor's fields in two registers, laid out as a split ring's are. Each field is extracted
/// only where it is used.
#[derive(Clone, Copy)]
pub(super) struct DescriptorWords(u64, u64);

impl Descriptor {
    /// `link` is `next` if split, and `id` if packed.
    #[inline(always)]
    pub(super) fn new(index: u16, address: u64, len: u32, flags: u16, link: u16) -> Self {
        let second = u64::from(len) | u64::from(flags) << 32 | u64::from(link) << 48;
        Self { index, words: DescriptorWords(address, second) }
    }

    #[inline(always)]
    fn address(self) -> DeviceAddress {
        DeviceAddress::new(self.words.0)
    }

    #[inline(always)]
    fn len(self) -> u32 {
        self.words.1 as u32
    }

    #[inline(always)]
    fn flags(self) -> DescriptorFlags {
        DescriptorFlags::from_bits_retain((self.words.1 >> 32) as u16)
    }

    #[inline(always)]
    pub(super) fn link(self) -> u16 {
        (self.words.1 >> 48) as u16
    }

    #[inline(always)]
    pub(super) fn has(self, flag: DescriptorFlags) -> bool {
        self.flags().contains(flag)
    }
}

/// The totals of the descriptors that a [`ChainBuilder`] has accepted.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    total: Extent,
    /// `total` at the first writable descriptor, if there has been one.
    readable: Extent,
    /// The `WRITE` bit of the last descriptor.
    direction: u16,
    /// The number of segments beyond one per descriptor, from buffers that cross regions.
    extra_segment_count: usize,
}

/// A partly read chain.
pub(super) struct ChainBuilder<'a> {
    pub(super) cache: &'a TranslationCache,
    scratch: &'a mut [Segment],
    pub(super) progress: Progress,
}

impl<'a> ChainBuilder<'a> {
    #[inline(always)]
    pub(super) fn new(
        cache: &'a TranslationCache,
        scratch: &'a mut [Segment],
        progress: Progress,
    ) -> Self {
        Self { cache, scratch, progress }
    }

    #[inline(always)]
    pub(super) fn descriptor_count(&self) -> usize {
        self.progress.descriptor_count()
    }

    #[inline(always)]
    pub(super) fn segment_count(&self) -> usize {
        self.progress.total.segment_count
    }

    /// Returns the descriptor index of each segment from `first_segment` on, for an error message.
    #[inline(always)]
    pub(super) fn collect_indices(&self, first_segment: usize) -> Vec<u16> {
        Segment::collect_indices(&self.scratch[first_segment..self.segment_count()])
    }

    /// Adds `descriptor` if it is direct, in a valid order, and within the cached window. Otherwise
    /// it returns `false`, and [`push`](Self::push) or [`open_table`](Self::open_table) decides.
    #[inline(always)]
    pub(super) fn try_push(&mut self, descriptor: Descriptor) -> bool {
        let progress = &mut self.progress;
        let kind =
            (descriptor.flags() & (DescriptorFlags::WRITE | DescriptorFlags::INDIRECT)).bits();
        if kind != progress.direction {
            if kind != DescriptorFlags::WRITE.bits() {
                return false;
            }
            (progress.readable, progress.direction) = (progress.total, kind);
        }
        let (index, address, len) = (descriptor.index, descriptor.address(), descriptor.len());
        if let Some(segment) = self.scratch.get_mut(progress.total.segment_count)
            && let Some(host) = self.cache.translate_cached(address, len)
        {
            *segment = Segment { host, len, index };
            progress.total.segment_count += 1;
            progress.total.byte_count += u64::from(len);
            return true;
        }
        false
    }

    /// Adds the buffer of `descriptor`, which does not have `INDIRECT`. It returns `false` if the
    /// scratch space is full, which is how a descriptor loop ends.
    #[inline(always)]
    pub(super) fn push(&mut self, descriptor: Descriptor) -> Result<bool, Violation> {
        if self.try_push(descriptor) {
            return Ok(true);
        }
        cold_path();
        let progress = &mut self.progress;
        if progress.direction != 0 && !descriptor.has(DescriptorFlags::WRITE) {
            let format = RingFormat::from_features(self.cache.features);
            return Err(violations::readable_after_writable(format, descriptor.index));
        }
        let free_segments = &mut self.scratch[progress.total.segment_count..];
        let added_count = translate_uncached(self.cache, free_segments, descriptor)?;
        progress.total.segment_count += added_count;
        progress.total.byte_count += u64::from(descriptor.len());
        progress.extra_segment_count += added_count.saturating_sub(1);
        Ok(added_count != 0)
    }

    /// Validates `pointer`, which has `INDIRECT`, and opens its table.
    #[inline(always)]
    pub(super) fn open_table<D: MemoryAccess>(
        &self,
        pointer: Descriptor,
    ) -> Result<Indirect<'a, D>, Violation> {
        let (cache, index, address, len) =
            (self.cache, pointer.index, pointer.address(), pointer.len());
        let is_negotiated = cache.features.contains(Features::INDIRECT_DESC);
        let is_len_valid = len != 0 && len.is_multiple_of(16);
        if !is_negotiated || pointer.has(DescriptorFlags::NEXT) || !is_len_valid {
            return Err(violations::invalid_indirect_descriptor(
                cache.features,
                index,
                len,
                pointer.flags(),
            ));
        }
        cache
            .table(address, len)
            .ok_or_else(|| violations::buffer_outside(&cache.memory, index, address, len))
    }
}

impl Progress {
    /// The progress after one descriptor for each of `segments`.
    #[inline(always)]
    pub(super) fn from_segments(segments: &[Segment], readable_count: usize) -> Self {
        let measure = |segments: &[Segment]| Extent {
            segment_count: segments.len(),
            byte_count: segments.iter().map(|segment| u64::from(segment.len)).sum(),
        };
        let direction =
            if readable_count < segments.len() { DescriptorFlags::WRITE.bits() } else { 0 };
        let readable = measure(&segments[..readable_count]);
        Self { total: measure(segments), readable, direction, extra_segment_count: 0 }
    }

    #[inline(always)]
    pub(super) fn descriptor_count(&self) -> usize {
        self.total.segment_count - self.extra_segment_count
    }

    #[inline(always)]
    pub(super) fn total(&self) -> Extent {
        self.total
    }

    #[inline(always)]
    pub(super) fn readable(&self) -> Extent {
        if self.direction == 0 { self.total } else { self.readable }
    }
}

/// Translates a buffer that is not in the cached window: it is in another, is empty, crosses regions,
/// overlaps the ring or is outside guest memory. Returns the number of `segments` that it filled,
/// which is 0 if they are too few.
#[inline(never)]
fn translate_uncached(
    cache: &TranslationCache,
    segments: &mut [Segment],
    descriptor: Descriptor,
) -> Result<usize, Violation> {
    let (index, address, len) = (descriptor.index, descriptor.address(), descriptor.len());
    let Some(first) = segments.first_mut() else { return Ok(0) };
    if let Some(host) = cache.translate_buffer(address, len) {
        *first = Segment { host, len, index };
        return Ok(1);
    }
    if len == 0 {
        *first = Segment { index, ..Segment::EMPTY };
        return Ok(1);
    }
    let parts = (cache.memory.split_range(address, len as usize))
        .map_err(|_| violations::buffer_outside(&cache.memory, index, address, len))?;
    let range = address.get()..address.get() + u64::from(len);
    if descriptor.has(DescriptorFlags::WRITE)
        && let Some(area) = cache.areas.iter().position(|area| ranges_overlap(area, &range))
    {
        return Err(violations::buffer_over_ring(index, address, len, area));
    }
    let mut filled_count = 0;
    for (host, part) in parts {
        let Some(segment) = segments.get_mut(filled_count) else { return Ok(0) };
        *segment = Segment { host, len: part.len() as u32, index };
        filled_count += 1;
    }
    Ok(filled_count)
}
