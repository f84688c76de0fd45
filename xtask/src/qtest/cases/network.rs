//! A network device whose back end is a stream socket. When the socket is full, QEMU holds the frame
//! that it is sending, and takes no more.

use std::os::unix::net::UnixListener;

use anyhow::{Result, ensure};
use virtq::queue::{Readable, Writable};
use virtq::{Buffer, Error, Net, Queue, Spin, wait};

use super::Abandon::{self, Cancel, Timeout};
use super::Stall::{self, Permanent, Temporary};
use super::peer::Peer;
use super::{
    Case, allow_timeout, create_timeout, generate_bytes, has_queue_reset, poll_then_cancel,
};
use crate::qtest::machine::{Config, Machine};

pub const CASES: &[Case] = &[
    Case::new("network/timeout-send-then-drop", |config| drop_net(config, Timeout, Temporary)),
    Case::new("network/cancel-send-then-drop", |config| drop_net(config, Cancel, Temporary)),
    Case::new("network/drop-stalled", |config| drop_net(config, Timeout, Permanent)),
    Case::new("network/drop-tx", |config| drop_tx(config, Temporary)),
    Case::new("network/drop-tx-stalled", |config| drop_tx(config, Permanent)),
    Case::new("network/drop-after-send", drop_after_send),
    Case::new("network/timeout-receive-then-drop-rx", |config| drop_rx(config, Timeout)),
    Case::new("network/cancel-receive-then-drop-rx", |config| drop_rx(config, Cancel)),
    Case::new("network/queue-reset-rx", reset_rx_queue).only_if(has_queue_reset),
    Case::new("network/queue-reset-tx", |config| reset_tx_queue(config, Temporary))
        .only_if(has_queue_reset),
    Case::new("network/queue-reset-tx-stalled", |config| reset_tx_queue(config, Permanent))
        .only_if(has_queue_reset),
];

const RX_QUEUE: u16 = 0;
const TX_QUEUE: u16 = 1;
const FRAME_LEN: usize = 1500;

/// The length of `virtio_net_hdr` on a modern device.
const HEADER_LEN: usize = 12;

fn start(config: &Config, properties: &str) -> Result<(Machine, Peer)> {
    let directory = tempfile::tempdir()?;
    let listener = UnixListener::bind(directory.path().join("link"))?;
    let backend = "-netdev stream,id=link,server=off,addr.type=unix,addr.path=link";
    let rom = if config.transport.is_pci() { ",romfile=" } else { "" };
    let properties = format!("netdev=link,{properties}{rom}");
    let machine = Machine::start(config, directory, "virtio-net", &properties, backend)?;
    // QEMU connects in the background, and discards frames until then.
    machine.wait_until(|| Ok(machine.monitor.execute_hmp("info network")?.contains("unix:")))?;
    Ok((machine, Peer::new(listener.accept()?.0)?))
}

/// A broadcast frame, which passes the device's receive filter.
fn generate_frame(seed: usize) -> Vec<u8> {
    [vec![0xff; 6], vec![0; 8], generate_bytes(seed as u64, FRAME_LEN - 14)].concat()
}

