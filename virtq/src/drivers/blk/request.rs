//! Zero-copy requests.

use crate::queue::Payload;
use crate::{Buffer, Error};

/// A position on a disk, or a disk's size, in units of 512 bytes whatever its block size.
///
/// It converts from `u64`, `usize` and `u32`, and from `i32`, which is the type of a bare literal. A negative
/// number is past the end of any disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sector(pub u64);

macro_rules! impl_from_integer {
    ($($integer:ty),+) => {$(
        impl From<$integer> for Sector {
            #[inline]
            fn from(sector: $integer) -> Self {
                Self(sector.try_into().unwrap_or(u64::MAX))
            }
        }
    )+};
}

impl_from_integer!(u64, usize, u32, i32);

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
// Whole words, so that a request has no padding to be moved a byte at a time.
#[repr(u32)]
pub enum Operation {
    /// Fill the payload from the disk.
    Read,
    /// Write the payload to the disk.
    Write,
    /// Make completed writes durable.
    Flush,
    /// Put the disk's serial number in the first 20 bytes of the payload.
    GetId,
    /// Deallocate sectors, which then read as anything.
    Discard {
        /// How many.
        sectors: u32,
    },
    /// Zero sectors. The disk may free the storage behind them.
    WriteZeroes {
        /// How many.
        sectors: u32,
    },
}

/// A zero-copy request. One that exceeds the disk's limits is sent as several, one after another,
/// and completes once.
#[derive(Debug)]
pub struct Request<P = Buffer> {
    /// What to do.
    pub operation: Operation,
    /// Where on the disk to start.
    pub sector: Sector,
    /// The memory. A read or a write moves all of it; a flush, a discard and a write of zeroes use none,
    /// so an empty buffer will do.
    pub payload: P,
}

/// A request that the disk has finished.
#[derive(Debug)]
#[must_use = "the request may have failed"]
pub struct Completion<P = Buffer> {
    /// The request, with its memory.
    pub request: Request<P>,
    /// Whether it succeeded.
    pub result: Result<(), Error>,
}

impl<P: Payload> Request<P> {
    /// Fills `payload` from the disk, starting at `sector`.
    #[inline]
    pub fn read(sector: impl Into<Sector>, payload: P) -> Self {
        let (operation, sector) = (Operation::Read, sector.into());
        Self { operation, sector, payload }
    }

    /// Writes `payload` to the disk, starting at `sector`.
    #[inline]
    pub fn write(sector: impl Into<Sector>, payload: P) -> Self {
        let (operation, sector) = (Operation::Write, sector.into());
        Self { operation, sector, payload }
    }

    /// Makes completed writes durable. On a disk that does not [support](super::Blk::supports_flush)
    /// flushes, it succeeds without reaching the device.
    #[inline]
    pub fn flush(payload: P) -> Self {
        Self { operation: Operation::Flush, sector: Sector(0), payload }
    }

    /// Deallocates `sectors` sectors, starting at `sector`.
    #[inline]
    pub fn discard(sector: impl Into<Sector>, sectors: u32, payload: P) -> Self {
        Self { operation: Operation::Discard { sectors }, sector: sector.into(), payload }
    }

    /// Zeroes `sectors` sectors, starting at `sector`.
    #[inline]
    pub fn write_zeroes(sector: impl Into<Sector>, sectors: u32, payload: P) -> Self {
        Self { operation: Operation::WriteZeroes { sectors }, sector: sector.into(), payload }
    }
}
