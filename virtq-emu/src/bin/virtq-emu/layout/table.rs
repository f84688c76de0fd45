//! The table that both kinds of layout are printed in.

use comfy_table::{CellAlignment, Table, presets};

/// Formats rows that start with an offset, a size and an alignment, which are right-aligned.
pub fn format_table(headings: [&str; 2], rows: impl IntoIterator<Item = [String; 5]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(["offset", "size", "align", headings[0], headings[1]]).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if index < 3 {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
