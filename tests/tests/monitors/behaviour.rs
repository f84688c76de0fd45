//! Each preset shows its monitor's behaviour to a driver that is not ours.

use std::sync::{Arc, Mutex};

use virtq::transport::Registers;
use virtq::wire::pci::header;
use virtq::wire::{Features, Status, Width, blk, mmio, net};
use virtq::{Blk, Spin};
use virtq_emu::Interface::{LegacyPci, Mmio, Pci};
use virtq_emu::Monitor::{CloudHypervisor, Firecracker, Firecracker1_16, Kvmtool, Qemu};
use virtq_emu::transport::Interrupt;
use virtq_emu::{
    BlkDevice, ConsoleDevice, Device, GpuDevice, Interface, Machine, Model, Monitor, NetDevice,
    RngDevice, VsockDevice,
};

use virtq_tests::raw_driver::Part::{Readable, Writable};
use virtq_tests::raw_driver::*;

const NO_FEATURES: Features = Features::empty();
const DISK_BYTE: u8 = 0x11;

/// Block request headers for sector 0.
const READ: Part<'_> = Readable(&[0; 16]);
const WRITE: Part<'_> = Readable(&1_u128.to_le_bytes());

fn attach<D: Device>(device: D, monitor: Monitor, interface: Interface) -> RawDriver<D> {
    let model = Model::new(interface).monitor(monitor);
    let driver = RawDriver::new(Machine::new(), device, interface, model);
    driver.probe();
    driver
}

fn attach_disk(monitor: Monitor, interface: Interface) -> RawDriver<BlkDevice> {
    let mut disk = BlkDevice::in_memory(4096);
    disk.memory().unwrap().fill(DISK_BYTE);
    attach(disk, monitor, interface)
}

/// Asserts the offered feature bits, and the maximum size of each queue.
#[track_caller]
fn assert_offer(device: impl Device, monitor: Monitor, feature_bits: &[u32], queue_sizes: &[u32]) {
    let driver = attach(device, monitor, Pci);
    driver.add_status(Status::ACKNOWLEDGE);
    assert_eq!(driver.read_feature_bits(), feature_bits);
    let sizes = (0_u32..).map(|queue| {
        driver.write(QUEUE_SELECT, queue);
        driver.read(QUEUE_SIZE_MAX)
    });
    assert_eq!(Vec::from_iter(sizes.take_while(|&size| size != 0)), queue_sizes);
}

#[test]
fn features_and_queue_sizes_are_the_monitors() {
    let disk = || BlkDevice::in_memory(4096);
    assert_offer(disk(), Qemu, &[2, 4, 6, 9, 10, 13, 14, 28, 29, 32, 40], &[256]);
    assert_offer(disk(), Firecracker, &[6, 10, 12, 29, 32], &[256]);
    assert_offer(disk().with_queues(2), Firecracker1_16, &[29, 32], &[256]);
    assert_offer(disk(), CloudHypervisor, &[2, 6, 9, 10, 13, 14, 28, 29, 32], &[128]);
    assert_offer(disk(), Kvmtool, &[2, 9, 27, 28, 29, 32], &[256]);

    let qemu_bits = [0, 1, 5, 7, 8, 9, 10, 11, 12, 13, 15, 16, 17, 18, 19, 23, 28, 29, 32, 40];
    assert_offer(NetDevice::new(), Qemu, &qemu_bits, &[256, 256, 64]);
    assert_offer(
        NetDevice::new(),
        Firecracker,
        &[0, 1, 5, 7, 8, 10, 11, 12, 15, 29, 32],
        &[256; 2],
    );
    let cloud_hypervisor_bits = [3, 5, 16, 17, 22, 29, 32];
    assert_offer(NetDevice::new(), CloudHypervisor, &cloud_hypervisor_bits, &[256; 3]);
    assert_offer(
        NetDevice::new(),
        Kvmtool,
        &[0, 5, 7, 8, 10, 11, 12, 15, 17, 27, 28, 29, 32],
        &[256; 3],
    );

    assert_offer(RngDevice::seeded(1), Qemu, &[28, 29, 32, 40], &[8]);
    assert_offer(RngDevice::seeded(1), Firecracker, &[32], &[256]);
    assert_offer(VsockDevice::new(), Firecracker, &[29, 32, 35], &[256; 3]);
    assert_offer(VsockDevice::new(), CloudHypervisor, &[32, 35], &[256; 3]);
    assert_offer(ConsoleDevice::multiport(1), Qemu, &[1, 2, 28, 29, 32, 40], &[128, 128, 32, 32]);
    assert_offer(ConsoleDevice::multiport(2), Kvmtool, &[27, 32], &[128; 2]);
    assert_offer(GpuDevice::new(8, 8), Qemu, &[1, 28, 29, 32, 40], &[64, 16]);
}

