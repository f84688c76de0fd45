//! Moves packets between the virtqueues and the connection table.

use core::mem::{self, offset_of};

use zerocopy::{FromBytes, IntoBytes};

use super::connection::ConnectionKey;
use super::options::VsockOptions;
use super::table::{
    AWAITING_TX, ConnectionTable, Reader, Slot, TX_BUFFER_CHANNEL, WOKEN, output_channel,
};
use crate::device::{Device, Setup};
use crate::dma::PlatformBox;
use crate::drivers::duplex::drain;
use crate::drivers::support::copy;
use crate::queue::{BufferGuard, BufferPoolConfig, Receiver, Transmitter};
use crate::wait::{Shared, SharedState};
use crate::wire::vsock::{Address, Cid, Config, EVENTQ, Event, Header, RXQ, TXQ};
use crate::{Error, RequestError, field};

/// Makes `Transmitter::push` leave its buffer unused.
const NO_PACKET: Error = Error::BadRequest(RequestError::Empty);

pub(super) type Handle = Shared<ConnectionManager>;

pub(super) struct ConnectionManager {
    pub table: PlatformBox<ConnectionTable>,
    rx: Receiver,
    tx: Transmitter,
    events: Receiver,
    /// The number of packets submitted to `tx`, and the number that the device has used.
    submitted_count: u64,
    completed_count: u64,
    /// Whether a caller is waiting for an interrupt.
    is_armed: bool,
    /// A drop timed out waiting for `tx`, which has had no completion since.
    is_stalled: bool,
}

fn read_cid(device: &Device) -> Result<Cid, Error> {
    let field = field!(Config, guest_cid);
    let cid = device.with_config(|config| config.get(field))?;
    Cid::guest(cid.get()).ok_or(Error::BadConfig(field.offset()))
}

/// A `TRANSPORT_RESET` event is released only after `guest_cid` is read again.
#[inline(never)]
fn handle_events(events: &mut Receiver, table: &mut ConnectionTable) -> Result<(), Error> {
    for _ in 0..events.buffer_count() {
        let Some(bytes) = events.peek()? else { break };
        if Event::read_from_bytes(&bytes)
            .is_ok_and(|event| event.id.get() == Event::TRANSPORT_RESET)
        {
            table.handle_transport_reset();
            table.cid = read_cid(events.device())?;
        }
        events.release();
    }
    Ok(())
}

/// Some devices complete a buffer without writing it, which must not repeat its last packet.
#[inline(always)]
fn invalidate_op(packet: &mut BufferGuard<'_>) {
    let op = packet.header_mut().get_mut(offset_of!(Header, op)..).unwrap_or_default();
    let _ = Header::INVALID.write_to_prefix(op);
}

/// For a `Drop`: waits until pending packets are in the transmit queue, unless a waiting caller will
/// send them.
pub(super) fn drain_pending(handle: &Handle) {
    let must_wait = |manager: &mut ConnectionManager| {
        manager.poll().is_ok()
            && manager.table.has_pending()
            && !(manager.is_armed || manager.is_stalled)
    };
    if !drain(handle.device(), || handle.with(must_wait).into()) {
        handle.with(|manager| manager.is_stalled = true);
    }
}

impl ConnectionManager {
    /// Creates the queues, and finishes `setup`.
    #[inline(never)]
    pub fn start(mut setup: Setup, options: &VsockOptions) -> Result<Handle, Error> {
        let cid = read_cid(setup.device())?;
        let pool =
            |count| BufferPoolConfig::new(count, options.packet_len).header(size_of::<Header>());
        let rx = Receiver::new(&mut setup, RXQ, pool(options.buffers.0))?;
        let manager = Self {
            tx: Transmitter::new(&mut setup, TXQ, pool(options.buffers.1))?,
            events: Receiver::new(
                &mut setup,
                EVENTQ,
                BufferPoolConfig::new(4, size_of::<Event>()),
            )?,
            table: ConnectionTable::new(
                setup.device().platform(),
                cid,
                options,
                rx.buffer_count(),
            )?,
            rx,
            submitted_count: 0,
            completed_count: 0,
            is_armed: false,
            is_stalled: false,
        };
        let channel_count = manager.table.listener_channel(options.listeners.into());
        let handle = Shared::new(setup.device(), &[RXQ, TXQ, EVENTQ], channel_count, manager)?;
        setup.finish()?;
        handle.with(|manager| (manager.events.kick(), manager.rx.kick()));
        Ok(handle)
    }

