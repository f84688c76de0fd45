//! The driver: `no_std`, on any transport, ring and platform.

use virtq::device::{Device, Needs, Setup};
use virtq::queue::{Completion, Exchange, Query, Writable};
use virtq::wire::{Field, Le32, Wire};
use virtq::zerocopy::{FromBytes, IntoBytes};
use virtq::{Buffer, Error, Features, Options, Platform, Transport, Wait, field};

use crate::wire::*;

/// A disk reports each event, such as a reset, by failing one command with `UNIT_ATTENTION`.
const MAX_ATTEMPTS: usize = 4;

/// A request and its response, and then the data. QEMU needs the data in a descriptor of its own.
type Command = (Query, Writable);

/// A SCSI host. Each call addresses logical unit 0 of a target, and returns [`Error::Unsupported`] if
/// there is no such target or it lacks the command.
#[derive(Debug)]
pub struct Scsi(Exchange<Command>);

/// A target whose capacity has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    /// Its number on the host.
    pub target: u8,
    /// The number of blocks.
    pub block_count: u64,
    /// The size of a block in bytes.
    pub block_size: u32,
}

impl Scsi {
    /// Starts the device.
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        let needs = Needs { device_type: SCSI_HOST, features: Features::empty(), queues: 3 };
        let mut setup = Setup::new(transport, platform, needs, Options::new().queue_size(16))?;
        // These two fields determine the sizes of `Request` and `Response`.
        check_config(setup.device(), field!(Config, cdb_size), CDB_SIZE)?;
        check_config(setup.device(), field!(Config, sense_size), SENSE_SIZE)?;
        let requests = Exchange::new(&mut setup, REQUESTQ)?;
        setup.finish()?;
        Ok(Self(requests))
    }

    /// The device, for its interrupts and features.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Reads a target's type and names.
    pub fn inquire(&mut self, target: u8, wait: impl Wait) -> Result<Inquiry, Error> {
        let cdb = [INQUIRY, 0, 0, 0, size_of::<Inquiry>() as u8, 0];
        self.read_struct(Request::new(target, &cdb), wait)
    }

    /// Reads a disk's size.
    pub fn read_capacity(&mut self, target: u8, wait: impl Wait) -> Result<Disk, Error> {
        let cdb =
            Cdb16::new(SERVICE_ACTION_IN_16, READ_CAPACITY_16, 0, size_of::<Capacity>() as u32);
        let capacity: Capacity = self.read_struct(Request::new(target, cdb.as_bytes()), wait)?;
        // The device chose these numbers.
        match (
            u64::from_be_bytes(capacity.last_block).checked_add(1),
            u32::from_be_bytes(capacity.block_size),
        ) {
            (Some(block_count), block_size @ 1..=0x1_0000) => {
                Ok(Disk { target, block_count, block_size })
            }
            _ => Err(Error::BadReply),
        }
    }

    /// Reads `count` blocks, starting at block number `first`.
    pub fn read(
        &mut self,
        disk: Disk,
        first: u64,
        count: u16,
        wait: impl Wait,
    ) -> Result<Buffer, Error> {
        let (request, len) = encode_read(disk, first, count)?;
        self.execute(request, len, wait)
    }

    /// As [`read`](Self::read), from any number of tasks.
    pub async fn read_async(&self, disk: Disk, first: u64, count: u16) -> Result<Buffer, Error> {
        let (request, len) = encode_read(disk, first, count)?;
        for _ in 0..MAX_ATTEMPTS {
            let done = self.0.call_async(self.create_command(request, len)?).await?;
            if let Some(data) = self.take_data(done)? {
                return Ok(data);
            }
        }
        Err(Error::Io)
    }

    fn read_struct<T: Wire>(&mut self, request: Request, wait: impl Wait) -> Result<T, Error> {
        T::read_from_bytes(&self.execute(request, size_of::<T>(), wait)?).or(Err(Error::BadReply))
    }

    /// Sends `request`, and returns its `len` bytes of data.
    fn execute(
        &mut self,
        request: Request,
        len: usize,
        mut wait: impl Wait,
    ) -> Result<Buffer, Error> {
        for _ in 0..MAX_ATTEMPTS {
            let done = self.0.call(self.create_command(request, len)?, &mut wait)?;
            if let Some(data) = self.take_data(done)? {
                return Ok(data);
            }
        }
        Err(Error::Io)
    }

    fn create_command(&self, request: Request, len: usize) -> Result<Command, Error> {
        let query = Query::new(self.device(), request, size_of::<Response>())?;
        Ok((query, Writable(Buffer::new(self.device().platform(), len)?)))
    }

    /// Returns the data of a command that succeeded, or `None` for one that should be sent again.
    fn take_data(&self, done: Completion<Command>) -> Result<Option<Buffer>, Error> {
        let Completion { request: (query, Writable(data)), written } = done;
        let response =
            Response::read_from_bytes(query.response_buffer()).or(Err(Error::BadReply))?;
        let response = self.device().byte_order().convert(response);
        let is_complete =
            written.get()? == size_of::<Response>() + data.len() && response.residual.get() == 0;
        match (response.response, response.status, response.sense_key()) {
            (S_OK, GOOD, _) if is_complete => Ok(Some(data)),
            (S_OK, CHECK_CONDITION, Some(UNIT_ATTENTION)) => Ok(None),
            (S_OK, CHECK_CONDITION, Some(ILLEGAL_REQUEST)) | (S_BAD_TARGET, ..) => {
                Err(Error::Unsupported)
            }
            (S_OK, GOOD, _) => Err(Error::BadReply),
            (..=S_FAILURE, ..) => Err(Error::Io),
            _ => Err(Error::BadReply),
        }
    }
}

fn check_config(device: &Device, field: Field<Le32>, expected: usize) -> Result<(), Error> {
    let is_expected = device.read_config(field)?.get() as usize == expected;
    if is_expected { Ok(()) } else { Err(Error::BadConfig(field.offset())) }
}

/// Returns the request for a read, and the length of its data.
fn encode_read(disk: Disk, first: u64, count: u16) -> Result<(Request, usize), Error> {
    let Disk { target, block_count, block_size } = disk;
    if count == 0 {
        return Err(Error::PartialBlock { block_size });
    }
    if first.checked_add(count.into()).is_none_or(|end| end > block_count) {
        return Err(Error::OutOfRange {
            capacity: block_count.saturating_mul(block_size.into()) / 512,
        });
    }
    let cdb = Cdb16::new(READ_16, 0, first, count.into());
    Ok((
        Request::new(target, cdb.as_bytes()),
        usize::from(count).saturating_mul(block_size as usize),
    ))
}
