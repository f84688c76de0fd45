//! Our device's queue, under a driver that writes anything anywhere in guest memory.

mod streams;

use virtq::DeviceAddress;
use virtq::wire::{QueueAreas, QueueSize, RingFormat};
use virtq_emu::fuzz::FuzzInput;
use virtq_emu::queue::{Outcome, Queue};
use virtq_emu::{Violation, rules};

use self::streams::Streams;
use crate::audit::AuditedAccess;
use crate::guest::{self, Guest};
use crate::mock_driver::{ChainLayout, MockDriver};
use crate::ring::{Chain, ChainState, IndexState, IndexTracker, MAX_TABLE_LEN, Ring, Side};
use crate::warm_up::get_warm_up_count;

thread_local! {
    static CONTIGUOUS: Guest = Guest::contiguous();
    static FRAGMENTED: Guest = Guest::fragmented();
}

/// Runs one input, which controls the driver and a device model.
pub fn run(input: &[u8]) {
    run_then(input, |_, _| {});
}

/// As [`run`], and passes the final state to `check`.
pub(crate) fn run_then(input: &[u8], check: impl FnOnce(&Guest, &Oracle<'_>)) {
    let input = &mut FuzzInput::new(input);
    let warm_up_count = get_warm_up_count(input.remaining());
    let guest = if input.read_u8() >= 0xe0 { &FRAGMENTED } else { &CONTIGUOUS };
    guest.with(|guest| check(guest, &run_steps(guest, warm_up_count, input)));
}

fn run_steps<'a>(guest: &'a Guest, warm_up_count: u32, input: &mut FuzzInput<'_>) -> Oracle<'a> {
    guest.clear();
    let features = input.choose_ring_features();
    let mut areas = guest::lay_out_queue(
        RingFormat::from_features(features),
        input.choose(&[4, 1, 2, 3, 5, 8, 7, 16]),
    );
    let setup_fault = input.read_u8();
    let perturb = |input: &mut FuzzInput<'_>, area: DeviceAddress| {
        DeviceAddress::new(input.perturb(area.get()))
    };
    match setup_fault {
        0xfb => {
            areas.size =
                QueueSize::new(1 + input.choose_index(16) as u16).expect("the size is not 0")
        }
        0xfc => areas.descriptors = perturb(input, areas.descriptors),
        0xfd => areas.driver = perturb(input, areas.driver),
        0xfe => areas.device = perturb(input, areas.device),
        0xff => areas.device = perturb(input, areas.driver),
        _ => {}
    }
    let ring = Ring::new(&guest.ram, &areas, features);
    let queue = guest.create_queue(&ring, &areas);
    assert_eq!(queue.is_ok(), ring.is_usable(), "{areas:?}: {queue:?}");
    let mut oracle = Oracle::new(ring, areas, setup_fault >= 0xfb);
    let Ok(mut queue) = queue else { return oracle };
    if oracle.ring.areas.iter().any(|area| area.end > guest::START + guest::LEN as u64) {
        return oracle;
    }

    if warm_up_count != 0 {
        queue.disarm();
    }
    for _ in 0..warm_up_count {
        oracle.offer(&mut FuzzInput::new(&[]));
        oracle.serve(&mut queue, 1, &mut FuzzInput::new(&[]));
    }
    while let Some(step) = input.next_u8().filter(|_| !oracle.is_finished) {
        let argument = usize::from(step >> 4);
        match step & 15 {
            0..=4 => oracle.offer(input),
            5..=7 => oracle.serve(&mut queue, argument, input),
            8..=10 => oracle.inject_fault(argument, input),
            11 => oracle.ring.set_event(Side::Driver, oracle.used, input),
            12 => oracle.interrupt(&mut queue),
            13 => oracle.arm(&mut queue, argument & 1 == 0),
            14 => oracle.release(&mut queue, argument),
            _ => {
                queue.hold_completions();
                oracle.is_holding = true;
            }
        }
    }
    // The driver's chains are legal, but for tables that are longer than a tiny queue.
    let notes = queue.take_notes();
    assert!(notes.is_empty() || oracle.may_note || oracle.has_injected_fault, "{notes:?}");
    oracle
}

/// A chain that has been served, and that the driver has not seen used.
pub(crate) struct ServedChain {
    id: u16,
    span: u32,
    written: u32,
    is_full: bool,
}

