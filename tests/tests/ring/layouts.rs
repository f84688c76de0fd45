//! The device serves every layout that the standard allows, however a message is split.

use fastrand::Rng;
use virtq::Features;
use virtq_emu::queue::Outcome;
use virtq_tests::ring_features;

use crate::fixture::{features_with, split_features};
use crate::mock_driver::{
    DATA, DESCRIPTORS, END, INDIRECT, MockDriverRing, NEXT, Part, TABLE, WRITE,
};

const REQUEST: &[u8; 23] = b"which way was this cut?";
const REPLY: &[u8; 19] = b"it does not matter.";

/// Splits the request and the reply buffer into `count` parts, some empty, with gaps between
/// them.
fn split_randomly(rng: &mut Rng, count: usize) -> Vec<Part> {
    let readable = rng.u32(1..count as u32) as usize;
    let (mut parts, mut address) = (Vec::new(), DATA);
    for (part_count, len, flags) in
        [(readable, REQUEST.len(), 0), (count - readable, REPLY.len(), WRITE)]
    {
        let mut ends: Vec<_> =
            (1..part_count).map(|_| rng.u32(..=len as u32)).chain([0, len as u32]).collect();
        ends.sort_unstable();
        for len in ends.windows(2).map(|pair| pair[1] - pair[0]) {
            parts.push(Part(address, len, flags));
            address += u64::from(len) + 1;
        }
    }
    parts
}

/// Serves the chain that was offered, whose buffers are `parts`, and checks each byte.
#[track_caller]
fn assert_served(ring: &mut MockDriverRing, parts: &[Part]) {
    let bytes = |direction| {
        let parts = parts.iter().filter(move |part| part.2 & WRITE == direction);
        parts.flat_map(|&Part(address, len, _)| address..address + u64::from(len))
    };
    bytes(0).zip(REQUEST).for_each(|(address, &byte)| ring.put(address, &[byte]));
    bytes(WRITE).for_each(|address| ring.put(address, &[0]));
    let served = ring.queue.serve(8, |chain| {
        // Uneven reads and writes, so that they start and end inside parts.
        let mut request = [0; 23];
        request.chunks_mut(5).for_each(|chunk| assert_eq!(chain.reader.read(chunk), chunk.len()));
        assert_eq!((&request, chain.reader.read(&mut [0])), (REQUEST, 0), "{parts:x?}");
        REPLY.chunks(7).for_each(|chunk| assert_eq!(chain.writer.write(chunk), chunk.len()));
        assert_eq!(chain.writer.write(b"!"), 0);
        Ok(Outcome::Done)
    });
    assert_eq!(served, Ok(1), "{parts:x?}");
    let read =
        |direction| bytes(direction).map(|address| ring.get::<1>(address)[0]).collect::<Vec<_>>();
    assert_eq!((read(0), read(WRITE)), (REQUEST.to_vec(), REPLY.to_vec()), "{parts:x?}");
}

#[test]
fn chains_of_any_length_split_anywhere() {
    for features in ring_features() {
        let (mut ring, mut rng) =
            (MockDriverRing::new(features, 16), Rng::with_seed(features.bits()));
        for count in (2..=16).cycle().take(45) {
            let parts = split_randomly(&mut rng, count);
            ring.offer(&parts);
            assert_served(&mut ring, &parts);
        }
        assert_eq!(ring.queue.take_notes(), []);
    }
}

#[test]
fn tables_at_any_alignment_with_write_set_on_the_pointer_or_not() {
    for features in features_with(Features::INDIRECT_DESC) {
        let (mut ring, mut rng) =
            (MockDriverRing::new(features, 16), Rng::with_seed(features.bits()));
        for offset in 0..32 {
            let parts = split_randomly(&mut rng, 2 + offset % 15);
            let mut pointer = ring.table(TABLE + offset as u64 / 2, &parts);
            pointer.2 |= if offset % 2 == 0 { WRITE } else { 0 };
            ring.offer(&[pointer]);
            assert_served(&mut ring, &parts);
        }
    }
}

#[test]
fn direct_descriptors_and_then_a_table() {
    for features in split_features().filter(|features| features.contains(Features::INDIRECT_DESC)) {
        let (mut ring, mut rng) =
            (MockDriverRing::new(features, 16), Rng::with_seed(features.bits()));
        for direct in (1..8).cycle().take(28) {
            let parts = split_randomly(&mut rng, 8);
            let pointer = ring.table(TABLE, &parts[direct..]);
            ring.offer(&[&parts[..direct], &[pointer]].concat());
            assert_served(&mut ring, &parts);
        }
        assert_eq!(ring.queue.take_notes(), []);
    }
}

