//! Validates and executes block requests.

use std::collections::VecDeque;
use std::io;

use virtq::wire::blk::{self, DiscardWriteZeroes, Header, SECTOR_SIZE};
use virtq::wire::{Features, QueueIndex};

use super::storage::{Access, Storage};
use crate::devices::Queues;
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

pub(super) const SECTOR: u64 = SECTOR_SIZE as u64;

/// The maximum number of ranges in one discard or write of zeroes.
pub(super) const MAX_RANGES: u32 = 8;

/// A batch ends once it has transferred or cleared this many bytes, which bounds its duration.
const MAX_BATCH_BYTES: u64 = 64 << 20;

const MAX_HOST_ERRORS: usize = 16;

/// The storage of a block device, and the limits on its requests.
#[derive(Debug)]
pub(super) struct Disk {
    pub(super) storage: Storage,
    pub(super) access: Access,
    /// Errors that have not been taken, oldest first, each with a different message.
    pub(super) host_errors: VecDeque<io::Error>,
    pub(super) block_size: u32,
    pub(super) size_max: Option<u32>,
    pub(super) seg_max: Option<u32>,
    /// The configured limit on the sectors in a range.
    pub(super) range_limit: u32,
    pub(super) id: [u8; blk::ID_BYTES],
    /// The number of further requests to fail.
    pub(super) failure_count: usize,
    /// The bytes that the current batch has transferred or cleared.
    batch_bytes: u64,
    /// The alignment that the driver has agreed to: `block_size` with `BLK_SIZE`, or else one sector.
    alignment: u64,
}

/// A validated range of a discard or a write of zeroes, in bytes.
#[derive(Clone, Copy)]
struct Range {
    offset: u64,
    len: u64,
    flags: u32,
}

impl Disk {
    pub(super) fn new(storage: Storage, access: Access) -> Self {
        Self {
            storage,
            access,
            host_errors: VecDeque::new(),
            block_size: SECTOR as u32,
            size_max: None,
            seg_max: None,
            range_limit: 1 << 16,
            id: [0; blk::ID_BYTES],
            failure_count: 0,
            batch_bytes: 0,
            alignment: SECTOR,
        }
    }

    pub(super) fn max_range_sectors(&self) -> u32 {
        self.range_limit.max(self.block_size / SECTOR as u32)
    }

    /// The size in sectors.
    pub(super) fn capacity(&self) -> u64 {
        self.storage.len().div_ceil(SECTOR)
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        if self.access == Access::ReadOnly { Ok(()) } else { self.storage.flush() }
    }

    /// Serves one batch of requests from `queue`.
    pub(super) fn serve_queue(
        &mut self,
        queues: &mut Queues<'_>,
        queue: QueueIndex,
    ) -> Result<(), Violation> {
        let features = queues.features();
        self.batch_bytes = 0;
        self.alignment =
            if features.contains(blk::BLK_SIZE) { self.block_size.into() } else { SECTOR };
        queues.serve(queue, |chain| {
            if self.batch_bytes >= MAX_BATCH_BYTES {
                return Ok(Outcome::Later);
            }
            self.batch_bytes += chain.reader.remaining() + chain.writer.remaining();
            self.serve_request(chain, features)
        })
    }

    fn serve_request(
        &mut self,
        chain: &mut Chain<'_>,
        features: Features,
    ) -> Result<Outcome, Violation> {
        check_request_lens(chain.reader.remaining(), chain.writer.remaining())?;
        let header = chain.reader.read_value().unwrap_or_default();
        if !features.intersects(Features::VERSION_1 | Features::ANY_LAYOUT) {
            let ends = [chain.buffers().next(), chain.buffers().last()];
            if ends.map(|end| end.map(|buffer| buffer.len())) != [Some(16), Some(1)] {
                chain.note(violation!(
                    rules::LEGACY_FRAMING,
                    "the header or the status shares its descriptor"
                ));
            }
        }
        let status = self.execute_request(header, chain, features).unwrap_or_else(|violation| {
            chain.note(violation);
            blk::S_IOERR
        });
        chain.writer.write_zeroes(chain.writer.remaining() - 1);
        chain.writer.write(&[status]);
        Ok(Outcome::Done)
    }

