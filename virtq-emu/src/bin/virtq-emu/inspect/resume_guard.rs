//! A process that resumes the guest if `inspect` cannot: it was killed, or QEMU did not answer in time.
//!
//! QEMU discards the queued commands of a client that disconnects, so something has to keep the
//! connection open until `cont` has run.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

/// The hidden subcommand that runs [`run`].
pub const SUBCOMMAND: &str = "resume-guard";

/// Dropping it, or exiting in any way, makes the process resume the guest.
pub struct ResumeGuard(Child);

impl ResumeGuard {
    /// Starts the process, with `qmp_socket` as its standard output.
    pub fn spawn(qmp_socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(SUBCOMMAND).stdin(Stdio::piped()).stderr(Stdio::null());
        // In its own process group, it gets no signal from the terminal.
        command.stdout(qmp_socket.try_clone_to_owned()?).process_group(0).spawn().map(Self)
    }

    /// Ends the process, since the guest is running.
    pub fn cancel(&mut self) {
        // It may have been killed already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Waits for standard input to close, sends `cont`, and waits for QEMU to answer or exit.
pub fn run() -> io::Result<()> {
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    io::stdin().read_to_end(&mut Vec::new())?;
    socket.set_read_timeout(None)?;
    socket.set_write_timeout(None)?;
    let request = json!({ "execute": "cont", "id": SUBCOMMAND });
    (&socket).write_all(format!("{request}\n").as_bytes())?;
    for line in BufReader::new(socket).split(b'\n') {
        if serde_json::from_slice(&line?).is_ok_and(|reply: Value| reply["id"] == SUBCOMMAND) {
            break;
        }
    }
    Ok(())
}
