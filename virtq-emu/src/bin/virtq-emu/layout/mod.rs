//! `virtq-emu layout`: the offset of every field and flag, from the types that the driver uses.

mod map;
mod structs;
mod table;

use anyhow::anyhow;
use itertools::Itertools;
use virtq::wire::QueueSize;

use crate::status::{self, Failure};
use crate::units::parse_queue_size;
pub use map::Ring;

/// Print the wire structs, or a queue's memory map
///
/// With no options, it prints each struct's offsets, sizes, alignment and byte order, and draws each
/// flag word. With --size or --ring, it prints the areas of one queue instead.
#[derive(clap::Args)]
pub struct Args {
    /// Print only the types whose names contain one of these, such as `packed` or `blk::Config`
    #[arg(value_name = "NAME", conflicts_with_all = ["size", "ring"])]
    names: Vec<String>,
    /// The queue size, from 1 to 32768 [default: 256]
    #[arg(long, value_name = "N", value_parser = parse_queue_size, allow_negative_numbers = true)]
    size: Option<QueueSize>,
    /// The queue's format [default: split]
    #[arg(long, ignore_case = true)]
    ring: Option<Ring>,
}

const DEFAULT_SIZE: QueueSize = QueueSize::new(256).unwrap();

pub fn run(args: &Args) -> Result<(), Failure> {
    let text = match (args.ring, args.size) {
        (None, None) => draw_types(&args.names),
        (ring, size) => map::draw_map(ring.unwrap_or(Ring::Split), size.unwrap_or(DEFAULT_SIZE)),
    };
    status::print(text.map_err(Failure::input)?)
}

fn draw_types(filters: &[String]) -> anyhow::Result<String> {
    let all = structs::draw_all();
    let matches =
        |name: &str, filter: &str| name.to_lowercase().contains(&filter.trim().to_lowercase());
    if let Some(unknown) =
        filters.iter().find(|filter| !all.iter().any(|(name, _)| matches(name, filter)))
    {
        let names = all.iter().map(|(name, _)| name).join(", ");
        return Err(anyhow!("no type's name contains {unknown:?}; the types are {names}"));
    }
    let is_selected =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| matches(name, filter));
    Ok(all.iter().filter(|(name, _)| is_selected(name)).map(|(_, text)| text).join("\n\n"))
}
