//! `serve` and `run` refuse each format that `qemu-img` creates, and print a command that converts it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::daemon::build_virtq_emu;
use super::storage::create_random_image;
use crate::tools::run;

/// Each format, with options for `qemu-img`.
const FORMATS: [(&str, &str); 15] = [
    ("qcow", ""),
    ("qcow2", ""),
    ("qcow2", "-o compat=0.10"),
    ("qed", ""),
    ("vdi", ""),
    ("vdi", "-o static=on"),
    ("vhdx", "-o subformat=fixed,block_size=1M"),
    ("vpc", ""),
    ("vpc", "-o subformat=fixed"),
    ("parallels", ""),
    ("vmdk", ""),
    ("vmdk", "-o subformat=streamOptimized"),
    ("vmdk", "-o subformat=monolithicFlat"),
    ("vmdk", "-o subformat=twoGbMaxExtentSparse"),
    ("luks", "--object secret,id=key,file=PASSPHRASE_FILE -o key-secret=key,iter-time=10"),
];

/// The shell would take this name apart, and so would `qemu-img`.
const IMAGE_NAME: &str = "it's an image, not raw";

pub fn check(directory: &Path) -> Result<String> {
    let program = build_virtq_emu()?;
    let expected = create_random_image(&directory.join("source"), 1 << 20)?;
    fs::write(directory.join("PASSPHRASE_FILE"), "passphrase")?;
    for (format, options) in FORMATS {
        let mut create = Command::new("qemu-img");
        create.args(["convert", "-f", "raw", "-O", format]).args(options.split_whitespace());
        run(create.args(["source", IMAGE_NAME]).current_dir(directory))?;
        // With no such directory for its socket, `serve` ends even if it accepts the image.
        for arguments in ["run", "serve blk --socket missing/socket"] {
            let mut command = Command::new(&program);
            command.args(arguments.split(' ')).arg(IMAGE_NAME).current_dir(directory);
            let message = String::from_utf8_lossy_owned(command.output()?.stderr);
            let case = format!("`{arguments}` on {format} {options}");
            ensure!(message.contains(&format!("is a {format} image")), "{case}: {message}");
            let conversion = message.split('`').nth(1).context("the refusal has no command")?;
            run(Command::new("sh").args(["-c", conversion]).current_dir(directory))?;
            // A VHD's size is rounded up to whole cylinders.
            let converted = fs::read(directory.join("OUTPUT_FILE"))?;
            ensure!(converted.starts_with(&expected), "{case}: `{conversion}` gives other data");
        }
        fs::remove_file(directory.join(IMAGE_NAME))?;
    }
    Ok(format!("{} kinds of image refused, and converted by the printed command", FORMATS.len()))
}
