//! The block driver of `virtio-drivers` on the monitor presets.

use std::mem::ManuallyDrop;

use virtq_emu::{Interface, Model, Monitor};

use super::{exercise_disk, start_disk};

#[test]
fn the_block_driver_works_on_qemu() {
    let (device, disk) = start_disk(Model::new(Interface::Mmio).monitor(Monitor::Qemu));
    assert_eq!(exercise_disk(&device, disk), ["init.features-ok"]);
    assert!(device.incompatibilities().is_empty(), "{}", device.report());
}

#[test]
fn the_block_driver_works_on_firecracker() {
    let (device, disk) = start_disk(Model::new(Interface::Mmio).monitor(Monitor::Firecracker));
    // Dropping it would wait for ever for QueueReady to read 0, which Firecracker never does.
    let mut disk = ManuallyDrop::new(disk);
    let mut sector = [0; 512];
    disk.write_blocks(1, &[7; 512]).unwrap();
    disk.read_blocks(1, &mut sector).unwrap();
    assert_eq!(sector, [7; 512]);
    assert!(device.incompatibilities().is_empty(), "{}", device.report());
}

#[test]
fn kvmtool_ignores_the_queue_size() {
    let (device, disk) = start_disk(Model::new(Interface::Mmio).monitor(Monitor::Kvmtool));
    drop(disk);
    let messages = device.incompatibilities();
    assert!(messages[0].contains("ignores the size 16 of queue 0"), "{messages:#?}");
}
