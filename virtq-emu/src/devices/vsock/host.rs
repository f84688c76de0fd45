//! The host's connections and listeners, and which of them a packet is for.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use virtq::wire::vsock::{Address, Cid, Header, Port};
use zerocopy::IntoBytes;

use super::checker::ProtocolChecker;
use super::connection::Connection;
use crate::queue::{Chain, Outcome};
use crate::rules::{self, Violation, violation};

/// The maximum number of unaccepted connections on one port.
pub(super) const BACKLOG: usize = 128;

/// With this many resets waiting for a buffer, the device stops reading packets (§5.10.6.1).
const MAX_PENDING_RESETS: usize = 256;

/// Never reused.
pub(super) type ConnectionId = u64;

#[derive(Debug, Default)]
pub(super) struct Host {
    pub(super) cid: Cid,
    /// The CIDs that the driver may still be using, since it has not used the current one.
    former_cids: Vec<Cid>,
    pub(super) buf_alloc: u32,
    pub(super) waker: Option<Waker>,
    pub(super) is_paused: bool,
    pub(super) is_config_stale: bool,
    is_event_pending: bool,
    pub(super) checker: ProtocolChecker,

    connections: BTreeMap<ConnectionId, Connection>,
    last_id: ConnectionId,
    /// The connections that are not closed, by the host's port and then the guest's.
    routes: BTreeMap<(Port, Port), ConnectionId>,
    /// The connections that may have a packet to send, served round-robin.
    send_queue: VecDeque<ConnectionId>,
    pub(super) backlogs: BTreeMap<Port, VecDeque<ConnectionId>>,
    pending_resets: VecDeque<Header>,
    pub(super) injected: VecDeque<Vec<u8>>,
    pub(super) unmatched_packets: Vec<Header>,
}

/// The host, shared by the device and its streams.
#[derive(Clone, Debug)]
pub(super) struct SharedHost(Arc<Mutex<Host>>);

impl SharedHost {
    pub(super) fn new(cid: Cid, buf_alloc: u32) -> Self {
        Self(Arc::new(Mutex::new(Host { cid, buf_alloc, ..Host::default() })))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Host> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Host {
    /// Wakes the device's thread, if it has one.
    pub(super) fn wake_device(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }

    pub(super) fn has_queued_connections(&self) -> bool {
        !self.send_queue.is_empty()
    }

    pub(super) fn accept(&mut self, port: Port) -> Option<ConnectionId> {
        self.backlogs.get_mut(&port)?.pop_front()
    }

    pub(super) fn connect(&mut self, guest_port: Port) -> ConnectionId {
        let ports =
            ((1 << 31) + self.last_id % (1 << 30)..).map(|port| (Port(port as u32), guest_port));
        let mut free = ports.filter(|ports| !self.routes.contains_key(ports));
        self.add_connection(Connection::new_outgoing(
            free.next().expect("the range of ports is unbounded"),
            self.buf_alloc,
        ))
    }

    fn add_connection(&mut self, connection: Connection) -> ConnectionId {
        self.last_id += 1;
        self.checker.stale_ports.remove(&connection.ports);
        self.routes.insert(connection.ports, self.last_id);
        self.connections.insert(self.last_id, connection);
        self.update(self.last_id, |_| ());
        self.last_id
    }

    /// Runs `action` on a connection. Then it queues the connection if it has a packet to send, and
    /// frees it if nothing refers to it.
    pub(super) fn update<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut Connection) -> T,
    ) -> T {
        let connection = self
            .connections
            .get_mut(&id)
            .expect("a connection outlives its stream, route and queue entry");
        let value = action(connection);
        if connection.is_closed() && self.routes.get(&connection.ports) == Some(&id) {
            self.routes.remove(&connection.ports);
        }
        if connection.next_op().is_some() && !mem::replace(&mut connection.is_queued, true) {
            self.send_queue.push_back(id);
        }
        if connection.is_closed() && connection.is_dropped && !connection.is_queued {
            self.connections.remove(&id);
        }
        value
    }

    pub(super) fn reset_transport(&mut self, cid: Cid) {
        self.checker.record_transport_reset(self.routes.keys().copied());
        self.close_connections(|_| true);
        self.former_cids.push(mem::replace(&mut self.cid, cid));
        (self.is_config_stale, self.is_event_pending) = (true, true);
    }

    /// Whether a `TRANSPORT_RESET` event is due. The caller then sends it.
    pub(super) fn take_event(&mut self) -> bool {
        if self.is_event_pending {
            self.checker.record_event(!self.former_cids.contains(&self.cid));
        }
        mem::take(&mut self.is_event_pending)
    }

    /// A request that has yet to be sent waits for the next driver.
    pub(super) fn reset(&mut self) {
        self.close_connections(|connection| connection.next_op() != Some(Header::REQUEST));
        self.former_cids.clear();
        (self.is_event_pending, self.checker) = (false, ProtocolChecker::default());
    }

