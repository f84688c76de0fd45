//! A disk of random bytes. The kernel reads each sector, stamps it and writes it back, so the image
//! ends up right only if every read and every write was.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Fixture, Log, Variant};

const LABEL: &[u8] = b"virtq scratch disk";
const SECTOR: usize = 512;

/// A ring's indices wrap after this many requests.
const WRAP: usize = 1 << 16;

/// `disk.img`, in which the kernel stamps every sector but the first.
pub struct StampedImage {
    path: PathBuf,
    before: Vec<u8>,
}

impl StampedImage {
    pub fn create(directory: &Path, sector_count: usize) -> Result<Self> {
        let mut before = vec![0; sector_count * SECTOR];
        fastrand::Rng::with_seed(1).fill(&mut before);
        before[..LABEL.len()].copy_from_slice(LABEL);
        let path = directory.join("disk.img");
        fs::write(&path, &before)?;
        Ok(Self { path, before })
    }

    pub fn check(&self) -> Result<()> {
        let after = fs::read(&self.path)?;
        ensure!(after.len() == self.before.len(), "the image changed size");
        for (sector, (before, after)) in
            (0_u64..).zip(self.before.chunks(SECTOR).zip(after.chunks(SECTOR)))
        {
            let stamp = if sector == 0 { 0 } else { !sector }.to_le_bytes();
            let expected =
                before.iter().zip(stamp.iter().cycle()).map(|(byte, stamp)| byte ^ stamp);
            ensure!(expected.eq(after.iter().copied()), "sector {sector} of the image is wrong");
        }
        Ok(())
    }
}

pub struct Disk {
    image: StampedImage,
    long: bool,
}

impl Disk {
    pub fn new(directory: &Path, variant: &Variant, qemu: &mut Command) -> Result<Self> {
        let image = StampedImage::create(directory, 512 + if variant.long { WRAP / 2 } else { 0 })?;
        qemu.args(["-drive", "file=disk.img,format=raw,if=none,id=disk"]);
        Ok(Self { image, long: variant.long })
    }
}

impl Fixture for Disk {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-blk", "drive=disk")
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        self.image.check()?;
        let mut notes = Vec::new();
        if log.get_value("queue resets")? != "0" {
            notes.push("queue reset".into());
        }
        if log.get_value("buffers")? == "Coherent" {
            ensure!(log.get_value("direct DMA pages")? != "0", "no call used direct DMA");
            notes.push("direct DMA".into());
        }
        if self.long {
            let requests: usize = log.get_value("zero-copy requests")?.parse()?;
            ensure!(requests > WRAP, "{requests} requests do not wrap the ring's indices");
            notes.push(format!("{requests} requests in one run"));
        }
        Ok(notes)
    }
}
