//! A disk's backing storage: memory or an image file.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use super::format::{detect_format, format_convert_command};
use crate::queue::{Reader, Writer};

/// Whether a disk accepts writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The file is opened for reading only, and the device offers `RO`.
    ReadOnly,
    /// Writes reach the file.
    ReadWrite,
}

/// Why a file cannot be a disk.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is a directory.
    #[error("it is a directory, not a disk image")]
    Directory,
    /// It is a pipe, a socket or a character device.
    #[error("it is a pipe, socket or character device, and a disk needs a file that can seek")]
    NotSeekable,
    /// It has no bytes.
    #[error("the file is empty")]
    Empty,
    /// It has the signature of a container format, which a guest's writes would destroy.
    #[error(
        "it is a {format} image, not a raw one; convert it with `{}`. If it is a raw disk that \
         contains this signature, use `--raw`, or `BlkDevice::open_raw` in the library",
        format_convert_command(format, path)
    )]
    NotRaw {
        /// `qemu-img`'s name for the format.
        format: &'static str,
        /// The file.
        path: PathBuf,
    },
    /// Another program has a lock on it.
    #[error("another program, such as QEMU or another server, is using it")]
    Locked,
}

pub(super) enum Storage {
    Memory(Vec<u8>),
    File(Image),
}

/// A raw image file, or a host's block device.
pub(super) struct Image {
    pub(super) file: File,
    len: u64,
    /// The shortest length to which another program has been seen to truncate the file. The bytes
    /// from there on are lost, even if the file grows again.
    truncated_len: Option<u64>,
}

impl Image {
    pub(super) fn open(path: &Path, access: Access) -> Result<Self, ImageError> {
        // Before opening, which would block forever on a pipe.
        let file_type = fs::metadata(path)?.file_type();
        if file_type.is_dir() {
            return Err(ImageError::Directory);
        }
        if !file_type.is_file() && !file_type.is_block_device() {
            return Err(ImageError::NotSeekable);
        }
        let mut file = File::options().read(true).write(access == Access::ReadWrite).open(path)?;
        // Updating the access time slows each cached read. Only the owner may disable it.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NOATIME);
        match file.seek(SeekFrom::End(0))? {
            0 => Err(ImageError::Empty),
            len => Ok(Self { file, len, truncated_len: None }),
        }
    }

    /// Fails if the image, which is at `path`, has the signature of a container format.
    pub(super) fn check_raw(&self, path: &Path) -> Result<(), ImageError> {
        match detect_format(&self.file, self.len)? {
            Some(format) => Err(ImageError::NotRaw { format, path: path.into() }),
            None => Ok(()),
        }
    }

    fn record_len(&mut self, file_len: u64) {
        if file_len < self.truncated_len.unwrap_or(self.len) {
            self.truncated_len = Some(file_len);
        }
    }

    /// Records and returns the file's present length. A block device's metadata does not have it.
    fn refresh_len(&mut self) -> io::Result<u64> {
        let file_len = self.file.seek(SeekFrom::End(0))?;
        self.record_len(file_len);
        Ok(file_len)
    }

    /// Fails if a range that ends at offset `end` includes a byte that is known to be lost.
    fn check_intact(&self, end: u64) -> io::Result<()> {
        match self.truncated_len {
            Some(len) if len < end => {
                let reason = format!("the image has shrunk to {len} bytes, from {}", self.len);
                Err(io::Error::new(io::ErrorKind::UnexpectedEof, reason))
            }
            _ => Ok(()),
        }
    }

    fn read(&mut self, offset: u64, len: u64, writer: &mut Writer<'_>) -> io::Result<()> {
        self.check_intact(offset + len)?;
        let copied = writer.copy_from_file(&self.file, offset, len)?;
        if copied < len {
            self.record_len(offset + copied);
            self.refresh_len()?;
            self.check_intact(offset + len)?;
            writer.write_zeroes(len - copied);
        }
        Ok(())
    }

