//! `--trace`: a short, separate run of each case, since tracing slows the device.

use virtq_emu::Trace;

use super::emulated;
use super::results::{CaseResult, Labels, format_settings};
use crate::new_file::NewFile;
use crate::status::{self, Failure};

/// Enough to show a steady state at the default depth.
const MIN_REQUEST_COUNT: usize = 2048;

/// A request has at most one kick and one interrupt.
const EVENTS_PER_REQUEST: usize = 3;

pub fn write_trace(file: NewFile, results: &[CaseResult]) -> Result<(), Failure> {
    let trace = Trace::new();
    let max_request_count = Trace::DEFAULT_MAX_EVENTS / EVENTS_PER_REQUEST / results.len();
    for (CaseResult { case, .. }, settings) in results.iter().zip(Labels::new(results).own) {
        let request_count = (4 * case.depth).max(MIN_REQUEST_COUNT).min(max_request_count);
        emulated::trace_requests(
            case,
            request_count,
            &trace.with_label(format_settings(&settings)),
        )?;
    }
    if let count @ 1.. = trace.dropped_count() {
        status::note(format_args!(
            "note: the trace lacks its first {count} events; trace fewer combinations"
        ));
    }
    file.write(|file| trace.write_json(file))?;
    file.finish()
}
