//! One call on a slice or a range of sectors, divided into requests. It does no waiting, so blocking and
//! `async` calls share it.

use core::mem;

use super::limits::{Limits, STAGING_LEN};
use super::protocol::{HEADER_LEN, add_headers, check_status, data_direction, get_access};
use super::request::{Operation, Sector};
use crate::dma::AsSpan;
use crate::drivers::support::copy;
use crate::queue::{Access, AllocPolicy, Chain, Completion, Request, StagingPool};
use crate::wire::blk::{ID_BYTES, SECTOR_SIZE};
use crate::{Buffer, Error};

/// The most requests that a transfer keeps in flight.
const MAX_WINDOW: usize = 16;

/// What a call has yet to do.
pub(super) struct Job<'a> {
    pub(super) operation: Operation,
    /// The first sector that no request covers yet, and how many follow. A flush or a `GetId` counts as 1.
    pub(super) sector: u64,
    pub(super) sectors: u64,
    /// The bytes that have yet to be sent, and those that have yet to be received.
    pub(super) input: &'a [u8],
    pub(super) output: &'a mut [u8],
}

impl<'a> Job<'a> {
    /// A call with no slice.
    #[inline(always)]
    pub(super) fn new(operation: Operation, sector: u64, sectors: u64) -> Self {
        Self { operation, sector, sectors, input: &[], output: &mut [] }
    }

    #[inline(always)]
    pub(super) fn read(Sector(sector): Sector, output: &'a mut [u8]) -> Self {
        let sectors = output.len().div_ceil(SECTOR_SIZE) as u64;
        Self { output, ..Self::new(Operation::Read, sector, sectors) }
    }

    #[inline(always)]
    pub(super) fn write(Sector(sector): Sector, input: &'a [u8]) -> Self {
        Self {
            input,
            ..Self::new(Operation::Write, sector, input.len().div_ceil(SECTOR_SIZE) as u64)
        }
    }

    #[inline(always)]
    pub(super) fn check(&self, limits: &Limits) -> Result<(), Error> {
        let bytes = match self.len() {
            _ if self.sectors == 0 => return Ok(()),
            0 => self
                .sectors
                .checked_mul(SECTOR_SIZE as u64)
                .ok_or(Error::OutOfRange { capacity: limits.capacity.0 })?,
            len => len as u64,
        };
        limits.check(self.operation, Sector(self.sector), bytes)
    }

    /// The number of bytes in the slice.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.input.len() + self.output.len()
    }

    /// What remains after the first `len` bytes.
    #[inline(always)]
    pub(super) fn skip(mut self, len: usize) -> Self {
        self.advance((len / SECTOR_SIZE) as u32);
        self.advance_output(len);
        self
    }

    /// Moves past `sectors` that have been sent.
    #[inline(always)]
    pub(super) fn advance(&mut self, sectors: u32) {
        self.sector += u64::from(sectors);
        self.sectors -= u64::from(sectors);
        self.input =
            self.input.get((sectors as usize).wrapping_mul(SECTOR_SIZE)..).unwrap_or_default();
    }

    /// Moves past `len` bytes that have been received.
    #[inline(always)]
    pub(super) fn advance_output(&mut self, len: usize) {
        self.output = mem::take(&mut self.output).get_mut(len..).unwrap_or_default();
    }
}

/// One request of a transfer, with its data in a staging buffer.
pub(super) struct Staged {
    operation: Operation,
    sector: u64,
    sectors: u32,
    /// See [`Limits::max_segment_len`].
    max_segment_len: u32,
    buffer: Option<Buffer>,
}

impl Request for Staged {
    const HEADER_LEN: usize = HEADER_LEN;

    #[cfg_attr(not(optimize_for_size), inline(always))]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        if self.max_segment_len == 0 {
            return;
        }
        add_headers(chain, self.operation, self.sector, self.sectors);
        let mut rest = self.buffer.as_span();
        while !rest.is_empty() {
            let segment;
            (segment, rest) = rest.split_at(self.max_segment_len as usize);
            chain.push(segment, data_direction(self.operation));
        }
        chain.status();
    }

    #[inline(always)]
    fn access(&self) -> Access {
        get_access(self.operation, self.sector, self.sectors)
    }
}

/// A whole read or write, in one descriptor of a staging buffer.
pub(super) struct Contiguous {
    pub(super) is_write: bool,
    pub(super) sector: u64,
    pub(super) buffer: Buffer,
}

