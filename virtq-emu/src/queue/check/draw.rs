//! Formats a ring as text.

use std::fmt::{self, Display, Formatter};

use virtq::mem::{AtomicAccess, Side, SplitRing};
use virtq::wire::packed::EventSuppress;
use virtq::wire::{DescriptorFlags, Features, QueueAreas, RingFormat};

use super::chain::{ChainCopy, locate_table_entries};
use super::descriptor::{Descriptor, Location};
use super::reader::RingReader;
use crate::memory::GuestMemory;
use crate::queue::ring::{Cursor, RingView, load_available_index};
use crate::rules::Violation;

pub(super) const MAX_DRAWN_CHAINS: u16 = 8;

/// The maximum number of descriptors that are drawn of one chain, or of a packed ring.
const MAX_DRAWN_DESCRIPTORS: usize = 12;

pub(super) const NEXT_MARKER: &str = "  <- the device reads here next";

/// Draws the active part of a ring as text, from its memory alone. The text has a bounded length,
/// whatever the ring contains. It fails if the ring's size, alignment or address is invalid.
///
/// ```
/// use virtq::wire::{DeviceAddress, Features, QueueSize, RingFormat, RingLayout};
/// use virtq_emu::memory::GuestMemory;
///
/// let (base, size) = (DeviceAddress::new(0), QueueSize::new(8).unwrap());
/// let areas = RingLayout::modern(RingFormat::Split, size).to_areas(base, size);
/// let memory = GuestMemory::new(&[(base, 4096)])?;
/// memory.write(areas.descriptors, &[0, 8, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 2, 0, 0, 0])?;
/// memory.write(areas.driver.offset(2), &[1, 0])?;
///
/// let text = virtq_emu::queue::draw(&memory, &areas, Features::VERSION_1)?;
/// assert_eq!(text, "\
/// split ring of 8, descriptors at 0x0
///   available ring at 0x80: idx 1, flags 0x0
///     [0] head 0
///         0: 16 bytes at 0x800, WRITE
///   used ring at 0x100: idx 0, flags 0x0");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn draw(
    memory: &GuestMemory,
    areas: &QueueAreas,
    features: Features,
) -> Result<String, Violation> {
    #[allow(unsafe_code)]
    // SAFETY: the reader is used only within this call, on the thread that borrows `memory`.
    let reader = unsafe { RingReader::new(memory, areas, features) }?;
    Ok(draw_ring(&reader, Observer::Exclusive))
}

/// Who draws a ring, which determines the indirect tables that may be read.
#[derive(Clone, Copy)]
pub(crate) enum Observer {
    /// The only user of the memory. Every table may be read.
    Exclusive,
    /// A device that reads at this cursor next. The tables of available chains may be read.
    Device(Cursor),
    /// The same, but no table may be read: the driver may have freed them after an injected fault,
    /// or the ring is a copy without them.
    RingOnly(Cursor),
}

impl Observer {
    fn next_cursor(self) -> Option<Cursor> {
        match self {
            Self::Exclusive => None,
            Self::Device(next) | Self::RingOnly(next) => Some(next),
        }
    }

    fn may_read_table(self, is_available: bool) -> bool {
        matches!((self, is_available), (Self::Exclusive, _) | (Self::Device(_), true))
    }
}

pub(crate) fn draw_ring(reader: &RingReader, observer: Observer) -> String {
    let chains = fmt::from_fn(|f| match &reader.view {
        RingView::Split(ring) => write_split_chains(f, reader, ring, observer),
        RingView::Packed(_) => write_packed_descriptors(f, reader, observer),
    });
    draw_ring_around(reader, chains)
}

/// Draws the ring's control fields around the lines of `chains`.
pub(super) fn draw_ring_around(reader: &RingReader, chains: impl Display) -> String {
    let QueueAreas { size, descriptors, driver, device } = reader.areas;
    let drawing = fmt::from_fn(|f| match &reader.view {
        RingView::Split(ring) => {
            let write_header = |f: &mut Formatter<'_>, side, name, address, event_name| {
                let (index, flags) = (ring.index(side), ring.flags(side));
                write!(f, "\n  {name} ring at {address}: idx {index}, flags {flags:#x}")?;
                if ring.has_event_index() {
                    write!(f, ", {event_name} {}", ring.event(side))?;
                }
                Ok(())
            };
            write!(f, "split ring of {size}, descriptors at {descriptors}")?;
            write_header(f, Side::Driver, "available", driver, "used_event")?;
            write!(f, "{chains}")?;
            write_header(f, Side::Device, "used", device, "avail_event")?;
            let used = ring.index(Side::Device);
            for index in used.saturating_sub(size.get().min(MAX_DRAWN_CHAINS / 2))..used {
                let entry = ring.used(index.into());
                write!(f, "\n    [{index}] id {}, len {}", entry.id.get(), entry.len.get())?;
            }
            Ok(())
        }
        RingView::Packed(ring) => {
            write!(f, "packed ring of {size}, descriptors at {descriptors}")?;
            write!(f, "\n  driver event at {driver}: {}", format_event(ring.event(Side::Driver)))?;
            write!(f, "\n  device event at {device}: {}", format_event(ring.event(Side::Device)))?;
            write!(f, "{chains}")
        }
    });
    drawing.to_string()
}

