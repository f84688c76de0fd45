//! The list of a balloon's pages. It cannot be linked through them, since the host discards their contents.

use core::iter;

use crate::Error;
use crate::dma::{AnyPlatform, PlatformBox};

const CHUNK_LEN: usize = 256;

/// A stack that grows and shrinks by a chunk at a time, so that it needs no large allocation.
pub(super) struct PageStack<T> {
    top: Option<PlatformBox<Chunk<T>>>,
    len: usize,
}

/// Every chunk but the top one is full, and none is empty.
struct Chunk<T> {
    slots: PlatformBox<[Option<T>]>,
    below: Option<PlatformBox<Self>>,
}

impl<T> PageStack<T> {
    pub(super) const fn new() -> Self {
        Self { top: None, len: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, platform: &AnyPlatform, page: T) -> Result<(), Error> {
        let index = self.len % CHUNK_LEN;
        if index == 0 {
            let slots = PlatformBox::slice(platform, CHUNK_LEN, |_| None)?;
            let chunk = PlatformBox::new_uninit(platform)?;
            self.top = Some(chunk.write(Chunk { slots, below: self.top.take() }));
        }
        if let Some(slot) = self.top.as_mut().and_then(|top| top.slots.get_mut(index)) {
            *slot = Some(page);
            self.len += 1;
        }
        Ok(())
    }

    /// It allocates nothing, so a kernel that is out of memory can deflate.
    pub(super) fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        let (top, index) = (self.top.as_mut()?, self.len % CHUNK_LEN);
        let page = top.slots.get_mut(index)?.take();
        if index == 0 {
            self.top = top.below.take();
        }
        page
    }

    pub(super) fn iter_from_top(&self) -> impl Iterator<Item = &T> {
        iter::successors(self.top.as_deref(), |chunk| chunk.below.as_deref())
            .flat_map(|chunk| chunk.slots.iter().rev().flatten())
    }
}

impl<T> Drop for PageStack<T> {
    /// Dropping the chunks recursively could overflow a kernel's stack.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
