//! The parts of a file that are not holes.

use std::fs::File;
use std::iter;
use std::ops::Range;

/// Extents start and end on multiples of this, which is whole sectors.
const ALIGNMENT: u64 = 4096;

/// Ranges, in order, outside which the first `len` bytes of `file` are zeroes. The last one reaches
/// `len` even in a hole, so that reading it shows a file that has shrunk.
pub fn find_data(file: File, len: u64) -> impl Iterator<Item = Range<u64>> {
    let mut offset = 0;
    iter::from_fn(move || {
        let last = len.checked_sub(1).filter(|_| offset < len)?;
        let data = seek_data(&file, offset);
        let start = data.start.clamp(offset, last) / ALIGNMENT * ALIGNMENT;
        offset = len.min(data.end.clamp(start + 1, len).next_multiple_of(ALIGNMENT));
        Some(start..offset)
    })
}

/// The first data from `offset` on. Where the host cannot tell, it is all data.
#[cfg(target_os = "linux")]
fn seek_data(file: &File, offset: u64) -> Range<u64> {
    use rustix::fs::{SeekFrom, seek};
    match seek(file, SeekFrom::Data(offset)) {
        Ok(start) => start..seek(file, SeekFrom::Hole(start)).unwrap_or(u64::MAX),
        Err(rustix::io::Errno::NXIO) => u64::MAX..u64::MAX,
        Err(_) => offset..u64::MAX,
    }
}

#[cfg(not(target_os = "linux"))]
fn seek_data(_: &File, offset: u64) -> Range<u64> {
    offset..u64::MAX
}