/// Draws `chain`, with `remark` at the end of its first line.
pub(super) fn draw_chain(chain: &ChainCopy, remark: &str) -> impl Display {
    fmt::from_fn(move |f| {
        let id_name = if chain.format == RingFormat::Split { "head" } else { "id" };
        write!(f, "\n    [{}] {id_name} {}{remark}", chain.position(), chain.id)?;
        write_descriptors(f, chain.format, chain.iter())
    })
}

/// Draws the number of chains that are left out, unless it is 0.
pub(super) fn draw_omitted_count(count: usize) -> impl Display {
    fmt::from_fn(move |f| if count == 0 { Ok(()) } else { write!(f, "\n    and {count} more") })
}

fn write_split_chains(
    f: &mut Formatter<'_>,
    reader: &RingReader,
    ring: &SplitRing<AtomicAccess>,
    observer: Observer,
) -> fmt::Result {
    let (available, used) = (load_available_index(ring), ring.index(Side::Device));
    let next = observer.next_cursor().map(|next| next.0);
    let first_unserved = next.unwrap_or(used);
    // Start at the last served chain, since the violation may have been found in it.
    let first = first_unserved.saturating_sub(1);
    let count = available.wrapping_sub(first);
    let is_index_valid = usize::from(count) <= reader.size() + 1;
    let drawn_count = if is_index_valid { count.min(MAX_DRAWN_CHAINS) } else { 2 };
    for index in (0..drawn_count).map(|offset| first.wrapping_add(offset)) {
        let chain = match observer.may_read_table(index != first || first == first_unserved) {
            true => reader.read_chain(Cursor(index)),
            false => reader.read_direct_chain(Cursor(index)),
        };
        draw_chain(&chain, if next == Some(index) { NEXT_MARKER } else { "" }).fmt(f)?;
    }
    draw_omitted_count((count - drawn_count).into()).fmt(f)?;
    if let Some(first) = reader.read_descriptor(0).filter(|first| count == 0 && first.len != 0) {
        write!(f, "\n    nothing is offered; the table starts with")?;
        write_descriptors(f, RingFormat::Split, [(Location::in_ring(0), first)])?;
    }
    Ok(())
}

fn write_packed_descriptors(
    f: &mut Formatter<'_>,
    reader: &RingReader,
    observer: Observer,
) -> fmt::Result {
    let (size, next) = (reader.size(), observer.next_cursor());
    let is_marked =
        |index| reader.read_descriptor(index).map(|copy| copy.has_flag(DescriptorFlags::AVAIL));
    let (center, leading_count) = match next {
        Some(next) => (next.position().offset(), MAX_DRAWN_DESCRIPTORS / 3),
        // The driver writes next where the AVAIL mark changes.
        None => {
            let boundary = (1..size).find(|&index| is_marked(index) != is_marked(0));
            (boundary.unwrap_or(0), MAX_DRAWN_DESCRIPTORS - 1)
        }
    };
    let drawn_count = size.min(MAX_DRAWN_DESCRIPTORS);
    let first = if drawn_count == size { 0 } else { center + size - leading_count };
    let available_count = next.map_or(0, |next| {
        let positions =
            (0..drawn_count).map(|offset| next.position().advanced(offset, reader.areas.size));
        positions.take_while(|position| reader.is_available(Cursor(position.bits()))).count()
    });
    for index in (first..first + drawn_count).map(|index| index % size) {
        let Some(descriptor) = reader.read_descriptor(index) else { continue };
        let (location, next) = (Location::in_ring(index as u16), next.filter(|_| index == center));
        if next.is_none() && descriptor.flags.is_empty() && descriptor.len == 0 {
            continue;
        }
        write!(f, "\n    {index}: {}", descriptor.display(RingFormat::Packed, location))?;
        if let Some(next) = next {
            write!(f, "{NEXT_MARKER}, with wrap counter {}", next.0 >> 15)?;
        }
        if observer.may_read_table((index + size - center) % size < available_count) {
            let mut table = Vec::new();
            reader.read_table(descriptor, &mut table);
            let entries = locate_table_entries(RingFormat::Packed, location.index, &table);
            write_descriptors(f, RingFormat::Packed, entries)?;
        }
    }
    Ok(())
}

fn write_descriptors(
    f: &mut Formatter<'_>,
    format: RingFormat,
    descriptors: impl IntoIterator<Item = (Location, Descriptor)>,
) -> fmt::Result {
    let mut visited = Vec::new();
    for (location, descriptor) in descriptors {
        let (prefix, index) =
            (if location.parent.is_some() { "  table " } else { "" }, location.index);
        if visited.contains(&location) {
            return write!(f, "\n        {prefix}{index} again");
        }
        if visited.len() == MAX_DRAWN_DESCRIPTORS {
            return write!(f, "\n        and more");
        }
        visited.push(location);
        write!(f, "\n        {prefix}{index}: {}", descriptor.display(format, location))?;
    }
    Ok(())
}

fn format_event(event: EventSuppress) -> String {
    let position = event.off_wrap.get();
    match event.flags.get() {
        EventSuppress::ENABLE => "notify always".into(),
        EventSuppress::DISABLE => "notify never".into(),
        EventSuppress::DESC => {
            format!("notify at {} with wrap counter {}", position & 0x7fff, position >> 15)
        }
        other => format!("flags {other:#x}"),
    }
}
