//! Linux's own drivers on `virtq-emu serve`, attached with the options that it prints.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::daemon::{Daemon, build_virtq_emu};
use super::linux::Guest;
use crate::qemu::qmp::Qmp;

const DATA_LEN: usize = 64 << 20;

/// The last sector of the disk says which boot this is. Memory that is plugged in is made movable,
/// which is where Linux then puts its buffers.
///
/// From QEMU 9.0, `vhost-user-rng` offers the back end's features unfiltered and ignores `packed=off`, so
/// the entropy device (type 4) may have a packed ring in the split run.
const SCRIPT: &str = r#"
check() { [ "$2" = "$3" ] || { echo "$1: $2 is not $3"; exit 1; }; }
read_back() {
    check disk "$(dd if=/dev/vda bs=1M count=64 iflag=direct status=none | md5sum)" "$(md5sum < /data)"
}
entropy() { [ $(head -c 20000 /dev/hwrng | gzip | wc -c) -gt 20000 ]; }
count() { cat /sys/class/net/eth0/statistics/$1; }
loop() {
    expected=$(($(count rx_packets) + 200)) bytes=$(($(count rx_bytes) + 200 * 8042))
    ping -q -c 200 -i 0.001 -s 8000 -W 1 -w 30 10.0.0.2 > /dev/null &
    until [ $(count rx_packets) -ge $expected ]; do kill -0 $!; done
    check bytes $(count rx_bytes) $bytes
}
memory() { grep MemTotal /proc/meminfo; }

for device in /sys/bus/virtio/devices/*; do
    [ "$(cat $device/device) PACKED" = "0x0004 0" ] || check "$device packed" $(cut -c 35 $device/features) PACKED
done
ip address add 10.0.0.1/24 dev eth0
ip link set eth0 mtu 9000 up
arp -s 10.0.0.2 $(cat /sys/class/net/eth0/address)
loop; entropy

if tail -c 512 /dev/vda | grep -q written; then
    read_back
    echo all checks passed
    exit
fi
echo online_movable > /sys/devices/system/memory/auto_online_blocks
before=$(memory)
echo ready for changes
while [ "$(memory)" = "$before" ]; do dd if=/dev/vda of=/dev/null bs=4k count=99 iflag=direct status=none; done
dd if=/data of=/dev/vda bs=1M conv=fsync status=none
read_back; loop; entropy
echo written | dd of=/dev/vda bs=512 seek=131072 conv=fsync status=none
reboot -f
"#;

/// One server of each kind takes two guests in turn.
pub fn check(directory: &Path) -> Result<String> {
    let (program, image) = (build_virtq_emu()?, directory.join("disk.img"));
    create_blank_image(&image)?;
    let mut servers = Vec::new();
    let mut options = String::new();
    for device in [&["blk", "disk.img"][..], &["entropy"], &["net"]] {
        // The shell and QEMU would each take this name apart.
        let socket = format!("it's {}, served", device[0]);
        let mut serve = Command::new(&program);
        serve.arg("serve").args(device).args(["--socket", &socket]).current_dir(directory);
        let mut server = Daemon::start(&mut serve)?;
        // The options for virtio-mmio come before those for PCI.
        server.wait_until("print its options", |log| log.matches("packed=on\n").count() == 2)?;
        let log = server.log();
        // The options for memory come first, and are given once.
        let start = log.rfind(if options.is_empty() { "-m " } else { "-chardev" });
        options += log[start.context("the options have changed their form")?..].trim_end();
        options += " ";
        servers.push(server);
    }

    let guest = Guest::new(directory)?;
    for (seed, packed) in [false, true].into_iter().enumerate() {
        let mut data = vec![0; DATA_LEN];
        fastrand::Rng::with_seed(seed as u64).fill(&mut data);
        let logs = || servers.iter().map(Daemon::log).collect::<String>();
        boot(&guest, directory, &data, &options, packed).with_context(logs)?;
        let mut actual = vec![0; DATA_LEN];
        File::open(&image)?.read_exact(&mut actual)?;
        ensure!(actual == data, "the image does not hold what the guest wrote");
        create_blank_image(&image)?;
    }

    for mut server in servers {
        let (status, log) = (server.terminate("TERM")?, server.log());
        ensure!(status.success() && !log.contains("disconnecting"), "`serve` found a fault\n{log}");
        let may_lack_split = log.contains("vhost-user-rng");
        ensure!(may_lack_split || log.contains("started: split"), "no split ring started\n{log}");
        ensure!(log.contains("started: packed"), "no packed ring started\n{log}");
    }
    Ok("64 MiB written and read back on split and on packed, with entropy and frames, across \
        pauses, new memory and a reboot; no rule reported"
        .into())
}

fn create_blank_image(image: &Path) -> Result<()> {
    Ok(File::create(image)?.set_len(DATA_LEN as u64 + 512)?)
}

fn boot(guest: &Guest, directory: &Path, data: &[u8], options: &str, packed: bool) -> Result<()> {
    guest.add_file("data", data)?;
    let qemu = guest.command(&SCRIPT.replace("PACKED", if packed { "1" } else { "0" }))?;
    // Linux takes the packed ring whenever it is offered.
    let options = if packed { options.into() } else { options.replace("packed=on", "packed=off") };
    let extra_options = "-m 1G,slots=1,maxmem=2G -qmp unix:qmp,server=on,wait=off";
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!(r#"exec "$0" "$@" {options} {extra_options}"#));
    let mut qemu =
        Daemon::start(shell.arg(qemu.get_program()).args(qemu.get_args()).current_dir(directory))?;

    qemu.wait_until("boot", |log| log.contains("ready for changes"))?;
    let mut qmp = Qmp::connect(&directory.join("qmp"), Duration::from_secs(30))?;
    for command in ["stop", "cont"].repeat(10) {
        qmp.execute(command, json!({}))?;
        std::thread::sleep(Duration::from_millis(10));
    }
    let memory = json!({"qom-type": "memory-backend-memfd", "id": "more", "size": 256 << 20});
    qmp.execute("object-add", memory)?;
    qmp.execute("device_add", json!({"driver": "pc-dimm", "memdev": "more"}))?;
    qemu.wait_until("reboot", |log| log.contains("Restarting system"))?;
    qemu.wait_until("finish", |log| log.contains("all checks passed"))
}
