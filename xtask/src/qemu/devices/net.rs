//! A network device on a hub, with QEMU's restricted user network and two peers on loopback. One inverts the
//! bytes of a TCP connection. The other echoes frames, which may be longer than the user network's.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, ensure};

use super::{Fixture, Log};

const TRANSFER: usize = 64 * 1024;
const ECHOED: [u8; 2] = [0x88, 0xb5];

pub struct Network {
    stream: Peer,
    frames: Peer,
}

/// Serves the one connection that QEMU makes as it starts, and keeps what came over it.
struct Peer {
    address: SocketAddr,
    thread: JoinHandle<Vec<Vec<u8>>>,
}

impl Peer {
    fn start(handle_message: fn(&mut TcpStream) -> io::Result<Vec<u8>>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let thread = thread::spawn(move || {
            let Ok((mut stream, _)) = listener.accept() else { return Vec::new() };
            // The connection ends, one way or another, when QEMU does.
            stream.set_nodelay(true).ok();
            std::iter::from_fn(|| handle_message(&mut stream).ok()).collect()
        });
        Ok(Self { address, thread })
    }

    fn finish(self) -> Result<Vec<Vec<u8>>> {
        self.thread.join().map_err(|_| anyhow!("the peer at {} panicked", self.address))
    }
}

fn invert_bytes(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4096];
    stream.read_exact(&mut bytes)?;
    stream.write_all(&bytes.iter().map(|byte| !byte).collect::<Vec<_>>())?;
    Ok(bytes)
}

/// QEMU's socket back end puts a big-endian length before each frame.
fn echo_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    stream.read_exact(&mut len)?;
    let mut frame = Vec::new();
    stream.take(u32::from_be_bytes(len).into()).read_to_end(&mut frame)?;
    if [12..14, 16..18].into_iter().any(|kind| frame.get(kind) == Some(&ECHOED)) {
        stream.write_all(&[&len[..], &frame].concat())?;
    }
    Ok(frame)
}

impl Network {
    pub fn new(qemu: &mut Command) -> Result<Self> {
        let (stream, frames) = (Peer::start(invert_bytes)?, Peer::start(echo_frame)?);
        let forward = format!("guestfwd=tcp:10.0.2.100:7-tcp:{}", stream.address);
        for backend in [
            format!("user,id=user,restrict=on,ipv6=off,{forward}"),
            format!("socket,id=socket,connect={}", frames.address),
            "hubport,hubid=0,id=user-port,netdev=user".into(),
            "hubport,hubid=0,id=socket-port,netdev=socket".into(),
            "hubport,hubid=0,id=nic".into(),
        ] {
            qemu.args(["-netdev", &backend]);
        }
        qemu.args(["-global", "virtio-net-pci.romfile="]);
        Ok(Self { stream, frames })
    }
}

impl Fixture for Network {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-net", "netdev=nic,mac=02:12:34:56:78:9a,host_mtu=9000,mq=on")
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let interface = log.get_value("interface")?;
        ensure!(
            interface == "02:12:34:56:78:9a, MTU 9000, link up true",
            "the interface is {interface}"
        );
        let lease = log.get_value("leased")?;
        ensure!(lease == "10.0.2.15/24", "DHCP gave {lease}");

        let streamed = self.stream.finish()?.concat();
        let expected = (0..TRANSFER).map(|number| (number % 251) as u8);
        ensure!(expected.eq(streamed), "the peer got other bytes over TCP");
        ensure!(
            log.get_value("echoed over TCP")? == TRANSFER.to_string(),
            "the reply was cut short"
        );

        let max_len = self.frames.finish()?.iter().map(Vec::len).max();
        ensure!(max_len == Some(9014), "the largest frame that the peer got had {max_len:?} bytes");
        Ok(["DHCP", "TCP", "jumbo frames", "filters"].map(Into::into).into())
    }
}
