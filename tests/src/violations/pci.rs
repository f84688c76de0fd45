//! Drivers that each violate one rule of the PCI transport.

use virtq::transport::Registers;
use virtq::wire::Width::{Byte, Half, Word};
use virtq::wire::pci::{Command, capability, common, header, legacy};
use virtq::wire::{Features, Status};
use virtq_emu::guest::Port;
use virtq_emu::rules;
use virtq_emu::{BlkDevice, Interface, Machine, Model, Violation};

use super::Case;
use crate::raw_driver::{QUEUE_SELECT, RawDriver, STATUS};

/// The offset in BAR 4 of the ISR.
pub const ISR: usize = 0x1000;
/// The offset in BAR 4 of a disk's configuration.
pub const CONFIG: usize = 0x2000;
/// The offset in BAR 4 of a disk's doorbells.
pub const NOTIFY: usize = 0x3000;
/// The offset of a disk's PCI_CFG capability.
pub const WINDOW: u8 = 0x84;

type Driver = RawDriver<BlkDevice>;

/// A modern disk whose function is enabled, and whose BARs have not been accessed.
pub fn enable_disk() -> Driver {
    let model = Model::new(Interface::Pci);
    let driver = Driver::new(Machine::new(), BlkDevice::in_memory(4096), Interface::Pci, model);
    driver.probe();
    driver
}

/// Points the PCI_CFG window at `len` bytes of `bar`, and reads it.
pub fn read_window(driver: &Driver, bar: u32, offset: usize, len: u32) -> u32 {
    let function = driver.function();
    function.write_config(WINDOW + capability::BAR, Byte, bar);
    function.write_config(WINDOW + capability::OFFSET, Word, offset as u32);
    function.write_config(WINDOW + capability::LENGTH, Word, len);
    function.read_config(WINDOW + capability::PCI_CFG_DATA, Word)
}

fn negotiate(features: Features) -> Driver {
    let driver = enable_disk();
    driver.negotiate(features);
    driver.write(QUEUE_SELECT, 0_u32);
    driver
}

fn start_queue(driver: &Driver) {
    driver.enable_queue(0, 8);
    driver.add_status(Status::DRIVER_OK);
}

fn violate_with<T>(driver: Driver, violate: impl FnOnce(&Driver) -> T) -> Vec<Violation> {
    driver.device.assert_no_violations();
    violate(&driver);
    driver.device.violations()
}

fn when_enabled<T>(violate: impl FnOnce(&Driver) -> T) -> Vec<Violation> {
    violate_with(enable_disk(), violate)
}

fn when_negotiated<T>(violate: impl FnOnce(&Driver) -> T) -> Vec<Violation> {
    violate_with(negotiate(Features::empty()), violate)
}

fn when_running<T>(violate: impl FnOnce(&Driver) -> T) -> Vec<Violation> {
    let driver = negotiate(Features::empty());
    start_queue(&driver);
    violate_with(driver, violate)
}

fn on_legacy<T>(violate: impl FnOnce(&Port) -> T) -> Vec<Violation> {
    let device =
        Machine::new().attach(BlkDevice::in_memory(4096), Model::new(Interface::LegacyPci));
    // SAFETY: nothing else uses the machine's memory.
    let function = unsafe { device.pci_function() };
    function.write_config(header::COMMAND, Half, Command::IO.bits().into());
    violate(&function.bar(0).unwrap());
    device.violations()
}