    /// Runs `change` on a range that ends at offset `end`, unless part of it is lost. A write past the
    /// end of a truncated file would extend it, and turn the lost sectors into zeroes.
    fn modify(&mut self, end: u64, change: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let len_before = self.refresh_len()?;
        self.check_intact(end)?;
        change(&self.file)?;
        let len_after = self.refresh_len()?;
        if len_after == end && len_after < len_before {
            // A truncation raced with the write, which may have hidden how far it went.
            self.truncated_len = Some(0);
        }
        // A write fills up a last partial sector.
        self.len = self.len.max(end.min(len_after));
        self.check_intact(end)
    }

    fn resize(&mut self, new_len: u64) -> io::Result<()> {
        self.refresh_len()?;
        self.file.set_len(new_len)?;
        self.len = new_len;
        self.truncated_len.take_if(|len| *len >= new_len);
        Ok(())
    }
}

impl Storage {
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(image) => image.len,
        }
    }

    /// Reads `len` bytes of whole sectors within the disk.
    pub(super) fn read(
        &mut self,
        offset: u64,
        len: u64,
        writer: &mut Writer<'_>,
    ) -> io::Result<()> {
        match self {
            Self::Memory(bytes) => {
                writer.write(&bytes[offset as usize..(offset + len) as usize]);
                Ok(())
            }
            Self::File(image) => image.read(offset, len, writer),
        }
    }

    /// Writes all that `reader` has, which is whole sectors within the disk.
    pub(super) fn write(&mut self, offset: u64, reader: &mut Reader<'_>) -> io::Result<()> {
        let len = reader.remaining();
        match self {
            Self::Memory(bytes) => {
                reader.read(&mut bytes[offset as usize..(offset + len) as usize]);
                Ok(())
            }
            Self::File(image) => image.modify(offset + len, |file| {
                let is_complete = reader.copy_to_file(file, offset, len)? == len;
                if is_complete { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
            }),
        }
    }

    /// Zeroes `len` bytes of whole sectors within the disk, and frees them if it can and may.
    pub(super) fn zero(&mut self, offset: u64, len: u64, may_free: bool) -> io::Result<()> {
        static ZEROES: [u8; 1 << 16] = [0; 1 << 16];
        let end = offset + len;
        match self {
            Self::Memory(bytes) => bytes[offset as usize..end as usize].fill(0),
            Self::File(image) => {
                let mut is_freed = false;
                image.modify(end, |file| {
                    is_freed = may_free && punch_hole(file, offset, len).is_ok();
                    Ok(())
                })?;
                if is_freed {
                    return Ok(());
                }
                for start in (offset..end).step_by(ZEROES.len()) {
                    let zeroes = &ZEROES[..(end - start).min(ZEROES.len() as u64) as usize];
                    image.modify(start + zeroes.len() as u64, |file| {
                        file.write_all_at(zeroes, start)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Frees sectors where the host can. Writing zeroes instead would fill a sparse file.
    pub(super) fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        match self {
            Self::Memory(_) => self.zero(offset, len, true),
            Self::File(image) => {
                image.modify(offset + len, |file| punch_hole(file, offset, len).or(Ok(())))
            }
        }
    }

    pub(super) fn resize(&mut self, new_len: u64) -> io::Result<()> {
        match self {
            Self::Memory(bytes) => {
                let len =
                    usize::try_from(new_len).ok().and_then(|len| len.checked_next_multiple_of(512));
                let len = len.ok_or(io::ErrorKind::OutOfMemory)?;
                bytes.try_reserve_exact(len.saturating_sub(bytes.len()))?;
                bytes.resize(len, 0);
                Ok(())
            }
            Self::File(image) => image.resize(new_len),
        }
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        match self {
            Self::Memory(_) => Ok(()),
            Self::File(image) => image.file.sync_data(),
        }
    }
}

#[cfg(target_os = "linux")]
fn punch_hole(file: &File, offset: u64, len: u64) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)?)
}

#[cfg(not(target_os = "linux"))]
fn punch_hole(_: &File, _: u64, _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Memory(bytes) => write!(f, "{} bytes of memory", bytes.len()),
            Self::File(image) => image.file.fmt(f),
        }
    }
}
