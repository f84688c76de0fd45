//! A disk that is stalled by throttling, or by a blkdebug breakpoint that holds one write.

use std::fs;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, ensure};
use serde_json::json;
use virtq::blk::Request;
use virtq::dma::DirectDma;
use virtq::queue::{Readable, Writable};
use virtq::{Blk, Buffer, Error, Features, Options, Queue, Spin, Wait, wait};

use super::Abandon::{self, Cancel, Timeout};
use super::Stall::{self, Permanent, Temporary};
use super::{
    Case, STALL_POLLS, TIMEOUT_POLLS, create_timeout, generate_bytes, has_queue_reset,
    poll_then_cancel,
};
use crate::qtest::machine::{Config, Machine, Monitor};

pub const CASES: &[Case] = &[
    Case::new("block/drop-reads", |config| drop_reads(config, 1)),
    Case::new("block/drop-reads-two-queues", |config| drop_reads(config, 2)),
    Case::new("block/drop-writes", |config| drop_writes(config, 1)),
    Case::new("block/drop-writes-two-queues", |config| drop_writes(config, 2)),
    Case::new("block/drop-stalled-writes-two-queues", drop_stalled_writes),
    Case::new("block/close", |config| close_queue(config, 1)),
    Case::new("block/close-two-queues", |config| close_queue(config, 2)),
    Case::new("block/timeout-read", |config| abandon_reads(config, Timeout, 1)),
    Case::new("block/timeout-read-two-queues", |config| abandon_reads(config, Timeout, 2)),
    Case::new("block/cancel-read", |config| abandon_reads(config, Cancel, 1)),
    Case::new("block/cancel-read-two-queues", |config| abandon_reads(config, Cancel, 2)),
    Case::new("block/timeout-write-then-write", |config| overwrite(config, Timeout, 1)),
    Case::new("block/timeout-write-then-write-two-queues", |config| overwrite(config, Timeout, 2)),
    Case::new("block/cancel-write-then-write", |config| overwrite(config, Cancel, 1)),
    Case::new("block/cancel-write-then-write-two-queues", |config| overwrite(config, Cancel, 2)),
    Case::new("block/timeout-write-then-flush", |config| flush(config, Timeout, 1)),
    Case::new("block/timeout-write-then-flush-two-queues", |config| flush(config, Timeout, 2)),
    Case::new("block/cancel-write-then-flush", |config| flush(config, Cancel, 1)),
    Case::new("block/cancel-write-then-flush-two-queues", |config| flush(config, Cancel, 2)),
    Case::new("block/queue-reset", reset_queue).only_if(has_queue_reset),
    Case::new("block/queue-reset-stalled", reset_stalled_queue),
    Case::new("block/direct-read-panic", |config| unwind_direct_read(config, Temporary)),
    Case::new("block/direct-read-panic-stalled", |config| unwind_direct_read(config, Permanent)),
    Case::new("block/direct-write-panic", |config| unwind_direct_write(config, Temporary)),
    Case::new("block/direct-write-panic-stalled", |config| unwind_direct_write(config, Permanent)),
    Case::new("block/recover", recover),
];

/// The length of each request.
const BLOCK_SIZE: usize = 4096;
const BLOCK_COUNT: u64 = 32;
const REQUEST_COUNT: u64 = 4;

/// The image's first contents, and two later versions.
const ORIGINAL: u64 = 0;
const FIRST_WRITE: u64 = 1;
const SECOND_WRITE: u64 = 2;

fn generate_block(version: u64, block: u64) -> Vec<u8> {
    generate_bytes(version * BLOCK_COUNT + block, BLOCK_SIZE)
}

fn get_sector(block: u64) -> u64 {
    block * BLOCK_SIZE as u64 / 512
}

struct Fixture {
    machine: Machine,
    queue_count: u16,
}

