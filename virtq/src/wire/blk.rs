//! The block device (§5.2).

use super::{Features, Le16, Le32, Le64};

/// The unit of capacities and offsets, whatever the disk's block size.
pub const SECTOR_SIZE: usize = 512;

/// [`Config::size_max`] is valid.
pub const SIZE_MAX: Features = Features::bit(1);
/// [`Config::seg_max`] is valid.
pub const SEG_MAX: Features = Features::bit(2);
/// The disk is read-only.
pub const RO: Features = Features::bit(5);
/// [`Config::blk_size`] is valid.
pub const BLK_SIZE: Features = Features::bit(6);
/// The device supports [`Header::FLUSH`].
pub const FLUSH: Features = Features::bit(9);

/// The device has [`Config::num_queues`] queues.
pub const MQ: Features = Features::bit(12);
/// The device supports [`Header::DISCARD`].
pub const DISCARD: Features = Features::bit(13);
/// The device supports [`Header::WRITE_ZEROES`].
pub const WRITE_ZEROES: Features = Features::bit(14);

/// The length of the reply to [`Header::GET_ID`].
pub const ID_BYTES: usize = 20;

/// The status byte of a request that succeeded.
pub const S_OK: u8 = 0;
/// The status byte of a request that failed.
pub const S_IOERR: u8 = 1;
/// The status byte of a request that the device does not support.
pub const S_UNSUPP: u8 = 2;

crate::wire_struct! {
    /// The start of every request. The data follows, and then a status byte.
    #[doc(alias = "virtio_blk_req", alias = "virtio_blk_outhdr")]
    #[repr(C, align(8))]
    pub struct Header: size 16, align 8 {
        /// The request type: one of this struct's constants.
        0 => type_: Le32,
        /// Zero.
        4 => reserved: Le32,
        /// The first sector of the transfer.
        8 => sector: Le64,
    }

    /// The data of a discard or a write of zeroes is one or more of these.
    #[doc(alias = "virtio_blk_discard_write_zeroes")]
    #[repr(C, align(8))]
    pub struct DiscardWriteZeroes: size 16, align 8 {
        /// The first sector.
        0 => sector: Le64,
        /// The number of sectors.
        8 => num_sectors: Le32,
        /// Zero, or for a write of zeroes [`Self::UNMAP`].
        12 => flags: Le32,
    }

    /// The device's configuration.
    #[doc(alias = "virtio_blk_config")]
    #[repr(C, align(8))]
    pub struct Config: size 72, align 8 {
        /// The disk's size in sectors.
        0 => capacity: Le64,
        /// The maximum length of a data descriptor.
        8 => size_max: Le32,
        /// The maximum number of data descriptors in a request.
        12 => seg_max: Le32,
        /// The geometry's cylinders.
        16 => cylinders: Le16,
        /// The geometry's heads.
        18 => heads: u8,
        /// The geometry's sectors on a track.
        19 => sectors: u8,
        /// The size of a logical block in bytes.
        20 => blk_size: Le32,
        /// Log2 of the logical blocks in a physical one.
        24 => physical_block_exp: u8,
        /// The first logical block that starts a physical one.
        25 => alignment_offset: u8,
        /// The smallest efficient transfer, in blocks.
        26 => min_io_size: Le16,
        /// The largest efficient transfer, in blocks.
        28 => opt_io_size: Le32,
        /// 1 if the cache is write-back.
        32 => writeback: u8,
        /// Zero.
        33 => unused0: u8,
        /// The number of request queues.
        34 => num_queues: Le16,
        /// The maximum number of sectors in a discard segment.
        36 => max_discard_sectors: Le32,
        /// The maximum number of segments in a discard request.
        40 => max_discard_seg: Le32,
        /// The alignment of a discard, in sectors.
        44 => discard_sector_alignment: Le32,
        /// The maximum number of sectors in a write-zeroes segment.
        48 => max_write_zeroes_sectors: Le32,
        /// The maximum number of segments in a write-zeroes request.
        52 => max_write_zeroes_seg: Le32,
        /// 1 if writing zeroes may free storage.
        56 => write_zeroes_may_unmap: u8,
        /// Zero.
        57 => unused1: [u8; 3],
        /// The maximum number of sectors in a secure-erase segment.
        60 => max_secure_erase_sectors: Le32,
        /// The maximum number of segments in a secure-erase request.
        64 => max_secure_erase_seg: Le32,
        /// The alignment of a secure erase, in sectors.
        68 => secure_erase_sector_alignment: Le32,
    }
}

impl Header {
    /// Reads sectors.
    #[doc(alias = "VIRTIO_BLK_T_IN")]
    pub const IN: u32 = 0;
    /// Writes sectors.
    #[doc(alias = "VIRTIO_BLK_T_OUT")]
    pub const OUT: u32 = 1;
    /// Makes completed writes durable.
    pub const FLUSH: u32 = 4;
    /// Reads the device ID string.
    pub const GET_ID: u32 = 8;
    /// Deallocates sectors.
    pub const DISCARD: u32 = 11;
    /// Zeroes sectors.
    pub const WRITE_ZEROES: u32 = 13;
}

impl DiscardWriteZeroes {
    /// The device may deallocate the zeroed sectors.
    pub const UNMAP: u32 = 1;
}
