//! Every call on a disk that is not `async`: slices and zero-copy, polling and sleeping.

#![no_std]
#![no_main]

use virtq::blk::Request;
use virtq::{Blk, Buffer, Error, Halt, Spin, Wait, wait};

#[unsafe(no_mangle)]
fn _start(
    base: usize,
    sector: u64,
    data: &mut [u8],
    sleep: fn(),
    expired: fn() -> bool,
) -> Result<(), Error> {
    let (transport, platform) = footprint::probe(base)?;
    let mut disk = Blk::new(transport, platform)?;
    disk.read(sector, data, Spin)?;
    disk.write(sector, data, Halt(sleep).until(expired))?;
    disk.flush(Spin)?;

    zero_copy(&mut disk, sector, data.len())?;
    disk.device().interrupts().handle();
    disk.close(drop)
}

/// A kernel's I/O is not in the function that holds the disk on its stack.
#[inline(never)]
fn zero_copy(disk: &mut Blk, sector: u64, len: usize) -> Result<(), Error> {
    disk.submit(Request::read(sector, Buffer::new(disk.device().platform(), len)?))?;
    disk.kick();
    let request = wait::block_on(disk, Spin, Blk::pop)?.request;
    disk.call(request, Spin)?.result
}
