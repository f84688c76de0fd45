//! Kicks and interrupts: none lost, and none needless.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::rc::Rc;

use virtq::mem::{AtomicAccess, Barrier, BarrierScope, MemoryAccess, Word};
use virtq::queue::Writable;
use virtq::wire::QueueIndex;
use virtq::{Buffer, Features, Options};
use virtq_emu::Machine;
use virtq_emu::queue::{Capacity, Outcome, Queue};
use virtq_tests::{FakeTransport, ring_features};

use crate::fixture::{RingFixture, features_with};
use crate::mock_driver::{DATA, DEVICE_AREA, MockDriverRing, Part, WRITE};

impl RingFixture<Writable> {
    fn submit(&mut self, count: usize) {
        let requests: Vec<_> = (0..count).map(|_| Writable(self.buffer(8))).collect();
        self.driver.submit_all(&mut requests.into_iter()).unwrap();
    }

    /// How many one-entry requests bring the ring's positions back to where they began.
    fn period(&self) -> usize {
        if self.has(Features::RING_PACKED) { 2 * self.driver.size().entries() } else { 1 << 16 }
    }

    /// Moves `count` requests through the ring, and counts the kicks and interrupts.
    fn cycle(&mut self, mut count: usize) -> (usize, usize) {
        let mut requests: Vec<_> =
            (0..self.driver.free_descriptor_count()).map(|_| Writable(self.buffer(8))).collect();
        let (mut kicks, mut interrupts) = (0, 0);
        while count != 0 {
            let batch = count.min(requests.len());
            self.driver.submit_all(&mut requests.drain(..batch)).unwrap();
            kicks += usize::from(self.driver.prepare_kick().is_some());
            count -= self.serve();
            interrupts += usize::from(self.device.needs_interrupt());
            requests.append(&mut self.reap());
        }
        (kicks, interrupts)
    }
}

#[test]
fn suppression_lasts_up_to_the_wrap_and_a_batch_across_it_notifies_once() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 64);
        fixture.device.disarm();
        fixture.driver.disarm();
        assert_eq!(fixture.cycle(fixture.period() - 2), (0, 0));
        assert!(!fixture.device.arm() && !fixture.driver.arm());
        assert_eq!(fixture.cycle(4), (1, 1));
    }
}

#[test]
fn an_event_in_the_middle_of_a_batch_across_the_wrap_brings_one_kick() {
    for features in features_with(Features::EVENT_IDX) {
        let mut fixture = RingFixture::new(features, 64);
        fixture.cycle(fixture.period() - 3);
        fixture.submit(2);
        fixture.serve();
        assert!(!fixture.device.arm());
        fixture.submit(3);
        assert!(fixture.driver.prepare_kick().is_some());
        fixture.submit(1);
        assert!(fixture.driver.prepare_kick().is_none());
    }
}

#[test]
fn sixteen_requests_bring_one_kick_while_the_event_index_is_unchanged() {
    for features in ring_features() {
        let mut fixture = RingFixture::new(features, 16);
        assert!(!fixture.device.arm());
        let kicks = (0..16).filter(|_| {
            fixture.submit(1);
            fixture.driver.prepare_kick().is_some()
        });
        assert_eq!(kicks.count(), if features.contains(Features::EVENT_IDX) { 1 } else { 16 });
        assert!(fixture.driver.prepare_kick().is_none());
    }
}

#[test]
fn each_sleep_gets_its_interrupt_until_they_are_turned_off() {
    for features in ring_features() {
        for size in [1, 2, 3, 8] {
            let mut fixture = RingFixture::new(features, size);
            for _ in 0..20 {
                assert!(!fixture.driver.arm());
                assert_eq!(fixture.cycle(1).1, 1);
            }
            assert!(!fixture.driver.arm());
            fixture.driver.disarm();
            assert_eq!(fixture.cycle(20).1, 0);
        }
    }
}

thread_local! {
    static SCOPES: RefCell<Vec<BarrierScope>> = const { RefCell::new(Vec::new()) };
    static ACCESSES_LEFT: Cell<usize> = const { Cell::new(0) };
    static OTHER_SIDE: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

/// An accessor that lets the other side run just before a chosen access, and records barriers.
struct InterleavingAccess;

impl InterleavingAccess {
    fn count() {
        match ACCESSES_LEFT.get().checked_sub(1) {
            Some(left) => ACCESSES_LEFT.set(left),
            None => OTHER_SIDE.take().into_iter().for_each(|other_side| other_side()),
        }
    }
}

// SAFETY: every access is `AtomicAccess`'s, and each caller's guarantee is passed on.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl MemoryAccess for InterleavingAccess {
    unsafe fn load<W: Word>(pointer: NonNull<W>) -> W {
        Self::count();
        unsafe { AtomicAccess::load(pointer) }
    }

    unsafe fn store<W: Word>(pointer: NonNull<W>, value: W) {
        Self::count();
        unsafe { AtomicAccess::store(pointer, value) }
    }

    unsafe fn read_bytes(from: NonNull<u8>, to: &mut [u8]) {
        Self::count();
        unsafe { AtomicAccess::read_bytes(from, to) }
    }

    unsafe fn write_bytes(to: NonNull<u8>, from: &[u8]) {
        Self::count();
        unsafe { AtomicAccess::write_bytes(to, from) }
    }

    fn barrier(barrier: Barrier, scope: BarrierScope) {
        SCOPES.with_borrow_mut(|scopes| scopes.push(scope));
        AtomicAccess::barrier(barrier, scope);
    }
}

