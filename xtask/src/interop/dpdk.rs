//! Our network driver against DPDK's vhost back end, which sends each frame back.

use std::collections::VecDeque;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use itertools::iproduct;
use serde_json::Value;
use virtq::{DeviceType, Features, Net, Options};
use virtq_emu::Remote;

use super::daemon::build_virtq_emu;
use super::testpmd::{Port, Testpmd, list_cpus};
use crate::tools::output;

/// Enough to wrap a split ring's 16-bit indices.
const FRAME_COUNT: usize = 70_000;

/// `testpmd` drops a frame that finds no receive buffer, so no more than that many are in flight.
const MAX_IN_FLIGHT: usize = 96;

pub fn check(directory: &Path) -> Result<String> {
    let socket = directory.join("socket");
    let varied = [Features::RING_PACKED, Features::IN_ORDER];
    let [packed, in_order] = varied.map(|feature| [Features::empty(), feature]);
    let ports = [Port::Vhost(&socket)];
    let mut back_end = Testpmd::start(directory, &list_cpus()?, &ports, &["--no-flush-rx"])?;
    back_end.start_forwarding(0)?;
    let Testpmd(mut daemon) = back_end;
    for (index, (packed, in_order)) in iproduct!(packed, in_order).enumerate() {
        let remote = Remote::connect(&socket, DeviceType::NETWORK)?;
        let options = Options::new().without(Features::from_iter(varied) - packed - in_order);
        let mut attempt = || {
            let options = virtq::net::NetOptions::from(options).buffers(128, 128);
            let mut net = Net::with_options(remote.transport(), remote.platform(), options)?;
            let negotiated = net.device().features() & Features::from_iter(varied);
            ensure!(negotiated == packed | in_order, "the driver negotiated {negotiated:?}");
            daemon.wait_until("take the device", |log| log.matches(READY).count() > index)?;
            loop_frames(&mut net, &remote)
        };
        let result = attempt();
        let result = remote.check().map_err(Into::into).and(result);
        result.with_context(|| format!("with {:?}\n{}", packed | in_order, daemon.log()))?;
    }
    let mut bench = Command::new(build_virtq_emu()?);
    bench.args(["bench", "--device=net", "--time=20ms", "--rounds=2", "--json", "--socket"]);
    let results: Vec<Value> = serde_json::from_str(&output(bench.arg(&socket))?)?;
    ensure!(results.len() == 4, "`bench` measured {} of DPDK's 4 ring modes", results.len());
    Ok(format!("{FRAME_COUNT} frames and `bench`, split and packed, with and without in-order"))
}

const READY: &str = "virtio is now ready for processing";

/// Every frame must return once, unchanged and in order. Waits alternate between sleeping and polling.
fn loop_frames(net: &mut Net, remote: &Remote) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut in_flight = VecDeque::new();
    let mut received = [0; 1518];
    for number in 0..FRAME_COUNT {
        while in_flight.len() < MAX_IN_FLIGHT.min(FRAME_COUNT - number) {
            let mut frame = vec![0; if rng.u8(..8) == 0 { rng.usize(60..=1514) } else { 60 }];
            rng.fill(&mut frame);
            net.tx.send(&frame, remote.spin())?;
            in_flight.push_back(frame);
        }
        let len = match number / 1000 % 2 {
            0 => net.rx.receive(&mut received, remote.sleep()),
            _ => net.rx.receive(&mut received, remote.spin()),
        };
        let len = len.with_context(|| format!("frame {number} did not come back"))?;
        let is_unchanged = in_flight.pop_front().is_some_and(|sent| sent == received[..len]);
        ensure!(is_unchanged, "frame {number} came back changed");
    }
    Ok(net.tx.flush(remote.spin())?)
}