/// Each case violates its rule and no other.
pub const CASES: &[Case] = &[
    (rules::PCI_COMMAND, || {
        when_enabled(|driver| {
            driver.write_command(Command::IO | Command::BUS_MASTER);
            assert_eq!(driver.registers.read(common::NUM_QUEUES, Half), 0xffff);
        })
    }),
    (rules::PCI_COMMAND, || {
        when_negotiated(|driver| {
            driver.write_command(Command::MEMORY);
            start_queue(driver);
        })
    }),
    (rules::PCI_WIDTH, || {
        when_enabled(|driver| driver.registers.read(common::DEVICE_STATUS, Word))
    }),
    (rules::PCI_WIDTH, || {
        when_negotiated(|driver| driver.registers.write(common::QUEUE_DESC + 2, Half, 1))
    }),
    (rules::PCI_WIDTH, || when_negotiated(|driver| driver.registers.read(CONFIG + 2, Word))),
    (rules::PCI_WIDTH, || when_enabled(|driver| driver.function().read_config(0xff, Word))),
    (rules::PCI_WIDTH, || {
        when_enabled(|driver| driver.function().bar(1).unwrap().write(12, Byte, 0))
    }),
    (rules::PCI_WIDTH, || on_legacy(|bar| bar.write(legacy::QUEUE_NOTIFY, Word, 0))),
    (rules::PCI_REGISTER, || when_enabled(|driver| driver.registers.read(0x800, Word))),
    (rules::PCI_REGISTER, || when_running(|driver| driver.registers.read(NOTIFY, Half))),
    (rules::PCI_REGISTER, || on_legacy(|bar| bar.read(bar.size() - 1, Byte))),
    (rules::PCI_CAP_LEN, || {
        when_enabled(|driver| {
            driver.function().write_config(header::SIZE + capability::OFFSET, Word, 4)
        })
    }),
    (rules::PCI_RESET, || {
        when_running(|driver| {
            driver.registers.write(common::DEVICE_STATUS, Byte, 0);
            driver.write(STATUS, Status::ACKNOWLEDGE.bits());
        })
    }),
    (rules::PCI_READONLY, || {
        when_enabled(|driver| driver.registers.write(common::DEVICE_FEATURE, Word, 0))
    }),
    (rules::PCI_READONLY, || {
        when_enabled(|driver| driver.registers.write(common::NUM_QUEUES, Half, 2))
    }),
    (rules::PCI_READONLY, || {
        when_enabled(|driver| driver.registers.write(common::CONFIG_GENERATION, Byte, 0))
    }),
    (rules::PCI_READONLY, || {
        when_negotiated(|driver| driver.registers.write(common::QUEUE_NOTIFY_OFF, Half, 0))
    }),
    (rules::PCI_READONLY, || when_running(|driver| driver.registers.write(ISR, Byte, 1))),
    (rules::PCI_READONLY, || on_legacy(|bar| bar.write(legacy::QUEUE_SIZE, Half, 16))),
    (rules::PCI_QUEUE_SIZE, || {
        when_negotiated(|driver| driver.registers.write(common::QUEUE_SIZE, Half, 12))
    }),
    (rules::PCI_QUEUE_SIZE, || {
        violate_with(negotiate(Features::RING_PACKED), |driver| {
            driver.registers.write(common::QUEUE_SIZE, Half, 12);
            driver.device.assert_no_violations();
            driver.registers.write(common::QUEUE_SIZE, Half, 0);
        })
    }),
    (rules::PCI_ENABLE, || {
        when_running(|driver| driver.registers.write(common::QUEUE_ENABLE, Half, 0))
    }),
    (rules::PCI_ENABLE, || {
        when_running(|driver| driver.registers.write(common::QUEUE_DESC, Word, 0))
    }),
    (rules::PCI_ENABLE, || {
        when_running(|driver| driver.registers.write(common::QUEUE_MSIX_VECTOR, Half, 1))
    }),
    (rules::PCI_NOTIFY_ADDR, || when_running(|driver| driver.registers.write(NOTIFY, Half, 1))),
    (rules::PCI_NOTIFY_ADDR, || when_running(|driver| driver.registers.write(NOTIFY + 2, Half, 0))),
    (rules::PCI_NOTIFY_WIDTH, || when_running(|driver| driver.registers.write(NOTIFY, Word, 0))),
    (rules::PCI_NOTIFY_WIDTH, || {
        let driver = negotiate(Features::NOTIFICATION_DATA);
        start_queue(&driver);
        violate_with(driver, |driver| driver.registers.write(NOTIFY, Half, 0))
    }),
    (rules::PCI_CFG_WINDOW, || when_enabled(|driver| read_window(driver, 4, 0, 0))),
    (rules::PCI_CFG_WINDOW, || when_enabled(|driver| read_window(driver, 4, 0, 3))),
    (rules::PCI_CFG_WINDOW, || when_enabled(|driver| read_window(driver, 4, 2, 4))),
    (rules::PCI_CFG_WINDOW, || when_enabled(|driver| read_window(driver, 4, 0x800, 4))),
    (rules::PCI_CFG_WINDOW, || when_enabled(|driver| read_window(driver, 1, 0, 4))),
    (rules::PCI_MSIX_MAP, || {
        when_negotiated(|driver| {
            driver.registers.write(common::QUEUE_MSIX_VECTOR, Half, 2);
            assert_eq!(driver.registers.read(common::QUEUE_MSIX_VECTOR, Half), 0xffff);
        })
    }),
    (rules::PCI_MSIX_MAP, || {
        when_negotiated(|driver| {
            driver.registers.write(common::CONFIG_MSIX_VECTOR, Half, 0);
            start_queue(driver);
        })
    }),
];
