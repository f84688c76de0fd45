//! Common driver bugs: the hint in the report names the likely cause.

use virtq::wire::{DeviceAddress, Features, QueueAreas, mmio};
use virtq_emu::guest::Threading;
use virtq_emu::{BlkDevice, Interface, Machine, Model, Violation};

use virtq_tests::raw_driver::blk::*;

#[track_caller]
fn assert_hints(violation: &Violation, words: &str) {
    println!("{violation}\n");
    assert!(violation.hint().is_some_and(|hint| hint.contains(words)), "{violation}");
}

fn with_data_at(address: impl FnOnce(&RawBlkDriver) -> u64, len: u32) -> Violation {
    let driver = RawBlkDriver::running(SPLIT);
    driver.publish_read();
    driver.write_descriptor(DESCRIPTORS, 1, address(&driver), len, [WRITE, 0]);
    driver.trigger_violation()
}

#[test]
fn a_conforming_raw_driver_violates_no_rule() {
    let [split, packed] = [SPLIT, PACKED].map(RawBlkDriver::running);
    split.publish_read();
    packed.publish_packed_read(0, 0, AVAIL);
    for driver in [split, packed] {
        driver.kick();
        driver.settle();
        driver.device.assert_no_violations();
        assert_eq!(driver.device.counters().requests, 1);
    }
}

#[test]
fn a_virtual_address() {
    let pointer = |driver: &RawBlkDriver| {
        driver.memory.host_pointer(DeviceAddress::new(DATA), 1).unwrap().addr().get() as u64
    };
    assert_hints(&with_data_at(pointer, 513), "the device knows that byte as 0x100004000");
    assert_hints(&with_data_at(|_| 0xffff_8000_0000_0000 + DATA, 513), "likely a virtual address");
    // A stack under RISC-V's Sv39, and under Arm's 48-bit addresses.
    for address in [0x3f_ffff_def0, 0xffff_ffff_def0] {
        assert_hints(&with_data_at(|_| address, 513), "likely a virtual address");
    }
    let (stack, heap) = ([0_u8; 513], vec![0_u8; 513]);
    for buffer in [stack.as_ptr(), heap.as_ptr()] {
        assert_hints(&with_data_at(|_| buffer.addr() as u64, 513), "likely a virtual address");
    }
}

#[test]
fn other_wrong_addresses() {
    assert_hints(&with_data_at(|_| DATA & 0xffff_ffff, 513), "high 32 bits were dropped");
    assert_hints(&with_data_at(|_| DATA.rotate_left(32), 513), "halves are exchanged");
    assert_hints(&with_data_at(|_| DATA >> 12, 513), "a page number");
    assert_hints(&with_data_at(|_| 0, 513), "never");
    assert_hints(&with_data_at(|_| DATA, 0x12_3456), "past the end");
    let unknown = with_data_at(|_| 0x1234_5678_9abc_def0, 513);
    assert_eq!(unknown.hint(), Some("guest memory is 0x100000000..0x100100000"));
}

#[test]
fn swapped_bytes() {
    assert_hints(&with_data_at(|_| DATA.swap_bytes(), 513), "swapped bytes");
    assert_hints(&with_data_at(|_| DATA, 513_u32.swap_bytes()), "the length would be 513");

    let index = RawBlkDriver::running(SPLIT);
    index.publish_read();
    index.write_memory(AVAILABLE + 2, &1_u16.to_be_bytes());
    assert_hints(&index.trigger_violation(), "swapped bytes");

    let next = RawBlkDriver::running(SPLIT);
    next.publish_read();
    next.write_memory(DESCRIPTORS + 14, &1_u16.to_be_bytes());
    assert_hints(&next.trigger_violation(), "swapped bytes");

    let flags = RawBlkDriver::running(SPLIT);
    flags.publish_read();
    flags.write_memory(DESCRIPTORS + 12, &NEXT.to_be_bytes());
    assert_hints(&flags.trigger_violation(), "swapped bytes");
}