impl Fixture {
    fn start(config: &Config, queue_count: u16) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let image = (0..BLOCK_COUNT).flat_map(|block| generate_block(ORIGINAL, block));
        fs::write(directory.path().join("image"), image.collect::<Vec<_>>())?;
        let properties = format!("drive=disk,num-queues={queue_count},request-merging=off");
        let drive = "-drive file=blkdebug::image,format=raw,if=none,id=disk";
        let machine = Machine::start(config, directory, "virtio-blk", &properties, drive)?;
        Ok(Self { machine, queue_count })
    }

    /// Returns queue 0, and queue 1 if the disk has two.
    fn open(&self) -> Result<(Blk, Option<Blk>)> {
        let (transport, platform) = (self.machine.probe()?, self.machine.ram.clone());
        let mut queues = Blk::with_queues(transport, platform, Options::new(), self.queue_count)?;
        ensure!(
            queues.len() == usize::from(self.queue_count),
            "the disk has {} queues",
            queues.len()
        );
        Ok((queues.next().expect("the count was checked"), queues.next()))
    }

    /// Limits the disk to one byte a second and spends an hour of that, so that each request waits.
    fn stall(&self) -> Result<()> {
        set_throttle(&self.machine.monitor, 1)?;
        run_io_command(&self.machine.monitor, "read -q 0 4096")
    }

    /// Raises the limit to 50 requests a second, after the driver has polled `STALL_POLLS` times.
    fn schedule_resume(&self) {
        let monitor = self.machine.monitor.clone();
        let resume = move || set_throttle(&monitor, 50 * BLOCK_SIZE).unwrap();
        self.machine.bus.schedule(STALL_POLLS, resume);
    }

    /// Stalls the disk, submits a request for each of the first blocks, and waits until QEMU has them.
    fn submit_stalled(&self, disk: &mut Blk, create: fn(u64, Buffer) -> Request) -> Result<()> {
        self.stall()?;
        for block in 0..REQUEST_COUNT {
            let buffer = self.machine.create_buffer(&generate_block(FIRST_WRITE, block))?;
            disk.submit(create(get_sector(block), buffer)).map_err(Error::from)?;
        }
        disk.kick();
        self.wait_until_in_flight(REQUEST_COUNT)
    }

    fn wait_until_in_flight(&self, request_count: u64) -> Result<()> {
        self.machine.wait_until(|| Ok(self.machine.count_in_flight(0)? >= request_count))
    }

    /// Leaves a write of `FIRST_WRITE` to block 0 at a breakpoint, where later requests overtake it.
    /// It continues after the driver has polled `STALL_POLLS` times.
    fn abandon_write(&self, disk: &mut Blk, abandon: Abandon) -> Result<()> {
        let (monitor, data) = (self.machine.monitor.clone(), generate_block(FIRST_WRITE, 0));
        run_io_command(&monitor, "break write_aio held")?;
        let result = match abandon {
            Timeout => disk.write(0, &data, create_timeout()),
            Cancel => poll_then_cancel(disk.write_async(0, &data)),
        };
        ensure!(result == Err(Error::TimedOut), "the held write returned {result:?}");
        run_io_command(&monitor, "wait_break held")?;
        let resume = move || run_io_command(&monitor, "resume held").unwrap();
        self.machine.bus.schedule(STALL_POLLS, resume);
        Ok(())
    }

    /// Makes QEMU finish every request that it holds.
    fn drain(&self) -> Result<()> {
        self.machine.bus.run_scheduled();
        set_throttle(&self.machine.monitor, 0)?;
        run_io_command(&self.machine.monitor, "aio_flush")
    }

    /// Returns the version that the image has in `block`, or `None` if the block is corrupt.
    fn read_version(&self, block: u64) -> Result<Option<u64>> {
        let image = fs::read(self.machine.directory().join("image"))?;
        let data = &image[block as usize * BLOCK_SIZE..][..BLOCK_SIZE];
        let mut versions = [ORIGINAL, FIRST_WRITE, SECOND_WRITE].into_iter();
        Ok(versions.find(|&version| data == generate_block(version, block)))
    }

    /// Runs after queue 0 is gone. `other` must still read correctly, or report that the device stopped.
    fn finish(&self, other: Option<Blk>) -> Result<()> {
        self.drain()?;
        self.machine.ram.check_poison()?;
        if let Some(mut other) = other {
            let result = check_read(&mut other, BLOCK_COUNT - 1);
            result.or_else(|error| match error.downcast_ref() {
                Some(Error::Stopped) => Ok(()),
                _ => Err(error),
            })?;
        }
        self.machine.check_memory()
    }
}

