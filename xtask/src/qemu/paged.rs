//! Boots `examples/paged-kernel` with a disk, a network device, a keyboard and a display.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use serde_json::json;

use super::boot::format_label;
use super::devices::StampedImage;
use super::guest::{Guest, Log, run_guest};
use super::machine::{Ring, Target, Transport};
use crate::tools::{cargo_for, root, run};

const SCREEN_SIZE: [u32; 2] = [320, 200];
const KEY_COUNT: usize = 100;

/// The sectors of the kernel's threads that share the disk, and of those whose handler takes completions.
const OVERLAPPED_SECTORS: [(&str, Range<u64>); 2] = [("threads", 32..272), ("handler", 272..512)];

/// Builds the kernel, and boots each combination with and without `EVENT_IDX`.
pub fn boot_all(combinations: &[(Transport, Ring)], is_verbose: bool) -> Result<()> {
    let (source, triple) = (root().join("examples/paged-kernel"), Target::Riscv64.triple());
    let output_directory = source.join("target");
    let mut cargo = cargo_for("build", triple, "core,alloc")?;
    run(cargo.current_dir(&source).args(["--release", "--target-dir"]).arg(&output_directory))?;
    let kernel = output_directory.join(triple).join("release/paged-kernel");

    let mut failure_count = 0;
    for &(transport, ring) in combinations {
        let boot =
            |has_event_index| boot_kernel(&kernel, transport, ring, has_event_index, is_verbose);
        let label = format_label(Target::Riscv64, transport, ring, "paged");
        match [true, false].into_par_iter().map(boot).collect::<Result<Vec<_>>>() {
            Ok(notes) => println!("{label} ok  {}", notes[0]),
            Err(error) => {
                println!("{label} FAILED\n{error:#}");
                failure_count += 1;
            }
        }
    }
    ensure!(
        failure_count == 0,
        "{failure_count} of {} paged combinations failed",
        combinations.len()
    );
    Ok(())
}

/// Returns the notes for the report.
fn boot_kernel(
    kernel: &Path,
    transport: Transport,
    ring: Ring,
    has_event_index: bool,
    is_verbose: bool,
) -> Result<String> {
    let directory = tempfile::tempdir()?;
    let image = StampedImage::create(directory.path(), 512)?;
    let mut qemu = Target::Riscv64.create_command(transport);
    Guest::configure_command(qemu.arg("-kernel").arg(kernel), directory.path());
    // These replace the earlier values. OpenSBI starts the kernel in supervisor mode.
    qemu.args(["-bios", "default", "-smp", "3,maxcpus=3"]);
    // Throttling keeps requests in flight, however fast the host is.
    qemu.args(["-drive", "file=disk.img,format=raw,if=none,id=disk,throttling.iops-total=2000"]);
    qemu.args(["-netdev", "user,id=user,restrict=on,ipv6=off"]);
    qemu.args([
        "-D",
        "trace",
        "-trace",
        "virtio_blk_handle_*",
        "-trace",
        "virtio_blk_req_complete",
    ]);
    let [width, height] = SCREEN_SIZE;
    let [packed, event_index] =
        [ring == Ring::Packed, has_event_index].map(|is_on| if is_on { "on" } else { "off" });
    for (model, backend) in [
        ("virtio-blk", "drive=disk"),
        ("virtio-net", "netdev=user,mac=02:00:00:00:00:01"),
        ("virtio-keyboard", "id=keyboard"),
        ("virtio-gpu", &format!("id=gpu,xres={width},yres={height}")),
    ] {
        transport.attach(
            &mut qemu,
            model,
            &format!("{backend},packed={packed},event_idx={event_index}"),
            false,
        );
    }

    let handle_line = |name: &str, value: &str, guest: &mut Guest| match name {
        "waiting for key" => send_key(value.parse()?, guest),
        "frame" => compare_screen(value.parse()?, directory.path(), guest),
        _ => Ok(()),
    };
    let (status, log) = run_guest(qemu, directory.path(), is_verbose, handle_line)?;
    let result = status.and_then(|status| {
        ensure!(
            status.success() && log.get_value("result")? == "Ok(())",
            "QEMU ended with {status}"
        );
        check_features(&log, transport, ring, has_event_index)?;
        check_counts(&log)?;
        image.check()?;
        let trace = fs::read_to_string(directory.path().join("trace"))?;
        let mut notes = Vec::new();
        for (name, sectors) in OVERLAPPED_SECTORS {
            let depth = find_max_depth(&trace, sectors)?;
            ensure!(depth > 1, "{name}: QEMU never had more than {depth} request in flight");
            notes.push(format!("{name} {depth} deep"));
        }
        Ok(format!(
            "direct DMA, {}, ARP, keys, screendumps, {} of 8192 stack bytes",
            notes.join(", "),
            log.get_value("stack bytes used")?
        ))
    });
    result.or_else(|error| bail!("{log}  {error:#}"))
}