#[test]
fn split_chains_follow_next_in_any_order_and_skip_the_rest() {
    let mut ring = MockDriverRing::new(Features::VERSION_1 | Features::INDIRECT_DESC, 8);
    let parts = split_randomly(&mut Rng::with_seed(1), 5);
    let linked = |index: usize| Part(parts[index].0, parts[index].1, parts[index].2 | NEXT);
    ring.offer_as(6, &[]);
    ring.put_descriptor(DESCRIPTORS + 16 * 6, linked(0), 2);
    ring.put_descriptor(DESCRIPTORS + 16 * 2, Part(TABLE, 16 * 8, INDIRECT), 0xffff);
    ring.put(TABLE, &[0xff; 16 * 8]);
    for (index, part, next) in
        [(0, linked(1), 7), (7, linked(2), 3), (3, linked(3), 5), (5, parts[4], 0xffff)]
    {
        ring.put_descriptor(TABLE + 16 * index, part, next);
    }
    assert_served(&mut ring, &parts);
    assert_eq!(ring.first_used(), Some((6, REPLY.len() as u32)));
}

#[test]
fn packed_ids_may_be_any_sixteen_bits() {
    for features in features_with(Features::RING_PACKED) {
        for id in [3, 4, 0x8000, 0xffff] {
            let (mut ring, parts) =
                (MockDriverRing::new(features, 3), split_randomly(&mut Rng::with_seed(1), 3));
            ring.offer_as(id, &parts);
            assert_served(&mut ring, &parts);
            assert_eq!(ring.first_used(), Some((id, REPLY.len() as u32)));
        }
    }
}

#[test]
fn a_table_longer_than_the_queue_is_served_and_noted_up_to_a_limit() {
    for features in features_with(Features::INDIRECT_DESC) {
        let (mut ring, mut rng) =
            (MockDriverRing::new(features, 4), Rng::with_seed(features.bits()));
        let rule = if ring.packed { "packed.chain-count" } else { "split.chain-count" };
        for (count, notes) in [(4, &[][..]), (5, &[rule]), (1024, &[rule])] {
            let parts = split_randomly(&mut rng, count);
            ring.offer(&[ring.table(TABLE, &parts)]);
            assert_served(&mut ring, &parts);
            assert!(ring.queue.take_notes().iter().map(|note| &note.rule().id).eq(notes));
        }
        ring.offer(&[ring.table(TABLE, &split_randomly(&mut rng, 1025))]);
        assert_eq!(ring.serve().unwrap_err().rule().id, rule);
    }
}

#[test]
fn buffers_may_touch_the_ends_of_memory_and_empty_ones_may_be_anywhere() {
    for features in ring_features() {
        let mut ring = MockDriverRing::new(features, 4);
        let parts =
            [Part(0, 23, 0), Part(u64::MAX, 0, 0), Part(END, 0, WRITE), Part(END - 19, 19, WRITE)];
        ring.offer(&parts);
        assert_served(&mut ring, &parts);
    }
}

/// Only `vm-memory` can map regions that touch in the guest and not in the host.
#[cfg(target_pointer_width = "64")]
#[test]
fn buffers_and_tables_may_cross_regions() {
    use virtq_emu::memory::GuestMemory;
    use vm_memory::{GuestAddress, GuestMemoryMmap};

    const BOUNDARIES: [u64; 3] = [DATA, DATA + 0x1000, DATA + 0x2000];
    for features in ring_features() {
        let mut ranges = vec![(GuestAddress(0), DATA as usize)];
        ranges.extend(BOUNDARIES.map(|boundary| (GuestAddress(boundary), 0x1000)));
        // SAFETY: the mappings are new, and have no other user.
        let memory =
            unsafe { GuestMemory::from_mmap(GuestMemoryMmap::<()>::from_ranges(&ranges).unwrap()) };
        let mut ring = MockDriverRing::in_memory(memory, features, 4);
        for before in 1..19 {
            let parts =
                [Part(BOUNDARIES[0] - before, 23, 0), Part(BOUNDARIES[1] - before, 19, WRITE)];
            if features.contains(Features::INDIRECT_DESC) {
                ring.offer(&[ring.table(BOUNDARIES[2] - before, &parts)]);
            } else {
                ring.offer(&parts);
            }
            assert_served(&mut ring, &parts);
        }
    }
}

#[cfg(target_pointer_width = "64")]
#[test]
fn a_region_with_a_misaligned_mapping_is_reported_as_a_host_fault() {
    use virtq::DeviceAddress;
    use virtq::wire::{QueueIndex, QueueSize, RingFormat, RingLayout};
    use virtq_emu::memory::GuestMemory;
    use virtq_emu::queue::Queue;
    use vm_memory::{GuestAddress, GuestMemoryMmap};

    let mapped = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0x1001), 0x4000)]).unwrap();
    // SAFETY: the mapping is new, and has no other user.
    let memory = unsafe { GuestMemory::from_mmap(mapped) };
    let size = QueueSize::new(4).unwrap();
    let areas =
        RingLayout::modern(RingFormat::Split, size).to_areas(DeviceAddress::new(0x2000), size);
    let violation = Queue::new(memory, QueueIndex(0), &areas, Features::VERSION_1).unwrap_err();
    assert_eq!(violation.rule().id, "queue.memory");
    assert!(violation.to_string().contains("on the host"), "{violation}");
}
