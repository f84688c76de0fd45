//! Moves frames between the driver's queues and a link, a batch at a time.

use virtq::mem::PrefetchKind;
use virtq::wire::net::{self, Header, HeaderMrgRxbuf, PartialChecksum};
use virtq::wire::{ByteOrder, Features, Le16, QueueIndex};
use zerocopy::IntoBytes;

use super::control::Settings;
use super::gso::{self, GsoFrame};
use super::link::{FrameQueue, HEADER_LEN, Packet};
use super::rx_capacity::{self, RxCapacityChecker};
use crate::devices::Queues;
use crate::queue::{Capacity, Chain, Outcome};
use crate::rules::{self, Violation, violation};

/// The maximum number of frames that one call moves from a queue, or to the queues.
const BATCH_LEN: usize = 64;

/// The number of bytes prefetched from each buffer. The processor's own prefetcher follows a longer copy.
const PREFETCH_LEN: usize = 256;

/// What a [`NetDevice`](super::NetDevice) has done with frames since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FrameCounts {
    /// Transmitted on the link.
    pub sent: u64,
    /// Those of `sent` whose checksum the driver left to the device.
    pub offloaded: u64,
    /// Those of `sent` whose segmentation the driver left to the device. Each counts once.
    pub segmented: u64,
    /// Delivered to the driver.
    pub received: u64,
    /// Malformed, filtered out, too long for the driver's buffers, handled while the link was down, or
    /// with more than 1024 segments or 512 bytes of headers.
    pub dropped: u64,
}

/// The state that transmission and reception use.
#[derive(Debug)]
pub(super) struct Datapath {
    pub(super) mtu: u16,
    pub(super) is_link_up: bool,
    pub(super) settings: Settings,
    pub(super) rx_capacity: RxCapacityChecker,
    pub(super) counts: FrameCounts,
}

impl Datapath {
    /// Moves a batch of frames from the transmit queue of `pair` to `frames`.
    pub(super) fn transmit(
        &mut self,
        queues: &mut Queues<'_>,
        pair: u16,
        frames: &mut FrameQueue,
    ) -> Result<(), Violation> {
        let (features, mut noted_header) = (queues.features(), None);
        let [_, queue] = net::pair_queues(pair);
        // The next batch too, whose cache misses then overlap the work on this one.
        let count = queues.prefetch_buffers(queue, 2 * BATCH_LEN, PREFETCH_LEN, PrefetchKind::Read);
        // A frame that arrives after the prefetch waits for the next one. A limit of 1 still reports
        // a malformed chain.
        queues.serve_up_to(
            queue,
            count.clamp(1, BATCH_LEN),
            #[inline(always)]
            |chain| self.transmit_chain(chain, features, pair, frames, &mut noted_header),
        )
    }

    #[inline(always)]
    fn transmit_chain(
        &mut self,
        chain: &mut Chain<'_>,
        features: Features,
        pair: u16,
        frames: &mut FrameQueue,
        noted_header: &mut Option<HeaderMrgRxbuf>,
    ) -> Result<Outcome, Violation> {
        // Without the feature the driver cannot know the MTU, and so is not bound by it.
        let mtu = if features.contains(net::MTU) { self.mtu } else { u16::MAX };
        if self.is_link_up && frames.is_full() {
            return Ok(Outcome::Later);
        }
        validate_layout(chain, features, Direction::Transmit)?;
        let frame_len = chain.reader.remaining() - Header::len(features) as u64;
        let copied_len = frame_len.min(net::MAX_GSO_FRAME_LEN as u64) as usize;
        let result = frames.push_with(
            copied_len,
            #[inline(always)]
            |packet| {
                let header = read_packet(chain, features, packet);
                let header =
                    validate_header(chain, features, header, noted_header).map_err(Some)?;
                self.validate_pair(pair).map_err(Some)?;
                if header.gso_type != 0 {
                    return self.accept_gso_frame(chain, header, pair, packet);
                }
                let partial = validate_frame(header, frame_len, mtu).map_err(Some)?;
                packet.set_header(Header::new(partial), Le16::new(1));
                if !self.is_link_up {
                    return Err(None);
                }
                self.settings.record_flow(packet.frame(), pair);
                self.counts.offloaded += u64::from(partial.is_some());
                Ok(())
            },
        );
        match result {
            Ok(()) => self.counts.sent += 1,
            Err(violation) => {
                self.counts.dropped += 1;
                violation.into_iter().for_each(|violation| chain.note(violation));
            }
        }
        Ok(Outcome::Done)
    }

