//! Programs that run beside a check.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

use crate::tools::{cargo, output, run};

/// How long a program may take to become ready, on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Builds the `virtq-emu` command as users do, and returns its path.
pub fn build_virtq_emu() -> Result<PathBuf> {
    let build = ["build", "--quiet", "--release", "--message-format=json-render-diagnostics"];
    let messages = output(cargo().args(build).arg("--bin=virtq-emu"))?;
    let executable = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    messages.lines().find_map(executable).context("cargo built no executable")
}

/// A running program, which is killed when this is dropped.
pub struct Daemon {
    pub child: Child,
    name: String,
    log: NamedTempFile,
}

impl Daemon {
    /// Starts `command`, and keeps all that it prints.
    pub fn start(command: &mut Command) -> Result<Self> {
        Self::spawn(command.stdin(Stdio::null()))
    }

    /// As [`start`](Self::start), for a program that takes [`write_line`](Self::write_line).
    pub fn start_interactive(command: &mut Command) -> Result<Self> {
        Self::spawn(command.stdin(Stdio::piped()))
    }

    fn spawn(command: &mut Command) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let log = NamedTempFile::new()?;
        let file = File::options().append(true).open(&log)?;
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("cannot run `{name}`; is it installed?"))?;
        Ok(Self { child, name, log })
    }

    /// Starts `command`, and waits for it to create `socket`.
    pub fn listening(command: &mut Command, socket: &Path) -> Result<Self> {
        let mut daemon = Self::start(command)?;
        daemon.wait_until("create its socket", |_| socket.exists())?;
        Ok(daemon)
    }

    /// Waits until `is_done`, which gets the log. It fails if the program ends first, or takes too
    /// long to do `action`.
    pub fn wait_until(
        &mut self,
        action: &str,
        mut is_done: impl FnMut(&str) -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            let exit_status = self.child.try_wait()?;
            let (name, log) = (&self.name, self.log());
            match exit_status {
                _ if is_done(&log) => return Ok(()),
                Some(status) => bail!("`{name}` ended ({status}), and did not {action}\n{log}"),
                None if start.elapsed() > TIMEOUT => bail!("`{name}` did not {action}\n{log}"),
                None => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Writes `line` to its standard input.
    pub fn write_line(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().context("the program is not interactive")?;
        writeln!(stdin, "{line}").with_context(|| format!("`{}` has exited", self.name))
    }

    /// Sends it `signal`, such as `TERM`, and waits for it to exit.
    pub fn terminate(&mut self, signal: &str) -> Result<ExitStatus> {
        run(Command::new("sh").arg("-c").arg(format!("kill -{signal} {}", self.child.id())))?;
        Ok(self.child.wait()?)
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log).unwrap_or_default())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
