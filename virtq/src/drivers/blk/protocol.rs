//! What every request to a disk has, wherever its data is: its headers, its access and its status.

use core::hint::cold_path;

use super::request::Operation;
use crate::Error;
use crate::dma::Direction;
use crate::queue::{Access, Chain, Written};
use crate::wire::blk::{self, DiscardWriteZeroes, Header};
use crate::wire::{Le32, Le64};

/// The most bytes that [`add_headers`] adds.
pub(super) const HEADER_LEN: usize = size_of::<Header>() + size_of::<DiscardWriteZeroes>();

/// The device's result. The used length plays no part: many devices get it wrong.
#[inline(always)]
pub(super) fn check_status(written: Written) -> Result<(), Error> {
    match written.status() {
        blk::S_OK => Ok(()),
        status => {
            cold_path();
            Err(match status {
                blk::S_IOERR => Error::Io,
                blk::S_UNSUPP => Error::Unsupported,
                _ => Error::BadReply,
            })
        }
    }
}

#[inline(always)]
pub(super) fn encode_header(operation: Operation, sector: u64) -> Header {
    let (type_, sector) = match operation {
        Operation::Read => (Header::IN, sector),
        Operation::Write => (Header::OUT, sector),
        Operation::Flush => (Header::FLUSH, 0),
        Operation::GetId => (Header::GET_ID, 0),
        Operation::Discard { .. } => (Header::DISCARD, 0),
        Operation::WriteZeroes { .. } => (Header::WRITE_ZEROES, 0),
    };
    Header { type_: Le32::new(type_), reserved: Le32::new(0), sector: Le64::new(sector) }
}

/// Adds what comes before the data. Some monitors need the header, the data and the status in descriptors
/// of their own.
#[inline(always)]
pub(super) fn add_headers<'a>(
    chain: &mut impl Chain<'a>,
    operation: Operation,
    sector: u64,
    sectors: u32,
) {
    chain.header(encode_header(operation, sector));
    let flags = match operation {
        Operation::Discard { .. } => 0,
        Operation::WriteZeroes { .. } => DiscardWriteZeroes::UNMAP,
        _ => return,
    };
    let (sector, num_sectors, flags) = (Le64::new(sector), Le32::new(sectors), Le32::new(flags));
    chain.header(DiscardWriteZeroes { sector, num_sectors, flags });
}

#[inline(always)]
pub(super) fn data_direction(operation: Operation) -> Direction {
    if matches!(operation, Operation::Write) { Direction::ToDevice } else { Direction::FromDevice }
}

#[inline(always)]
pub(super) fn get_access(operation: Operation, sector: u64, sectors: u32) -> Access {
    let range = sector..sector.wrapping_add(sectors.into());
    match operation {
        Operation::GetId => Access::NONE,
        Operation::Flush => Access { range: 0..u64::MAX, is_write: false },
        Operation::Read => Access { range, is_write: false },
        _ => Access { range, is_write: true },
    }
}
