//! Verdicts on the device status and the features.

use virtq::wire::{DeviceType, Features, Status, mmio, net};
use virtq_emu::faults::Fault;
use virtq_emu::guest::Threading;
use virtq_emu::rules::handshake::{check_features, check_status};
use virtq_emu::{BlkDevice, Interface, Machine, Model};
use virtq_tests::raw_driver::blk::*;
use virtq_tests::raw_driver::{QUEUE_READY, QUEUE_RESET, STATUS};

#[test]
fn a_missing_dependency_is_named_for_each_device_type() {
    let bit = Features::bit;
    for (device_type, accepted, expected) in [
        (DeviceType::NETWORK, net::CTRL_RX | net::MQ, Some("CTRL_RX | MQ without CTRL_VQ")),
        (DeviceType::NETWORK, bit(9) | bit(1), Some("GUEST_ECN without GUEST_TSO4 or GUEST_TSO6")),
        (DeviceType::NETWORK, bit(9) | bit(8) | bit(1), None),
        // The standard states no dependency for CTRL_RX_EXTRA.
        (DeviceType::NETWORK, bit(20), None),
        (DeviceType::GPU, bit(4), Some("CONTEXT_INIT without VIRGL")),
        (DeviceType(20), bit(2), Some("bit 2 without bit 0")),
        (DeviceType::CONSOLE, bit(2), None),
    ] {
        let violations = check_features(device_type, Features::all(), accepted | SPLIT, false);
        assert_eq!(violations.len(), usize::from(expected.is_some()), "{violations:?}");
        assert!(
            expected.is_none_or(|text| violations[0].to_string().contains(text)),
            "{violations:?}"
        );
    }
}

#[test]
fn a_status_needs_each_earlier_bit() {
    let check = |bits, is_legacy| check_status(Status::from_bits_retain(bits), is_legacy);
    for (bits, is_legacy) in
        [(0, false), (1, false), (11, false), (15, false), (7, true), (0x83, false)]
    {
        assert_eq!(check(bits, is_legacy), Ok(()));
    }
    assert!(check(7, false).unwrap_err().to_string().contains("without FEATURES_OK"));
    assert!(check(4, true).unwrap_err().to_string().contains("without ACKNOWLEDGE|DRIVER"));
}

#[test]
fn a_report_names_the_features_and_the_missing_step() {
    let driver = RawBlkDriver::negotiated(SPLIT | Features::EVENT_IDX);
    let report = driver.device.report();
    assert!(
        report.contains("EVENT_IDX | VERSION_1") && report.contains("not set DRIVER_OK"),
        "{report}"
    );
    driver.write_mmio(mmio::STATUS, 15);
    assert!(driver.device.report().contains("QueueReady"), "{}", driver.device.report());
}

#[test]
fn a_violation_after_an_injected_fault_is_marked_until_the_reset() {
    let model = Model::new(Interface::Mmio).personality(Fault::Scribble);
    let driver = RawBlkDriver::running_on(model, Threading::Stepped, SPLIT);
    driver.publish_read();
    driver.kick();
    driver.settle();
    // The driver reuses the chain that the device has overwritten.
    driver.publish_head(1, 0);
    assert!(driver.trigger_violation().follows_fault());

    driver.acknowledge();
    driver.confirm_features(Features::empty());
    assert!(!driver.device.violations()[1].follows_fault());
}

/// Returns a driver that has set FEATURES_OK.
fn negotiate(interface: Interface, features: Features) -> RawBlkDriver {
    let machine = Machine::with_memory(&[RAM], Threading::Stepped).unwrap();
    let device = BlkDevice::in_memory(1 << 20);
    let driver = RawBlkDriver::new(machine, device, interface, Model::new(interface));
    driver.probe();
    driver.negotiate(features);
    driver
}

#[track_caller]
fn assert_late_queue(driver: &RawBlkDriver) {
    let violation = driver.expect_violation();
    let expected = "queue 0: the queue is first enabled after DRIVER_OK  [init.order,";
    assert!(violation.to_string().starts_with(expected) && !violation.is_fatal(), "{violation}");
}

#[test]
fn a_queue_is_first_enabled_before_driver_ok() {
    for interface in [Interface::Mmio, Interface::Pci] {
        for features in [SPLIT, SPLIT | Features::RING_RESET] {
            // A queue that was enabled before a device reset is no exception.
            let driver = negotiate(interface, features);
            driver.enable_queue_at(&RawBlkDriver::areas());
            driver.write(STATUS, 0_u32);
            driver.negotiate(features);
            driver.add_status(Status::DRIVER_OK);
            driver.enable_queue_at(&RawBlkDriver::areas());
            driver.publish_read();
            driver.kick();
            driver.settle();
            assert_late_queue(&driver);
            assert_eq!(driver.device.counters().requests, 1);
        }
    }
}

#[test]
fn a_legacy_queue_is_first_enabled_before_driver_ok() {
    let driver = RawBlkDriver::running_legacy(0);
    driver.write_mmio(mmio::QUEUE_PFN, (DESCRIPTORS >> 12) as u32);
    assert_late_queue(&driver);
}

#[test]
fn a_queue_that_was_reset_or_stopped_may_be_enabled_after_driver_ok() {
    for (interface, register, value) in [
        (Interface::Mmio, QUEUE_RESET, 1_u32),
        (Interface::Pci, QUEUE_RESET, 1),
        (Interface::Mmio, QUEUE_READY, 0),
    ] {
        let driver = negotiate(interface, Features::RING_RESET);
        driver.enable_queue_at(&RawBlkDriver::areas());
        driver.add_status(Status::DRIVER_OK);
        driver.write(register, value);
        assert_eq!(driver.read(register), 0);
        driver.enable_queue_at(&RawBlkDriver::areas());
        driver.device.assert_no_violations();
    }
}
