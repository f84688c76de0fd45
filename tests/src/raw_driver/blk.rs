//! A virtio-mmio block driver with one ring at fixed addresses, so that a test can overwrite any field.

use virtq::wire::{DeviceAddress, Features, QueueAreas, QueueSize, mmio};
use virtq_emu::guest::Threading;
use virtq_emu::{BlkDevice, Interface, Machine, Model, Violation};

use super::registers::RawDriver;

/// The machine's memory.
pub const RAM: (DeviceAddress, usize) = (DeviceAddress::new(1 << 32), 1 << 20);
/// The queue size.
pub const SIZE: u16 = 8;

/// The descriptor area. The ring has the legacy layout, which a modern device accepts too.
pub const DESCRIPTORS: u64 = RAM.0.get() + 0x1000;
/// The driver area.
pub const AVAILABLE: u64 = DESCRIPTORS + 16 * SIZE as u64;
/// The device area.
pub const USED: u64 = DESCRIPTORS + 0x1000;
/// The request header.
pub const HEADER: u64 = DESCRIPTORS + 0x2000;
/// The data and the status byte.
pub const DATA: u64 = DESCRIPTORS + 0x3000;
/// An indirect table.
pub const TABLE: u64 = DESCRIPTORS + 0x4000;

/// `VIRTQ_DESC_F_NEXT`.
pub const NEXT: u16 = 1;
/// `VIRTQ_DESC_F_WRITE`.
pub const WRITE: u16 = 2;
/// `VIRTQ_DESC_F_INDIRECT`.
pub const INDIRECT: u16 = 4;
/// `VIRTQ_DESC_F_AVAIL`.
pub const AVAIL: u16 = 1 << 7;
/// `VIRTQ_DESC_F_USED`.
pub const USED_MARK: u16 = 1 << 15;

/// The minimum features for a split ring.
pub const SPLIT: Features = Features::VERSION_1;
/// The minimum features for a packed ring.
pub const PACKED: Features = SPLIT.union(Features::RING_PACKED);

/// Each constructor stops at one stage of initialization.
pub type RawBlkDriver = RawDriver<BlkDevice>;

impl RawBlkDriver {
    /// Has accessed no register.
    pub fn attached(model: Model, threading: Threading) -> Self {
        let machine = Machine::with_memory(&[RAM], threading).unwrap();
        Self::new(machine, BlkDevice::in_memory(64 << 10), Interface::Mmio, model)
    }

    /// Has read the identification registers.
    pub fn probed(model: Model) -> Self {
        let driver = Self::attached(model, Threading::Stepped);
        driver.probe();
        driver
    }

    /// Has set `ACKNOWLEDGE` and `DRIVER` on a modern device.
    pub fn acknowledged() -> Self {
        let driver = Self::probed(Model::new(Interface::Mmio));
        driver.acknowledge();
        driver
    }

    /// Has set `FEATURES_OK`.
    pub fn negotiated(features: Features) -> Self {
        let driver = Self::acknowledged();
        driver.confirm_features(features);
        driver
    }

    /// Has set `DRIVER_OK`, with one queue.
    pub fn running(features: Features) -> Self {
        Self::running_on(Model::new(Interface::Mmio), Threading::Stepped, features)
    }

    /// As [`Self::running`], on `model`.
    pub fn running_on(model: Model, threading: Threading, features: Features) -> Self {
        let driver = Self::attached(model, threading);
        driver.probe();
        driver.acknowledge();
        driver.confirm_features(features);
        driver.start_at(&Self::areas());
        driver
    }

    /// Has set `DRIVER_OK` on a legacy device, with `pfn` in `QueuePFN`.
    pub fn running_legacy(pfn: u32) -> Self {
        let driver = Self::probed(Model::new(Interface::LegacyMmio));
        driver.acknowledge();
        driver.write_mmio(mmio::GUEST_PAGE_SIZE, 4096);
        driver.write_mmio(mmio::QUEUE_NUM, SIZE.into());
        driver.write_mmio(mmio::QUEUE_ALIGN, 4096);
        driver.write_mmio(mmio::QUEUE_PFN, pfn);
        driver.write_mmio(mmio::STATUS, 7);
        driver
    }

    /// The ring's fixed addresses.
    pub fn areas() -> QueueAreas {
        let [descriptors, driver, device] = [DESCRIPTORS, AVAILABLE, USED].map(DeviceAddress::new);
        QueueAreas { size: QueueSize::new(SIZE).unwrap(), descriptors, driver, device }
    }

    /// Resets the device, and sets `ACKNOWLEDGE` and `DRIVER` without reading the status.
    pub fn acknowledge(&self) {
        [0, 1, 3].into_iter().for_each(|status| self.write_mmio(mmio::STATUS, status));
    }

    /// Writes exactly `features`, sets `FEATURES_OK`, and reads the status back.
    pub fn confirm_features(&self, features: Features) {
        self.write_features(features);
        self.write_mmio(mmio::STATUS, 11);
        self.read_status();
    }

    /// Enables the queue, and sets `DRIVER_OK` without reading the status.
    pub fn start_at(&self, areas: &QueueAreas) {
        self.enable_queue_at(areas);
        self.write_mmio(mmio::STATUS, 15);
    }

    /// Writes a split read of sector 0 in descriptors `head` and `tail`.
    pub fn write_chain(&self, head: u16, tail: u16) {
        self.write_descriptor(DESCRIPTORS, head, HEADER, 16, [NEXT, tail]);
        self.write_descriptor(DESCRIPTORS, tail, DATA, 513, [WRITE, 0]);
    }

    /// Publishes `head` as a split ring's request number `index`.
    pub fn publish_head(&self, index: u16, head: u16) {
        self.publish_head_at(&Self::areas(), index, head);
    }

    /// Writes and publishes a split ring's first request.
    pub fn publish_read(&self) {
        self.write_chain(0, 1);
        self.publish_head(0, 0);
    }

    /// Writes a packed read of sector 0 from `slot` on, with `marks` as its `AVAIL` and `USED` flags.
    pub fn publish_packed_read(&self, slot: u16, id: u16, marks: u16) {
        self.write_descriptor(DESCRIPTORS, slot + 1, DATA, 513, [id, WRITE | marks]);
        self.write_descriptor(DESCRIPTORS, slot, HEADER, 16, [id, NEXT | marks]);
    }

    /// Notifies queue 0.
    pub fn kick(&self) {
        self.notify(0);
    }

    /// Steps the device often enough for the checker to report a missing kick.
    pub fn settle(&self) {
        (0..200).for_each(|_| _ = self.device.step());
    }

    /// Kicks, steps the device, and returns the only violation.
    #[track_caller]
    pub fn trigger_violation(&self) -> Violation {
        self.kick();
        self.settle();
        self.expect_violation()
    }

    /// Asserts that there is exactly one violation, and returns it.
    #[track_caller]
    pub fn expect_violation(&self) -> Violation {
        let mut violations = self.device.violations();
        assert_eq!(violations.len(), 1, "{}", self.device.report());
        violations.remove(0)
    }
}
