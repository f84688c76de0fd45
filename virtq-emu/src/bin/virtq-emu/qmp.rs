//! A client for QEMU's machine protocol. xtask includes this file too, so it uses nothing else of
//! the command.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

/// Far above the length of any message from QEMU.
const MAX_MESSAGE_LEN: usize = 16 << 20;

const USAGE_HINT: &str = "start QEMU with -qmp unix:PATH,server=on,wait=off";

/// A connection that is ready for commands.
pub struct Qmp {
    stream: BufReader<UnixStream>,
    timeout: Duration,
    /// The part of a line that has arrived so far.
    line: Vec<u8>,
    last_id: u64,
}

/// QEMU understood a command, and returned an error.
#[derive(Debug)]
pub struct Refusal {
    /// QMP's kind of error, such as `CommandNotFound`.
    pub class: String,
    reason: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", plain(&self.reason), plain(&self.class))
    }
}

impl std::error::Error for Refusal {}

impl Qmp {
    /// Connects to a socket that QEMU already listens on. `timeout` bounds this, and each command.
    pub fn connect(path: &Path, timeout: Duration) -> Result<Self> {
        let name = plain(&path.display().to_string());
        let timeout_error = || {
            anyhow!(
                "{name} sent no greeting in {timeout:?}: another client is connected, and QEMU \
                 serves one at a time; or QEMU hangs; or this is not a QMP socket"
            )
        };
        // Connecting blocks while the listener's backlog is full, and std has no timeout for it.
        let (sender, receiver) = mpsc::channel();
        let (target, deadline) = (path.to_owned(), Instant::now() + timeout);
        thread::spawn(move || sender.send(UnixStream::connect(target)));
        let stream = receiver.recv_timeout(timeout).map_err(|_| timeout_error())?;
        let stream =
            stream.map_err(|error| anyhow!("cannot connect to {name}: {error}; {USAGE_HINT}"))?;
        stream.set_write_timeout(Some(timeout))?;

        let mut qmp = Self { stream: BufReader::new(stream), timeout, line: vec![], last_id: 0 };
        loop {
            let line = qmp.read_line(deadline).context(name.clone())?.ok_or_else(timeout_error)?;
            match serde_json::from_str::<Value>(&line) {
                Ok(message) if message["QMP"].is_object() => break,
                // QEMU can send an event before its greeting.
                Ok(message) if message["event"].is_string() => continue,
                _ => {}
            }
            ensure!(
                !line.contains("monitor - type"),
                "{name} is the human monitor, not QMP; {USAGE_HINT}"
            );
            bail!("{name} does not speak QMP, for it said {}; {USAGE_HINT}", excerpt(&line));
        }
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    /// Runs a command, and returns its result. If QEMU rejects it, the error holds a [`Refusal`].
    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let reply = self.exchange(command, arguments);
        reply.with_context(|| format!("QMP's `{command}` failed"))
    }

    fn exchange(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let deadline = Instant::now() + self.timeout;
        self.last_id += 1;
        let request = json!({ "execute": command, "arguments": arguments, "id": self.last_id });
        self.stream.get_mut().write_all(format!("{request}\n").as_bytes())?;
        loop {
            let line = self.read_line(deadline)?;
            let line = line.with_context(|| format!("no answer in {:?}", self.timeout))?;
            let mut reply: Value = serde_json::from_str(&line)
                .map_err(|_| anyhow!("the answer is not JSON: {}", excerpt(&line)))?;
            // Events have no id, and a late reply has an earlier one.
            if reply["id"] != self.last_id {
                continue;
            }
            let text = |key| reply["error"][key].as_str().unwrap_or("unknown").to_owned();
            let refusal = Refusal { class: text("class"), reason: text("desc") };
            return reply.get_mut("return").map(Value::take).ok_or(refusal.into());
        }
    }

    /// The next line, unless `deadline` comes first.
    fn read_line(&mut self, deadline: Instant) -> Result<Option<String>> {
        while self.line.last() != Some(&b'\n') {
            let remaining = deadline.saturating_duration_since(Instant::now());
            if remaining.is_zero() {
                return Ok(None);
            }
            ensure!(self.line.len() < MAX_MESSAGE_LEN, "a message is too long to be QEMU's");
            self.stream.get_ref().set_read_timeout(Some(remaining))?;
            // One read at a time, so that a slow stream of bytes cannot outlast the deadline.
            let available_len = match self.stream.fill_buf().map_err(|error| (error.kind(), error))
            {
                Ok([]) => bail!("the other end closed the connection"),
                Ok(bytes) => bytes.len() as u64,
                Err((ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted, _)) => 0,
                Err((_, error)) => return Err(error.into()),
            };
            self.stream.by_ref().take(available_len).read_until(b'\n', &mut self.line)?;
        }
        Ok(Some(String::from_utf8_lossy_owned(std::mem::take(&mut self.line))))
    }
}

impl AsFd for Qmp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}

/// `text` with everything that a terminal would act on written as an escape.
pub fn plain(text: &str) -> String {
    let escaped = |c: char| match c {
        '\'' | '"' | '\\' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escaped).collect()
}

fn excerpt(line: &str) -> String {
    format!("\"{}\"", plain(&line.trim_end().chars().take(60).collect::<String>()))
}