#[test]
fn seg_max_and_vendor_id_are_the_monitors() {
    for (monitor, vendor_id, seg_max) in [(Qemu, *b"QEMU", 254), (Kvmtool, *b"LKVM", 254)] {
        let driver = attach_disk(monitor, Mmio);
        assert_eq!(driver.registers.read(mmio::VENDOR_ID, Width::Word).to_le_bytes(), vendor_id);
        assert_eq!(driver.registers.read(mmio::CONFIG + 12, Width::Word), seg_max);
    }
}

#[test]
fn model_options_adjust_a_preset() {
    // Firecracker with `cache_type: Writeback`.
    let model = Model::new(Mmio).monitor(Firecracker).with(blk::FLUSH).without(Features::EVENT_IDX);
    let machine = Machine::new();
    let device = machine.attach(BlkDevice::in_memory(4096), model);
    let mut disk = Blk::new(device.transport(), machine.platform()).unwrap();
    disk.flush(Spin).unwrap();
    assert_eq!(device.counters().requests, 1);
    assert!(!disk.device().features().contains(Features::EVENT_IDX));
}

#[test]
#[should_panic = "the Firecracker preset has no console device; it has"]
fn a_device_that_the_monitor_lacks_is_refused() {
    Machine::new().attach(ConsoleDevice::new(), Model::new(Mmio).monitor(Firecracker));
}

#[test]
#[should_panic = "Cloud Hypervisor has no block device on LegacyPci; use one of [Pci]"]
fn an_interface_that_the_monitor_lacks_is_refused() {
    Machine::new()
        .attach(BlkDevice::in_memory(512), Model::new(LegacyPci).monitor(CloudHypervisor));
}

#[test]
#[should_panic = "kvmtool has only 512-byte blocks, not 4096"]
fn a_block_size_that_the_monitor_cannot_report_is_refused() {
    let disk = BlkDevice::in_memory(8192).with_block_size(4096);
    Machine::new().attach(disk, Model::new(Mmio).monitor(Kvmtool));
}

#[test]
#[should_panic = "the driver fails on this monitor"]
fn assert_no_violations_covers_incompatibilities() {
    let driver = attach_disk(Kvmtool, Mmio);
    driver.start(NO_FEATURES, 16, [0]);
    driver.device.assert_no_violations();
}

/// Submits a read, and resets its queue before the device has had a step.
fn reset_queue_during_read(driver: &RawDriver<BlkDevice>) -> virtq::DeviceAddress {
    let [mut ring] = driver.start(Features::RING_RESET, 16, [0]);
    let data = driver.submit(&mut ring, &[READ, Writable(512), Writable(1)])[1];
    driver.write(QUEUE_RESET, 1_u32);
    driver.device.step();
    assert_eq!([driver.read(QUEUE_RESET), driver.read(QUEUE_READY)], [0, 0]);
    assert_eq!(driver.read_memory(data, 512), [UNWRITTEN; 512]);
    data
}

#[test]
fn qemu_completes_block_requests_after_it_confirms_a_queue_reset() {
    let driver = attach_disk(Qemu, Pci);
    let data = reset_queue_during_read(&driver);
    let new_ring = driver.enable_queue(0, 16);
    assert_eq!(driver.collect_used_lens(&new_ring), [513], "a stale completion");
    assert_eq!(driver.read_memory(data, 512), [DISK_BYTE; 512]);
    driver.assert_incompatibility("confirms the reset of queue 0 while 1 requests are in flight");
}

#[test]
fn a_ring_with_a_stale_completion_is_not_served() {
    let driver = attach_disk(Qemu, Pci);
    reset_queue_during_read(&driver);
    let mut new_ring = driver.enable_queue(0, 16);
    driver.submit(&mut new_ring, &[READ, Writable(1024), Writable(1)]);
    assert_eq!(driver.collect_used_lens(&new_ring), [513]);
    driver.assert_incompatibility("confirms the reset of queue 0 while 1 requests are in flight");
}

