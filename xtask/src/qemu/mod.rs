//! `cargo xtask qemu`: boots `examples/kernel` and `examples/paged-kernel` against QEMU's own devices.

mod boot;
mod devices;
pub mod guest;
pub mod machine;
mod paged;
#[path = "../../../virtq-emu/src/bin/virtq-emu/qmp.rs"]
pub mod qmp;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::error::ErrorKind;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use self::boot::{Combination, Variant};
use self::devices::Device;
#[cfg(target_os = "linux")]
pub use self::devices::virtio_fs::start_virtiofsd;
use self::machine::{Ring, Target, Transport, supports_in_order};
use crate::tools::{cargo_for_each, root, run};

/// Each filter takes a list, and leaving one out picks all of its values.
#[derive(clap::Args)]
pub struct Qemu {
    /// The kernel's architecture.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    target: Vec<Target>,
    /// How the device is attached.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    transport: Vec<Transport>,
    /// The ring format.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    ring: Vec<Ring>,
    /// The type of device.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    device: Vec<Device>,
    /// Boot only the paged, multi-core kernel. It uses several devices, so `--device` leaves it out.
    #[arg(long, conflicts_with_all = ["target", "device"])]
    paged: bool,
    /// Print each QEMU command, and the kernel's output.
    #[arg(long, short)]
    verbose: bool,
}

impl Qemu {
    pub fn run(self) -> Result<()> {
        let example_result = if self.paged { Ok(()) } else { self.boot_example_kernel() };
        self.boot_paged_kernel().and(example_result)
    }

    fn boot_paged_kernel(&self) -> Result<()> {
        let combinations = iproduct!(select_values(&self.transport), select_values(&self.ring))
            .filter(|&(transport, ring)| {
                !transport.is_pci() && (!transport.is_legacy() || ring == Ring::Split)
            })
            .collect_vec();
        if combinations.is_empty() && self.paged {
            let message = "the paged kernel runs on mmio, and on legacy-mmio with split rings\n";
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let is_selected =
            self.device.is_empty() && select_values(&self.target).contains(&Target::Riscv64);
        if !is_selected || combinations.is_empty() {
            return Ok(());
        }
        paged::boot_all(&combinations, self.verbose)
    }

    fn boot_example_kernel(&self) -> Result<()> {
        let combinations = iproduct!(
            select_values(&self.target),
            select_values(&self.transport),
            select_values(&self.ring),
            select_values(&self.device)
        )
        .map(|(target, transport, ring, device)| Combination { target, transport, ring, device })
        .collect_vec();
        let skip_reasons: Option<Vec<_>> =
            combinations.iter().map(Combination::get_skip_reason).collect();
        if let Some(reasons) = skip_reasons {
            let reasons = reasons.into_iter().unique().join("; ");
            let message = format!("the filters match nothing that can run: {reasons}\n");
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let kernels = build(&select_values(&self.target).map(Target::triple).collect_vec())?;

        let has_in_order = supports_in_order(combinations[0].target.system())?;

        let mut failures = 0;
        for combination in &combinations {
            if let Some(reason) = combination.get_skip_reason() {
                println!("{combination} not run: {reason}");
                continue;
            }
            let kernel = kernels.join(combination.target.triple()).join("release/kernel");
            let boot = |variant: &Variant| combination.boot(variant, &kernel, self.verbose);
            match combination
                .list_variants(has_in_order)
                .par_iter()
                .map(boot)
                .collect::<Result<Vec<_>>>()
            {
                Ok(notes) => {
                    println!("{combination} ok  {}", notes.concat().iter().unique().join(", "))
                }
                Err(error) => {
                    println!("{combination} FAILED\n{error:#}");
                    failures += 1;
                }
            }
        }
        ensure!(failures == 0, "{failures} of {} combinations failed", combinations.len());
        Ok(())
    }
}

/// Returns the values in `filter`, or every value if it is empty.
pub fn select_values<T: ValueEnum + PartialEq>(filter: &[T]) -> impl Iterator<Item = T> + Clone {
    T::value_variants().iter().filter(|value| filter.is_empty() || filter.contains(value)).cloned()
}

/// Returns the name that `value` has on the command line.
pub fn get_value_name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// QEMU for `system`, such as `riscv64`, with one CPU. Its maximum is two, since QEMU 7.2
/// otherwise drops the guest's barriers, and a driver can then sleep through a completion.
pub fn system(system: &str) -> Command {
    let mut qemu = Command::new(format!("qemu-system-{system}"));
    qemu.args(["-smp", "1,maxcpus=2"]);
    qemu
}

/// Builds the kernel, and returns the directory that has one for each target.
pub fn build(targets: &[&str]) -> Result<PathBuf> {
    let source = root().join("examples/kernel");
    let output = source.join("target");
    let mut cargo = cargo_for_each("build", targets, "core")?;
    run(cargo.current_dir(source).args(["--release", "--target-dir"]).arg(&output))?;
    Ok(output)
}
