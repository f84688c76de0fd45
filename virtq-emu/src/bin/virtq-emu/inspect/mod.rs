//! `virtq-emu inspect`: why a queue is stuck. The library decodes the ring. This module locates
//! the memory and prints the result.

mod address;
mod device;
mod dump;
mod elf;
mod handshake;
mod live;
mod monitor;
mod plic;
mod report;
pub mod resume_guard;
mod sample;

use std::path::PathBuf;

use crate::status::Failure;

/// Explain a queue in a running QEMU, or in a memory dump
///
/// It draws the queue's outstanding chains, says which side must act next, and reports violations
/// with their likely causes. Exit status: 0 if clean, 1 for a violation or a stall, 2 if the input cannot be used.
#[derive(clap::Args)]
#[command(override_usage = "virtq-emu inspect --qmp SOCKET [--json]\n       \
    virtq-emu inspect DUMP [--base ADDR] --size N --desc ADDR --driver ADDR --device ADDR [OPTIONS]")]
pub struct Args {
    /// Check every queue of the QEMU that was started with -qmp unix:SOCKET,server=on,wait=off
    #[arg(long, value_name = "SOCKET", conflicts_with = "Source")]
    qmp: Option<PathBuf>,
    #[command(flatten)]
    source: dump::Source,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    match &args.qmp {
        Some(socket) => {
            report::print_guest(&live::inspect_guest(socket).map_err(Failure::input)?, args.json)
        }
        None => {
            report::print_queue(&args.source.inspect_dump().map_err(Failure::input)?, args.json)
        }
    }
}
