//! A working copy of a queue's cursors.

use core::ops::{Deref, DerefMut};

/// If `IS_BATCH`, a copy of `T` that a loop keeps in registers. The compiler treats an atomic access as
/// touching all memory, so it would otherwise reload each field for every descriptor.
///
/// A single request, and any build that is optimised for size, works on the original.
pub(super) struct Cached<'a, T, const IS_BATCH: bool> {
    original: &'a mut T,
    #[cfg(not(optimize_for_size))]
    copy: T,
}

impl<'a, T: Copy, const IS_BATCH: bool> Cached<'a, T, IS_BATCH> {
    #[inline(always)]
    pub(super) fn new(original: &'a mut T) -> Self {
        Self {
            #[cfg(not(optimize_for_size))]
            copy: *original,
            original,
        }
    }

    #[inline(always)]
    pub(super) fn original(&mut self) -> &mut T {
        self.original
    }

    /// Calls `copy_changes` with the original and any copy, to write back the fields that have changed.
    #[inline(always)]
    pub(super) fn write_back(&mut self, _copy_changes: impl FnOnce(&mut T, &T)) {
        #[cfg(not(optimize_for_size))]
        if IS_BATCH {
            _copy_changes(self.original, &self.copy);
        }
    }
}

impl<T, const IS_BATCH: bool> Deref for Cached<'_, T, IS_BATCH> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        #[cfg(not(optimize_for_size))]
        if IS_BATCH {
            return &self.copy;
        }
        self.original
    }
}

impl<T, const IS_BATCH: bool> DerefMut for Cached<'_, T, IS_BATCH> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        #[cfg(not(optimize_for_size))]
        if IS_BATCH {
            return &mut self.copy;
        }
        self.original
    }
}

/// The `IS_BATCH` of a batch. In a build for size, batches share the code of single requests.
pub(super) const BATCH: bool = cfg!(not(optimize_for_size));