/// A `bytes_per_second` of 0 removes the limit.
fn set_throttle(monitor: &Monitor, bytes_per_second: usize) -> Result<()> {
    let limits = json!({
        "device": "disk", "bps": bytes_per_second,
        "bps_rd": 0, "bps_wr": 0, "iops": 0, "iops_rd": 0, "iops_wr": 0,
    });
    monitor.execute("block_set_io_throttle", limits).map(drop)
}

fn run_io_command(monitor: &Monitor, command: &str) -> Result<()> {
    let output = monitor.execute_hmp(&format!("qemu-io disk \"{command}\""))?;
    ensure!(output.is_empty(), "qemu-io `{command}` failed: {output}");
    Ok(())
}

fn check_read(disk: &mut Blk, block: u64) -> Result<()> {
    let mut data = [0; BLOCK_SIZE];
    disk.read(get_sector(block), &mut data, Spin)?;
    ensure!(data[..] == generate_block(ORIGINAL, block), "a read of block {block} has wrong data");
    Ok(())
}

fn drop_reads(config: &Config, queue_count: u16) -> Result<()> {
    let fixture = Fixture::start(config, queue_count)?;
    let (mut disk, other) = fixture.open()?;
    fixture.submit_stalled(&mut disk, Request::read)?;
    fixture.schedule_resume();
    drop(disk);
    fixture.finish(other)
}

/// Submitted writes reach a slow disk, and waiting for them leaves the other queue running.
fn drop_writes(config: &Config, queue_count: u16) -> Result<()> {
    let fixture = Fixture::start(config, queue_count)?;
    let (mut disk, mut other) = fixture.open()?;
    fixture.submit_stalled(&mut disk, Request::write)?;
    fixture.schedule_resume();
    drop(disk);
    fixture.drain()?;
    for block in 0..REQUEST_COUNT {
        let version = fixture.read_version(block)?;
        ensure!(version == Some(FIRST_WRITE), "block {block} has version {version:?}");
    }
    other.iter_mut().try_for_each(|other| check_read(other, REQUEST_COUNT))?;
    fixture.finish(other)
}

/// The drop returns although the disk never resumes, and no write takes its data from freed memory.
fn drop_stalled_writes(config: &Config) -> Result<()> {
    let fixture = Fixture::start(config, 2)?;
    let (mut disk, other) = fixture.open()?;
    fixture.submit_stalled(&mut disk, Request::write)?;
    fixture.machine.bus.set_max_polls(STALL_POLLS);
    drop(disk);
    fixture.finish(other)?;
    for block in 0..REQUEST_COUNT {
        ensure!(fixture.read_version(block)?.is_some(), "block {block} is corrupt");
    }
    Ok(())
}

fn close_queue(config: &Config, queue_count: u16) -> Result<()> {
    let fixture = Fixture::start(config, queue_count)?;
    let (mut disk, other) = fixture.open()?;
    fixture.submit_stalled(&mut disk, Request::read)?;
    fixture.schedule_resume();
    let mut returned_count = 0;
    disk.close(|_| returned_count += 1)?;
    ensure!(returned_count == REQUEST_COUNT, "`close` returned {returned_count} requests");
    fixture.finish(other)
}

/// The next read must not take an abandoned one's data. The driver is then dropped with another.
fn abandon_reads(config: &Config, abandon: Abandon, queue_count: u16) -> Result<()> {
    let fixture = Fixture::start(config, queue_count)?;
    let (mut disk, other) = fixture.open()?;
    let abandon_read = |disk: &mut Blk| {
        fixture.stall()?;
        let mut data = Buffer::new(&fixture.machine.ram, BLOCK_SIZE)?;
        let result = match abandon {
            Timeout => disk.read(0, &mut data, create_timeout()),
            Cancel => poll_then_cancel(disk.read_async(0, &mut data)),
        };
        ensure!(result == Err(Error::TimedOut), "the stalled read returned {result:?}");
        fixture.wait_until_in_flight(1)?;
        fixture.schedule_resume();
        Ok(())
    };
    abandon_read(&mut disk)?;
    check_read(&mut disk, 1)?;
    fixture.drain()?;
    abandon_read(&mut disk)?;
    drop(disk);
    fixture.finish(other)
}

