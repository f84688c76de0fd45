//! The host's side of one connection. Packets are derived from how its state differs from what was last
//! sent, so none is ever queued.

use std::io::{self, ErrorKind};
use std::num::Wrapping;

use virtq::wire::Le32;
use virtq::wire::vsock::{Address, Cid, Header, Port};
use zerocopy::IntoBytes;

use crate::devices::byte_queue::ByteQueue;
use crate::queue::{Reader, Writer};
use crate::rules::{self, Violation, violation};

/// The maximum number of bytes that wait for the guest's credit.
pub(super) const SEND_CAPACITY: usize = 64 << 10;

pub(super) const SHUTDOWN_BOTH: u32 = Header::SHUTDOWN_RCV | Header::SHUTDOWN_SEND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    RequestPending,
    AwaitingResponse,
    ResponsePending,
    Open,
    ResetPending(ErrorKind),
    Closed(ErrorKind),
}

#[derive(Debug, Default)]
pub(super) struct Connection {
    /// The host's port, and the guest's.
    pub(super) ports: (Port, Port),
    /// Its `HostStream` has been dropped.
    pub(super) is_dropped: bool,
    /// It is in the host's send queue.
    pub(super) is_queued: bool,
    state: State,
    /// Shutdown flags: the host's, those of them that were sent, and the guest's.
    shutdown_flags: u32,
    sent_shutdown_flags: u32,
    peer_shutdown_flags: u32,

    from_guest: ByteQueue,
    buf_alloc: u32,
    rx_cnt: Wrapping<u32>,
    last_fwd_cnt: Wrapping<u32>,
    is_credit_update_pending: bool,

    to_guest: ByteQueue,
    peer_buf_alloc: u32,
    tx_cnt: Wrapping<u32>,
    peer_fwd_cnt: Wrapping<u32>,
    has_requested_credit: bool,
}

impl Connection {
    pub(super) fn new_outgoing(ports: (Port, Port), buf_alloc: u32) -> Self {
        Self { ports, buf_alloc, ..Self::default() }
    }

    pub(super) fn new_incoming(ports: (Port, Port), buf_alloc: u32, request: &Header) -> Self {
        let peer_buf_alloc = request.buf_alloc.get();
        Self {
            state: State::ResponsePending,
            peer_buf_alloc,
            ..Self::new_outgoing(ports, buf_alloc)
        }
    }

