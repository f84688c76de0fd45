//! A reference-counted platform whose type is erased.

use core::alloc::Layout;
use core::any::Any;
use core::fmt;
use core::ptr::NonNull;

use portable_atomic::{AtomicUsize, Ordering};

use super::platform::{Platform, forward, out_of_memory};
use crate::Error;

/// The strong count of an `Arc`.
pub(super) struct RefCount(AtomicUsize);

impl RefCount {
    /// A count that reaches this stays above it, and the value leaks. Only `mem::forget` gets there.
    const SATURATED: usize = usize::MAX / 2;

    pub(super) fn new() -> Self {
        Self(AtomicUsize::new(1))
    }

    pub(super) fn is_unique(&self) -> bool {
        self.0.load(Ordering::Acquire) == 1
    }

    #[cfg_attr(optimize_for_size, inline(never))]
    pub(super) fn increment(&self) {
        if self.0.fetch_add(1, Ordering::Relaxed) >= Self::SATURATED {
            self.0.store(Self::SATURATED + Self::SATURATED / 2, Ordering::Relaxed);
        }
    }

    /// Returns whether that was the last reference.
    #[inline(always)]
    pub(super) fn decrement(&self) -> bool {
        self.0.fetch_sub(1, Ordering::AcqRel) == 1
    }
}

/// A one-word handle to a [`Platform`] of any type, so that drivers need no platform parameter.
pub struct AnyPlatform(NonNull<Header>);

struct Header {
    count: RefCount,
    /// Points at `Block::platform`.
    platform: NonNull<dyn Platform>,
    destroy: unsafe fn(NonNull<Header>),
}

#[repr(C)]
struct Block<P> {
    header: Header,
    platform: P,
}

// SAFETY: as for `Arc`; a platform is `Send` and `Sync`.
unsafe impl Send for AnyPlatform {}
// SAFETY: as for `Send`.
unsafe impl Sync for AnyPlatform {}

impl AnyPlatform {
    /// Moves `platform` into its own private memory. An `AnyPlatform` is not wrapped again.
    #[inline]
    pub fn new<P: Platform>(platform: P) -> Result<Self, Error> {
        if let Some(erased) = (&platform as &dyn Any).downcast_ref::<Self>() {
            return Ok(erased.clone());
        }
        let layout = Layout::new::<Block<P>>();
        let block = platform.alloc_private(layout).ok_or(out_of_memory(layout))?.cast::<Block<P>>();
        // SAFETY: the allocation fits a `Block`, so its field is in bounds and not null.
        unsafe {
            let header = Header {
                count: RefCount::new(),
                platform: NonNull::new_unchecked(&raw mut (*block.as_ptr()).platform),
                destroy: destroy::<P>,
            };
            block.write(Block { header, platform });
        }
        Ok(Self(block.cast()))
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: this handle keeps the block alive.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn inner(&self) -> &dyn Platform {
        // SAFETY: it points into the block, which this handle keeps alive.
        unsafe { self.header().platform.as_ref() }
    }
}

/// # Safety
///
/// `header` starts a `Block<P>` that has no handle left.
unsafe fn destroy<P: Platform>(header: NonNull<Header>) {
    // SAFETY: the caller's guarantee. The platform moves out first, so that it can free the block.
    unsafe {
        let platform = (&raw const (*header.cast::<Block<P>>().as_ptr()).platform).read();
        platform.free_private(header.cast(), Layout::new::<Block<P>>());
    }
}

// SAFETY: every method is the inner platform's.
unsafe impl Platform for AnyPlatform {
    forward!(self => self.inner(); shared, private, profile, cache, translate);
}

impl Clone for AnyPlatform {
    fn clone(&self) -> Self {
        self.header().count.increment();
        Self(self.0)
    }
}

impl Drop for AnyPlatform {
    fn drop(&mut self) {
        if self.header().count.decrement() {
            // SAFETY: that was the last handle.
            unsafe { (self.header().destroy)(self.0) }
        }
    }
}

impl fmt::Debug for AnyPlatform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyPlatform").field(&self.profile()).finish()
    }
}