    /// Handles received packets, and sends pending ones.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<(), Error> {
        if !(self.rx.is_idle() && self.events.is_idle()) {
            self.receive(&mut Reader::default())?;
        }
        self.send_pending()
    }

    /// The fast path of `receive`: copies to `reader` while packets are valid data for its connection.
    #[inline(always)]
    fn receive_direct(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        let (cid, connection) = (self.table.cid, &mut self.table.connections[reader.slot]);
        if connection.error.is_none() && connection.credit_requested_at.is_none() {
            let ConnectionKey { port, peer } = connection.key;
            let expected = Header::new(peer, Address { cid, port }, Header::RW);
            let identity = |header: Header| {
                (
                    header.src_cid,
                    header.dst_cid,
                    header.src_port,
                    header.dst_port,
                    header.type_,
                    header.op,
                )
            };
            let mut buffer = mem::take(&mut reader.buffer);
            let result = self.rx.reap_while(
                usize::MAX,
                #[inline(always)]
                |mut packet| {
                    let header = Header::read_from_bytes(packet.header()).unwrap_or_default();
                    let is_handled = !buffer.is_empty()
                        && identity(header) == identity(expected)
                        && connection.handle_data(&header, &packet, &mut buffer).is_ok();
                    is_handled.then(|| invalidate_op(&mut packet)).is_some()
                },
            );
            reader.buffer = buffer;
            result?;
        }
        Ok(())
    }

    /// Handles packets until there are none or `reader` becomes full. It needs no transmit buffer.
    #[inline(never)]
    fn receive(&mut self, reader: &mut Reader<'_>) -> Result<(), Error> {
        let is_reading = !reader.buffer.is_empty();
        for _ in 0..self.rx.buffer_count() {
            let Some(mut packet) = self.rx.peek_raw()? else { break };
            let header = Header::read_from_bytes(packet.header()).unwrap_or_default();
            invalidate_op(&mut packet);
            if header.op.get() == Header::REQUEST {
                // An earlier transport reset must not end the new connection.
                handle_events(&mut self.events, &mut self.table)?;
            }
            self.table.handle_packet(&header, &packet, reader);
            self.rx.release();
            if is_reading && reader.buffer.is_empty() {
                return Ok(());
            }
        }
        // Events come last, so that a transport reset does not discard earlier data.
        handle_events(&mut self.events, &mut self.table)
    }

    /// Sends pending packets, until there are none or every transmit buffer is in flight.
    #[inline]
    pub fn send_pending(&mut self) -> Result<(), Error> {
        if self.needs_tx_completion() { self.process_tx() } else { Ok(()) }
    }

    #[inline]
    fn needs_tx_completion(&self) -> bool {
        self.table.has_pending() || self.table.channels.first(AWAITING_TX).is_some()
    }

    #[inline(never)]
    fn process_tx(&mut self) -> Result<(), Error> {
        // A waiting caller sends what this call cannot, so it needs the next completion's interrupt.
        loop {
            self.reclaim()?;
            if self.is_armed && self.tx.is_full() && self.table.has_pending() && self.tx.arm() {
                self.reclaim()?;
            }
            if self.tx.is_full() || !self.table.has_pending() {
                return Ok(());
            }
            while !self.tx.is_full() && self.table.has_pending() {
                let result = self.tx.push(|packet| {
                    let header = self.table.take_pending(self.submitted_count + 1, packet);
                    let header = header.ok_or(NO_PACKET)?;
                    let _ = header.write_to(packet.header_mut());
                    self.submitted_count += 1;
                    packet.set_len(header.len.get() as usize)
                });
                if result != Err(NO_PACKET) {
                    result?;
                }
            }
        }
    }

    /// Kicks, frees used transmit buffers, and wakes the channels that wait for one.
    fn reclaim(&mut self) -> Result<(), Error> {
        self.tx.reclaim()?;
        // A device reads packets in order, even if it completes them in another.
        let count = self.submitted_count - self.tx.in_flight() as u64;
        if mem::replace(&mut self.completed_count, count) != count {
            self.is_stalled = false;
            while let Some(channel) = self.table.channels.first(AWAITING_TX) {
                self.table.channels.move_to(WOKEN, channel);
            }
        }
        Ok(())
    }

    #[inline]
    pub fn read(&mut self, slot: Slot, data: &mut [u8]) -> Result<Option<usize>, Error> {
        let (capacity, connection) = (data.len(), &mut self.table.connections[slot]);
        let mut buffered_len = 0;
        if connection.rx_buffer.len != 0 {
            buffered_len = connection.rx_buffer.pop(data);
            connection.advance_fwd_cnt(buffered_len);
        }
        let mut reader = Reader { slot, buffer: &mut data[buffered_len..] };
        let mut result = Ok(());
        if !reader.buffer.is_empty() {
            result = self.receive_direct(&mut reader);
        }
        if !reader.buffer.is_empty() && result.is_ok() {
            result = self.receive(&mut reader);
        }
        self.table.schedule(slot);
        let result = result.and_then(|()| self.send_pending());
        // Data takes precedence. A device error persists, so the next call reports it.
        if reader.buffer.len() != capacity || capacity == 0 {
            return Ok(Some(capacity - reader.buffer.len()));
        }
        result?;
        Ok(self.table.connections[slot].is_readable()?.then_some(0))
    }

    /// Polls, and returns the credit of `slot`, or 0 if no transmit buffer is free.
    #[inline(always)]
    pub fn poll_writable(&mut self, slot: Slot) -> Result<usize, Error> {
        self.poll()?;
        if self.tx.is_full() {
            self.process_tx()?;
        }
        let credit = self.table.connections[slot].credit()?;
        if credit == 0 {
            self.table.connections[slot].request_credit();
            self.table.schedule(slot);
            self.send_pending()?;
        } else if self.tx.is_full() {
            self.table.channels.move_to(AWAITING_TX, TX_BUFFER_CHANNEL);
            return Ok(0);
        }
        Ok(credit)
    }

    #[inline]
    pub fn write(&mut self, slot: Slot, mut data: &[u8]) -> Result<Option<usize>, Error> {
        let sent_len = self.send(slot, data.len(), |payload| {
            let len = copy(payload, data);
            data = &data[len..];
            len
        })?;
        if sent_len.is_some() || !mem::take(&mut self.table.connections[slot].is_write_promised) {
            return Ok(sent_len);
        }
        let len = self.table.connections[slot].tx_buffer.push(data);
        self.table.schedule(slot);
        self.send_pending().map(|()| Some(len))
    }

    /// Sends one batch, of up to `max_len` bytes from `fill`.
    #[inline(always)]
    pub fn send(
        &mut self,
        slot: Slot,
        max_len: usize,
        mut fill: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<Option<usize>, Error> {
        let batch_len = self.poll_writable(slot)?.min(max_len);
        let (cid, connection) = (self.table.cid, &mut self.table.connections[slot]);
        let mut remaining = batch_len;
        while remaining != 0 && !self.tx.is_full() {
            let result = self.tx.push(|packet| {
                let capacity = remaining.min(packet.len());
                let len = fill(&mut packet[..capacity]).min(capacity);
                (len != 0).ok_or(NO_PACKET)?;
                let _ = connection.build_data_header(cid, len).write_to(packet.header_mut());
                remaining -= len;
                packet.set_len(len)
            });
            match result {
                Err(NO_PACKET) => break,
                result => result?,
            };
            self.submitted_count += 1;
            connection.flush_sequence = self.submitted_count;
        }
        self.tx.kick()?;
        Ok((batch_len != 0 || max_len == 0).then_some(batch_len - remaining))
    }

    /// Polls, and returns `Some` once the device has used the data, shutdown and `RST` of `slot`.
    /// Until then, each transmit completion wakes its output.
    pub fn poll_flush(&mut self, slot: Slot) -> Result<Option<()>, Error> {
        self.receive(&mut Reader::default())?;
        self.process_tx()?;
        let connection = &self.table.connections[slot];
        if connection.tx_buffer.len != 0 {
            connection.error.map_or(Ok(()), Err)?;
        } else if !(connection.is_pending(Header::SHUTDOWN) || connection.is_pending(Header::RST))
            && connection.flush_sequence <= self.completed_count
        {
            return Ok(Some(()));
        }
        self.table.channels.move_to(AWAITING_TX, output_channel(slot));
        Ok(None)
    }
}

impl SharedState for ConnectionManager {
    fn arm(&mut self) -> bool {
        self.is_armed = true;
        self.rx.arm() | self.events.arm() | (self.needs_tx_completion() && self.tx.arm())
    }

    fn disarm(&mut self) {
        if mem::take(&mut self.is_armed) {
            self.rx.disarm();
            self.tx.disarm();
            self.events.disarm();
        }
    }

    fn take_wakeup(&mut self) -> Option<usize> {
        self.table.channels.first(WOKEN).inspect(|&channel| self.table.channels.remove(channel))
    }
}

impl Drop for ConnectionManager {
    /// A device reset discards whatever the host has not forwarded.
    fn drop(&mut self) {
        let device = self.tx.device().clone();
        if self.table.count_undelivered() != 0 {
            drain(&device, || self.poll().map_or(0, |()| self.table.count_undelivered()));
        }
    }
}
