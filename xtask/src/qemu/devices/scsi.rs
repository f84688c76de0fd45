//! A SCSI host with a disk of random bytes. The kernel prints what it identifies, and a checksum of
//! each pass over the disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Fixture, Log};

const BLOCK_COUNT: usize = 128;

pub struct Host {
    checksum: u32,
}

impl Host {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        let mut bytes = vec![0_u8; BLOCK_COUNT * 512];
        fastrand::Rng::with_seed(3).fill(&mut bytes);
        fs::write(directory.join("scsi.img"), &bytes)?;
        qemu.args(["-drive", "file=scsi.img,format=raw,if=none,id=disk,readonly=on"]);
        let checksum =
            bytes.iter().fold(0_u32, |sum, &byte| sum.wrapping_mul(257).wrapping_add(byte.into()));
        Ok(Self { checksum })
    }
}

impl Fixture for Host {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-scsi", "num_queues=1")
    }

    fn attach_children(&self, qemu: &mut Command) {
        qemu.args(["-device", "scsi-hd,drive=disk,scsi-id=1,vendor=virtq,product=scratch"]);
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let (inquiry, capacity) = (log.get_value("inquiry")?, log.get_value("capacity")?);
        ensure!(inquiry == "type 0, virtq, scratch", "INQUIRY returned {inquiry}");
        ensure!(capacity == format!("{BLOCK_COUNT} blocks of 512"), "the capacity is {capacity}");
        let (checksums, expected) =
            (Vec::from_iter(log.get_values("checksum")), self.checksum.to_string());
        ensure!(
            checksums.len() >= 3 && checksums.iter().all(|&checksum| checksum == expected),
            "the checksums are {checksums:?}, and should be three or more of {expected}"
        );
        Ok(Vec::new())
    }
}
