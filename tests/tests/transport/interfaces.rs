//! What a driver does through each interface when all goes well.

use virtq::transport::Registers;
use virtq::wire::Width::{Half, Word};
use virtq::wire::pci::common;
use virtq::wire::{Le64, QueueIndex, QueueSize, Status, mmio};
use virtq::{Blk, Error, Features, Options, Spin, Transport};
use virtq_emu::{Interface, Machine, Model};
use virtq_tests::missing_features;
use virtq_tests::violations::pci::NOTIFY;

use crate::fixture::Access::{Read, Write};
use crate::fixture::*;

#[test]
fn a_disk_works_on_every_interface() {
    for interface in Interface::ALL {
        for masked in [Features::empty(), Features::RING_PACKED | Features::NOTIFICATION_DATA] {
            let (machine, device) = attach_disk(interface);
            let options = Options::new().without(masked);
            let mut disk: Blk =
                Blk::with_options(device.transport(), machine.platform(), options).unwrap();
            let is_modern = disk.device().features().contains(Features::VERSION_1);
            assert_eq!((is_modern, disk.capacity().0), (!interface.is_legacy(), 128));
            // Enough to go round the ring.
            for round in 0..300u16 {
                let (sector, mut back) = (usize::from(round % 128), [0; 512]);
                let data: [u8; 512] = std::array::from_fn(|index| index as u8 ^ round as u8);
                disk.write(sector as u64, &data, Spin).unwrap();
                device.with(|disk| assert_eq!(disk.memory().unwrap()[sector * 512..][..512], data));
                disk.read(sector as u64, &mut back, Spin).unwrap();
                assert_eq!(back, data, "{interface:?}");
            }
            drop(disk);
            assert_eq!(device.status(), Status::empty());
            device.assert_no_violations();
        }
    }
}

#[test]
fn the_handshake_adds_one_step_at_a_time() {
    for interface in Interface::ALL {
        let (machine, device) = attach_disk(interface);
        let (transport, trace) = trace_transport(&device, interface);
        let _disk = Blk::new(transport, machine.platform()).unwrap();
        let status = status_register(interface);
        let steps = trace().into_iter().filter_map(|access| match access {
            Write(offset, _, value) if offset == status => Some(Some(value)),
            Read(offset, _) if offset == status => Some(None),
            _ => None,
        });
        // `None` is a read.
        let expected: &[_] = match interface.is_legacy() {
            true => &[Some(0), None, Some(1), Some(3), Some(7), None],
            false => &[Some(0), None, Some(1), Some(3), Some(11), None, Some(15), None],
        };
        assert_eq!(steps.collect::<Vec<_>>(), expected, "{interface:?}");
    }
}

#[test]
fn queue_addresses_go_as_two_whole_halves_before_the_queue_is_enabled() {
    let pci = [common::QUEUE_DESC, common::QUEUE_DRIVER, common::QUEUE_DEVICE].map(locate_modern);
    let mmio = [mmio::QUEUE_DESC_LOW, mmio::QUEUE_DRIVER_LOW, mmio::QUEUE_DEVICE_LOW];
    for (interface, areas, enable) in [
        (Interface::Pci, pci, Write(locate_modern(common::QUEUE_ENABLE), Half, 1)),
        (
            Interface::Mmio,
            mmio.map(|offset| offset as u64),
            Write(mmio::QUEUE_READY as u64, Word, 1),
        ),
    ] {
        let (machine, device) = attach_disk(interface);
        let (transport, trace) = trace_transport(&device, interface);
        let _disk = Blk::new(transport, machine.platform()).unwrap();
        let trace = trace();
        let before = &trace[..trace.iter().position(|&access| access == enable).unwrap()];
        for low in areas {
            assert!(
                before
                    .iter()
                    .any(|access| matches!(access, &Write(offset, Word, _) if offset == low))
            );
            // The machine's memory starts at 4 GiB.
            assert!(before.contains(&Write(low + 4, Word, 1)), "{interface:?}");
        }
    }
}

#[test]
fn legacy_mmio_gets_page_size_and_alignment_before_the_frame() {
    let (machine, device) = attach_disk(Interface::LegacyMmio);
    let (transport, trace) = trace_transport(&device, Interface::LegacyMmio);
    let _disk = Blk::new(transport, machine.platform()).unwrap();
    let find = |register: usize| {
        let written = trace().into_iter().enumerate().find_map(|(order, access)| match access {
            Write(offset, Word, value) if offset == register as u64 => Some((order, value)),
            _ => None,
        });
        written.unwrap()
    };
    let [page, align, frame] =
        [mmio::GUEST_PAGE_SIZE, mmio::QUEUE_ALIGN, mmio::QUEUE_PFN].map(find);
    assert!(page.0 < frame.0 && align.0 < frame.0);
    assert_eq!((page.1, align.1), (4096, 4096));
    assert_eq!((u64::from(frame.1) * 4096) >> 32, 1);
}

#[test]
fn legacy_pci_takes_the_queue_size_that_the_device_has() {
    let model = Model::new(Interface::LegacyPci).max_queue_size(QueueSize::new(512).unwrap());
    let (machine, device) = IndexDevice::attach(model);
    let mut driver = IndexDriver::new(device.transport(), machine.platform()).unwrap();
    assert_eq!((driver.queues[2].ring_size().get(), driver.queues[2].size().get()), (512, 128));
    driver.round_trip(2);
    device.assert_no_violations();
}

