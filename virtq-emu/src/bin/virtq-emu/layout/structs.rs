//! Wire structs, field by field, and flag words, bit by bit.

use itertools::Itertools;
use virtq::wire::{Features, InterruptCause, STRUCTS, Status, TypeLayout};

use super::table::format_table;

/// The name and the drawing of each type.
pub fn draw_all() -> Vec<(String, String)> {
    macro_rules! draw_flags {
        ($flags:ident) => {{
            let parts = $flags::all().iter_names().map(|(name, flag)| (name, flag.bits().into()));
            let (name, bytes) = (stringify!($flags), size_of::<$flags>());
            let drawing = draw_bits(&parts.collect_vec(), bytes);
            (name.into(), format!("flags {name}: {} bits\n\n{drawing}", 8 * bytes))
        }};
    }
    let structs =
        STRUCTS.iter().filter_map(|layout| Some((layout.to_string(), draw_struct(layout)?)));
    structs
        .chain([draw_flags!(Status), draw_flags!(InterruptCause), draw_flags!(Features)])
        .collect()
}

fn draw_struct(layout: &TypeLayout) -> Option<String> {
    let &TypeLayout::Struct { size, align, fields, .. } = layout else { return None };
    let rows = fields.iter().map(|field| {
        let [offset, size, align] =
            [field.offset, field.layout.size(), get_alignment(&field.layout)]
                .map(|value| value.to_string());
        [offset, size, align, field.layout.to_string(), field.name.into()]
    });
    let mut text = format!(
        "struct {layout}: size {size}, align {align}, no padding, little-endian\n{}",
        format_table(["type", "field"], rows)
    );
    for field in fields.iter().filter(|field| !field.bits.is_empty()) {
        text += &format!("\n\n  {}:\n{}", field.name, draw_bits(field.bits, field.layout.size()));
    }
    Some(text)
}

/// An integer's alignment is taken as its size, which is the maximum on any target.
fn get_alignment(layout: &TypeLayout) -> usize {
    match *layout {
        TypeLayout::Integer(align) | TypeLayout::Struct { align, .. } => align,
        TypeLayout::Array(element, _) => get_alignment(element),
    }
}

/// A row for each part of a word, with the highest bit first.
fn draw_bits(parts: &[(&str, u64)], bytes: usize) -> String {
    let highest = |byte| 8 * byte + 7;
    let ruler =
        (0..bytes).rev().map(|byte| format!("{:<4}{:>4}", highest(byte), 8 * byte)).join(" ");
    let rows = parts.iter().map(|&(name, mask)| {
        let octets = mask.to_le_bytes().map(|octet| format!("{octet:08b}").replace('0', "."));
        let pattern = octets[..bytes].iter().rev().join(" ");
        format!("    {pattern}  {mask:#0digits$x}  {name}", digits = 2 + 2 * bytes)
    });
    format!("    {ruler}\n{}", rows.format("\n"))
}
