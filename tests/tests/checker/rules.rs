//! For every rule, a minimal driver violates that rule and no other.

use std::collections::BTreeSet;

use virtq::transport::Registers;
use virtq::wire::{Features, RingFormat, Status, Width, mmio};
use virtq_emu::BlkDevice;
use virtq_emu::faults::Quirk;
use virtq_emu::guest::Threading;
use virtq_emu::guest::malformed::{Verdict, catalogue};
use virtq_emu::rules::{self, Rule};
use virtq_emu::{Interface, Model, Personality, Violation};

use virtq_tests::raw_driver::blk::*;

const IN_ORDER: Features = SPLIT.union(Features::IN_ORDER).union(Features::INDIRECT_DESC);

fn mmio() -> Model {
    Model::new(Interface::Mmio)
}

fn apply_violation(driver: RawBlkDriver, violate: impl FnOnce(&RawBlkDriver)) -> RawBlkDriver {
    violate(&driver);
    driver
}

/// Whether the violation stops the device.
const FATAL: bool = true;
const NONFATAL: bool = false;

type Case = (&'static Rule, bool, fn() -> RawBlkDriver);

#[rustfmt::skip]
const HANDSHAKE: &[Case] = &[
    (rules::INIT_ORDER, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio()), |driver| driver.write_mmio(mmio::STATUS, 2))),
    (rules::INIT_ORDER, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio()), |driver| driver.write_features(SPLIT))),
    (rules::INIT_ORDER, FATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| driver.write_mmio(mmio::STATUS, 7))),
    (rules::INIT_ORDER, FATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| driver.enable_queue_at(&RawBlkDriver::areas()))),
    (rules::INIT_FEATURES_OK, NONFATAL, || apply_violation(RawBlkDriver::negotiated(SPLIT), |driver| driver.write_features(PACKED))),
    (rules::INIT_FEATURES_OK, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| {
        driver.write_features(SPLIT);
        driver.write_mmio(mmio::STATUS, 11);
        driver.start_at(&RawBlkDriver::areas());
    })),
    (rules::INIT_CONFIG_EARLY, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| driver.write_mmio(mmio::CONFIG, 1))),
    (rules::INIT_NO_EARLY_KICK, NONFATAL, || apply_violation(RawBlkDriver::negotiated(SPLIT), |driver| {
        driver.enable_queue_at(&RawBlkDriver::areas());
        driver.kick();
    })),
    (rules::STATUS_NO_CLEAR, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio()), |driver| {
        driver.write_mmio(mmio::STATUS, 1);
        driver.write_mmio(mmio::STATUS, 2);
    })),
    (rules::STATUS_NO_CLEAR, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio()), |driver| {
        driver.write_mmio(mmio::STATUS, 0x81);
        driver.write_mmio(mmio::STATUS, 0x83);
    })),
    (rules::RESET_DONE, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio().personality(Quirk::SlowReset)), |driver| {
        driver.acknowledge();
        driver.acknowledge();
    })),
    (rules::LEGACY_INIT, NONFATAL, || apply_violation(RawBlkDriver::probed(Model::new(Interface::LegacyMmio)), |driver| {
        driver.acknowledge();
        driver.write_mmio(mmio::STATUS, 11);
    })),
    (rules::FEAT_SUBSET, NONFATAL, || RawBlkDriver::negotiated(SPLIT | Features::bit(20))),
    (rules::FEAT_DEPENDENCY, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio().with(Features::bit(18) | Features::bit(19))), |driver| {
        driver.negotiate(SPLIT | Features::bit(19));
    })),
    (rules::FEAT_VERSION_1, NONFATAL, || RawBlkDriver::negotiated(Features::empty())),
    (rules::QUEUE_EXISTS, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| driver.write_mmio(mmio::QUEUE_NOTIFY, 1))),
    (rules::QUEUE_EXISTS, NONFATAL, || apply_violation(RawBlkDriver::negotiated(SPLIT), |driver| {
        driver.write_mmio(mmio::STATUS, 15);
        driver.kick();
    })),
    (rules::PACKED_SIZE, FATAL, || apply_violation(RawBlkDriver::negotiated(PACKED), |driver| driver.write_mmio(mmio::QUEUE_READY, 1))),
    (rules::QRESET_REGISTER, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| driver.write_mmio(mmio::QUEUE_RESET, 1))),
    (rules::QRESET_VERIFY, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT | Features::RING_RESET), |driver| {
        driver.write_mmio(mmio::QUEUE_RESET, 1);
        driver.enable_queue_at(&RawBlkDriver::areas());
    })),
];

