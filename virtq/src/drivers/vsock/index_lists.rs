//! Doubly linked lists of indices, so that no packet costs a search.

use crate::Error;
use crate::dma::{AnyPlatform, PlatformBox};

/// Several circular FIFO lists. Each index is in at most one, and otherwise links to itself.
pub(super) struct IndexLists {
    /// `(previous, next)` for each index, and then for each list's sentinel.
    links: PlatformBox<[(u32, u32)]>,
    index_count: usize,
}

impl IndexLists {
    pub fn new(platform: &AnyPlatform, index_count: usize, lists: usize) -> Result<Self, Error> {
        let unlinked = |index| (index as u32, index as u32);
        Ok(Self {
            links: PlatformBox::slice(platform, index_count + lists, unlinked)?,
            index_count,
        })
    }

    /// Appends `index` to `list`, unless it is in a list already.
    pub fn push(&mut self, list: usize, index: usize) {
        if self.links[index].1 as usize == index {
            let sentinel = self.index_count + list;
            let last = core::mem::replace(&mut self.links[sentinel].0, index as u32);
            self.links[index] = (last, sentinel as u32);
            self.links[last as usize].1 = index as u32;
        }
    }

    pub fn move_to(&mut self, list: usize, index: usize) {
        self.remove(index);
        self.push(list, index);
    }

    pub fn remove(&mut self, index: usize) {
        let (previous, next) = self.links[index];
        self.links[previous as usize].1 = next;
        self.links[next as usize].0 = previous;
        self.links[index] = (index as u32, index as u32);
    }

    #[inline]
    pub fn first(&self, list: usize) -> Option<usize> {
        self.iter(list).next()
    }

    #[inline]
    pub fn iter(&self, list: usize) -> impl Iterator<Item = usize> {
        let mut index = self.index_count + list;
        core::iter::from_fn(move || {
            index = self.links[index].1 as usize;
            (index < self.index_count).then_some(index)
        })
    }
}
