//! What virtio and SCSI define. A wrong size or offset here does not compile.
//!
//! virtio's fields are `Le` types, which `ByteOrder::convert` swaps for a legacy device on a big-endian
//! CPU. SCSI's are big-endian on every device, so they are bytes.
#![allow(missing_docs, reason = "the standards describe each of these")]

use virtq::DeviceType;
use virtq::wire::{Le16, Le32, QueueIndex};

pub const SCSI_HOST: DeviceType = DeviceType(8);
/// The first request queue. It follows the control and event queues, which a driver may leave unused.
pub const REQUESTQ: QueueIndex = QueueIndex(2);

pub const CDB_SIZE: usize = 32;
pub const SENSE_SIZE: usize = 96;

// Values of `Response::response`.
pub const S_OK: u8 = 0;
pub const S_OVERRUN: u8 = 1;
pub const S_BAD_TARGET: u8 = 3;
/// The highest value that a request queue returns.
pub const S_FAILURE: u8 = 9;

// Values of `Response::status`.
pub const GOOD: u8 = 0;
pub const CHECK_CONDITION: u8 = 2;

// Sense keys.
pub const ILLEGAL_REQUEST: u8 = 5;
pub const UNIT_ATTENTION: u8 = 6;

// Operation codes.
pub const INQUIRY: u8 = 0x12;
pub const READ_16: u8 = 0x88;
pub const SERVICE_ACTION_IN_16: u8 = 0x9e;
/// A service action of [`SERVICE_ACTION_IN_16`].
pub const READ_CAPACITY_16: u8 = 0x10;

virtq::wire_struct! {
    #[repr(C, align(4))]
    pub struct Config: size 36, align 4 {
        0 => num_queues: Le32,
        4 => seg_max: Le32,
        8 => max_sectors: Le32,
        12 => cmd_per_lun: Le32,
        16 => event_info_size: Le32,
        20 => sense_size: Le32,
        24 => cdb_size: Le32,
        28 => max_channel: Le16,
        30 => max_target: Le16,
        32 => max_lun: Le32,
    }

    #[repr(C)]
    pub struct Request: size 51, align 1 {
        0 => lun: [u8; 8],
        /// Only task management refers to it.
        8 => id: [u8; 8],
        16 => task_attr: u8,
        17 => prio: u8,
        18 => crn: u8,
        19 => cdb: [u8; CDB_SIZE],
    }

    /// The data of a read follows it.
    #[repr(C, align(4))]
    pub struct Response: size 108, align 4 {
        0 => sense_len: Le32,
        /// How many bytes of the data buffer were not transferred.
        4 => residual: Le32,
        8 => status_qualifier: Le16,
        10 => status: u8,
        11 => response: u8,
        12 => sense: [u8; SENSE_SIZE],
    }

    /// The command descriptor block of [`READ_16`] and [`SERVICE_ACTION_IN_16`].
    #[repr(C)]
    pub struct Cdb16: size 16, align 1 {
        0 => opcode: u8,
        1 => service_action: u8,
        2 => block_address: [u8; 8],
        /// In blocks for a read, and otherwise in bytes.
        10 => len: [u8; 4],
        14 => group: u8,
        15 => control: u8,
    }

    /// The standard data of [`INQUIRY`]. Its strings are ASCII, padded with spaces.
    #[repr(C)]
    pub struct Inquiry: size 36, align 1 {
        /// 0 for a disk that is connected.
        0 => peripheral: u8,
        1 => flags: [u8; 7],
        8 => vendor: [u8; 8],
        16 => product: [u8; 16],
        32 => revision: [u8; 4],
    }

    /// The start of the data of [`READ_CAPACITY_16`].
    #[repr(C)]
    pub struct Capacity: size 12, align 1 {
        0 => last_block: [u8; 8],
        8 => block_size: [u8; 4],
    }
}

impl Request {
    /// A command for logical unit 0 of `target`.
    pub fn new(target: u8, cdb: &[u8]) -> Self {
        let mut request = Self { lun: [1, target, 0x40, 0, 0, 0, 0, 0], ..Self::default() };
        request.cdb[..cdb.len()].copy_from_slice(cdb);
        request
    }
}

impl Cdb16 {
    pub fn new(opcode: u8, service_action: u8, block_address: u64, len: u32) -> Self {
        let (block_address, len) = (block_address.to_be_bytes(), len.to_be_bytes());
        Self { opcode, service_action, block_address, len, group: 0, control: 0 }
    }
}

impl Response {
    /// The sense key, in either format of sense data.
    pub fn sense_key(&self) -> Option<u8> {
        match self.sense.get(..self.sense_len.get() as usize)? {
            [0x70 | 0x71 | 0xf0 | 0xf1, _, key, ..] | [0x72 | 0x73, key, ..] => Some(key & 0xf),
            _ => None,
        }
    }
}
