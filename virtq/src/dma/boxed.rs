//! `Box` and `Arc` in a platform's private memory.

use core::alloc::Layout;
use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::any::{AnyPlatform, RefCount};
use super::platform::Platform;
use crate::Error;

/// Uninitialised private memory, which frees itself. It is not generic, so every box shares its code.
struct PrivateAllocation {
    pointer: NonNull<u8>,
    layout: Layout,
    platform: AnyPlatform,
}

/// Allocates `size` bytes at a multiple of `align`, and at least one, as a platform requires.
#[inline(never)]
fn allocate(platform: &AnyPlatform, size: usize, align: usize) -> Option<NonNull<u8>> {
    if size > isize::MAX as usize - align {
        return None;
    }
    // SAFETY: `align` is a type's, and rounding `size` up to it does not overflow.
    platform.alloc_private(unsafe { Layout::from_size_align_unchecked(size.max(1), align) })
}

impl Drop for PrivateAllocation {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: `allocate` returned the memory for this layout, and its value has been dropped.
        unsafe {
            let layout =
                Layout::from_size_align_unchecked(self.layout.size().max(1), self.layout.align());
            self.platform.free_private(self.pointer, layout);
        }
    }
}

/// A `Box` in a platform's private memory, for a driver's state that is too large for a kernel stack.
///
/// ```
/// use virtq::dma::{AnyPlatform, PlatformBox};
/// # let platform = AnyPlatform::new(virtq_emu::Machine::new().platform())?;
///
/// let squares = PlatformBox::slice(&platform, 4, |index| index * index)?;
/// assert_eq!(*squares, [0, 1, 4, 9]);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct PlatformBox<T: ?Sized> {
    value: NonNull<T>,
    platform: ManuallyDrop<AnyPlatform>,
    owns: PhantomData<T>,
}

// SAFETY: as for `Box`.
unsafe impl<T: ?Sized + Send> Send for PlatformBox<T> {}
// SAFETY: as for `Box`.
unsafe impl<T: ?Sized + Sync> Sync for PlatformBox<T> {}

impl<T: ?Sized> PlatformBox<T> {
    /// # Safety
    ///
    /// `allocate` returned `value`'s memory from `platform`, and it is initialised.
    #[inline(always)]
    unsafe fn from_raw(value: NonNull<T>, platform: &AnyPlatform) -> Self {
        Self { value, platform: ManuallyDrop::new(platform.clone()), owns: PhantomData }
    }

    /// Boxes `value` as a trait object.
    ///
    /// # Safety
    ///
    /// `unsize` is `|pointer| pointer`: a coercion and nothing more.
    #[inline(always)]
    pub(crate) unsafe fn new_unsized<V>(
        platform: &AnyPlatform,
        value: V,
        unsize: impl FnOnce(NonNull<V>) -> NonNull<T>,
    ) -> Result<Self, Error> {
        let pointer = allocate(platform, size_of::<V>(), align_of::<V>());
        let pointer = pointer.ok_or(Error::OutOfMemory { bytes: size_of::<V>() })?.cast::<V>();
        // SAFETY: the allocation fits a `V`.
        unsafe {
            pointer.write(value);
            Ok(Self::from_raw(unsize(pointer), platform))
        }
    }

    /// The value's address, which stays the same when the box moves.
    pub(crate) fn as_ptr(&self) -> NonNull<T> {
        self.value
    }
}

impl<T> PlatformBox<T> {
    /// Moves `value` into private memory.
    #[inline(always)]
    pub fn new(platform: &AnyPlatform, value: T) -> Result<Self, Error> {
        // SAFETY: the closure changes nothing.
        unsafe { Self::new_unsized(platform, value, |pointer| pointer) }
    }
}

impl<T> PlatformBox<MaybeUninit<T>> {
    /// Allocates space for a `T`, so that [`write`](Self::write) can later build one in place, and cannot fail.
    #[inline(always)]
    pub fn new_uninit(platform: &AnyPlatform) -> Result<Self, Error> {
        Self::new(platform, MaybeUninit::uninit())
    }

    /// Initialises the box.
    #[inline(always)]
    pub fn write(self, value: T) -> PlatformBox<T> {
        let mut uninit = ManuallyDrop::new(self);
        MaybeUninit::write(&mut uninit, value);
        // SAFETY: the old box is not dropped, so its platform moves to the new one.
        let platform = unsafe { (&raw const uninit.platform).read() };
        PlatformBox { value: uninit.value.cast(), platform, owns: PhantomData }
    }
}

impl<T> PlatformBox<[T]> {
    /// A slice of `len` elements, each made in place by `element` from its index.
    #[inline(always)]
    pub fn slice(
        platform: &AnyPlatform,
        len: usize,
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self, Error> {
        let bytes = len.saturating_mul(size_of::<T>());
        let first = allocate(platform, bytes, align_of::<T>());
        let first = first.ok_or(Error::OutOfMemory { bytes })?.cast::<T>();
        // SAFETY: the allocation fits `len` elements, and each is written.
        unsafe {
            for index in 0..len {
                first.add(index).write(element(index));
            }
            Ok(Self::from_raw(NonNull::slice_from_raw_parts(first, len), platform))
        }
    }
}

impl<T: ?Sized> Deref for PlatformBox<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the box owns an initialised value.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for PlatformBox<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the box owns an initialised value.
        unsafe { self.value.as_mut() }
    }
}