    /// Executes a request, and returns the status for its last writable byte.
    fn execute_request(
        &mut self,
        header: Header,
        chain: &mut Chain<'_>,
        features: Features,
    ) -> Result<u8, Violation> {
        let sector = header.sector.get();
        let (readable_len, writable_len) = (chain.reader.remaining(), chain.writer.remaining() - 1);
        let request_type = header.type_.get();
        let is_write = matches!(request_type, Header::OUT | Header::DISCARD | Header::WRITE_ZEROES);
        if is_write && self.access == Access::ReadOnly {
            return Ok(blk::S_IOERR);
        }
        if let Some(remaining) = self.failure_count.checked_sub(1) {
            self.failure_count = remaining;
            return Ok(blk::S_IOERR);
        }
        if matches!(request_type, Header::IN | Header::OUT) {
            self.check_segments(chain, features)?;
        }
        let result = match request_type {
            Header::IN => {
                let offset = self.validate_extent("read", sector, writable_len, readable_len)?;
                self.storage.read(offset, writable_len, &mut chain.writer)
            }
            Header::OUT => {
                let offset = self.validate_extent("write", sector, readable_len, writable_len)?;
                self.storage.write(offset, &mut chain.reader)
            }
            Header::GET_ID => {
                if (readable_len, writable_len) != (0, blk::ID_BYTES as u64) {
                    return Err(violation!(
                        rules::BLK_ID,
                        "a request for the id has {readable_len} readable and {writable_len} writable bytes of data",
                        readable_len,
                        writable_len
                    ));
                }
                chain.writer.write(&self.id);
                Ok(())
            }
            Header::DISCARD | Header::WRITE_ZEROES => {
                let ranges = self.read_ranges(chain, writable_len)?;
                let ranges = ranges.iter().flatten();
                let allowed =
                    if request_type == Header::DISCARD { 0 } else { DiscardWriteZeroes::UNMAP };
                if let Some(&Range { flags, .. }) =
                    ranges.clone().find(|range| range.flags & !allowed != 0)
                {
                    chain.note(violation!(
                        rules::BLK_DISCARD,
                        "a range has flags {flags:#x}",
                        flags
                    ));
                    return Ok(blk::S_UNSUPP);
                }
                self.batch_bytes += ranges.clone().map(|range| range.len).sum::<u64>();
                ranges.copied().try_for_each(|Range { offset, len, flags }| match request_type {
                    Header::DISCARD => self.storage.discard(offset, len),
                    _ => self.storage.zero(offset, len, flags != 0),
                })
            }
            Header::FLUSH => {
                if sector != 0 {
                    chain.note(violation!(
                        rules::BLK_FLUSH,
                        "a flush names sector {sector}",
                        sector
                    ));
                }
                self.flush()
            }
            _ => return Ok(blk::S_UNSUPP),
        };
        // A driver that cannot flush must not be left with a write cache.
        let is_write_through = is_write && !features.contains(blk::FLUSH);
        let Err(error) =
            result.and_then(|()| if is_write_through { self.storage.flush() } else { Ok(()) })
        else {
            return Ok(blk::S_OK);
        };
        self.record_host_error(error);
        Ok(blk::S_IOERR)
    }

    #[cold]
    fn record_host_error(&mut self, error: io::Error) {
        let message = error.to_string();
        let is_new = self.host_errors.iter().all(|earlier| earlier.to_string() != message);
        if is_new && self.host_errors.len() < MAX_HOST_ERRORS {
            self.host_errors.push_back(error);
        }
    }

