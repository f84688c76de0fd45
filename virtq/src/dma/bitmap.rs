//! An allocator whose records lie outside the memory that it hands out, where no device sees them.
#![deny(unsafe_code)]

use core::alloc::Layout;

/// The unit of allocation: a cache line, so that no two allocations share one.
pub(super) const GRANULE: usize = 64;

const BITS: usize = usize::BITS as usize;

/// The number of words that map `bytes` of memory.
pub(super) const fn words_for(bytes: usize) -> usize {
    (bytes / GRANULE).div_ceil(BITS)
}

/// Where the next search starts, for each power of two of granules. One size passes the holes that
/// are too small for it once, however often other sizes come and go.
#[derive(Debug)]
pub(super) struct NextFitHints([usize; 16]);

impl NextFitHints {
    pub(super) const START: Self = Self([0; 16]);

    fn for_size(&mut self, count: usize) -> &mut usize {
        // `ilog2` takes a hundred bytes of code on a CPU with no instruction for it.
        let [smaller @ .., largest] = &mut self.0;
        let mut powers = smaller.iter_mut().zip(1..);
        powers.find(|&(_, power)| count >> power == 0).map_or(largest, |(hint, _)| hint)
    }
}

/// One bit for each granule, set while it is allocated.
pub(super) struct Bitmap<'a> {
    pub(super) words: &'a mut [usize],
    pub(super) hints: &'a mut NextFitHints,
    /// The memory's address, a multiple of [`GRANULE`].
    pub(super) base: usize,
    pub(super) len: usize,
}

impl Bitmap<'_> {
    /// Allocates `layout`, and returns its offset in bytes.
    pub(super) fn allocate(&mut self, layout: Layout) -> Option<usize> {
        let count = layout.size().div_ceil(GRANULE);
        let align = layout.align().div_ceil(GRANULE);
        let start = [*self.hints.for_size(count), 0]
            .into_iter()
            .find_map(|from| self.search(from, count, align))?;
        self.toggle(start, start + count);
        *self.hints.for_size(count) = start + count;
        Some(start * GRANULE)
    }

    /// Frees what `allocate` returned.
    pub(super) fn free(&mut self, offset: usize, layout: Layout) {
        let (start, count) = (offset / GRANULE, layout.size().div_ceil(GRANULE));
        self.toggle(start, start + count);
        let hint = self.hints.for_size(count);
        *hint = start.min(*hint);
    }

    fn search(&self, mut start: usize, count: usize, align: usize) -> Option<usize> {
        let granules = self.len / GRANULE;
        loop {
            start = self.find(false, start, granules);
            start += (self.base / GRANULE + start).wrapping_neg() & (align - 1);
            let end = start.checked_add(count).filter(|&end| end <= granules)?;
            match self.find(true, start, end) {
                allocated if allocated < end => start = allocated,
                _ => return Some(start),
            }
        }
    }

    /// The first granule from `index` whose bit is `is_set`, or `end` if none is before it.
    fn find(&self, is_set: bool, mut index: usize, end: usize) -> usize {
        while let Some(&word) = self.words.get(index / BITS).filter(|_| index < end) {
            let matches = if is_set { word } else { !word } >> (index % BITS);
            if matches != 0 {
                return end.min(index + matches.trailing_zeros() as usize);
            }
            index += BITS - index % BITS;
        }
        end
    }

    fn toggle(&mut self, mut index: usize, end: usize) {
        while let Some(word) = self.words.get_mut(index / BITS).filter(|_| index < end) {
            let count = (BITS - index % BITS).min(end - index);
            *word ^= usize::MAX >> (BITS - count) << (index % BITS);
            index += count;
        }
    }
}
