//! The connections and listeners, and the demultiplexing of packets among them.

use zerocopy::IntoBytes;

use super::connection::{Connection, ConnectionKey};
use super::fifo::Fifo;
use super::index_lists::IndexLists;
use super::options::VsockOptions;
use crate::dma::{AnyPlatform, PlatformBox};
use crate::wire::vsock::{Address, Cid, Header, Port};
use crate::{Error, SocketError};

/// A connection's index. It is not reused while a handle has it.
pub(super) type Slot = usize;

/// The lists in `unowned`. Each listener's backlog follows them.
const FREE: usize = 0;
const CLOSING: usize = 1;
const BACKLOGS: usize = 2;

/// The lists in `channels`: those to wake now, and those to wake at the next transmit completion.
pub(super) const WOKEN: usize = 0;
pub(super) const AWAITING_TX: usize = 1;

/// The wait channels for a transmit buffer and for a slot. Two for each slot follow them, and then
/// one for each listener.
pub(super) const TX_BUFFER_CHANNEL: usize = 0;
pub(super) const SLOT_CHANNEL: usize = 1;

pub(super) fn input_channel(slot: Slot) -> usize {
    2 * slot + 2
}

pub(super) fn output_channel(slot: Slot) -> usize {
    2 * slot + 3
}

/// The first ephemeral port, above those that services use.
const FIRST_PORT: u32 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    None,
    Listener(usize),
    Halves(u8),
}

/// The caller's buffer, which receives the data of `slot` without a copy through its `rx_buffer`.
#[derive(Default)]
pub(super) struct Reader<'a> {
    pub slot: Slot,
    pub buffer: &'a mut [u8],
}

pub(super) struct ConnectionTable {
    pub cid: Cid,
    pub connections: PlatformBox<[Connection]>,
    pub channels: IndexLists,
    owners: PlatformBox<[Owner]>,
    /// The slots that no stream owns.
    unowned: IndexLists,
    /// A hash table of the connections that have not ended.
    buckets: IndexLists,
    /// One list, of the connections that have a packet to send.
    pending: IndexLists,
    /// Each listener's port, and the free capacity of its backlog.
    listeners: PlatformBox<[Option<(Port, u16)>]>,
    /// The headers of `RST`s for no connection. On overflow they are dropped, so that receiving continues.
    rst_queue: Fifo,
    next_port: u32,
}

impl ConnectionTable {
    #[inline(never)]
    pub fn new(
        platform: &AnyPlatform,
        cid: Cid,
        options: &VsockOptions,
        rx_buffer_count: u16,
    ) -> Result<PlatformBox<Self>, Error> {
        let (slots, listeners) = (options.connections.into(), usize::from(options.listeners));
        let rst_capacity = usize::from(rx_buffer_count).max(64);
        let mut table = Self {
            cid,
            connections: PlatformBox::slice(platform, slots, |_| Connection::default())?,
            channels: IndexLists::new(platform, input_channel(slots) + listeners, 2)?,
            owners: PlatformBox::slice(platform, slots, |_| Owner::None)?,
            unowned: IndexLists::new(platform, slots, BACKLOGS + listeners)?,
            buckets: IndexLists::new(platform, slots, 2 * slots)?,
            pending: IndexLists::new(platform, slots, 1)?,
            listeners: PlatformBox::slice(platform, listeners, |_| None)?,
            rst_queue: Fifo::new(platform, rst_capacity * size_of::<Header>())?,
            next_port: FIRST_PORT,
        };
        for (slot, connection) in table.connections.iter_mut().enumerate() {
            connection.allocate(platform, options.window)?;
            table.unowned.push(FREE, slot);
        }
        PlatformBox::new(platform, table)
    }

    pub fn listener_channel(&self, listener: usize) -> usize {
        input_channel(self.connections.len()) + listener
    }

    /// Queues a `REQUEST`. With `can_wait`, `None` means that a closing connection will free a slot.
    pub fn connect(&mut self, peer: Address, can_wait: bool) -> Result<Option<Slot>, SocketError> {
        // Each skipped port belongs to a listener or a connection, so the loop ends.
        let key = loop {
            let key = ConnectionKey { port: Port(self.next_port), peer };
            // `u32::MAX` is Linux's `VMADDR_PORT_ANY`.
            self.next_port = if key.port.0 == u32::MAX - 1 { FIRST_PORT } else { key.port.0 + 1 };
            if self.find(key).is_none() && self.find_listener(key.port).is_none() {
                break key;
            }
        };
        let slot = self.open(key, None, Owner::Halves(2));
        let is_ok = slot.is_some() || can_wait && self.unowned.first(CLOSING).is_some();
        let max = self.connections.len() as u16;
        is_ok.then_some(slot).ok_or(SocketError::TooManyConnections { max })
    }

