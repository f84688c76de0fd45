//! Our driver's queue, under a device that writes anything anywhere in the ring.

mod requests;

use std::rc::Rc;

use virtq::dma::Coherence;
use virtq::queue::Completion;
use virtq::wire::QueueAreas;
use virtq::{Error, Features, Options, Queue};
use virtq_emu::fuzz::FuzzInput;
use virtq_tests::FakeTransport;

use self::requests::{ExpectedChain, TestRequest};
use crate::audit::AuditedAccess;
use crate::heap::HeapPlatform;
use crate::ram::Ram;
use crate::ring::{Chain, ChainState, IndexState, IndexTracker, Ring, Side, Used};
use crate::warm_up::get_warm_up_count;

/// Runs one input, which controls the kernel and the device.
pub fn run(input: &[u8]) {
    let input = &mut FuzzInput::new(input);
    let warm_up_count = get_warm_up_count(input.remaining());
    let mut features = input.choose_ring_features();
    features.set(Features::RING_RESET, features.contains(Features::VERSION_1));
    let (size, table_len) = (input.choose(&[4, 1, 2, 3, 5, 8, 7, 16]), input.choose_index(6));
    let options = Options::new().queue_size(size).indirect_entries(table_len as u16);
    let platform = input.read_u8();
    let heap =
        HeapPlatform(if platform & 3 == 3 { Coherence::Bounced } else { Coherence::Coherent });
    HeapPlatform::reset(if platform >= 0xf0 { usize::from(platform & 15) } else { usize::MAX });

    AuditedAccess::allow(&[], &[0..usize::MAX, 0..0]);
    // SAFETY: the device below writes only to the ring, and only between calls.
    match unsafe { FakeTransport::create_queue(heap, features, options) } {
        Ok((queue, areas)) => run_steps(queue, &areas, heap, table_len, warm_up_count, input),
        Err(error) => {
            assert!(
                HeapPlatform::is_exhausted() && matches!(error, Error::OutOfMemory { .. }),
                "{error}"
            );
        }
    }
    HeapPlatform::assert_all_freed();
}

fn run_steps(
    mut queue: Queue<TestRequest, AuditedAccess>,
    areas: &QueueAreas,
    heap: HeapPlatform,
    table_len: usize,
    warm_up_count: u32,
    input: &mut FuzzInput<'_>,
) {
    // SAFETY: it is not used once the queue is closed.
    let ram = unsafe { HeapPlatform::get_last_ring() };
    let features = queue.device().features();
    let mut oracle = Oracle::new(&ram, areas, features, heap, table_len);
    for _ in 0..warm_up_count {
        oracle.submit(&mut queue, 1, &mut FuzzInput::new(&[4]));
        oracle.complete(0, false, &mut FuzzInput::new(&[]));
        oracle.reap(&mut queue, 1);
    }
    while let Some(step) = input.next_u8() {
        let argument = usize::from(step >> 4);
        match step & 15 {
            0..=3 => oracle.submit(&mut queue, argument % 4 + 1, input),
            4..=6 => oracle.complete(argument, false, input),
            7..=9 => oracle.reap(&mut queue, argument),
            10 => oracle.kick(&mut queue),
            11 => oracle.arm(&mut queue, argument & 1 == 0),
            12 => oracle.ring.set_event(Side::Device, oracle.offered, input),
            13 | 14 => oracle.inject_fault(argument, input),
            _ => match queue.reset(|request| oracle.record_returned(&request)) {
                Ok(()) => {
                    oracle.assert_all_returned();
                    oracle = Oracle::new(&ram, areas, features, heap, table_len);
                }
                Err(error) => std::assert_matches!(
                    error,
                    Error::MissingFeatures { features: Features::RING_RESET, .. }
                ),
            },
        }
        assert_eq!(queue.in_flight(), oracle.in_flight.len());
        assert_eq!(
            Rc::strong_count(&oracle.token),
            1 + oracle.in_flight.len(),
            "a request was lost"
        );
    }
    queue.close(|request| oracle.record_returned(&request)).expect("the device confirms a reset");
    oracle.assert_all_returned();
}

