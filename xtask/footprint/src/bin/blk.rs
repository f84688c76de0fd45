//! The disk driver of a first kernel: probe, set up, read, write, flush and drop.

#![no_std]
#![no_main]

use virtq::{Blk, Error, Spin};

#[unsafe(no_mangle)]
fn _start(base: usize, sector: u64, data: &mut [u8]) -> Result<(), Error> {
    let (transport, platform) = footprint::probe(base)?;
    let mut disk = Blk::new(transport, platform)?;
    disk.read(sector, data, Spin)?;
    disk.write(sector, data, Spin)?;
    disk.flush(Spin)
}
