//! `virtq-emu inspect` on guests in QEMU: conforming ones, and a C driver with planted mistakes, which
//! also scores `serve` and the in-process checker.

mod device_faults;
mod fixture;
mod guest;
mod in_process;
mod mistakes;
mod score;
mod seabios;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::json;

use self::fixture::{Fixture, QEMU_OPTIONS, as_slice};
use self::guest::{RAM_LEN, RawGuest, build_kernel, run_concurrently};
use self::mistakes::LONG_RUN;
pub use self::score::check_score;
pub use self::seabios::check_seabios;
use super::daemon::Daemon;
use super::linux::Guest;
use super::storage::{create_random_image, start_storage_daemon};

/// The example kernel reads entropy, which a rate limit makes it wait for.
pub fn check_kernel(directory: &Path) -> Result<String> {
    const INSPECTION_COUNT: usize = 5;
    let fixture = Fixture::new(directory)?;
    let riscv = ("riscv64gc-unknown-none-elf", "riscv64", "-M virt -bios none");
    let machine = "-M virt,highmem=off -cpu cortex-a57 -semihosting";
    let big_endian = ("aarch64_be-unknown-none-softfloat", "aarch64", machine);
    let kernels = crate::qemu::build(&[riscv.0, big_endian.0])?;
    for ((target, system, machine), is_legacy, ring) in
        [(riscv, false, "split"), (riscv, false, "packed"), (big_endian, true, "split")]
    {
        let mut qemu = crate::qemu::system(system);
        qemu.arg("-kernel").arg(kernels.join(target).join("release/kernel"));
        let device =
            format!("virtio-rng-device,max-bytes=1,period=2000,packed={}", ring == "packed");
        let mut guest = fixture.boot(
            &mut qemu,
            &format!("{machine} {QEMU_OPTIONS}={is_legacy} -serial stdio -device {device}"),
        )?;
        guest.wait_until("read entropy", |log| log.contains("entropy: "))?;
        let mut outstanding = 0;
        for _ in 0..INSPECTION_COUNT {
            let report = fixture.inspect_guest()?;
            report.expect(None)?;
            let [queue] = report.list_queues()[..] else {
                anyhow::bail!("not one queue: {}", report.json)
            };
            ensure!(queue["ring"] == ring, "the ring is not {ring}: {queue}");
            outstanding +=
                as_slice(&queue["requests"]).iter().filter(|value| value["writable"] != 0).count();
            if outstanding != 0 {
                break;
            }
        }
        ensure!(outstanding != 0, "no request of the {target} kernel was seen");
    }
    Ok("split, packed and big-endian legacy rings are clean, with a request in flight".into())
}

/// Reads every disk until the host writes `stop` on the first, and then checks each.
const SCRIPT: &str = "ip link set eth0 up
head -c 1m /dev/urandom > /data
echo ready
until dd if=/dev/vda count=1 iflag=direct 2> /dev/null | grep -q stop; do
    for disk in /dev/vd?; do dd if=$disk of=/dev/null bs=16k iflag=direct 2> /dev/null & done
    wait
done
for disk in /dev/vd?; do
    dd if=/data of=$disk bs=64k oflag=direct 2> /dev/null
    dd if=$disk bs=64k count=16 iflag=direct 2> /dev/null | cmp - /data
    echo $disk works
done";

