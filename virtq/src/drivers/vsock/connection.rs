//! One connection's state machine and flow control (§5.10.6), independent of queues and tasks.

use core::mem;

use super::fifo::Fifo;
use crate::dma::AnyPlatform;
use crate::drivers::support::copy;
use crate::wire::Le32;
use crate::wire::vsock::{Address, Cid, Header, Port};
use crate::{Error, SocketError};

pub(super) const SHUTDOWN_BOTH: u32 = Header::SHUTDOWN_RCV | Header::SHUTDOWN_SEND;

/// The capacity of `tx_buffer`. `WriteReady` promises only that a write accepts one byte.
const TX_BUFFER_LEN: usize = 64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ConnectionKey {
    pub port: Port,
    pub peer: Address,
}

/// The counters wrap, and have the standard's names.
#[derive(Default)]
pub(super) struct Connection {
    pub key: ConnectionKey,
    /// Why the connection ended, if it has. An orderly close gives `Closed`.
    pub error: Option<SocketError>,
    /// It stays set after the connection ends.
    pub is_established: bool,
    /// Shutdown flags: this side's, those of them that have been sent, and the peer's.
    shutdown: u32,
    sent_shutdown: u32,
    peer_shutdown: u32,
    /// A bit for each control op to send, lowest first. A queue would let the peer exhaust memory.
    pending_ops: u8,

    pub rx_buffer: Fifo,
    buf_alloc: u32,
    rx_cnt: u32,
    fwd_cnt: u32,
    /// `fwd_cnt` as last sent, and how far it may advance before a `CREDIT_UPDATE`.
    last_fwd_cnt: u32,
    credit_update_threshold: u32,

    /// Holds a write that was reported ready, if other connections then took every transmit buffer.
    pub tx_buffer: Fifo,
    pub is_write_promised: bool,
    peer_buf_alloc: u32,
    tx_cnt: u32,
    peer_fwd_cnt: u32,
    /// `peer_fwd_cnt` at the last `CREDIT_REQUEST`, unless data has been sent since.
    pub credit_requested_at: Option<u32>,
    is_awaiting_credit_update: bool,
    /// The transmit sequence number of the last packet that a flush waits for.
    pub flush_sequence: u64,
}

impl Connection {
    /// Allocates the buffers of an unused slot.
    pub fn allocate(&mut self, platform: &AnyPlatform, buf_alloc: u32) -> Result<(), Error> {
        (self.error, self.buf_alloc) = (Some(SocketError::Closed), buf_alloc);
        self.rx_buffer = Fifo::new(platform, buf_alloc as usize)?;
        self.tx_buffer = Fifo::new(platform, TX_BUFFER_LEN)?;
        Ok(())
    }

    /// Reuses the slot, to accept the peer's `request` or to send one.
    pub fn open(&mut self, key: ConnectionKey, request: Option<&Header>) {
        (self.rx_buffer.len, self.tx_buffer.len) = (0, 0);
        *self = Self {
            key,
            is_established: request.is_some(),
            pending_ops: 1 << if request.is_some() { Header::RESPONSE } else { Header::REQUEST },
            rx_buffer: mem::take(&mut self.rx_buffer),
            buf_alloc: self.buf_alloc,
            credit_update_threshold: self.buf_alloc.div_ceil(2),
            tx_buffer: mem::take(&mut self.tx_buffer),
            peer_buf_alloc: request.map_or(0, |request| request.buf_alloc.get()),
            ..Self::default()
        };
    }

    /// Ends the connection, unless it has ended, and queues an `RST` if the peer knows of it.
    pub fn abort(&mut self, error: SocketError) {
        if self.error.is_none() {
            self.pending_ops = u8::from(!self.is_pending(Header::REQUEST)) << Header::RST;
            self.error = Some(error);
        }
    }

    /// Ends the connection and sends nothing more. Received data stays readable.
    pub fn terminate(&mut self, error: SocketError) {
        self.pending_ops = 0;
        self.error.get_or_insert(error);
    }