/// The driver, and the state from which it predicts the device's behaviour.
pub(crate) struct Oracle<'a> {
    pub ring: Ring<'a>,
    pub areas: QueueAreas,
    pub driver: MockDriver,
    chain: Chain,
    streams: Streams,
    /// In the order in which they must be used.
    pub served: Vec<ServedChain>,
    /// Positions: of the device's next chain, of its next completion, and of the first completion
    /// with no interrupt yet.
    pub taken: u32,
    used: u32,
    signalled: u32,
    index_tracker: IndexTracker,
    is_holding: bool,
    pub has_injected_fault: bool,
    /// The queue may report a violation that does not stop it.
    pub may_note: bool,
    /// The queue has broken, or the reference cannot follow it further.
    pub is_finished: bool,
}

impl<'a> Oracle<'a> {
    fn new(ring: Ring<'a>, areas: QueueAreas, has_injected_fault: bool) -> Self {
        Self {
            driver: MockDriver::new(&ring),
            ring,
            areas,
            chain: Chain { buffers: Vec::with_capacity(8), ..Chain::default() },
            streams: Streams::new(),
            served: Vec::with_capacity(16),
            taken: 0,
            used: 0,
            signalled: 0,
            index_tracker: IndexTracker::default(),
            is_holding: false,
            has_injected_fault,
            may_note: false,
            is_finished: false,
        }
    }

    fn offer(&mut self, input: &mut FuzzInput<'_>) {
        let layout = ChainLayout::new(input, self.ring.features);
        if self.driver.can_offer(&self.ring, &layout) {
            self.driver.offer(&self.ring, &layout);
            self.may_note |= layout.buffers().len() > self.ring.size as usize;
        }
    }

    fn inject_fault(&mut self, selector: usize, input: &mut FuzzInput<'_>) {
        self.has_injected_fault = true;
        let (ring, newest) = (&self.ring, &self.driver.descriptors);
        match selector {
            0..8 if !newest.is_empty() => {
                ring.mutate_descriptor(newest[selector % newest.len()], input)
            }
            8 if !ring.packed => {
                ring.set_index(Side::Driver, input.perturb(self.taken.into()) as u16)
            }
            9 if !ring.packed => {
                let position = self.taken + input.choose_index(4) as u32;
                ring.write_u16(
                    ring.avail_entry_address(position),
                    input.perturb(ring.size.into()) as u16,
                );
            }
            10 => {
                let len = input.perturb(0) as u32;
                newest
                    .iter()
                    .filter(|&&address| ring.read_u32(address + 8) % 16 != 0)
                    .for_each(|address| ring.write_u32(address + 8, len));
            }
            11 => {
                let address =
                    guest::START + u64::from(input.read::<u32>()) % (guest::LEN as u64 - 1);
                ring.write_u16(address, input.perturb(0) as u16);
            }
            _ => ring.mutate_descriptor(ring.descriptor_address(input.read_u8().into()), input),
        }
    }

    /// The entries that the driver can have offered and the device has not taken.
    fn max_available(&self) -> u32 {
        self.ring.size - (self.taken - self.used)
    }

    /// Reads the device's next chain, where it may take `max_entries` entries.
    fn read_next_chain(&mut self, max_entries: u32) -> ChainState {
        if self.index_tracker.available_count() == 0 {
            return ChainState::Empty;
        }
        let ring = &self.ring;
        let offer = ring.read_chain(self.taken, max_entries, &mut self.chain);
        let has_invalid_buffer =
            self.chain.buffers.iter().filter(|buffer| buffer.len != 0).any(|buffer| {
                !ring.ram.contains(buffer.address, buffer.len.into())
                    || buffer.writable && ring.overlaps_areas(buffer.address, buffer.len)
            });
        let is_held = self.served.iter().any(|served| served.id == self.chain.id);
        if offer == ChainState::Valid && (has_invalid_buffer || is_held) {
            ChainState::Invalid
        } else {
            offer
        }
    }

