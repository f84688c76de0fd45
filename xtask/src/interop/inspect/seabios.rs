//! SeaBIOS's own block driver, which polls, gets no report from `inspect` or `serve`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::fixture::{Fixture, QEMU_OPTIONS};
use super::guest::{locate_source, run_concurrently};
use crate::tools::run;

/// The machine, and the disk that it boots from. On microvm, QEMU does not share the firmware's stack with
/// a back end, so SeaBIOS cannot use a vhost-user disk.
const CASES: [(&str, &str); 5] = [
    ("q35", "virtio-blk-pci,drive=disk"),
    ("q35", "virtio-blk-pci,drive=disk,disable-modern=on"),
    ("microvm", "virtio-blk-device,drive=disk"),
    ("q35", "vhost-user-blk-pci,chardev=disk"),
    ("q35", "vhost-user-blk-pci,chardev=disk,disable-modern=on"),
];

pub fn check_seabios(directory: &Path) -> Result<String> {
    let boot_sector = directory.join("boot_sector");
    let mut assembler = Command::new("i686-linux-gnu-gcc");
    assembler
        .args("-nostdlib -static -Wl,--oformat=binary,--build-id=none,-Ttext=0x7c00 -o".split(' '));
    run(assembler.arg(&boot_sector).arg(locate_source("boot_sector.S")))?;
    let mut image = fs::read(boot_sector)?;
    image.resize(1 << 20, 0);
    run_concurrently(&Fixture::new(directory)?, &CASES, |fixture, &(machine, device)| {
        fs::write(fixture.directory.join("disk"), &image)?;
        boot_and_inspect(fixture, machine, device).with_context(|| format!("{device} on {machine}"))
    })?;
    Ok("301 reads on modern and legacy PCI, also from `serve`, and on MMIO; no report".into())
}

fn boot_and_inspect(fixture: &Fixture, machine: &str, device: &str) -> Result<()> {
    let server = device.starts_with("vhost").then(|| fixture.serve_disk("")).transpose()?;
    let back_end = match server {
        Some(_) => "-chardev socket,id=disk,path=disk.sock",
        None => "-drive if=none,id=disk,file=disk,format=raw",
    };
    // No driver starts the entropy device.
    let entropy = if machine == "q35" { "virtio-rng-pci" } else { "virtio-rng-device" };
    let arguments = format!(
        "-M {machine},memory-backend=ram -m 64 -object memory-backend-memfd,id=ram,size=64M,share=on \
         {QEMU_OPTIONS}=false {back_end} -device {device} -device {entropy} -serial stdio"
    );
    let mut guest = fixture.boot(&mut crate::qemu::system("x86_64"), &arguments)?;
    guest.wait_until("read its disk", |log| log.contains('!'))?;
    let report = fixture.inspect_guest()?;
    report.expect(None)?;
    ensure!(report.list_queues().len() == 1, "not one queue: {}", report.json);
    if let Some(mut server) = server {
        ensure!(server.terminate("TERM")?.success(), "`serve` found a fault\n{}", server.log());
    }
    Ok(())
}