#[test]
fn each_pci_queue_has_its_own_doorbell_and_notification_data_widens_it() {
    for (masked, width, values) in [
        (Features::NOTIFICATION_DATA, Half, [2, 2]),
        (Features::RING_PACKED, Word, [1 << 16 | 2, 2 << 16 | 2]),
        // A packed ring's wrap counter starts at 1.
        (Features::empty(), Word, [0x8001 << 16 | 2, 0x8002 << 16 | 2]),
    ] {
        let (machine, device) = IndexDevice::attach(Model::new(Interface::Pci).without(masked));
        let (transport, trace) = trace_transport(&device, Interface::Pci);
        let mut driver = IndexDriver::new(transport, machine.platform()).unwrap();
        (0..2).for_each(|_| driver.round_trip(2));
        let mut kicks = trace();
        kicks.retain(
            |access| matches!(access, &Write(offset, ..) if offset >= locate_modern(NOTIFY)),
        );
        assert_eq!(kicks, values.map(|value| Write(locate_modern(NOTIFY + 8), width, value)));
        device.assert_no_violations();
    }
}

#[test]
fn one_queue_resets_while_the_others_continue() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let mut driver = IndexDriver::new(device.transport(), machine.platform()).unwrap();
        driver.round_trip(1);
        let expected = match interface.is_legacy() {
            true => Err(missing_features(IndexDevice::TYPE, Features::RING_RESET)),
            false => Ok(()),
        };
        assert_eq!(driver.queues[1].reset(drop), expected);
        (0..IndexDevice::QUEUES).for_each(|queue| driver.round_trip(queue));
        device.assert_no_violations();
    }
}

#[test]
fn queue_reset_is_declined_on_qemus_mmio() {
    let (_machine, device) = attach_disk(Interface::Mmio);
    assert!(device.transport().offered_features().contains(Features::RING_RESET));
    let transport = hook_transport(
        &device,
        Interface::Mmio,
        override_read(mmio::VENDOR_ID as u64, |_| 0x554d_4551),
    );
    assert!(!transport.offered_features().contains(Features::RING_RESET));
}

#[test]
fn the_configuration_is_read_and_written_in_the_right_byte_order() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        device.with(|model| model.number = 0x0102_0304_0506_0708);
        let driver = IndexDriver::new(device.transport(), machine.platform()).unwrap();
        assert_eq!(driver.number(), Ok(0x0102_0304_0506_0708));
        driver.device.write_config(IndexDevice::NUMBER, Le64::new(0x1112_1314_1516_1718)).unwrap();
        assert_eq!(device.with(|model| model.number), 0x1112_1314_1516_1718);
        device.assert_no_violations();
    }
}

#[test]
fn only_the_newest_transport_reaches_the_device() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let mut old = IndexDriver::new(device.transport(), machine.platform()).unwrap();
        let mut new = IndexDriver::new(device.transport(), machine.platform()).unwrap();
        old.submit(0);
        assert_eq!(device.counters().kicks, 0);
        drop(old);
        new.round_trip(0);
        device.assert_no_violations();
    }
    let (_machine, device) = attach_disk(Interface::Pci);
    let old = raw_function(&device);
    let _new = device.transport();
    old.bar(4).unwrap().write(common::DEVICE_STATUS, virtq::wire::Width::Byte, 1);
    assert!(old.function().is_none() && device.status().is_empty());
}

#[test]
fn another_machines_platform_is_refused() {
    for interface in Interface::ALL {
        let (_machine, device) = attach_disk(interface);
        let refused = Blk::new(device.transport(), Machine::new().platform());
        assert_eq!(refused.err(), Some(Error::PlatformMismatch), "{interface:?}");
    }
}

#[test]
fn max_polls_comes_from_the_registers() {
    for interface in Interface::ALL {
        for (machine, expected) in [(Machine::new(), 4096), (Machine::threaded(), 1 << 20)] {
            let device = machine.attach(IndexDevice::default(), Model::new(interface));
            assert_eq!(device.transport().max_polls(), expected, "{interface:?}");
        }
    }
}

#[test]
fn concurrent_calls_do_not_share_the_queue_selector() {
    for interface in Interface::ALL {
        let (_machine, device) = IndexDevice::attach(Model::new(interface));
        // Each thread's reads must come between its own selector write and the next one.
        let last_writer = std::sync::Mutex::new(None);
        let transport = hook_transport(&device, interface, move |access, pass| {
            let thread = Some(std::thread::current().id());
            match access {
                Write(..) => *last_writer.lock().unwrap() = thread,
                Read(offset, _) if offset == locate_modern(common::NUM_QUEUES) => {}
                Read(..) => assert_eq!(last_writer.lock().unwrap().or(thread), thread),
            }
            std::thread::yield_now();
            pass()
        });
        std::thread::scope(|scope| {
            for index in 0..2 {
                let transport = &transport;
                scope.spawn(move || {
                    assert!((0..20).all(|_| transport.queue_limit(QueueIndex(index)).is_some()));
                });
            }
        });
    }
}