/// The socket carries each frame after its length.
fn encode_frame(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

/// Sends until the socket and the driver's buffers are full, and returns what the socket should carry.
fn send_until_stalled(machine: &Machine, net: &mut Net, abandon: Abandon) -> Result<Vec<u8>> {
    let mut sent = Vec::new();
    loop {
        let frame = generate_frame(sent.len());
        let result = match abandon {
            Timeout => net.tx.send(&frame, create_timeout()),
            Cancel => poll_then_cancel(net.tx.send_async(&frame)),
        };
        match allow_timeout(result)? {
            Some(()) => sent.extend(encode_frame(&frame)),
            None if machine.count_in_flight(TX_QUEUE)? != 0 => return Ok(sent),
            None => {}
        }
    }
}

fn drop_net(config: &Config, abandon: Abandon, stall: Stall) -> Result<()> {
    let (machine, peer) = start(config, "tx=bh")?;
    let mut net = Net::new(machine.probe()?, machine.ram.clone())?;
    let sent = send_until_stalled(&machine, &mut net, abandon)?;
    peer.limit_stall(&machine, stall);
    drop(net);
    peer.send(&encode_frame(&generate_frame(0)))?;
    peer.finish(machine, &sent, stall)
}

/// The receive queue outlives the transmit queue, and still works if the back end resumed.
fn drop_tx(config: &Config, stall: Stall) -> Result<()> {
    let (machine, peer) = start(config, "tx=bh")?;
    let mut net = Net::new(machine.probe()?, machine.ram.clone())?;
    let sent = send_until_stalled(&machine, &mut net, Timeout)?;
    peer.limit_stall(&machine, stall);
    let Net { mut rx, tx, control } = net;
    drop(tx);
    peer.resume();
    machine.settle()?;
    peer.send(&encode_frame(&generate_frame(0)))?;
    let mut frame = [0; FRAME_LEN];
    match rx.receive(&mut frame, Spin) {
        Err(Error::Stopped) if stall == Permanent => {}
        result => ensure!(frame[..result?] == generate_frame(0), "the received frame is wrong"),
    }
    drop((rx, control));
    peer.finish(machine, &sent, stall)
}

/// The back end reads freely, but the device sends only 500 ms after each kick.
fn drop_after_send(config: &Config) -> Result<()> {
    let (machine, peer) = start(config, "tx=timer,x-txtimer=500000000")?;
    let mut net = Net::new(machine.probe()?, machine.ram.clone())?;
    // The timer is already running when the device starts, and a second kick would skip the delay.
    net.tx.send(&generate_frame(0), Spin)?;
    net.tx.flush(Spin)?;
    net.tx.send(&generate_frame(1), Spin)?;
    drop(net);
    let sent = [0, 1].map(|seed| encode_frame(&generate_frame(seed))).concat();
    peer.finish(machine, &sent, Temporary)
}

/// An abandoned receive loses no frame, and frames that arrive after the drop reach no freed buffer.
fn drop_rx(config: &Config, abandon: Abandon) -> Result<()> {
    let (machine, peer) = start(config, "tx=bh")?;
    let Net { mut rx, tx, control } = Net::new(machine.probe()?, machine.ram.clone())?;
    let mut frame = [0; FRAME_LEN];
    let result = match abandon {
        Timeout => rx.receive(&mut frame, create_timeout()),
        Cancel => poll_then_cancel(rx.receive_async(&mut frame)),
    };
    ensure!(result == Err(Error::TimedOut), "a receive on a silent link returned {result:?}");
    peer.send(&encode_frame(&generate_frame(0)))?;
    let len = rx.receive(&mut frame, Spin)?;
    ensure!(frame[..len] == generate_frame(0), "the received frame is wrong");
    drop(rx);
    peer.send(&encode_frame(&generate_frame(1)))?;
    machine.settle()?;
    drop((tx, control));
    peer.finish(machine, &[], Temporary)
}

/// Posted buffers never complete on a silent link, so the reset must not wait for them.
fn reset_rx_queue(config: &Config) -> Result<()> {
    let (machine, peer) = start(config, "tx=bh")?;
    let mut queue = machine.open_queue(RX_QUEUE)?;
    let post_buffer = |queue: &mut Queue<Writable<Buffer>>| {
        let buffer = machine.create_buffer(&[0; HEADER_LEN + FRAME_LEN])?;
        queue.submit(Writable(buffer)).map_err(Error::from)?;
        queue.kick();
        anyhow::Ok(())
    };
    post_buffer(&mut queue)?;
    let mut returned_count = 0;
    queue.reset(|_| returned_count += 1)?;
    ensure!(returned_count == 1, "`reset` returned {returned_count} requests");
    peer.send(&encode_frame(&generate_frame(0)))?;
    machine.settle()?;
    post_buffer(&mut queue)?;
    let Writable(buffer) = wait::block_on(&mut queue, Spin, Queue::pop)?.request;
    ensure!(buffer[HEADER_LEN..] == generate_frame(0), "the received frame is wrong");
    drop((buffer, queue));
    peer.finish(machine, &[], Temporary)
}

/// QEMU fails an assertion if a queue is reset while it holds one frame and the ring has another, so the
/// reset must wait for the back end, or fail.
fn reset_tx_queue(config: &Config, stall: Stall) -> Result<()> {
    let (machine, peer) = start(config, "tx=bh")?;
    let mut queue = machine.open_queue(TX_QUEUE)?;
    let mut sent = Vec::new();
    while queue.in_flight() < 2 {
        let frame = generate_frame(sent.len());
        let buffer = machine.create_buffer(&[&[0; HEADER_LEN], &frame[..]].concat())?;
        queue.submit(Readable(buffer)).map_err(Error::from)?;
        queue.kick();
        sent.extend(encode_frame(&frame));
        machine
            .wait_until(|| Ok(queue.pop()?.is_some() || machine.count_in_flight(TX_QUEUE)? != 0))?;
    }
    peer.limit_stall(&machine, stall);
    let result = queue.reset(drop);
    ensure!(result.is_ok() == (stall == Temporary), "`reset` returned {result:?}");
    drop(queue);
    peer.finish(machine, &sent, stall)
}