/// Presses the key if `index` is even, and otherwise releases it.
fn send_key(index: usize, guest: &mut Guest) -> Result<()> {
    let data = json!({"down": index.is_multiple_of(2), "key": {"type": "qcode", "data": "a"}});
    guest.execute("input-send-event", json!({"events": [{"type": "key", "data": data}]})).map(drop)
}

fn compare_screen(frame: u32, directory: &Path, guest: &mut Guest) -> Result<()> {
    guest.execute("screendump", json!({"filename": "screen.ppm", "device": "gpu"}))?;
    let [width, height] = SCREEN_SIZE;
    let mut expected = format!("P6\n{width} {height}\n255\n").into_bytes();
    for index in 0..width * height {
        expected.extend(&(index * 61 * frame).to_be_bytes()[1..]);
    }
    ensure!(
        fs::read(directory.join("screen.ppm"))? == expected,
        "the screen does not show frame {frame}"
    );
    guest.resume()
}

fn check_features(
    log: &Log,
    transport: Transport,
    ring: Ring,
    has_event_index: bool,
) -> Result<()> {
    // The kernel's third to fifth drivers keep interrupts enabled, which declines `EVENT_IDX`.
    let expected = [true, true, false, false, false, true].map(|may_have| {
        [may_have && has_event_index, !transport.is_legacy(), ring == Ring::Packed]
    });
    let select_bits = |features: u64| [29, 32, 34].map(|bit| features >> bit & 1 == 1);
    let actual = log.parse_features()?.into_iter().map(select_bits).collect_vec();
    ensure!(
        actual == expected,
        "EVENT_IDX, VERSION_1 and RING_PACKED are {actual:?}, not {expected:?}"
    );
    Ok(())
}

fn check_counts(log: &Log) -> Result<()> {
    // Each of 31 sectors is read and written, across two pages.
    let page_count: usize = log.get_value("direct DMA stack pages")?.parse()?;
    ensure!(page_count >= 31 * 2 * 2, "direct DMA translated only {page_count} stack pages");
    ensure!(log.get_value("ARP replies")? == "200", "the kernel should receive 200 ARP replies");
    let keys = ["Key(KEY_A, Pressed)", "Key(KEY_A, Released)"].into_iter().cycle().take(KEY_COUNT);
    ensure!(
        log.get_values("event").eq(keys),
        "the kernel should print {KEY_COUNT} presses and releases in turn"
    );
    ensure!(log.get_values("frame").eq(["1", "2", "3"]), "the kernel should show 3 frames");
    Ok(())
}

/// The most requests for `sectors` that QEMU's `trace` shows in flight at once.
fn find_max_depth(trace: &str, sectors: Range<u64>) -> Result<usize> {
    let (mut in_flight, mut max_depth) = (HashSet::new(), 0);
    for line in trace.lines() {
        let get_field = |name| {
            line.split(' ').tuple_windows().find_map(|(key, value)| (key == name).then_some(value))
        };
        let request =
            get_field("req").with_context(|| format!("no request in the trace line `{line}`"))?;
        match get_field("sector") {
            Some(sector) if sectors.contains(&sector.parse()?) => in_flight.insert(request),
            _ => in_flight.remove(request),
        };
        max_depth = max_depth.max(in_flight.len());
    }
    Ok(max_depth)
}
