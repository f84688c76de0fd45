//! The writes that the seeded workload does not make.

use std::io::Write;
use std::ops::Range;

use virtq::wire::{QueueAreas, QueueIndex, QueueSize, RingFormat, RingLayout};
use virtq::{DeviceAddress, Features};
use virtq_emu::queue::{Capacity, Outcome, Queue};
use virtq_emu::{Violation, rules};

use super::memory::{BASE, MEMORY_LEN, TrackedMemory};

/// A writable buffer that crosses from the first region into the second.
const BUFFER: Range<u64> = BASE + MEMORY_LEN as u64 / 2 - 10..BASE + MEMORY_LEN as u64 / 2 + 30;

/// A split queue with `BUFFER` available once.
fn create_queue() -> (TrackedMemory, Queue, QueueAreas) {
    let (memory, size) = (TrackedMemory::new(2), QueueSize::new(8).unwrap());
    let areas =
        RingLayout::modern(RingFormat::Split, size).to_areas(DeviceAddress::new(BASE), size);
    let features = Features::VERSION_1 | Features::EVENT_IDX;
    let queue = Queue::new(memory.share(), QueueIndex(0), &areas, features).unwrap();
    let descriptor = u128::from(BUFFER.start) | 40 << 64 | 2 << 96;
    queue.memory().write(areas.descriptors, &descriptor.to_le_bytes()).unwrap();
    queue.memory().write(areas.driver.offset(2), &[1, 0]).unwrap();
    (memory, queue, areas)
}

#[test]
fn a_partial_write_is_dirty_though_the_chain_is_not_completed() {
    let violation = Violation::new(rules::BUFFER_ADDRESS, "rejected by the handler");
    for result in [Ok(Outcome::Later), Err(violation)] {
        let (memory, mut queue, _) = create_queue();
        let (_, dirty) = memory.track(|| {
            queue.serve(1, |chain| {
                chain.writer.write(&[1; 25]);
                result.clone()
            })
        });
        assert_eq!(dirty.changed, Vec::from_iter(BUFFER.take(25)));
        assert_eq!(dirty.unchanged, [0_u64; 0]);
    }
}

#[test]
#[cfg_attr(miri, ignore = "uses a file")]
fn bytes_that_the_kernel_copies_from_a_file_are_dirty() {
    let (memory, mut queue, _) = create_queue();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[1; 33]).unwrap();
    queue.hold_completions();
    let (_, dirty) = memory.track(|| {
        queue.serve(1, |chain| {
            assert_eq!(chain.writer.copy_from_file(&file, 0, 40).unwrap(), 33);
            Ok(Outcome::Done)
        })
    });
    assert_eq!((dirty.changed, dirty.unchanged), (Vec::from_iter(BUFFER.take(33)), vec![]));
}

#[test]
fn direct_writes_to_guest_memory_are_dirty() {
    let (memory, mut queue, _) = create_queue();
    let start = DeviceAddress::new(BUFFER.start);
    let ((), dirty) = memory.track(|| queue.memory().write(start, &[1; 40]).unwrap());
    assert_eq!((dirty.changed, dirty.unchanged), (Vec::from_iter(BUFFER), vec![]));

    let mut buffers = Vec::new();
    let count = queue.serve(1, |chain| {
        buffers.extend(chain.buffers());
        Ok(Outcome::Later)
    });
    assert_eq!(count, Ok(0));
    let ((), dirty) = memory.track(|| {
        for buffer in buffers {
            // SAFETY: the buffer is in guest memory, which only this thread uses.
            unsafe { buffer.cast::<u8>().write_bytes(2, buffer.len()) };
            queue.memory().mark_dirty(buffer);
        }
    });
    assert_eq!((dirty.changed, dirty.unchanged), (Vec::from_iter(BUFFER), vec![]));
}

#[test]
fn the_event_index_of_arm_after_peek_is_dirty() {
    let (memory, mut queue, areas) = create_queue();
    assert_eq!(queue.peek_capacity(41), Ok(Capacity::Pending));
    let (_, dirty) = memory.track(|| queue.arm_after_peek());
    assert_eq!(dirty.changed, [areas.device.offset(4 + 8 * 8).get()]);
}

/// While kicks are suppressed, `serve` moves `avail_event` once every 0x2000 requests.
#[test]
fn a_restored_queue_keeps_moving_its_event_index() {
    let (memory, mut queue, areas) = create_queue();
    queue.disarm();
    let mut state = queue.save_state();
    (state.next_available, state.next_used) = (0x1fff, 0x1fff);
    let mut queue = Queue::restore(memory.share(), &state).unwrap();
    queue.memory().write(areas.driver.offset(2), &0x2000_u16.to_le_bytes()).unwrap();
    let (count, dirty) = memory.track(|| queue.serve(1, |_| Ok(Outcome::Done)));
    assert_eq!(count, Ok(1));
    assert!(dirty.changed.contains(&areas.device.offset(4 + 8 * 8 + 1).get()));
}
