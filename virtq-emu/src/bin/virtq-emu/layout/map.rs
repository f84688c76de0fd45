//! A queue's memory map.

use anyhow::ensure;
use virtq::wire::{Le16, QueueSize, RingFormat, RingLayout, TypeLayout, Wire, packed, split};

use super::table::format_table;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Ring {
    Split,
    Packed,
    /// A split ring in the contiguous layout that legacy devices require
    Legacy,
}

/// Part of an area: a name, a type, and for an array its length.
type Part = (&'static str, TypeLayout, Option<usize>);

/// The parts of the descriptor, driver and device areas.
fn list_parts(format: RingFormat, entries: usize) -> [Vec<Part>; 3] {
    let ring = |entry, event| {
        let header = ("flags and index", split::RingHeader::LAYOUT, None);
        vec![header, ("ring", entry, Some(entries)), (event, Le16::LAYOUT, None)]
    };
    match format {
        RingFormat::Split => [
            vec![("descriptors", split::Descriptor::LAYOUT, Some(entries))],
            ring(Le16::LAYOUT, "used_event"),
            ring(split::UsedElem::LAYOUT, "avail_event"),
        ],
        RingFormat::Packed => [
            vec![("descriptors", packed::Descriptor::LAYOUT, Some(entries))],
            vec![("when to interrupt", packed::EventSuppress::LAYOUT, None)],
            vec![("when to kick", packed::EventSuppress::LAYOUT, None)],
        ],
    }
}

pub fn draw_map(ring: Ring, size: QueueSize) -> anyhow::Result<String> {
    let format = if ring == Ring::Packed { RingFormat::Packed } else { RingFormat::Split };
    let rounded_down = format.round_down_size(size).entries();
    ensure!(
        rounded_down == size.entries(),
        "a split or legacy ring's size is a power of two, such as {rounded_down} or {}; \
         only a packed ring can have {size} entries",
        2 * rounded_down
    );
    let modern = (
        RingLayout::modern(format, size),
        format.area_alignments(),
        "The standard fixes each area's size and alignment. The offsets and the padding are virtq's \
         choice,\nand keep the areas on separate cache lines. Every field is little-endian.",
    );
    let (name, (layout, alignments, note)) = match ring {
        Ring::Split => ("split", modern),
        Ring::Packed => ("packed", modern),
        Ring::Legacy => {
            let layout = RingLayout::legacy(size, RingLayout::LEGACY_PAGE_SIZE);
            let note = "The standard fixes these offsets. Every field is in the guest's byte order, \
                        whatever its type says.";
            ("legacy", (layout, [layout.align, modern.1[1], layout.align], note))
        }
    };

    let mut rows = Vec::new();
    let mut add_row =
        |offset: usize, len: usize, align: String, contents: String, type_name: String| {
            rows.push([offset.to_string(), len.to_string(), align, contents, type_name]);
        };
    let bounds = [0, layout.driver, layout.device, layout.len];
    let lens = format.area_lens(size);
    for (area, parts) in list_parts(format, size.entries()).into_iter().enumerate() {
        let mut offset = bounds[area];
        let title = format!("{} area", ["descriptor", "driver", "device"][area]);
        add_row(offset, lens[area], alignments[area].to_string(), title, String::new());
        for (name, field, count) in parts {
            let len = field.size() * count.unwrap_or(1);
            let type_name = count.map_or(field.to_string(), |count| format!("{field}[{count}]"));
            add_row(offset, len, String::new(), format!("  {name}"), type_name);
            offset += len;
        }
        if offset < bounds[area + 1] {
            add_row(
                offset,
                bounds[area + 1] - offset,
                String::new(),
                "padding".into(),
                String::new(),
            );
        }
    }
    Ok(format!(
        "{name} ring of size {size}: {} bytes, aligned to {}\n{}\n\n{note}",
        layout.len,
        layout.align,
        format_table(["contents", "type"], rows)
    ))
}
