//! What the device does with a ring that breaks the rules.

use virtq::wire::{QueueAreas, QueueIndex, QueueSize};
use virtq::{DeviceAddress, Features};
use virtq_emu::queue::{Outcome, Queue};
use virtq_tests::ring_features;

use crate::fixture::{features_with, split_features};
use crate::mock_driver::{
    self, DATA, DESCRIPTORS, DEVICE_AREA, DRIVER_AREA, END, INDIRECT, MockDriverRing, NEXT, Part,
    TABLE, WRITE,
};
use virtq_tests::heap_use;

const REQUEST: Part = Part(DATA, 16, 0);
const REPLY: Part = Part(DATA + 16, 16, WRITE);

/// After one valid chain, `corrupt` publishes an invalid one. The first completes, the second never
/// reaches the device, and the error names the rule for the format, and persists.
#[track_caller]
fn assert_refused(
    combinations: impl Iterator<Item = Features>,
    rules: [&str; 2],
    corrupt: impl Fn(&mut MockDriverRing),
) {
    for features in combinations {
        assert_refused_with(features, rules, &corrupt);
    }
}

// `serve` is large, and is compiled once for each closure that it is passed, so this is not generic.
#[track_caller]
fn assert_refused_with(
    features: Features,
    [split, packed]: [&str; 2],
    corrupt: &dyn Fn(&mut MockDriverRing),
) {
    let mut ring = MockDriverRing::new(features, 8);
    ring.offer(&[REQUEST]);
    corrupt(&mut ring);
    let mut seen = 0;
    let mut serve = |ring: &mut MockDriverRing| {
        ring.queue.serve(8, |_| {
            seen += 1;
            Ok(Outcome::Done)
        })
    };
    let violation = serve(&mut ring).unwrap_err();
    assert_eq!(violation.rule().id, if ring.packed { packed } else { split }, "{violation}");
    assert_eq!(serve(&mut ring), Err(violation));
    assert_eq!((seen, ring.first_used()), (1, Some((0, 0))));
}

fn with_tables() -> impl Iterator<Item = Features> {
    features_with(Features::INDIRECT_DESC)
}

fn split_with_tables() -> impl Iterator<Item = Features> {
    split_features().filter(|features| features.contains(Features::INDIRECT_DESC))
}

#[test]
fn loops() {
    for back_to in [1, 2] {
        assert_refused(split_features(), ["split.chain-total-len"; 2], |ring| {
            ring.offer(&[REQUEST, REQUEST]);
            ring.put_descriptor(DESCRIPTORS + 32, Part(DATA, 16, NEXT), back_to);
        });
    }
    assert_refused(split_with_tables(), ["split.chain-total-len"; 2], |ring| {
        ring.offer(&[ring.table(TABLE, &[REQUEST, REQUEST])]);
        ring.put_descriptor(TABLE + 16, Part(DATA, 16, NEXT), 0);
    });
}

#[test]
fn packed_chains_that_never_end() {
    let packed = || features_with(Features::RING_PACKED);
    assert_refused(packed(), ["packed.chain-count"; 2], |ring| {
        ring.offer(&[Part(DATA, 16, NEXT); 7]);
    });
    assert_refused(packed(), ["packed.head-last"; 2], |ring| {
        ring.offer(&[Part(DATA, 16, NEXT); 2]);
    });
}

#[test]
fn heads_and_links_out_of_range() {
    let rule = ["split.index-range"; 2];
    for index in [8, 0x100, 0xffff] {
        assert_refused(split_features(), rule, |ring| ring.offer_as(index, &[REQUEST]));
        assert_refused(split_features(), rule, |ring| {
            ring.offer(&[REQUEST]);
            ring.put_descriptor(DESCRIPTORS + 16, Part(DATA, 16, NEXT), index);
        });
    }
    assert_refused(split_with_tables(), rule, |ring| {
        ring.offer(&[ring.table(TABLE, &[REQUEST, Part(DATA, 16, NEXT)])]);
    });
}

#[test]
fn readable_after_writable() {
    let rules = ["split.read-first", "packed.chain-count"];
    assert_refused(ring_features(), rules, |ring| _ = ring.offer(&[REPLY, REQUEST]));
    assert_refused(with_tables(), rules, |ring| {
        _ = ring.offer(&[ring.table(TABLE, &[REPLY, REQUEST])])
    });
    assert_refused(split_with_tables(), rules, |ring| {
        _ = ring.offer(&[REPLY, ring.table(TABLE, &[REQUEST])])
    });
}

#[test]
fn over_four_gibibytes() {
    const LEN: u32 = 1 << 22;
    for features in with_tables() {
        let regions = [(DeviceAddress::new(0), 2 * LEN as usize)];
        let memory = virtq_emu::memory::GuestMemory::new(&regions).unwrap();
        let mut ring = MockDriverRing::in_memory(memory, features, 8);
        let mut parts = [Part(DATA, LEN, 0); 1024];
        ring.offer(&[ring.table(TABLE, &parts)]);
        assert_eq!(ring.serve(), Ok(1));
        parts[1023].1 += 1;
        ring.offer(&[ring.table(TABLE, &parts)]);
        assert_eq!(ring.serve().unwrap_err().rule().id, "split.chain-total-len");
    }
}