/// Makes `call` on the last queue while queue 0 has an abandoned write. On queue 0 it must succeed. On
/// another queue it may fail until queue 0 has seen that write complete, and then it must succeed.
fn call_after_abandoned_write(
    fixture: &Fixture,
    abandon: Abandon,
    call: impl Fn(&mut Blk) -> Result<(), Error>,
    check: impl Fn() -> Result<()>,
) -> Result<()> {
    let (mut disk, mut other) = fixture.open()?;
    fixture.abandon_write(&mut disk, abandon)?;
    let result = call(other.as_mut().unwrap_or(&mut disk));
    let verdict = if result.is_ok() { check() } else { Ok(()) };
    // QEMU deadlocks if the device is reset while a request is at a breakpoint.
    fixture.drain()?;
    verdict?;
    if let (Err(_), Some(other)) = (result, &mut other) {
        check_read(&mut disk, 1)?;
        call(other)?;
        check()?;
    } else {
        result?;
    }
    drop(disk);
    fixture.finish(other)
}

fn overwrite(config: &Config, abandon: Abandon, queue_count: u16) -> Result<()> {
    let fixture = Fixture::start(config, queue_count)?;
    let write = |disk: &mut Blk| disk.write(0, &generate_block(SECOND_WRITE, 0), Spin);
    call_after_abandoned_write(&fixture, abandon, write, || {
        fixture.drain()?;
        let version = fixture.read_version(0)?;
        ensure!(version == Some(SECOND_WRITE), "write 2 succeeded, but the image has {version:?}");
        Ok(())
    })
}

fn flush(config: &Config, abandon: Abandon, queue_count: u16) -> Result<()> {
    let fixture = Fixture::start(config, queue_count)?;
    let flush = |disk: &mut Blk| disk.flush(Spin);
    call_after_abandoned_write(&fixture, abandon, flush, || {
        let version = fixture.read_version(0)?;
        ensure!(version == Some(FIRST_WRITE), "the flush succeeded before the abandoned write");
        Ok(())
    })
}

/// A new driver works after the old one was dropped with requests in flight.
fn recover(config: &Config) -> Result<()> {
    let fixture = Fixture::start(config, 1)?;
    let mut disk = Blk::new(fixture.machine.probe()?, fixture.machine.ram.clone())?;
    fixture.submit_stalled(&mut disk, Request::read)?;
    let device = disk.device().clone();
    fixture.schedule_resume();
    drop(disk);
    let mut disk = device.recover(Blk::new)?;
    check_read(&mut disk, REQUEST_COUNT)?;
    drop((disk, device));
    fixture.finish(None)
}

/// A wait with no deadline, which panics after this many pauses.
struct PanickingWait(u32);

impl Wait for PanickingWait {
    fn pause(&mut self) {
        // `resume_unwind` prints no message.
        self.0 = self.0.checked_sub(1).unwrap_or_else(|| panic::resume_unwind(Box::new(())));
    }

    fn sleeps(&self) -> bool {
        false
    }

    fn has_deadline(&self) -> bool {
        false
    }
}

/// Makes `call` on a stalled disk with direct DMA, and a wait that panics. `check` runs as soon as the
/// call has unwound, when the request must be over: a reset makes QEMU finish it too.
fn unwind_direct_call(
    fixture: &Fixture,
    stall: Stall,
    call: impl FnOnce(&mut Blk, &mut [u8], PanickingWait) -> Result<(), Error>,
    check: impl FnOnce(&[u8]) -> Result<()>,
) -> Result<()> {
    let (machine, ram) = (&fixture.machine, fixture.machine.ram.clone());
    // SAFETY: `translate_page` returns addresses only for guest RAM, which stays mapped.
    let platform = unsafe { DirectDma::paged(ram.clone(), move |page| ram.translate_page(page)) };
    let mut disk = Blk::new(machine.probe()?, platform)?;
    let mut data = machine.create_buffer(&generate_block(FIRST_WRITE, 0))?;
    fixture.stall()?;
    match stall {
        Temporary => fixture.schedule_resume(),
        Permanent => machine.bus.set_max_polls(STALL_POLLS),
    }
    let call = AssertUnwindSafe(|| call(&mut disk, &mut data, PanickingWait(TIMEOUT_POLLS)));
    let outcome = panic::catch_unwind(call);
    ensure!(outcome.is_err(), "the call returned {outcome:?} before its wait panicked");
    check(&data)?;
    drop(data);
    fixture.drain()?;
    if stall == Permanent {
        let (result, device) = (disk.flush(Spin), disk.device().clone());
        ensure!(result == Err(Error::Stopped), "a flush after the reset returned {result:?}");
        drop(disk);
        disk = device.recover(Blk::new)?;
    }
    check_read(&mut disk, 1)?;
    drop(disk);
    fixture.finish(None)
}