    pub fn shutdown(&mut self, flags: u32) {
        if flags & Header::SHUTDOWN_RCV != 0 {
            let discarded_len = mem::take(&mut self.rx_buffer.len);
            self.advance_fwd_cnt(discarded_len);
        }
        self.shutdown |= flags;
        if self.is_established && self.shutdown != self.sent_shutdown {
            self.queue_control_packet(Header::SHUTDOWN);
        } else if !self.is_established && self.shutdown == SHUTDOWN_BOTH {
            self.abort(SocketError::Closed);
        }
    }

    /// Advances an orderly close, and returns whether it has finished with all data acknowledged.
    pub fn poll_close(&mut self) -> Result<bool, SocketError> {
        // vhost-device-vsock's `RST` has no `fwd_cnt`, so ask for it first, for as long as it advances.
        // Firecracker does not answer after `SHUTDOWN_SEND`.
        let should_ask =
            self.unacknowledged_len() != 0 && self.shutdown & Header::SHUTDOWN_SEND == 0;
        if should_ask {
            self.request_credit();
        }
        if !(should_ask && self.is_awaiting_credit_update) {
            self.shutdown(SHUTDOWN_BOTH);
        }
        match (self.error, self.unacknowledged_len()) {
            (Some(SocketError::Closed), 0) => Ok(true),
            (Some(SocketError::Closed), len) => Err(SocketError::Unacknowledged { len }),
            (error, _) => error.map_or(Ok(false), Err),
        }
    }

    /// Handles an `RW` packet whose buffer holds `payload`. What fits is copied straight to
    /// `destination`, which is then advanced. `destination` is empty unless `rx_buffer` is.
    #[inline(always)]
    pub fn handle_data(
        &mut self,
        header: &Header,
        payload: &[u8],
        destination: &mut &mut [u8],
    ) -> Result<(), SocketError> {
        let len = header.len.get();
        let is_expected = self.is_established && self.peer_shutdown & Header::SHUTDOWN_SEND == 0;
        let data = payload.get(..len as usize).filter(|_| is_expected);
        let data = data.ok_or(SocketError::BadPacket)?;
        if len > self.buf_alloc - self.rx_cnt.wrapping_sub(self.last_fwd_cnt) {
            return Err(SocketError::CreditOverrun);
        }
        self.update_credit(header)?;
        self.rx_cnt = self.rx_cnt.wrapping_add(len);
        let mut forwarded_len = data.len();
        if self.shutdown & Header::SHUTDOWN_RCV == 0 {
            forwarded_len = copy(destination, data);
            *destination = &mut mem::take(destination)[forwarded_len..];
        }
        if forwarded_len != data.len() {
            self.rx_buffer.push(&data[forwarded_len..]);
        }
        self.advance_fwd_cnt(forwarded_len);
        Ok(())
    }

    /// Handles any other packet. After an error, the caller aborts the connection.
    pub fn handle_control(&mut self, header: &Header) -> Result<(), SocketError> {
        let op = header.op.get();
        match (op, self.is_established) {
            (Header::RST, false) => self.terminate(SocketError::Refused),
            (Header::RST, true) if self.sent_shutdown == SHUTDOWN_BOTH => {
                self.terminate(SocketError::Closed);
            }
            (Header::RST, true) => self.terminate(SocketError::Reset),
            (Header::RESPONSE, false) if !self.is_pending(Header::REQUEST) => {
                self.is_established = true;
                self.shutdown(0);
            }
            (Header::SHUTDOWN, true) => self.peer_shutdown |= header.flags.get() & SHUTDOWN_BOTH,
            // Some peers ask again as soon as they receive no credit, so that reply is deferred.
            (Header::CREDIT_REQUEST, true) if self.rx_buffer.len == self.buf_alloc as usize => {
                self.credit_update_threshold = 1;
            }
            (Header::CREDIT_REQUEST, true) => self.queue_control_packet(Header::CREDIT_UPDATE),
            (Header::CREDIT_UPDATE, _) => self.is_awaiting_credit_update = false,
            (Header::REQUEST | Header::RESPONSE | Header::SHUTDOWN, _) => {
                return Err(SocketError::BadPacket);
            }
            // The credit fields of an unknown op may be meaningless.
            _ => return Ok(()),
        }
        self.update_credit(header)?;
        // vhost-device-vsock never sends `RST` if it still had data to forward at the shutdown.
        if self.peer_shutdown == SHUTDOWN_BOTH || op == Header::CREDIT_UPDATE && self.is_evictable()
        {
            self.abort(SocketError::Closed);
        }
        Ok(())
    }

