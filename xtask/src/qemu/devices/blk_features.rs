//! A disk with three queues, 4 KiB blocks and small limits, which grows while the kernel runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Fixture, Guest, Log};

const BLOCK: usize = 4096;
const BLOCKS: usize = 32;

pub struct Disk {
    path: PathBuf,
    before: Vec<u8>,
    read_only: bool,
}

impl Disk {
    pub fn new(directory: &Path, read_only: bool, qemu: &mut Command) -> Result<Self> {
        let mut before = vec![0; BLOCKS * BLOCK];
        fastrand::Rng::with_seed(1).fill(&mut before);
        let path = directory.join("disk.img");
        fs::write(&path, &before)?;
        let access = if read_only { "readonly=on" } else { "discard=unmap" };
        qemu.args(["-drive", &format!("file=disk.img,format=raw,if=none,id=disk,{access}")]);
        Ok(Self { path, before, read_only })
    }
}

impl Fixture for Disk {
    fn get_device_arguments(&self) -> (&str, &str) {
        let properties = "drive=disk,num-queues=3,serial=virtq scratch disk,logical_block_size=4096,\
                          physical_block_size=4096,max-discard-sectors=16,max-write-zeroes-sectors=24";
        ("virtio-blk", properties)
    }

    fn handle_line(&mut self, name: &str, _: &str, guest: &mut Guest) -> Result<()> {
        if name == "waiting to grow from" {
            guest
                .execute("block_resize", json!({"device": "disk", "size": (BLOCKS + 1) * BLOCK}))?;
            guest.resume()?;
        }
        Ok(())
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        for (name, expected) in
            [("id", "virtq scratch disk"), ("queues", "3"), ("block size", "4096")]
        {
            ensure!(log.get_value(name)? == expected, "`{name}` should be {expected}");
        }
        let (mut expected, after) = (self.before, fs::read(&self.path)?);
        if self.read_only {
            log.get_value("read-only")?;
            ensure!(after == expected, "a read-only image changed");
            return Ok(vec!["read-only".into()]);
        }
        expected.extend_from_within(..BLOCK);
        ensure!(after.len() == expected.len(), "the image did not grow by a block");
        (1..=3).for_each(|block| expected.copy_within(..BLOCK, block * BLOCK));
        // A discard that reaches a raw file punches a hole in it.
        for blocks in [8..15, 16..23, BLOCKS - 1..BLOCKS] {
            expected[blocks.start * BLOCK..blocks.end * BLOCK].fill(0);
        }
        let wrong = expected.chunks(BLOCK).zip(after.chunks(BLOCK)).position(|(a, b)| a != b);
        ensure!(wrong.is_none(), "block {wrong:?} of the image is wrong");
        Ok(vec!["3 queues, 4 KiB blocks, discard, resize".into()])
    }
}