impl<T: ?Sized> Drop for PlatformBox<T> {
    fn drop(&mut self) {
        let (pointer, layout) = (self.value.cast(), Layout::for_value::<T>(self));
        // SAFETY: the box owns the value and the platform, and neither is used again.
        unsafe {
            let platform = ManuallyDrop::take(&mut self.platform);
            let _allocation = PrivateAllocation { pointer, layout, platform };
            self.value.drop_in_place();
        }
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for PlatformBox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// A boxed slice whose element type is erased, so that code which is not generic can drop it.
pub(crate) struct ErasedSlice {
    first: NonNull<u8>,
    len: usize,
    platform: ManuallyDrop<AnyPlatform>,
    drop: unsafe fn(&mut Self),
}

// SAFETY: `new`'s caller answers for the thread that drops the elements.
unsafe impl Send for ErasedSlice {}

impl ErasedSlice {
    /// # Safety
    ///
    /// The result is dropped on another thread only if `T` is `Send`.
    #[inline(always)]
    pub(crate) unsafe fn new<T: 'static>(slice: PlatformBox<[T]>) -> Self {
        unsafe fn drop_as<T>(erased: &mut ErasedSlice) {
            let value = NonNull::slice_from_raw_parts(erased.first.cast::<T>(), erased.len);
            // SAFETY: these are the fields of the box that `new` took, and they are not used again.
            let platform = unsafe { (&raw const erased.platform).read() };
            drop(PlatformBox { value, platform, owns: PhantomData });
        }
        let slice = ManuallyDrop::new(slice);
        // SAFETY: the box is never dropped, so its platform moves here.
        let platform = unsafe { (&raw const slice.platform).read() };
        Self { first: slice.value.cast(), len: slice.value.len(), platform, drop: drop_as::<T> }
    }
}

impl Drop for ErasedSlice {
    fn drop(&mut self) {
        // SAFETY: `new` paired the function with the slice.
        unsafe { (self.drop)(self) }
    }
}

/// A one-word `Arc` in a platform's private memory, for state that a driver's handles share.
///
/// ```
/// use virtq::dma::{AnyPlatform, PlatformArc};
/// # let platform = AnyPlatform::new(virtq_emu::Machine::new().platform())?;
///
/// let first = PlatformArc::new(&platform, 7)?;
/// let second = first.clone();
/// drop(first);
/// assert_eq!(*second, 7);
/// # Ok::<(), virtq::Error>(())
/// ```
pub struct PlatformArc<T>(NonNull<ArcInner<T>>, PhantomData<T>);

#[repr(C)]
struct ArcInner<T> {
    value: T,
    count: RefCount,
    platform: ManuallyDrop<AnyPlatform>,
}

// SAFETY: as for `Arc`.
unsafe impl<T: Send + Sync> Send for PlatformArc<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for PlatformArc<T> {}

impl<T> PlatformArc<T> {
    /// Moves `value` into private memory.
    #[inline(always)]
    pub fn new(platform: &AnyPlatform, value: T) -> Result<Self, Error> {
        let bytes = size_of::<ArcInner<T>>();
        let inner = allocate(platform, bytes, align_of::<ArcInner<T>>());
        let inner = inner.ok_or(Error::OutOfMemory { bytes })?.cast();
        let platform = ManuallyDrop::new(platform.clone());
        // SAFETY: the allocation fits an `ArcInner`.
        unsafe { inner.write(ArcInner { value, count: RefCount::new(), platform }) };
        Ok(Self(inner, PhantomData))
    }

    /// The platform that holds the value.
    #[inline(always)]
    pub fn platform(&self) -> &AnyPlatform {
        &self.inner().platform
    }

    /// The value, for writing, if this is the only handle.
    #[inline]
    pub fn get_mut(&mut self) -> Option<&mut T> {
        // SAFETY: there is no other handle, and this one is borrowed exclusively.
        self.inner().count.is_unique().then(|| unsafe { &mut (*self.0.as_ptr()).value })
    }

    #[inline(always)]
    fn inner(&self) -> &ArcInner<T> {
        // SAFETY: this handle keeps the allocation alive.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Deref for PlatformArc<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner().value
    }
}

impl<T> Clone for PlatformArc<T> {
    fn clone(&self) -> Self {
        self.inner().count.increment();
        Self(self.0, PhantomData)
    }
}

impl<T> Drop for PlatformArc<T> {
    fn drop(&mut self) {
        if self.inner().count.decrement() {
            // SAFETY: that was the last handle, so the allocation is a box again.
            let platform = unsafe { (&raw const (*self.0.as_ptr()).platform).read() };
            drop(PlatformBox { value: self.0, platform, owns: PhantomData });
        }
    }
}

/// A one-word box: a [`PlatformArc`] that is never cloned.
pub(super) struct ThinBox<T>(ManuallyDrop<PlatformArc<T>>);

impl<T> ThinBox<T> {
    #[inline(always)]
    pub(super) fn new(platform: &AnyPlatform, value: T) -> Option<Self> {
        Some(Self(ManuallyDrop::new(PlatformArc::new(platform, value).ok()?)))
    }
}

impl<T> Deref for ThinBox<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for ThinBox<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only handle, and it is borrowed exclusively.
        unsafe { &mut (*self.0.0.as_ptr()).value }
    }
}

impl<T> Drop for ThinBox<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Passing the pointer by value lets a hot loop keep the box in a register.
        #[inline(never)]
        fn free<T>(_: PlatformArc<T>) {}
        // SAFETY: the handle is not used again.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}
