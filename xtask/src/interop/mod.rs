//! `cargo xtask interop`: our code against programs from elsewhere, each in a process of its own.

pub mod daemon;
mod dpdk;
mod embassy;
mod fat;
mod image_formats;
mod image_lock;
mod inspect;
mod linux;
mod linux_serve;
mod probe;
mod reconnect;
mod slow_reset;
pub mod storage;
pub mod testpmd;
mod uml;
mod virtio_user;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};

/// One interoperability check. It starts every process that it needs, and leaves nothing running.
struct Check {
    name: &'static str,
    summary: &'static str,
    /// Gets an empty directory that is removed afterwards, and returns a one-line result.
    run: fn(&Path) -> Result<String>,
}

const CHECKS: &[Check] = &[
    Check {
        name: "storage-daemon",
        summary: "Our block driver reads and writes through qemu-storage-daemon",
        run: storage::check,
    },
    Check {
        name: "slow-reset",
        summary: "A reset waits for qemu-storage-daemon's requests in flight",
        run: slow_reset::check,
    },
    Check {
        name: "fat",
        summary: "embedded-sdmmc writes FAT volumes through our block driver, and fsck.fat accepts them",
        run: fat::check,
    },
    Check {
        name: "embassy",
        summary: "embassy-net runs DHCP and TCP on our network driver in QEMU",
        run: embassy::check,
    },
    Check {
        name: "dpdk",
        summary: "Our network driver loops frames through DPDK's vhost back end",
        run: dpdk::check,
    },
    Check {
        name: "virtio-user",
        summary: "DPDK's virtio-user driver loops frames through `virtq-emu serve net`",
        run: virtio_user::check,
    },
    Check {
        name: "linux",
        summary: "Linux's disk, entropy and network drivers run on `virtq-emu serve`",
        run: linux_serve::check,
    },
    Check {
        name: "reconnect",
        summary: "Linux's disk I/O resumes after `virtq-emu serve` restarts",
        run: reconnect::check,
    },
    Check {
        name: "uml",
        summary: "User-mode Linux reads and writes a disk on `virtq-emu serve`",
        run: uml::check,
    },
    Check {
        name: "image-formats",
        summary: "`serve` and `run` refuse each format that qemu-img creates",
        run: image_formats::check,
    },
    Check {
        name: "image-lock",
        summary: "`virtq-emu serve` and QEMU respect each other's locks on an image",
        run: image_lock::check,
    },
    Check {
        name: "probe",
        summary: "`probe` runs on six back ends, changes no data, and finds nothing in `serve`",
        run: probe::check,
    },
    Check {
        name: "inspect-kernel",
        summary: "`inspect --qmp` passes the example kernel at work",
        run: inspect::check_kernel,
    },
    Check {
        name: "inspect-linux",
        summary: "`inspect --qmp` passes Linux, whose vhost-user disks go on working",
        run: inspect::check_linux,
    },
    Check {
        name: "inspect-faults",
        summary: "`inspect` names each fault of a C driver, in QEMU and in a dump",
        run: inspect::check_faults,
    },
    Check {
        name: "seabios",
        summary: "SeaBIOS's block driver gets no report from `inspect` or `serve`",
        run: inspect::check_seabios,
    },
    Check {
        name: "score",
        summary: "`Machine`, `serve` and `inspect` diagnose planted mistakes as docs/diagnosis.md says",
        run: inspect::check_score,
    },
];

#[derive(clap::Args)]
pub struct Interop {
    /// The checks to run; with none, all of them.
    #[arg(value_parser = PossibleValuesParser::new(
        CHECKS.iter().map(|check| PossibleValue::new(check.name).help(check.summary))
    ))]
    checks: Vec<String>,
}

impl Interop {
    pub fn run(self) -> Result<()> {
        let is_selected = |check: &&Check| {
            self.checks.is_empty() || self.checks.iter().any(|name| name == check.name)
        };
        let mut failed = Vec::new();
        for check in CHECKS.iter().filter(is_selected) {
            let (directory, start) = (tempfile::tempdir()?, Instant::now());
            match (check.run)(directory.path()) {
                Ok(result) => println!("{:20} ok  {:.1?}  {result}", check.name, start.elapsed()),
                Err(error) => {
                    println!("{:20} FAILED\n{error:#}", check.name);
                    failed.push(check.name);
                }
            }
        }
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        Ok(())
    }
}
