//! Runs `raw_driver.c` in QEMU, on QEMU's own disk or on `virtq-emu serve`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::fixture::{Fixture, QEMU_OPTIONS};
use crate::interop::daemon::Daemon;
use crate::tools::{root, run};

pub const RAM_LEN: usize = 16 << 20;

/// The guests spend most of their time asleep, while a tool waits for a stall.
const CONCURRENT_GUEST_COUNT: usize = 24;

pub fn locate_source(name: &str) -> PathBuf {
    root().join("xtask/src/interop/inspect").join(name)
}

/// Builds the kernel in `directory`, and returns its path.
pub fn build_kernel(directory: &Path) -> Result<PathBuf> {
    let kernel = directory.join("raw_driver");
    let mut compiler = Command::new("i686-linux-gnu-gcc");
    compiler.args("-O1 -Wall -Werror -ffreestanding -nostdlib -static -fno-pie".split(' '));
    compiler.args(["-Wl,-Ttext-segment=0x100000,-z,noseparate-code", "-o"]).arg(&kernel);
    run(compiler.args(["guest.c", "raw_driver.c"].map(locate_source)))?;
    Ok(kernel)
}

/// Calls `run_case` for each of `cases` with a fixture of its own, and returns the results in order.
pub fn run_concurrently<C: Sync, T: Send>(
    fixture: &Fixture,
    cases: &[C],
    run_case: impl Fn(&Fixture, &C) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let run_in_directory = |case| {
        let directory = tempfile::tempdir_in(&fixture.directory)?;
        run_case(&Fixture { directory: directory.path().into(), ..fixture.clone() }, case)
    };
    let pool = ThreadPoolBuilder::new().num_threads(CONCURRENT_GUEST_COUNT).build()?;
    pool.install(|| cases.par_iter().with_max_len(1).map(run_in_directory).collect())
}

pub struct RawGuest {
    qemu: Daemon,
    serial: PathBuf,
}

impl RawGuest {
    /// Boots `kernel`, and waits until it has submitted its last request. With `is_served`, its disk is
    /// the one of [`Fixture::serve_disk`].
    pub fn boot(
        fixture: &Fixture,
        kernel: &Path,
        options: &str,
        request_count: u32,
        is_served: bool,
    ) -> Result<Self> {
        // This block driver needs no thread, so a request is complete before QEMU answers a later command.
        let disk = match is_served {
            false => {
                "-blockdev null-co,node-name=disk,read-zeroes=on -device virtio-blk-device,drive=disk"
            }
            true => "-chardev socket,id=disk,path=disk.sock -device vhost-user-blk,chardev=disk",
        };
        // Without ACPI the firmware is qboot, which does not touch the disk. The serial port has a file of
        // its own, since QEMU's error messages could land inside the guest's lines.
        let arguments = format!(
            "-M microvm,acpi=off,memory-backend=ram -object memory-backend-memfd,id=ram,size={RAM_LEN},share=on \
             -m {RAM_LEN}B {QEMU_OPTIONS}=false {disk},packed=on,bus=virtio-mmio-bus.0 -serial file:serial"
        );
        let mut qemu = crate::qemu::system("x86_64");
        qemu.arg("-kernel").arg(kernel).args(["-append", &format!("{request_count} {options}")]);
        let serial = fixture.directory.join("serial");
        // An earlier guest's lines must not count.
        fs::write(&serial, "")?;
        let mut guest = Self { qemu: fixture.boot(&mut qemu, &arguments)?, serial };
        guest.wait_for_line("submitted")?;
        Ok(guest)
    }

    pub fn wait_for_line(&mut self, line: &str) -> Result<()> {
        self.qemu.wait_until(&format!("print {line:?}"), |_| {
            fs::read_to_string(&self.serial).is_ok_and(|text| text.contains(&format!("{line}\n")))
        })
    }
}
