//! A balloon. QEMU completes each inflation and report at once, and holds only the buffer of statistics.

use anyhow::{Result, ensure};
use serde_json::json;
use virtq::balloon::{Page, Stat};
use virtq::{Balloon, Buffer, Spin};

use super::Case;
use crate::qtest::machine::{Config, Machine};
use crate::qtest::memory::RAM_SIZE;

pub const CASES: &[Case] = &[Case::new("balloon/drop", drop_balloon)];

struct Frame(Buffer);

// SAFETY: a frame owns its buffer of one page, and the machine's device addresses are physical ones.
unsafe impl Page for Frame {
    fn physical_address(&self) -> u64 {
        self.0.address().get()
    }
}

/// QEMU zeroes the pages that it takes, so one that was freed too early loses its poison.
fn drop_balloon(config: &Config) -> Result<()> {
    let properties = "id=balloon,free-page-reporting=on";
    let machine = Machine::start(config, tempfile::tempdir()?, "virtio-balloon", properties, "")?;
    let allocate = || Buffer::new(&machine.ram, Frame::SIZE).ok().map(Frame);
    let mut balloon = Balloon::<Frame>::new(machine.probe()?, machine.ram.clone())?;
    if let Some(statistics) = &mut balloon.statistics {
        statistics.send([Stat::new(Stat::MEMFREE, 1)])?;
    }
    machine.wait_until(|| Ok(machine.count_in_flight(2)? == 1))?;
    balloon.resize(10, allocate, Spin)?;
    // Neither completion is taken before the drop.
    ensure!(balloon.try_resize(20, allocate)?.is_none(), "no inflation is in flight");
    let report =
        balloon.reporter.as_mut().map(|reporter| reporter.try_report(&mut allocate().into_iter()));
    ensure!(report == Some(Ok(None)), "no report is in flight: {report:?}");
    drop(balloon);

    let ram_len = machine.monitor.execute("query-balloon", json!({}))?["actual"].take();
    ensure!(ram_len == RAM_SIZE, "the guest has {ram_len} bytes of RAM after the drop");
    // A request for statistics would complete the buffer, in a ring that has been freed.
    let path = "/machine/peripheral/balloon";
    machine.monitor.execute(
        "qom-set",
        json!({"path": path, "property": "guest-stats-polling-interval", "value": 1}),
    )?;
    machine.check_memory()
}
