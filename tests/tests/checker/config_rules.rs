//! `ConfigRules` at the boundaries of its ranges, and misaligned configuration accesses.

use virtq::transport::Registers;
use virtq::wire::Width::{self, Byte, Half, Word};
use virtq::wire::{ByteOrder, mmio};
use virtq::{DeviceType, Features};
use virtq_emu::devices::{ConfigRules, Queues};
use virtq_emu::rules::Rule;
use virtq_emu::{Device, Machine, Violation};

const OFFERED: Features = Features::bit(0);
const MISSING: Features = Features::bit(1);
const READ_ONLY: &Rule = &Rule { id: "vendor.read-only", section: "", summary: "" };

struct ConfigDevice(ConfigRules);

impl Device for ConfigDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType(41)
    }

    fn features(&self) -> Features {
        OFFERED
    }

    fn config(&self, _: ByteOrder) -> Vec<u8> {
        vec![0; 16]
    }

    fn config_rules(&self) -> ConfigRules {
        self.0.clone().allow_early_writes()
    }

    fn serve(&mut self, _: &mut Queues<'_>) -> Result<(), Violation> {
        Ok(())
    }
}

/// Reads and then writes the configuration at `offset`, and returns the distinct violations.
fn collect_violations(rules: ConfigRules, offset: usize, width: Width) -> Vec<String> {
    let device = Machine::new().attach_mmio(ConfigDevice(rules));
    // SAFETY: the device is given no memory.
    let registers = unsafe { device.registers() };
    for register in [mmio::MAGIC_VALUE, mmio::VERSION, mmio::DEVICE_ID] {
        registers.read(register, Word);
    }
    registers.read(mmio::CONFIG + offset, width);
    registers.write(mmio::CONFIG + offset, width, 0);
    device.violations().iter().map(Violation::to_string).collect()
}

#[test]
fn an_access_is_reported_only_if_one_of_its_bytes_is_in_the_range() {
    for (start, end) in (0..=8).flat_map(|start| (0..=8).map(move |end| (start, end))) {
        for (offset, width) in [(0, Word), (4, Word), (2, Half), (3, Byte)] {
            let overlaps =
                (offset..offset + width.bytes()).any(|byte| (start..end).contains(&byte));
            for rules in [
                ConfigRules::default().optional(start..end, MISSING),
                ConfigRules::default().read_only(start..end, READ_ONLY, ""),
            ] {
                let violations = collect_violations(rules.clone(), offset, width);
                assert_eq!(violations.len(), usize::from(overlaps), "{offset}: {rules:?}");
            }
        }
    }
}

#[test]
fn every_overlapping_optional_range_is_checked() {
    for [outer, inner] in [[OFFERED, MISSING], [MISSING, OFFERED]] {
        let rules = ConfigRules::default().optional(4..16, outer).optional(8..12, inner);
        let violations = collect_violations(rules, 8, Word);
        assert!(violations.len() == 1 && violations[0].contains("bit 1 "), "{violations:?}");
    }
}

#[test]
fn a_rule_without_a_section_does_not_cite_the_standard() {
    let rules = ConfigRules::default().read_only(2..4, READ_ONLY, "");
    let expected = "offset 2 of the configuration is written, and is read-only  [vendor.read-only]";
    assert_eq!(collect_violations(rules, 0, Word), [expected]);
}

#[test]
fn a_misaligned_access_is_reported_with_its_configuration_offset() {
    for (offset, width, bits) in [(10, Word, 32), (1, Half, 16)] {
        let report = collect_violations(ConfigRules::default(), offset, width).concat();
        let expected = format!(
            "offset {offset} of the configuration is misaligned for a {bits}-bit access  [mmio.width"
        );
        assert!(report.starts_with(&expected) && report.contains("each field"), "{report}");
    }
}
