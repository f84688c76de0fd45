//! Reads QEMU's memory and controls its run state, through its monitor.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::low_level::emulate_default_handler;
use virtq::DeviceAddress;
use virtq_emu::queue::inspect::Snapshot;

use super::resume_guard::ResumeGuard;
use crate::qmp::{Qmp, Refusal};
use crate::status;

/// The timeout for one command.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The maximum number of bytes that one command reads.
const MAX_READ_LEN: usize = 1 << 16;

pub struct Monitor {
    qmp: Qmp,
    ram: Vec<Range<u64>>,
    /// The machine can translate a device's addresses, which the monitor cannot.
    pub has_iommu: bool,
    /// The signal that arrived while the guest was paused, or 0.
    signal: Arc<AtomicUsize>,
}

impl Monitor {
    pub fn connect(socket: &Path) -> Result<Self> {
        let qmp = Qmp::connect(socket, TIMEOUT)?;
        Ok(Self { qmp, ram: Vec::new(), has_iommu: false, signal: Arc::default() })
    }

    /// Runs a command, unless a signal has arrived.
    pub fn query<T: DeserializeOwned>(&mut self, command: &str, arguments: Value) -> Result<T> {
        ensure!(self.signal.load(Relaxed) == 0, "interrupted");
        let reply = serde_json::from_value(self.qmp.execute(command, arguments)?);
        reply.with_context(|| format!("cannot understand QEMU's answer to `{command}`"))
    }

    /// As [`query`](Self::query), with `None` if QEMU refuses the command.
    pub fn query_optional<T: DeserializeOwned>(
        &mut self,
        command: &str,
        arguments: Value,
    ) -> Result<Option<T>> {
        match self.query(command, arguments) {
            Err(error) if error.is::<Refusal>() => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Returns `null` if the QOM object at `path` has no such property.
    pub fn get_property(&mut self, path: &str, property: &str) -> Result<Value> {
        let reply = self.query_optional("qom-get", json!({ "path": path, "property": property }));
        Ok(reply?.unwrap_or(Value::Null))
    }

    /// Reads a 32-bit device register. The caller knows that the read has no side effect.
    pub fn read_register(&mut self, address: u64) -> Result<u32> {
        let text = self.execute_hmp(&format!("xp /1xw {address:#x}"))?;
        let digits = text.trim_end().rsplit_once(": 0x").map_or("", |(_, digits)| digits);
        u32::from_str_radix(digits, 16)
            .with_context(|| format!("QEMU cannot read the register at {address:#x}"))
    }

    pub fn execute_hmp(&mut self, line: &str) -> Result<String> {
        self.query("human-monitor-command", json!({ "command-line": line }))
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.query::<Value>("query-status", json!({}))?["running"] == true)
    }

    /// Reads the ranges of the guest's RAM. No ring is read elsewhere, since a register read may have side effects.
    pub fn load_memory_map(&mut self) -> Result<()> {
        let views = self.execute_hmp("info mtree -f")?;
        let system = views.split("FlatView #").find(|view| view.contains("AS \"memory\""));
        let parse_range = |line: &str| {
            let (span, kind) = line.trim().split_once(" (prio")?;
            let (first, last) = span.split_once('-')?;
            let [first, last] = [first, last].map(|digits| u64::from_str_radix(digits, 16).ok());
            let is_memory = ["ram):", "rom):"].iter().any(|suffix| kind.contains(suffix));
            is_memory.then_some(first?..last?.checked_add(1)?)
        };
        let merge_adjacent = |a: Range<u64>, b: Range<u64>| {
            if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) }
        };
        self.ram =
            system.unwrap_or("").lines().filter_map(parse_range).coalesce(merge_adjacent).collect();
        ensure!(!self.ram.is_empty(), "QEMU's `info mtree -f` shows no RAM");
        self.has_iommu = views.contains("iommu");
        Ok(())
    }

    /// Whether one range of RAM contains all `len` bytes at `address`.
    pub fn is_ram(&self, address: DeviceAddress, len: usize) -> bool {
        let (start, end) = (address.get(), address.get().saturating_add(len as u64));
        self.ram.iter().any(|range| range.start <= start && end <= range.end)
    }

    /// Runs `action` while the guest is paused, and leaves the guest as it was. A signal that would end
    /// the process does so after that.
    pub fn run_paused<T>(&mut self, action: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if !self.is_running()? {
            return action(self);
        }
        let guard = ResumeGuard::spawn(self.qmp.as_fd());
        let guard = guard.context("cannot start the process that would resume the guest")?;
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            signal_hook::flag::register_usize(signal, Arc::clone(&self.signal), signal as usize)?;
        }
        let pause = ResumeOnDrop(self, guard);
        // A `stop` that timed out may still take effect, so it is undone too.
        pause.0.qmp.execute("stop", json!({}))?;
        action(pause.0)
    }
}

/// Resumes the guest when it is dropped.
struct ResumeOnDrop<'a>(&'a mut Monitor, ResumeGuard);

impl Drop for ResumeOnDrop<'_> {
    fn drop(&mut self) {
        match self.0.qmp.execute("cont", json!({})) {
            Ok(_) => self.1.cancel(),
            Err(error) => status::note(format_args!(
                "note: {error:#}; a disk or a back end may be stalled. A background process sends \
                 `cont` again, and waits for QEMU to answer"
            )),
        }
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            let always = Arc::new(true.into());
            // Failing that, the signal is ignored for the moment that the process has left.
            let _ = signal_hook::flag::register_conditional_default(signal, always);
        }
        if let signal @ 1.. = self.0.signal.load(Relaxed) {
            let _ = emulate_default_handler(signal as i32);
        }
    }
}

impl Snapshot for Monitor {
    fn ranges(&self) -> Vec<Range<u64>> {
        self.ram.clone()
    }

    fn is_whole(&self) -> bool {
        true
    }

    /// `pmemsave` would be quicker, but needs a file that both processes can reach.
    fn read(&mut self, address: DeviceAddress, bytes: &mut [u8]) -> io::Result<()> {
        for (index, chunk) in bytes.chunks_mut(MAX_READ_LEN).enumerate() {
            let chunk_address = address.offset(index * MAX_READ_LEN);
            let text = self.execute_hmp(&format!("xp /{}xb {chunk_address}", chunk.len()));
            let text = text.map_err(|error| io::Error::other(format!("{error:#}")))?;
            let rows = text.lines().filter_map(|line| line.split_once(':'));
            let words = rows.flat_map(|(_, row)| row.split_whitespace());
            let parsed: Option<Vec<_>> =
                words.map(|word| u8::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
            let parsed = parsed.filter(|parsed| parsed.len() == chunk.len());
            let build_error =
                || io::Error::other(format!("QEMU cannot read the memory at {chunk_address}"));
            chunk.copy_from_slice(&parsed.ok_or_else(build_error)?);
        }
        Ok(())
    }
}
