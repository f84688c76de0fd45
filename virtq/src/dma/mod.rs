//! DMA allocation and address translation, provided by the kernel.
//!
//! | your kernel | use |
//! |---|---|
//! | Has a heap | `HeapPlatform`, with the `alloc` cargo feature |
//! | Has a frame allocator | [`FramePlatform`] |
//! | Has no allocator | [`Pool`] |
//! | Lets devices reach any kernel address, so that slices need no copy | [`DirectDma`] over any platform |
//! | Only one region is visible to devices | [`Carveout`] |
//! | Distrusts the host | [`Bounce`] over a [`Carveout`] |
//! | Has an IOMMU, or caches to maintain | Implement [`Platform`] |
//! | Has its own page cache | [`RawSpan`] |

mod allocation;
mod any;
mod bitmap;
mod bounce;
mod boxed;
mod buffer;
mod carveout;
mod direct;
mod frames;
#[cfg(feature = "alloc")]
mod heap;
mod page;
mod platform;
mod pool;

pub use any::AnyPlatform;
pub use bounce::Bounce;
pub use boxed::{PlatformArc, PlatformBox};
pub use buffer::{AsSpan, Buffer, RawSpan, Span};
pub use carveout::Carveout;
pub use direct::{DirectDma, DirectSlice, SegmentLimits};
pub use frames::FramePlatform;
#[cfg(feature = "alloc")]
pub use heap::HeapPlatform;
pub use page::Page;
pub use platform::{AddressSpace, Coherence, Direction, Platform, Profile, Region, Usage};
pub use pool::{Pool, PoolPlatform};

pub(crate) use allocation::SharedAllocation;
pub(crate) use boxed::ErasedSlice;
pub(crate) use direct::MappedSlice;
pub(crate) use page::PageSpan;
pub(crate) use platform::Domain;

/// The unit of DMA address translation and of buffer alignment.
pub const PAGE_SIZE: usize = 4096;
