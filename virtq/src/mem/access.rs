//! The trait that all shared accesses go through, and its production form.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, Ordering::Relaxed};

use zerocopy::transmute;

use super::{Barrier, BarrierScope, barrier};
use crate::wire::{Le16, Le32, Le64, Wire};

/// Loads, stores and barriers on memory shared with the other side.
///
/// # Safety
///
/// An implementation behaves as memory does: a load gives a value that was stored at that address,
/// and barriers order accesses as [`Barrier`] describes.
pub unsafe trait MemoryAccess: 'static {
    /// Reads one word, which the other side may be writing.
    ///
    /// # Safety
    ///
    /// `pointer` is aligned to the word's size, and points into live shared memory.
    unsafe fn load<W: Word>(pointer: NonNull<W>) -> W;

    /// Writes one word, which the other side may be reading.
    ///
    /// # Safety
    ///
    /// As for [`MemoryAccess::load`].
    unsafe fn store<W: Word>(pointer: NonNull<W>, value: W);

    /// Copies bytes that the other side has handed over.
    ///
    /// # Safety
    ///
    /// `from` points at `to.len()` bytes of live shared memory that no thread of this program is
    /// writing.
    unsafe fn read_bytes(from: NonNull<u8>, to: &mut [u8]);

    /// Fills bytes that the other side has handed over.
    ///
    /// # Safety
    ///
    /// `to` points at `from.len()` bytes of live shared memory that no thread of this program is
    /// using.
    unsafe fn write_bytes(to: NonNull<u8>, from: &[u8]);

    /// Orders the accesses before it against those after it.
    fn barrier(barrier: Barrier, scope: BarrierScope);

    /// Hints that the cache line at `pointer` is about to be used. Any address is allowed.
    #[inline(always)]
    fn prefetch(_at: *const u8, _kind: PrefetchKind) {}
}

/// Prefetches up to `count` entries of `entry` bytes from `first` on, in a ring of `size` at `base`.
/// When the other side is on another core, asking for a batch's lines together overlaps their trips.
#[inline(always)]
pub(super) fn prefetch_ring<D: MemoryAccess>(
    base: *const u8,
    entry: usize,
    size: usize,
    first: usize,
    count: usize,
    kind: PrefetchKind,
) {
    const LINE: usize = 64;
    // More lines than this cannot be on their way at once.
    const MAX_BYTES: usize = 32 * LINE;
    let run = |mut pointer: *const u8, entries: usize| {
        let end = pointer.wrapping_add(entries * entry);
        while pointer < end {
            D::prefetch(pointer, kind);
            pointer = pointer.wrapping_add(LINE);
        }
    };
    let count = count.min(size).min(MAX_BYTES / entry);
    let before_end = count.min(size.saturating_sub(first));
    run(base.wrapping_add(first * entry), before_end);
    run(base, count - before_end);
}

/// How a prefetched line will be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrefetchKind {
    /// Loads.
    Read,
    /// Stores.
    Write,
}

/// The production accessor: relaxed atomics and fences. A volatile access that races is undefined in
/// Rust; an atomic one is not.
#[derive(Clone, Copy, Debug)]
pub struct AtomicAccess;

// SAFETY: every method is the plain memory operation that it names.
unsafe impl MemoryAccess for AtomicAccess {
    #[inline(always)]
    unsafe fn load<W: Word>(pointer: NonNull<W>) -> W {
        // SAFETY: the caller's guarantee.
        unsafe { W::load(pointer) }
    }

    #[inline(always)]
    unsafe fn store<W: Word>(pointer: NonNull<W>, value: W) {
        // SAFETY: the caller's guarantee.
        unsafe { W::store(pointer, value) }
    }

