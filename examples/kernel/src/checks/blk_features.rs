//! Disks with several queues: the id, blocks of any size, ranges, limits, read-only and resizing.

use virtq::blk::Request;
use virtq::dma::AnyPlatform;
use virtq::{AnyTransport, Blk, Buffer, Error, Halt, Options, Spin};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, console, interrupts};

pub const CHECKS: &[Check] = &[check_features];

/// A disk is written only if this is its id.
const ID: &[u8] = b"virtq scratch disk";

const BLOCK: usize = 4096;
const SECTORS: u64 = BLOCK as u64 / 512;

fn check_features(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let queues = Blk::with_queues(transport, platform.clone(), Options::new().queue_size(8), 4)?;
    let mut queues: heapless::Vec<Blk, 4> = queues.collect();
    attach(queues[0].device());
    let id = queues[0].id(Spin)?;
    println!("id: {id}");
    println!("queues: {}", queues.len());
    println!("block size: {}", queues[0].block_size());

    let mut block = [0; BLOCK];
    for disk in &mut queues {
        repeat_until_interrupted(|| disk.read(0, &mut block, Halt(arch::sleep)))?;
    }
    if queues[0].is_read_only() {
        assert_eq!(queues[0].write(0, &block, Spin), Err(Error::ReadOnly));
        println!("read-only: yes");
    }
    if queues[0].is_read_only() || id.as_bytes() != ID {
        return Ok(());
    }

    // Each queue copies block 0 to a block of its own.
    for (number, disk) in (1..).zip(&mut queues) {
        disk.write(number * SECTORS, &block, Halt(arch::sleep))?;
    }
    let disk = &mut queues[0];
    disk.write_zeroes(8 * SECTORS..15 * SECTORS, Spin)?;
    let discard = Request::discard(16 * SECTORS, 7 * SECTORS as u32, Buffer::new(&platform, 0)?);
    disk.call(discard, Spin)?.result?;
    disk.flush(Spin)?;

    let end = disk.capacity().0;
    disk.write_zeroes(end - SECTORS..end, Spin)?;
    println!("waiting to grow from: {end}");
    while disk.refresh_capacity()?.0 == end {
        interrupts::block_on(disk.device().config_change());
    }
    console::wait_for_host();
    disk.write(end, &block, Spin)?;
    disk.flush(Spin)
}
