//! The rules for the driver's reaction to a transport reset and to an unknown socket type.

use std::collections::BTreeSet;

use virtq::wire::vsock::{self, Cid, Header, Port};
use zerocopy::FromBytes;

use crate::devices::Queues;
use crate::devices::receipt::Receipt;
use crate::rules::{self, Violation, violation};

const TYPE_SEQPACKET: u16 = 2;

/// The maximum number of packets of unknown type whose replies are tracked.
const MAX_AWAITED_RESETS: usize = 16;

#[derive(Debug, Default)]
pub(super) struct ProtocolChecker {
    /// The latest `TRANSPORT_RESET` event.
    event: Option<ResetEvent>,
    /// The host's and the guest's port of each connection that a transport reset has ended.
    pub(super) stale_ports: BTreeSet<(Port, Port)>,
    /// The packets of unknown type that the driver has not answered.
    awaited_resets: Vec<(Header, Receipt)>,
    /// The transmit queue has packets that the device has not read, which may be those answers.
    has_unread_packets: bool,
}

#[derive(Debug, Default)]
struct ResetEvent {
    receipt: Receipt,
    /// The event changed the CID, so a packet with the new one was sent after `guest_cid` was read.
    has_new_cid: bool,
    is_cid_read: bool,
    /// The number of unread packets that were sent before the event was published, or before
    /// `guest_cid` was read. It is `None` until they have been counted.
    earlier_packet_count: Option<u64>,
    has_later_packet: bool,
}

impl ProtocolChecker {
    /// The host has reset the transport, and has not yet sent the event.
    pub(super) fn record_transport_reset(&mut self, ports: impl Iterator<Item = (Port, Port)>) {
        self.stale_ports.extend(ports);
        self.event = None;
        self.awaited_resets.clear();
    }

    pub(super) fn record_event(&mut self, has_new_cid: bool) {
        self.event = Some(ResetEvent { has_new_cid, ..ResetEvent::default() });
    }

    pub(super) fn record_cid_read(&mut self) {
        if let Some(event) = self.event.as_mut().filter(|event| !event.is_cid_read) {
            (event.is_cid_read, event.earlier_packet_count) = (true, None);
        }
    }

    /// Records an injected `packet`, if the guest with `cid` must answer it for its type.
    pub(super) fn record_injected(&mut self, packet: &[u8], cid: Cid) {
        if let Ok((header, payload)) = Header::read_from_prefix(packet)
            && !matches!(header.type_.get(), Header::TYPE_STREAM | TYPE_SEQPACKET)
            && header.op.get() != Header::RST
            && header.len.get() as usize <= payload.len()
            && header.addresses().is_some_and(|(_, destination)| destination.cid == cid)
            && self.awaited_resets.len() < MAX_AWAITED_RESETS
        {
            self.awaited_resets.push((header, Receipt::default()));
        }
    }

    /// Call it after the event queue is served, and before the transmit queue is.
    pub(super) fn update_event(&mut self, queues: &mut Queues<'_>) {
        let Some(event) = &mut self.event else { return };
        if !event.is_cid_read || event.receipt == Receipt::Written {
            event.receipt.update(queues.count_chains(vsock::EVENTQ));
        }
        if event.earlier_packet_count.is_none() && event.receipt != Receipt::Written {
            event.earlier_packet_count =
                queues.count_chains(vsock::TXQ).map(|counts| counts.pending);
        }
    }

    /// Call it after the receive queue is served.
    pub(super) fn update_awaited_resets(&mut self, queues: &mut Queues<'_>) {
        for (_, receipt) in &mut self.awaited_resets {
            receipt.update(queues.count_chains(vsock::RXQ));
            self.has_unread_packets =
                queues.count_chains(vsock::TXQ).is_some_and(|counts| counts.pending != 0);
        }
    }

    /// Checks a packet from the guest, whose current CID is `cid`.
    pub(super) fn check_packet(&mut self, header: &Header, cid: Cid) -> Result<(), Violation> {
        let (op, socket_type) = (header.op.get(), header.type_.get());
        let ports = (Port(header.dst_port.get()), Port(header.src_port.get()));
        if op == Header::RST {
            self.awaited_resets.retain(|(sent, _)| {
                (Port(sent.src_port.get()), Port(sent.dst_port.get())) != ports
            });
        }
        self.check_after_event(header, ports, cid)?;
        // The reply to a packet of unknown type may repeat that type.
        if socket_type != Header::TYPE_STREAM && op != Header::RST {
            return Err(violation!(
                rules::VSOCK_TYPE,
                "a packet has type {socket_type}",
                "the type is 1 for a stream, and is little-endian; this device has no other",
                socket_type
            ));
        }
        Ok(())
    }

    fn check_after_event(
        &mut self,
        header: &Header,
        ports: (Port, Port),
        cid: Cid,
    ) -> Result<(), Violation> {
        let Some(event) = self.event.as_mut().filter(|event| event.receipt != Receipt::Written)
        else {
            return Ok(());
        };
        let (op, source) = (header.op.get(), header.src_cid.get());
        let is_current = source == u64::from(cid.0);
        let is_later = event.earlier_packet_count == Some(0) || event.has_new_cid && is_current;
        event.earlier_packet_count =
            event.earlier_packet_count.map(|count| count.saturating_sub(1));
        event.has_later_packet |= is_later;
        if !is_later || !event.is_cid_read {
            Ok(())
        } else if op == Header::RW && self.stale_ports.contains(&ports) {
            Err(violation!(
                rules::VSOCK_TRANSPORT_RESET,
                "data goes from port {guest_port} to {host_port}, on a connection from before TRANSPORT_RESET",
                "shut down every connection on that event; only listeners remain",
                guest_port = ports.1,
                host_port = ports.0
            ))
        } else if op == Header::REQUEST && !is_current {
            Err(violation!(
                rules::VSOCK_TRANSPORT_RESET,
                "a request comes from CID {source} after TRANSPORT_RESET",
                "send from {cid}, the new value of `guest_cid`",
                source,
                cid
            ))
        } else {
            Ok(())
        }
    }

    pub(super) fn list_overdue_responses(&self) -> Vec<Violation> {
        let event = self.event.iter().filter(|event| {
            !event.is_cid_read && (event.receipt == Receipt::Replenished || event.has_later_packet)
        });
        let unread_cid = event.map(|_| {
            violation!(
                rules::VSOCK_TRANSPORT_RESET,
                "`guest_cid` is not read after TRANSPORT_RESET",
                "on that event, read the CID again and shut down every connection"
            )
        });
        let received = self
            .awaited_resets
            .iter()
            .filter(|(_, receipt)| *receipt == Receipt::Replenished && !self.has_unread_packets);
        let missing_resets = received.map(|(header, _)| {
            violation!(
                rules::VSOCK_TYPE,
                "a packet of unknown type {socket_type} is not answered by RST",
                "reply with op 3 (RST), with the source and destination exchanged",
                socket_type = header.type_.get()
            )
        });
        unread_cid.chain(missing_resets).collect()
    }
}
