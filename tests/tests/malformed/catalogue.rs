//! The catalogue of malformed rings, in front of our device side and of `virtio-queue`.

use std::collections::BTreeSet;

use virtq::wire::{DeviceAddress, QueueIndex, RingFormat};
use virtq_emu::guest::malformed::{Fault, Ring, Verdict, catalogue};
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::{Outcome, Queue};

use crate::{FORMATS, RAM};

const SEEDS: u64 = 32;

fn assert_named(ring: &Ring) {
    let memory = GuestMemory::new(&[RAM]).unwrap();
    memory.write(ring.address, &ring.bytes).unwrap();
    let mut served = 0;
    let (verdict, violations) = match Queue::new(memory, QueueIndex(0), &ring.areas, ring.features)
    {
        Err(violation) => (Verdict::RefuseQueue, vec![violation]),
        Ok(mut queue) => match queue.serve(usize::MAX, |chain| {
            assert_eq!((chain.reader.remaining(), chain.writer.remaining() % 512), (16, 1));
            served += 1;
            Ok(Outcome::Done)
        }) {
            Err(violation) => (Verdict::Stop, vec![violation]),
            Ok(_) => (Verdict::Serve, queue.take_notes()),
        },
    };
    let rules: Vec<_> = violations.iter().map(|violation| violation.rule().id).collect();
    let expected = ring.sound_requests + usize::from(verdict == Verdict::Serve);
    assert_eq!(
        (verdict, rules, served),
        (ring.fault.verdict, vec![ring.fault.rule.id], expected),
        "{ring:?}: {violations:?}"
    );
}

#[test]
fn the_emulator_names_the_rule_of_every_fault() {
    for fault in FORMATS.into_iter().flat_map(catalogue) {
        (0..SEEDS).for_each(|seed| assert_named(&fault.ring(RAM, seed).unwrap()));
    }
}

#[test]
fn random_rings_reach_every_fault_and_replay() {
    for format in FORMATS {
        let mut unseen: BTreeSet<_> = catalogue(format).map(|fault| fault.name).collect();
        for seed in 0..300 {
            let ring = Ring::random(format, RAM, seed).unwrap();
            assert!(ring.bytes == Ring::random(format, RAM, seed).unwrap().bytes);
            assert_named(&ring);
            unseen.remove(ring.fault.name);
        }
        assert_eq!(unseen, BTreeSet::new());
    }
}

#[test]
fn unknown_names_and_unfit_memory_are_refused() {
    assert!(Fault::named(RingFormat::Packed, "loop").is_none());
    let fault = Fault::named(RingFormat::Split, "loop").unwrap();
    for (start, len) in [(0, 4096), (8, 1 << 20), (1 << 63, 1 << 20), (!0xfff, 1 << 20)] {
        let error = fault.ring((DeviceAddress::new(start), len), 0).unwrap_err();
        assert!(error.to_string().contains("at least 1 MiB"), "{error}");
    }
}

/// `vm-memory` builds on 64-bit targets only.
#[cfg(target_pointer_width = "64")]
mod peer {
    use virtio_queue::{Queue, QueueOwnedT, QueueT};
    use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

    use super::*;

    /// What a device built on `virtio-queue` learns of the fault.
    fn outcome(ring: &Ring) -> &'static str {
        let to_guest_address = |address: DeviceAddress| GuestAddress(address.get());
        let memory =
            GuestMemoryMmap::<()>::from_ranges(&[(to_guest_address(RAM.0), RAM.1)]).unwrap();
        memory.write_slice(&ring.bytes, to_guest_address(ring.address)).unwrap();

        let mut queue = Queue::new(32768).unwrap();
        queue.set_ready(true);
        let set_up = queue
            .try_set_size(ring.areas.size.get())
            .and(queue.try_set_desc_table_address(to_guest_address(ring.areas.descriptors)))
            .and(queue.try_set_avail_ring_address(to_guest_address(ring.areas.driver)))
            .and(queue.try_set_used_ring_address(to_guest_address(ring.areas.device)));
        if set_up.is_err() || !queue.is_valid(&memory) {
            return "refuses the queue";
        }
        let Ok(mut chains) = queue.iter(&memory) else { return "gives an error" };
        for chain in chains.by_ref().take(ring.sound_requests) {
            assert_eq!(chain.clone().reader(&memory).unwrap().available_bytes(), 16);
            assert_eq!(chain.writer(&memory).unwrap().available_bytes(), 513);
        }
        let Some(chain) = chains.next() else { return "accepts it" };
        if chain.clone().reader(&memory).is_err() || chain.clone().writer(&memory).is_err() {
            return "gives an error";
        }
        match chain.last() {
            Some(descriptor) if !descriptor.has_next() => "accepts it",
            _ => "cuts the chain short",
        }
    }

    #[test]
    fn the_docs_say_what_virtio_queue_does_with_each_fault() {
        let mut names: Vec<_> = FORMATS.into_iter().flat_map(catalogue).map(|f| f.name).collect();
        names.sort_unstable();
        names.dedup();
        let row = |name: &str| {
            let faults = FORMATS.map(|format| Fault::named(format, name));
            let summary = faults.iter().flatten().next().unwrap().summary;
            let [split, packed] =
                faults.map(|fault| fault.map_or(String::new(), |f| format!("`{}`", f.rule.id)));
            let outcomes: BTreeSet<_> = (0..SEEDS)
                .filter_map(|seed| Some(outcome(&faults[0]?.ring(RAM, seed).unwrap())))
                .collect();
            let outcomes = Vec::from_iter(outcomes).join(", or ");
            format!("| `{name}` | {summary} | {split} | {packed} | {outcomes} |\n")
        };
        let table: String = names.into_iter().map(row).collect();
        let page = include_str!("../../../docs/malformed-rings.md");
        assert!(page.contains(&table), "docs/malformed-rings.md should have:\n{table}");
    }
}
