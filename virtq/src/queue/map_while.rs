//! The iterator that a layer over a queue puts between the caller's requests and the batch loop.

/// As `Iterator::map_while`, but it keeps the size hint and is always inlined. Left out of line, it
/// would pass each request through memory.
pub(crate) struct MapWhile<'a, I, F>(pub(crate) &'a mut I, pub(crate) F);

impl<I: Iterator, T, F: FnMut(I::Item) -> Option<T>> Iterator for MapWhile<'_, I, F> {
    type Item = T;

    #[inline(always)]
    fn next(&mut self) -> Option<T> {
        (self.1)(self.0.next()?)
    }

    /// The lower bound holds unless a conversion fails. The loop uses it only to prefetch.
    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}
