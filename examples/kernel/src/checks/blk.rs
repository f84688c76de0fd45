//! Disks. Each style of call reads its share of the sectors, stamps them and writes them back.

use core::array;
use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use embassy_futures::join::join_array;
use virtq::blk::{Operation, Request, Scattered};
use virtq::device::{Needs, Setup};
use virtq::dma::{AnyPlatform, Coherence, DirectDma, RawSpan};
use virtq::queue::{Readable, Writable};
use virtq::wire::QueueIndex;
use virtq::{
    AnyTransport, Blk, Buffer, DeviceAddress, DeviceType, Error, Features, Halt, Options, Platform,
    Queue, Spin, Wait, wait,
};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver, check_direct_dma, check_raw_spans, check_raw_queue];

/// A disk is written only if its first sector starts with this.
const LABEL: &[u8] = b"virtq scratch disk";

const SECTOR: usize = 512;

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut disk = Blk::new(transport, platform)?;
    attach(disk.device());

    let mut first = [0; SECTOR];
    disk.read(0, &mut first, Spin)?;
    if !first.starts_with(LABEL) {
        println!("not a scratch disk; it starts with \"{}\"", first[..32].escape_ascii());
        return Ok(());
    }

    stamp_with_slices(&mut disk, 1..64, Spin)?;
    repeat_until_interrupted(|| disk.read(0, &mut first, Halt(arch::sleep)))?;
    stamp_with_slices(&mut disk, 64..128, Halt(arch::sleep))?;

    // More tasks than the queue holds without indirect tables, so some wait.
    repeat_until_interrupted(|| interrupts::block_on(disk.read_async(0, &mut first)))?;
    let tasks: [_; 64] = array::from_fn(|task| task as u64 * 2 + 128);
    let tasks = join_array(tasks.map(|start| stamp_async(&disk, start..start + 2)));
    interrupts::block_on(tasks).into_iter().collect::<Result<(), _>>()?;

    let end = disk.capacity().0;
    let requests = stamp_zero_copy(&mut disk, 256..end)?;
    disk.flush(Spin)?;
    assert_eq!(disk.read(end, &mut first, Spin), Err(Error::OutOfRange { capacity: end }));
    println!("zero-copy requests: {requests}");
    Ok(())
}

/// Changes each sector in a way that depends on where it lies. The host does the same, and compares.
fn stamp_sectors(start: u64, data: &mut [u8]) {
    for (sector, data) in (start..).zip(data.chunks_mut(SECTOR)) {
        for word in data.as_chunks_mut().0 {
            *word = (u64::from_le_bytes(*word) ^ !sector).to_le_bytes();
        }
    }
}

/// Blocking calls on plain slices, of several sectors each.
fn stamp_with_slices(
    disk: &mut Blk,
    sectors: Range<u64>,
    mut wait: impl Wait,
) -> Result<(), Error> {
    let mut data = [0; 5 * SECTOR];
    for start in sectors.clone().step_by(5) {
        let data = &mut data[..(sectors.end - start).min(5) as usize * SECTOR];
        disk.read(start, data, &mut wait)?;
        stamp_sectors(start, data);
        disk.write(start, data, &mut wait)?;
    }
    Ok(())
}

/// One of many tasks that share the disk.
async fn stamp_async(disk: &Blk, sectors: Range<u64>) -> Result<(), Error> {
    let mut data = [0; SECTOR];
    for sector in sectors {
        disk.read_async(sector, &mut data).await?;
        stamp_sectors(sector, &mut data);
        disk.write_async(sector, &data).await?;
    }
    Ok(())
}

/// Keeps 32 requests in flight, each with its own buffer, and returns how many completed.
fn stamp_zero_copy(disk: &mut Blk, mut sectors: Range<u64>) -> Result<usize, Error> {
    let (mut submitted, mut completed) = (0, 0);
    for sector in sectors.by_ref().take(32) {
        disk.submit(Request::read(sector, Buffer::new(disk.device().platform(), SECTOR)?))?;
        submitted += 1;
    }
    while completed < submitted {
        disk.kick();
        let done = wait::block_on(disk, Halt(arch::sleep), Blk::pop)?;
        done.result?;
        completed += 1;
        let Request { operation, sector, mut payload } = done.request;
        if operation == Operation::Read {
            stamp_sectors(sector.0, &mut payload);
            disk.submit(Request::write(sector, payload))?;
        } else if let Some(next) = sectors.next() {
            disk.submit(Request::read(next, payload))?;
        } else {
            continue;
        }
        submitted += 1;
    }
    Ok(completed)
}

