//! Departures from the standard that real monitors have.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use virtq::pci::BarRegion;
use virtq::transport::QueueLimit;
use virtq::wire::pci::common;
use virtq::wire::{QueueIndex, QueueSize, Status, mmio};
use virtq::{Blk, Error, Options, Pci, Spin, Transport};
use virtq_emu::{Attached, BlkDevice, Device, Interface, Machine, Model};
use virtq_tests::TrackingPlatform;

use crate::fixture::Access::{Read, Write};
use crate::fixture::*;

/// A hook that drops the first reset after `DRIVER_OK`, and reports status 0 from then on.
fn ignore_reset(interface: Interface) -> impl Fn(Access, &dyn Fn() -> u32) -> u32 + Clone {
    let is_active = Arc::new(AtomicBool::new(false));
    let is_ignored = Arc::new(AtomicBool::new(false));
    let status_address = status_register(interface);
    move |access, pass| match access {
        Write(address, _, status) if address == status_address => {
            if is_active.load(Relaxed) {
                is_ignored.fetch_or(status == 0, Relaxed);
                return 0;
            }
            is_active.store(status & u32::from(Status::DRIVER_OK.bits()) != 0, Relaxed);
            pass()
        }
        Read(address, _) if address == status_address && is_ignored.load(Relaxed) => 0,
        _ => pass(),
    }
}

#[test]
fn status_0_with_an_enabled_queue_does_not_confirm_a_reset() {
    for interface in Interface::ALL {
        let (machine, device) = attach_disk(interface);
        let platform = TrackingPlatform::new(&machine);
        let transport = hook_transport(&device, interface, ignore_reset(interface));
        drop(Blk::new(transport, platform.clone()).unwrap());
        assert!(device.status().contains(Status::DRIVER_OK));
        assert_ne!(
            platform.live_count(),
            0,
            "{interface:?}: the ring of a running device is freed"
        );
    }
}

#[test]
fn any_enabled_queue_leaves_a_reset_unconfirmed() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let transport = hook_transport(&device, interface, ignore_reset(interface));
        let mut setup = IndexDriver::start_setup(transport, machine.platform()).unwrap();
        let queue = IndexDriver::create_queue(&mut setup, IndexDevice::QUEUES - 1).unwrap();
        setup.finish().unwrap();
        assert_eq!(queue.close(drop), Err(Error::ResetTimedOut), "{interface:?}");
    }
}

#[test]
fn a_second_driver_is_refused_by_a_device_that_did_not_reset() {
    for interface in [Interface::Pci, Interface::LegacyPci] {
        let (machine, device) = attach_disk(interface);
        let (function, hook) = (raw_function(&device), ignore_reset(interface));
        let attach = || Blk::new(hook_function(&function, &[], hook.clone()), machine.platform());
        drop(attach().unwrap());
        assert_eq!(attach().err(), Some(Error::ResetTimedOut), "{interface:?}");
    }
}

#[test]
fn polling_a_reset_visits_each_disabled_queue_once() {
    let (_machine, device) = attach_disk(Interface::Pci);
    let (selected, select_count) = (AtomicU32::new(0), Arc::new(AtomicU32::new(0)));
    let counter = Arc::clone(&select_count);
    let transport = hook_transport(&device, Interface::Pci, move |access, pass| match access {
        Read(address, _) if address == locate_modern(common::NUM_QUEUES) => 0xffff,
        Read(address, _) if address == locate_modern(common::QUEUE_ENABLE) => {
            (selected.load(Relaxed) == 0x8000).into()
        }
        Write(address, _, queue) if address == locate_modern(common::QUEUE_SELECT) => {
            selected.store(queue, Relaxed);
            counter.fetch_add(1, Relaxed)
        }
        _ => pass(),
    });
    assert!((0..100).all(|_| !transport.is_reset_complete()));
    assert!(select_count.load(Relaxed) < 0xffff + 100);
}

/// A transport to a device that uses `FIXED_SIZE` entries whatever the driver writes, as kvmtool's do.
fn hook_fixed_size(device: &Attached<impl Device>, interface: Interface) -> impl Transport {
    hook_transport(device, interface, |access, pass| match access {
        Read(address, _) if address == mmio::VENDOR_ID as u64 => u32::from_le_bytes(*b"LKVM"),
        Write(address, _, size)
            if [mmio::QUEUE_NUM as u64, locate_modern(common::QUEUE_SIZE)].contains(&address)
                && size != u32::from(FIXED_SIZE.get()) =>
        {
            0
        }
        _ => pass(),
    })
}

const FIXED_SIZE: QueueSize = QueueSize::new(256).unwrap();

#[test]
fn a_device_that_ignores_the_queue_size_gets_its_own() {
    for interface in Interface::ALL {
        let machine = Machine::new();
        let model = Model::new(interface).max_queue_size(FIXED_SIZE);
        let device = machine.attach(BlkDevice::in_memory(1 << 16), model);
        let limit = hook_fixed_size(&device, interface).queue_limit(QueueIndex(0));
        assert_eq!(limit, Some(QueueLimit::Exactly(FIXED_SIZE)), "{interface:?}");

        let (transport, options) =
            (hook_fixed_size(&device, interface), Options::new().queue_size(16));
        let mut disk: Blk = Blk::with_options(transport, machine.platform(), options).unwrap();
        for sector in 0..40 {
            disk.write(sector, &[7; 512], Spin).unwrap();
        }
        device.assert_no_violations();
    }
}

#[test]
fn testing_the_pci_queue_size_leaves_the_maximum_unchanged() {
    for entries in [1, 2, 256] {
        let max_size = QueueSize::new(entries).unwrap();
        let (_machine, device) =
            IndexDevice::attach(Model::new(Interface::Pci).max_queue_size(max_size));
        let transport = device.transport();
        for _ in 0..2 {
            assert_eq!(transport.queue_limit(QueueIndex(0)), Some(QueueLimit::UpTo(max_size)));
        }
    }
}

#[test]
fn a_bar_above_4_gib_is_reported_with_a_remedy_that_works() {
    let (machine, device) = attach_disk(Interface::Pci);
    let raw = raw_function(&device);
    let map_low = |region: BarRegion| raw.window(region).filter(|_| region.address >> 32 == 0);
    // SAFETY: nothing else drives the function.
    let probe = || unsafe { Pci::probe(raw.function().unwrap(), map_low) };
    let message = probe().unwrap_err().to_string();
    assert!(
        message.contains("BAR 4 is above 4 GiB") && message.contains("assign_bars"),
        "{message}"
    );

    // SAFETY: the function is not in use.
    unsafe { virtq::pci::assign_bars(&raw, crate::bus::APERTURES) }.unwrap();
    let mut disk = Blk::new(probe().unwrap().unwrap(), machine.platform()).unwrap();
    disk.write(0, &[3; 512], Spin).unwrap();
}