impl Contiguous {
    #[inline(always)]
    fn operation(&self) -> Operation {
        if self.is_write { Operation::Write } else { Operation::Read }
    }
}

impl Request for Contiguous {
    const HEADER_LEN: usize = HEADER_LEN;

    #[inline(always)]
    fn describe<'a>(&'a mut self, chain: &mut impl Chain<'a>) {
        let operation = self.operation();
        add_headers(chain, operation, self.sector, 0);
        chain.push(self.buffer.as_span(), data_direction(operation));
        chain.status();
    }

    #[inline(always)]
    fn access(&self) -> Access {
        get_access(self.operation(), self.sector, (self.buffer.len() / SECTOR_SIZE) as u32)
    }
}

/// A job that is being copied through staging buffers.
pub(super) struct Transfer<'a, 'b> {
    job: Job<'a>,
    limits: &'b Limits,
    staging: &'b StagingPool,
    /// The most bytes in a request. It shrinks if memory is short.
    max_len: usize,
    /// The most requests in flight, and how many are.
    window: usize,
    in_flight: usize,
    /// The sectors in the request that was prepared last.
    prepared_sectors: u32,
}

impl<'a, 'b> Transfer<'a, 'b> {
    #[inline(always)]
    pub(super) fn new(job: Job<'a>, limits: &'b Limits, staging: &'b StagingPool) -> Self {
        let max_len = STAGING_LEN.max(limits.data.block_size as usize);
        // A buffer that the pool does not keep must be allocated and zeroed, which several uses repay.
        let window = job.len() / (4 * STAGING_LEN);
        let window = window.max(staging.capacity()).min(MAX_WINDOW);
        Self { job, limits, staging, max_len, window, in_flight: 0, prepared_sectors: 0 }
    }

    #[inline(always)]
    pub(super) fn can_start(&self) -> bool {
        self.job.sectors != 0 && self.in_flight < self.window
    }

    /// Whether the device should see each request at once, so as to work while the next is copied.
    #[inline(always)]
    pub(super) fn kicks_each(&self) -> bool {
        self.job.operation == Operation::Write
    }

    /// Makes the next request.
    #[inline(always)]
    pub(super) fn prepare(&mut self, policy: AllocPolicy) -> Result<Staged, Error> {
        let Job { operation, sector, input, .. } = self.job;
        let mut sectors = self.job.sectors.min(self.limits.max_sectors(operation).into()) as u32;
        let mut buffer = None;
        if input.len() | self.job.output.len() != 0 {
            let len = (sectors as usize * SECTOR_SIZE).min(self.max_len);
            let min_len = if policy == AllocPolicy::Full {
                len
            } else {
                self.limits.data.block_size as usize
            };
            let staged = buffer.insert(self.staging.take(len, min_len)?);
            if staged.len() < len {
                self.max_len = staged.len();
            }
            sectors = (staged.len() / SECTOR_SIZE) as u32;
            if matches!(operation, Operation::GetId) {
                // A device may write only as far as the end of the name.
                staged.fill(0);
                let _ = staged.set_len(ID_BYTES);
            } else if !input.is_empty() {
                copy(staged, input);
            }
        }
        self.prepared_sectors = sectors;
        Ok(Staged {
            operation,
            sector,
            sectors,
            max_segment_len: self.limits.max_segment_len(operation),
            buffer,
        })
    }

    /// Records whether the request from `prepare` was started. If not, no more will fit at once.
    #[inline(always)]
    pub(super) fn record_start(&mut self, is_started: bool) {
        if is_started {
            self.job.advance(self.prepared_sectors);
            self.in_flight += 1;
        } else {
            self.window = self.in_flight;
        }
    }

    /// Takes in the oldest request's completion, and returns whether the transfer is finished.
    #[inline(always)]
    pub(super) fn complete(&mut self, done: Completion<Staged>) -> Result<bool, Error> {
        let result = check_status(done.written);
        if let Some(buffer) = done.request.buffer {
            if result.is_ok() && !self.job.output.is_empty() {
                let len = copy(self.job.output, &buffer);
                self.job.advance_output(len);
            }
            self.staging.put(buffer);
        }
        self.in_flight -= 1;
        result.map(|()| self.in_flight == 0 && self.job.sectors == 0)
    }
}
