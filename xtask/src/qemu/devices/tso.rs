//! A network device on a tap, in a network namespace of its own, whose Linux stack is the TCP peer.
//!
//! A bridge joins the tap to a veth pair, whose near end has no offloads. So Linux segments the guest's
//! frames and finishes their checksums as their headers direct, and then verifies each segment.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::{Fixture, Guest, Log};
use crate::tools::output;

const TRANSFER_LEN: usize = 512 * 1024;
const TRANSFER_COUNT: usize = 6;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The routes advertise a long MSS, so that a guest stack with no segmentation offload of its own can
/// still write long segments. Their initial window lets Linux write long ones from the start.
const SETUP_COMMANDS: &str = "\
    ip tuntap add tap0 mode tap multi_queue vnet_hdr
    ip link add bridge0 arp off up type bridge mcast_snooping 0
    ip link add veth0 type veth peer name veth1
    ethtool --offload veth0 tx off
    ip link set tap0 master bridge0 up
    ip link set veth0 master bridge0 up
    ip link set veth1 up
    ip address add 192.0.2.1/24 dev veth1 noprefixroute
    ip address add 2001:db8::1/64 dev veth1 noprefixroute nodad
    ip route add 192.0.2.0/24 dev veth1 advmss 65000 initcwnd 100
    ip route add 2001:db8::/64 dev veth1 advmss 65000 initcwnd 100";

pub struct Tap {
    transfers: Receiver<Result<Transfer>>,
    _namespace: NamespaceGuard,
}

/// What QEMU's trace shows while one connection sends a stream, and then receives one.
#[derive(Debug)]
struct Transfer {
    send: Counts,
    receive: Counts,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    tx_requests: usize,
    tx_kicks: usize,
    /// Those of `tx_kicks` that were for the second pair.
    second_pair_kicks: usize,
    rx_buffers: usize,
}

/// Keeps this thread, and the threads and processes that it starts, in a new network namespace.
struct NamespaceGuard {
    original: File,
}

impl NamespaceGuard {
    #[allow(unsafe_code)]
    fn enter() -> Result<Self> {
        let original = File::open("/proc/thread-self/ns/net")?;
        // SAFETY: the flag does not unshare the file descriptor table.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }.context(
            "cannot create a network namespace: it needs CAP_SYS_ADMIN, so run as root or under \
             `unshare --map-root-user --net`",
        )?;
        Ok(Self { original })
    }
}

impl Drop for NamespaceGuard {
    fn drop(&mut self) {
        let kind = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(self.original.as_fd(), kind)
            .expect("cannot return to the original network namespace");
    }
}

impl Tap {
    pub fn new(directory: &Path, qemu: &mut Command) -> Result<Self> {
        let namespace = NamespaceGuard::enter()?;
        for line in SETUP_COMMANDS.lines() {
            let words = line.split_whitespace().collect_vec();
            output(Command::new(words[0]).args(&words[1..]))?;
        }
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, 7))?;
        let mut trace = Trace { path: directory.join("trace"), offset: 0 };
        qemu.args(["-trace", "virtqueue_pop", "-trace", "virtio_queue_notify", "-D"])
            .arg(&trace.path);
        qemu.args(["-netdev", "tap,id=nic,ifname=tap0,queues=2,vhost=off,script=no,downscript=no"]);
        qemu.args(["-global", "virtio-net-pci.romfile="]);
        let (sender, transfers) = mpsc::channel();
        thread::spawn(move || {
            (0..TRANSFER_COUNT).try_for_each(|_| sender.send(serve_transfer(&listener, &mut trace)))
        });
        Ok(Self { transfers, _namespace: namespace })
    }
}