    fn close_connections(&mut self, predicate: impl Fn(&Connection) -> bool) {
        self.pending_resets.clear();
        for id in Vec::from_iter(self.connections.keys().copied()) {
            if predicate(&self.connections[&id]) {
                self.update(id, |connection| connection.close(ErrorKind::ConnectionReset));
            }
        }
    }

    pub(super) fn fill_receive_buffer(&mut self, chain: &mut Chain<'_>) -> Outcome {
        if let Some(packet) = self.injected.pop_front() {
            let len = chain.writer.write(&packet);
            self.checker.record_injected(&packet[..len], self.cid);
            return Outcome::Done;
        }
        if let Some(reset) = self.pending_resets.pop_front() {
            chain.writer.write(reset.as_bytes());
            return Outcome::Done;
        }
        while let Some(id) = self.send_queue.pop_front() {
            let cid = self.cid;
            let sent = self.update(id, |connection| {
                connection.is_queued = false;
                connection.next_op().map(|op| connection.write_packet(op, cid, &mut chain.writer))
            });
            if sent.is_some() {
                return Outcome::Done;
            }
        }
        Outcome::Later
    }

    /// `chain` has at least a header.
    pub(super) fn drain_transmit_buffer(&mut self, chain: &mut Chain<'_>) -> Outcome {
        if self.is_paused || self.pending_resets.len() >= MAX_PENDING_RESETS {
            return Outcome::Later;
        }
        let mut header = Header::default();
        chain.reader.read(header.as_mut_bytes());
        self.checker
            .check_packet(&header, self.cid)
            .unwrap_or_else(|violation| chain.note(violation));
        self.route_packet(&header, chain).unwrap_or_else(|violation| chain.note(violation));
        Outcome::Done
    }

    fn route_packet(&mut self, header: &Header, chain: &mut Chain<'_>) -> Result<(), Violation> {
        let Some((guest, host)) = self.check_addresses(header)? else { return Ok(()) };
        let (ports, op) = ((host.port, guest.port), header.op.get());
        let is_for_host = host.cid == Cid::HOST && header.type_.get() == Header::TYPE_STREAM;
        if let Some(&id) = self.routes.get(&ports).filter(|_| is_for_host) {
            return self.update(id, |connection| {
                let result = check_packet(header, chain)
                    .and_then(|()| connection.handle_packet(header, &mut chain.reader));
                result.inspect_err(|_| connection.abort(ErrorKind::InvalidData))
            });
        }
        let result = check_packet(header, chain);
        let has_capacity = |backlog: &VecDeque<_>| backlog.len() < BACKLOG;
        let is_request = is_for_host && op == Header::REQUEST && result.is_ok();
        if is_request && self.backlogs.get(&host.port).is_some_and(has_capacity) {
            let id = self.add_connection(Connection::new_incoming(ports, self.buf_alloc, header));
            self.backlogs.entry(host.port).or_default().push_back(id);
        } else if let Some(reset) = header.to_rst_reply() {
            self.pending_resets.push_back(reset);
        } else if self.unmatched_packets.len() < BACKLOG {
            self.unmatched_packets.push(*header);
        }
        result
    }

    /// The source and destination of a packet, unless it was sent before a transport reset.
    fn check_addresses(
        &mut self,
        header: &Header,
    ) -> Result<Option<(Address, Address)>, Violation> {
        match header.addresses() {
            Some(route) if route.0.cid == self.cid => {
                self.former_cids.clear();
                Ok(Some(route))
            }
            Some((guest, _)) if self.former_cids.contains(&guest.cid) => Ok(None),
            _ => {
                let (from, to) = (header.src_cid.get(), header.dst_cid.get());
                Err(violation!(
                    rules::VSOCK_CID,
                    "a packet goes from CID {from:#x} to {to:#x}",
                    "send from {cid}, which is in the configuration; the host is 2",
                    from,
                    to,
                    cid = self.cid
                ))
            }
        }
    }
}

/// Checks a packet's op and length.
fn check_packet(header: &Header, chain: &Chain<'_>) -> Result<(), Violation> {
    let (op, len, payload_len) = (header.op.get(), header.len.get(), chain.reader.remaining());
    let rule = rules::VSOCK_PACKET;
    if !(Header::REQUEST..=Header::CREDIT_REQUEST).contains(&op) {
        Err(violation!(
            rule,
            "a packet has op {op}",
            "ops run from 1 to 7, and are little-endian",
            op
        ))
    } else if u64::from(len) > payload_len {
        Err(violation!(
            rule,
            "a packet claims {len} bytes, and has {payload_len}",
            "`len` leaves the header out",
            len,
            payload_len
        ))
    } else if op != Header::RW && len != 0 {
        Err(violation!(
            rule,
            "a packet with op {op} claims {len} bytes",
            "only op 5 (RW) has a payload",
            op,
            len
        ))
    } else {
        Ok(())
    }
}
