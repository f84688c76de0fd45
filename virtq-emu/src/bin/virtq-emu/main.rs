//! The `virtq-emu` command. Each subcommand is a module with an `Args` and a `run`.

#![forbid(unsafe_code)]

#[cfg(vhost_user)]
mod back_end;
mod bench;
mod demo;
mod disk;
mod extents;
mod inspect;
mod layout;
mod new_file;
mod pattern;
#[cfg(vhost_user)]
mod probe;
mod qmp;
mod run;
#[cfg(vhost_user)]
mod serve;
mod status;
mod units;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use status::Failure;

/// Runs a virtio driver against emulated devices, in one process.
///
/// With no command, it writes a RAM disk and reads it back on two threads, and checks every byte.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 for success, 1 for a fault found, 2 for input that could not be used."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Args),
    Bench(Box<bench::Args>),
    #[cfg(vhost_user)]
    Probe(probe::Args),
    Layout(layout::Args),
    #[cfg(vhost_user)]
    Serve(serve::Args),
    Inspect(inspect::Args),
    #[command(name = inspect::resume_guard::SUBCOMMAND, hide = true)]
    ResumeGuard,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        None => demo::run(),
        Some(Command::Run(args)) => run::run(&args),
        Some(Command::Bench(args)) => bench::run(&args),
        #[cfg(vhost_user)]
        Some(Command::Probe(args)) => probe::run(&args),
        Some(Command::Layout(args)) => layout::run(&args),
        #[cfg(vhost_user)]
        Some(Command::Serve(args)) => serve::run(&args),
        Some(Command::Inspect(args)) => inspect::run(&args),
        Some(Command::ResumeGuard) => inspect::resume_guard::run().map_err(Failure::input),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
