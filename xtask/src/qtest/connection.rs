//! A QEMU process, and the client side of its qtest protocol: one line for each request and response.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use virtq::wire::Width;

use crate::interop::daemon::Daemon;

/// Only a case that hangs runs for this long.
pub const CASE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Connection {
    qemu: Daemon,
    /// `None` once QEMU has been killed.
    stream: Option<BufReader<UnixStream>>,
    deadline: Instant,
}

impl Connection {
    /// Starts `qemu` with a qtest socket in `directory`.
    pub fn start(qemu: &mut Command, directory: &Path) -> Result<Self> {
        qemu.args(["-qtest", "unix:qtest,server=on,wait=off", "-qtest-log", "none"]);
        let mut qemu = Daemon::start(qemu.current_dir(directory))?;
        let mut stream = None;
        qemu.wait_until("accept a qtest connection", |_| {
            stream = UnixStream::connect(directory.join("qtest")).ok();
            stream.is_some()
        })?;
        stream.iter().try_for_each(|stream| stream.set_read_timeout(Some(CASE_TIMEOUT)))?;
        let deadline = Instant::now() + CASE_TIMEOUT;
        let mut connection = Self { qemu, stream: stream.map(BufReader::new), deadline };
        // QEMU responds once it has created every device and socket.
        connection.execute("endianness\n");
        Ok(connection)
    }

    /// Reads the register at guest-physical `address`.
    pub fn read(&mut self, address: u64, width: Width) -> u32 {
        self.execute(&format!("read{} {address:#x}\n", get_suffix(width)))
    }

    /// Writes the register at guest-physical `address`.
    pub fn write(&mut self, address: u64, width: Width, value: u32) {
        self.execute(&format!("write{} {address:#x} {value:#x}\n", get_suffix(width)));
    }

    /// Panics if the case has run for longer than `CASE_TIMEOUT`.
    pub fn check_deadline(&mut self) {
        if Instant::now() > self.deadline {
            self.fail(&format!("the case did not finish in {CASE_TIMEOUT:?}"));
        }
    }

    /// After a failure QEMU is dead and holds no memory, so every register reads 0, as after a reset.
    fn execute(&mut self, request: &str) -> u32 {
        self.check_deadline();
        let Some(stream) = &mut self.stream else { return 0 };
        exchange_line(stream, request).unwrap_or_else(|error| {
            self.fail(&format!("qtest request `{}` failed: {error:#}", request.trim_end()));
            0
        })
    }

    /// Kills QEMU, and returns whether the connection was open.
    pub fn close(&mut self) -> bool {
        // Both do nothing if QEMU has exited.
        let _ = self.qemu.child.kill();
        let _ = self.qemu.child.wait();
        self.stream.take().is_some()
    }

    fn fail(&mut self, message: &str) {
        // A second panic, from a driver's destructor, would abort the process.
        if self.close() && !thread::panicking() {
            panic::resume_unwind(Box::new(format!("{message}\n{}", self.qemu.log())));
        }
    }
}

fn exchange_line(stream: &mut BufReader<UnixStream>, request: &str) -> Result<u32> {
    stream.get_mut().write_all(request.as_bytes())?;
    let mut response = String::new();
    ensure!(stream.read_line(&mut response)? != 0, "QEMU closed the connection");
    let value = response.trim_end().strip_prefix("OK");
    match value.with_context(|| format!("the response is {response:?}"))?.strip_prefix(" 0x") {
        Some(digits) => Ok(u32::from_str_radix(digits, 16)?),
        None => Ok(0),
    }
}

fn get_suffix(width: Width) -> char {
    match width {
        Width::Byte => 'b',
        Width::Half => 'w',
        Width::Word => 'l',
    }
}
