//! A back end's process, and every process that it starts.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, set_child_subreaper,
    waitpid,
};

use super::backoff::poll_until;
use super::output::OutputReader;
use super::procfs::{list_children, list_process_tree};

/// How long a process may take to exit after a signal.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Kills its process group when its standard input closes, which happens however this process ends.
const GUARD_SCRIPT: &str = "trap '' TERM; read line; kill -s KILL 0";

/// A running command. Dropping it kills all its processes.
pub(super) struct Process {
    child: Child,
    pub(super) output: Arc<OutputReader>,
    group: ProcessGroup,
}

/// A process group, whose leader runs [`GUARD_SCRIPT`].
struct ProcessGroup {
    leader: Child,
    adopts_orphans: bool,
}

impl Process {
    /// With `adopts_orphans`, every child of this process counts as part of the back end.
    pub(super) fn spawn(command: &mut Command, adopts_orphans: bool) -> io::Result<Self> {
        if adopts_orphans {
            set_child_subreaper(Some(getpid()))?;
        }
        let mut guard = Command::new("/bin/sh");
        guard.args(["-c", GUARD_SCRIPT]).process_group(0);
        guard.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let group = ProcessGroup { leader: guard.spawn()?, adopts_orphans };
        let (output, writer) = OutputReader::spawn()?;
        // Its standard input stays open, since some back ends exit at the end of it.
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.process_group(group.id().as_raw_pid()).spawn();
        // This closes our copies of the writer.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { child: child?, output, group })
    }

    pub(super) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(super) fn poll_exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Lets the back end clean up, or write its coverage data, before it is killed.
    pub(super) fn terminate(mut self) {
        self.send_signal(Signal::TERM);
    }

    /// Signals every process, and waits for the command's own to exit.
    fn send_signal(&mut self, signal: Signal) {
        // A descendant may have left the group. Once the child is reaped, its id is not ours to use.
        let tree = self.poll_exit_status().is_none().then(|| list_process_tree(self.pid()));
        // Any of them may have exited.
        tree.into_iter().flatten().for_each(|pid| _ = kill_process(pid, signal));
        let _ = kill_process_group(self.group.id(), signal);
        poll_until(EXIT_TIMEOUT, || self.poll_exit_status());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.send_signal(Signal::KILL);
    }
}

impl ProcessGroup {
    fn id(&self) -> Pid {
        Pid::from_child(&self.leader)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = kill_process_group(self.id(), Signal::KILL);
        let _ = self.leader.wait();
        if self.adopts_orphans {
            // The children of each process that dies here are adopted in turn.
            poll_until(EXIT_TIMEOUT, || {
                let orphans = list_children(getpid());
                for &pid in &orphans {
                    let _ = kill_process(pid, Signal::KILL);
                    let _ = waitpid(Some(pid), WaitOptions::NOHANG);
                }
                orphans.is_empty().then_some(())
            });
        }
    }
}
