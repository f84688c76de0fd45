//! Guest memory in a file.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use virtq::wire::DeviceAddress;

use super::snapshot::Snapshot;

/// Each descriptor is compared with every range.
const MAX_RANGES: usize = 1024;

/// A range of guest memory, and its position in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The physical address of its first byte.
    pub address: DeviceAddress,
    /// The offset of that byte in the file.
    pub offset: u64,
    /// Its length in bytes.
    pub len: u64,
}

/// A copy of guest memory, which is read on demand.
#[derive(Debug)]
pub struct Dump<F> {
    file: F,
    /// Disjoint address ranges in ascending order, each with its offset in the file.
    extents: Vec<(Range<u64>, u64)>,
    is_whole: bool,
}

impl<F: Read + Seek> Dump<F> {
    /// A part of a guest's memory, whose first byte was at `base`.
    pub fn new(mut file: F, base: DeviceAddress) -> io::Result<Self> {
        let len = file.seek(SeekFrom::End(0))?;
        Self::with_segments(file, vec![Segment { address: base, offset: 0, len }])
    }

    /// The parts of a guest's memory that a container such as an ELF core file lists. Segments may
    /// overlap, as they do in a dump that follows the page tables.
    pub fn with_segments(mut file: F, mut segments: Vec<Segment>) -> io::Result<Self> {
        let file_len = file.seek(SeekFrom::End(0))?;
        segments.sort_by_key(|segment| segment.address.get());
        let (mut extents, mut previous_end) = (Vec::new(), 0);
        for Segment { address, offset, len } in segments {
            let end = address.get().checked_add(len).ok_or_else(|| {
                io::Error::other(format!("{len} bytes at {address} run past the last address"))
            })?;
            if len != 0 && offset.checked_add(len).is_none_or(|end| end > file_len) {
                return Err(io::Error::other(format!(
                    "it is truncated: it has {file_len} bytes, and lists {len} at offset {offset}"
                )));
            }
            let start = address.get().max(previous_end);
            if start < end {
                extents.push((start..end, offset + (start - address.get())));
                previous_end = end;
            }
        }
        let dump = Self { file, extents, is_whole: false };
        match dump.ranges().len() {
            ..=MAX_RANGES => Ok(dump),
            count => Err(io::Error::other(format!(
                "it has {count} separate address ranges, and the limit is {MAX_RANGES}"
            ))),
        }
    }

    /// Declares that the guest has no other memory.
    #[must_use]
    pub fn whole(self) -> Self {
        Self { is_whole: true, ..self }
    }
}

impl<F: Read + Seek> Snapshot for Dump<F> {
    fn ranges(&self) -> Vec<Range<u64>> {
        let runs = self.extents.chunk_by(|(first, _), (second, _)| first.end == second.start);
        runs.map(|run| run[0].0.start..run[run.len() - 1].0.end).collect()
    }

    fn is_whole(&self) -> bool {
        self.is_whole
    }

    fn read(&mut self, address: DeviceAddress, mut bytes: &mut [u8]) -> io::Result<()> {
        let mut address = address.get();
        while !bytes.is_empty() {
            let index = self.extents.partition_point(|(range, _)| range.end <= address);
            let extent = self.extents.get(index).filter(|(range, _)| range.contains(&address));
            let (range, offset) = extent
                .ok_or_else(|| io::Error::other(format!("{address:#x} is not in the dump")))?;
            let len = (range.end - address).min(bytes.len() as u64);
            let part;
            (part, bytes) = bytes.split_at_mut(len as usize);
            self.file.seek(SeekFrom::Start(offset + (address - range.start)))?;
            self.file.read_exact(part)?;
            address += len;
        }
        Ok(())
    }
}