    fn serve(&mut self, queue: &mut Queue<AuditedAccess>, limit: usize, input: &mut FuzzInput<'_>) {
        let max_available = self.max_available();
        let index = self.index_tracker.update(&self.ring, Side::Driver, self.taken, max_available);
        let (mut count, mut has_stopped) = (0, false);
        let result = queue.serve(limit, |chain| {
            let offer = self.read_next_chain(self.max_available());
            self.is_finished = offer == ChainState::Aliased;
            let selector = if self.is_finished { 0xff } else { input.read_u8() };
            if !self.is_finished {
                assert_eq!(offer, ChainState::Valid, "the device model was given {chain:?}");
                // A descriptor is up to three words, or two pieces; an index and a head come first.
                AuditedAccess::assert_read_once(3 * (self.chain.buffers.len() as u32 + 1) + 2);
            }
            has_stopped = selector >= 0xfe;
            match selector {
                0xff => return Ok(Outcome::Later),
                0xfe => {
                    return Err(Violation::new(
                        rules::BLK_REQUEST,
                        "the model rejects the request",
                    ));
                }
                0xfd => {
                    chain.note(Violation::new(rules::BLK_FLUSH, "the model reports the request"));
                    self.may_note = true;
                }
                _ => {}
            }
            let Chain { id, span, ref buffers, .. } = self.chain;
            let (written, is_full) =
                self.streams.access_chain(chain, buffers, self.ring.ram, selector);
            self.served.push(ServedChain { id, span, written, is_full });
            self.index_tracker.consume();
            self.taken += span;
            count += 1;
            Ok(Outcome::Done)
        });
        let loads = AuditedAccess::end_decision().load_count;
        // A loop ends at the device's limit: the longest chain, split at each of three regions.
        assert!(loads <= 3 * 3 * (self.ring.size + MAX_TABLE_LEN), "{loads} loads for no chain");

        let next = if has_stopped || count == limit {
            ChainState::Empty
        } else {
            self.read_next_chain(self.max_available())
        };
        self.is_finished |= next == ChainState::Aliased;
        match result {
            Ok(served) => {
                assert!(served == count && count <= limit);
                let is_drained = matches!(next, ChainState::Empty | ChainState::Aliased);
                assert!(is_drained || index == IndexState::MovedBack, "ignored: {next:?}");
                assert!(
                    index != IndexState::Invalid || has_stopped || count == limit,
                    "an invalid index was ignored"
                );
            }
            Err(violation) => {
                // A chain that was changed after it was offered may have had its id twice.
                let is_duplicate =
                    self.has_injected_fault && violation.rule() == rules::QUEUE_HEAD_IN_FLIGHT;
                let is_invalid = index != IndexState::Valid
                    || matches!(next, ChainState::Invalid | ChainState::Aliased);
                assert!(
                    has_stopped || is_duplicate || self.has_injected_fault && is_invalid,
                    "a valid ring was rejected: {violation}"
                );
                let retried = queue.serve(1, |_| panic!("a broken queue served a chain"));
                assert_eq!(retried, Err(violation));
                self.is_finished = true;
            }
        }
        if !self.is_holding {
            self.check_used(self.served.len());
        }
    }

    fn release(&mut self, queue: &mut Queue<AuditedAccess>, selector: usize) {
        assert_eq!(queue.held_completions().len(), self.served.len());
        if selector & 8 != 0 && !self.ring.in_order {
            queue.held_completions().reverse();
            self.served.reverse();
        }
        queue.release_completions(selector % 8);
        AuditedAccess::assert_read_once(0);
        self.check_used(self.served.len().min(selector % 8));
    }

    /// Checks that the ring shows the next `count` chains as used: each once, with its length.
    fn check_used(&mut self, count: usize) {
        let mut entry = None;
        for ServedChain { id, span, written, is_full } in self.served.drain(..count) {
            let used =
                entry.or_else(|| self.ring.read_used(self.used)).expect("a chain was not used");
            let has_entry = used.id == u32::from(id);
            // In order, one entry can stand for a run of chains that were written in full.
            assert!(if has_entry { used.len == written } else { self.ring.in_order && is_full });
            entry = (!has_entry).then_some(used);
            self.used += span;
            self.driver.free_chain(id);
        }
        assert_eq!(entry, None, "a used entry names no chain");
        if !self.ring.packed && (count != 0 || !self.has_injected_fault) {
            assert_eq!(self.ring.index(Side::Device), self.used as u16);
        }
    }

    fn interrupt(&mut self, queue: &mut Queue<AuditedAccess>) {
        let interrupts = queue.needs_interrupt();
        AuditedAccess::assert_read_once(1);
        let expected = self.ring.needs_notification(Side::Driver, self.signalled..self.used);
        assert_eq!(interrupts, expected.unwrap_or(interrupts), "the wrong decision to interrupt");
        self.signalled = self.used;
    }

    fn arm(&mut self, queue: &mut Queue<AuditedAccess>, is_armed: bool) {
        let pending = is_armed && queue.arm();
        if !is_armed {
            queue.disarm();
        }
        AuditedAccess::assert_read_once(1);
        if is_armed && !self.has_injected_fault {
            assert_eq!(
                pending,
                self.taken != self.driver.position,
                "arm() misreported pending chains"
            );
        }
        let expected = self.ring.needs_notification(Side::Device, self.taken..self.taken + 1);
        assert_eq!(expected, Some(is_armed), "the wrong kick suppression");
    }
}
