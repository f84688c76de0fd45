//! Runs QEMU, `serve` and `inspect` in one directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::interop::daemon::{Daemon, build_virtq_emu};
use crate::qemu::qmp::Qmp;

pub const QEMU_OPTIONS: &str =
    "-accel tcg -nic none -nodefaults -display none -global virtio-mmio.force-legacy";

#[derive(Clone)]
pub struct Fixture {
    pub program: PathBuf,
    pub directory: PathBuf,
}

/// What `inspect --json` printed.
pub struct Report {
    status: Option<i32>,
    pub json: Value,
}

/// What a tool printed.
pub struct TextReport {
    pub text: String,
    /// The tool has recorded a violation, or exited with status 1.
    pub is_failure: bool,
}

impl Fixture {
    pub fn new(directory: &Path) -> Result<Self> {
        Ok(Self { program: build_virtq_emu()?, directory: directory.into() })
    }

    pub fn boot(&self, qemu: &mut Command, arguments: &str) -> Result<Daemon> {
        let socket = self.directory.join("qmp");
        if socket.exists() {
            fs::remove_file(&socket)?;
        }
        qemu.current_dir(&self.directory).args(arguments.split_whitespace());
        Daemon::listening(qemu.args(["-qmp", "unix:qmp,server=on,wait=off"]), &socket)
    }

    pub fn execute_qmp(&self, command: &str, arguments: Value) -> Result<Value> {
        Qmp::connect(&self.directory.join("qmp"), Duration::from_secs(30))?
            .execute(command, arguments)
    }

    fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.directory).args(arguments.split_whitespace());
        command
    }

    /// Serves the 1 MiB image `disk` on `disk.sock`. The image is created if it is missing.
    pub fn serve_disk(&self, options: &str) -> Result<Daemon> {
        File::options()
            .append(true)
            .create(true)
            .open(self.directory.join("disk"))?
            .set_len(1 << 20)?;
        let mut command =
            self.build_command(&format!("serve blk disk --socket disk.sock {options}"));
        Daemon::listening(&mut command, &self.directory.join("disk.sock"))
    }

    pub fn inspect_as_text(&self) -> Result<TextReport> {
        let Output { status, stdout, stderr } = self.build_command("inspect --qmp qmp").output()?;
        let text = String::from_utf8_lossy_owned([stdout, stderr].concat());
        ensure!(matches!(status.code(), Some(0 | 1)), "`inspect` failed ({status})\n{text}");
        Ok(TextReport { text, is_failure: !status.success() })
    }

    pub fn inspect(&self, arguments: &str) -> Result<Report> {
        let output = self.build_command(&format!("inspect --json {arguments}")).output()?;
        let json = serde_json::from_slice(&output.stdout);
        let json = json.with_context(|| String::from_utf8_lossy_owned(output.stderr))?;
        Ok(Report { status: output.status.code(), json })
    }

    /// Inspects the guest, which must be left running or paused as it was.
    pub fn inspect_guest(&self) -> Result<Report> {
        let before = self.execute_qmp("query-status", json!({}))?;
        let report = self.inspect("--qmp qmp")?;
        let after = self.execute_qmp("query-status", json!({}))?;
        ensure!(before == after, "the guest went from {before} to {after}");
        Ok(report)
    }
}

impl Report {
    pub fn list_queues(&self) -> Vec<&Value> {
        match self.json["devices"].as_array() {
            Some(devices) => devices.iter().flat_map(|value| as_slice(&value["queues"])).collect(),
            None => vec![&self.json],
        }
    }

    /// Checks that it names this rule alone, or none, and has the exit status for that.
    pub fn expect(&self, rule: Option<&str>) -> Result<()> {
        let violations =
            self.list_queues().into_iter().flat_map(|value| as_slice(&value["violations"]));
        let named = violations.filter_map(|value| value["rule"].as_str()).collect_vec();
        ensure!(
            named == rule.as_slice() && self.status == Some(rule.is_some().into()),
            "expected {rule:?}, and got status {:?} with {:#}",
            self.status,
            self.json
        );
        Ok(())
    }
}

pub fn as_slice(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
