//! A balloon, operated over QMP.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::{Fixture, Guest, Log};

const RAM_LEN: u64 = 128 << 20;
const PATH: &str = "/machine/peripheral/balloon";

/// Each size that the kernel prints, in 4096-byte frames, and the target that follows it. The kernel rounds a
/// target up to its pages of 16 frames, and deflates the balloon when it drops the driver.
const STEPS: [(u64, Option<u64>); 4] = [(0, Some(0x0135)), (320, Some(64)), (64, None), (0, None)];

const MAX_STATISTICS_POLLS: u32 = 6000;

pub struct Balloon {
    has_hint_queue: bool,
    step_count: usize,
}

impl Balloon {
    /// A queue for free page hints, which the driver declines, moves the reporting queue from index 3 to 4.
    pub fn new(has_hint_queue: bool, qemu: &mut Command) -> Self {
        qemu.args(["-m", &format!("{RAM_LEN}B"), "-object", "iothread,id=hints"]);
        Self { has_hint_queue, step_count: 0 }
    }

    fn check_size(&mut self, printed_size: u64, guest: &mut Guest) -> Result<()> {
        let &(expected, target) =
            STEPS.get(self.step_count).context("the kernel printed too many sizes")?;
        self.step_count += 1;
        ensure!(printed_size == expected, "the size should be {expected}");
        let ram_len = guest.execute("query-balloon", json!({}))?["actual"].take();
        ensure!(
            ram_len == RAM_LEN - 4096 * expected,
            "QEMU reports {ram_len} bytes of RAM at size {expected}"
        );
        if let Some(target) = target {
            guest.execute("balloon", json!({"value": RAM_LEN - 4096 * target}))?;
        }
        Ok(())
    }
}

/// Waits for QEMU to show the kernel's statistics, and makes it request the next.
fn check_statistics(round: u64, guest: &mut Guest) -> Result<()> {
    for _ in 0..MAX_STATISTICS_POLLS {
        let statistics = guest
            .execute("qom-get", json!({"path": PATH, "property": "guest-stats"}))?["stats"]
            .take();
        if statistics["stat-major-faults"] == round {
            ensure!(
                statistics["stat-free-memory"] == 0x0102_0304_0506_0700 + round,
                "QEMU has {statistics}"
            );
            let interval =
                json!({"path": PATH, "property": "guest-stats-polling-interval", "value": 1});
            return guest.execute("qom-set", interval).map(drop);
        }
        thread::sleep(Duration::from_millis(10));
    }
    bail!("QEMU did not get the statistics of round {round}")
}

impl Fixture for Balloon {
    fn get_device_arguments(&self) -> (&str, &str) {
        let properties = match self.has_hint_queue {
            true => "id=balloon,free-page-reporting=on,free-page-hint=on,iothread=hints",
            false => "id=balloon,free-page-reporting=on",
        };
        ("virtio-balloon", properties)
    }

    fn handle_line(&mut self, name: &str, value: &str, guest: &mut Guest) -> Result<()> {
        match name {
            "size" => self.check_size(value.parse()?, guest)?,
            "statistics" => check_statistics(value.parse()?, guest)?,
            _ => return Ok(()),
        }
        guest.resume()
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        ensure!(self.step_count == STEPS.len(), "the kernel printed {} sizes", self.step_count);
        let has_reporting = log.get_value("buffers")? == "Coherent";
        // The balloon kept pages 0 to 3 of 20, and the next three were reported.
        let reported_pages = if has_reporting { "0x70" } else { "0x0" };
        for (name, expected) in
            [("deflated pages", "0xffff0"), ("statistics", "2"), ("reported pages", reported_pages)]
        {
            ensure!(log.get_value(name)? == expected, "`{name}` should be {expected}");
        }
        let reporting = format!("reporting on queue {}", 3 + u8::from(self.has_hint_queue));
        Ok(["inflate, deflate, statistics".into()]
            .into_iter()
            .chain(has_reporting.then_some(reporting))
            .collect())
    }
}
