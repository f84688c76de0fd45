//! `cargo xtask qtest`: runs the drivers in this process against QEMU's own devices, and drops, closes,
//! resets, times out and cancels them while a slow device holds their requests.
//!
//! QEMU runs no kernel. Register accesses go through its qtest protocol, and guest RAM is a file that
//! both processes map.

mod bus;
mod cases;
mod connection;
mod machine;
mod memory;

use std::panic::catch_unwind;

use anyhow::{Result, anyhow, ensure};
use itertools::{Itertools, iproduct};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use self::cases::Case;
use self::machine::Config;
use crate::qemu::machine::{Ring, Transport, supports_in_order};
use crate::qemu::select_values;

/// Cases mostly sleep, so more of them run at once than there are cores.
const THREAD_COUNT: usize = 8;

/// Each filter takes a list, and leaving one out selects all of its values.
#[derive(clap::Args)]
pub struct Qtest {
    /// Run the cases whose names contain one of these strings, such as `block/` or `cancel`.
    names: Vec<String>,
    /// How the device is attached.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    transport: Vec<Transport>,
    /// The ring format.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    ring: Vec<Ring>,
    /// Whether the device offers `IN_ORDER`.
    #[arg(long)]
    in_order: Option<bool>,
}

impl Qtest {
    pub fn run(self) -> Result<()> {
        let configs = self.select_configs()?;
        let is_selected = |case: &&Case| {
            self.names.is_empty() || self.names.iter().any(|name| case.name.contains(name))
        };
        let threads = ThreadPoolBuilder::new().num_threads(THREAD_COUNT).build()?;
        let (mut run_count, mut failure_count) = (0, 0);
        for case in cases::ALL.iter().copied().flatten().filter(is_selected) {
            let configs = configs.iter().filter(|config| (case.supports)(config)).collect_vec();
            let failures: Vec<_> = threads.install(|| {
                configs
                    .par_iter()
                    .filter_map(|config| Some((config, run_case(case, config).err()?)))
                    .collect()
            });
            match (configs.len(), failures.len()) {
                (0, _) => {
                    println!("{:44} not run: it supports no selected configuration", case.name)
                }
                (count, 0) => println!("{:44} ok  {count} configurations", case.name),
                (count, failed) => println!("{:44} FAILED on {failed} of {count}", case.name),
            }
            for (config, error) in &failures {
                println!("    {config}: {error:#}");
            }
            run_count += configs.len();
            failure_count += failures.len();
        }
        ensure!(run_count != 0, "the filters match no case that can run");
        ensure!(failure_count == 0, "{failure_count} of {run_count} runs failed");
        Ok(())
    }

    fn select_configs(&self) -> Result<Vec<Config>> {
        let has_in_order = supports_in_order("riscv64")?;
        let configs =
            iproduct!(select_values(&self.transport), select_values(&self.ring), [false, true])
                .map(|(transport, ring, in_order)| Config { transport, ring, in_order })
                .filter(|config| self.in_order.is_none_or(|in_order| in_order == config.in_order))
                .filter(|config| has_in_order || !config.in_order)
                // Both feature bits are above a legacy interface's 32.
                .filter(|config| {
                    !config.transport.is_legacy() || config.ring == Ring::Split && !config.in_order
                });
        Ok(configs.collect())
    }
}

/// A register access has no error result, so it panics when QEMU exits or the case's timeout expires.
fn run_case(case: &Case, config: &Config) -> Result<()> {
    catch_unwind(|| (case.run)(config)).unwrap_or_else(|payload| {
        Err(anyhow!("{}", payload.downcast_ref::<String>().map_or("panicked", String::as_str)))
    })
}
