//! What a back end prints, in bounded memory, and the crash reports in it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read};
use std::sync::{Arc, Mutex};
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::retry_on_intr;

use crate::state::lock;

/// Bytes kept from the start of one ring's output, and from its end.
const KEPT_LEN: usize = 4096;
const MAX_LINE_LEN: usize = 512;
/// The default capacity of a pipe, so one read takes all that has been written.
const READ_LEN: usize = 64 << 10;

const PANIC_MARKER: &str = "panicked at ";
const UNDEFINED_BEHAVIOR_MARKER: &str = ": runtime error: ";
/// From sanitizers, `assert`, Python, and a shell whose child was killed.
const OTHER_MARKERS: [&str; 5] = [
    "SUMMARY: AddressSanitizer",
    ": Assertion `",
    "Traceback (most recent call last)",
    "Segmentation fault",
    "Bus error",
];

/// Returns `message` without the words that have a digit, such as timestamps and addresses.
pub(super) fn strip_values(message: &str) -> String {
    let words = message.split([' ', ':', '=']);
    Vec::from_iter(words.filter(|word| !word.is_empty() && !word.contains(char::is_numeric)))
        .join(" ")
}

/// A line that reports a crash. A process may outlive it, or exit with status 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CrashReport {
    /// The part that is the same for every input: no thread id, and no value.
    pub(super) location: String,
    pub(super) text: String,
}

impl CrashReport {
    pub(super) fn from_last_line(line: &str) -> Self {
        let text = &line[..line.floor_char_boundary(MAX_LINE_LEN)];
        Self { location: strip_values(text), text: text.into() }
    }

    pub(super) fn is_panic(&self) -> bool {
        self.location.starts_with(PANIC_MARKER)
    }

    fn parse(line: &str) -> Option<Self> {
        let (location, text) = if let Some(start) = line.find(PANIC_MARKER) {
            (line[start..].trim_end_matches(':'), &line[start..])
        } else if let Some((location, _)) = line.split_once(UNDEFINED_BEHAVIOR_MARKER) {
            (location, line)
        } else if let Some(marker) = OTHER_MARKERS.iter().find(|marker| line.contains(**marker)) {
            // A shell prints the process id before its message.
            (if marker.contains(':') { line } else { marker }, line)
        } else {
            matches!(line, "Aborted" | "Aborted (core dumped)").then_some((line, line))?
        };
        Some(Self { location: location.into(), text: text.into() })
    }
}

/// The output of one ring.
#[derive(Default)]
pub(super) struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    omitted_len: u64,
    line: Vec<u8>,
    /// The first one, even if it is in the omitted part.
    pub(super) crash_report: Option<CrashReport>,
}

impl Output {
    fn append(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(KEPT_LEN - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        self.omitted_len +=
            self.tail.drain(..self.tail.len().saturating_sub(KEPT_LEN)).len() as u64;
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(&part[..part.len().min(MAX_LINE_LEN - self.line.len())]);
            if part.ends_with(b"\n") {
                self.finish_line();
            }
        }
    }

    fn finish_line(&mut self) {
        let line = String::from_utf8_lossy(&self.line);
        match &mut self.crash_report {
            None => self.crash_report = CrashReport::parse(line.trim_end()),
            // A panic's message is on the line after its location.
            Some(report) if report.text.strip_suffix(':') == Some(&report.location) => {
                report.text += &format!(" {}", line.trim_end());
            }
            Some(_) => {}
        }
        self.line.clear();
    }

    pub(super) fn into_text(mut self) -> String {
        if self.omitted_len != 0 {
            self.head.extend(format!("\n[{} bytes omitted]\n", self.omitted_len).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy_owned(self.head)
    }
}

/// Reads a pipe on a thread, so that the back end never blocks on it.
pub(super) struct OutputReader {
    pipe: PipeReader,
    output: Mutex<Output>,
}

impl OutputReader {
    /// The thread ends when every copy of the writer is closed.
    pub(super) fn spawn() -> io::Result<(Arc<Self>, PipeWriter)> {
        let (pipe, writer) = io::pipe()?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        let reader = Arc::new(Self { pipe, output: Mutex::default() });
        let shared = Arc::clone(&reader);
        thread::Builder::new().spawn(move || {
            let mut descriptors = [PollFd::new(&shared.pipe, PollFlags::IN)];
            while retry_on_intr(|| poll(&mut descriptors, None)).is_ok()
                && shared.read_pipe(&mut lock(&shared.output))
            {}
        })?;
        Ok((reader, writer))
    }

    /// Returns whether more can come.
    fn read_pipe(&self, output: &mut Output) -> bool {
        let mut bytes = [0; READ_LEN];
        match (&self.pipe).read(&mut bytes) {
            Ok(len) => {
                output.append(&bytes[..len]);
                len != 0
            }
            Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }

    pub(super) fn has_crash_report(&self) -> bool {
        lock(&self.output).crash_report.is_some()
    }

    /// Returns all that was written since the previous call.
    pub(super) fn take_output(&self) -> Output {
        let mut output = lock(&self.output);
        self.read_pipe(&mut output);
        output.finish_line();
        mem::take(&mut output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_the_omitted_part_is_reported() {
        let mut output = Output::default();
        let noise = "noise\n".repeat(1000);
        let text = format!("{noise}thread 'a' (7) panicked at src/a.rs:1:2:\nindex 9\n{noise}");
        text.as_bytes().chunks(7).for_each(|chunk| output.append(chunk));
        let report = output.crash_report.clone().unwrap();
        assert_eq!(report.location, "panicked at src/a.rs:1:2");
        assert_eq!(report.text, "panicked at src/a.rs:1:2: index 9");
        let (head, tail) = (&text[..KEPT_LEN], &text[text.len() - KEPT_LEN..]);
        let omitted_len = text.len() - 2 * KEPT_LEN;
        assert_eq!(output.into_text(), format!("{head}\n[{omitted_len} bytes omitted]\n{tail}"));
    }

    #[test]
    fn a_location_has_no_value_or_process_id() {
        let parse_location = |line| CrashReport::parse(line).map(|report| report.location);
        assert_eq!(parse_location("a.c:3:1: runtime error: index 9").unwrap(), "a.c:3:1");
        let shell_line = "run.sh: line 2: 4711 Segmentation fault ./disk";
        assert_eq!(parse_location(shell_line).unwrap(), "Segmentation fault");
        assert_eq!(parse_location("Aborted request 3"), None);
    }
}
