//! Prints the report of a device whose test appears to hang.
//!
//! A driver that waits for ever reaches no assertion, and may never call the emulator again. So one
//! thread checks each device periodically. It only prints: it reads no guest memory
//! and changes nothing, so a stepped run stays deterministic.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;
use std::time::Duration;

use crate::state::{SharedState, lock};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A device is reported when this many consecutive checks find it stalled at the same request.
const REPORT_THRESHOLD: u32 = 4;

struct MonitoredDevice {
    shared: Weak<SharedState>,
    /// The request count at the last check, if the device was stalled then.
    stalled_at: Option<u64>,
    check_count: u32,
}

static NEW_DEVICES: Mutex<Vec<MonitoredDevice>> = Mutex::new(Vec::new());

pub(super) fn register(shared: &Arc<SharedState>) {
    // Miri fails a program that leaves a thread running. libFuzzer takes memory that outlives an
    // input, as an entry here does, for a possible leak, and stops to scan the heap.
    if cfg!(any(miri, fuzzing)) {
        return;
    }
    lock(&NEW_DEVICES).push(MonitoredDevice {
        shared: Arc::downgrade(shared),
        stalled_at: None,
        check_count: 0,
    });
    static START: Once = Once::new();
    // Without the thread, only the message is lost.
    START.call_once(|| {
        drop(thread::Builder::new().name("virtq-emu watchdog".into()).spawn(run_watchdog))
    });
}

fn run_watchdog() {
    let mut devices = Vec::new();
    loop {
        thread::sleep(CHECK_INTERVAL);
        devices.append(&mut lock(&NEW_DEVICES));
        devices.retain_mut(|device| device.check_progress().is_some());
    }
}

impl MonitoredDevice {
    /// Returns `None` once the device has been dropped.
    fn check_progress(&mut self) -> Option<()> {
        let shared = self.shared.upgrade()?;
        let stalled_at = shared.detect_hang();
        self.check_count =
            if stalled_at == self.stalled_at { self.check_count.saturating_add(1) } else { 0 };
        self.stalled_at = stalled_at;
        if stalled_at.is_some() && self.check_count == REPORT_THRESHOLD {
            let message = format!(
                "\nvirtq-emu: a device has served nothing for {:?}. If a test hangs, this may be why.\n{}\n\n",
                CHECK_INTERVAL * REPORT_THRESHOLD,
                shared.format_report(false),
            );
            // Not `eprint!`, which the test harness holds back until the test ends.
            let _ = io::stderr().write_all(message.as_bytes());
        }
        Some(())
    }
}
