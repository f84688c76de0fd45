//! QEMU's 9P server, on a shared directory.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::shared_directory::{LARGE_FILE, SharedDirectory};
use super::{Fixture, Log};

pub struct Share(SharedDirectory);

impl Share {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        qemu.args(["-fsdev", "local,id=share,path=share,security_model=none"]);
        SharedDirectory::create(directory, &[("original", "copy", 4000), LARGE_FILE]).map(Self)
    }
}

impl Fixture for Share {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-9p", "fsdev=share,mount_tag=virtq share")
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        self.0.check(log, &[("mount tag", "virtq share"), ("version", "9P2000.L")])
    }
}
