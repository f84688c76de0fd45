//! A socket device that `vhost-device-vsock` serves. When the host does not read, the guest runs out of
//! credit.

use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use anyhow::{Context, Result};
use virtq::vsock::{Address, Port, Stream};
use virtq::{Spin, Vsock};

use super::Abandon::{self, Cancel, Timeout};
use super::Stall::{self, Permanent, Temporary};
use super::peer::Peer;
use super::{
    Case, allow_timeout, create_timeout, generate_bytes, has_vhost_user_rings, poll_then_cancel,
};
use crate::interop::daemon::Daemon;
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("vsock/drop-after-write-all", drop_after_write_all).only_if(has_vhost_user_rings),
    Case::new("vsock/timeout-write-then-drop", |config| drop_stream(config, Timeout, Temporary))
        .only_if(has_vhost_user_rings),
    Case::new("vsock/cancel-write-then-drop", |config| drop_stream(config, Cancel, Temporary))
        .only_if(has_vhost_user_rings),
    Case::new("vsock/drop-stalled", |config| drop_stream(config, Timeout, Permanent))
        .only_if(has_vhost_user_rings),
];

const HOST_PORT: u32 = 7;
const CHUNK_LEN: usize = 4096;

struct Fixture {
    machine: Machine,
    peer: Peer,
    daemon: Daemon,
}

impl Fixture {
    /// Returns a connected stream, which is the device's last handle.
    fn connect(config: &Config) -> Result<(Self, Stream)> {
        let directory = tempfile::tempdir()?;
        let listener = UnixListener::bind(directory.path().join(format!("vsock_{HOST_PORT}")))?;
        let mut command = Command::new("vhost-device-vsock");
        command.args("--guest-cid 3 --socket vhost --uds-path vsock".split(' '));
        let daemon =
            Daemon::listening(command.current_dir(&directory), &directory.path().join("vhost"))
                .context("the back end comes from `cargo install --locked vhost-device-vsock`")?;
        let backend = "-chardev socket,id=vhost,path=vhost";
        let machine =
            Machine::start(config, directory, "vhost-user-vsock", "chardev=vhost", backend)?;

        let vsock = Vsock::new(machine.probe()?, machine.ram.clone())?;
        let mut stream = vsock.start_connect(Address::host(Port(HOST_PORT)))?;
        // The daemon ignores a kick that comes before it has enabled its rings. An idle connection
        // makes it read them again.
        let mut idle_connections = Vec::new();
        while !stream.is_connected()? {
            idle_connections.push(UnixStream::connect(machine.directory().join("vsock"))?);
            machine.settle()?;
        }
        Ok((Self { peer: Peer::new(listener.accept()?.0)?, machine, daemon }, stream))
    }

    /// The daemon still runs after a temporary stall, so the end of the stream is the guest's doing.
    fn finish(self, sent: &[u8], stall: Stall) -> Result<()> {
        self.peer.resume();
        self.machine.check_memory()?;
        let _daemon = (stall == Temporary).then_some(self.daemon);
        self.peer.check_received(sent, stall)
    }
}

fn drop_after_write_all(config: &Config) -> Result<()> {
    let (fixture, mut stream) = Fixture::connect(config)?;
    let sent = generate_bytes(0, 8 * CHUNK_LEN);
    stream.output.write_all(&sent, Spin)?;
    drop(stream);
    fixture.finish(&sent, Temporary)
}

fn drop_stream(config: &Config, abandon: Abandon, stall: Stall) -> Result<()> {
    let (fixture, mut stream) = Fixture::connect(config)?;
    let mut sent = Vec::new();
    loop {
        let data = generate_bytes(sent.len() as u64, CHUNK_LEN);
        let result = match abandon {
            Timeout => stream.output.write(&data, create_timeout()),
            Cancel => poll_then_cancel(stream.output.write_async(&data)),
        };
        let Some(len) = allow_timeout(result)? else { break };
        sent.extend(&data[..len]);
    }
    fixture.peer.limit_stall(&fixture.machine, stall);
    drop(stream);
    fixture.finish(&sent, stall)
}