    /// Checks a read or a write against the negotiated limits. The header and the status
    /// may take a descriptor each, or share one with data.
    fn check_segments(&self, chain: &Chain<'_>, features: Features) -> Result<(), Violation> {
        if let Some(limit) = self.seg_max.filter(|_| features.contains(blk::SEG_MAX))
            && let count = chain.descriptor_count().saturating_sub(2)
            && count > limit as usize
        {
            return Err(violation!(
                rules::BLK_LIMITS,
                "a request has {count} data descriptors, and seg_max is {limit}",
                count,
                limit
            ));
        }
        let Some(limit) = self.size_max.filter(|_| features.contains(blk::SIZE_MAX)) else {
            return Ok(());
        };
        let max_len = chain.buffers().map(|buffer| buffer.len()).max().unwrap_or(0);
        if max_len.saturating_sub(size_of::<Header>()) > limit as usize {
            return Err(violation!(
                rules::BLK_LIMITS,
                "a descriptor has {max_len} bytes, and size_max is {limit}",
                max_len,
                limit
            ));
        }
        Ok(())
    }

    /// Reads and validates every range, before any is executed.
    fn read_ranges(
        &self,
        chain: &mut Chain<'_>,
        opposite_len: u64,
    ) -> Result<[Option<Range>; MAX_RANGES as usize], Violation> {
        let bytes = chain.reader.remaining();
        if !bytes.is_multiple_of(16) || !(1..=u64::from(MAX_RANGES)).contains(&(bytes / 16)) {
            return Err(violation!(
                rules::BLK_DISCARD,
                "a request has {bytes} bytes of ranges, and may have 1 to {max_count} of 16 each",
                bytes,
                max_count = MAX_RANGES
            ));
        }
        let validate_range = |range: DiscardWriteZeroes| {
            let (sectors, limit) = (range.num_sectors.get(), self.max_range_sectors());
            if sectors > limit {
                return Err(violation!(
                    rules::BLK_DISCARD,
                    "a range has {sectors} sectors, and may have {limit}",
                    sectors,
                    limit
                ));
            }
            let len = u64::from(sectors) * SECTOR;
            let offset = self.validate_extent("range", range.sector.get(), len, opposite_len)?;
            Ok(Range { offset, len, flags: range.flags.get() })
        };
        let mut ranges = [None; _];
        for range in &mut ranges {
            *range = chain.reader.read_value().map(validate_range).transpose()?;
        }
        Ok(ranges)
    }

    /// Validates a transfer of `len` bytes, which has `opposite_len` more in the wrong direction, and
    /// returns its byte offset.
    fn validate_extent(
        &self,
        operation: &'static str,
        sector: u64,
        len: u64,
        opposite_len: u64,
    ) -> Result<u64, Violation> {
        if opposite_len != 0 {
            return Err(violation!(
                rules::BLK_REQUEST,
                "a {operation} has {opposite_len} bytes of data in the wrong direction",
                "data descriptors have WRITE for a read, and lack it for a write",
                operation,
                opposite_len
            ));
        }
        let capacity = self.capacity();
        if !len.is_multiple_of(SECTOR)
            || sector.checked_add(len / SECTOR).is_none_or(|end| end > capacity)
        {
            return Err(violation!(
                rules::BLK_BOUNDS,
                "a {operation} covers {len} bytes at sector {sector}, on a disk of {capacity} sectors",
                "data is whole sectors of 512 bytes, and excludes the last writable byte, which is the status",
                operation,
                len,
                sector,
                capacity
            ));
        }
        let block = self.alignment;
        if !((sector * SECTOR) | len).is_multiple_of(block) {
            return Err(violation!(
                rules::BLK_LIMITS,
                "a {operation} covers {len} bytes at sector {sector}, on a disk with blocks of {block}",
                operation,
                len,
                sector,
                block
            ));
        }
        Ok(sector * SECTOR)
    }
}

/// As [`BlkDevice::check_request_lens`](super::BlkDevice::check_request_lens).
#[inline]
pub(super) fn check_request_lens(readable: u64, writable: u64) -> Result<(), Violation> {
    if readable >= size_of::<Header>() as u64 && writable != 0 {
        return Ok(());
    }
    Err(violation!(
        rules::BLK_REQUEST,
        "a request has {readable} readable and {writable} writable bytes",
        "it needs a readable 16-byte header first, and a status byte with WRITE last\n\
         every descriptor of the chain but the last has NEXT, and the first is the head",
        readable,
        writable
    ))
}
