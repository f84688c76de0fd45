//! `virtq-emu serve`. `cargo xtask interop` tests it with QEMU and Linux.

mod bench;
mod files;
mod library;
mod messages;
mod protocol;
mod raw_front_end;
mod reports;
mod restart;
mod rings;
mod trace;
mod unchecked;
mod verdicts;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::Scratch;

/// Only a failure waits this long.
const TIMEOUT: Duration = Duration::from_secs(30);

const SECTOR_COUNT: u64 = 64;

/// A running `serve`, with its standard error in a file.
struct ServerProcess {
    child: Child,
    socket: PathBuf,
    log: PathBuf,
}

/// Creates a directory with a zeroed `image`.
fn create_scratch() -> Scratch {
    let scratch = Scratch::new();
    File::create(scratch.path("image")).unwrap().set_len(SECTOR_COUNT * 512).unwrap();
    scratch
}

fn send_signal(child: &Child, signal: &str) {
    let kill = format!("kill -s {signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

impl ServerProcess {
    /// Serves `image` on `socket`.
    fn blk(scratch: &Scratch, options: &str) -> Self {
        Self::start(scratch, "socket", &format!("blk image {options}"))
    }

    fn start(scratch: &Scratch, socket: &str, arguments: &str) -> Self {
        let log = File::create(scratch.path(&format!("{socket}.log"))).unwrap();
        Self::with_stderr(log, scratch, socket, arguments)
    }

    fn with_stderr(
        stderr: impl Into<Stdio>,
        scratch: &Scratch,
        socket: &str,
        arguments: &str,
    ) -> Self {
        let log = scratch.path(&format!("{socket}.log"));
        let mut command = scratch.command(&format!("serve {arguments} --socket {socket}"));
        command.stdout(Stdio::piped()).stderr(stderr);
        let mut server =
            Self { child: command.spawn().unwrap(), socket: scratch.path(socket), log };
        let mut options = String::new();
        BufReader::new(server.child.stdout.take().unwrap()).read_line(&mut options).unwrap();
        assert!(options.contains("-chardev socket,"), "{}", server.read_log());
        server
    }

    fn read_log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    #[track_caller]
    fn wait_for_report(&self, text: &str) {
        let start = Instant::now();
        while !self.read_log().contains(text) {
            assert!(start.elapsed() < TIMEOUT, "no {text:?} in {}", self.read_log());
            thread::sleep(Duration::from_millis(2));
        }
    }

    /// Sends a signal, checks the exit status, and returns the log.
    #[track_caller]
    fn terminate(mut self, signal: &str, status: i32) -> String {
        send_signal(&self.child, signal);
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{}", self.read_log());
        self.read_log()
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