    pub fn listen(&mut self, port: Port, backlog: u16) -> Result<usize, SocketError> {
        self.find_listener(port).is_none().ok_or(SocketError::PortInUse(port))?;
        let listener = self.listeners.iter().position(Option::is_none);
        let max = self.listeners.len() as u16;
        let listener = listener.ok_or(SocketError::TooManyListeners { max })?;
        self.listeners[listener] = Some((port, backlog.max(1)));
        Ok(listener)
    }

    pub fn accept(&mut self, listener: usize) -> Option<Slot> {
        let slot = self.unowned.first(BACKLOGS + listener);
        slot.inspect(|&slot| self.set_owner(slot, Owner::Halves(2)))
    }

    pub fn remove_listener(&mut self, listener: usize) {
        while let Some(slot) = self.unowned.first(BACKLOGS + listener) {
            self.set_owner(slot, Owner::None);
            self.update(slot, |connection| connection.abort(SocketError::Reset));
        }
        self.listeners[listener] = None;
    }

    /// Handles the drop of the half whose shutdown flag is `flag`.
    pub fn release_half(&mut self, slot: Slot, flag: u32) {
        let is_last = self.owners[slot] == Owner::Halves(1);
        self.set_owner(slot, if is_last { Owner::None } else { Owner::Halves(1) });
        self.update(slot, |connection| connection.shutdown(flag));
    }

    /// The bytes and packets of dropped streams that have yet to reach their peers.
    pub fn count_undelivered(&self) -> u64 {
        let closing = self.unowned.iter(CLOSING).map(|slot| &self.connections[slot]);
        closing
            .map(|connection| {
                u64::from(connection.unacknowledged_len())
                    + u64::from(connection.next_op().is_some())
            })
            .sum()
    }

    /// Changes a connection, and wakes the tasks that may be waiting on it.
    pub fn update(&mut self, slot: Slot, change: impl FnOnce(&mut Connection)) {
        change(&mut self.connections[slot]);
        self.relink(slot);
        for channel in [input_channel(slot), output_channel(slot), TX_BUFFER_CHANNEL] {
            self.channels.move_to(WOKEN, channel);
        }
    }

    pub fn handle_transport_reset(&mut self) {
        self.rst_queue.len = 0;
        for slot in 0..self.connections.len() {
            self.update(slot, |connection| connection.terminate(SocketError::TransportReset));
        }
    }

    #[inline(always)]
    pub fn handle_packet(&mut self, header: &Header, payload: &[u8], reader: &mut Reader<'_>) {
        // A reply must come from `self.cid`, so a packet for another CID gets none.
        let addresses = header.addresses().filter(|(_, local)| local.cid == self.cid);
        let Some((peer, Address { port, .. })) = addresses else { return };
        let (key, likely) = (ConnectionKey { port, peer }, &self.connections[reader.slot]);
        let is_likely = likely.key == key && likely.error.is_none();
        let slot = if is_likely { Some(reader.slot) } else { self.find(key) };
        let slot = slot.filter(|_| header.type_.get() == Header::TYPE_STREAM);
        let Some(slot) = slot.filter(|_| header.op.get() == Header::RW) else {
            return self.handle_control(*header, key, slot);
        };
        let connection = &mut self.connections[slot];
        let destination = if is_likely { &mut reader.buffer } else { &mut &mut [][..] };
        let result = connection.handle_data(header, payload, destination);
        if result.is_err() || connection.credit_requested_at.is_some() {
            return self
                .update(slot, |connection| result.unwrap_or_else(|error| connection.abort(error)));
        }
        if connection.rx_buffer.len != 0 {
            self.channels.push(WOKEN, input_channel(slot));
        }
        self.schedule(slot);
    }

    #[inline(never)]
    fn handle_control(&mut self, header: Header, key: ConnectionKey, slot: Option<Slot>) {
        match (slot, header.op.get(), header.type_.get()) {
            (Some(slot), ..) => self.update(slot, |connection| {
                connection.handle_control(&header).unwrap_or_else(|error| connection.abort(error));
            }),
            (None, Header::INVALID, _) => {}
            (None, Header::REQUEST, Header::TYPE_STREAM)
                if let Some(listener) = self.find_listener(key.port)
                    && self.listeners[listener] != Some((key.port, 0))
                    && self.open(key, Some(&header), Owner::Listener(listener)).is_some() =>
            {
                self.channels.push(WOKEN, self.listener_channel(listener));
            }
            _ => _ = header.to_rst_reply().map(|rst| self.rst_queue.push(rst.as_bytes())),
        }
    }