    #[inline(always)]
    fn validate_pair(&self, pair: u16) -> Result<(), Violation> {
        if pair < self.settings.pair_count {
            return Ok(());
        }
        Err(violation!(
            rules::NET_PAIRS,
            "a frame is sent on pair {pair}, which is not enabled",
            "send VQ_PAIRS_SET first",
            pair
        ))
    }

    /// Validates a frame to segment, and gives `packet` its receive header. It stays whole on the link,
    /// since the receiver may accept it so. `Err(None)` drops it with no violation.
    #[cold]
    fn accept_gso_frame(
        &mut self,
        chain: &mut Chain<'_>,
        header: Header,
        pair: u16,
        packet: &mut Packet<'_>,
    ) -> Result<(), Option<Violation>> {
        let frame = GsoFrame::parse(header, packet.frame())?;
        if let Err(violation) = frame.check_pseudo_header(packet.frame()) {
            chain.note(violation);
        }
        if !self.is_link_up || !frame.is_within_limits() {
            return Err(None);
        }
        let hdr_len = Le16::new(frame.headers_len as u16);
        packet.set_header(Header { hdr_len, ..header }, Le16::new(1));
        self.settings.record_flow(packet.frame(), pair);
        self.counts.offloaded += 1;
        self.counts.segmented += 1;
        Ok(())
    }

    /// Delivers a batch of `frames` in order, and stops at one that has to wait for buffers.
    pub(super) fn receive(
        &mut self,
        queues: &mut Queues<'_>,
        frames: &mut FrameQueue,
    ) -> Result<(), Violation> {
        let features = queues.features();
        // A monitor preset decides for each frame whether the queue is ready.
        let can_batch = features.contains(Features::VERSION_1) && !queues.has_filter();
        let batch_end = self.counts.received + BATCH_LEN as u64;
        self.rx_capacity.shortage = None;
        // Dropping a frame completes no chain, and so would not cause another call.
        while self.counts.received < batch_end
            && let Some(packet) = frames.front()
        {
            if !self.accepts(packet.frame(), features) {
                self.counts.dropped += 1;
                frames.pop_front();
                continue;
            }
            let Some(queue) = self.select_queue(packet.frame(), queues) else { break };
            if packet.has_gso() {
                frames.segment_front(features);
            }
            self.rx_capacity.measure_queue(queues, queue, self.mtu)?;
            let limit = frames.len().min((batch_end - self.counts.received) as usize);
            if can_batch && self.deliver_batch(queues, queue, limit, frames)? {
                continue;
            }
            let Some(mut packet) = frames.front() else { break };
            packet.prepare_checksum(features);
            let frame_len = packet.frame().len();
            match deliver_packet(queues, queue, &packet)? {
                Capacity::Sufficient(_) => self.counts.received += 1,
                Capacity::Insufficient => {
                    self.counts.dropped += 1;
                    rx_capacity::report_drop(queues, queue, frame_len, self.mtu)?;
                }
                Capacity::Pending => {
                    self.rx_capacity.record_wait(queues, queue, frame_len, self.mtu);
                    break;
                }
            }
            frames.pop_front();
        }
        Ok(())
    }

    /// Whether the link is up, and `frame` passes the filters.
    #[inline(always)]
    fn accepts(&self, frame: &[u8], features: Features) -> bool {
        self.is_link_up && self.settings.accepts(frame, features)
    }