#[test]
fn qemu_completes_block_requests_before_it_confirms_a_device_reset() {
    let driver = attach_disk(Qemu, Pci);
    let data = reset_queue_during_read(&driver);
    driver.write(STATUS, 0_u32);
    assert_eq!(driver.read_memory(data, 512), [DISK_BYTE; 512]);
}

#[test]
fn qemu_resets_a_network_queue_and_an_idle_block_queue() {
    let driver = attach(NetDevice::new(), Qemu, Pci);
    let [mut ring] = driver.start(Features::RING_RESET, 16, [0]);
    let buffer = driver.submit(&mut ring, &[Writable(1526)])[0];
    driver.device.with(|host| host.inject(&[1; 60])).unwrap();
    driver.write(QUEUE_RESET, 1_u32);
    assert_eq!(driver.read(QUEUE_RESET), 0);
    driver.device.step();
    assert_eq!(driver.read_memory(buffer, 1526), [UNWRITTEN; 1526]);
    driver.device.assert_no_violations();

    let driver = attach_disk(Qemu, Pci);
    driver.start(Features::RING_RESET, 16, [0]);
    driver.write(QUEUE_RESET, 1_u32);
    driver.device.assert_no_violations();
}

#[test]
fn qemu_ignores_a_queue_reset_on_mmio() {
    let driver = attach_disk(Qemu, Mmio);
    driver.start(Features::RING_RESET, 16, [0]);
    driver.write(QUEUE_RESET, 1_u32);
    assert_eq!([driver.read(QUEUE_RESET), driver.read(QUEUE_READY)], [0, 1]);
    driver.assert_incompatibility("has no QueueReset register");
}

#[test]
fn firecracker_receives_only_into_65562_bytes_of_buffers() {
    for monitor in [Firecracker, Firecracker1_16] {
        for features in [NO_FEATURES, net::MRG_RXBUF] {
            let driver = attach(NetDevice::new(), monitor, Mmio);
            let [mut ring, _] = driver.start(features, 16, [0, 1]);
            driver.device.with(|host| host.inject(&[1; 60]).and(host.inject(&[2; 60]))).unwrap();
            driver.submit(&mut ring, &[Writable(65562 - 1526 - 1)]);
            driver.submit(&mut ring, &[Writable(1526)]);
            assert_eq!(driver.collect_used_lens(&ring).len(), 0);
            driver.assert_incompatibility(
                "until 65562 bytes of buffers are posted, and queue 0 has 65561",
            );

            // One frame takes the buffers below the threshold again, which is no fault.
            driver.submit(&mut ring, &[Writable(1526)]);
            assert_eq!(driver.collect_used_lens(&ring), [72]);
            driver.device.assert_no_violations();
        }
    }
}

#[test]
fn firecracker_returns_a_short_receive_buffer_unused() {
    let driver = attach(NetDevice::new(), Firecracker, Mmio);
    let [mut ring, _] = driver.start(NO_FEATURES, 64, [0, 1]);
    (0..50).for_each(|_| _ = driver.submit(&mut ring, &[Writable(1525)]));
    driver.device.with(|host| host.inject(&[1; 60])).unwrap();
    assert_eq!(driver.collect_used_lens(&ring), [0]);
    driver.assert_incompatibility("returns a receive buffer of 1525 bytes unused");
}

#[test]
fn firecracker_takes_the_third_descriptor_as_the_status() {
    let driver = attach_disk(Firecracker, Mmio);
    let [mut ring] = driver.start(NO_FEATURES, 16, [0]);
    let parts = driver.submit(&mut ring, &[READ, Writable(512), Writable(512), Writable(1)]);
    assert_eq!(driver.collect_used_lens(&ring), [513]);
    assert_eq!(driver.read_memory(parts[1], 512), [DISK_BYTE; 512]);
    assert_eq!(driver.read_memory(parts[2], 2), [blk::S_OK, UNWRITTEN]);
    assert_eq!(driver.read_memory(parts[3], 1), [UNWRITTEN]);
    driver.assert_incompatibility("a request has lengths [16, 512, 512, 1]");

    driver.submit(&mut ring, &[WRITE, Readable(&[7; 512]), Readable(&[7; 512]), Writable(1)]);
    driver.submit(&mut ring, &[READ, Writable(513)]);
    assert_eq!(driver.collect_used_lens(&ring), [513, 0, 0]);
    driver.device.with(|host| assert_eq!(host.memory().unwrap()[0], DISK_BYTE));
}

