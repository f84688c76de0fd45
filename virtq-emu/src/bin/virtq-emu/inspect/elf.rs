//! The segments of an ELF core file, as QEMU's `dump-guest-memory` and Linux's kdump write it.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use object::elf::{ET_CORE, FileHeader32, FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, FileKind, ReadCache};
use virtq::DeviceAddress;
use virtq_emu::queue::inspect::Segment;

/// A dump that follows the page tables has a segment for each mapping.
const MAX_SEGMENTS: u32 = 1 << 20;

const INVALID: &str = "it starts like an ELF file, but its headers are invalid; add --raw if \
    memory does start that way";

pub struct CoreFile {
    pub segments: Vec<Segment>,
    /// It follows the guest's page tables, as with `dump-guest-memory -p`, so it omits unmapped pages.
    pub is_paged: bool,
}

pub fn read_core_file(file: &File) -> Result<CoreFile> {
    let cache = ReadCache::new(file);
    match FileKind::parse(&cache).context(INVALID)? {
        FileKind::Elf32 => parse_core_file::<FileHeader32<Endianness>>(&cache),
        _ => parse_core_file::<FileHeader64<Endianness>>(&cache),
    }
}

fn parse_core_file<Header: FileHeader>(cache: &ReadCache<&File>) -> Result<CoreFile> {
    let header = Header::parse(cache).context(INVALID)?;
    let endian = header.endian().context(INVALID)?;
    ensure!(
        header.e_type(endian) == ET_CORE,
        "it is an ELF file, but not a core file; make one with `dump-guest-memory FILE` in QEMU's \
         monitor, or add --raw if memory does start that way"
    );
    let count = header.phnum(endian, cache).context(INVALID)?;
    ensure!(count <= MAX_SEGMENTS, "it has {count} segments, and the limit is {MAX_SEGMENTS}");
    let loaded = (header.program_headers(endian, cache).context(INVALID)?.iter())
        .filter(|segment| segment.p_type(endian) == PT_LOAD);
    // Without paging, QEMU writes the physical address or 0 as the virtual address.
    let is_paged = loaded.clone().any(|segment| {
        ![0, segment.p_paddr(endian).into()].contains(&segment.p_vaddr(endian).into())
    });
    let segments: Vec<_> = loaded
        .map(|segment| {
            let (offset, len) = segment.file_range(endian);
            Segment { address: DeviceAddress::new(segment.p_paddr(endian).into()), offset, len }
        })
        .filter(|segment| segment.len != 0)
        .collect();
    ensure!(!segments.is_empty(), "it is an ELF core file with no memory in it");
    ensure!(
        segments.len() == 1 || segments.iter().any(|segment| segment.address.get() != 0),
        "it is a process's core file, as `gcore` writes, with no physical addresses; make a \
         guest's with `dump-guest-memory FILE` in QEMU's monitor"
    );
    Ok(CoreFile { segments, is_paged })
}
