//! The results, as the Markdown of docs/performance.md.

use std::fs;
use std::process::Command;

use anyhow::Result;
use comfy_table::Table;
use virtq_timing::Record;

use super::DEFAULT_PROFILE_PREFIX;
use crate::tools::{new_table, output};

pub fn print_records(records: &[Record], round_count: usize) -> Result<()> {
    println!("Measured on {}, with `--rounds {round_count}`.", describe_host()?);
    let (guest, host): (Vec<_>, Vec<_>) = records.iter().partition(|record| record.guest.is_some());
    let (default_profile, tuned): (Vec<_>, Vec<_>) =
        host.into_iter().partition(|record| record.name.starts_with(DEFAULT_PROFILE_PREFIX));
    for (title, table) in [
        ("On the host", format_host_table(&tuned)),
        ("In a kernel under QEMU, with software emulation (TCG)", format_guest_table(&guest)),
        ("On the host, under the default release profile", format_host_table(&default_profile)),
    ] {
        if !table.is_empty() {
            println!("\n### {title}\n\n{table}");
        }
    }
    Ok(())
}

const TEXT_COLUMNS: [&str; 2] = ["row", "fastest peer"];
const TIME_COLUMNS: [&str; 5] = ["ns", "spread", "peer's ns", "ratio", "target"];

/// Returns the cells of [`TEXT_COLUMNS`] and [`TIME_COLUMNS`].
fn format_common_cells(record: &Record) -> Vec<String> {
    let format_nanoseconds = |ns: f64| format!("{ns:.*}", usize::from(ns < 1000.0));
    let verdict = if record.ratio < record.target { "short of " } else { "" };
    vec![
        format!("`{}`", record.name.trim_start_matches(DEFAULT_PROFILE_PREFIX)),
        record.peer.clone(),
        format_nanoseconds(record.ns),
        format!("{:.0}%", record.spread * 100.0),
        format_nanoseconds(record.peer_ns),
        // Rounded down, so that a ratio that is short never prints as its target.
        format!("{:.2}", (record.ratio * 100.0).floor() / 100.0),
        format!("{verdict}{}", record.target),
    ]
}

fn format_host_table(records: &[&Record]) -> Table {
    let mut table = new_table(&TEXT_COLUMNS, &[&TIME_COLUMNS[..], &["round trip"]].concat());
    for record in records {
        let round_trip = record.round_trip_ns.map_or_else(String::new, |ns| format!("{ns:.0}"));
        table.add_row(format_common_cells(record).into_iter().chain([round_trip]));
    }
    table
}

fn format_guest_table(records: &[&Record]) -> Table {
    let columns = ["MB/s", "register accesses", "interrupts"];
    let mut table = new_table(&TEXT_COLUMNS, &[&TIME_COLUMNS[..], &columns].concat());
    for (record, guest) in
        records.iter().filter_map(|record| Some((record, record.guest.as_ref()?)))
    {
        let to_rate = |ns: f64| guest.bytes as f64 / ns * 1000.0;
        let cells = [
            format!("{:.0} / {:.0}", to_rate(record.ns), to_rate(record.peer_ns)),
            format!("{:.1} / {:.1}", guest.register_accesses, guest.peer_register_accesses),
            format!("{:.1} / {:.1}", guest.interrupts, guest.peer_interrupts),
        ];
        table.add_row(format_common_cells(record).into_iter().chain(cells));
    }
    table
}

/// The processor, the core count and the compiler.
fn describe_host() -> Result<String> {
    let cpu_info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpu_info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let core_count = std::thread::available_parallelism()?;
    let compiler = output(Command::new("rustc").arg("--version"))?;
    Ok(format!("{core_count} cores of {model}, built by {}", compiler.trim()))
}