#[test]
fn firecracker_takes_one_status_bit_a_write() {
    for interface in [Mmio, Pci] {
        let driver = attach_disk(Firecracker, interface);
        driver.add_status(Status::ACKNOWLEDGE | Status::DRIVER);
        assert_eq!(driver.read_status(), Status::empty());
        driver.assert_incompatibility(
            "ignores a status write that goes from 0 to ACKNOWLEDGE|DRIVER",
        );
    }
}

#[test]
fn firecracker_needs_every_queue_enabled() {
    let driver = attach(VsockDevice::new(), Firecracker, Mmio);
    driver.start(NO_FEATURES, 16, [0, 1]);
    assert!(driver.read_status().contains(Status::NEEDS_RESET));
    driver.assert_incompatibility("because queue 2 is not enabled");
}

#[test]
fn firecracker_cannot_disable_a_queue() {
    let driver = attach_disk(Firecracker, Mmio);
    driver.start(NO_FEATURES, 16, [0]);
    driver.write(QUEUE_READY, 0_u32);
    assert_eq!(driver.read(QUEUE_READY), 1);
    driver.assert_incompatibility("ignores QueueReady = 0 for queue 0");
}

#[test]
fn only_firecracker_1_16_serves_requests_after_a_reset() {
    for (monitor, interface) in
        [Firecracker, Firecracker1_16].map(|monitor| [(monitor, Mmio), (monitor, Pci)]).concat()
    {
        let driver = attach_disk(monitor, interface);
        let [mut ring] = driver.start(NO_FEATURES, 16, [0]);
        let running = driver.read_status();
        driver.submit(&mut ring, &[READ, Writable(512), Writable(1)]);
        driver.write(STATUS, 0_u32);

        let is_ignored = monitor == Firecracker1_16;
        let status = if is_ignored && interface == Mmio {
            running | Status::FAILED
        } else {
            Status::empty()
        };
        assert_eq!(driver.read_status(), status);
        assert_eq!(driver.read(QUEUE_READY), u32::from(is_ignored));
        assert_eq!(driver.collect_used_lens(&ring).len(), usize::from(is_ignored));
        assert_eq!(driver.device.report().contains("cannot reset a device"), is_ignored);
        driver.add_status(Status::ACKNOWLEDGE);
        assert_eq!(driver.read_status(), if is_ignored { status } else { Status::ACKNOWLEDGE });

        // A new transport stands for a new virtual machine.
        drop(driver.device.transport());
        assert_eq!(driver.device.status(), Status::empty());
    }
}

#[test]
fn firecracker_and_cloud_hypervisor_interrupt_by_msix_only() {
    for &monitor in Monitor::ALL {
        for uses_msix in [false, true] {
            let driver = attach_disk(monitor, Pci);
            let pin = driver.function().read_config(header::INTERRUPT_PIN, Width::Byte);
            assert_eq!(pin, u32::from(matches!(monitor, Qemu | Kvmtool)), "{monitor}");
            if uses_msix {
                driver.enable_msix(&[0]);
            }
            let [mut ring] =
                driver.start(NO_FEATURES, if monitor == Kvmtool { 256 } else { 16 }, [0]);
            driver.submit(&mut ring, &[READ, Writable(512), Writable(1)]);
            assert_eq!(driver.collect_used_lens(&ring).len(), 1);
            let is_lost = pin == 0 && !uses_msix;
            assert_eq!(driver.device.counters().interrupts, u64::from(!is_lost), "{monitor}");
            assert_eq!(driver.device.report().contains("by MSI-X only"), is_lost);
            driver.device.assert_no_violations();
        }
    }
}

#[test]
fn cloud_hypervisor_numbers_the_control_interrupt_from_the_enabled_queues() {
    for (monitor, expected_vector) in [(CloudHypervisor, 2), (Qemu, 4)] {
        let driver = attach(NetDevice::new().with_pairs(2), monitor, Pci);
        let vectors = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&vectors);
        driver.device.on_interrupt(move |interrupt| {
            if let Interrupt::Message(message) = interrupt {
                seen.lock().unwrap().push(message.data);
            }
        });
        driver.enable_msix(&[0, 1, 2, 3, 4]);
        let [_, _, mut control] = driver.start(net::CTRL_VQ | net::MQ, 16, [0, 1, 4]);
        // VQ_PAIRS_SET, with one pair.
        driver.submit(&mut control, &[Readable(&[4, 0]), Readable(&[1, 0]), Writable(1)]);
        assert_eq!(driver.collect_used_lens(&control), [1]);
        assert_eq!(*vectors.lock().unwrap(), [expected_vector]);
    }
}

