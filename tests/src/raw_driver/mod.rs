//! A driver written from the standard, register by register and byte by byte. It shares no logic with
//! `virtq`'s drivers, and does whatever a test tells it to.

pub mod blk;
mod registers;
mod split_ring;

pub use registers::{
    QUEUE_READY, QUEUE_RESET, QUEUE_SELECT, QUEUE_SIZE, QUEUE_SIZE_MAX, RawDriver, Register, STATUS,
};
pub use split_ring::{Part, Ring, UNWRITTEN};
