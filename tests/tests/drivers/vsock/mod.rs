//! The socket driver, with the test as its peer.

mod bad_peer;
mod close;
mod streams;
mod tasks;

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Deref;

use virtq::vsock::{Address, Port, Stream, VsockOptions};
use virtq::{Error, SocketError, Vsock};
use virtq_emu::VsockDevice;
use virtq_emu::devices::vsock::HostStream;
use virtq_tests::{Fixture, default_timeout, random_bytes};

/// The host listens here, and so may the guest.
const PORT: Port = Port(0x0102_0304);
const SERVICE: Address = Address::host(PORT);

/// Small enough that a few kilobytes fill and wrap everything, and no size divides another.
const WINDOW: usize = 700;
const HOST_WINDOW: usize = 1100;

fn small_options() -> VsockOptions {
    VsockOptions::new().connections(4).window(WINDOW as u32).packet_len(300).buffers(4, 4)
}

fn device() -> VsockDevice {
    let host = VsockDevice::new().with_buf_alloc(HOST_WINDOW as u32);
    host.listen(PORT);
    host
}

/// Runs `test` on every model, plain and awkward.
fn for_each_model(test: impl Fn(&VsockFixture<'_>)) {
    virtq_tests::for_each_model(device, |base| test(&VsockFixture::new(base, small_options())));
}

/// A driver and its host.
struct VsockFixture<'a> {
    base: &'a Fixture<VsockDevice>,
    host: VsockDevice,
    vsock: Vsock,
}

impl Deref for VsockFixture<'_> {
    type Target = Fixture<VsockDevice>;

    fn deref(&self) -> &Self::Target {
        self.base
    }
}

impl<'a> VsockFixture<'a> {
    fn new(base: &'a Fixture<VsockDevice>, options: VsockOptions) -> Self {
        let vsock = Vsock::with_options(base.device.transport(), base.machine.platform(), options);
        let vsock = vsock.unwrap();
        base.route_interrupts(vsock.device());
        Self { base, host: base.device.with(|host| host.clone()), vsock }
    }

    fn connect(&self) -> (Stream, HostStream) {
        (self.vsock.connect(SERVICE, default_timeout()).unwrap(), self.host.accept(PORT).unwrap())
    }

    /// Runs until neither side has a packet to send.
    fn exchange_packets(&self) {
        for _ in 0..6 {
            self.vsock.poll().unwrap();
            (0..10).for_each(|_| _ = self.device.step());
        }
    }

    /// Checks that a few windows' worth of bytes goes each way intact, by polling.
    fn exchange(&self, (stream, peer): &mut (Stream, HostStream)) {
        let (up, down) = (random_bytes(1, 3 * HOST_WINDOW), random_bytes(2, 3 * WINDOW));
        peer.write_all(&down).unwrap();
        let (mut unsent, mut received_up, mut received_down) = (&up[..], Vec::new(), Vec::new());
        for size in [1, 450, 37, 2000].into_iter().cycle().take(5000) {
            let (chunk, bytes) = (&unsent[..size.min(unsent.len())], &mut vec![0; size]);
            unsent = &unsent[stream.output.try_write(chunk).unwrap().unwrap_or(0)..];
            let len = stream.input.try_read(bytes).unwrap().unwrap_or(0);
            received_down.extend_from_slice(&bytes[..len]);
            self.device.step();
            received_up.extend(drain(peer));
            if received_up.len() >= up.len() && received_down.len() >= down.len() {
                break;
            }
        }
        assert!(received_up == up && received_down == down);
    }
}

/// What has reached the host.
fn drain(peer: &mut HostStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = peer.read_to_end(&mut bytes);
    bytes
}

fn next_read(peer: &mut HostStream) -> Result<usize, ErrorKind> {
    peer.read(&mut [0; 100]).as_ref().copied().map_err(io::Error::kind)
}

/// Reads until the stream ends, and returns how it ended.
fn read_to_end(stream: &mut Stream) -> (Vec<u8>, Result<(), Error>) {
    let (mut all, mut bytes) = (Vec::new(), [0; 256]);
    loop {
        match stream.input.read(&mut bytes, default_timeout()) {
            Ok(len @ 1..) => all.extend(&bytes[..len]),
            end => return (all, end.map(drop)),
        }
    }
}

fn socket_error<T>(error: SocketError) -> Result<T, Error> {
    Err(error.into())
}
