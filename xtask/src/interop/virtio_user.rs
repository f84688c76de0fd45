//! DPDK's virtio-user driver against `virtq-emu serve net`.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::daemon::{Daemon, build_virtq_emu};
use super::testpmd::{FRAMES_IN_FLIGHT, Port, PortStats, RingMode, Testpmd, list_cpus};

/// Enough to wrap a split ring's 16-bit indices.
const MIN_FRAME_COUNT: u64 = 70_000;

const TIMEOUT: Duration = Duration::from_secs(60);

/// DPDK sends a received buffer again without clearing `num_buffers`, which §5.1.9.2.1 requires to be
/// 0. This is the only violation that it commits.
const EXPECTED_VIOLATION: &str = "a header has flags 0x0, gso_type 0 and num_buffers 1  [net.tx,";

pub fn check(directory: &Path) -> Result<String> {
    let (program, mut frame_count) = (build_virtq_emu()?, 0);
    for (index, mode) in RingMode::ALL.into_iter().enumerate() {
        let socket = directory.join(format!("socket{index}"));
        let mut serve = Command::new(&program);
        let mut server =
            Daemon::listening(serve.args(["serve", "net", "--socket"]).arg(&socket), &socket)?;
        let result = loop_frames(directory, &socket, mode).and_then(|sent_count| {
            server.wait_until("see the driver exit", |log| log.contains("requests served"))?;
            frame_count += sent_count;
            check_log(&server.log(), mode, sent_count)
        });
        result.with_context(|| format!("on a {mode} ring\n{}", server.log()))?;
    }
    Ok(format!(
        "{frame_count} frames on split and packed rings, with and without in-order, none lost; \
         only DPDK's stale num_buffers is reported"
    ))
}

/// Loops frames through the server, waits for the last ones, and returns how many were sent.
fn loop_frames(directory: &Path, socket: &Path, mode: RingMode) -> Result<u64> {
    let ports = [Port::VirtioUser(socket, mode)];
    let mut driver = Testpmd::start(directory, &list_cpus()?, &ports, &["--no-flush-rx"])?;
    driver.start_with_frames(0)?;
    wait_for_stats(&mut driver, |stats| stats.received >= MIN_FRAME_COUNT)?;
    driver.stop_forwarding()?;
    let stats = driver.read_stats(0)?;
    ensure!(stats.sent <= stats.received + FRAMES_IN_FLIGHT, "frames were lost: {stats:?}");

    driver.set_receive_only()?;
    driver.start_forwarding(0)?;
    wait_for_stats(&mut driver, |stats| stats.received >= stats.sent)?;
    driver.stop_forwarding()?;
    let stats = driver.read_stats(0)?;
    let actual = (stats.received, stats.received_bytes, stats.error_count);
    ensure!(actual == (stats.sent, 64 * stats.sent, 0), "the counters disagree: {stats:?}");
    Ok(stats.sent)
}

fn wait_for_stats(driver: &mut Testpmd, is_done: impl Fn(&PortStats) -> bool) -> Result<()> {
    let start = Instant::now();
    loop {
        let stats = driver.read_stats(0)?;
        if is_done(&stats) {
            return Ok(());
        }
        ensure!(start.elapsed() < TIMEOUT, "the frames stopped returning: {stats:?}");
    }
}

/// Checks the negotiated ring, the server's count of chains, and its reports.
fn check_log(log: &str, mode: RingMode, sent_count: u64) -> Result<()> {
    ensure!(log.contains(&format!("started: {}", mode.format_name())), "the ring format differs");
    let features = log.split_once("entries, features ").and_then(|(_, rest)| rest.lines().next());
    let features = features.context("no queue started")?;
    ensure!(features.contains("IN_ORDER") == mode.is_in_order, "the features are {features}");

    let expected = format!("requests served: {}\n", 2 * sent_count);
    ensure!(log.contains(&expected), "the server did not report {expected:?}");
    let mut violations = log.lines().filter(|line| line.contains("virtio 1.4"));
    ensure!(violations.all(|line| line.contains(EXPECTED_VIOLATION)), "another rule was reported");
    ensure!(!log.contains("disconnecting"), "the server rejected a message");
    Ok(())
}