/// Runs `driver` before each of `device`'s accesses in turn, and after them all. The ring has
/// `offered` requests, and neither side wants notifications.
fn interleave<A, B: 'static>(
    offered: usize,
    device: impl Fn(&mut Queue<InterleavingAccess>) -> A,
    driver: fn(&mut RingFixture<Writable>) -> B,
    check: impl Fn(A, B),
) {
    for features in ring_features() {
        for access_index in 0.. {
            let mut fixture = RingFixture::new(features, 4);
            let mut queue = Queue::with_memory_access(
                fixture.memory(),
                QueueIndex(0),
                &fixture.areas,
                features,
            )
            .unwrap();
            queue.disarm();
            fixture.submit(offered);
            let (fixture, seen) = (Rc::new(RefCell::new(fixture)), Rc::new(Cell::new(None)));
            let shared = (Rc::clone(&fixture), Rc::clone(&seen));
            ACCESSES_LEFT.set(access_index);
            OTHER_SIDE.set(Some(Box::new(move || {
                shared.1.set(Some(driver(&mut shared.0.borrow_mut())))
            })));
            let outcome = device(&mut queue);
            let was_last = OTHER_SIDE.take().map(|other_side| other_side()).is_some();
            check(outcome, seen.take().unwrap());
            if was_last {
                assert!(access_index > 1);
                break;
            }
        }
    }
}

fn complete_with_seven_bytes(queue: &mut Queue<InterleavingAccess>) -> bool {
    let served = queue.serve(4, |chain| {
        chain.writer.write(b"exactly");
        Ok(Outcome::Done)
    });
    assert_ne!(served.unwrap(), 0);
    queue.needs_interrupt()
}

#[test]
fn a_request_that_races_the_devices_arming_is_kicked_or_seen() {
    let publish = |fixture: &mut RingFixture<Writable>| {
        fixture.submit(1);
        fixture.driver.prepare_kick().is_some()
    };
    interleave(0, Queue::arm, publish, |seen, kicked| assert!(seen || kicked));
}

#[test]
fn a_completion_that_races_the_drivers_arming_interrupts_or_is_seen() {
    interleave(
        1,
        complete_with_seven_bytes,
        |fixture| fixture.driver.arm(),
        |raised, seen| assert!(raised || seen),
    );
}

#[test]
fn a_half_written_completion_is_never_seen() {
    let reap = |fixture: &mut RingFixture<Writable>| {
        let reaped = fixture.driver.reap(4, |done| {
            assert_eq!(done.request.0[..done.written.get().unwrap()], *b"exactly");
        });
        reaped.unwrap()
    };
    interleave(4, complete_with_seven_bytes, reap, |_, reaped| assert!(reaped == 0 || reaped == 4));
}

#[test]
fn order_platform_makes_every_barrier_a_dma_barrier() {
    let platform = Machine::new().platform();
    for features in ring_features() {
        for (extra, scope) in
            [(Features::empty(), BarrierScope::Smp), (Features::ORDER_PLATFORM, BarrierScope::Dma)]
        {
            // SAFETY: nothing plays the device.
            let queue = unsafe {
                FakeTransport::create_queue::<_, InterleavingAccess>(
                    platform.clone(),
                    features | extra,
                    Options::new(),
                )
            };
            let (mut queue, _) = queue.unwrap();
            queue.submit(Writable(Buffer::new(&platform, 8).unwrap())).unwrap();
            assert!(queue.prepare_kick().is_some() && !queue.arm());
            let scopes = SCOPES.take();
            assert!(scopes.len() >= 3 && scopes.iter().all(|&used| used == scope), "{scopes:?}");
        }
    }
}

#[test]
fn arm_after_peek_does_not_skip_served_chains_twice() {
    // The offset of the device's event position, and its value after three chains.
    let formats = [(Features::empty(), 4 + 8 * 4, 3_u16), (Features::RING_PACKED, 0, 0x8003)];
    for (format, event_offset, expected) in formats {
        for is_holding in [true, false] {
            let mut ring =
                MockDriverRing::new(Features::VERSION_1 | Features::EVENT_IDX | format, 4);
            if is_holding {
                ring.queue.hold_completions();
            }
            for _ in 0..3 {
                ring.offer(&[Part(DATA, 10, WRITE)]);
            }
            assert_eq!(ring.queue.peek_capacity(30), Ok(Capacity::Sufficient(3)));
            assert_eq!(ring.serve(), Ok(3));
            assert!(!ring.queue.arm_after_peek());
            assert_eq!(ring.get(DEVICE_AREA + event_offset), expected.to_le_bytes());
        }
    }
}
