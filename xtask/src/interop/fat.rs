//! `embedded-sdmmc` on our block driver and `qemu-storage-daemon`, between `mkfs.fat` and `fsck.fat`.

use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use embedded_sdmmc::{Mode, TimeSource, Timestamp, VolumeIdx, VolumeManager};
use virtq::{Blk, Blocking, DeviceType, Spin};
use virtq_emu::Remote;

use super::storage::start_storage_daemon;
use crate::tools::output;

/// The FAT width, the MBR partition type, and the size in KiB.
const VOLUMES: [(u8, u8, u32); 2] = [(16, 0x0e, 16 << 10), (32, 0x0c, 34 << 10)];

struct FixedTime;

impl TimeSource for FixedTime {
    fn get_timestamp(&self) -> Timestamp {
        Timestamp::from_calendar(2020, 1, 2, 3, 4, 6).expect("the date is valid")
    }
}

pub fn check(directory: &Path) -> Result<String> {
    let text = String::from_iter((0..20_000).map(|number| format!("{number}\n")));
    for (width, partition_type, size_kib) in VOLUMES {
        let [source, volume, image, socket] = ["source", "volume", "image", "socket"]
            .map(|name| directory.join(format!("{name}{width}")));
        let mkfs_arguments = ["-C", "-F", &width.to_string()];
        output(
            Command::new("mkfs.fat").args(mkfs_arguments).arg(&volume).arg(size_kib.to_string()),
        )?;
        fs::write(&source, &text)?;
        output(Command::new("mcopy").arg("-i").args([&volume, &source]).arg("::SOURCE.TXT"))?;
        fs::write(&image, [create_mbr(partition_type, size_kib * 2), fs::read(&volume)?].concat())?;

        let daemon = start_storage_daemon(&image, &socket, "", "")?;
        let remote = Remote::connect(&socket, DeviceType::BLOCK)?;
        copy_file(Blk::new(remote.transport(), remote.platform())?)?;
        drop((remote, daemon));

        fs::write(&volume, &fs::read(&image)?[512..])?;
        output(Command::new("fsck.fat").arg("-n").arg(&volume))?;
        let copy = output(Command::new("mtype").arg("-i").arg(&volume).arg("::LOGS/COPY.TXT"))?;
        ensure!(copy == text, "the copy on FAT{width} differs from its source");
    }
    Ok(format!(
        "copied a file of {} bytes on FAT16 and FAT32, and fsck.fat accepts both",
        text.len()
    ))
}

/// `embedded-sdmmc` needs a partition table. Its one partition starts at sector 1.
fn create_mbr(partition_type: u8, sector_count: u32) -> Vec<u8> {
    let mut mbr = vec![0; 512];
    mbr[450] = partition_type;
    mbr[454..462].copy_from_slice([1, sector_count].map(u32::to_le_bytes).as_flattened());
    mbr[510..].copy_from_slice(&[0x55, 0xaa]);
    mbr
}

/// Copies `SOURCE.TXT` to `LOGS/COPY.TXT`.
fn copy_file(disk: Blk) -> Result<()> {
    let manager = VolumeManager::new(Blocking(RefCell::new(disk), Spin), FixedTime);
    let volume = manager.open_volume(VolumeIdx(0))?;
    {
        let root = volume.open_root_dir()?;
        root.make_dir_in_dir("LOGS")?;
        let logs = root.open_dir("LOGS")?;
        let source = root.open_file_in_dir("SOURCE.TXT", Mode::ReadOnly)?;
        let copy = logs.open_file_in_dir("COPY.TXT", Mode::ReadWriteCreate)?;
        let mut chunk = [0; 3000];
        while !source.is_eof() {
            let len = source.read(&mut chunk)?;
            copy.write(&chunk[..len])?;
        }
        copy.close()?;
    }
    volume.close()?;
    Ok(manager.device(|device| device.0.get_mut().flush(Spin))?)
}