pub fn check_linux(directory: &Path) -> Result<String> {
    const INSPECTION_COUNT: usize = 8;
    let fixture = Fixture::new(directory)?;
    for name in ["a", "b", "c", "d"] {
        create_random_image(&directory.join(name), 2 << 20)?;
    }
    let _storage_daemon =
        start_storage_daemon(&directory.join("c"), &directory.join("c.sock"), "", "")?;
    let mut serve = Command::new(&fixture.program);
    serve.current_dir(directory).args(["serve", "blk", "d", "--socket", "d.sock"]);
    let _server = Daemon::listening(&mut serve, &directory.join("d.sock"))?;
    let devices = "-object memory-backend-memfd,id=ram,size=256M,share=on -M memory-backend=ram \
        -drive if=none,id=a,file=a,format=raw -device virtio-blk-pci,drive=a \
        -drive if=none,id=b,file=b,format=raw -device virtio-blk-pci,drive=b,packed=on \
        -chardev socket,id=c,path=c.sock -device vhost-user-blk-pci,chardev=c \
        -chardev socket,id=d,path=d.sock -device vhost-user-blk-pci,chardev=d,packed=on \
        -netdev user,id=net,restrict=on -device virtio-net-pci,netdev=net,romfile=,packed=on";
    let mut guest = fixture.boot(&mut Guest::new(directory)?.command(SCRIPT)?, devices)?;
    guest.wait_until("boot", |log| log.contains("ready"))?;

    for index in 0..INSPECTION_COUNT {
        // The last inspection finds the guest paused.
        if index + 1 == INSPECTION_COUNT {
            fixture.execute_qmp("stop", json!({}))?;
        }
        let report = fixture.inspect_guest()?;
        report.expect(None)?;
        let rings =
            report.list_queues().iter().filter_map(|value| value["ring"].as_str()).join(" ");
        ensure!(rings == "split packed split packed packed packed packed", "the rings are {rings}");
        ensure!(report.list_queues()[4]["untaken"] != 0, "no receive buffer was seen");
    }
    fixture.execute_qmp("cont", json!({}))?;
    File::options().write(true).open(directory.join("a"))?.write_all_at(b"stop\n", 0)?;
    guest.wait_until("check its disks", |log| log.matches(" works").count() == 4)?;
    Ok(format!(
        "{INSPECTION_COUNT} clean inspections of 7 queues; both vhost-user disks then write and read back"
    ))
}

pub fn check_faults(directory: &Path) -> Result<String> {
    // The driver's options, and the rule as QEMU and as a dump show it. A dump cannot say that no kick is
    // coming, or what kind of device it has. QEMU hangs when it is kicked or resumed with a packed
    // chain that it cannot map.
    let same = |rule| [Some(rule); 2];
    let cases = [
        ("split", [None; 2]),
        ("split no-kick", [Some("queue.kick"), None]),
        ("split next-on-last", same("split.chain-total-len")),
        ("split buffer-virtual", same("buffer.address")),
        ("split no-write", [Some("blk.request"), None]),
        ("packed", [None; 2]),
        ("packed no-kick", [Some("queue.kick"), None]),
        ("packed next-on-last", same("packed.head-last")),
        ("packed buffer-virtual no-kick", same("buffer.address")),
    ];
    let kernel = build_kernel(directory)?;
    run_concurrently(&Fixture::new(directory)?, &cases, |fixture, &(options, [live, dumped])| {
        let check_case = || {
            let _guest = RawGuest::boot(fixture, &kernel, options, LONG_RUN, false)?;
            if options.ends_with("virtual no-kick") {
                fixture.execute_qmp("stop", json!({}))?;
            }
            fixture.execute_qmp(
                "pmemsave",
                json!({ "val": 0, "size": RAM_LEN, "filename": "dump" }),
            )?;
            let report = fixture.inspect_guest()?;
            report.expect(live)?;
            let has_hint = report.json.to_string().contains("likely a virtual address");
            ensure!(
                has_hint == options.contains("virtual"),
                "the hint is wrong in {:#}",
                report.json
            );

            // `dump-guest-memory` pauses and resumes the guest, which can serve an unkicked request.
            let is_kicked = !options.contains("no-kick");
            let mut dumps = vec!["dump --base 0"];
            if is_kicked {
                let arguments = json!({ "paging": false, "protocol": "file:dump.elf" });
                fixture.execute_qmp("dump-guest-memory", arguments)?;
                dumps.push("dump.elf");
            }
            let areas = "--size 8 --desc 0x200000 --driver 0x201000 --device 0x202000";
            let ring = options.split(' ').next().unwrap_or_default();
            dumps.into_iter().try_for_each(|dump| {
                let report = fixture.inspect(&format!("{dump} {areas} --ring {ring} --whole"))?;
                ensure!(
                    is_kicked || report.json["turn"] == "device",
                    "no request in {:#}",
                    report.json
                );
                report.expect(dumped).context(dump)
            })
        };
        check_case().context(options)
    })?;
    Ok(format!("{} guests get the right verdict, in QEMU and from raw and ELF dumps", cases.len()))
}