#[rustfmt::skip]
const REGISTERS: &[Case] = &[
    (rules::MMIO_PROBE, NONFATAL, || apply_violation(RawBlkDriver::attached(mmio(), Threading::Stepped), RawBlkDriver::acknowledge)),
    (rules::MMIO_WIDTH, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| driver.registers.write(mmio::STATUS, Width::Byte, 3))),
    (rules::CONFIG_WIDTH, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| _ = driver.registers.read(mmio::CONFIG, Width::Byte))),
    (rules::CONFIG_WIDTH, NONFATAL, || apply_violation(RawBlkDriver::probed(mmio().with(Features::bit(4))), |driver| _ = driver.read_mmio(mmio::CONFIG + 16))),
    (rules::CONFIG_OPTIONAL, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| _ = driver.read_mmio(mmio::CONFIG + 8))),
    (rules::MMIO_DIRECTION, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| _ = driver.read_mmio(mmio::QUEUE_SEL))),
    (rules::MMIO_DIRECTION, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| driver.write_mmio(mmio::QUEUE_PFN, 1))),
    (rules::MMIO_FEATURE_SEL, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| _ = driver.read_mmio(mmio::DEVICE_FEATURES))),
    (rules::MMIO_FEATURE_SEL, NONFATAL, || apply_violation(RawBlkDriver::acknowledged(), |driver| driver.write_mmio(mmio::DRIVER_FEATURES, 0))),
    (rules::MMIO_READY_LOCK, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| driver.write_mmio(mmio::QUEUE_NUM, 4))),
    (rules::MMIO_READY_LOCK, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.write_mmio(mmio::QUEUE_READY, 0);
        driver.write_mmio(mmio::QUEUE_NUM, 4);
    })),
    (rules::MMIO_IRQ_ACK, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| driver.write_mmio(mmio::INTERRUPT_ACK, 1))),
    (rules::MMIO_IRQ_ACK, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.read_mmio(mmio::INTERRUPT_STATUS);
        driver.write_mmio(mmio::INTERRUPT_ACK, !0);
    })),
    (rules::MMIO_IRQ_UNACKNOWLEDGED, NONFATAL, || apply_violation(block_request(0, 0, 513), |driver| {
        driver.settle();
        driver.read_mmio(mmio::INTERRUPT_STATUS);
        driver.kick();
    })),
    (rules::MMIO_V1_QUEUE, FATAL, || apply_violation(RawBlkDriver::probed(Model::new(Interface::LegacyMmio)), |driver| {
        driver.acknowledge();
        driver.write_mmio(mmio::QUEUE_NUM, 8);
        driver.write_mmio(mmio::QUEUE_PFN, 1);
    })),
    (rules::NOTIFY_DATA, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| driver.write_mmio(mmio::QUEUE_NOTIFY, 1 << 16))),
];