    #[inline(always)]
    unsafe fn read_bytes(from: NonNull<u8>, to: &mut [u8]) {
        // SAFETY: the caller's guarantee; `to` is exclusive, so the two do not overlap.
        unsafe { from.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) }
    }

    #[inline(always)]
    unsafe fn write_bytes(to: NonNull<u8>, from: &[u8]) {
        // SAFETY: the caller's guarantee; nothing uses the target, so the two do not overlap.
        unsafe { to.as_ptr().copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }

    #[inline(always)]
    fn barrier(barrier: Barrier, scope: BarrierScope) {
        barrier::issue(barrier, scope);
    }

    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    fn prefetch(pointer: *const u8, kind: PrefetchKind) {
        macro_rules! hint {
            ($instruction:literal) => {
                // SAFETY: a prefetch never faults, and changes nothing that a program can see.
                unsafe {
                    core::arch::asm!($instruction, in(reg) pointer, options(nostack, readonly, preserves_flags))
                }
            };
        }
        match kind {
            #[cfg(target_arch = "x86_64")]
            PrefetchKind::Read => hint!("prefetcht0 [{}]"),
            #[cfg(target_arch = "x86_64")]
            PrefetchKind::Write => hint!("prefetchw [{}]"),
            #[cfg(target_arch = "aarch64")]
            PrefetchKind::Read => hint!("prfm pldl1keep, [{}]"),
            #[cfg(target_arch = "aarch64")]
            PrefetchKind::Write => hint!("prfm pstl1keep, [{}]"),
        }
    }
}

/// The unit of a shared access: a byte, [`Le16`], [`Le32`] or [`Le64`].
///
/// A 32-bit target moves an `Le64` as two halves. No decision rests on one being whole: the words
/// that hand work over are narrower.
pub trait Word: Wire + atomic::Atomic {}

impl Word for u8 {}
impl Word for Le16 {}
impl Word for Le32 {}
impl Word for Le64 {}

mod atomic {
    use core::ptr::NonNull;

    /// Both methods need what [`MemoryAccess::load`](super::MemoryAccess::load) does.
    pub trait Atomic: Sized {
        unsafe fn load(pointer: NonNull<Self>) -> Self;
        unsafe fn store(pointer: NonNull<Self>, value: Self);
    }
}

macro_rules! atomic_word {
    ($word:ty, $atomic:ty) => {
        // A byte's conversions change nothing.
        #[allow(clippy::useless_transmute)]
        impl atomic::Atomic for $word {
            #[inline(always)]
            unsafe fn load(pointer: NonNull<Self>) -> Self {
                // SAFETY: the caller promises a live word, aligned to its size.
                transmute!(unsafe { pointer.cast::<$atomic>().as_ref() }.load(Relaxed))
            }

            #[inline(always)]
            unsafe fn store(pointer: NonNull<Self>, value: Self) {
                // SAFETY: the caller promises a live word, aligned to its size.
                unsafe { pointer.cast::<$atomic>().as_ref() }.store(transmute!(value), Relaxed);
            }
        }
    };
}

atomic_word!(u8, AtomicU8);
atomic_word!(Le16, AtomicU16);
atomic_word!(Le32, AtomicU32);
#[cfg(target_pointer_width = "64")]
atomic_word!(Le64, core::sync::atomic::AtomicU64);

#[cfg(not(target_pointer_width = "64"))]
impl atomic::Atomic for Le64 {
    #[inline(always)]
    unsafe fn load(pointer: NonNull<Self>) -> Self {
        let half = pointer.cast::<Le32>();
        // SAFETY: both halves lie within the caller's word.
        transmute!(unsafe { [Le32::load(half), Le32::load(half.add(1))] })
    }

    #[inline(always)]
    unsafe fn store(pointer: NonNull<Self>, value: Self) {
        let half = pointer.cast::<Le32>();
        let [first, second]: [Le32; 2] = transmute!(value);
        // SAFETY: both halves lie within the caller's word.
        unsafe {
            Le32::store(half, first);
            Le32::store(half.add(1), second);
        }
    }
}
