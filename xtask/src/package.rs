//! `cargo xtask package`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::tools::{cargo, output, root, run};

#[derive(clap::Args)]
pub struct Package {}

const CRATES: [&str; 2] = ["virtq", "virtq-emu"];

/// Joins the unpacked crates, with `virtq` standing in for the copy that a registry would have.
const WORKSPACE: &str = r#"
[workspace]
resolver = "3"
members = ["virtq", "virtq-emu"]

[patch.crates-io]
virtq = { path = "virtq" }

# As in the checkout, so that its builds of the dependencies serve.
[profile.dev]
debug = "line-tables-only"
"#;

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Manifest>,
    target_directory: PathBuf,
}

#[derive(Deserialize)]
struct Manifest {
    name: String,
    version: String,
    rust_version: Option<String>,
    features: BTreeMap<String, Vec<String>>,
}

impl Package {
    pub fn run(self) -> Result<()> {
        let json = output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
        let Metadata { packages, target_directory: target } = serde_json::from_str(&json)?;
        let manifests = CRATES.map(|name| packages.iter().find(|it| it.name == name));
        let [Some(driver), Some(emulator)] = manifests else {
            anyhow::bail!("the workspace lacks one of {CRATES:?}");
        };

        run(cargo()
            .args(["package", "--quiet", "--no-verify", "--allow-dirty", "--locked"])
            .args(CRATES.map(|name| format!("--package={name}"))))?;
        let folder = target.join("package/unpacked");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        unpack(driver, &target, &folder)?;
        unpack(emulator, &target, &folder)?;
        fs::write(folder.join("Cargo.toml"), WORKSPACE)?;
        fs::copy(folder.join("virtq-emu/Cargo.lock"), folder.join("Cargo.lock"))?;

        let packaged = |arguments: &[&str]| {
            let mut command = cargo();
            command.current_dir(&folder).env("CARGO_TARGET_DIR", &target).args(arguments);
            command
        };
        run(&mut packaged(&["test", "--quiet", "--no-run", "--lib", "--bins", "--tests"]))?;
        let printed = output(&mut packaged(&["run", "--quiet", "--bin=virtq-emu"]))?;
        ensure!(printed.contains("verified"), "the command verified nothing:\n{printed}");
        println!("the packaged command wrote and verified a disk");

        check_dependencies(emulator, packaged)?;
        check_rust_version(driver)?;
        check_rust_version(emulator)
    }
}

fn unpack(manifest: &Manifest, target: &Path, folder: &Path) -> Result<()> {
    let Manifest { name, version, .. } = manifest;
    let (archive, folder) =
        (target.join(format!("package/{name}-{version}.crate")), folder.join(name));
    fs::create_dir_all(&folder)?;
    // An archive's times are fixed, and with them cargo would take an older build as fresh.
    run(Command::new("tar")
        .arg("-xmzf")
        .arg(&archive)
        .arg("--strip-components=1")
        .current_dir(&folder))?;
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        let text = fs::read(folder.join(licence)).ok();
        ensure!(
            text == Some(fs::read(root().join(licence))?),
            "{name} lacks the text of {licence}"
        );
    }
    let readme = fs::read_to_string(folder.join("README.md"))
        .with_context(|| format!("{name} has no README"))?;
    let is_absolute = |link: &str| link.starts_with("https://") || link.starts_with('#');
    ensure!(
        readme.split("](").skip(1).all(is_absolute),
        "{name}'s README has a link that a registry would break"
    );
    println!("{name} {version} packs into {} KiB", fs::metadata(archive)?.len() >> 10);
    Ok(())
}

/// No crate that `cli` turns on may reach the library, directly or through another.
fn check_dependencies(emulator: &Manifest, packaged: impl Fn(&[&str]) -> Command) -> Result<()> {
    let tree = |features| -> Result<BTreeSet<String>> {
        let mut command = packaged(&["tree", "--package=virtq-emu", "--no-default-features"]);
        let listed =
            output(command.args(["--edges=no-dev", "--prefix=none", "--features", features]))?;
        Ok(listed.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect())
    };
    let cli = emulator.features.get("cli").context("virtq-emu has no `cli` feature")?;
    let commands: BTreeSet<_> =
        cli.iter().filter_map(|it| it.strip_prefix("dep:")).map(str::to_owned).collect();
    let (whole, library) = (tree("cli")?, tree("vhost-user")?);
    ensure!(
        !commands.is_empty() && commands.is_subset(&whole),
        "the command's tree lacks some of {commands:?}"
    );
    let shared = Vec::from_iter(commands.intersection(&library));
    ensure!(shared.is_empty(), "the library pulls in the command's {shared:?}");
    println!("the library has none of the command's {} dependencies", commands.len());
    Ok(())
}

fn check_rust_version(Manifest { name, rust_version, .. }: &Manifest) -> Result<()> {
    let stated = rust_version.as_ref().with_context(|| format!("{name} states no rust-version"))?;
    let rustc = output(Command::new("rustc").arg("--version"))?;
    if rustc.starts_with(&format!("rustc {stated}.")) {
        println!("{name} builds with Rust {stated}, its stated minimum");
    } else {
        println!(
            "not shown: that {name} builds with Rust {stated}, since this is {}; run `cargo +{stated} xtask package`",
            rustc.trim(),
        );
    }
    Ok(())
}