/// Gives the device slices on the stack, and compares the results with those of calls that copy.
fn check_direct_dma(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    static TRANSLATED_PAGES: AtomicUsize = AtomicUsize::new(0);
    if platform.profile().coherence == Coherence::Bounced {
        return Ok(());
    }
    // `DirectDma::identity_mapped` would do, but this counts its translations.
    let translate = |page| {
        TRANSLATED_PAGES.fetch_add(1, Relaxed);
        Some(DeviceAddress::new(page as u64))
    };
    // SAFETY: all of this kernel's addresses are physical ones.
    let mut disk = Blk::new(transport, unsafe { DirectDma::paged(platform, translate) })?;
    attach(disk.device());

    // The slice crosses pages, and is not aligned to a sector. A call with a deadline copies.
    let (mut storage, mut copy) = ([0; 17 * SECTOR + 1], [0; 17 * SECTOR]);
    let data = &mut storage[1..];
    disk.read(0, data, Spin)?;
    disk.read(0, &mut copy, Spin.until(|| false))?;
    assert_eq!(*data, copy);
    if data.starts_with(LABEL) {
        // The second stamp undoes the first.
        for _ in 0..2 {
            stamp_sectors(0, data);
            disk.write(0, data, Halt(arch::sleep))?;
            disk.read(0, &mut copy, Spin.until(|| false))?;
            assert_eq!(*data, copy);
        }
    }
    println!("direct DMA pages: {}", TRANSLATED_PAGES.load(Relaxed));
    Ok(())
}

/// Reads straight into the kernel's own memory, in more pieces than an indirect table holds.
fn check_raw_spans(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut pieces = [[0_u8; SECTOR / 2]; 8];
    let mut disk = Blk::with_options(transport, platform, Options::new())?;
    attach(disk.device());
    if disk.device().features().contains(Features::ACCESS_PLATFORM) {
        // Such a device is to see only the shared window.
        return Ok(());
    }

    let first = Buffer::new(disk.device().platform(), 0)?;
    let rest = pieces.each_mut().map(|piece| {
        let address = DeviceAddress::new(piece.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: the address is a physical one. The call waits for the device, and a failure panics, which
        // never frees `pieces`. Returning an error would not do: a failed device may ignore the driver's reset.
        Some(unsafe { RawSpan::new(address, piece.len() as u32) })
    });
    let done = disk.call(Request::read(0, Scattered { first, rest }), Spin);
    done.map_err(Error::from).expect("the device returns the request").result?;

    let mut copied = [0; 4 * SECTOR];
    disk.read(0, &mut copied, Spin)?;
    assert_eq!(pieces.as_flattened(), copied);
    Ok(())
}

/// A driver of our own on a small `Queue`, which reads on across a reset of that queue.
fn check_raw_queue(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
    let mut setup = Setup::new(transport, platform, needs, Options::new().queue_size(7))?;
    let mut queue = Queue::new(&mut setup, QueueIndex(0))?;
    let device = setup.finish()?;
    attach(&device);

    // A header of zeroes asks for sector 0, and a status of 0 is success.
    let read_first = |queue: &mut Queue<_>| {
        let buffer = |len| Buffer::new(device.platform(), len);
        let mut status = buffer(1)?;
        status[0] = 0xff;
        queue.submit((Readable(buffer(16)?), Writable(buffer(SECTOR)?), Writable(status)))?;
        queue.kick();
        let (_, data, status) = wait::block_on(queue, Halt(arch::sleep), Queue::pop)?.request;
        assert_eq!(status.0[0], 0);
        Ok::<_, Error>(data.0)
    };
    let first = read_first(&mut queue)?;
    let mut resets = 0;
    for round in 0..40 {
        if round % 16 == 15 && device.features().contains(Features::RING_RESET) {
            queue.reset(|_| panic!("no request was in flight"))?;
            resets += 1;
        }
        assert_eq!(*read_first(&mut queue)?, *first);
    }
    println!("queue resets: {resets}");
    Ok(())
}
