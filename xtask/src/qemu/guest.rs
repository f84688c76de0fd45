//! A running QEMU: the lines that its kernel prints, and the ways to respond to them.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde_json::Value;

use super::qmp::Qmp;

/// Only a kernel that hangs reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);

const SOCKET: &str = "qmp";

/// Dropping it ends QEMU.
pub struct Guest {
    child: Child,
    directory: PathBuf,
    lines: Receiver<String>,
    deadline: Instant,
    qmp: Option<Qmp>,
}

impl Guest {
    /// Makes `qemu` run in `directory` and listen for QMP there, before any back end connects.
    pub fn configure_command(qemu: &mut Command, directory: &Path) {
        qemu.current_dir(directory);
        qemu.args(["-chardev", &format!("socket,id=qmp,path={SOCKET},server=on,wait=off")]);
        qemu.args(["-mon", "qmp,mode=control"]);
    }

    /// For a fixture that sends commands from a thread of its own. QEMU serves one client at a time.
    pub fn connect(directory: &Path) -> Result<Qmp> {
        Qmp::connect(&directory.join(SOCKET), TIMEOUT)
    }

    pub fn start(mut qemu: Command, directory: &Path) -> Result<Self> {
        let (output, input) = io::pipe()?;
        let child = qemu.stdin(Stdio::piped()).stdout(input.try_clone()?).stderr(input).spawn();
        let program = qemu.get_program().display();
        let child = child.with_context(|| format!("cannot run `{program}`; is it installed?"))?;
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy_owned(line)))
        });
        let deadline = Instant::now() + TIMEOUT;
        Ok(Self { child, directory: directory.into(), lines, deadline, qmp: None })
    }

    /// Passes `each` every line that QEMU or its kernel prints, until QEMU exits.
    pub fn read_output(
        mut self,
        mut each: impl FnMut(&str, &mut Self) -> Result<()>,
    ) -> Result<ExitStatus> {
        loop {
            match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
                Ok(line) if Instant::now() < self.deadline => each(&line, &mut self)?,
                Err(RecvTimeoutError::Disconnected) => return Ok(self.child.wait()?),
                _ => bail!("still running after {TIMEOUT:?}"),
            }
        }
    }

    /// Runs a QMP command, and returns its result. A path is relative to the boot's directory.
    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let qmp = match &mut self.qmp {
            Some(qmp) => qmp,
            none => none.insert(Self::connect(&self.directory)?),
        };
        qmp.execute(command, arguments)
    }

    /// Ends one of the kernel's calls to `console::wait_for_host`.
    pub fn resume(&mut self) -> Result<()> {
        Ok(self.child.stdin.as_mut().context("QEMU has no input")?.write_all(b"\n")?)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Both do nothing if QEMU has exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// QEMU's command line and its output, which is mostly the kernel's lines of `name: value`.
pub struct Log {
    command: String,
    output: String,
}

impl Log {
    pub fn get_values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.output.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn get_value(&self, name: &str) -> Result<&str> {
        self.get_values(name).last().with_context(|| format!("the kernel did not print `{name}`"))
    }

    /// The feature bits of each driver that the kernel made. There is at least one.
    pub fn parse_features(&self) -> Result<Vec<u64>> {
        self.get_value("features")?;
        let parse = |bits: &str| u64::from_str_radix(bits.trim_start_matches("0x"), 16);
        Ok(self.get_values("features").map(parse).try_collect()?)
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}", self.command)?;
        self.output.lines().try_for_each(|line| writeln!(f, "    {}", line.escape_debug()))
    }
}

/// Runs `qemu` until it exits, and passes each `name: value` line to `handle_line`. The inner error is that of
/// `handle_line`, or a timeout.
pub fn run_guest(
    qemu: Command,
    directory: &Path,
    is_verbose: bool,
    mut handle_line: impl FnMut(&str, &str, &mut Guest) -> Result<()>,
) -> Result<(Result<ExitStatus>, Log)> {
    let words = [qemu.get_program()].into_iter().chain(qemu.get_args());
    let mut log =
        Log { command: words.map(|word| word.display()).join(" "), output: String::new() };
    let status = Guest::start(qemu, directory)?.read_output(|line, guest| {
        log.output.extend([line, "\n"]);
        line.split_once(": ").map_or(Ok(()), |(name, value)| handle_line(name, value, guest))
    });
    if is_verbose {
        print!("{log}");
    }
    Ok((status, log))
}