    #[inline(always)]
    fn update_credit(&mut self, header: &Header) -> Result<(), SocketError> {
        self.peer_buf_alloc = header.buf_alloc.get();
        let advance = header.fwd_cnt.get().wrapping_sub(self.peer_fwd_cnt);
        if advance <= self.tx_cnt.wrapping_sub(self.peer_fwd_cnt) {
            self.peer_fwd_cnt = header.fwd_cnt.get();
        } else if advance.cast_signed() > 0 {
            return Err(SocketError::BadPacket);
        }
        // Otherwise `fwd_cnt` is stale: a host may fill in headers before it queues packets.
        Ok(())
    }

    /// A peer with no credit has filled `rx_buffer`, so reading half of it sends an update.
    #[inline(always)]
    pub fn advance_fwd_cnt(&mut self, len: usize) {
        self.fwd_cnt = self.fwd_cnt.wrapping_add(len as u32);
        if self.fwd_cnt.wrapping_sub(self.last_fwd_cnt) >= self.credit_update_threshold {
            self.credit_update_threshold = self.buf_alloc.div_ceil(2);
            self.queue_control_packet(Header::CREDIT_UPDATE);
        }
    }

    /// Whether there is data or end of file. It fails if the stream was truncated.
    pub fn is_readable(&self) -> Result<bool, SocketError> {
        let eof = self.peer_shutdown & Header::SHUTDOWN_SEND | self.shutdown & Header::SHUTDOWN_RCV;
        if self.rx_buffer.len != 0 || eof != 0 {
            Ok(true)
        } else {
            self.error.map_or(Ok(false), Err)
        }
    }

    /// The number of bytes that may be written now. It fails if none ever may.
    #[inline]
    pub fn credit(&self) -> Result<usize, SocketError> {
        self.error.map_or(Ok(()), Err)?;
        if self.shutdown & Header::SHUTDOWN_SEND | self.peer_shutdown & Header::SHUTDOWN_RCV != 0 {
            return Err(SocketError::Closed);
        }
        Ok(if self.is_established { self.peer_free() } else { 0 })
    }

    /// The peer may shrink `buf_alloc` below what it holds.
    #[inline]
    fn peer_free(&self) -> usize {
        self.peer_buf_alloc.saturating_sub(self.tx_cnt.wrapping_sub(self.peer_fwd_cnt)) as usize
    }

    /// The number of written bytes that the peer's `fwd_cnt` does not cover.
    pub fn unacknowledged_len(&self) -> u32 {
        self.tx_cnt.wrapping_sub(self.peer_fwd_cnt).saturating_add(self.tx_buffer.len as u32)
    }

    /// Whether an `RST` now would lose neither data nor the end of file.
    pub fn is_evictable(&self) -> bool {
        self.error.is_some()
            || self.sent_shutdown == SHUTDOWN_BOTH && self.unacknowledged_len() == 0
    }

    /// Queues one `CREDIT_REQUEST` for each value of `peer_fwd_cnt`.
    pub fn request_credit(&mut self) {
        let fwd_cnt = self.peer_fwd_cnt;
        if self.is_established && self.credit_requested_at.replace(fwd_cnt) != Some(fwd_cnt) {
            self.is_awaiting_credit_update = true;
            self.queue_control_packet(Header::CREDIT_REQUEST);
        }
    }

    /// The op of the next packet that [`take_pending`](Self::take_pending) can build.
    #[inline]
    pub fn next_op(&self) -> Option<u16> {
        let mut ops = self.pending_ops;
        if self.tx_buffer.len != 0 && self.error.is_none() {
            // End of file follows the data.
            ops = ops & !(1 << Header::SHUTDOWN) | u8::from(self.peer_free() != 0) << Header::RW;
        }
        ops.lowest_one().map(|op| op as u16)
    }