    /// The first enabled receive queue, starting at the pair of the frame's flow.
    fn select_queue(&self, frame: &[u8], queues: &Queues<'_>) -> Option<QueueIndex> {
        let (first, count) = (self.settings.find_flow_pair(frame), self.settings.pair_count);
        (first..first + count)
            .map(|pair| net::pair_queues(pair % count)[0])
            .find(|&queue| queues.is_enabled(queue))
    }

    /// Delivers up to `limit` frames while each has no GSO, belongs on `queue` and fits in one chain.
    /// Returns whether it delivered any.
    fn deliver_batch(
        &mut self,
        queues: &mut Queues<'_>,
        queue: QueueIndex,
        limit: usize,
        frames: &mut FrameQueue,
    ) -> Result<bool, Violation> {
        let (features, received_before) = (queues.features(), self.counts.received);
        if let Some(packet) = frames.front().filter(|_| limit > 1) {
            let len = packet.bytes.len().min(PREFETCH_LEN);
            queues.prefetch_buffers(queue, limit, len, PrefetchKind::Write);
        }
        queues.serve_up_to(
            queue,
            limit,
            #[inline(always)]
            |chain| {
                let Some(mut packet) = frames.front() else { return Ok(Outcome::Later) };
                if packet.has_gso()
                    || !self.accepts(packet.frame(), features)
                    || net::pair_queues(self.settings.find_flow_pair(packet.frame()))[0] != queue
                    || chain.writer.remaining() < packet.bytes.len() as u64
                {
                    return Ok(Outcome::Later);
                }
                validate_layout(chain, features, Direction::Receive)?;
                packet.prepare_checksum(features);
                chain.writer.write(packet.bytes);
                frames.pop_front();
                self.counts.received += 1;
                Ok(Outcome::Done)
            },
        )?;
        Ok(self.counts.received != received_before)
    }
}

/// Validates a frame that needs no segmentation, and returns its partial checksum.
#[inline(always)]
fn validate_frame(
    header: Header,
    frame_len: u64,
    mtu: u16,
) -> Result<Option<PartialChecksum>, Violation> {
    if !(net::ETH_HLEN as u64..=net::max_frame_len(mtu) as u64).contains(&frame_len) {
        return Err(violation!(
            rules::NET_MTU,
            "a frame has {frame_len} bytes, and the MTU is {mtu}",
            frame_len,
            mtu
        ));
    }
    match header.partial_checksum() {
        Some(partial) if !partial.is_within(frame_len as usize) => Err(violation!(
            rules::NET_TX_CHECKSUM,
            "a frame of {frame_len} bytes has its checksum at {partial:?}",
            frame_len,
            partial
        )),
        partial => Ok(partial),
    }
}

/// Copies a transmit chain to `packet`, and returns the copy's header.
#[inline(always)]
fn read_packet(
    chain: &mut Chain<'_>,
    features: Features,
    packet: &mut Packet<'_>,
) -> HeaderMrgRxbuf {
    if Header::len(features) == HEADER_LEN {
        chain.reader.read(packet.bytes);
    } else {
        packet.set_header(Header::default(), Le16::new(0));
        chain.reader.read(&mut packet.bytes[..size_of::<Header>()]);
        chain.reader.read(&mut packet.bytes[HEADER_LEN..]);
    }
    ByteOrder::from_features(features).convert(packet.header())
}

/// Validates a transmit header, and returns it without the flags that a device must ignore.
///
/// `noted_header` is the batch's last tolerated violation. Repeating it costs nothing, since DPDK
/// leaves `num_buffers` set in every frame that it forwards.
#[inline(always)]
fn validate_header(
    chain: &mut Chain<'_>,
    features: Features,
    header: HeaderMrgRxbuf,
    noted_header: &mut Option<HeaderMrgRxbuf>,
) -> Result<Header, Violation> {
    let HeaderMrgRxbuf { hdr, num_buffers } = header;
    let allowed_flags = if features.contains(net::CSUM) { Header::NEEDS_CSUM } else { 0 };
    if hdr.gso_type != 0
        && gso::find_required_features(hdr.gso_type)
            .is_none_or(|(required, _)| !features.contains(required))
    {
        return Err(describe_invalid_header(header));
    }
    if (hdr.flags & !allowed_flags != 0 || num_buffers.get() != 0)
        && noted_header.replace(header) != Some(header)
    {
        chain.note(describe_invalid_header(header));
    }
    Ok(Header { flags: hdr.flags & allowed_flags, ..hdr })
}