#[test]
fn cloud_hypervisor_discards_writes_while_the_status_is_0() {
    let driver = attach(RngDevice::seeded(1), CloudHypervisor, Pci);
    assert_eq!(driver.read_feature_bits().len(), 0);
    assert!(driver.device.report().contains("feature word 1 reads as word 0"));
    driver.add_status(Status::ACKNOWLEDGE);
    assert_eq!(driver.read_feature_bits(), [32]);
}

#[test]
fn firecracker_reports_no_configuration_change_in_the_isr() {
    for (monitor, expected_isr) in [(Firecracker, 0), (CloudHypervisor, 2)] {
        let driver = attach_disk(monitor, Pci);
        driver.enable_msix(&[0]);
        driver.start(NO_FEATURES, 16, [0]);
        driver.device.with(|host| host.resize(8192)).unwrap();
        // The emulated function has its ISR on the second page of the BAR.
        assert_eq!(driver.registers.read(0x1000, Width::Byte), expected_isr);
    }
}

#[test]
fn cloud_hypervisor_needs_a_descriptor_for_the_status() {
    let driver = attach_disk(CloudHypervisor, Pci);
    let [mut ring] = driver.start(blk::SEG_MAX, 16, [0]);
    driver.submit(&mut ring, &[READ, Writable(512), Writable(512), Writable(1)]);
    let parts = driver.submit(&mut ring, &[READ, Writable(513)]);
    assert_eq!(driver.collect_used_lens(&ring), [1025, 1]);
    assert_eq!(driver.read_memory(parts[1], 2), [blk::S_IOERR, UNWRITTEN]);
    driver.assert_incompatibility("a request has lengths [16, 513]");
}

#[test]
fn a_queue_that_is_enabled_after_driver_ok_is_served_only_by_qemu() {
    for monitor in [Qemu, Firecracker, CloudHypervisor] {
        let driver = attach(BlkDevice::in_memory(4096).with_queues(2), monitor, Pci);
        driver.start(blk::MQ, 16, [0]);
        let mut ring = driver.enable_queue(1, 16);
        driver.submit(&mut ring, &[READ, Writable(512), Writable(1)]);
        assert_eq!(driver.collect_used_lens(&ring).len(), usize::from(monitor == Qemu));
        assert_eq!(driver.device.incompatibilities().is_empty(), monitor == Qemu);
    }
}

#[test]
fn kvmtool_ignores_the_queue_size() {
    for interface in [Mmio, Pci] {
        let driver = attach_disk(Kvmtool, interface);
        let [mut ring] = driver.start(NO_FEATURES, 128, [0]);
        driver.submit(&mut ring, &[READ, Writable(512), Writable(1)]);
        assert_eq!(driver.collect_used_lens(&ring).len(), 0);
        assert_eq!(driver.read(QUEUE_SIZE_MAX), 256);
        driver.assert_incompatibility("ignores the size 128 of queue 0, and uses 256 entries");
    }
}

#[test]
fn kvmtool_reports_the_bytes_transferred_as_the_used_length() {
    let driver = attach_disk(Kvmtool, Pci);
    let [mut ring] = driver.start(NO_FEATURES, 256, [0]);
    driver.submit(&mut ring, &[READ, Writable(512), Writable(1)]);
    assert_eq!(driver.collect_used_lens(&ring), [512]);
    assert!(!driver.device.report().contains("used length"), "512 fits the read's buffers");
    driver.submit(&mut ring, &[WRITE, Readable(&[7; 1024]), Writable(1)]);
    assert_eq!(driver.collect_used_lens(&ring), [512, 1024]);
    let report = driver.device.report();
    let note = "kvmtool reports used length 1024 on queue 0, for a chain with 1 writable bytes";
    assert!(report.contains(note), "{report}");

    let driver = attach(NetDevice::new(), Kvmtool, Pci);
    let [mut ring] = driver.start(NO_FEATURES, 256, [1]);
    driver.submit(&mut ring, &[Readable(&[0; 72])]);
    assert_eq!(driver.collect_used_lens(&ring), [72]);
    assert!(driver.device.report().contains("used length 72 on queue 1"));
    driver.device.assert_no_violations();
}
