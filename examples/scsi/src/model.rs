//! The device, for `virtq-emu`. It sees requests as bytes, whatever the transport and the ring.

use virtq::DeviceType;
use virtq::wire::{ByteOrder, Le16, Le32};
use virtq::zerocopy::{FromBytes, IntoBytes};
use virtq_emu::devices::{ConfigRules, Queues};
use virtq_emu::queue::{Chain, Outcome};
use virtq_emu::rules::Rule;
use virtq_emu::{Device, Violation};

use crate::wire::*;

/// A rule of this model's own. Reports cite it as they do the built-in ones.
pub const REQUEST: &Rule = &Rule {
    id: "scsi.request",
    section: "5.6.6.1",
    summary: "A request has its whole header, and writable bytes for its response and its data.",
};

/// A rule for the configuration space.
pub const READ_ONLY: &Rule = &Rule {
    id: "scsi.read-only",
    section: "5.6.4.1",
    summary: "Only `sense_size` and `cdb_size` are written.",
};

/// The size of the disk's blocks in bytes.
pub const BLOCK_SIZE: usize = 512;

/// A host with one read-only disk, which is target 0. It keeps the default `sense_size` and `cdb_size`.
#[derive(Debug)]
pub struct ScsiDevice {
    blocks: Vec<[u8; BLOCK_SIZE]>,
    /// The driver has not been told of the last reset.
    has_unit_attention: bool,
}

impl ScsiDevice {
    /// A disk with these contents.
    pub fn new(blocks: Vec<[u8; BLOCK_SIZE]>) -> Self {
        Self { blocks, has_unit_attention: true }
    }

    /// Checks that a request can be answered at all. It also suits `request_validator` in
    /// [`virtq_emu::queue::inspect`], which applies it to the chains in a memory dump.
    pub fn check_request_lens(readable: u64, writable: u64) -> Result<(), Violation> {
        if readable >= size_of::<Request>() as u64 && writable >= size_of::<Response>() as u64 {
            return Ok(());
        }
        let message = format!("a request has {readable} readable and {writable} writable bytes");
        Err(Violation::new(REQUEST, message).with_hint("it needs at least 51 and 108"))
    }

    fn handle_request(&mut self, chain: &mut Chain<'_>) -> Result<Outcome, Violation> {
        // An error stops the device.
        Self::check_request_lens(chain.reader.remaining(), chain.writer.remaining())?;
        let request: Request = chain.reader.read_value().unwrap_or_default();
        let capacity = chain.writer.remaining() - size_of::<Response>() as u64;
        let (mut response, mut data) = (Response::default(), Vec::new());
        let is_disk = matches!(request.lun, [1, 0, 0 | 0x40, 0, ..]);
        match is_disk.then(|| self.execute(&request.cdb)) {
            None => response.response = S_BAD_TARGET,
            Some(Ok(bytes)) if bytes.len() as u64 <= capacity => data = bytes,
            Some(Ok(bytes)) => {
                // A note goes in the report, and the device continues.
                let message =
                    format!("{} bytes of data do not fit {capacity} writable bytes", bytes.len());
                chain.note(Violation::new(REQUEST, message));
                response.response = S_OVERRUN;
            }
            Some(Err(sense_key)) => {
                (response.status, response.sense_len) = (CHECK_CONDITION, Le32::new(18));
                response.sense[..8].copy_from_slice(&[0x70, 0, sense_key, 0, 0, 0, 0, 10]);
            }
        }
        response.residual = Le32::new((capacity - data.len() as u64) as u32);
        chain.writer.write_value(response).expect("its length was checked");
        chain.writer.write(&data);
        Ok(Outcome::Done)
    }

    /// Returns a command's data, or its sense key.
    fn execute(&mut self, bytes: &[u8; CDB_SIZE]) -> Result<Vec<u8>, u8> {
        let cdb = Cdb16::read_from_bytes(&bytes[..16]).or(Err(ILLEGAL_REQUEST))?;
        let len = u32::from_be_bytes(cdb.len) as usize;
        let truncate = |data: &[u8], len: usize| Ok(data[..len.min(data.len())].to_vec());
        match (cdb.opcode, cdb.service_action) {
            (INQUIRY, 0) => {
                // SPC-3, with 31 more bytes after the fifth.
                let (peripheral, flags) = (0, [0, 5, 2, 31, 0, 0, 0]);
                let (vendor, product, revision) = (*b"virtq   ", *b"emulated disk   ", *b"1   ");
                let len = u16::from_be_bytes([bytes[3], bytes[4]]);
                truncate(
                    Inquiry { peripheral, flags, vendor, product, revision }.as_bytes(),
                    len.into(),
                )
            }
            _ if std::mem::take(&mut self.has_unit_attention) => Err(UNIT_ATTENTION),
            (SERVICE_ACTION_IN_16, READ_CAPACITY_16) => {
                let last_block = (self.blocks.len() as u64).wrapping_sub(1).to_be_bytes();
                let block_size = (BLOCK_SIZE as u32).to_be_bytes();
                truncate(&[Capacity { last_block, block_size }.as_bytes(), &[0; 20]].concat(), len)
            }
            (READ_16, _) => {
                let first = usize::try_from(u64::from_be_bytes(cdb.block_address)).ok();
                let blocks = first.and_then(|first| self.blocks.get(first..)?.get(..len));
                Ok(blocks.ok_or(ILLEGAL_REQUEST)?.concat())
            }
            _ => Err(ILLEGAL_REQUEST),
        }
    }
}

impl Device for ScsiDevice {
    fn device_type(&self) -> DeviceType {
        SCSI_HOST
    }

    fn queue_count(&self) -> u16 {
        3
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        let config = Config {
            num_queues: Le32::new(1),
            seg_max: Le32::new(2),
            max_sectors: Le32::new(0xffff),
            cmd_per_lun: Le32::new(16),
            sense_size: Le32::new(SENSE_SIZE as u32),
            cdb_size: Le32::new(CDB_SIZE as u32),
            max_target: Le16::new(255),
            ..Config::default()
        };
        order.convert(config).as_bytes().to_vec()
    }

    fn config_rules(&self) -> ConfigRules {
        let hint = "the host chooses its limits";
        ConfigRules::new::<Config>().read_only(0..20, READ_ONLY, hint).read_only(
            28..36,
            READ_ONLY,
            hint,
        )
    }

    fn reset(&mut self) {
        self.has_unit_attention = true;
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(REQUESTQ, |chain| self.handle_request(chain))
    }
}