/// A request that the driver has offered, and not returned.
struct InflightRequest {
    serial: u32,
    id: u32,
    span: u32,
    entries: u64,
    capacity: u32,
    is_completed: bool,
}

/// The device, and the state from which it predicts the driver's behaviour.
struct Oracle<'a> {
    ring: Ring<'a>,
    heap: HeapPlatform,
    /// The most spans in an indirect table.
    table_len: usize,
    token: Rc<()>,
    serial: u32,
    expected_chains: Vec<ExpectedChain>,
    chain: Chain,
    /// Oldest first.
    in_flight: Vec<InflightRequest>,
    /// Positions: of the next request, of the first with no kick yet, of the device's next
    /// completion, and of the driver's.
    offered: u32,
    kicked: u32,
    completed: u32,
    reaped: u32,
    index_tracker: IndexTracker,
    /// The entry that ends an in-order batch which is partly reaped.
    batch_end: Option<Used>,
    has_injected_fault: bool,
    broken: Option<Error>,
}

impl<'a> Oracle<'a> {
    fn new(
        ram: &'a Ram,
        areas: &QueueAreas,
        features: Features,
        heap: HeapPlatform,
        table_len: usize,
    ) -> Self {
        let ring = Ring::new(ram, areas, features);
        assert!(ring.is_usable(), "{areas:?}");
        // The driver reads nothing back, and writes all but the device's area.
        let to_host_range =
            |from, to| ram.host_range(from, to - from).expect("the ring is in one region");
        let device = &ring.areas[2];
        let descriptors = if ring.packed { ring.areas[0].end } else { ram.start };
        AuditedAccess::allow(
            &[to_host_range(device.start, device.end), to_host_range(ram.start, descriptors)],
            &[to_host_range(ram.start, device.start), to_host_range(device.end, ram.end)],
        );
        let indirect = features.contains(Features::INDIRECT_DESC);
        Self {
            table_len: if indirect { table_len.min(ring.size as usize) } else { 0 },
            ring,
            heap,
            token: Rc::new(()),
            serial: 0,
            expected_chains: Vec::with_capacity(4),
            chain: Chain { buffers: Vec::with_capacity(5), ..Chain::default() },
            in_flight: Vec::with_capacity(16),
            offered: 0,
            kicked: 0,
            completed: 0,
            reaped: 0,
            index_tracker: IndexTracker::default(),
            batch_end: None,
            has_injected_fault: false,
            broken: None,
        }
    }

    fn count_free_descriptors(&self) -> u32 {
        self.ring.size
            - self.in_flight.iter().map(|request| request.entries.count_ones()).sum::<u32>()
    }

    /// A queue breaks only after an injected fault, and then always returns the same error.
    fn check_broken(&mut self, error: Error) {
        assert!(
            self.has_injected_fault && matches!(error, Error::Broken(_)),
            "the queue failed on a conforming device: {error}"
        );
        assert_eq!(*self.broken.get_or_insert(error), error);
    }

