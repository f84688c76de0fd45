//! The control queue: receive filters, and steering between queue pairs.

use std::collections::{BTreeSet, HashSet};

use virtq::wire::net::{self, CtrlHeader, Mac};
use virtq::wire::{Features, Le16, Le32};

use crate::queue::{Chain, Outcome, Reader};
use crate::rules::{self, Violation, violation};

/// The maximum number of addresses in one table of `MAC_TABLE_SET`.
const MAX_ADDRESSES: u32 = 1024;

/// The state that a reset clears.
#[derive(Debug)]
pub(super) struct Settings {
    pub(super) mac: Mac,
    pub(super) pair_count: u16,
    is_promiscuous: bool,
    is_all_multicast: bool,
    addresses: HashSet<Mac>,
    vlans: BTreeSet<u16>,
    /// For each hash of a flow, the pair that last sent on it.
    flows: [u16; 256],
}

impl Settings {
    pub(super) fn new(mac: Mac) -> Self {
        Self {
            mac,
            pair_count: 1,
            // As in QEMU, for drivers that set no filter.
            is_promiscuous: true,
            is_all_multicast: false,
            addresses: HashSet::new(),
            vlans: BTreeSet::new(),
            flows: [0; 256],
        }
    }

    /// Whether `frame` passes the VLAN and address filters.
    #[inline(always)]
    pub(super) fn accepts(&self, frame: &[u8], features: Features) -> bool {
        if let Some(&[0x81, 0x00, high, low]) = frame.get(12..16)
            && features.contains(net::CTRL_VLAN)
            && !self.vlans.contains(&(u16::from_be_bytes([high, low]) & 0xfff))
        {
            return false;
        }
        self.is_promiscuous
            || frame.first_chunk().map(|&bytes| Mac(bytes)).is_some_and(|destination| {
                [self.mac, Mac([0xff; 6])].contains(&destination)
                    || self.addresses.contains(&destination)
                    || (self.is_all_multicast && destination.is_multicast())
            })
    }

    /// Steers the flow of `frame` to `pair`, on which the driver sent it.
    #[inline(always)]
    pub(super) fn record_flow(&mut self, frame: &[u8], pair: u16) {
        if self.pair_count > 1 {
            self.flows[hash_flow(frame)] = pair;
        }
    }

    /// The enabled pair that receives the flow of `frame`.
    #[inline(always)]
    pub(super) fn find_flow_pair(&self, frame: &[u8]) -> u16 {
        if self.pair_count > 1 { self.flows[hash_flow(frame)] % self.pair_count } else { 0 }
    }

    /// Serves one command from the control queue. `missing_queue` is the first receive or transmit queue
    /// that is not set up.
    pub(super) fn serve_command(
        &mut self,
        chain: &mut Chain<'_>,
        features: Features,
        max_pairs: u16,
        missing_queue: Option<u16>,
    ) -> Result<Outcome, Violation> {
        let writable = chain.writer.remaining();
        let Some(command) = chain.reader.read_value::<CtrlHeader>().filter(|_| writable != 0)
        else {
            let message = "a command lacks its 2 readable bytes, or its writable one";
            return Err(Violation::new(rules::NET_CONTROL, message));
        };
        let CtrlHeader { class, command: number } = command;
        let result = match command.required_feature() {
            None => Ok(false),
            Some(feature) if !features.contains(feature) => Err("its feature was not negotiated"),
            Some(_) => {
                self.execute(command, &mut chain.reader, max_pairs).ok_or("its data is invalid")
            }
        };
        let succeeded = result.unwrap_or_else(|reason| {
            chain.note(violation!(
                rules::NET_CONTROL,
                "command {number} of class {class} is sent, but {reason}",
                number,
                class,
                reason
            ));
            false
        });
        if let Some(queue) = missing_queue.filter(|&queue| queue < 2 * self.pair_count)
            && succeeded
            && command == CtrlHeader::MQ_VQ_PAIRS_SET
        {
            chain.note(violation!(
                rules::NET_PAIRS,
                "VQ_PAIRS_SET enables {pair_count} pairs, and queue {queue} is not set up",
                "set up both queues of each pair before DRIVER_OK",
                pair_count = self.pair_count,
                queue
            ));
        }
        chain.writer.write(&[if succeeded { net::OK } else { net::ERR }]);
        Ok(Outcome::Done)
    }

    /// Whether the command succeeded. `None` means that it is malformed.
    fn execute(
        &mut self,
        command: CtrlHeader,
        data: &mut Reader<'_>,
        max_pairs: u16,
    ) -> Option<bool> {
        let read_flag = |data: &mut Reader<'_>| data.read_value::<u8>().filter(|&value| value < 2);
        let read_u16 = |data: &mut Reader<'_>| data.read_value().map(Le16::get);
        match command {
            CtrlHeader::RX_PROMISC => self.is_promiscuous = read_flag(data)? != 0,
            CtrlHeader::RX_ALLMULTI => self.is_all_multicast = read_flag(data)? != 0,
            CtrlHeader::MAC_ADDR_SET => self.mac = Mac(data.read_value()?),
            CtrlHeader::VLAN_ADD => _ = self.vlans.insert(read_u16(data).filter(|&id| id < 4096)?),
            CtrlHeader::VLAN_DEL => _ = self.vlans.remove(&read_u16(data).filter(|&id| id < 4096)?),
            CtrlHeader::MQ_VQ_PAIRS_SET => {
                self.pair_count = read_u16(data).filter(|pairs| (1..=max_pairs).contains(pairs))?;
            }
            CtrlHeader::MAC_TABLE_SET => {
                let mut addresses = HashSet::new();
                for multicast in [false, true] {
                    let count = data.read_value::<Le32>()?.get();
                    if count > MAX_ADDRESSES {
                        return (u64::from(count) * 6 <= data.remaining()).then_some(false);
                    }
                    for _ in 0..count {
                        let mac = data.read_value().map(Mac);
                        addresses.insert(mac.filter(|mac| mac.is_multicast() == multicast)?);
                    }
                }
                self.addresses = addresses;
            }
            _ => return Some(false),
        }
        Some(true)
    }
}

/// An index into the flow table, which is the same for both directions of a flow. An endpoint is a
/// MAC address, and for TCP or UDP over IPv4 with no options, also an IP address and a port.
fn hash_flow(frame: &[u8]) -> usize {
    const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let has_ports = matches!(frame.get(12..24), Some([8, 0, 0x45, .., 6 | 17]));
    let hash_endpoint = |ranges: [std::ops::Range<usize>; 3]| {
        let fields = ranges.into_iter().take(if has_ports { 3 } else { 1 });
        let bytes = fields.filter_map(|range| frame.get(range)).flatten();
        bytes.fold(0u64, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(MULTIPLIER))
    };
    let [source, destination] =
        [[6..12, 26..30, 34..36], [0..6, 30..34, 36..38]].map(hash_endpoint);
    (source.wrapping_add(destination) >> 56) as usize
}
