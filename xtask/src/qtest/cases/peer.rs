//! The host's end of a back end's Unix socket, which reads nothing until it is resumed.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};

use super::{STALL_POLLS, Stall};
use crate::qtest::connection::CASE_TIMEOUT;
use crate::qtest::machine::Machine;

pub struct Peer {
    stream: UnixStream,
    resume: Sender<()>,
    reader: JoinHandle<io::Result<Vec<u8>>>,
}

impl Peer {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(CASE_TIMEOUT))?;
        let (mut input, (resume, resumed)) = (stream.try_clone()?, mpsc::channel());
        let reader = thread::spawn(move || {
            let mut bytes = Vec::new();
            if resumed.recv().is_ok() {
                input.read_to_end(&mut bytes)?;
            }
            Ok(bytes)
        });
        Ok(Self { stream, resume, reader })
    }

    pub fn send(&self, bytes: &[u8]) -> Result<()> {
        Ok((&self.stream).write_all(bytes)?)
    }

    /// Starts to read.
    pub fn resume(&self) {
        // This fails only if the reader has already reached the end of the stream.
        let _ = self.resume.send(());
    }

    /// After `STALL_POLLS` more polls, either this peer resumes or the driver's `max_polls` runs out.
    pub fn limit_stall(&self, machine: &Machine, stall: Stall) {
        let resume = self.resume.clone();
        match stall {
            Stall::Temporary => machine.bus.schedule(STALL_POLLS, move || _ = resume.send(())),
            Stall::Permanent => machine.bus.set_max_polls(STALL_POLLS),
        }
    }

    /// Reads until the other end closes the socket. The bytes must be all of `sent`, or after a
    /// permanent stall a prefix of it. Anything else came from freed memory.
    pub fn check_received(self, sent: &[u8], stall: Stall) -> Result<()> {
        self.resume();
        let received = self.reader.join().expect("the reader does not panic");
        let received = received.context("the back end's stream did not end")?;
        let (received_len, sent_len) = (received.len(), sent.len());
        ensure!(sent.starts_with(&received), "the back end received bytes that were never sent");
        ensure!(
            received_len == sent_len || stall == Stall::Permanent,
            "the back end received {received_len} of the {sent_len} bytes that the driver accepted"
        );
        Ok(())
    }

    /// Resumes, checks `machine`'s memory, stops it, and then checks what it sent.
    pub fn finish(self, machine: Machine, sent: &[u8], stall: Stall) -> Result<()> {
        self.resume();
        machine.check_memory()?;
        drop(machine);
        self.check_received(sent, stall)
    }
}
