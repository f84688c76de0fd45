//! The socket driver and the socket device. The input controls both ends of each connection.

use std::io::{Read, Write};
use std::net::Shutdown;

use arbitrary::Arbitrary;
use virtq::device::Device;
use virtq::vsock::{Address, Cid, Listener, Port, Stream, VsockOptions};
use virtq::wire::Le32;
use virtq::wire::vsock::Header;
use virtq::zerocopy::IntoBytes;
use virtq::{Error, Options, Platform, Transport, Vsock, Wait};
use virtq_emu::VsockDevice;
use virtq_emu::devices::vsock::HostStream;
use virtq_emu::fuzz::{FuzzInput, ServedRequest};

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

const BUF_ALLOC: u32 = 40;
const MAX_PACKET_LEN: u32 = 24;
/// Both sides listen on this port.
const PORT: Port = Port(1);

type Context<'a> = DriverContext<'a, VsockDevice>;

#[derive(Arbitrary, Clone, Copy)]
pub struct VsockTarget;

/// An operation on a connection that is not open opens it.
#[derive(Arbitrary, Clone, Copy)]
enum Operation {
    TryWrite,
    WriteAsync,
    HostRead,
    HostWrite,
    TryRead,
    ReadAsync,
    Read,
    Flush,
    Shutdown,
    HostShutdown,
    Drop,
    Reset,
    Close,
    ResetTransport,
    InjectPacket,
}

impl DeviceTarget for VsockTarget {
    type Model = VsockDevice;
    type Driver = Vsock;

    fn new_model(self) -> VsockDevice {
        let host = VsockDevice::new().with_buf_alloc(BUF_ALLOC);
        host.listen(PORT);
        host
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Vsock, Error> {
        let options = VsockOptions::from(options).connections(3).window(BUF_ALLOC);
        Vsock::with_options(transport, platform, options.packet_len(MAX_PACKET_LEN as _))
    }

    fn get_device(vsock: &Vsock) -> &Device {
        vsock.device()
    }

    fn run_operations(self, vsock: Vsock, context: &Context<'_>, input: &mut FuzzInput<'_>) {
        let host = context.device.with(|device| device.model.clone());
        context.expect(vsock.cid() == Cid(3), "guest_cid is wrong");
        let Some(listener) = context.check(vsock.listen(PORT, 1)) else { return };
        let mut endpoints = Endpoints { listener, vsock: &vsock, host, context };
        let mut connections: [Option<Connection>; 2] = [None, None];
        for first_byte in 0..=u8::MAX {
            let Some((operation, argument)) = input.next_operation::<(_, u8)>() else { break };
            let len = 1 + usize::from(argument >> 2);
            match (operation, &mut connections[usize::from(argument & 1)]) {
                (Operation::ResetTransport, _) => {
                    endpoints.reset_transport();
                    for connection in connections.iter_mut().flatten() {
                        connection.is_closing = true;
                    }
                }
                (Operation::InjectPacket, slot) if context.is_hostile() => {
                    endpoints.inject_packet(slot.as_ref(), input);
                }
                (_, slot @ None) => *slot = endpoints.connect(argument & 2 != 0, first_byte),
                (Operation::Drop, slot) => *slot = None,
                (Operation::Reset, slot) => {
                    slot.take().and_then(|connection| context.check(connection.stream.reset()));
                }
                (Operation::Close, slot) => {
                    if let Some(Connection { stream, is_closing, host_stream: _open, .. }) =
                        slot.take()
                    {
                        check_result(stream.close(context.timeout()), is_closing, context);
                    }
                }
                (_, Some(connection)) => {
                    let result = connection.transfer(operation, len, context);
                    check_result(result, connection.is_closing, context);
                    vsock.device().idle();
                }
            }
        }
    }

    /// A receive buffer, and each op on a connection from either side.
    fn sample_requests(self) -> Vec<Vec<u8>> {
        let mut samples = vec![Vec::new(); 4];
        for (host_port, port) in [(PORT, PORT), self.new_model().connect(PORT).ports()] {
            let (guest, host) = (Address { cid: Cid(3), port }, Address::host(host_port));
            samples.extend((1..=7).map(|op| encode_packet(guest, host, op)));
        }
        samples
    }

    /// The host uses whatever connections the requests make.
    fn request_checker() -> impl FnMut(ServedRequest<'_, VsockDevice>) {
        let mut stream = None;
        move |served| {
            stream = served.model.accept(PORT).or(stream.take());
            let stream = stream.get_or_insert_with(|| served.model.connect(PORT));
            let _ = stream.write(&[0; 30]);
            // The parity of the capacity lets unread bytes accumulate.
            if served.writable_len % 2 == 1 {
                let len = stream.read(&mut [0; 100]).unwrap_or(0);
                assert!(len <= BUF_ALLOC as usize, "the host buffered {len} bytes");
            }
        }
    }
}

/// A socket error is expected once either end is closing.
fn check_result(result: Result<(), Error>, is_closing: bool, context: &Context<'_>) {
    if !(is_closing && matches!(result, Err(Error::Socket(_)))) {
        context.check(result);
    }
}

/// Returns a valid packet, which has a payload if `op` is `RW`.
fn encode_packet(source: Address, destination: Address, op: u16) -> Vec<u8> {
    let mut header = Header::new(source, destination, op);
    let len = if op == Header::RW { MAX_PACKET_LEN } else { 0 };
    (header.len, header.buf_alloc) = (Le32::new(len), Le32::new(BUF_ALLOC));
    [header.as_bytes(), &vec![0; len as usize]].concat()
}

struct Endpoints<'a> {
    listener: Listener,
    vsock: &'a Vsock,
    host: VsockDevice,
    context: &'a Context<'a>,
}

