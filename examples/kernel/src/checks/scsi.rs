//! A SCSI disk, through the driver of `examples/scsi`. Each style of call reads all of it, and prints a
//! checksum for the host.

use scsi::driver::Scsi;
use virtq::dma::AnyPlatform;
use virtq::{AnyTransport, Buffer, Error, Halt, Spin};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

const BLOCKS_PER_READ: u16 = 8;

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut scsi = Scsi::new(transport, platform)?;
    attach(scsi.device());

    assert_eq!(scsi.inquire(0, Spin), Err(Error::Unsupported), "target 0 is empty");
    let inquiry = scsi.inquire(1, Spin)?;
    let [vendor, product] = [&inquiry.vendor[..], &inquiry.product].map(<[u8]>::trim_ascii_end);
    println!(
        "inquiry: type {}, {}, {}",
        inquiry.peripheral,
        vendor.escape_ascii(),
        product.escape_ascii()
    );
    let disk = scsi.read_capacity(1, Spin)?;
    println!("capacity: {} blocks of {}", disk.block_count, disk.block_size);

    let count = BLOCKS_PER_READ;
    print_checksum(disk.block_count, |first| scsi.read(disk, first, count, Spin))?;
    print_checksum(disk.block_count, |first| scsi.read(disk, first, count, Halt(arch::sleep)))?;
    repeat_until_interrupted(|| {
        print_checksum(disk.block_count, |first| {
            interrupts::block_on(scsi.read_async(disk, first, count))
        })
    })
}

fn print_checksum(
    block_count: u64,
    mut read: impl FnMut(u64) -> Result<Buffer, Error>,
) -> Result<(), Error> {
    let mut checksum = 0_u32;
    for first in (0..block_count).step_by(BLOCKS_PER_READ.into()) {
        checksum = read(first)?
            .iter()
            .fold(checksum, |sum, &byte| sum.wrapping_mul(257).wrapping_add(byte.into()));
    }
    println!("checksum: {checksum}");
    Ok(())
}
