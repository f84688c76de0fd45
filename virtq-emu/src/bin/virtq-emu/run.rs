//! `virtq-emu run`: a raw image, read through driver, ring and device.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{io, iter};

use anyhow::anyhow;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use itertools::{Either, Itertools};
use virtq_emu::BlkDevice;
use virtq_emu::devices::blk::Access;

#[cfg(vhost_user)]
use crate::back_end;
use crate::disk::{Disk, Host};
use crate::extents;
use crate::new_file::{Existing, NewFile};
use crate::status::{self, Failure};

const REQUEST_LEN: usize = 128 << 10;

/// The smallest hole that a common file system keeps.
const BLOCK_LEN: usize = 4096;

/// Read a whole raw disk image, or a vhost-user back end's disk, through driver, ring and device
#[derive(clap::Args)]
pub struct Args {
    /// A raw image or a block device; it is never written
    #[cfg_attr(vhost_user, arg(required_unless_present = "socket"))]
    #[cfg_attr(vhost_user, arg(conflicts_with_all = ["socket", "timeout"]))]
    #[cfg_attr(not(vhost_user), arg(required = true))]
    image: Option<PathBuf>,

    /// Save what the driver received in FILE, which must not exist
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Use the image as raw even if it has the signature of qcow2 or another format
    #[arg(long)]
    #[cfg_attr(vhost_user, arg(conflicts_with = "socket"))]
    raw: bool,

    /// Read the holes of a sparse image too
    #[arg(long)]
    read_holes: bool,

    #[cfg(vhost_user)]
    #[command(flatten)]
    back_end: back_end::BackEnd,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    #[cfg(vhost_user)]
    if let Some(socket) = &args.back_end.socket {
        let remote = back_end::connect(socket, args.back_end.timeout, 64 << 20)?;
        let (driver, len) = back_end::open(&remote, virtq::Options::new())?;
        let disk = Disk::with_driver(driver, remote, len, REQUEST_LEN)?;
        // Nothing says who may read this disk, so its copy is private.
        return copy_disk(args, ("socket", socket), disk, iter::once(0..len), 0o600);
    }
    let image = args.image.as_ref().expect("clap asks for an image or a socket");
    let to_failure =
        |error: anyhow::Error| Failure::input(error.context(format!("cannot read {image:?}")));
    let open = if args.raw { BlkDevice::open_raw } else { BlkDevice::open };
    let device = open(image, Access::ReadOnly).map_err(|error| to_failure(anyhow!(error)))?;
    let file = File::open(image).map_err(|error| to_failure(anyhow!(error)))?;
    // The copy of a private image is private too.
    let mode = file.metadata().map_err(|error| to_failure(anyhow!(error)))?.permissions().mode();
    let disk = Disk::new(device, REQUEST_LEN)?;
    let extents = match args.read_holes {
        true => Either::Left(iter::once(0..disk.len)),
        false => Either::Right(extents::find_data(file, disk.len)),
    };
    copy_disk(args, ("image", image), disk, extents, mode & 0o666)
}

/// Reads `extents`, outside which the disk has only zeroes, and reports.
fn copy_disk(
    args: &Args,
    (kind, source): (&str, &Path),
    mut disk: Disk<impl Host>,
    extents: impl Iterator<Item = Range<u64>>,
    mode: u32,
) -> Result<(), Failure> {
    let len = disk.len;
    let keep = Existing::Keep("remove it, or choose another name");
    let out = args.out.as_ref().map(|path| NewFile::create(path, keep, mode)).transpose()?;
    if let Some(out) = &out {
        out.write(|file| file.set_len(len))?;
    }

    let style =
        ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
            .expect("the template is well formed");
    let progress = ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear);
    disk.read_extents(extents, |bytes, offset| {
        progress.set_position(progress.position().max(offset + bytes.len() as u64));
        out.as_ref().map_or(Ok(()), |out| out.write(|file| write_sparse(file, bytes, offset)))
    })?;
    out.map_or(Ok(()), NewFile::finish)?;
    drop(progress);

    let saved = args.out.as_ref().map(|path| format!("\nsaved       {path:?}")).unwrap_or_default();
    status::print(format_args!(
        "{kind:12}{source:?} ({len} bytes)\n{}{saved}",
        disk.format_summary()
    ))
}

/// Leaves holes for blocks of zeroes, so that a sparse image's copy does not fill the disk.
fn write_sparse(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let blocks = bytes.chunks(BLOCK_LEN).map(|block| *block == [0; BLOCK_LEN][..block.len()]);
    let mut start = 0;
    for (count, zeroes) in blocks.dedup_with_count() {
        let end = bytes.len().min(start + count * BLOCK_LEN);
        if !zeroes {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}