#[test]
fn a_byte_address_as_the_legacy_frame_number() {
    let right = RawBlkDriver::running_legacy((DESCRIPTORS >> 12) as u32);
    right.device.assert_no_violations();
    assert_hints(
        &RawBlkDriver::running_legacy(DESCRIPTORS as u32).trigger_violation(),
        "address / page size",
    );
    // A ring at the very start of memory is truncated to 0, which disables the queue.
    assert_hints(
        &RawBlkDriver::running_legacy(RAM.0.get() as u32).trigger_violation(),
        "address / page size",
    );
}

#[test]
fn a_32_bit_next() {
    // As `#[repr(C)]` pads such a struct, and as `#[repr(C, packed)]` does not.
    for (stride, next_at) in [(24, 16), (18, 14)] {
        let driver = RawBlkDriver::running(SPLIT);
        driver.write_descriptor(DESCRIPTORS, 0, HEADER, 16, [NEXT, 0]);
        driver.write_memory(DESCRIPTORS + next_at, &1_u32.to_le_bytes());
        driver.write_descriptor(DESCRIPTORS + stride, 0, DATA, 513, [WRITE, 0]);
        driver.publish_head(0, 0);
        assert_hints(&driver.trigger_violation(), "a 32-bit `next`");
    }
}

#[test]
fn no_kick() {
    let never = RawBlkDriver::running(SPLIT);
    never.publish_read();
    never.settle();
    assert_hints(&never.expect_violation(), "QueueNotify");

    let once = RawBlkDriver::running(SPLIT | Features::EVENT_IDX);
    once.publish_read();
    once.kick();
    once.settle();
    once.publish_head(1, 0);
    once.settle();
    assert_hints(&once.expect_violation(), "avail_event");
    // The violation persists across a device reset.
    once.write_mmio(mmio::STATUS, 0);
    assert_hints(&once.expect_violation(), "avail_event");
}

#[test]
fn a_request_that_is_never_offered() {
    let [split, packed] = [SPLIT, PACKED].map(RawBlkDriver::running);
    split.write_chain(0, 1);
    packed.publish_packed_read(0, 0, 0);
    for (driver, words) in [(split, "index is still 0"), (packed, "not marked available")] {
        driver.kick();
        driver.settle();
        driver.device.assert_no_violations();
        assert!(driver.device.report().contains(words), "{}", driver.device.report());
    }
}

#[test]
fn an_interrupt_that_was_not_asked_for() {
    let driver = RawBlkDriver::running(SPLIT | Features::EVENT_IDX);
    driver.write_chain(0, 1);
    for (index, silent) in [(0, false), (1, true)] {
        driver.publish_head(index, 0);
        driver.kick();
        driver.settle();
        assert_eq!(driver.device.report().contains("raised no interrupt"), silent);
    }
}

#[test]
fn swapped_available_and_used_rings() {
    let areas = RawBlkDriver::areas();
    let swapped = QueueAreas { driver: areas.device, device: areas.driver, ..areas };
    for is_published_early in [false, true] {
        let driver = RawBlkDriver::negotiated(SPLIT);
        if is_published_early {
            driver.publish_read();
        }
        driver.start_at(&swapped);
        driver.publish_read();
        assert_hints(&driver.trigger_violation(), "used rings are swapped");
    }

    // Without padding, the used ring then overlaps the available ring.
    let driver = RawBlkDriver::negotiated(SPLIT);
    driver.start_at(&QueueAreas { driver: areas.driver.offset(24), ..swapped });
    assert_hints(&driver.expect_violation(), "used rings are swapped");
}

#[test]
fn an_event_index_that_is_never_written() {
    let driver = RawBlkDriver::running(SPLIT | Features::EVENT_IDX);
    driver.write_chain(0, 1);
    // A third request shows that the driver polls.
    for (index, is_stalled) in [(0, false), (1, true), (2, false)] {
        driver.publish_head(index, 0);
        driver.kick();
        driver.settle();
        assert_eq!(driver.device.report().contains("used_event is still 0"), is_stalled);
    }
    driver.device.assert_no_violations();
}