    fn submit(
        &mut self,
        queue: &mut Queue<TestRequest, AuditedAccess>,
        count: usize,
        input: &mut FuzzInput<'_>,
    ) {
        self.expected_chains.clear();
        let mut batch = (0..count).map(|_| {
            self.serial += 1;
            let (request, expected) =
                requests::build_request(input, self.heap, self.serial, &self.token);
            self.expected_chains.push(expected);
            request
        });
        let result = queue.submit_all(&mut batch);
        AuditedAccess::assert_read_once(0);
        let rejected =
            result.is_err().then(|| self.expected_chains.pop().expect("a request was rejected"));
        assert!(
            self.broken.is_none() || self.expected_chains.is_empty(),
            "a broken queue took a request"
        );
        for index in 0..self.expected_chains.len() {
            self.check_offered_chain(index);
        }
        if !self.has_injected_fault || !self.expected_chains.is_empty() && !self.ring.packed {
            let has_extra_chain = if self.ring.packed {
                self.ring.read_chain(self.offered, self.count_free_descriptors(), &mut self.chain)
                    != ChainState::Empty
            } else {
                self.ring.index(Side::Driver) != self.offered as u16
            };
            assert!(!has_extra_chain, "the ring does not end at the last request");
        }
        match result {
            Ok(accepted) => assert_eq!((accepted, self.expected_chains.len()), (count, count)),
            Err(rejection) => {
                let expected = rejected.expect("a request was rejected");
                assert_eq!(rejection.request.tag.0, expected.serial);
                let spans = expected.buffers().len();
                let entries = if spans <= self.table_len { 1 } else { spans as u32 };
                match rejection.error {
                    error @ Error::Broken(_) => self.check_broken(error),
                    error => assert!(
                        !expected.is_valid || entries > self.count_free_descriptors(),
                        "a valid request was rejected: {error}"
                    ),
                }
            }
        }
        assert_eq!(queue.free_descriptor_count(), self.count_free_descriptors() as usize);
    }

    /// Checks that the ring's next chain is the expected one, in entries and an id that were free.
    fn check_offered_chain(&mut self, index: usize) {
        let (free_count, expected, chain) =
            (self.count_free_descriptors(), &self.expected_chains[index], &mut self.chain);
        let offer = self.ring.read_chain(self.offered, free_count, chain);
        assert!(expected.is_valid, "an invalid request was accepted");
        assert_eq!((offer, &chain.buffers[..]), (ChainState::Valid, expected.buffers()));
        let (id, packed) = (u32::from(chain.id), self.ring.packed);
        let is_conflict = |other: &InflightRequest| {
            other.id == id || !packed && other.entries & chain.entries != 0
        };
        assert!(
            !self.in_flight.iter().any(is_conflict),
            "an id or descriptor in flight was used again"
        );
        let writable = chain.buffers.iter().filter(|buffer| buffer.writable);
        self.in_flight.push(InflightRequest {
            serial: expected.serial,
            id,
            span: chain.span,
            entries: chain.entries,
            capacity: writable.map(|buffer| buffer.len).sum(),
            is_completed: false,
        });
        self.offered += chain.span;
    }

    /// Completes one request, and in order all those before it. A wrong length is not a fault: real
    /// devices report them.
    fn complete(&mut self, index: usize, has_invalid_id: bool, input: &mut FuzzInput<'_>) {
        let pending_count = self.in_flight.iter().filter(|request| !request.is_completed).count();
        let Some(index) = index.checked_rem(pending_count) else { return };
        let first = if self.ring.in_order { 0 } else { index };
        let (mut span, mut used) = (0, Used { id: 0, len: 0 });
        let in_flight = self.in_flight.iter_mut().filter(|request| !request.is_completed);
        for request in in_flight.take(index + 1).skip(first) {
            request.is_completed = true;
            span += request.span;
            used = Used { id: request.id, len: request.capacity };
        }
        if has_invalid_id {
            used.id = input.perturb(used.id.into()) as u32;
        }
        used.len = input.perturb(used.len.into()) as u32;
        self.ring.complete(self.completed, span, used);
        self.completed += span;
    }

    fn inject_fault(&mut self, selector: usize, input: &mut FuzzInput<'_>) {
        self.has_injected_fault = true;
        let ring = &self.ring;
        match selector % 4 {
            0 => self.complete(selector / 4, true, input),
            1 => {
                let used = Used { id: input.choose_index(ring.size as usize) as u32, len: 0 };
                ring.complete(self.completed, 1, used);
                self.completed += 1;
            }
            2 if !ring.packed => {
                ring.set_index(Side::Device, input.perturb(self.completed.into()) as u16);
            }
            2 => ring.mutate_descriptor(
                ring.descriptor_address(self.reaped + selector as u32 / 4),
                input,
            ),
            _ => {
                let area = &ring.areas[selector / 4 % 3];
                let address = area.start + 2 * u64::from(input.read_u8()) % (area.end - area.start);
                ring.write_u16(address, input.perturb(ring.read_u16(address).into()) as u16);
            }
        }
    }

