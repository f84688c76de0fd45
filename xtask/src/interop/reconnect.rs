//! `virtq-emu serve` restarts under a Linux guest that is writing to its disk.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::daemon::{Daemon, build_virtq_emu};
use super::linux::Guest;
use super::storage::create_random_image;
use crate::tools::output;

const SIGNALS: [&str; 3] = ["KILL", "TERM", "KILL"];

/// With requests of 4 KiB, the reader in the background keeps many in flight, so that a signal can come
/// in the middle of a batch.
const SCRIPT: &str = "
echo 4 > /sys/block/vda/queue/max_sectors_kb
while true; do dd if=/dev/vda of=/dev/null bs=1M iflag=direct status=none; done &
while true; do
    dd if=/data of=/dev/vda bs=1M oflag=direct status=none
    dd if=/dev/vda bs=1M iflag=direct status=none | cmp - /data
    echo pass complete
done
";

pub fn check(directory: &Path) -> Result<String> {
    let (program, socket) = (build_virtq_emu()?, directory.join("socket"));
    let guest = Guest::new(directory)?;
    guest.add_file("data", create_random_image(&directory.join("image"), 101 << 12)?)?;
    let start_server = || {
        let mut serve = Command::new(&program);
        serve.args("serve blk image --socket socket".split(' ')).current_dir(directory);
        Daemon::listening(&mut serve, &socket)
    };
    for packed in ["on", "off"] {
        let mut server = start_server()?;
        let mut qemu = guest.command(SCRIPT)?;
        // QEMU 7.2 has only the option in seconds, which later versions deprecate.
        let has_milliseconds =
            !output(Command::new(qemu.get_program()).arg("--version"))?.contains("version 7.");
        let reconnect = if has_milliseconds { "reconnect-ms=100" } else { "reconnect=1" };
        let options = format!(
            "-object memory-backend-memfd,id=ram,size=256M,share=on -machine memory-backend=ram \
             -chardev socket,id=blk,path=socket,{reconnect} \
             -device vhost-user-blk-pci,chardev=blk,num-queues=1,packed={packed}"
        );
        let mut qemu = Daemon::start(qemu.args(options.split(' ')).current_dir(directory))?;
        // The first pass to end may have begun on the earlier server.
        let mut wait_for_passes = |server: &Daemon| {
            let count_passes = |log: &str| log.matches("pass complete").count();
            let expected = count_passes(&qemu.log()) + 2;
            qemu.wait_until("complete its I/O", |log| count_passes(log) >= expected)
                .with_context(|| server.log())?;
            let log = server.log();
            ensure!(!log.contains("virtio 1.4") && !log.contains("disconnecting"), "{log}");
            Ok(())
        };
        wait_for_passes(&server)?;
        let format = if packed == "on" { "started: packed" } else { "started: split" };
        ensure!(server.log().contains(format), "no {format:?} in {}", server.log());
        for signal in SIGNALS {
            server.terminate(signal)?;
            if signal == "KILL" {
                fs::remove_file(&socket)?;
            }
            server = start_server()?;
            wait_for_passes(&server).with_context(|| format!("packed={packed}, SIG{signal}"))?;
        }
        fs::remove_file(&socket)?;
    }
    Ok("Linux's I/O resumes on split and packed rings, after SIGTERM and after SIGKILL".into())
}
