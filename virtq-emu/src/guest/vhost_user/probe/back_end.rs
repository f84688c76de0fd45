//! Connecting to a back end, and starting it first if there is a command for that.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Pid;

use super::backoff::poll_until;
use super::outcome::ProbeError;
use super::process::Process;
use super::settings::Settings;
use crate::guest::vhost_user::error::RemoteError;
use crate::guest::vhost_user::link::{Link, Ram};
use crate::guest::vhost_user::peer::read_peer_pid;
use crate::guest::vhost_user::socket::connect_with_timeout;

pub(super) const FOREGROUND_MESSAGE: &str =
    "it exited with status 0; it must listen on the socket, and stay in the foreground";

/// How long the last check for a stale socket may take.
const CLEANUP_TIMEOUT: Duration = Duration::from_millis(100);

/// What changes when a back end is started again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) pid: Option<Pid>,
    /// The socket's inode and modification time.
    pub(super) socket: Option<(u64, i64, i64)>,
}

pub(super) struct BackEnd {
    path: PathBuf,
    command: Option<Command>,
    pub(super) process: Option<Process>,
    /// As of the latest connection.
    pub(super) identity: Identity,
}

impl BackEnd {
    pub(super) fn new(path: PathBuf, command: Option<Command>) -> Self {
        Self { path, command, process: None, identity: Identity::default() }
    }

    pub(super) fn has_command(&self) -> bool {
        self.command.is_some()
    }

    pub(super) fn needs_start(&self) -> bool {
        self.has_command() && self.process.is_none()
    }

    /// The root of the back end's process tree.
    pub(super) fn pid(&self) -> Option<Pid> {
        self.process.as_ref().map(Process::pid).or(self.identity.pid)
    }

    /// Starts the command, and returns its first connection.
    pub(super) fn start(
        &mut self,
        ram: &Ram,
        settings: &Settings,
        timeout: Duration,
    ) -> Result<Link, ProbeError> {
        if !self.remove_stale_socket(settings.timeout) {
            return Err(ProbeError::Start(format!("another process listens on {:?}", self.path)));
        }
        let command = self.command.as_mut().expect("only a command needs a start");
        let process = Process::spawn(command, settings.adopts_orphans).map_err(|error| {
            ProbeError::Start(format!("cannot run {:?}: {error}", command.get_program()))
        })?;
        self.process = Some(process);
        let result =
            self.retry_connect(ram, timeout, settings.start_timeout, || settings.is_interrupted());
        result.map_err(|error| {
            let mut process = self.process.take().expect("it was started above");
            let cause = match (process.poll_exit_status(), error) {
                (Some(status), _) if status.success() => FOREGROUND_MESSAGE.into(),
                (Some(status), _) => format!("it ended ({status})"),
                (None, error @ RemoteError::Connect { .. }) => {
                    format!("after {:?}, {error}", settings.start_timeout)
                }
                (None, error) => error.to_string(),
            };
            let output = process.output.take_output().into_text();
            ProbeError::Start(format!("{cause}\n{output}").trim_end().into())
        })
    }

    pub(super) fn connect(&mut self, ram: &Ram, timeout: Duration) -> Result<Link, RemoteError> {
        let link = Link::connect(&self.path, ram.try_clone()?, timeout)?;
        let metadata = fs::metadata(&self.path).ok();
        self.identity = Identity {
            pid: read_peer_pid(link.socket.as_fd()),
            socket: metadata.map(|file| (file.ino(), file.mtime(), file.mtime_nsec())),
        };
        Ok(link)
    }

    /// Some back ends refuse connections for a moment after one ends.
    pub(super) fn reconnect(&mut self, ram: &Ram, timeout: Duration) -> Result<Link, RemoteError> {
        self.retry_connect(ram, timeout, timeout, || false)
    }

    /// Tries for `retry_time`, or until the command ends or crashes.
    fn retry_connect(
        &mut self,
        ram: &Ram,
        timeout: Duration,
        retry_time: Duration,
        is_interrupted: impl Fn() -> bool,
    ) -> Result<Link, RemoteError> {
        let mut result = Err(RemoteError::Closed);
        poll_until(retry_time, || {
            result = self.connect(ram, timeout);
            let has_ended = self.process.as_mut().is_some_and(|process| {
                process.poll_exit_status().is_some() || process.output.has_crash_report()
            });
            let is_absent =
                matches!(result, Err(RemoteError::Connect { .. } | RemoteError::Closed));
            (has_ended || !is_absent || is_interrupted()).then_some(())
        });
        result
    }

    /// A killed back end leaves its socket, on which some cannot start. Returns false if a process
    /// listens on it.
    fn remove_stale_socket(&self, timeout: Duration) -> bool {
        let is_socket =
            fs::symlink_metadata(&self.path).is_ok_and(|file| file.file_type().is_socket());
        match connect_with_timeout(&self.path, timeout) {
            Ok(_) | Err(Errno::AGAIN) => return false,
            // If it stays, the command reports that.
            Err(Errno::CONNREFUSED) if is_socket => drop(fs::remove_file(&self.path)),
            Err(_) => {}
        }
        true
    }
}

impl Drop for BackEnd {
    fn drop(&mut self) {
        if let Some(process) = self.process.take() {
            process.terminate();
        }
        if self.has_command() && self.identity.socket.is_some() {
            self.remove_stale_socket(CLEANUP_TIMEOUT);
        }
    }
}
