//! Helpers that several drivers share.

use zerocopy::IntoBytes;

use crate::dma::PlatformBox;

/// A driver, or a `&mut` to one, with the way that it should [`Wait`](crate::Wait): for traits whose
/// methods block but take no such argument.
///
/// | around | it implements |
/// |---|---|
/// | A console, or a half of one | [`core::fmt::Write`]; the `embedded-io` traits, with that feature |
/// | A [vsock stream](crate::vsock::Stream), or a half of one | The `embedded-io` traits, with that feature |
/// | A [`Blk`](crate::Blk) in a `RefCell` | `BlockDevice`, with the `embedded-sdmmc` feature |
/// | An [`Rng`](crate::Rng) | `TryCryptoRng`, with the `rand_core` feature |
#[derive(Debug)]
pub struct Blocking<T, W>(pub T, pub W);

/// The per-queue drivers of a multi-queue device, kept off the stack until the caller takes them.
pub(super) struct QueueIter<T> {
    pub(super) slots: PlatformBox<[Option<T>]>,
    next: usize,
}

impl<T> QueueIter<T> {
    /// Every slot must be filled.
    pub(super) fn new(slots: PlatformBox<[Option<T>]>) -> Self {
        Self { slots, next: 0 }
    }
}

impl<T> Iterator for QueueIter<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let slot = self.slots.get_mut(self.next)?;
        self.next += 1;
        slot.take()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.slots.len() - self.next;
        (len, Some(len))
    }
}

impl<T> ExactSizeIterator for QueueIter<T> {}

/// Copies as many bytes as the shorter slice has, and returns that length.
pub(super) fn copy(to: &mut [u8], from: &[u8]) -> usize {
    let from = from.get(..to.len()).unwrap_or(from);
    // It always fits. `copy_from_slice` would link a panic where it is not inlined.
    let _ = from.write_to_prefix(to);
    from.len()
}
