//! Atomic accessors and barriers for memory shared with the other side.
//!
//! Every ring load, store and barrier, in the driver and in the emulator, goes through
//! [`MemoryAccess`]. [`AtomicAccess`] is the production accessor; tests substitute a model checker or an
//! audit. The views ([`SplitRing`], [`PackedRing`], [`Table`]) give each word one access width and keep
//! every access in bounds.

mod access;
mod barrier;
mod packed;
mod ring_layout;
mod split;
mod table;

pub use access::{AtomicAccess, MemoryAccess, PrefetchKind, Word};
pub use barrier::{Barrier, BarrierScope};
pub use packed::{IdFlags, PackedRing};
pub use split::{Side, SplitRing, is_event_stale};
pub use table::{Entry, Table};

mod header;
pub(crate) use header::{FIRST_HEADER, HeaderArea, header_block_len};
pub(crate) use split::EVENT_REFRESH_INTERVAL;
