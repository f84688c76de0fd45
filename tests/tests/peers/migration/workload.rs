//! A seeded sequence of driver and device operations, run with and without restores.

use std::collections::BTreeSet;

use virtq::Features;
use virtq::wire::{QueueAreas, QueueIndex, RingFormat};
use virtq_emu::queue::{Outcome, Queue};

use super::memory::TrackedMemory;

/// The size of a request's writable buffer, which the driver zeroes.
pub const REPLY_LEN: usize = 24;

pub trait Driver {
    fn areas(&self) -> QueueAreas;

    /// Returns whether the device needs a kick, or `None` if the queue is full.
    fn submit(&mut self, request: [u8; 4]) -> Option<bool>;

    /// Returns a completed request, and the used part of its reply.
    fn pop(&mut self) -> Option<([u8; 4], Vec<u8>)>;
}

/// No byte is 0, so writing it changes every byte. Half of all replies fill their buffer.
fn compute_reply(request: [u8; 4]) -> Vec<u8> {
    let number = u32::from_le_bytes(request) as usize;
    vec![request[0] | 0x80; REPLY_LEN.min(number * 7 % (2 * REPLY_LEN))]
}

/// One observable result of an operation.
#[derive(Debug, PartialEq)]
enum Event {
    Submitted { needs_kick: Option<bool> },
    Completed { request: [u8; 4] },
    Served { count: usize },
    NeedsInterrupt(bool),
    Armed { is_available: bool },
}

/// Asserts that restores change neither the events nor guest memory, and checks the dirty bitmap
/// after each of the device's operations.
pub fn check_migration<D: Driver>(features: Features, new_driver: impl Fn(&TrackedMemory) -> D) {
    println!("{features:?}");
    let [expected, actual] = [false, true].map(|is_restored| {
        let memory = TrackedMemory::new(1);
        let events = run_workload(&memory, new_driver(&memory), features, is_restored);
        (events, memory.to_vec())
    });
    assert_eq!(actual.0, expected.0);
    assert!(actual.1 == expected.1, "guest memory differs after restores");
}

fn run_workload(
    memory: &TrackedMemory,
    mut driver: impl Driver,
    features: Features,
    is_restored: bool,
) -> Vec<Event> {
    const STEP_COUNT: usize = 600;
    let areas = driver.areas();
    let mut queue = Queue::new(memory.share(), QueueIndex(0), &areas, features).unwrap();
    let mut random = fastrand::Rng::with_seed(features.bits());
    let (mut events, mut in_flight) = (Vec::new(), BTreeSet::new());
    let (mut request_count, mut held_restore_count) = (0_u32, 0);
    for step in 0.. {
        if step == STEP_COUNT / 3 {
            queue.hold_completions();
        } else if step >= STEP_COUNT && in_flight.is_empty() {
            break;
        }
        assert!(step < 2 * STEP_COUNT, "requests {in_flight:?} never completed");
        match random.u8(0..11) {
            0..3 if step < STEP_COUNT => {
                let needs_kick = driver.submit(request_count.to_le_bytes());
                if needs_kick.is_some() {
                    in_flight.insert(request_count.to_le_bytes());
                    request_count += 1;
                }
                events.push(Event::Submitted { needs_kick });
            }
            0..5 => {
                while let Some((request, reply)) = driver.pop() {
                    assert!(in_flight.remove(&request), "request {request:?} completed twice");
                    assert_eq!(reply, compute_reply(request));
                    events.push(Event::Completed { request });
                }
            }
            _ => {
                let (event, dirty) =
                    memory.track(|| step_device(&mut queue, features, &mut random));
                assert_in_device_writable_area(&dirty.unchanged, areas, features);
                events.extend(event);
            }
        }
        if is_restored {
            let state = queue.save_state();
            held_restore_count += usize::from(state.held.len() > 1);
            let dirty;
            (queue, dirty) = memory.track(|| Queue::restore(memory.share(), &state).unwrap());
            assert!(dirty.changed.is_empty() && dirty.unchanged.is_empty());
            assert_eq!(queue.save_state(), state);
        }
    }
    assert!(request_count > 3 * u32::from(areas.size.get()), "the ring wrapped too few times");
    assert!(!is_restored || held_restore_count > 10, "{held_restore_count} restores held several");
    events
}

fn step_device(queue: &mut Queue, features: Features, random: &mut fastrand::Rng) -> Option<Event> {
    match random.u8(0..8) {
        0..3 => {
            let count = queue.serve(random.usize(1..4), |chain| {
                let mut request = [0; 4];
                chain.reader.read(&mut request);
                chain.writer.write(&compute_reply(request));
                Ok(Outcome::Done)
            });
            return Some(Event::Served { count: count.unwrap() });
        }
        3..5 => {
            if !features.contains(Features::IN_ORDER) {
                random.shuffle(queue.held_completions());
            }
            queue.release_completions(random.usize(1..4));
        }
        5 => return Some(Event::NeedsInterrupt(queue.needs_interrupt())),
        6 => return Some(Event::Armed { is_available: queue.arm() }),
        _ => queue.disarm(),
    }
    None
}

/// A store to the ring may leave a byte as it was. Nothing else may be dirty without changing.
fn assert_in_device_writable_area(addresses: &[u64], areas: QueueAreas, features: Features) {
    let format = RingFormat::from_features(features);
    let [descriptors_len, _, device_len] = format.area_lens(areas.size);
    let descriptors_len = if format == RingFormat::Packed { descriptors_len } else { 0 };
    let ranges = [(areas.descriptors, descriptors_len), (areas.device, device_len)]
        .map(|(start, len)| start.get()..start.offset(len).get());
    for address in addresses {
        let is_in_ring = ranges.iter().any(|range| range.contains(address));
        assert!(is_in_ring, "the byte at {address:#x} is dirty, but was not written");
    }
}
