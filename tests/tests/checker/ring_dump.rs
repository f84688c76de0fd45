//! Rings as text.

use virtq::wire::{DeviceAddress, Features, QueueSize, RingFormat, RingLayout};
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::draw;

use virtq_tests::raw_driver::blk::*;

#[test]
fn a_packed_ring_is_drawn_from_memory_alone() {
    let features = PACKED | Features::INDIRECT_DESC;
    let driver = RawBlkDriver::running(features);
    driver.publish_packed_read(0, 7, AVAIL);
    driver.kick();
    driver.settle();
    driver.write_descriptor(TABLE, 0, HEADER, 16, [0, 0]);
    driver.write_descriptor(DESCRIPTORS, 2, TABLE, 16, [3, INDIRECT | AVAIL]);
    let expected = "\
packed ring of 8, descriptors at 0x100001000
  driver event at 0x100001080: notify always
  device event at 0x100002000: notify always
    0: 513 bytes at 0x100003000, WRITE|AVAIL|USED, id 7
    1: 513 bytes at 0x100004000, WRITE|AVAIL, id 7
    2: 16 bytes at 0x100005000, INDIRECT|AVAIL, id 3
          table 0: 16 bytes at 0x100003000";
    assert_eq!(draw(&driver.memory, &RawBlkDriver::areas(), features).unwrap(), expected);
}

/// What a finished chain points to may be the driver's again.
#[test]
fn a_device_reads_only_the_tables_of_chains_that_are_offered() {
    let driver = RawBlkDriver::running(SPLIT | Features::INDIRECT_DESC);
    driver.write_descriptor(TABLE, 0, HEADER, 16, [NEXT, 1]);
    driver.write_descriptor(TABLE, 1, DATA, 513, [WRITE, 0]);
    driver.write_descriptor(DESCRIPTORS, 0, TABLE, 32, [INDIRECT, 0]);
    driver.publish_head(0, 0);
    assert!(driver.device.report().contains("table 1: 513 bytes"));
    driver.kick();
    driver.settle();
    let report = driver.device.report();
    assert!(report.contains("INDIRECT") && !report.contains("table 1"), "{report}");
}

#[test]
fn any_bytes_produce_a_short_ring_dump() {
    let mut random = fastrand::Rng::with_seed(1);
    let (base, mut bytes) = (DeviceAddress::new(0), vec![0; 1 << 16]);
    let memory = GuestMemory::new(&[(base, 1 << 20)]).unwrap();
    for round in 0..200 {
        // Sparse bytes make indices and addresses that lead somewhere.
        let odds = random.u8(1..8);
        bytes.fill_with(
            || if random.u8(..odds) == 0 { random.u8(..=[7, 255][round % 2]) } else { 0 },
        );
        memory.write(base, &bytes).unwrap();
        let features = [SPLIT, PACKED][round / 2 % 2];
        let size = QueueSize::new(1 << random.u8(0..=15)).unwrap();
        let areas =
            RingLayout::modern(RingFormat::from_features(features), size).to_areas(base, size);
        assert!(draw(&memory, &areas, features).unwrap().lines().count() < 200);
    }
}
