//! The block driver and a block device on another thread or in another process, with
//! a queue kept full between them.

use std::iter;
use std::ops::Range;
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use virtq::blk::{Operation, Request, Sector};
use virtq::wire::blk::SECTOR_SIZE;
use virtq::{Blk, Buffer, Halt, Wait, wait};
use virtq_emu::{Attached, BlkDevice, Interface, Machine, Model};

use crate::status::{self, Failure};
use crate::units::si;

const SECTOR: u64 = SECTOR_SIZE as u64;

/// Requests in flight: a few of the device's batches, so that both threads have work.
const DEPTH: usize = 96;

/// The device's side of a [`Disk`].
pub trait Host {
    /// A wait for the next completion.
    fn sleep(&self) -> impl Wait;

    /// The most specific cause of a driver error.
    fn explain_error(&self, error: virtq::Error) -> Failure;

    /// Fails if the device knows of a fault that the driver may not.
    fn check(&self) -> Result<(), Failure>;

    /// Kicks and interrupts so far.
    fn count_notifications(&self) -> (u64, u64);
}

impl Host for Attached<BlkDevice> {
    /// The host's disk may be arbitrarily slow, so there is no timeout.
    fn sleep(&self) -> impl Wait {
        Halt(|| {
            self.wait_for_interrupt(Duration::from_secs(1));
        })
    }

    /// A request that the host's file failed is no fault of the driver's or the device's.
    fn explain_error(&self, error: virtq::Error) -> Failure {
        self.with(BlkDevice::take_host_error).map_or(error.into(), Failure::input)
    }

    fn check(&self) -> Result<(), Failure> {
        status::check_rules(self)
    }

    fn count_notifications(&self) -> (u64, u64) {
        let counters = self.counters();
        (counters.kicks, counters.interrupts)
    }
}

pub struct Disk<H = Attached<BlkDevice>> {
    driver: Blk,
    pub device: H,
    free_buffers: Vec<Buffer>,
    request_len: usize,
    pub len: u64,
    request_count: u64,
    byte_count: u64,
    elapsed: Duration,
}

impl Disk {
    /// `request_len` is a whole number of sectors.
    pub fn new(device: BlkDevice, request_len: usize) -> Result<Self, Failure> {
        let len = device.image_len();
        let machine = Machine::threaded();
        let device = machine.attach(device, Model::new(Interface::Mmio).unwatched());
        let driver = Blk::new(device.transport(), machine.platform())?;
        let interrupts = driver.device().interrupts();
        device.on_interrupt(move |_| {
            interrupts.handle();
        });
        Self::with_driver(driver, device, len, request_len)
    }
}

impl<H: Host> Disk<H> {
    /// A disk of `len` bytes, on a driver that is set up.
    pub fn with_driver(
        driver: Blk,
        device: H,
        len: u64,
        request_len: usize,
    ) -> Result<Self, Failure> {
        let free_buffers = (0..len.div_ceil(request_len as u64).min(DEPTH as u64))
            .map(|_| Buffer::new(driver.device().platform(), request_len))
            .collect::<Result<_, _>>()?;
        let (request_count, byte_count, elapsed) = Default::default();
        Ok(Self {
            driver,
            device,
            free_buffers,
            request_len,
            len,
            request_count,
            byte_count,
            elapsed,
        })
    }

    /// Writes the whole disk. `fill` gets each chunk and its offset.
    pub fn write(&mut self, fill: impl FnMut(&mut [u8], u64)) -> Result<(), Failure> {
        self.transfer(Operation::Write, iter::once(0..self.len), fill, |_, _| Ok(()))
    }

    /// Reads the whole disk. `consume` gets each chunk and its offset, in the device's order, without
    /// the padding of a last partial sector.
    pub fn read(
        &mut self,
        consume: impl FnMut(&[u8], u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.read_extents(iter::once(0..self.len), consume)
    }

    /// As `read`, for some ranges of bytes. They are whole sectors, or end where the disk does.
    pub fn read_extents(
        &mut self,
        extents: impl Iterator<Item = Range<u64>>,
        consume: impl FnMut(&[u8], u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.transfer(Operation::Read, extents, |_, _| {}, consume)
    }

    fn transfer(
        &mut self,
        operation: Operation,
        extents: impl Iterator<Item = Range<u64>>,
        fill: impl FnMut(&mut [u8], u64),
        consume: impl FnMut(&[u8], u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let request_len = self.request_len;
        let chunks = extents.flat_map(|Range { start, end }| {
            (start..end)
                .step_by(request_len)
                .map(move |offset| (offset, (end - offset).min(request_len as u64) as usize))
        });
        let start = Instant::now();
        let result = self.run_requests(operation, chunks, fill, consume);
        self.elapsed += start.elapsed();
        self.device.check().and(result)
    }

    /// Each of `chunks` is the offset and the length of a request.
    fn run_requests(
        &mut self,
        operation: Operation,
        chunks: impl Iterator<Item = (u64, usize)>,
        mut fill: impl FnMut(&mut [u8], u64),
        mut consume: impl FnMut(&[u8], u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (mut chunks, mut in_flight) = (chunks.peekable(), 0);
        while in_flight != 0 || chunks.peek().is_some() {
            while let Some(&(offset, len)) = chunks.peek()
                && let Some(mut payload) = self.free_buffers.pop()
            {
                payload.set_len(len.next_multiple_of(SECTOR_SIZE))?;
                fill(&mut payload, offset);
                let request = Request { operation, sector: Sector(offset / SECTOR), payload };
                match self.driver.submit(request) {
                    // Without indirect tables, a request takes several of the ring's entries.
                    Err(full) if full.error == virtq::Error::QueueFull && in_flight != 0 => {
                        self.free_buffers.push(full.request.payload);
                        break;
                    }
                    submitted => submitted.map_err(|rejected| rejected.error)?,
                }
                chunks.next();
                in_flight += 1;
            }
            self.driver.kick();

            let completion = wait::block_on(&mut self.driver, self.device.sleep(), Blk::pop);
            let completion = completion.map_err(|error| self.device.explain_error(error))?;
            let offset = completion.request.sector.0 * SECTOR;
            completion.result.map_err(|error| {
                let context = format!("the request at byte {offset} of the image failed");
                self.device.explain_error(error).context(context)
            })?;
            let len = (self.len - offset).min(completion.request.payload.len() as u64);
            consume(&completion.request.payload[..len as usize], offset)?;
            self.free_buffers.push(completion.request.payload);
            in_flight -= 1;
            self.request_count += 1;
            self.byte_count += len;
        }
        Ok(())
    }

    /// The figures for all transfers so far.
    pub fn format_summary(&self) -> String {
        let (kicks, interrupts) = self.device.count_notifications();
        let seconds = self.elapsed.as_secs_f64();
        format!(
            "requests    {} ({} a second)\n\
             bandwidth   {}/s ({} in {seconds:.2} s)\n\
             kicks       {kicks}\n\
             interrupts  {interrupts}",
            self.request_count,
            si(self.request_count as f64 / seconds),
            HumanBytes((self.byte_count as f64 / seconds) as u64),
            HumanBytes(self.byte_count),
        )
    }
}