#[rustfmt::skip]
const RING: &[Case] = &[
    (rules::QUEUE_KICK, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), RawBlkDriver::publish_read)),
    (rules::QUEUE_KICK, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| driver.publish_packed_read(0, 0, AVAIL))),
    (rules::CLEANUP_EXPOSED, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.publish_read();
        driver.kick();
        driver.write_descriptor(DESCRIPTORS, 1, DATA, 1025, [WRITE, 0]);
    })),
    // After the device has read the chain, and before it has completed it.
    (rules::CLEANUP_EXPOSED, NONFATAL, || apply_violation(RawBlkDriver::running_on(mmio().personality(Personality::from(Quirk::Late).seed(1)), Threading::Stepped, SPLIT), |driver| {
        driver.publish_read();
        driver.kick();
        driver.device.step();
        assert_eq!(driver.device.counters().requests, 1);
        driver.write_descriptor(DESCRIPTORS, 1, 0, 0, [0, 0]);
    })),
    (rules::CLEANUP_EXPOSED, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.publish_read();
        driver.write_chain(2, 1);
        driver.publish_head(1, 2);
        driver.kick();
    })),
    (rules::CLEANUP_EXPOSED, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.publish_read();
        driver.kick();
        driver.write_chain(2, 3);
        driver.publish_head(0, 2);
    })),
    (rules::PACKED_DRIVER_OWNS, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| {
        driver.publish_packed_read(0, 0, AVAIL);
        driver.kick();
        driver.publish_packed_read(0, 5, AVAIL);
    })),
    (rules::SPLIT_AVAIL_IDX, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.publish_read();
        driver.kick();
        driver.write_memory(AVAILABLE + 2, &[0, 0]);
    })),
    (rules::SPLIT_USED_OWNER, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.write_chain(0, 1);
        driver.write_memory(USED + 2, &[1, 0]);
        driver.kick();
    })),
    (rules::SPLIT_USED_INIT, NONFATAL, || apply_violation(RawBlkDriver::negotiated(SPLIT), |driver| {
        driver.write_memory(USED, &[0xaa; 4]);
        driver.start_at(&RawBlkDriver::areas());
    })),
    (rules::PACKED_EVENT_AREAS, NONFATAL, || apply_violation(RawBlkDriver::negotiated(PACKED), |driver| {
        driver.write_memory(USED, &[0xaa; 4]);
        driver.start_at(&RawBlkDriver::areas());
    })),
    (rules::SPLIT_FLAG_VALUES, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT), |driver| driver.write_memory(AVAILABLE, &[2, 0]))),
    (rules::SPLIT_FLAG_VALUES, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT | Features::EVENT_IDX), |driver| driver.write_memory(AVAILABLE, &[1, 0]))),
    (rules::PACKED_EVENT_DESC, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| driver.write_memory(AVAILABLE, &[0, 0, 2, 0]))),
    (rules::PACKED_EVENT_DESC, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| driver.write_memory(AVAILABLE, &[0, 0, 3, 0]))),
    (rules::PACKED_EVENT_DESC, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED | Features::EVENT_IDX), |driver| driver.write_memory(AVAILABLE, &[8, 0, 2, 0]))),
    (rules::PACKED_MARK, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| driver.publish_packed_read(0, 0, AVAIL | USED_MARK))),
    (rules::PACKED_MARK, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| driver.publish_packed_read(0, 0, USED_MARK))),
    // The wrap counter never flips.
    (rules::PACKED_MARK, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED), |driver| {
        for slot in [0, 2, 4, 6, 0] {
            driver.publish_packed_read(slot, 0, AVAIL);
            driver.kick();
            driver.device.step();
        }
    })),
    (rules::PACKED_INDIRECT, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED | Features::INDIRECT_DESC), |driver| {
        driver.write_descriptor(TABLE, 0, HEADER, 16, [0, NEXT]);
        driver.write_descriptor(TABLE, 1, DATA, 513, [0, WRITE]);
        driver.write_descriptor(DESCRIPTORS, 0, TABLE, 32, [0, INDIRECT | AVAIL]);
        driver.kick();
    })),
    (rules::INORDER_SPLIT_NEXT, NONFATAL, || apply_violation(RawBlkDriver::running(IN_ORDER), |driver| {
        driver.write_chain(2, 3);
        driver.publish_head(0, 2);
        driver.kick();
    })),
    (rules::INORDER_SPLIT_NEXT, NONFATAL, || apply_violation(RawBlkDriver::running(IN_ORDER), |driver| {
        driver.write_chain(0, 3);
        driver.publish_head(0, 0);
        driver.kick();
    })),
    (rules::INORDER_SPLIT_INDIRECT, NONFATAL, || apply_violation(RawBlkDriver::running(IN_ORDER), |driver| {
        driver.write_descriptor(TABLE, 0, HEADER, 16, [NEXT, 2]);
        driver.write_descriptor(TABLE, 2, DATA, 513, [WRITE, 0]);
        driver.write_descriptor(DESCRIPTORS, 0, TABLE, 48, [INDIRECT, 0]);
        driver.publish_head(0, 0);
        driver.kick();
    })),
    (rules::NOTIFY_SPLIT, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT | Features::NOTIFICATION_DATA), |driver| {
        driver.publish_read();
        driver.write_mmio(mmio::QUEUE_NOTIFY, 2 << 16);
    })),
    // The kicks carry the queue alone.
    (rules::NOTIFY_SPLIT, NONFATAL, || apply_violation(RawBlkDriver::running(SPLIT | Features::NOTIFICATION_DATA), |driver| {
        for index in 0..2 {
            driver.write_chain(0, 1);
            driver.publish_head(index, 0);
            driver.kick();
            driver.device.step();
        }
    })),
    (rules::NOTIFY_PACKED, NONFATAL, || apply_violation(RawBlkDriver::running(PACKED | Features::NOTIFICATION_DATA), |driver| {
        driver.publish_packed_read(0, 0, AVAIL);
        driver.write_mmio(mmio::QUEUE_NOTIFY, 2 << 16);
    })),
];