#[test]
fn an_address_outside_another_memory_map() {
    for (address, cause) in [
        (0xffff_ffff_8000_1000, "sign-extended"),
        (0x8000_1000_8000_1000, "the high half too"),
        (0xe_ff20, "x86 firmware"),
    ] {
        let regions = [(0, 0xe_0000), (0x10_0000, 1 << 20), (0x8000_0000, 1 << 20)];
        let regions = regions.map(|(start, len)| (DeviceAddress::new(start), len));
        let machine = Machine::with_memory(&regions, Threading::Stepped).unwrap();
        let (disk, interface) = (BlkDevice::in_memory(4096), Interface::Mmio);
        let driver = RawBlkDriver::new(machine, disk, interface, Model::new(interface));
        driver.probe();
        driver.negotiate(SPLIT);
        driver.start_at(&QueueAreas {
            descriptors: DeviceAddress::new(address),
            ..RawBlkDriver::areas()
        });
        assert_hints(&driver.expect_violation(), cause);
    }
}

#[test]
fn a_split_ring_with_ring_packed() {
    let driver = RawBlkDriver::running(PACKED);
    driver.publish_read();
    driver.kick();
    driver.settle();
    assert!(driver.device.report().contains("laid out as split"), "{}", driver.device.report());
}

#[test]
fn every_violation_in_an_unzeroed_queue_names_that_cause() {
    let driver = RawBlkDriver::negotiated(SPLIT);
    driver.write_memory(AVAILABLE, &[5; 4]);
    driver.write_memory(USED, &[5; 4]);
    driver.start_at(&RawBlkDriver::areas());
    driver.kick();
    driver.settle();
    let violations = driver.device.violations();
    assert_eq!(violations.len(), 3, "{violations:?}");
    violations.iter().for_each(|violation| assert_hints(violation, "zero"));
}

#[test]
fn an_unzeroed_used_ring_is_not_the_cause_in_a_zeroed_available_ring_or_after_a_reset() {
    for is_reset in [false, true] {
        let driver = RawBlkDriver::negotiated(SPLIT);
        driver.write_memory(USED, &[5; 4]);
        driver.write_memory(AVAILABLE, &[if is_reset { 5 } else { 0 }; 4]);
        driver.start_at(&RawBlkDriver::areas());
        assert_hints(&driver.expect_violation(), "zero");
        if is_reset {
            driver.acknowledge();
            driver.confirm_features(SPLIT);
            [AVAILABLE, USED].into_iter().for_each(|area| driver.write_memory(area, &[0; 4]));
            driver.start_at(&RawBlkDriver::areas());
        }
        driver.write_memory(AVAILABLE + 2, &1_u16.to_be_bytes());
        driver.kick();
        driver.settle();
        assert_hints(&driver.device.violations()[1], "swapped bytes");
    }
}

#[test]
fn a_descriptor_field_of_the_wrong_width() {
    // `addr` and `len` are as wide as a pointer, with and without padding.
    for (width, stride, words) in
        [(4, 12, "a 32-bit `addr`"), (8, 24, "a 64-bit `len`"), (8, 20, "a 64-bit `len`")]
    {
        let low_memory = (DeviceAddress::new(0x8000_0000), 1 << 20);
        let machine = Machine::with_memory(&[low_memory, RAM], Threading::Stepped).unwrap();
        let (disk, interface) = (BlkDevice::in_memory(4096), Interface::Mmio);
        let driver = RawBlkDriver::new(machine, disk, interface, Model::new(interface));
        driver.probe();
        driver.negotiate(SPLIT);
        driver.start_at(&RawBlkDriver::areas());
        let chain = [(0x8000_1000_u64, 16_u64, [NEXT, 1]), (0x8000_2000, 513, [WRITE, 0])];
        for (index, (address, len, tail)) in (0..).zip(chain) {
            let [address, len] = [address, len].map(u64::to_le_bytes);
            let [flags, next] = tail.map(u16::to_le_bytes);
            let bytes = [&address[..width], &len[..width], &flags, &next].concat();
            driver.write_memory(DESCRIPTORS + index * stride, &bytes);
        }
        driver.publish_head(0, 0);
        assert_hints(&driver.trigger_violation(), words);
    }
}

#[test]
fn a_kick_for_a_ring_in_zeroed_memory() {
    for driver in [SPLIT, PACKED].map(RawBlkDriver::running) {
        driver.settle();
        assert!(!driver.device.report().contains("zeroed memory"), "{}", driver.device.report());
        driver.kick();
        driver.settle();
        driver.device.assert_no_violations();
        assert!(driver.device.report().contains("zeroed memory"), "{}", driver.device.report());
    }
}
