//! A copy of one descriptor, in either ring format.

use std::fmt::{self, Display, Formatter};

use virtq::mem::Entry;
use virtq::wire::{DescriptorFlags, DeviceAddress, Le64, RingFormat, packed, split};

/// The size of a descriptor in bytes, in both ring formats.
pub(super) const DESCRIPTOR_LEN: usize = 16;

/// Where a descriptor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub(crate) index: u16,
    /// For an entry of an indirect table, the index of the ring descriptor that points to the table.
    pub(crate) parent: Option<u16>,
}

impl Location {
    pub(super) fn in_ring(index: u16) -> Self {
        Self { index, parent: None }
    }
}

impl Display for Location {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.parent {
            Some(parent) => write!(f, "entry {} of descriptor {parent}'s table", self.index),
            None => write!(f, "descriptor {}", self.index),
        }
    }
}

/// The 16 bytes of a descriptor, which the live checker copies and compares without decoding them.
pub(super) type RawDescriptor = [Le64; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor {
    pub(crate) address: DeviceAddress,
    pub(crate) len: u32,
    pub(super) flags: DescriptorFlags,
    /// `next` in a split ring, and `id` in a packed ring.
    pub(super) link: u16,
}

impl Descriptor {
    #[inline(always)]
    pub(super) fn decode(format: RingFormat, raw: RawDescriptor) -> Self {
        let (address, len, flags, link) = match format {
            RingFormat::Split => {
                let split::Descriptor { addr, len, flags, next } = Entry::from_words(raw);
                (addr, len, flags, next)
            }
            RingFormat::Packed => {
                let packed::Descriptor { addr, len, id, flags } = Entry::from_words(raw);
                (addr, len, flags, id)
            }
        };
        let flags = DescriptorFlags::from_bits_retain(flags.get());
        Self { address: DeviceAddress::new(address.get()), len: len.get(), flags, link: link.get() }
    }

    #[inline(always)]
    pub(super) fn has_flag(self, flag: DescriptorFlags) -> bool {
        self.flags.contains(flag)
    }

    /// Whether no descriptor of the same table follows this one in its chain.
    #[inline(always)]
    pub(super) fn is_last(self) -> bool {
        self.has_flag(DescriptorFlags::INDIRECT) || !self.has_flag(DescriptorFlags::NEXT)
    }

    /// Whether it describes a buffer that the device may write.
    pub(crate) fn is_writable_buffer(self) -> bool {
        self.has_flag(DescriptorFlags::WRITE) && !self.has_flag(DescriptorFlags::INDIRECT)
    }

    /// The number of entries in the indirect table that it points to, or 0 without `INDIRECT`.
    #[inline(always)]
    pub(super) fn table_entry_count(self) -> usize {
        if self.has_flag(DescriptorFlags::INDIRECT) {
            self.len as usize / DESCRIPTOR_LEN
        } else {
            0
        }
    }

    /// Formats the fields that have a meaning at `location`, on one line.
    pub(super) fn display(self, format: RingFormat, location: Location) -> impl Display {
        fmt::from_fn(move |f| {
            write!(f, "{} bytes at {}", self.len, self.address)?;
            if !self.flags.is_empty() {
                write!(f, ", {}", format_flags(self.flags))?;
            }
            match format {
                RingFormat::Split if self.has_flag(DescriptorFlags::NEXT) => {
                    write!(f, ", next {}", self.link)
                }
                RingFormat::Packed if location.parent.is_none() => {
                    write!(f, ", id {}", self.link)
                }
                _ => Ok(()),
            }
        })
    }
}

/// Formats `flags` as `NEXT|WRITE|0x0010`.
pub(super) fn format_flags(flags: DescriptorFlags) -> String {
    let mut names: Vec<String> = flags.iter_names().map(|(name, _)| name.to_owned()).collect();
    match flags.bits() & !DescriptorFlags::all().bits() {
        0 => {}
        unknown => names.push(format!("{unknown:#06x}")),
    }
    names.join("|")
}
