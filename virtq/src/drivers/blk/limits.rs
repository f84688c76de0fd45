//! What a disk accepts.

use super::request::{Operation, Sector};
use crate::device::Device;
use crate::dma::SegmentLimits;
use crate::wire::blk::{self, SECTOR_SIZE};
use crate::wire::{Features, Field, Le32, QueueSize};
use crate::{DeviceType, Error, field};

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) capacity: Sector,
    pub(super) features: Features,
    /// The block size is at least a sector, and one request can carry a block.
    pub(super) data: SegmentLimits,
    /// The most sectors, in whole blocks, that one request of each kind can cover.
    max_data_sectors: u32,
    max_discard_sectors: u32,
    max_zero_sectors: u32,
}

/// The most data in one request, which keeps its chain under 4 GiB.
const MAX_REQUEST_LEN: u32 = 1 << 31;

/// The most bytes in one staging buffer, unless a block is larger.
pub(super) const STAGING_LEN: usize = 64 * 1024;

/// A header, data and a status. Even an indirect table may be no longer than the ring.
const MIN_QUEUE_SIZE: u16 = 3;

/// Each optional field, with its feature. For a limit, real devices write 0 to mean the default.
const OPTIONAL: [(Features, Field<Le32>); 5] = [
    (blk::BLK_SIZE, field!(blk::Config, blk_size)),
    (blk::SIZE_MAX, field!(blk::Config, size_max)),
    (blk::SEG_MAX, field!(blk::Config, seg_max)),
    (blk::DISCARD, field!(blk::Config, max_discard_sectors)),
    (blk::WRITE_ZEROES, field!(blk::Config, max_write_zeroes_sectors)),
];

/// As in Linux, a disk with no `seg_max` takes one data segment. Firecracker depends on that.
const DEFAULTS: [u32; 5] = [SECTOR_SIZE as u32, u32::MAX, 1, u32::MAX, u32::MAX];

impl Limits {
    #[inline(never)]
    pub(super) fn read(device: &Device, queue_size: QueueSize) -> Result<Self, Error> {
        let features = device.features();
        let (capacity, values) = device.with_config(|config| {
            let mut values = DEFAULTS;
            for (value, &(feature, field)) in values.iter_mut().zip(&OPTIONAL) {
                if features.contains(feature) {
                    let configured = config.get(field)?.get();
                    if configured != 0 || feature == blk::BLK_SIZE {
                        *value = configured;
                    }
                }
            }
            Ok((config.get(field!(blk::Config, capacity))?.get(), values))
        })?;
        let [block_size, size_max, seg_max, max_discard_sectors, max_zero_sectors] = values;
        if block_size < SECTOR_SIZE as u32 || block_size & (block_size - 1) != 0 {
            return Err(Error::BadConfig(OPTIONAL[0].1.offset()));
        } else if queue_size.get() < MIN_QUEUE_SIZE {
            return Err(Error::QueueTooSmall { entries: queue_size.get(), needed: MIN_QUEUE_SIZE });
        }
        let block_sectors = block_size / SECTOR_SIZE as u32;
        let (max_segments, max_segment_len) =
            (seg_max.min(u32::from(queue_size.get()) - 2), size_max.min(MAX_REQUEST_LEN));
        let max_len = (u64::from(max_segments) * u64::from(max_segment_len))
            .min(MAX_REQUEST_LEN.into()) as u32;
        if max_len < block_size {
            return Err(Error::BadConfig(OPTIONAL[1].1.offset()));
        }
        let to_blocks = |sectors: u32| sectors.max(block_sectors) & block_sectors.wrapping_neg();
        Ok(Self {
            capacity: Sector(capacity),
            features,
            data: SegmentLimits {
                max_segments,
                max_segment_len,
                block_size,
                // Shorter requests cost more than copying does.
                min_len: STAGING_LEN as u32 / 2,
            },
            max_data_sectors: to_blocks(max_len / SECTOR_SIZE as u32),
            max_discard_sectors: to_blocks(max_discard_sectors),
            max_zero_sectors: to_blocks(max_zero_sectors),
        })
    }

    /// The most sectors, in whole blocks, that one request can cover if its data is contiguous.
    #[inline(always)]
    pub(super) fn max_sectors(&self, operation: Operation) -> u32 {
        match operation {
            Operation::Discard { .. } => self.max_discard_sectors,
            Operation::WriteZeroes { .. } => self.max_zero_sectors,
            _ => self.max_data_sectors,
        }
    }

    /// The most bytes in one descriptor. It is 0 for a flush that the disk does not support, which has no
    /// descriptors, and is only a barrier.
    #[inline(always)]
    pub(super) fn max_segment_len(&self, operation: Operation) -> u32 {
        match operation {
            Operation::Flush if !self.features.contains(blk::FLUSH) => 0,
            Operation::GetId => u32::MAX,
            _ => self.data.max_segment_len,
        }
    }

    #[inline(always)]
    pub(super) fn round_down_to_blocks(&self, sectors: u32) -> u32 {
        sectors & (self.data.block_size / SECTOR_SIZE as u32).wrapping_neg()
    }

    /// Catches a caller's mistake before anything is sent.
    #[inline(always)]
    pub(super) fn check(
        &self,
        operation: Operation,
        start: Sector,
        bytes: u64,
    ) -> Result<(), Error> {
        let (Sector(capacity), block_size) = (self.capacity, self.data.block_size);
        let required = match operation {
            Operation::Read | Operation::Write => Features::empty(),
            Operation::Discard { .. } => blk::DISCARD,
            Operation::WriteZeroes { .. } => blk::WRITE_ZEROES,
            Operation::GetId if bytes < blk::ID_BYTES as u64 => {
                return Err(Error::BufferTooSmall { needed: blk::ID_BYTES });
            }
            Operation::Flush | Operation::GetId => return Ok(()),
        };
        if self.features.contains(blk::RO) && operation != Operation::Read {
            return Err(Error::ReadOnly);
        }
        if !self.features.contains(required) {
            return Err(Error::missing_features(DeviceType::BLOCK, required));
        }
        let offset = start.0.wrapping_mul(SECTOR_SIZE as u64);
        if bytes == 0 || (offset | bytes) & u64::from(block_size - 1) != 0 {
            return Err(Error::PartialBlock { block_size });
        }
        match start.0.checked_add(bytes / SECTOR_SIZE as u64) {
            Some(end) if end <= capacity => Ok(()),
            _ => Err(Error::OutOfRange { capacity }),
        }
    }
}