#[test]
fn invalid_tables() {
    assert_refused(split_with_tables(), ["split.indirect-nested"; 2], |ring| {
        let inner = ring.table(TABLE + 0x100, &[REPLY]);
        ring.offer(&[ring.table(TABLE, &[REQUEST, inner])]);
    });
    assert_refused(with_tables(), ["split.indirect-next", "packed.indirect"], |ring| {
        ring.offer(&[ring.table(TABLE, &[REQUEST]), REPLY]);
    });
    assert_refused(
        features_with(Features::INDIRECT_DESC | Features::RING_PACKED),
        ["packed.indirect"; 2],
        |ring| {
            ring.offer(&[REQUEST, ring.table(TABLE, &[REPLY])]);
        },
    );
    for len in [0, 24] {
        assert_refused(with_tables(), ["split.indirect-table", "packed.indirect-table"], |ring| {
            ring.table(TABLE, &[REQUEST, REPLY]);
            ring.offer(&[Part(TABLE, len, INDIRECT)]);
        });
    }
    let without = ring_features().filter(|features| !features.contains(Features::INDIRECT_DESC));
    assert_refused(without, ["split.indirect-feature", "packed.indirect"], |ring| {
        ring.offer(&[ring.table(TABLE, &[REQUEST])]);
    });
}

#[test]
fn addresses_outside_memory() {
    let rule = ["buffer.address"; 2];
    for (address, len) in
        [(END, 16), (END - 15, 16), (1 << 32, 16), (u64::MAX - 7, 16), (DATA, 0xffff_fff0)]
    {
        let outside = Part(address, len, 0);
        assert_refused(ring_features(), rule, |ring| _ = ring.offer(&[outside]));
        assert_refused(with_tables(), rule, |ring| {
            _ = ring.offer(&[ring.table(TABLE, &[outside])])
        });
        assert_refused(with_tables(), rule, |ring| _ = ring.offer(&[Part(address, len, INDIRECT)]));
    }
}

#[test]
fn a_writable_buffer_over_the_ring() {
    for area in [DESCRIPTORS, DRIVER_AREA, DEVICE_AREA] {
        for (address, len) in [(area - 15, 16), (area + 3, 1), (area - 0x100, 0x200)] {
            assert_refused(ring_features(), ["buffer.over-ring"; 2], |ring| {
                ring.offer(&[Part(address, len, WRITE)]);
            });
        }
    }
}

#[test]
fn one_head_twice() {
    assert_refused(ring_features(), ["queue.head-in-flight"; 2], |ring| {
        ring.offer_as(0, &[REQUEST])
    });
    for features in ring_features() {
        let mut ring = MockDriverRing::new(features, 8);
        ring.queue.hold_completions();
        ring.offer(&[REQUEST]);
        assert_eq!(ring.serve(), Ok(1));
        ring.offer_as(0, &[REQUEST]);
        assert_eq!(ring.serve().unwrap_err().rule().id, "queue.head-in-flight");
    }
}

#[test]
fn an_available_index_that_jumps_or_goes_back_costs_no_memory() {
    for features in split_features() {
        for index in [10_u16, 0x8000, 0xffff, 0] {
            let mut ring = MockDriverRing::new(features, 8);
            ring.offer(&[REQUEST]);
            assert_eq!(ring.serve(), Ok(1));
            ring.put(DRIVER_AREA + 2, &index.to_le_bytes());
            let before = heap_use().live;
            (0..100)
                .for_each(|_| assert_eq!(ring.serve().unwrap_err().rule().id, "split.avail-idx"));
            assert!(heap_use().live - before < 1024);
        }
    }
}

#[test]
fn invalid_queue_areas() {
    assert_eq!((QueueSize::new(0), QueueSize::new(32_769)), (None, None));
    let (valid, address) = (mock_driver::areas(8), DeviceAddress::new);
    for features in ring_features() {
        let packed = features.contains(Features::RING_PACKED);
        let align = Some(if packed { "packed.align" } else { "split.align" });
        for (areas, rule) in [
            (mock_driver::areas(12), (!packed).then_some("split.size")),
            (QueueAreas { descriptors: address(DESCRIPTORS + 8), ..valid }, align),
            (QueueAreas { driver: address(DRIVER_AREA + 1), ..valid }, align),
            (QueueAreas { driver: address(DRIVER_AREA + 2), ..valid }, align.filter(|_| packed)),
            (QueueAreas { device: address(DEVICE_AREA + 2), ..valid }, align),
            (QueueAreas { driver: address(DESCRIPTORS + 124), ..valid }, Some("queue.memory")),
            (QueueAreas { driver: address(DESCRIPTORS + 128), ..valid }, None),
            (QueueAreas { device: valid.driver, ..valid }, Some("queue.memory")),
            (QueueAreas { descriptors: address(END - 112), ..valid }, Some("queue.memory")),
            (QueueAreas { device: address(u64::MAX - 3), ..valid }, Some("queue.memory")),
        ] {
            let refusal = Queue::new(mock_driver::memory(), QueueIndex(0), &areas, features).err();
            assert_eq!(
                refusal.map(|violation| violation.rule().id),
                rule,
                "{features:?} {areas:?}"
            );
        }
    }
}
