//! The PCI model, as any other driver sees it.

use virtq::transport::Registers;
use virtq::wire::Width::{Byte, Half, Word};
use virtq::wire::pci::{capability, common, header};
use virtq_emu::{Interface, Model, rules};
use virtq_tests::violations::pci::{CASES, CONFIG, WINDOW, enable_disk, read_window};

use crate::fixture::{IndexDevice, attach_disk, raw_function};

#[test]
fn each_case_violates_its_rule_and_no_other() {
    for (row, (rule, violate)) in CASES.iter().enumerate() {
        let violations = violate();
        let violated: Vec<_> = violations.iter().map(|violation| violation.rule()).collect();
        assert_eq!(violated, [*rule], "row {row}: {violations:#?}");
    }
    for rule in rules::ALL.iter().filter(|rule| rule.id.starts_with("pci.")) {
        assert!(CASES.iter().any(|(violated, _)| violated == rule), "no case violates {}", rule.id);
    }
}

#[test]
fn bars_show_their_sizes() {
    for (interface, masks) in [
        (Interface::Pci, [0, 0xffff_e000, 0, 0, 0xffff_c004, 0xffff_ffff]),
        (Interface::LegacyPci, [0xffff_ffe1, 0xffff_e000, 0, 0, 0, 0]),
    ] {
        let raw = raw_function(&IndexDevice::attach(Model::new(interface)).1);
        let size = |bar: u8| {
            raw.write_config(header::BARS + 4 * bar, Word, u32::MAX);
            raw.read_config(header::BARS + 4 * bar, Word)
        };
        assert_eq!([0, 1, 2, 3, 4, 5].map(size), masks);
    }
}

#[test]
fn the_window_in_configuration_space_reaches_the_structures() {
    let driver = enable_disk();
    assert_eq!(read_window(&driver, 4, CONFIG, 4), 4096 / 512);
    assert_eq!(read_window(&driver, 4, common::QUEUE_SELECT, 2), 0);
    driver.function().write_config(WINDOW + capability::PCI_CFG_DATA, Word, 0xdead_0005);
    assert_eq!(driver.registers.read(common::QUEUE_SELECT, Half), 5);
    driver.device.assert_no_violations();
}

#[test]
fn the_generation_differs_after_256_changes() {
    let (_machine, device) = IndexDevice::attach(Model::new(Interface::Pci));
    let raw = raw_function(&device);
    raw.write_config(header::COMMAND, Half, 2);
    let generation = || raw.bar(4).unwrap().read(common::CONFIG_GENERATION, Byte);
    let before = generation();
    (0..256).for_each(|_| device.with(|model| model.number += 1));
    assert_ne!(generation(), before);
}

#[test]
fn random_accesses_leave_a_device_that_works() {
    for interface in [Interface::Pci, Interface::LegacyPci] {
        let (machine, device) = attach_disk(interface);
        let (raw, mut random) = (raw_function(&device), fastrand::Rng::with_seed(2));
        let bars: Vec<_> = (0..=u8::MAX).filter_map(|bar| raw.bar(bar)).collect();
        for _ in 0..50_000 {
            let width = [Byte, Half, Word][random.usize(..3)];
            let value = [0, 1, 3, 8, 11, 15, u32::MAX, random.u32(..)][random.usize(..8)];
            let (bar, offset) =
                (&bars[random.usize(..2)], random.usize(..4) << 12 | random.usize(..64));
            match random.u8(..10) {
                0 => raw.write_config(header::COMMAND, Half, 7),
                1 => raw.write_config(random.u8(..), width, value),
                2 => _ = raw.read_config(random.u8(..), width),
                3 => _ = device.step(),
                4 | 5 => _ = bar.read(offset, width),
                _ => bar.write(offset, width, value),
            }
        }
        assert!(device.counters().kicks > 0 && !device.violations().is_empty());
        let mut disk = virtq::Blk::new(device.transport(), machine.platform()).unwrap();
        disk.write(3, &[5; 512], virtq::Spin).unwrap();
        device.with(|disk| assert_eq!(disk.memory().unwrap()[3 * 512], 5));
    }
}