fn block_request(kind: u8, sector: u8, reply: u32) -> RawBlkDriver {
    apply_violation(RawBlkDriver::running(SPLIT), |driver| {
        driver.write_memory(HEADER, &[kind, 0, 0, 0, 0, 0, 0, 0, sector]);
        driver.publish_read();
        driver.write_descriptor(DESCRIPTORS, 1, DATA, reply, [WRITE, 0]);
        driver.kick();
    })
}

const BLOCK: &[Case] = &[
    (rules::BLK_REQUEST, FATAL, || block_request(0, 0, 0)),
    (rules::BLK_REQUEST, NONFATAL, || block_request(1, 0, 513)),
    (rules::BLK_BOUNDS, NONFATAL, || block_request(0, 128, 513)),
    (rules::BLK_FLUSH, NONFATAL, || block_request(4, 8, 1)),
    (rules::BLK_ID, NONFATAL, || block_request(8, 0, 20)),
    (rules::BLK_DISCARD, NONFATAL, || block_request(11, 0, 1)),
    (rules::BLK_LIMITS, NONFATAL, || {
        apply_violation(RawBlkDriver::running(SPLIT | virtq::wire::blk::BLK_SIZE), |driver| {
            driver.device.with(|disk| *disk = BlkDevice::in_memory(64 << 10).with_block_size(4096));
            driver.publish_read();
            driver.kick();
        })
    }),
    (rules::LEGACY_FRAMING, NONFATAL, || {
        apply_violation(RawBlkDriver::running_legacy((DESCRIPTORS >> 12) as u32), |driver| {
            // A legacy ring is in the guest's byte order. The data and the status share a descriptor.
            for (index, address, len, flags) in [(0, HEADER, 16_u32, NEXT), (1, DATA, 513, WRITE)] {
                let tail = [flags, 1].map(u16::to_ne_bytes);
                let bytes = [&address.to_ne_bytes()[..], &len.to_ne_bytes(), tail.as_flattened()];
                driver.write_memory(DESCRIPTORS + 16 * index, &bytes.concat());
            }
            driver.write_memory(DESCRIPTORS + 16 * u64::from(SIZE) + 2, &1_u16.to_ne_bytes());
            driver.kick();
        })
    }),
];

#[track_caller]
fn assert_violates(driver: &RawBlkDriver, rule: &Rule, is_fatal: bool) {
    driver.settle();
    let report = driver.device.report();
    println!("{report}\n");
    let found: BTreeSet<_> = driver
        .device
        .violations()
        .iter()
        .map(|violation| (violation.rule().id, violation.is_fatal()))
        .collect();
    assert_eq!(found, BTreeSet::from([(rule.id, is_fatal)]), "{report}");
    assert_eq!(driver.device.status().contains(Status::NEEDS_RESET), is_fatal, "{report}");
}

