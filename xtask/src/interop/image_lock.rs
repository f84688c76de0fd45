//! `virtq-emu serve` and QEMU respect each other's locks on an image.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use itertools::iproduct;

use super::daemon::{Daemon, build_virtq_emu};

pub fn check(directory: &Path) -> Result<String> {
    let (program, socket) = (build_virtq_emu()?, directory.join("socket"));
    fs::write(directory.join("image"), [0; 4096])?;
    // Each creates its socket only after it has locked the image.
    let start = |is_ours: bool, writes: bool| {
        let mut command;
        if is_ours {
            command = Command::new(&program);
            command.args("serve blk image --socket socket".split(' '));
            command.args((!writes).then_some("--read-only"));
        } else {
            let [writable, read_only] = if writes { ["on", "off"] } else { ["off", "on"] };
            command = Command::new("qemu-storage-daemon");
            command.arg("--blockdev");
            command.arg(format!("file,node-name=disk,filename=image,read-only={read_only}"));
            command.arg("--blockdev");
            command.arg(format!("raw,node-name=raw,file=disk,read-only={read_only}"));
            command.arg("--export").arg(format!(
                "vhost-user-blk,id=export,node-name=raw,addr.type=unix,addr.path=socket,\
                 writable={writable}"
            ));
        }
        let daemon = Daemon::listening(command.current_dir(directory), &socket)?;
        fs::remove_file(&socket)?;
        anyhow::Ok(daemon)
    };
    let booleans = [true, false];
    for (ours_first, first_writes, second_writes) in iproduct!(booleans, booleans, booleans) {
        let _first = start(ours_first, first_writes)?;
        let refusal = start(!ours_first, second_writes).err().map(|error| error.to_string());
        let cause = if ours_first { "lock" } else { "is using it" };
        let is_expected = match &refusal {
            Some(refusal) => (first_writes || second_writes) && refusal.contains(cause),
            None => !first_writes && !second_writes,
        };
        let case = [ours_first, first_writes, second_writes];
        ensure!(is_expected, "ours first, first writes, second writes = {case:?}: {refusal:?}");
    }
    Ok("two readers share an image, and a writer shares it with no one, in either order".into())
}