    #[inline]
    pub fn has_pending(&self) -> bool {
        self.rst_queue.len != 0 || self.pending.first(0).is_some()
    }

    /// Builds the next pending packet, which gets transmit sequence number `sequence`.
    pub fn take_pending(&mut self, sequence: u64, payload: &mut [u8]) -> Option<Header> {
        // These go first, since a newer connection may have the key of one.
        let mut header = Header::default();
        if self.rst_queue.pop(header.as_mut_bytes()) != 0 {
            return Some(header);
        }
        let slot = self.pending.first(0)?;
        let header = self.connections[slot].take_pending(self.cid, payload);
        self.relink(slot);
        if matches!(header?.op.get(), Header::RW | Header::SHUTDOWN | Header::RST) {
            self.connections[slot].flush_sequence = sequence;
        }
        header
    }

    /// Adds `slot` to `pending` if it has a packet to send.
    #[inline(always)]
    pub fn schedule(&mut self, slot: Slot) {
        if self.connections[slot].next_op().is_some() {
            self.pending.push(0, slot);
        }
    }

    fn open(&mut self, key: ConnectionKey, request: Option<&Header>, owner: Owner) -> Option<Slot> {
        let slot = self.unowned.first(FREE).or_else(|| self.evict())?;
        self.connections[slot].open(key, request);
        self.buckets.push(self.bucket_index(key), slot);
        self.set_owner(slot, owner);
        self.schedule(slot);
        Some(slot)
    }

    /// Resets the oldest closing connection that has nothing to lose. The driver has no clock, so
    /// this replaces the standard's close timeout.
    fn evict(&mut self) -> Option<Slot> {
        let slot =
            self.unowned.iter(CLOSING).find(|&slot| self.connections[slot].is_evictable())?;
        let ConnectionKey { port, peer } = self.connections[slot].key;
        let rst = Header::new(Address { cid: self.cid, port }, peer, Header::RST);
        self.rst_queue.push(rst.as_bytes());
        self.update(slot, |connection| connection.terminate(SocketError::Reset));
        Some(slot)
    }

    fn set_owner(&mut self, slot: Slot, owner: Owner) {
        if let Owner::Listener(listener) = core::mem::replace(&mut self.owners[slot], owner) {
            self.listeners[listener].iter_mut().for_each(|(_, free_count)| *free_count += 1);
        }
        match owner {
            Owner::None => self.unowned.move_to(CLOSING, slot),
            Owner::Listener(listener) => {
                self.listeners[listener].iter_mut().for_each(|(_, free_count)| *free_count -= 1);
                self.unowned.move_to(BACKLOGS + listener, slot);
            }
            Owner::Halves(_) => self.unowned.remove(slot),
        }
    }

    /// Moves `slot` to the lists that match its connection's state.
    pub fn relink(&mut self, slot: Slot) {
        let connection = &self.connections[slot];
        let (has_ended, is_pending) = (connection.error.is_some(), connection.next_op().is_some());
        // A connection that failed with nothing to read leaves the backlog.
        if matches!(self.owners[slot], Owner::Listener(_)) && connection.is_readable().is_err() {
            self.set_owner(slot, Owner::None);
        }
        if has_ended {
            self.buckets.remove(slot);
        }
        if is_pending {
            self.pending.push(0, slot)
        } else {
            self.pending.remove(slot)
        }
        if self.owners[slot] == Owner::None {
            self.channels.push(WOKEN, SLOT_CHANNEL);
            if has_ended && !is_pending {
                self.unowned.move_to(FREE, slot);
            }
        }
    }

    #[inline(always)]
    fn find(&self, key: ConnectionKey) -> Option<Slot> {
        self.buckets.iter(self.bucket_index(key)).find(|&slot| self.connections[slot].key == key)
    }

    /// Fibonacci hashing, which spreads consecutive ports evenly.
    #[inline(always)]
    fn bucket_index(&self, ConnectionKey { port, peer }: ConnectionKey) -> usize {
        let key = port.0.wrapping_add(peer.port.0.wrapping_mul(31)) ^ peer.cid.0 << 16;
        let hash = u64::from(key.wrapping_mul(0x9e37_79b9));
        ((hash * 2 * self.connections.len() as u64) >> 32) as usize
    }

    fn find_listener(&self, port: Port) -> Option<usize> {
        self.listeners.iter().position(|entry| entry.is_some_and(|entry| entry.0 == port))
    }
}
