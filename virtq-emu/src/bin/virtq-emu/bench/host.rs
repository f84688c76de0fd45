//! The processors that a benchmark runs on, and the conditions that its results record.

use std::sync::LazyLock;

use core_affinity::CoreId;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::round_trip;

/// The processors that the process started with.
static PROCESSORS: LazyLock<Vec<CoreId>> =
    LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default());

/// The processor's model, such as `AMD EPYC 7763`, or nothing if the host does not report it.
pub static PROCESSOR_NAME: LazyLock<String> = LazyLock::new(|| {
    let kind = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(kind).ok();
    system.and_then(|system| Some(system.cpus().first()?.brand().trim().into())).unwrap_or_default()
});

/// This program's version, and whether it is a debug build.
pub const VERSION: &str = cfg_select! {
    debug_assertions => concat!(env!("CARGO_PKG_VERSION"), "+debug"),
    _ => env!("CARGO_PKG_VERSION"),
};

/// Returns how many processors the process may use.
pub fn count_processors() -> usize {
    PROCESSORS.len()
}

/// Keeps this thread on one processor, if the host allows. The scheduler otherwise tends to move a
/// thread to the processor that woke it.
pub fn pin_thread(index: usize) {
    if let Some(&processor) = PROCESSORS.get(index) {
        core_affinity::set_for_current(processor);
    }
}

/// Measures a cache line's round trip between the two processors that threads are pinned to.
pub fn measure_round_trip_ns() -> Option<f64> {
    let round_trip = round_trip::measure_round_trip(*PROCESSORS.first_chunk()?)?;
    Some(round_trip.as_nanos() as f64)
}
