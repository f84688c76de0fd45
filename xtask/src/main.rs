//! The checks and benchmarks that take more than one cargo command.

mod barriers;
mod bench;
mod codegen;
mod cross;
mod footprint;
mod fuzz;
#[cfg(target_os = "linux")]
mod interop;
mod loom;
mod package;
mod qemu;
#[cfg(target_os = "linux")]
mod qtest;
mod sweep;
mod tools;

use clap::Parser;

/// Checks and benchmarks for virtq. Run them as `cargo xtask NAME`.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Time virtq beside its peers.
    Bench(bench::Bench),
    /// Time every driver, in every way of calling it, from tiny inputs to huge ones.
    Sweep(sweep::Sweep),
    /// Measure code size, peak stack depth and page frames, and show that a disk links no panic.
    Footprint(footprint::Footprint),
    /// Boot the example kernel against QEMU's devices, on every target, transport and ring.
    Qemu(qemu::Qemu),
    /// Drop, reset, time out and cancel each driver while a slow QEMU device holds its requests.
    #[cfg(target_os = "linux")]
    Qtest(qtest::Qtest),
    /// Check barriers and accesses in the machine code for aarch64, riscv64 and x86-64.
    Codegen(codegen::Codegen),
    /// Run the tests on big-endian and 32-bit targets.
    Cross(cross::Cross),
    /// Model check the rings, and show that each CPU barrier is needed.
    Loom(loom::Loom),
    /// Run the fuzz targets, or measure what they cover.
    Fuzz(fuzz::Fuzz),
    /// Package both crates, and build and run the command from the packages alone.
    Package(package::Package),
    /// Run our drivers, devices and tools against other programs.
    #[cfg(target_os = "linux")]
    Interop(interop::Interop),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bench(task) => task.run(),
        Task::Sweep(task) => task.run(),
        Task::Footprint(task) => task.run(),
        Task::Qemu(task) => task.run(),
        #[cfg(target_os = "linux")]
        Task::Qtest(task) => task.run(),
        Task::Codegen(task) => task.run(),
        Task::Cross(task) => task.run(),
        Task::Loom(task) => task.run(),
        Task::Fuzz(task) => task.run(),
        Task::Package(task) => task.run(),
        #[cfg(target_os = "linux")]
        Task::Interop(task) => task.run(),
    }
}
