//! `cargo xtask loom`. The models are in `tests/loom`.

use crate::barriers;
use crate::tools::{cargo, run};

#[derive(clap::Args)]
pub struct Loom {}

impl Loom {
    pub fn run(self) -> anyhow::Result<()> {
        let sites = barriers::find("virtq")?.into_iter().chain(barriers::find("virtq-emu")?);
        let sites = sites.filter(|site| !site.is_for_registers());
        run(cargo().args(["run", "--quiet", "--package=virtq-loom", "--bin=wait_queue"]))?;
        run(cargo()
            .args(["run", "--quiet", "--package=virtq-loom", "--"])
            .args(sites.map(|site| format!("{site}:{}", site.kind))))
    }
}