impl Endpoints<'_> {
    fn connect(&mut self, is_from_host: bool, first_byte: u8) -> Option<Connection> {
        let Self { listener, vsock, host, context } = self;
        let (stream, host_stream) = if is_from_host {
            let host_stream = host.connect(PORT);
            (context.check(listener.accept(context.timeout())), Some(host_stream))
        } else {
            let result = vsock.connect(Address::host(PORT), context.timeout());
            (context.check(result), host.accept(PORT))
        };
        let stream = stream?;
        context.expect(host_stream.is_some(), "the host has no connection to accept");
        let next_bytes = [first_byte; 4];
        Some(Connection { stream, host_stream: host_stream?, next_bytes, is_closing: false })
    }

    /// Gives the guest a new CID, and waits until the driver has read it.
    fn reset_transport(&self) {
        let Self { vsock, host, context, .. } = self;
        let cid = Cid(if vsock.cid() == Cid(3) { 4 } else { 3 });
        host.reset_transport(cid);
        let mut timeout = context.timeout();
        while vsock.cid() != cid {
            if timeout.expired() {
                context.check(Err::<(), _>(Error::TimedOut));
                return;
            }
            vsock.device().idle();
            context.check(vsock.poll());
        }
    }

    /// Has the host send a mutated packet of any op, on `connection` if there is one.
    fn inject_packet(&self, connection: Option<&Connection>, input: &mut FuzzInput<'_>) {
        let (source, port) = match connection {
            Some(Connection { stream, .. }) => (stream.peer(), stream.port()),
            None => (Address::host(PORT), PORT),
        };
        let destination = Address { cid: self.vsock.cid(), port };
        let mut packet = encode_packet(source, destination, input.choose_index(9) as u16);
        input.mutate(&mut packet);
        self.context.mark_diverged();
        self.host.inject(packet);
    }
}

/// Both ends of a connection. In each direction the bytes count up, so one that is lost, repeated or
/// misrouted is detected.
struct Connection {
    stream: Stream,
    host_stream: HostStream,
    /// The next byte that the guest writes, the host reads, the host writes and the guest reads.
    next_bytes: [u8; 4],
    is_closing: bool,
}

impl Connection {
    fn transfer(
        &mut self,
        operation: Operation,
        len: usize,
        context: &Context<'_>,
    ) -> Result<(), Error> {
        let Self { stream: Stream { input, output }, host_stream, next_bytes, is_closing } = self;
        let index = match operation {
            Operation::TryWrite | Operation::WriteAsync => 0,
            Operation::HostRead => 1,
            Operation::HostWrite => 2,
            _ => 3,
        };
        let expected = Vec::from_iter((0..len as u8).map(|n| next_bytes[index].wrapping_add(n)));
        let mut data = Vec::from_iter(expected.iter().map(|byte| !byte));
        let transferred = match operation {
            Operation::TryWrite => output.try_write(&expected)?,
            Operation::WriteAsync => context.poll_once(output.write_async(&expected))?,
            Operation::HostRead => host_stream.read(&mut data).ok(),
            Operation::HostWrite => host_stream.write(&expected).ok(),
            Operation::ReadAsync => context.poll_once(input.read_async(&mut data))?,
            // The host has written bytes, so only a deadlock would make this time out.
            Operation::Read if next_bytes[2] != next_bytes[3] => {
                Some(input.read(&mut data, context.timeout())?)
            }
            Operation::Flush => return output.flush(context.timeout()),
            Operation::Shutdown => {
                *is_closing = true;
                return if len & 1 == 0 { input.shutdown() } else { output.shutdown() };
            }
            Operation::HostShutdown => {
                *is_closing = true;
                host_stream.shutdown(if len & 1 == 0 { Shutdown::Read } else { Shutdown::Write });
                None
            }
            _ => input.try_read(&mut data)?,
        };
        let len = transferred.unwrap_or(0);
        let is_expected = index & 1 == 0 || data[..len] == expected[..len];
        context.expect(is_expected, "a stream returned the wrong bytes");
        next_bytes[index] = next_bytes[index].wrapping_add(len as u8);
        Ok(())
    }
}
