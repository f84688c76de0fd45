//! A table of descriptors in shared memory.

use core::marker::PhantomData;
use core::ptr::NonNull;

use zerocopy::transmute;

use super::MemoryAccess;
use crate::wire::{ByteOrder, Le64, Wire, packed, split};

/// A descriptor of either format, as the two words in which a [`Table`] moves it.
pub trait Entry: Wire {
    /// The descriptor's bytes.
    fn to_words(self) -> [Le64; 2];
    /// The descriptor with these bytes.
    fn from_words(words: [Le64; 2]) -> Self;
}

macro_rules! entry {
    ($descriptor:ty) => {
        impl Entry for $descriptor {
            #[inline(always)]
            fn to_words(self) -> [Le64; 2] {
                transmute!(self)
            }

            #[inline(always)]
            fn from_words(words: [Le64; 2]) -> Self {
                transmute!(words)
            }
        }
    };
}

entry!(split::Descriptor);
entry!(packed::Descriptor);

/// A view of a split ring's descriptor table, or of indirect tables.
#[derive(Debug)]
pub struct Table<D> {
    base: NonNull<[Le64; 2]>,
    entries: usize,
    order: ByteOrder,
    access: PhantomData<fn() -> D>,
}

impl<D> Clone for Table<D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D> Copy for Table<D> {}

// SAFETY: the view only makes atomic accesses, to memory that `new`'s caller keeps valid.
unsafe impl<D> Send for Table<D> {}

impl<D: MemoryAccess> Table<D> {
    /// Views `entries` descriptors at `base`.
    ///
    /// # Safety
    ///
    /// That memory is aligned to 8 bytes, and stays valid while any copy of the view is used.
    #[inline(always)]
    pub unsafe fn new(base: NonNull<u8>, entries: usize, order: ByteOrder) -> Self {
        Self { base: base.cast(), entries, order, access: PhantomData }
    }

    /// The number of descriptors.
    #[inline(always)]
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// Reads a descriptor, or returns `None` past the end.
    #[inline(always)]
    pub fn get<E: Entry>(&self, index: usize) -> Option<E> {
        if index >= self.entries {
            return None;
        }
        // SAFETY: the entry is in bounds, so `new`'s contract covers both its words.
        let words = unsafe {
            let word = self.base.add(index).cast::<Le64>();
            [D::load(word), D::load(word.add(1))]
        };
        Some(self.order.convert(E::from_words(words)))
    }

    /// Writes a descriptor, or nothing past the end.
    #[inline(always)]
    pub fn set<E: Entry>(&self, index: usize, entry: E) {
        if index >= self.entries {
            core::hint::cold_path();
            return;
        }
        // SAFETY: the entry is in bounds.
        unsafe { self.set_unchecked(index, entry) }
    }

    /// Writes a descriptor.
    ///
    /// # Safety
    ///
    /// `index` is below [`entries`](Self::entries).
    #[inline(always)]
    pub unsafe fn set_unchecked<E: Entry>(&self, index: usize, entry: E) {
        let [first, second] = self.order.convert(entry).to_words();
        // SAFETY: the entry is in bounds, so `new`'s contract covers both its words.
        unsafe {
            let word = self.base.add(index).cast::<Le64>();
            D::store(word, first);
            D::store(word.add(1), second);
        }
    }

    pub(super) fn base(&self) -> NonNull<u8> {
        self.base.cast()
    }
}