    /// Builds the next pending packet, with any data in `payload`.
    pub fn take_pending(&mut self, cid: Cid, payload: &mut [u8]) -> Option<Header> {
        let (op, mut flags) = (self.next_op()?, 0);
        self.pending_ops &= !(1 << op);
        if op == Header::RW {
            let max_len = payload.len().min(self.peer_free());
            let len = self.tx_buffer.pop(&mut payload[..max_len]);
            return Some(self.build_data_header(cid, len));
        }
        if op == Header::SHUTDOWN {
            // Firecracker discards unforwarded data 2 s after a first shutdown that has both flags.
            let is_split = self.sent_shutdown == 0 && self.unacknowledged_len() != 0;
            let is_split = is_split && self.shutdown == SHUTDOWN_BOTH;
            flags = if is_split { Header::SHUTDOWN_SEND } else { self.shutdown };
            self.sent_shutdown = flags;
            self.pending_ops &= if flags == SHUTDOWN_BOTH { 0 } else { !0 };
            self.shutdown(0);
        }
        Some(Header { flags: Le32::new(flags), ..self.build_header(cid, op) })
    }

    /// Counts `len` bytes, which are within the credit, as sent.
    #[inline(always)]
    pub fn build_data_header(&mut self, cid: Cid, len: usize) -> Header {
        self.tx_cnt = self.tx_cnt.wrapping_add(len as u32);
        (self.credit_requested_at, self.is_write_promised) = (None, false);
        Header { len: Le32::new(len as u32), ..self.build_header(cid, Header::RW) }
    }

    #[inline(always)]
    fn build_header(&mut self, cid: Cid, op: u16) -> Header {
        self.last_fwd_cnt = self.fwd_cnt;
        let header = Header::new(Address { cid, port: self.key.port }, self.key.peer, op);
        Header { buf_alloc: Le32::new(self.buf_alloc), fwd_cnt: Le32::new(self.fwd_cnt), ..header }
    }

    pub fn is_pending(&self, op: u16) -> bool {
        self.pending_ops & 1 << op != 0
    }

    /// Linux forgets a connection at a full shutdown, and would answer a later packet with `RST`.
    fn queue_control_packet(&mut self, op: u16) {
        if self.error.is_none() && self.sent_shutdown != SHUTDOWN_BOTH {
            self.pending_ops |= 1 << op;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An integration test would need 4 GiB of traffic.
    #[test]
    fn credit_survives_counter_wraparound() {
        let start = u32::MAX - 3;
        let header = |len, forwarded_len| Header {
            len: Le32::new(len),
            buf_alloc: Le32::new(10),
            fwd_cnt: Le32::new(start.wrapping_add(forwarded_len)),
            ..Header::default()
        };
        let mut connection = Connection { buf_alloc: 10, ..Connection::default() };
        connection.open(ConnectionKey::default(), Some(&header(0, 0)));
        connection.take_pending(Cid(3), &mut []);
        [connection.rx_cnt, connection.fwd_cnt, connection.last_fwd_cnt] = [start; 3];
        [connection.tx_cnt, connection.peer_fwd_cnt] = [start; 2];
        let receive = |connection: &mut Connection, len| {
            connection.handle_data(&header(len, 5), &[0; 6], &mut &mut [0; 6][..])
        };

        connection.build_data_header(Cid(3), 7);
        assert_eq!(connection.credit(), Ok(3));
        assert_eq!(receive(&mut connection, 6).and(connection.credit()), Ok(8));
        assert_eq!(connection.update_credit(&header(0, 2)).and(connection.credit()), Ok(8));
        assert_eq!(connection.update_credit(&header(0, 8)), Err(SocketError::BadPacket));
        assert_eq!(receive(&mut connection, 5), Err(SocketError::CreditOverrun));
        let update = connection.take_pending(Cid(3), &mut []).unwrap();
        assert_eq!((update.op.get(), update.fwd_cnt.get()), (Header::CREDIT_UPDATE, 2));
        assert_eq!(receive(&mut connection, 5), Ok(()));
    }
}
