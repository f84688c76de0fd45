//! A model that declares its own configuration rules. The standard defines no configuration space for
//! the clock, so this one is an extension that exists only here.

use virtq::transport::Registers;
use virtq::wire::Width::{Byte, Half, Word};
use virtq::wire::{ByteOrder, Le16, Le32, mmio};
use virtq::zerocopy::IntoBytes;
use virtq::{DeviceType, Features};
use virtq_emu::devices::{ConfigRules, Queues};
use virtq_emu::rules::Rule;
use virtq_emu::{Device, Machine, RtcDevice, Violation};

virtq::wire_struct! {
    #[repr(C, align(4))]
    struct Config: size 8, align 4 {
        0 => clock_count: Le16,
        2 => reserved: [u8; 2],
        /// Exists only with [`RESOLUTION`].
        4 => resolution_ns: Le32,
    }
}

const RESOLUTION: Features = Features::bit(23);

const READ_ONLY: &Rule =
    &Rule { id: "rtc.read-only", section: "5.23.4", summary: "`clock_count` is never written." };

struct ExtendedRtc {
    rtc: RtcDevice,
    features: Features,
}

impl Device for ExtendedRtc {
    fn device_type(&self) -> DeviceType {
        DeviceType::RTC
    }

    fn features(&self) -> Features {
        self.features
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        let clock_count = Le16::new(3);
        let config = Config { clock_count, resolution_ns: Le32::new(1), ..Config::default() };
        order.convert(config).as_bytes().to_vec()
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<Config>()
            .optional(4..8, RESOLUTION)
            .read_only(0..2, READ_ONLY, "the set of clocks is fixed")
            .allow_early_writes()
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        self.rtc.serve(queues)
    }
}

/// Runs `access` on the registers of a device that offers `features`, and returns each violation's
/// first line.
fn collect_violations(features: Features, access: fn(&dyn Registers)) -> Vec<String> {
    let rtc = RtcDevice::new();
    let device = Machine::new().attach_mmio(ExtendedRtc { rtc, features });
    // SAFETY: the device is given no memory.
    let registers = unsafe { device.registers() };
    for offset in [mmio::MAGIC_VALUE, mmio::VERSION, mmio::DEVICE_ID] {
        registers.read(offset, Word);
    }
    access(&registers);
    let messages = device.violations().into_iter().map(|violation| violation.to_string());
    messages.map(|message| message.lines().next().unwrap().to_owned()).collect()
}

#[test]
fn valid_accesses_are_not_reported() {
    let violations = collect_violations(RESOLUTION, |registers| {
        assert_eq!(registers.read(mmio::CONFIG, Half), 3);
        assert_eq!(registers.read(mmio::CONFIG + 4, Word), 1);
        registers.write(mmio::CONFIG + 2, Byte, 0);
    });
    assert_eq!(violations, [""; 0]);
}

#[test]
fn invalid_accesses_are_reported_by_field_name() {
    let violations = collect_violations(Features::empty(), |registers| {
        registers.read(mmio::CONFIG, Word);
        registers.read(mmio::CONFIG + 4, Word);
        registers.write(mmio::CONFIG, Half, 9);
    });
    let expected = [
        "16-bit `clock_count` is accessed 32 bits wide  [config.width",
        "`resolution_ns` is accessed, and feature bit 23 is not offered  [config.optional",
        "`clock_count` is written, and is read-only  [rtc.read-only",
    ];
    assert_eq!(violations.len(), expected.len(), "{violations:#?}");
    for (violation, expected) in violations.iter().zip(expected) {
        assert!(violation.contains(expected), "{violation}");
    }
}
