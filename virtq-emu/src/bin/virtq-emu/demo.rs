//! With no subcommand: a RAM disk, written and read back.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use virtq_emu::BlkDevice;

use crate::disk::Disk;
use crate::pattern;
use crate::status::{self, Failure};

const DISK_MIB: usize = 16;
const REQUEST_KIB: usize = 4;
const DURATION: Duration = Duration::from_secs(1);

pub fn run() -> Result<(), Failure> {
    status::print(format_args!(
        "Writing and reading back a {DISK_MIB} MiB RAM disk in {REQUEST_KIB} KiB requests, \
         with driver and device on two threads."
    ))?;
    let mut disk = Disk::new(BlkDevice::in_memory(DISK_MIB << 20), REQUEST_KIB << 10)?;
    let start = Instant::now();
    let mut pass_count = 0;
    while pass_count == 0 || start.elapsed() < DURATION {
        // Each pass has data of its own, so that a lost write shows.
        let base = pass_count * (DISK_MIB << 20) as u64;
        disk.write(|bytes, offset| pattern::fill(bytes, base + offset))?;
        verify(&mut disk, base)?;
        pass_count += 1;
    }
    status::print(format_args!(
        "{}\nverified    every byte of every pass ({pass_count})",
        disk.format_summary()
    ))
}

fn verify(disk: &mut Disk, base: u64) -> Result<(), Failure> {
    disk.read(|bytes, offset| {
        if pattern::matches(bytes, base + offset) {
            return Ok(());
        }
        Err(Failure::fault(anyhow!("the block at byte {offset} is not what was written")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flipped_bit_is_a_fault() {
        let mut disk = Disk::new(BlkDevice::in_memory(1 << 16), 4096).unwrap();
        disk.write(pattern::fill).unwrap();
        verify(&mut disk, 0).unwrap();
        disk.device.with(|device| device.memory().unwrap()[8200] ^= 1);
        let Err(Failure::Fault(error)) = verify(&mut disk, 0) else { panic!("no fault") };
        assert_eq!(error.to_string(), "the block at byte 8192 is not what was written");
    }
}