#[test]
fn every_rule_has_a_case_that_violates_it() {
    let mut untested: BTreeSet<_> = rules::ALL.iter().map(|rule| rule.id).collect();
    assert_eq!(untested.len(), rules::ALL.len(), "two rules share an id");

    for &(rule, is_fatal, violate) in [HANDSHAKE, REGISTERS, RING, BLOCK].concat().iter() {
        assert_violates(&violate(), rule, is_fatal);
        untested.remove(rule.id);
    }
    for fault in [RingFormat::Split, RingFormat::Packed].into_iter().flat_map(catalogue) {
        for seed in 0..4 {
            let ring = fault.ring(RAM, seed).unwrap();
            let driver = RawBlkDriver::negotiated(ring.features);
            driver.write_memory(ring.address.get(), &ring.bytes);
            driver.start_at(&ring.areas);
            let position = u32::from(fault.format == RingFormat::Packed) << 31;
            let has_data = ring.features.contains(Features::NOTIFICATION_DATA);
            driver.write_mmio(mmio::QUEUE_NOTIFY, if has_data { position } else { 0 });
            assert_violates(&driver, fault.rule, fault.verdict != Verdict::Serve);
        }
        untested.remove(fault.rule.id);
    }
    for (rule, violate) in
        virtq_tests::violations::pci::CASES.iter().chain(virtq_tests::violations::net::CASES)
    {
        assert!(violate().iter().any(|violation| violation.rule() == *rule), "{}", rule.id);
        untested.remove(rule.id);
    }
    for (rule, violate) in virtq_tests::violations::stream::CASES
        .iter()
        .chain(virtq_tests::violations::vsock::CASES)
        .chain(virtq_tests::violations::fs::CASES)
        .chain(virtq_tests::violations::balloon::CASES)
        .chain(virtq_tests::violations::responses::CASES)
        .chain(virtq_tests::violations::rtc::CASES)
        .chain(virtq_tests::violations::gpu::CASES)
        .chain(virtq_tests::violations::sound::CASES)
    {
        assert_eq!(Vec::from_iter(violate().iter().map(Violation::rule)), [*rule]);
        untested.remove(rule.id);
    }
    assert_eq!(untested, BTreeSet::new(), "these rules have no test");
}

#[test]
fn a_reset_recovers_the_device_and_keeps_the_report() {
    let driver = block_request(0, 0, 0);
    assert!(driver.trigger_violation().is_fatal());
    driver.acknowledge();
    driver.write_memory(DESCRIPTORS, &[0; 0x2000]);
    driver.confirm_features(SPLIT);
    driver.start_at(&RawBlkDriver::areas());
    driver.publish_read();
    assert_eq!(driver.trigger_violation().rule(), rules::BLK_REQUEST);
    assert_eq!(driver.device.counters().requests, 1);
}

#[test]
fn reports_are_bounded_and_the_fatal_one_is_kept() {
    let driver = RawBlkDriver::running(SPLIT);
    for index in 0..1000 {
        driver.write_memory(HEADER, &[1]);
        driver.write_chain(0, 1);
        driver.write_descriptor(DESCRIPTORS, 1, DATA, 2 + u32::from(index), [WRITE, 0]);
        driver.publish_head(index, 0);
        driver.kick();
        driver.device.step();
    }
    driver.write_descriptor(DESCRIPTORS, 0, HEADER, 16, [0, 0]);
    driver.publish_head(1000, 0);
    driver.kick();
    driver.settle();
    let fatal: Vec<_> = driver.device.violations().iter().map(Violation::is_fatal).collect();
    assert_eq!(fatal, [false, false, false, true]);
}

#[test]
fn an_unwatched_device_keeps_only_the_cheap_checks() {
    let driver = RawBlkDriver::running_on(mmio().unwatched(), Threading::Stepped, SPLIT);
    driver.publish_read();
    driver.settle();
    driver.kick();
    driver.write_descriptor(DESCRIPTORS, 1, 0, 513, [WRITE, 0]);
    assert_eq!(driver.trigger_violation().rule(), rules::BUFFER_ADDRESS);
}
