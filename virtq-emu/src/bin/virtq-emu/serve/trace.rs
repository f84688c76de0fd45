//! `--trace`: the timeline that is written when the server stops.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use virtq_emu::Trace;

use super::log::RateLimitedLog;
use crate::new_file::{Existing, NewFile};
use crate::status::Failure;

#[derive(clap::Args)]
#[group(id = "tracing")]
pub struct Args {
    /// At exit, write the requests, kicks, interrupts and violations as a trace that Perfetto opens
    #[arg(long, value_name = "FILE", conflicts_with = "unchecked")]
    trace: Option<PathBuf>,

    /// Keep the last N events in the trace
    #[arg(long, value_name = "N", requires = "trace", default_value_t = Trace::DEFAULT_MAX_EVENTS as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    trace_events: u32,

    /// Replace the trace file if it exists
    #[arg(long, requires = "trace")]
    force: bool,
}

pub struct TraceFile {
    pub trace: Trace,
    file: NewFile,
}

impl Args {
    /// Fails if the trace would replace `image`.
    pub fn check_distinct(&self, image: &Path) -> Result<(), Failure> {
        let identify = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        match self.trace.as_deref().and_then(identify) {
            Some(identity) if identify(image) == Some(identity) => Err(Failure::input(anyhow!(
                "--trace names the image {image:?}; choose another file"
            ))),
            _ => Ok(()),
        }
    }

    pub fn create_file(&self) -> Result<Option<TraceFile>, Failure> {
        let Some(path) = &self.trace else { return Ok(None) };
        let existing = Existing::from_force(self.force);
        let file = NewFile::create_without_signal_handler(path, existing, 0o666)?;
        Ok(Some(TraceFile { trace: Trace::with_max_events(self.trace_events as usize), file }))
    }
}

impl TraceFile {
    pub fn finish(self, log: &RateLimitedLog) -> Result<(), Failure> {
        self.file.write(|file| self.trace.write_json(file))?;
        if let count @ 1.. = self.trace.dropped_count() {
            let report =
                format!("events dropped from the trace: {count}; --trace-events keeps more");
            log.write_keyed(report.clone(), report);
        }
        self.file.finish()
    }
}
