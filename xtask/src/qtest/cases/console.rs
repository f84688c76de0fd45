//! A serial port whose back end is a socket. When the socket is full, QEMU holds the buffer that it is
//! writing and reads the rest of it later. A `virtconsole` would discard the bytes instead.

use std::os::unix::net::UnixListener;

use anyhow::{Result, ensure};
use virtq::console::Ports;
use virtq::queue::Readable;
use virtq::{Console, Error, Spin};

use super::Abandon::{self, Cancel, Timeout};
use super::Stall::{self, Permanent, Temporary};
use super::peer::Peer;
use super::{
    Case, allow_timeout, create_timeout, generate_bytes, has_queue_reset, poll_then_cancel,
};
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("console/timeout-write-then-drop", |config| drop_device(config, Timeout, Temporary)),
    Case::new("console/cancel-write-then-drop", |config| drop_device(config, Cancel, Temporary)),
    Case::new("console/drop-stalled", |config| drop_device(config, Timeout, Permanent)),
    Case::new("console/close-port", |config| close_port(config, Temporary)),
    Case::new("console/close-port-stalled", |config| close_port(config, Permanent)),
    Case::new("console/timeout-read-then-drop", |config| drop_input(config, Timeout)),
    Case::new("console/cancel-read-then-drop", |config| drop_input(config, Cancel)),
    Case::new("console/queue-reset-stalled", reset_stalled_queue).only_if(has_queue_reset),
];

/// The transmit queue of port 1.
const TX_QUEUE: u16 = 5;
const CHUNK_LEN: usize = 4096;

fn start(config: &Config) -> Result<(Machine, Peer)> {
    let directory = tempfile::tempdir()?;
    let listener = UnixListener::bind(directory.path().join("port"))?;
    let port =
        "-chardev socket,id=port,path=port -device virtserialport,chardev=port,nr=1,name=port";
    let machine = Machine::start(config, directory, "virtio-serial", "max_ports=2", port)?;
    Ok((machine, Peer::new(listener.accept()?.0)?))
}

fn open_port(machine: &Machine) -> Result<(Ports, Console)> {
    let mut ports = Ports::new(machine.probe()?, machine.ram.clone())?;
    let port = ports.open("port", Spin)?;
    Ok((ports, port))
}

/// Writes until the socket and the driver's buffers are full, and returns the accepted bytes.
fn write_until_stalled(machine: &Machine, port: &mut Console, abandon: Abandon) -> Result<Vec<u8>> {
    let mut sent = Vec::new();
    loop {
        let data = generate_bytes(sent.len() as u64, CHUNK_LEN);
        let result = match abandon {
            Timeout => port.output.write(&data, create_timeout()),
            Cancel => poll_then_cancel(port.output.write_async(&data)),
        };
        match allow_timeout(result)? {
            Some(len) => sent.extend(&data[..len]),
            None if machine.count_in_flight(TX_QUEUE)? != 0 => return Ok(sent),
            None => {}
        }
    }
}

/// The port is the device's last handle.
fn drop_device(config: &Config, abandon: Abandon, stall: Stall) -> Result<()> {
    let (machine, peer) = start(config)?;
    let (ports, mut port) = open_port(&machine)?;
    let sent = write_until_stalled(&machine, &mut port, abandon)?;
    drop(ports);
    peer.limit_stall(&machine, stall);
    drop(port);
    peer.finish(machine, &sent, stall)
}

/// The device outlives the port, and the back end resumes in between.
fn close_port(config: &Config, stall: Stall) -> Result<()> {
    let (machine, peer) = start(config)?;
    let (ports, mut port) = open_port(&machine)?;
    let sent = write_until_stalled(&machine, &mut port, Timeout)?;
    peer.limit_stall(&machine, stall);
    drop(port);
    peer.resume();
    machine.settle()?;
    drop(ports);
    peer.finish(machine, &sent, stall)
}

/// An abandoned read loses no byte, and bytes that arrive after the drop reach no freed buffer.
fn drop_input(config: &Config, abandon: Abandon) -> Result<()> {
    let (machine, peer) = start(config)?;
    let (ports, mut port) = open_port(&machine)?;
    let mut data = [0];
    let result = match abandon {
        Timeout => port.input.read(&mut data, create_timeout()),
        Cancel => poll_then_cancel(port.input.read_async(&mut data)),
    };
    ensure!(result == Err(Error::TimedOut), "a read of a silent port returned {result:?}");
    peer.send(b"a")?;
    port.input.read(&mut data, Spin)?;
    ensure!(data == *b"a", "the read returned {data:?}");
    drop(port);
    peer.send(b"after the port")?;
    machine.settle()?;
    drop(ports);
    peer.send(b"after the device")?;
    machine.check_memory()
}

/// QEMU would confirm the reset and keep the buffer, so the reset must fail and return no request.
fn reset_stalled_queue(config: &Config) -> Result<()> {
    let (machine, peer) = start(config)?;
    let mut queue = machine.open_queue(TX_QUEUE)?;
    // More than the socket holds.
    let sent = generate_bytes(0, 4 << 20);
    queue.submit(Readable(machine.create_buffer(&sent)?)).map_err(Error::from)?;
    queue.kick();
    machine.wait_until(|| Ok(machine.count_in_flight(TX_QUEUE)? != 0))?;
    peer.limit_stall(&machine, Permanent);
    let result = queue.reset(drop);
    peer.resume();
    machine.settle()?;
    drop(queue);
    peer.finish(machine, &sent, Permanent)?;
    ensure!(result.is_err(), "`reset` succeeded while the device held a request");
    Ok(())
}