/// Delivers one frame in any header format, to as many chains as it needs and may use.
fn deliver_packet(
    queues: &mut Queues<'_>,
    queue: QueueIndex,
    packet: &Packet<'_>,
) -> Result<Capacity, Violation> {
    let features = queues.features();
    let len = (Header::len(features) + packet.frame().len()) as u64;
    let can_merge = features.contains(net::MRG_RXBUF);
    // A first buffer that is too small for a header is a violation, which `validate_layout` reports.
    let mut capacity = queues.peek_capacity(queue, if can_merge { len } else { 0 })?;
    let Capacity::Sufficient(chain_count) = capacity else { return Ok(capacity) };

    let mut header = packet.header();
    if !packet.has_injected_count {
        header.num_buffers = Le16::new(chain_count as u16);
    }
    let header = ByteOrder::from_features(features).convert(header);
    let mut parts = [&header.as_bytes()[..Header::len(features)], packet.frame()];
    queues.serve_up_to(queue, chain_count, |chain| {
        validate_layout(chain, features, Direction::Receive)?;
        if !can_merge && chain.writer.remaining() < len {
            capacity = Capacity::Insufficient;
            return Ok(Outcome::Later);
        }
        for part in &mut parts {
            *part = &part[chain.writer.write(part)..];
        }
        Ok(Outcome::Done)
    })?;
    Ok(capacity)
}

#[derive(Clone, Copy)]
enum Direction {
    Receive,
    Transmit,
}

/// Checks that `chain` has buffers for `direction` only, and is long enough for a header.
#[inline(always)]
fn validate_layout(
    chain: &mut Chain<'_>,
    features: Features,
    direction: Direction,
) -> Result<(), Violation> {
    let (readable, writable) = (chain.reader.remaining(), chain.writer.remaining());
    let (len, opposite_len, name) = match direction {
        Direction::Receive => (writable, readable, "receive"),
        Direction::Transmit => (readable, writable, "transmit"),
    };
    let header_len = Header::len(features);
    if len < header_len as u64 || opposite_len != 0 {
        return Err(describe_invalid_layout(name, readable, writable, header_len));
    }
    if !features.intersects(Features::VERSION_1 | Features::ANY_LAYOUT) {
        let first_len = chain.buffers().next().map_or(0, |buffer| buffer.len());
        if first_len != header_len {
            chain.note(describe_invalid_framing(name, first_len, header_len));
        }
    }
    Ok(())
}

#[cold]
fn describe_invalid_layout(
    direction: &'static str,
    readable: u64,
    writable: u64,
    header_len: usize,
) -> Violation {
    violation!(
        rules::NET_HEADER,
        "a {direction} buffer has {readable} readable and {writable} writable bytes",
        "it holds a {header_len}-byte header and a frame, with WRITE on even queues and not on odd ones",
        direction,
        readable,
        writable,
        header_len
    )
}

#[cold]
fn describe_invalid_framing(
    direction: &'static str,
    first_len: usize,
    header_len: usize,
) -> Violation {
    violation!(
        rules::NET_FRAMING,
        "a {direction} buffer starts with {first_len} bytes, and the header has {header_len}",
        direction,
        first_len,
        header_len
    )
}

#[cold]
fn describe_invalid_header(header: HeaderMrgRxbuf) -> Violation {
    let (Header { flags, gso_type, .. }, num_buffers) = (header.hdr, header.num_buffers.get());
    violation!(
        rules::NET_TX,
        "a header has flags {flags:#x}, gso_type {gso_type} and num_buffers {num_buffers}",
        "zero each field whose feature was not negotiated; the header has 10 bytes only with neither VERSION_1 nor MRG_RXBUF",
        flags,
        gso_type,
        num_buffers
    )
}
