//! Bulk TCP through `smoltcp`, on one connection that outlives each command's driver.
//!
//! A transfer starts with two little-endian 64-bit lengths. The guest then sends as many bytes as
//! the first, and the host replies with as many as the second. Every payload byte is [`FILL`].

use core::net::Ipv4Addr;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet, SocketStorage};
use smoltcp::phy::Device;
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};
use virtq::Net;
use virtq::net::NetOptions;

use crate::glue::{get_platform, open_transport};
use crate::peer_net::{self, BUFFER_COUNT, PeerNet};
use crate::{Command, Sample, machine};

/// QEMU's defaults for a network device and for the guest on its user network.
const MAC: EthernetAddress = EthernetAddress([0x52, 0x54, 0, 0x12, 0x34, 0x56]);
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// The host forwards this to its own listener.
const SERVER: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 0, 2, 100), 7);

const FILL: u8 = 0x5a;
/// A full window fits in each driver's 32 buffers.
const WINDOW: usize = 32 << 10;

pub struct Storage<'a> {
    sockets: [SocketStorage<'a>; 1],
    socket_buffers: [[u8; WINDOW]; 2],
}

impl Storage<'_> {
    pub const fn new() -> Self {
        Self { sockets: [SocketStorage::EMPTY], socket_buffers: [[0; WINDOW]; 2] }
    }
}

pub struct Client<'a> {
    /// The first command creates it, and connects.
    interface: Option<Interface>,
    sockets: SocketSet<'a>,
    handle: SocketHandle,
}

fn get_time() -> Instant {
    Instant::from_micros((machine::get_nanoseconds() / 1000).cast_signed())
}

impl<'a> Client<'a> {
    pub fn new(storage: &'a mut Storage<'a>) -> Self {
        let [receive, transmit] =
            storage.socket_buffers.each_mut().map(|bytes| SocketBuffer::new(&mut bytes[..]));
        let mut socket = Socket::new(receive, transmit);
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        let mut sockets = SocketSet::new(&mut storage.sockets[..]);
        Self { interface: None, handle: sockets.add(socket), sockets }
    }

    pub fn run_command(&mut self, command: &Command<'_>) -> Sample {
        static mut PEER_BUFFERS: peer_net::Buffers = [[[0; _]; _]; _];
        match command.contestant {
            "virtq" => {
                let options = NetOptions::new().buffers(BUFFER_COUNT as u16, BUFFER_COUNT as u16);
                let net = Net::with_options(open_transport(), get_platform(), options).unwrap();
                self.measure_device(command, net)
            }
            "peer" => {
                // SAFETY: only this function uses the buffers, and it is not reentered.
                let buffers = unsafe { (&raw mut PEER_BUFFERS).as_mut_unchecked() };
                self.measure_device(command, PeerNet::new(buffers))
            }
            other => panic!("unknown contestant {other:?}"),
        }
    }

    fn measure_device(&mut self, command: &Command<'_>, mut device: impl Device) -> Sample {
        let Self { interface, sockets, handle } = self;
        let interface = interface.get_or_insert_with(|| {
            let mut interface = Interface::new(Config::new(MAC.into()), &mut device, get_time());
            interface.update_ip_addrs(|list| list.push(IpCidr::new(ADDRESS.into(), 24)).unwrap());
            sockets.get_mut::<Socket>(*handle).connect(interface.context(), SERVER, 50000).unwrap();
            interface
        });
        let (outgoing, mut incoming) = ([FILL; 8192], [0; 8192]);
        command.measure(|count| {
            let len = count * command.len;
            // The host's one byte shows that it has received and checked everything.
            let (mut unsent, mut unreceived) =
                if command.operation == "send" { (len, 1) } else { (0, len) };
            let mut header = Some([unsent, unreceived].map(usize::to_le_bytes));
            while unreceived != 0 {
                interface.poll(get_time(), &mut device, sockets);
                let socket = sockets.get_mut::<Socket>(*handle);
                assert!(socket.is_open(), "the connection closed with {unreceived} bytes to come");
                if let Some(header) = header.take_if(|_| socket.can_send()) {
                    assert_eq!(socket.send_slice(header.as_flattened()), Ok(16));
                }
                while unsent != 0 && socket.can_send() {
                    unsent -= socket.send_slice(&outgoing[..unsent.min(outgoing.len())]).unwrap();
                }
                while socket.can_recv() {
                    let len = socket.recv_slice(&mut incoming).unwrap();
                    assert_eq!(core::mem::take(&mut incoming[len - 1]), FILL);
                    unreceived -= len;
                }
            }
            // Sends the last window update.
            interface.poll(get_time(), &mut device, sockets);
        })
    }
}
