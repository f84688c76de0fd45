//! An entropy device that reads a file, slowly enough to return short reads. The kernel prints each
//! response, and they must be the file's bytes in order.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{Fixture, Log};

/// How many bytes the kernel requests at a time.
const REQUEST_LEN: usize = 48;

pub struct Source(Vec<u8>);

impl Source {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        let mut bytes = vec![0; 1 << 20];
        fastrand::Rng::with_seed(2).fill(&mut bytes);
        fs::write(directory.join("entropy"), &bytes)?;
        qemu.args(["-object", "rng-random,id=source,filename=entropy"]);
        Ok(Self(bytes))
    }
}

impl Fixture for Source {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-rng", "rng=source,max-bytes=40,period=2")
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let (mut offset, mut total_len, mut short) = (0, 0, 0);
        for response in log.get_values("entropy") {
            let response: Vec<u8> = serde_json::from_str(response)?;
            ensure!(!response.is_empty(), "a read returned no bytes");
            // QEMU may read twice for one request, and throws away what it has no buffer for.
            let skipped =
                self.0[offset..].windows(response.len()).position(|window| window == response);
            offset += response.len()
                + skipped.context("a read returned bytes that are not the file's")?;
            total_len += response.len();
            short += usize::from(response.len() < REQUEST_LEN);
        }
        ensure!(total_len >= 256, "the kernel read only {total_len} bytes");
        ensure!(short != 0, "no read was short");
        Ok(vec!["short reads".into()])
    }
}