    /// The used entry that the driver reads next.
    fn next_used(&self) -> Option<Used> {
        self.batch_end
            .or_else(|| self.ring.read_used(self.reaped))
            .filter(|_| self.index_tracker.available_count() != 0)
    }

    fn reap(&mut self, queue: &mut Queue<TestRequest, AuditedAccess>, limit: usize) {
        let in_flight = self.in_flight.len() as u32;
        let index = self.index_tracker.update(&self.ring, Side::Device, self.reaped, in_flight);
        let result = match limit {
            1 => queue.pop().map(|completion| {
                completion.map_or(0, |completion| self.check_completion(completion))
            }),
            _ => queue.reap(limit, |completion| _ = self.check_completion(completion)),
        };
        AuditedAccess::assert_read_once(2 * in_flight + 2);
        match result {
            Ok(count) => {
                assert_eq!(self.broken, None, "a broken queue recovered");
                assert!(count <= limit && count + self.in_flight.len() == in_flight as usize);
                // A fault that follows good completions may wait for the next call.
                if count < limit
                    && (count == 0 || !self.has_injected_fault)
                    && index != IndexState::MovedBack
                {
                    assert_eq!(index, IndexState::Valid, "an invalid index was ignored");
                    assert_eq!(self.next_used(), None, "a used entry was ignored");
                }
            }
            Err(error) => {
                assert_eq!(self.in_flight.len(), in_flight as usize, "an error hid completions");
                self.check_broken(error);
            }
        }
    }

    /// Checks that the ring has a used entry for a completion, and counts it.
    fn check_completion(&mut self, completion: Completion<TestRequest>) -> usize {
        let used = self.next_used().expect("a request was returned with no used entry");
        self.index_tracker.consume();
        let used_index = self.in_flight.iter().position(|request| request.id == used.id);
        let used_index = used_index.expect("an invalid used id was accepted");
        let index = if self.ring.in_order { 0 } else { used_index };
        let request = self.in_flight.remove(index);
        self.batch_end = (index != used_index).then_some(used);
        self.reaped += request.span;
        assert_eq!(completion.request.tag.0, request.serial, "the wrong request was returned");
        let len = if index == used_index { used.len } else { request.capacity };
        assert_eq!(
            completion.written.get().ok(),
            (len <= request.capacity).then_some(len as usize)
        );
        1
    }

    fn kick(&mut self, queue: &mut Queue<TestRequest, AuditedAccess>) {
        let needs_kick = queue.prepare_kick().is_some();
        AuditedAccess::assert_read_once(1);
        let expected = self.ring.needs_notification(Side::Device, self.kicked..self.offered);
        assert_eq!(needs_kick, expected.unwrap_or(needs_kick), "the wrong decision to kick");
        self.kicked = self.offered;
    }

    fn arm(&mut self, queue: &mut Queue<TestRequest, AuditedAccess>, is_armed: bool) {
        let pending = is_armed && queue.arm();
        if !is_armed {
            queue.disarm();
        }
        AuditedAccess::assert_read_once(1);
        if is_armed && !self.has_injected_fault {
            assert_eq!(
                pending,
                self.reaped != self.completed,
                "arm() misreported pending completions"
            );
        }
        if !self.has_injected_fault && !pending {
            let expected = self.ring.needs_notification(Side::Driver, self.reaped..self.reaped + 1);
            assert_eq!(expected, Some(is_armed), "the wrong interrupt suppression");
        }
    }

    fn record_returned(&mut self, request: &TestRequest) {
        let index = self.in_flight.iter().position(|entry| entry.serial == request.tag.0);
        self.in_flight.swap_remove(index.expect("a request was returned twice"));
    }

    fn assert_all_returned(&self) {
        assert!(self.in_flight.is_empty(), "a reset did not return every request");
    }
}
