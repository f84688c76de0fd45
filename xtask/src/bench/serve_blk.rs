//! The row of `cargo xtask bench` that compares `virtq-emu serve blk` with `qemu-storage-daemon`.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use virtq_timing::{Record, Summary};

use crate::interop::daemon::{Daemon, build_virtq_emu};
use crate::interop::storage::{create_random_image, start_storage_daemon};
use crate::tools::output;

pub const NAME: &str = "serve/blk/4k-depth32";

const IMAGE_LEN: usize = 64 << 20;

/// A round here is far longer than those of the other rows.
const MAX_ROUNDS: usize = 15;

/// The ways that `qemu-storage-daemon` can read a cached file. `aio=native` bypasses the cache.
const ENGINES: [&str; 2] = ["threads", "io_uring"];

struct Contestant {
    name: String,
    socket: PathBuf,
    _daemon: Daemon,
}

/// Each server is read by the same `virtq-emu bench`, in turns. The peer is the fastest of
/// `qemu-storage-daemon`'s configurations.
pub fn measure_row(rounds: NonZeroUsize) -> Result<Record> {
    let (program, directory) = (build_virtq_emu()?, tempfile::tempdir()?);
    // Each server locks its image, so each has a copy.
    let create_files = |name: &str| {
        let [image, socket] =
            ["img", "sock"].map(|extension| directory.path().join(format!("{name}.{extension}")));
        create_random_image(&image, IMAGE_LEN)?;
        // Writing it back later would take time from a round.
        fs::File::open(&image)?.sync_data()?;
        anyhow::Ok((image, socket))
    };
    let (image, socket) = create_files("serve")?;
    let mut serve = Command::new(&program);
    serve.args(["serve", "blk"]).arg(&image).arg("--socket").arg(&socket);
    let _daemon = Daemon::listening(&mut serve, &socket)?;
    let mut contestants = vec![Contestant { name: "serve".into(), socket, _daemon }];
    for (engine, thread) in iproduct!(ENGINES, ["", ",iothread=io"]) {
        let (image, socket) = create_files(&contestants.len().to_string())?;
        let name = format!("qemu-storage-daemon aio={engine}{thread}");
        match start_storage_daemon(&image, &socket, &format!(",aio={engine}"), thread) {
            Ok(_daemon) => contestants.push(Contestant { name, socket, _daemon }),
            // Containers often forbid it.
            Err(error) if engine == "io_uring" => eprintln!("left out: {name}: {error:#}"),
            Err(error) => return Err(error),
        }
    }

    let expected = fs::read(&image)?;
    for Contestant { name, socket, .. } in &contestants {
        let copy = directory.path().join("copy");
        output(Command::new(&program).args(["run", "--socket"]).arg(socket).arg("-o").arg(&copy))?;
        ensure!(fs::read(&copy)? == expected, "{name} serves the wrong bytes");
        fs::remove_file(copy)?;
    }
    let mut times = vec![Vec::new(); contestants.len()];
    for _ in 0..rounds.get().min(MAX_ROUNDS) {
        for (contestant, times) in contestants.iter().zip(&mut times) {
            times.push(time_reads(&program, &contestant.socket).context(contestant.name.clone())?);
        }
    }

    let results = contestants
        .iter()
        .map(|contestant| &*contestant.name)
        .zip(times.into_iter().map(Summary::new))
        .collect_vec();
    for (name, summary) in &results {
        eprintln!("{:9.0} reads a second: {name}", 1e9 / summary.median);
    }
    Ok(Record::new(NAME.into(), 2.0, &results))
}

/// Nanoseconds a read, with whichever batch and way of waiting suit the server best: a driver that
/// polls takes a processor from one that has many threads.
fn time_reads(program: &Path, socket: &Path) -> Result<f64> {
    let settings =
        "--ring split --in-order off --bytes 4k --depth 32 --batch 1,32 --wait poll,interrupt";
    let mut bench = Command::new(program);
    bench.args(["bench", "--json", "--rounds=1", "--time=100ms"]).args(settings.split(' '));
    let result = bench.arg("--socket").arg(socket).stdin(Stdio::null()).output()?;
    ensure!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
    let cases: Vec<serde_json::Value> = serde_json::from_slice(&result.stdout)?;
    let rates = cases.iter().filter_map(|case| case["requests_per_second"].as_f64());
    Ok(1e9 / rates.max_by(f64::total_cmp).context("`bench` printed no rate")?)
}
