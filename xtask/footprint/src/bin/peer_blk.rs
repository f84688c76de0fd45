//! The work of `blk.rs`, with `virtio-drivers`.

#![no_std]
#![no_main]

use footprint::peer::{Disk, probe};
use virtio_drivers::Result;

#[unsafe(no_mangle)]
fn _start(base: usize, sector: usize, data: &mut [u8]) -> Result {
    let mut disk = Disk::new(probe(base)?)?;
    disk.read_blocks(sector, data)?;
    disk.write_blocks(sector, data)?;
    disk.flush()
}
