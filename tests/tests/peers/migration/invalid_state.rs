//! `Queue::restore` on invalid states, and after a violation.

use virtq::wire::{QueueIndex, QueueSize, RingFormat, RingLayout};
use virtq::{DeviceAddress, Features};
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::{CompletionState, Outcome, Queue, QueueState};

const BASE: DeviceAddress = DeviceAddress::new(0x1000);

fn create_memory() -> GuestMemory {
    GuestMemory::new(&[(BASE, 4096)]).unwrap()
}

/// A queue of 8 entries that holds the completions of ids 0 and 1.
fn create_state(format: RingFormat) -> QueueState {
    let size = QueueSize::new(8).unwrap();
    let areas = RingLayout::modern(format, size).to_areas(BASE, size);
    let mut features = Features::VERSION_1;
    features.set(Features::RING_PACKED, format == RingFormat::Packed);
    let state = Queue::new(create_memory(), QueueIndex(0), &areas, features).unwrap().save_state();
    let held = [0, 1].map(|id| CompletionState { id, used_len: 0, entry_count: 1 }).into();
    QueueState { next_available: state.next_available + 2, is_holding: true, held, ..state }
}

/// Restores the state of `source` on a copy of its memory.
fn copy_queue(source: &Queue) -> Queue {
    let mut bytes = [0; 4096];
    source.memory().read(BASE, &mut bytes).unwrap();
    let queue = Queue::restore(create_memory(), &source.save_state()).unwrap();
    queue.memory().write(BASE, &bytes).unwrap();
    queue
}

#[test]
fn each_invalid_field_is_named_in_the_error() {
    use RingFormat::{Packed, Split};
    type Case = (&'static [RingFormat], fn(&mut QueueState), &'static str);
    let both = &[Split, Packed];
    let cases: [Case; _] = [
        (both, |state| state.size = 0, "size is 0"),
        (both, |state| state.size = 0x8001, "size is 32769"),
        (&[Split], |state| state.size = 6, "not a power of two"),
        (both, |state| state.device_area = u64::MAX - 3, "guest memory"),
        (both, |state| state.descriptor_area += 0x808, "not aligned"),
        (both, |state| state.driver_area = state.descriptor_area, "overlaps"),
        (both, |state| state.next_used += 3, "more than size 8 apart"),
        (&[Packed], |state| state.next_available = 0x8008, "next_available 0x8008"),
        (both, |state| state.next_available += 1, "3 entries past next_used, but held covers 2"),
        (&[Split], |state| state.held[1].id = 8, "held[1] has id 8"),
        (&[Split], |state| state.held[0].entry_count = 2, "entry_count 2"),
        (both, |state| state.held[0].entry_count = 0, "entry_count 0"),
        (both, |state| state.held[1].id = 0, "held[1] repeats id 0"),
        (both, |state| state.is_holding = false, "is_holding is false"),
    ];
    for (formats, corrupt_state, expected) in cases {
        for &format in formats {
            let mut state = create_state(format);
            Queue::restore(create_memory(), &state).unwrap();
            corrupt_state(&mut state);
            let message = Queue::restore(create_memory(), &state).unwrap_err().to_string();
            assert!(message.contains(expected), "{format:?}: {message:?} lacks {expected:?}");
        }
    }
}

#[test]
fn an_id_that_was_held_at_the_save_is_still_in_flight() {
    let state = create_state(RingFormat::Split);
    let mut queue = Queue::restore(create_memory(), &state).unwrap();
    // The zeroed third entry of the available ring names head 0.
    queue.memory().write(DeviceAddress::new(state.driver_area + 2), &[3, 0]).unwrap();
    let violation = queue.serve(1, |_| Ok(Outcome::Done)).unwrap_err();
    assert_eq!(violation.rule(), virtq_emu::rules::QUEUE_HEAD_IN_FLIGHT);
    // The invalid chain is still the next one after another restore.
    assert_eq!(copy_queue(&queue).serve(1, |_| Ok(Outcome::Done)), Err(violation));
}

#[test]
fn a_mutated_state_is_refused_or_served_without_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut restored_count = 0;
    for format in [RingFormat::Split, RingFormat::Packed].repeat(if cfg!(miri) { 20 } else { 2000 })
    {
        let mut state = create_state(format);
        let value = random.choice([0, 1, 2, 7, 8, 9, 0x7fff, 0x8000, 0x8007, 0xffff]).unwrap();
        match random.u8(0..7) {
            0 => state.size = value,
            1 => (state.next_used, state.next_available) = (value, value.wrapping_add(2)),
            2 => state.next_available = value,
            3 => state.held[0].id = value,
            4 => state.held[1].entry_count = value,
            5 => state.features ^= random.u64(..),
            _ => (state.unsignalled_count, state.disarmed_index) = (u32::MAX, Some(value)),
        }
        let Ok(mut queue) = Queue::restore(create_memory(), &state) else { continue };
        restored_count += 1;
        // The zeroed ring need not agree with the cursors, so a violation is a valid result.
        let _ = queue.serve(8, |_| Ok(Outcome::Done));
        queue.release_completions(usize::MAX);
        queue.needs_interrupt();
        let state = queue.save_state();
        assert_eq!((state.next_used, state.held), (state.next_available, vec![]));
    }
    assert!(restored_count > 10, "only {restored_count} states were valid");
}

#[test]
fn an_invalid_size_is_not_attributed_to_guest_memory() {
    let state = QueueState { size: 3, ..create_state(RingFormat::Split) };
    let message = Queue::restore(create_memory(), &state).unwrap_err().to_string();
    assert!(message.contains("power of two") && !message.contains("guest memory"), "{message}");
}

#[test]
fn an_id_offered_twice_is_served_after_a_restore_only_if_its_first_use_is_published() {
    for format in [RingFormat::Split, RingFormat::Packed] {
        for is_holding in [false, true] {
            let state = create_state(format);
            let state =
                QueueState { next_available: state.next_used, held: vec![], is_holding, ..state };
            let mut queue = Queue::restore(create_memory(), &state).unwrap();
            // Two requests with id 0, each of one readable byte.
            let flags: u16 = if format == RingFormat::Packed { 0x80 } else { 0 };
            let words = [BASE.get() + 0x800, 1 | u64::from(flags) << 48];
            let descriptors = words.map(u64::to_le_bytes).as_flattened().repeat(2);
            queue.memory().write(BASE, &descriptors).unwrap();
            if format == RingFormat::Split {
                queue.memory().write(DeviceAddress::new(state.driver_area + 2), &[2, 0]).unwrap();
            }
            let violation = queue.serve(8, |_| Ok(Outcome::Done)).unwrap_err();
            assert_eq!(violation.rule(), virtq_emu::rules::QUEUE_HEAD_IN_FLIGHT);

            let saved = queue.save_state();
            assert_eq!(saved.next_used, state.next_used + u16::from(!is_holding));
            let expected = if is_holding { Err(violation) } else { Ok(1) };
            assert_eq!(copy_queue(&queue).serve(8, |_| Ok(Outcome::Done)), expected, "{format:?}");
        }
    }
}
