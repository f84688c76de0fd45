//! Inspects a queue in a memory dump.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object::elf::ELFMAG;
use virtq::wire::{DeviceAddress, Features, QueueAreas, QueueSize, RingFormat, RingLayout};
use virtq_emu::queue::inspect::{Dump, Subject, inspect};

use super::address::{parse_address, parse_number, parse_page_address};
use super::elf;
use super::report::QueueReport;
use crate::layout::Ring;
use crate::status;
use crate::units::parse_queue_size;

/// The number of bytes, from the start of a file, that identify its format.
const SAMPLE_LEN: u64 = 64 << 10;

const MAKE_DUMP: &str = "make a dump with `dump-guest-memory FILE` in QEMU's monitor";
const DECOMPRESS: &str = "decompress it first";

/// The magic bytes, description and remedy for each file format that is mistaken for a raw dump.
const FORMATS: [(&[u8], &str, &str); 10] = [
    (b"KDUMP   ", "a compressed kdump file, from option -z, -l or -s", MAKE_DUMP),
    (b"makedumpfile", "a compressed kdump file, from option -z, -l or -s", MAKE_DUMP),
    (b"QEVM", "a migration stream", MAKE_DUMP),
    (b"QFI\xfb", "a qcow2 image", MAKE_DUMP),
    (b"\x1f\x8b\x08", "compressed with gzip", DECOMPRESS),
    (b"\xfd7zXZ\0", "compressed with xz", DECOMPRESS),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd", DECOMPRESS),
    (b"\x04\x22\x4d\x18", "compressed with lz4", DECOMPRESS),
    (b"BZh", "compressed with bzip2", DECOMPRESS),
    (b"PK\x03\x04", "compressed with zip", DECOMPRESS),
];

#[derive(clap::Args)]
pub struct Source {
    /// Guest memory: ELF from QEMU's `dump-guest-memory`, or raw from `pmemsave` or GDB
    #[arg(requires_all = ["size", "desc"])]
    dump: Option<PathBuf>,
    /// The physical address of a raw dump's first byte
    #[arg(long, value_name = "ADDR", value_parser = parse_page_address)]
    base: Option<DeviceAddress>,
    /// The queue size
    #[arg(long, value_name = "N", value_parser = parse_queue_size, allow_negative_numbers = true)]
    size: Option<QueueSize>,
    /// The physical address of the descriptors
    #[arg(long, value_name = "ADDR", value_parser = parse_page_address)]
    desc: Option<DeviceAddress>,
    /// The address of the available ring, or of the driver's event word
    #[arg(long, visible_alias = "avail", value_name = "ADDR", value_parser = parse_address)]
    driver: Option<DeviceAddress>,
    /// The address of the used ring, or of the device's event word
    #[arg(long, visible_alias = "used", value_name = "ADDR", value_parser = parse_address)]
    device: Option<DeviceAddress>,
    /// The queue's format; a legacy one needs no --driver or --device [default: split]
    #[arg(long, ignore_case = true)]
    ring: Option<Ring>,
    /// The feature bits that were negotiated [default: any may have been]
    #[arg(long, value_name = "BITS", value_parser = parse_number)]
    features: Option<u64>,
    /// The device is a legacy one in a big-endian guest
    #[arg(long)]
    big_endian: bool,
    /// The dump is all of the guest's RAM, so a buffer outside it is a violation
    #[arg(long)]
    whole: bool,
    /// Read the dump as memory even if it starts like text, or an ELF or compressed file
    #[arg(long)]
    raw: bool,
}

impl Source {
    pub fn inspect_dump(&self) -> Result<QueueReport> {
        let (Some(path), Some(size), Some(desc)) = (&self.dump, self.size, self.desc) else {
            bail!("give --qmp SOCKET, or a dump with --size and --desc");
        };
        let mut subject = self.build_subject(size, desc)?;
        let context = || format!("cannot inspect {path:?}");
        let mut dump = self.open_dump(path).with_context(context)?;
        let mut inspection = inspect(&mut dump, &subject).with_context(context)?;

        let original = subject;
        let may_be_legacy = subject.format == RingFormat::Split
            && subject.features.is_none_or(|features| !features.contains(Features::VERSION_1));
        subject.is_big_endian = true;
        if may_be_legacy
            && !inspection.violations.is_empty()
            && inspect(&mut dump, &subject).is_ok_and(|other| other.violations.is_empty())
        {
            inspection.notes.push(
                "the ring is valid if it is big-endian; for a legacy device in such a guest, add \
                 --big-endian"
                    .into(),
            );
        }
        Ok(QueueReport { subject: original, inspection })
    }