    fn close_reason(&self) -> Option<ErrorKind> {
        match self.state {
            State::ResetPending(reason) | State::Closed(reason) => Some(reason),
            _ => None,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.close_reason().is_some()
    }

    pub(super) fn close(&mut self, reason: ErrorKind) {
        self.state = State::Closed(self.close_reason().unwrap_or(reason));
    }

    pub(super) fn abort(&mut self, reason: ErrorKind) {
        match self.state {
            State::RequestPending => self.close(reason),
            State::ResetPending(_) | State::Closed(_) => {}
            _ => self.state = State::ResetPending(reason),
        }
    }

    pub(super) fn shutdown(&mut self, flags: u32) {
        self.shutdown_flags |= flags;
        if self.shutdown_flags & Header::SHUTDOWN_RCV != 0 {
            self.from_guest.clear();
        }
    }

    pub(super) fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let has_ended = self.peer_shutdown_flags & Header::SHUTDOWN_SEND
            | self.shutdown_flags & Header::SHUTDOWN_RCV
            != 0;
        if self.from_guest.is_empty() && !has_ended && !bytes.is_empty() {
            return Err(self.close_reason().unwrap_or(ErrorKind::WouldBlock).into());
        }
        Ok(self.from_guest.pop_into(bytes))
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.close_reason().map_or(Ok(()), Err)?;
        if self.shutdown_flags & Header::SHUTDOWN_SEND
            | self.peer_shutdown_flags & Header::SHUTDOWN_RCV
            != 0
        {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let len = bytes.len().min(SEND_CAPACITY - self.to_guest.len());
        self.to_guest.push(&bytes[..len]);
        if len == 0 && !bytes.is_empty() { Err(ErrorKind::WouldBlock.into()) } else { Ok(len) }
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        let reason = self.close_reason().unwrap_or(ErrorKind::WouldBlock);
        if self.to_guest.is_empty() { Ok(()) } else { Err(reason.into()) }
    }

    fn fwd_cnt(&self) -> Wrapping<u32> {
        self.rx_cnt - Wrapping(self.from_guest.len() as u32)
    }

    fn credit(&self) -> u32 {
        self.peer_buf_alloc.saturating_sub((self.tx_cnt - self.peer_fwd_cnt).0)
    }

    /// The shutdown flags to send. The end of the stream comes after its bytes.
    fn due_shutdown_flags(&self) -> u32 {
        if self.to_guest.is_empty() {
            self.shutdown_flags
        } else {
            self.shutdown_flags & Header::SHUTDOWN_RCV
        }
    }

    /// The op of the next packet to send.
    pub(super) fn next_op(&self) -> Option<u16> {
        let unreported = (self.fwd_cnt() - self.last_fwd_cnt).0;
        Some(match self.state {
            State::RequestPending => Header::REQUEST,
            State::ResponsePending => Header::RESPONSE,
            State::ResetPending(_) => Header::RST,
            State::AwaitingResponse | State::Closed(_) => return None,
            _ if self.is_credit_update_pending || unreported > self.buf_alloc / 2 => {
                Header::CREDIT_UPDATE
            }
            _ if self.due_shutdown_flags() != self.sent_shutdown_flags => Header::SHUTDOWN,
            _ if self.to_guest.is_empty() => return None,
            _ if self.credit() != 0 => Header::RW,
            _ if !self.has_requested_credit => Header::CREDIT_REQUEST,
            _ => return None,
        })
    }

    /// Writes the packet that [`next_op`](Self::next_op) returned.
    pub(super) fn write_packet(&mut self, op: u16, cid: Cid, writer: &mut Writer<'_>) {
        let (mut len, mut flags) = (0, 0);
        match op {
            Header::REQUEST => self.state = State::AwaitingResponse,
            Header::RESPONSE => self.state = State::Open,
            Header::RST => self.close(ErrorKind::ConnectionReset),
            Header::CREDIT_UPDATE => self.is_credit_update_pending = false,
            Header::CREDIT_REQUEST => self.has_requested_credit = true,
            Header::SHUTDOWN => {
                (self.sent_shutdown_flags, flags) =
                    (self.due_shutdown_flags(), self.due_shutdown_flags())
            }
            _ => {
                let max_len =
                    (writer.remaining() - size_of::<Header>() as u64).min(self.credit().into());
                len = self.to_guest.len().min(max_len as usize);
                (self.tx_cnt, self.has_requested_credit) =
                    (self.tx_cnt + Wrapping(len as u32), false);
            }
        }
        // After an orderly close the `HostStream` can still read every byte, as a host's socket can.
        let is_orderly = op == Header::RST && self.peer_shutdown_flags == SHUTDOWN_BOTH;
        self.last_fwd_cnt = if is_orderly { self.rx_cnt } else { self.fwd_cnt() };
        let header = Header {
            len: Le32::new(len as u32),
            flags: Le32::new(flags),
            buf_alloc: Le32::new(self.buf_alloc),
            fwd_cnt: Le32::new(self.last_fwd_cnt.0),
            ..Header::new(Address::host(self.ports.0), Address { cid, port: self.ports.1 }, op)
        };
        writer.write(header.as_bytes());
        self.to_guest.pop_to(writer, len);
    }

    /// Handles a packet whose op and length are valid. After a violation the caller aborts.
    pub(super) fn handle_packet(
        &mut self,
        header: &Header,
        reader: &mut Reader<'_>,
    ) -> Result<(), Violation> {
        match (header.op.get(), self.state) {
            (Header::RST, state) => {
                let is_refused = state == State::AwaitingResponse;
                self.close(if is_refused {
                    ErrorKind::ConnectionRefused
                } else {
                    ErrorKind::ConnectionReset
                });
                return Ok(());
            }
            (Header::RESPONSE, State::AwaitingResponse) => self.state = State::Open,
            (Header::RW, State::Open) if self.peer_shutdown_flags & Header::SHUTDOWN_SEND == 0 => {
                self.receive_data(header.len.get(), reader)?
            }
            (Header::SHUTDOWN, State::Open | State::ResponsePending) => {
                self.peer_shutdown_flags |= header.flags.get() & SHUTDOWN_BOTH
            }
            (Header::CREDIT_REQUEST, State::Open | State::ResponsePending) => {
                self.is_credit_update_pending = true
            }
            (Header::CREDIT_UPDATE, State::Open | State::ResponsePending) => {}
            (op, state) => return Err(self.unexpected_op(op, state)),
        }
        if self.peer_shutdown_flags & Header::SHUTDOWN_RCV != 0 {
            self.to_guest.clear();
        }
        if self.peer_shutdown_flags == SHUTDOWN_BOTH {
            self.abort(ErrorKind::BrokenPipe);
        }
        let fwd_cnt = Wrapping(header.fwd_cnt.get());
        if fwd_cnt - self.peer_fwd_cnt > self.tx_cnt - self.peer_fwd_cnt {
            let (previous, tx_cnt) = (self.peer_fwd_cnt, self.tx_cnt);
            return Err(violation!(
                rules::VSOCK_CREDIT,
                "fwd_cnt goes from {previous} to {fwd_cnt}, with {tx_cnt} bytes sent",
                "every packet carries the wrapping count of payload bytes that were read",
                previous,
                fwd_cnt,
                tx_cnt
            ));
        }
        (self.peer_buf_alloc, self.peer_fwd_cnt) = (header.buf_alloc.get(), fwd_cnt);
        Ok(())
    }

    fn receive_data(&mut self, len: u32, reader: &mut Reader<'_>) -> Result<(), Violation> {
        let credit = self.buf_alloc - (self.rx_cnt - self.last_fwd_cnt).0;
        if len > credit {
            return Err(violation!(
                rules::VSOCK_CREDIT,
                "a packet has {len} bytes, and the credit is {credit}",
                "send at most buf_alloc - (bytes sent - fwd_cnt), in wrapping u32",
                len,
                credit
            ));
        }
        self.rx_cnt += len;
        if self.shutdown_flags & Header::SHUTDOWN_RCV == 0 {
            self.from_guest.push_from(reader, len as usize);
        }
        Ok(())
    }

    fn unexpected_op(&self, op: u16, state: State) -> Violation {
        let (host, guest) = self.ports;
        let description = match state {
            State::Open if op == Header::RW => "the guest has shut down",
            State::Open => "is open already",
            _ => "has had no RESPONSE",
        };
        violation!(
            rules::VSOCK_STATE,
            "op {op} is sent from port {guest} to {host}, a connection that {description}",
            "a connection is one REQUEST, one RESPONSE, and then data until a SHUTDOWN",
            op,
            guest,
            host,
            description
        )
    }
}
