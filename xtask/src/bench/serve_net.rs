//! The rows that compare virtq's driver on `virtq-emu serve net` with DPDK's virtio-user driver on
//! DPDK's vhost back end.
//!
//! Each pair loops 128 frames of 64 bytes through queues of 256 entries, with the back end on one
//! processor and the driver on another. Both back ends copy each frame out of guest memory and back.
//! virtq's driver also writes each frame and checks its sequence number; DPDK's touches no payload.
//! Each contestant runs on each ring mode, and its fastest mode counts.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use virtq_timing::{Record, Summary};

use crate::interop::daemon::{Daemon, build_virtq_emu};
use crate::interop::testpmd::{Port, RingMode, Testpmd, list_cpus};
use crate::tools::output;

/// Each row's name, target ratio and options for `serve`. The first has the live ring checker on.
const ROWS: [(&str, f64, &[&str]); 2] =
    [("serve/net/64", 1.0, &[]), ("serve/net/64/unchecked", 2.0, &["--unchecked"])];

const SAMPLE_DURATION: Duration = Duration::from_millis(100);

/// A round takes about two seconds.
const MAX_ROUNDS: usize = 9;

/// Nanoseconds per frame in each round, for each of [`RingMode::ALL`].
type Samples = [Vec<f64>; RingMode::ALL.len()];

struct Server {
    name: &'static str,
    target: f64,
    socket: PathBuf,
    daemon: Daemon,
    samples: Samples,
}

/// Two `testpmd` processes, with a port for each of [`RingMode::ALL`].
struct Peer {
    driver: Testpmd,
    back_end: Testpmd,
}

pub fn measure_rows(
    is_selected: impl Fn(&str) -> bool,
    rounds: NonZeroUsize,
) -> Result<Vec<Record>> {
    let rows: Vec<_> = ROWS.into_iter().filter(|(name, ..)| is_selected(name)).collect();
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    eprintln!("building and timing `virtq-emu serve net`");
    let [back_end_cpu, driver_cpu, ..] = list_cpus()?[..] else {
        bail!("the serve/net rows need two processors");
    };
    let program = build_virtq_emu()?;
    let directory = tempfile::tempdir()?;
    let mut servers = Vec::new();
    for (index, (name, target, options)) in rows.into_iter().enumerate() {
        let socket = directory.path().join(format!("serve{index}"));
        let mut serve = pin_to_cpu(&program, back_end_cpu);
        serve.args(["serve", "net", "--socket"]).arg(&socket).args(options);
        let daemon = Daemon::listening(&mut serve, &socket)?;
        servers.push(Server { name, target, socket, daemon, samples: Samples::default() });
    }
    let mut peer = Peer::start(directory.path(), back_end_cpu, driver_cpu)?;

    let mut peer_samples = Samples::default();
    for _ in 0..rounds.get().min(MAX_ROUNDS) {
        for (index, mode) in RingMode::ALL.into_iter().enumerate() {
            for server in &mut servers {
                let time = time_frames(pin_to_cpu(&program, driver_cpu), &server.socket, mode);
                server.samples[index].push(time.with_context(|| server.daemon.log())?);
            }
            peer_samples[index].push(peer.time_frames(index)?);
        }
    }

    let (peer_mode, peer_summary) = select_fastest("DPDK", peer_samples);
    let peer_name = format!("DPDK virtio-user on vhost, {peer_mode}");
    let to_record = |mut server: Server| {
        let status = server.daemon.terminate("TERM")?;
        ensure!(status.success(), "`serve net` reported a fault\n{}", server.daemon.log());
        let (_, summary) = select_fastest(server.name, server.samples);
        let results = [("virtq", summary), (&*peer_name, peer_summary)];
        Ok(Record::new(server.name.into(), server.target, &results))
    };
    servers.into_iter().map(to_record).collect()
}

fn pin_to_cpu(program: &Path, cpu: usize) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &cpu.to_string()]).arg(program);
    command
}

/// Runs one round of `virtq-emu bench`, and returns the nanoseconds per frame.
fn time_frames(mut driver: Command, socket: &Path, mode: RingMode) -> Result<f64> {
    driver.args(["bench", "--device=net", "--json", "--rounds=1", "--socket"]).arg(socket);
    driver.args(["--ring", mode.format_name(), "--in-order", &mode.is_in_order.to_string()]);
    let results: Value =
        serde_json::from_str(&output(driver.arg(format!("--time={SAMPLE_DURATION:?}")))?)?;
    Ok(1e9 / results[0]["requests_per_second"].as_f64().context("bench printed no rate")?)
}

/// Prints each mode's rate, and returns the fastest mode.
fn select_fastest(name: &str, samples: Samples) -> (RingMode, Summary) {
    let results = RingMode::ALL.into_iter().zip(samples.map(Summary::new));
    results
        .inspect(|(mode, summary)| {
            eprintln!("{:9.0} frames a second: {name}, {mode}", 1e9 / summary.median);
        })
        .min_by(|(_, a), (_, b)| a.median.total_cmp(&b.median))
        .expect("there are four modes")
}

impl Peer {
    fn start(directory: &Path, back_end_cpu: usize, driver_cpu: usize) -> Result<Self> {
        let sockets =
            RingMode::ALL.map(|mode| directory.join(format!("dpdk {mode}").replace(' ', "-")));
        let ports = sockets.each_ref().map(|socket| Port::Vhost(socket));
        let back_end = Testpmd::start(directory, &[back_end_cpu], &ports, &[])?;
        let ports = sockets.iter().zip(RingMode::ALL);
        let ports: Vec<_> = ports.map(|(socket, mode)| Port::VirtioUser(socket, mode)).collect();
        Ok(Self { driver: Testpmd::start(directory, &[driver_cpu], &ports, &[])?, back_end })
    }

    /// Returns the nanoseconds per frame on `port`. Both processes sleep afterwards, and each start
    /// discards the frames that the last stop left in the rings.
    fn time_frames(&mut self, port: usize) -> Result<f64> {
        self.back_end.start_forwarding(port)?;
        self.driver.start_with_frames(port)?;
        thread::sleep(SAMPLE_DURATION / 5);
        self.driver.read_stats(port)?;
        thread::sleep(SAMPLE_DURATION);
        let stats = self.driver.read_stats(port)?;
        self.driver.stop_forwarding()?;
        self.back_end.stop_forwarding()?;
        ensure!(stats.receive_rate != 0 && stats.error_count == 0, "DPDK's loop failed: {stats:?}");
        Ok(1e9 / stats.receive_rate as f64)
    }
}
