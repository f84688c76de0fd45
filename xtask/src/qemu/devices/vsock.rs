//! A socket device that `vhost-device-vsock` serves. Each connection is a Unix socket in the boot's
//! directory, with a thread behind it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Fixture, Guest, Log};
use crate::interop::daemon::Daemon;

/// No two of its bytes are alike, so a swap shows.
const CID: u32 = 0x0a0b_0c0d;
const PINGS: u32 = 7;
const BULK: u32 = 0x0102_0304;

/// More than either side's window.
const ROUND: usize = 100_000;

pub struct Sockets {
    daemon: Daemon,
    path: PathBuf,
    bulk: usize,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl Sockets {
    pub fn new(directory: &Path, is_long: bool, qemu: &mut Command) -> Result<Self> {
        let (control, path) = (directory.join("vhost"), directory.join("vsock"));
        let mut command = Command::new("vhost-device-vsock");
        command.args(["--guest-cid", &CID.to_string(), "--socket"]).arg(&control);
        let daemon = Daemon::listening(command.arg("--uds-path").arg(&path), &control)
            .context("the peer comes from `cargo install --locked vhost-device-vsock`")?;
        qemu.args(["-object", "memory-backend-memfd,id=ram,size=128M,share=on"]);
        qemu.args(["-m", "128M", "-machine", "memory-backend=ram"]);
        qemu.args(["-chardev", "socket,id=vhost,path=vhost"]);

        // The guest's connections to a port arrive at a socket that is named after it.
        let listen = |port| UnixListener::bind(directory.join(format!("vsock_{port}")));
        let (pings, bulk) = (listen(PINGS)?, if is_long { 10 << 20 } else { 1 << 18 });
        let nudged = path.clone();
        let mut threads = vec![thread::spawn(move || echo(pings, &nudged))];
        let listener = listen(BULK)?;
        for seed in 0..2 {
            let listener = listener.try_clone()?;
            threads.push(thread::spawn(move || {
                // The daemon resets a connection whose host writes before the guest has been granted it.
                let (mut stream, _) = listener.accept()?;
                stream.read_exact(&mut [0])?;
                exchange_bytes(&stream, seed, bulk / 2)
            }));
        }
        Ok(Self { daemon, path, bulk, threads })
    }
}

/// Echoes the guest's first connection.
///
/// QEMU does not wait for the daemon to enable its rings, and the daemon drops a kick that comes
/// before then. An idle connection to `daemon` makes it look at them again.
fn echo(listener: UnixListener, daemon: &Path) -> Result<()> {
    let (sender, accepted) = mpsc::channel();
    thread::spawn(move || sender.send(listener.accept()));
    let mut nudges = Vec::new();
    let (stream, _) = loop {
        match accepted.recv_timeout(Duration::from_millis(500)) {
            Err(RecvTimeoutError::Timeout) => nudges.push(UnixStream::connect(daemon)?),
            accepted => break accepted??,
        }
    };
    Ok(io::copy(&mut &stream, &mut &stream).map(drop)?)
}

/// Sends random bytes, and expects their inverse.
///
/// It goes a round at a time, because the daemon passes on no backlog of the guest's bytes while it
/// has some of ours waiting, which would deadlock an echo.
fn exchange_bytes(mut stream: &UnixStream, seed: u64, len: usize) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    for start in (0..len).step_by(ROUND) {
        let mut sent = vec![0; ROUND.min(len - start)];
        random.fill(&mut sent);
        stream.write_all(&sent)?;
        let mut got = vec![0; sent.len()];
        stream.read_exact(&mut got).context("the kernel's reply was cut short")?;
        sent.iter_mut().for_each(|byte| *byte = !*byte);
        ensure!(got == sent, "the kernel sent back other bytes");
    }
    Ok(())
}

fn connect_to_guest(path: &Path, port: &str) -> Result<()> {
    let (mut stream, mut reply) = (UnixStream::connect(path)?, String::new());
    stream.write_all(format!("CONNECT {port}\n").as_bytes())?;
    BufReader::new(&stream).read_line(&mut reply)?;
    ensure!(reply.starts_with("OK "), "a connection to the kernel got {reply:?}");
    exchange_bytes(&stream, 2, ROUND)
}

impl Fixture for Sockets {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("vhost-user-vsock", "chardev=vhost")
    }

    fn handle_line(&mut self, name: &str, value: &str, _: &mut Guest) -> Result<()> {
        if name == "listening" {
            let (path, port) = (self.path.clone(), value.to_owned());
            self.threads.push(thread::spawn(move || connect_to_guest(&path, &port)));
        }
        Ok(())
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        for (name, expected) in
            [("cid", CID as usize), ("inverted", self.bulk), ("inverted after a stall", ROUND)]
        {
            ensure!(log.get_value(name)? == expected.to_string(), "`{name}` should be {expected}");
        }
        // Its sockets close with it, so no thread is left waiting.
        drop(self.daemon);
        for thread in self.threads {
            thread.join().map_err(|_| anyhow!("the host's end of a connection panicked"))??;
        }
        Ok(vec![format!("{} KiB each way", self.bulk >> 10), "a stalled reader".into()])
    }
}