    fn open_dump(&self, path: &Path) -> Result<Dump<File>> {
        let (file, start) = open_file(path)?;
        let apply_whole = |dump: Dump<File>| if self.whole { dump.whole() } else { dump };
        if !self.raw && start.starts_with(&ELFMAG) {
            let elf::CoreFile { segments, is_paged } = elf::read_core_file(&file)?;
            if self.base.is_some() {
                status::note("note: an ELF dump has its own addresses, so --base is not used");
            }
            if is_paged && self.whole {
                status::note(
                    "note: a dump made with -p omits unmapped pages, so --whole is not used",
                );
            }
            let dump = Dump::with_segments(file, segments)?;
            return Ok(if is_paged { dump } else { apply_whole(dump) });
        }
        if !self.raw {
            validate_raw_format(&start)?;
        }
        let base = self.base.context("it is a raw dump; give its first address as --base ADDR")?;
        Ok(apply_whole(Dump::new(file, base)?))
    }

    fn build_subject(&self, size: QueueSize, descriptors: DeviceAddress) -> Result<Subject> {
        let legacy =
            RingLayout::legacy(size, RingLayout::LEGACY_PAGE_SIZE).to_areas(descriptors, size);
        let implied = (self.ring == Some(Ring::Legacy)).then_some(legacy);
        let resolve_area = |explicit: Option<_>, implied, name| {
            explicit.or(implied).with_context(|| format!("give {name} ADDR, or --ring legacy"))
        };
        let driver = resolve_area(self.driver, implied.map(|areas| areas.driver), "--driver")?;
        let device = resolve_area(self.device, implied.map(|areas| areas.device), "--device")?;

        let features = self.features.map(Features::from_bits_retain);
        let format = match self.ring {
            Some(Ring::Packed) => RingFormat::Packed,
            Some(Ring::Split | Ring::Legacy) => RingFormat::Split,
            None => features.map_or(RingFormat::Split, RingFormat::from_features),
        };
        ensure!(
            features.is_none_or(|features| RingFormat::from_features(features) == format),
            "--ring disagrees with bit 34 of --features, which is RING_PACKED"
        );
        ensure!(
            !self.big_endian || format == RingFormat::Split,
            "a packed ring is little-endian in every guest; leave out --big-endian"
        );
        let mut subject = Subject::new(format, QueueAreas { size, descriptors, driver, device });
        (subject.features, subject.is_big_endian) = (features, self.big_endian);
        Ok(subject)
    }
}

/// Opens a plain file, and returns it with its first bytes.
fn open_file(path: &Path) -> Result<(File, Vec<u8>)> {
    // Opening a pipe would wait for its writer.
    let metadata = fs::metadata(path)?;
    ensure!(!metadata.is_dir(), "it is a directory");
    ensure!(metadata.is_file(), "it is not a plain file; for QEMU's socket, use --qmp");
    ensure!(metadata.len() != 0, "it is empty");
    let (file, mut start) = (File::open(path)?, Vec::new());
    (&file).take(SAMPLE_LEN).read_to_end(&mut start)?;
    Ok((file, start))
}

/// Fails if a file that begins with `start` is in a format other than raw memory.
fn validate_raw_format(start: &[u8]) -> Result<()> {
    let listing = is_text(start).then_some(("text, as `x`, `xp` and `hexdump` print", MAKE_DUMP));
    let format = FORMATS.iter().find(|(magic, ..)| start.starts_with(magic));
    match format.map(|&(_, description, remedy)| (description, remedy)).or(listing) {
        Some((description, remedy)) => {
            bail!("it is {description}; {remedy}, or add --raw if memory does start that way")
        }
        None => Ok(()),
    }
}

/// Returns whether `sample` is UTF-8 text, or UTF-16 text with a byte order mark. Up to a tenth of
/// its characters may be unprintable, as in another 8-bit encoding, but none may be NUL.
fn is_text(sample: &[u8]) -> bool {
    let decode_utf16 = |decode_unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = sample.as_chunks().0.iter().copied().map(decode_unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match sample {
        [0xff, 0xfe, ..] => decode_utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => decode_utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(sample).into_owned(),
    };
    let unprintable = text.chars().filter(|&character| {
        character == char::REPLACEMENT_CHARACTER
            || (character.is_control() && !character.is_whitespace() && character != '\x1b')
    });
    !text.contains('\0') && 10 * unprintable.count() <= text.chars().count()
}
