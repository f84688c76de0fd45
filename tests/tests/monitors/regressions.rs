//! The drivers, in the situations where one monitor departs from the standard.

use std::alloc::Layout;

use virtq::blk::Request;
use virtq::dma::Usage;
use virtq::net::NetOptions;
use virtq::{Blk, Buffer, Error, Net, Options, Platform};
use virtq_emu::{BlkDevice, Interface, Monitor, NetDevice};

use crate::fixture::{CallStyle, Case, MonitorFixture, for_each_case_of};

type Block = [u8; 256];

const CANARY: Block = [0xc5; _];

/// A disk whose every byte is 0x11.
fn make_disk(
    monitor: Monitor,
    interface: Interface,
    style: CallStyle,
) -> MonitorFixture<BlkDevice> {
    let mut disk = BlkDevice::in_memory(1 << 16).with_queues(2);
    disk.memory().unwrap().fill(0x11);
    MonitorFixture::new(Case { monitor, interface, uses_msix: false, style }, disk)
}

fn submit_reads(fixture: &MonitorFixture<BlkDevice>, disk: &mut Blk) {
    for block in 0..4 {
        let buffer = Buffer::new(&fixture.platform, 4096).unwrap();
        disk.submit(Request::read(8 * block, buffer)).unwrap();
    }
    disk.kick();
}

/// Takes all of the pool's free memory, lets the device run, and checks that it wrote none of it.
fn assert_free_memory_is_untouched(fixture: &MonitorFixture<BlkDevice>) {
    // Plain regions, since a stray write could corrupt the bookkeeping of a `Buffer`.
    let layout = Layout::new::<Block>();
    let blocks: Vec<_> = std::iter::from_fn(|| fixture.platform.alloc_shared(layout, Usage::Ring))
        .map(|region| region.pointer.cast::<Block>())
        .collect();
    assert!(!blocks.is_empty());
    // SAFETY: each block is allocated and never freed, and the device runs only in `step`.
    let damaged_count = unsafe {
        blocks.iter().for_each(|block| block.write(CANARY));
        while fixture.device.step() {}
        blocks.iter().filter(|block| block.read() != CANARY).count()
    };
    assert_eq!(damaged_count, 0, "free blocks were overwritten");
}

#[test]
fn dropping_one_block_queue_on_qemu_frees_nothing_in_flight() {
    let fixture = make_disk(Monitor::Qemu, Interface::Pci, CallStyle::Spin);
    let (transport, platform) = (fixture.transport(), fixture.platform.clone());
    let mut queues: Vec<Blk> =
        Blk::with_queues(transport, platform, Options::new(), 2).unwrap().collect();
    let mut dropped = queues.pop().unwrap();
    submit_reads(&fixture, &mut dropped);
    drop(dropped);
    assert_free_memory_is_untouched(&fixture);
    fixture.device.assert_no_violations();
}

#[test]
fn dropping_a_disk_frees_nothing_that_the_monitor_still_uses() {
    for &monitor in Monitor::ALL {
        for &interface in monitor.interfaces(virtq::wire::DeviceType::BLOCK) {
            let fixture = make_disk(monitor, interface, CallStyle::Spin);
            let mut disk = Blk::new(fixture.transport(), fixture.platform.clone()).unwrap();
            submit_reads(&fixture, &mut disk);
            drop(disk);
            assert_free_memory_is_untouched(&fixture);
            fixture.device.assert_no_violations();
        }
    }
}

#[test]
fn a_reset_of_firecracker_1_16_is_unconfirmed() {
    for interface in [Interface::Mmio, Interface::Pci] {
        let fixture = make_disk(Monitor::Firecracker1_16, interface, CallStyle::Spin);
        let disk = Blk::new(fixture.transport(), fixture.platform.clone()).unwrap();
        assert_eq!(disk.close(drop), Err(Error::ResetTimedOut));
    }
}

#[test]
fn sleeping_without_msix_is_an_error_that_names_probe_msix() {
    for monitor in [Monitor::Firecracker, Monitor::Firecracker1_16, Monitor::CloudHypervisor] {
        let fixture = make_disk(monitor, Interface::Pci, CallStyle::Halt);
        let mut disk = Blk::new(fixture.transport(), fixture.platform.clone()).unwrap();
        fixture.connect_interrupts(disk.device());
        let assert_names_remedy = |result: Result<(), Error>| {
            let message = result.unwrap_err().to_string();
            assert!(message.contains("probe_msix"), "{message}");
        };
        // A request that completes before the driver sleeps may succeed.
        let mut sector = [0; 512];
        assert_names_remedy(
            (0..8).try_for_each(|_| disk.read(0, &mut sector, fixture.make_halt_wait())),
        );
        assert_names_remedy(
            (0..8).try_for_each(|_| fixture.block_on(disk.read_async(0, &mut sector))),
        );
    }
}

#[test]
fn opening_fewer_pairs_than_are_offered_completes() {
    for monitor in [Monitor::Qemu, Monitor::CloudHypervisor, Monitor::Kvmtool] {
        for_each_case_of(
            monitor,
            || NetDevice::new().with_pairs(4),
            |fixture| {
                let options = NetOptions::new().pairs(2).buffers(4, 4);
                let platform = fixture.platform.clone();
                let mut net = Net::with_options(fixture.transport(), platform, options).unwrap();
                fixture.connect_interrupts(net.device());
                let control = &mut net.control;
                let pair_count = match fixture.case.style {
                    CallStyle::Spin => {
                        control.open_pairs(fixture.make_spin_wait()).unwrap().count()
                    }
                    CallStyle::Halt => {
                        control.open_pairs(fixture.make_halt_wait()).unwrap().count()
                    }
                    CallStyle::Async => {
                        fixture.block_on(control.open_pairs_async()).unwrap().count()
                    }
                };
                assert_eq!(pair_count, 1);
            },
        );
    }
}
