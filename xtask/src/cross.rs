//! `cargo xtask cross`: both halves on other byte orders and word sizes, under `qemu-user`.

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use crate::tools::{cargo, cargo_for, output, root, run};

#[derive(clap::Args)]
pub struct Cross {
    /// Where to run the tests. The default is everywhere.
    targets: Vec<Target>,
    /// Leave the code unoptimised, which is quicker for a few short tests.
    #[arg(long)]
    unoptimised: bool,
    /// Which tests, as `cargo test` takes them: say `--test ring`, or `--tests NAME`.
    #[arg(last = true, default_value = "--tests")]
    test_arguments: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// Big-endian, 64-bit.
    S390x,
    /// Big-endian, 32-bit.
    Powerpc,
    /// Little-endian, 32-bit, with `u64` aligned to 4.
    I686,
}

/// Both halves and their tests, without the command, whose tests start it as a host program.
const PACKAGES: [&str; 5] = [
    "--package=virtq",
    "--package=virtq-emu",
    "--package=virtq-tests",
    "--package=virtq-fuzz",
    "--no-default-features",
];

impl Cross {
    pub fn run(self) -> Result<()> {
        let targets =
            if self.targets.is_empty() { Target::value_variants() } else { &self.targets };
        let expected = ring_bytes(cargo().arg("test"))?;
        for target in targets {
            let (cpu, _) = target.names();
            let mut test = target.cargo_test(self.unoptimised)?;
            test.args(PACKAGES).arg("--no-fail-fast").args(&self.test_arguments);
            // That test runs the host's compiler, and none of the target's code.
            run(test.args(["--", "--quiet", "--skip=misuse_does_not_compile"]))?;

            let found = ring_bytes(target.cargo_test(self.unoptimised)?.args(PACKAGES))?;
            if found != expected {
                let (host, other) =
                    expected.lines().zip(found.lines()).find(|(a, b)| a != b).unwrap_or_default();
                bail!("{cpu} left other ring bytes than the host:\n{other}\n{host}");
            }
            println!(
                "{cpu}: tests pass; {} ring snapshots equal the host's",
                found.lines().count()
            );
        }
        Ok(())
    }
}

/// What the scripted exchange prints. `cargo run` would pick other features, and build all again.
fn ring_bytes(cargo_test: &mut Command) -> Result<String> {
    let printed = output(cargo_test.args(["--quiet", "--example=ring-bytes"]))?;
    ensure!(printed.lines().count() > 16, "the exchange printed only {printed:?}");
    Ok(printed)
}

impl Target {
    /// The CPU's name in Rust and GCC, and in QEMU.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::S390x => ("s390x", "s390x"),
            Self::Powerpc => ("powerpc", "ppc"),
            Self::I686 => ("i686", "i386"),
        }
    }

    fn cargo_test(self, unoptimised: bool) -> Result<Command> {
        let (cpu, qemu) = self.names();
        let (linker, runner) = (format!("{cpu}-linux-gnu-gcc"), format!("qemu-{qemu}"));
        output(Command::new(&linker).arg("--version"))
            .with_context(|| format!("install gcc-{cpu}-linux-gnu and its C library"))?;
        output(Command::new(&runner).arg("--version")).context("install qemu-user")?;

        let triple = format!("{cpu}-unknown-linux-gnu");
        // Without `test`, the example has other dependencies than the tests, and all is built twice.
        let mut command = cargo_for("test", &triple, "std,test")?;
        command.arg("--target-dir").arg(root().join("target/cross"));
        command.arg(format!("--config=target.{triple}.linker='{linker}'"));
        command.arg(format!("--config=target.{triple}.runner='{runner} -L /usr/{cpu}-linux-gnu'"));
        command.arg("--config=profile.dev.debug=false");
        command.arg("--config=profile.dev.incremental=false");
        if !unoptimised {
            // Most tests run longer under emulation than optimising them takes. In one unit, each
            // inlined function is optimised once.
            command.arg("--config=profile.dev.opt-level=1");
            command.arg("--config=profile.dev.codegen-units=1");
        }
        Ok(command)
    }
}