fn unwind_direct_read(config: &Config, stall: Stall) -> Result<()> {
    let read = |disk: &mut Blk, data: &mut [u8], wait| disk.read(0, data, wait);
    unwind_direct_call(&Fixture::start(config, 1)?, stall, read, |data| {
        ensure!(data == generate_block(ORIGINAL, 0), "the slice does not hold the block");
        Ok(())
    })
}

fn unwind_direct_write(config: &Config, stall: Stall) -> Result<()> {
    let fixture = Fixture::start(config, 1)?;
    let write = |disk: &mut Blk, data: &mut [u8], wait| disk.write(0, data, wait);
    unwind_direct_call(&fixture, stall, write, |_| {
        let version = fixture.read_version(0)?;
        ensure!(version == Some(FIRST_WRITE), "the call unwound while the image had {version:?}");
        Ok(())
    })
}

/// A header, data and a status byte.
type RawRead = (Readable<Buffer>, Writable<Buffer>, Writable<Buffer>);

fn submit_raw_reads(machine: &Machine, queue: &mut Queue<RawRead>, first_block: u64) -> Result<()> {
    for block in first_block..first_block + REQUEST_COUNT {
        // Request type 0 is a read.
        let header = [0, get_sector(block)].map(u64::to_le_bytes);
        let request = (
            Readable(machine.create_buffer(header.as_flattened())?),
            Writable(machine.create_buffer(&[0; BLOCK_SIZE])?),
            Writable(machine.create_buffer(&[0xff])?),
        );
        queue.submit(request).map_err(Error::from)?;
    }
    queue.kick();
    Ok(())
}

fn check_raw_reads(queue: &mut Queue<RawRead>) -> Result<()> {
    for _ in 0..REQUEST_COUNT {
        let (header, data, status) = wait::block_on(queue, Spin, Queue::pop)?.request;
        let block = u64::from_le_bytes(header.0[8..].try_into()?) / get_sector(1);
        ensure!(
            status.0[0] == 0 && *data.0 == generate_block(ORIGINAL, block),
            "the read of block {block} completed with wrong data, and status {:#x}",
            status.0[0]
        );
    }
    Ok(())
}

fn open_stalled_queue(fixture: &Fixture) -> Result<Queue<RawRead>> {
    let mut queue = fixture.machine.open_queue(0)?;
    fixture.stall()?;
    submit_raw_reads(&fixture.machine, &mut queue, 0)?;
    fixture.wait_until_in_flight(REQUEST_COUNT)?;
    Ok(queue)
}

/// QEMU confirms the reset at once, and completes the old requests later, into the new ring.
fn reset_queue(config: &Config) -> Result<()> {
    let fixture = Fixture::start(config, 1)?;
    let mut queue = open_stalled_queue(&fixture)?;
    fixture.schedule_resume();
    let mut returned_count = 0;
    queue.reset(|_| returned_count += 1)?;
    ensure!(returned_count == REQUEST_COUNT, "`reset` returned {returned_count} requests");
    submit_raw_reads(&fixture.machine, &mut queue, REQUEST_COUNT)?;
    check_raw_reads(&mut queue)?;
    drop(queue);
    fixture.finish(None)
}

/// The reset fails and returns no request, whether the disk is stalled or the transport has no reset.
fn reset_stalled_queue(config: &Config) -> Result<()> {
    let fixture = Fixture::start(config, 1)?;
    let mut queue = open_stalled_queue(&fixture)?;
    let is_negotiated = queue.device().features().contains(Features::RING_RESET);
    ensure!(is_negotiated == has_queue_reset(config), "RING_RESET is {is_negotiated}");
    fixture.machine.bus.set_max_polls(STALL_POLLS);
    let mut returned_count = 0;
    let result = queue.reset(|_| returned_count += 1);
    ensure!(
        result.is_err() && returned_count == 0,
        "`reset` returned {result:?} and {returned_count} requests that the device still holds"
    );
    drop(queue);
    fixture.finish(None)
}