/// Receives one stream and checks each byte, and then sends its complement.
fn serve_transfer(listener: &TcpListener, trace: &mut Trace) -> Result<Transfer> {
    let (mut stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut bytes = vec![0; TRANSFER_LEN];
    stream.read_exact(&mut bytes)?;
    let send = trace.count_new_events()?;
    let mismatch =
        bytes.iter().zip(0_usize..).position(|(&byte, offset)| byte != (offset % 251) as u8);
    ensure!(mismatch.is_none(), "the guest's stream differs at {mismatch:?}");
    stream.write_all(&bytes.iter().map(|byte| !byte).collect_vec())?;
    // The guest starts its next transfer only after `stream` is dropped.
    ensure!(stream.read(&mut bytes)? == 0, "the guest's stream is too long");
    Ok(Transfer { send, receive: trace.count_new_events()? })
}

struct Trace {
    path: PathBuf,
    /// The length of the lines that have been counted.
    offset: usize,
}

impl Trace {
    fn count_new_events(&mut self) -> Result<Counts> {
        let (text, mut counts) = (fs::read_to_string(&self.path)?, Counts::default());
        for line in text[self.offset..].split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            self.offset += line.len();
            counts.tx_requests += usize::from(line.contains(" in_num 0 "));
            counts.rx_buffers += usize::from(line.ends_with(" out_num 0\n"));
            counts.tx_kicks += usize::from(line.contains(" n 1 ") || line.contains(" n 3 "));
            counts.second_pair_kicks += usize::from(line.contains(" n 3 "));
        }
        Ok(counts)
    }
}

impl Fixture for Tap {
    fn get_device_arguments(&self) -> (&str, &str) {
        ("virtio-net", "netdev=nic,mac=02:00:00:00:00:02,mq=on")
    }

    /// A bridge port forwards only some time after QEMU opens the tap, and the guest never retransmits.
    fn handle_line(&mut self, name: &str, _value: &str, guest: &mut Guest) -> Result<()> {
        if name != "waiting for the bridge" {
            return Ok(());
        }
        let deadline = Instant::now() + TIMEOUT;
        let list_links =
            || output(Command::new("ip").args(["-details", "link", "show", "master", "bridge0"]));
        while list_links()?.matches("state forwarding").count() != 2 {
            ensure!(
                Instant::now() < deadline,
                "the bridge's ports are not forwarding:\n{}",
                list_links()?
            );
            thread::sleep(Duration::from_millis(20));
        }
        guest.resume()
    }

    fn check(self: Box<Self>, log: &Log) -> Result<Vec<String>> {
        let receive = |_| self.transfers.recv_timeout(TIMEOUT).context("a transfer is missing")?;
        let transfers: Vec<_> = (0..TRANSFER_COUNT).map(receive).try_collect()?;
        let [plain_v4, plain_v6, adapter_v4, adapter_v6, direct_v4, direct_v6] = &transfers[..]
        else {
            unreachable!("there are {TRANSFER_COUNT} transfers");
        };
        for (plain, offloaded) in
            [(plain_v4, adapter_v4), (plain_v4, direct_v4), (plain_v6, direct_v6)]
        {
            let (plain, offloaded) = (plain.send, offloaded.send);
            ensure!(
                (1..=plain.tx_requests / 4).contains(&offloaded.tx_requests)
                    && (1..=plain.tx_kicks / 4).contains(&offloaded.tx_kicks),
                "segmentation offload takes more than a quarter: {offloaded:?}, and {plain:?} without it"
            );
        }
        for (plain, offloaded) in [(plain_v4, adapter_v4), (plain_v6, adapter_v6)] {
            let (plain, offloaded) = (plain.receive, offloaded.receive);
            ensure!(
                offloaded.rx_buffers < TRANSFER_LEN / 1500
                    && plain.rx_buffers > TRANSFER_LEN / 1500,
                "only large receive should fill buffers beyond the MTU: {offloaded:?}, and {plain:?} without it"
            );
        }
        for Transfer { send, .. } in [direct_v4, direct_v6] {
            ensure!(send.second_pair_kicks != 0, "the second pair sent nothing: {send:?}");
        }
        let max_lens: Vec<usize> =
            log.get_values("longest frame on the second pair").map(str::parse).try_collect()?;
        ensure!(
            max_lens.len() == 2 && max_lens.iter().all(|&len| len > 1514),
            "the longest frames that the second pair received had {max_lens:?} bytes"
        );
        let describe = |name, plain: &Transfer, offloaded: &Transfer| {
            let (plain, offloaded) = (plain.send, offloaded.send);
            format!(
                "{name} requests {} -> {} and kicks {} -> {}",
                plain.tx_requests, offloaded.tx_requests, plain.tx_kicks, offloaded.tx_kicks
            )
        };
        let features = ["checksums", "large receive", "2 pairs"].map(Into::into);
        Ok([describe("IPv4", plain_v4, adapter_v4), describe("IPv6", plain_v6, direct_v6)]
            .into_iter()
            .chain(features)
            .collect())
    }
}
