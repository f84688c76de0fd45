//! Registers that return invalid values, stall or keep changing.

use std::assert_matches;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use virtq::device::{Needs, Setup};
use virtq::queue::Writable;
use virtq::wire::pci::{common, legacy};
use virtq::wire::{Field, Le32, QueueIndex, Status, mmio};
use virtq::{
    Blk, Buffer, DeviceAddress, DeviceType, Error, Features, Mmio, Options, PciError, Queue,
};
use virtq_emu::guest::Threading;
use virtq_emu::{Interface, Machine, Model};
use virtq_tests::{TrackingPlatform, missing_features};

use crate::fixture::Access::{Read, Write};
use crate::fixture::*;

const MODERN: [Interface; 2] = [Interface::Mmio, Interface::Pci];

#[test]
fn an_mmio_slot_is_a_device_or_empty_or_an_error() {
    let probe = |header: [u32; 3], skip: usize, len: usize| {
        let mut slot = [0u32; 0x81];
        slot[..3].copy_from_slice(&header.map(u32::to_le));
        // SAFETY: the slot outlives the transport, and is not a device that could reach memory.
        unsafe { Mmio::probe(slot.as_mut_ptr().cast::<u8>().add(skip), len) }
            .map(|transport| transport.is_some())
    };
    assert_eq!(probe([mmio::MAGIC, 2, 2], 0, 0x200), Ok(true));
    assert_eq!(probe([mmio::MAGIC, 1, 2], 0, 0x100), Ok(true));
    assert_eq!(probe([mmio::MAGIC, 2, 0], 0, 0x200), Ok(false));
    for magic in [0, u32::MAX, mmio::MAGIC.swap_bytes()] {
        assert_eq!(probe([magic, 2, 2], 0, 0x200), Err(Error::BadMagic(magic)));
    }
    for version in [0, 3] {
        assert_eq!(probe([mmio::MAGIC, version, 2], 0, 0x200), Err(Error::BadVersion(version)));
    }
    assert_eq!(probe([mmio::MAGIC, 2, 2], 0, 0xfc), Err(Error::RegionTooShort(0xfc)));
    let misaligned = probe([mmio::MAGIC, 2, 2], 2, 0x200);
    assert!(matches!(misaligned, Err(Error::InvalidRegion { base, len: 0x200 }) if base % 4 == 2));
    // SAFETY: a null window is refused before any access.
    let null = unsafe { Mmio::probe(ptr::null_mut(), 0x200) };
    assert_eq!(null.err(), Some(Error::InvalidRegion { base: 0, len: 0x200 }));
}

#[test]
fn an_empty_mmio_slot_is_not_touched_past_its_id() {
    let (_machine, device) = attach_disk(Interface::Mmio);
    let probed = hook_mmio(&device, |access, pass| match access {
        Read(0 | 4, _) => pass(),
        Read(8, _) => 0,
        other => panic!("{other:?} in an empty slot"),
    });
    assert!(matches!(probed, Ok(None)));
}

#[test]
fn a_device_of_another_type_is_not_written() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let (transport, trace) = trace_transport(&device, interface);
        let expected = Error::WrongDevice { expected: DeviceType::BLOCK, found: IndexDevice::TYPE };
        assert_eq!(Blk::new(transport, machine.platform()).err(), Some(expected));
        assert!(trace().iter().all(|access| matches!(access, Read(..))));
    }
}

#[test]
fn refused_features_set_failed() {
    for interface in MODERN {
        let (machine, device) = attach_disk(interface);
        let refuse = override_read(status_register(interface), |status| status & !8);
        let error = Blk::new(hook_transport(&device, interface, refuse), machine.platform()).err();
        assert_matches!(error, Some(Error::FeaturesRefused { .. }));
        let message = error.unwrap().to_string();
        assert!(message.contains(" FLUSH | ") && !message.contains("bit "), "{message}");
        assert!(device.status().contains(Status::FAILED));
        assert!(!device.status().contains(Status::DRIVER_OK));
    }
}

#[test]
fn a_modern_device_without_version_1_sets_failed() {
    for interface in MODERN {
        let (machine, device) =
            IndexDevice::attach(Model::new(interface).without(Features::VERSION_1));
        let error = IndexDriver::new(device.transport(), machine.platform()).unwrap_err();
        assert_eq!(error, missing_features(IndexDevice::TYPE, Features::VERSION_1));
        assert!(device.status().contains(Status::FAILED));
    }
}

#[test]
fn running_out_of_memory_at_any_point_frees_everything() {
    for interface in Interface::ALL {
        let (machine, device) = attach_disk(interface);
        let enough = (0..100).find(|&allocations| {
            let platform = TrackingPlatform::new(&machine);
            platform.fail_after(allocations);
            let error = Blk::new(device.transport(), platform.clone()).err();
            assert_matches!(error, None | Some(Error::OutOfMemory { .. }));
            assert_eq!(platform.live_count(), 0);
            error.is_none()
        });
        assert!(enough > Some(2));
        device.assert_no_violations();
    }
}

#[test]
fn a_device_that_never_resets_times_out() {
    for interface in [Interface::LegacyMmio, Interface::Pci] {
        let (machine, device) = attach_disk(interface);
        // An unplugged device reads as all ones.
        let transport = hook_transport(&device, interface, move |access, pass| match access {
            Read(at, _) if at == status_register(interface) => u32::MAX,
            _ => pass(),
        });
        let platform = TrackingPlatform::new(&machine);
        assert_eq!(Blk::new(transport, platform.clone()).err(), Some(Error::ResetTimedOut));
        assert_eq!(platform.live_count(), 0);
    }
}

#[test]
fn memory_is_freed_only_after_a_reset_is_confirmed() {
    let never = [Interface::Mmio, Interface::LegacyPci];
    for (interfaces, polls) in [(&Interface::ALL[..], 1000), (&never, u32::MAX)] {
        for &interface in interfaces {
            let (machine, device) = attach_disk(interface);
            let platform = TrackingPlatform::new(&machine);
            // While the device stalls, it holds every allocation that the driver had.
            let stall = Arc::new((AtomicU32::new(0), AtomicU32::new(0)));
            let (shared, counter) = (Arc::clone(&stall), platform.clone());
            let transport = hook_transport(&device, interface, move |access, pass| {
                let (remaining, min_live) = &*shared;
                match access {
                    Read(at, _)
                        if at == status_register(interface) && remaining.load(Relaxed) > 0 =>
                    {
                        remaining.fetch_sub(1, Relaxed);
                        min_live.fetch_min(counter.live_count() as u32, Relaxed);
                        Status::DRIVER_OK.bits().into()
                    }
                    _ => pass(),
                }
            });
            let needs =
                Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
            let mut setup = Setup::new(transport, platform.clone(), needs, Options::new()).unwrap();
            let queue: Queue<Writable<Buffer>> = Queue::new(&mut setup, QueueIndex(0)).unwrap();
            setup.finish().unwrap();
            let held = platform.live_count() as u32;
            stall.0.store(polls, Relaxed);
            stall.1.store(u32::MAX, Relaxed);
            let outcome = queue.close(drop);
            assert_eq!(stall.1.load(Relaxed), held);
            assert_eq!(outcome, if polls == 1000 { Ok(()) } else { Err(Error::ResetTimedOut) });
            assert_eq!(platform.live_count() == 0, outcome.is_ok());
        }
    }
}

#[test]
fn a_queue_that_never_resets_times_out() {
    for (interface, register) in [
        (Interface::Mmio, mmio::QUEUE_RESET as u64),
        (Interface::Pci, locate_modern(common::QUEUE_RESET)),
    ] {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let stall = Arc::new(AtomicBool::new(false));
        let is_stalled = Arc::clone(&stall);
        let transport = hook_transport(&device, interface, move |access, pass| match access {
            Read(at, _) if at == register && is_stalled.load(Relaxed) => 1,
            Write(..) if is_stalled.load(Relaxed) => 0,
            _ => pass(),
        });
        let mut driver = IndexDriver::new(transport, machine.platform()).unwrap();
        stall.store(true, Relaxed);
        assert_eq!(driver.queues[0].reset(drop), Err(Error::ResetTimedOut));
        stall.store(false, Relaxed);
        driver.round_trip(1);
    }
}

/// A driver whose device changes its number after each of the first `changes` reads of it.
fn attach_unstable(interface: Interface, changes: u32) -> IndexDriver {
    let (machine, device) = IndexDevice::attach(Model::new(interface));
    let (device, reads) = (Arc::new(device), AtomicU32::new(0));
    let model = Arc::clone(&device);
    let transport = hook_transport(&*device, interface, move |access, pass| {
        let value = pass();
        if matches!(access, Read(at, _) if at == config_start(interface)) {
            let count = reads.fetch_add(1, Relaxed) + 1;
            if count <= changes {
                model.with(|model| model.number = u64::from(count as u8) * (u64::MAX / 255));
            }
        }
        value
    });
    IndexDriver::new(transport, machine.platform()).unwrap()
}

#[test]
fn a_configuration_that_changes_during_a_read_is_read_again() {
    for interface in Interface::ALL {
        assert_eq!(
            attach_unstable(interface, 3).number(),
            Ok(0x0303_0303_0303_0303),
            "{interface:?}"
        );
    }
}

#[test]
fn a_torn_value_that_fails_its_check_is_read_again() {
    for interface in Interface::ALL {
        // Every byte of an untorn number is the same.
        let checked = attach_unstable(interface, 1).device.with_config(|config| {
            let number = config.get(IndexDevice::NUMBER)?.get();
            (number == number.swap_bytes()).then_some(number).ok_or(Error::BadConfig(0))
        });
        assert_eq!(checked, Ok(0x0101_0101_0101_0101), "{interface:?}");
    }
}

#[test]
fn a_configuration_that_keeps_changing_is_an_error() {
    for interface in Interface::ALL {
        assert_eq!(attach_unstable(interface, u32::MAX).number(), Err(Error::ConfigUnstable));
    }
}

#[test]
fn a_field_past_the_configuration_is_an_error() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let driver = IndexDriver::new(device.transport(), machine.platform()).unwrap();
        for offset in [0x1000, usize::MAX - 3] {
            let (field, error) = (Field::<Le32>::new(offset), Error::ConfigTooShort(offset));
            assert_eq!(driver.device.with_config(|config| config.get(field)), Err(error));
            assert_eq!(driver.device.write_config(field, Le32::new(0)), Err(error));
        }
        device.assert_no_violations();
    }
}

#[test]
fn a_queue_that_is_absent_or_invalid_is_an_error() {
    let (absent, legacy_size) =
        (Error::NoQueue(QueueIndex(0)), LEGACY_BAR + legacy::QUEUE_SIZE as u64);
    let bad_offset =
        |offset| PciError::BadNotifyOffset { queue: QueueIndex(0), offset, len: 4 }.into();
    for (interface, register, value, error) in [
        (Interface::Mmio, mmio::QUEUE_NUM_MAX as u64, 0, absent),
        (Interface::Mmio, mmio::QUEUE_READY as u64, 1, absent),
        (Interface::LegacyMmio, mmio::QUEUE_PFN as u64, 1, absent),
        (Interface::Pci, locate_modern(common::NUM_QUEUES), 0, absent),
        (Interface::Pci, locate_modern(common::QUEUE_SIZE), 0, absent),
        (Interface::Pci, locate_modern(common::QUEUE_ENABLE), 1, absent),
        (Interface::Pci, locate_modern(common::QUEUE_NOTIFY_OFF), 1, bad_offset(4)),
        (Interface::Pci, locate_modern(common::QUEUE_NOTIFY_OFF), 0xffff, bad_offset(4 * 0xffff)),
        (Interface::LegacyPci, legacy_size, 0, absent),
        (Interface::LegacyPci, legacy_size, 0xffff, absent),
        (Interface::LegacyPci, legacy_size, 100, Error::BadQueueSize(100)),
    ] {
        let (machine, device) = attach_disk(interface);
        // An enabled queue at status 0 would be an unconfirmed reset.
        let is_acknowledged = AtomicBool::new(false);
        let transport = hook_transport(&device, interface, move |access, pass| match access {
            Read(at, _) if at == register && is_acknowledged.load(Relaxed) => value,
            Write(at, _, status) if at == status_register(interface) => {
                is_acknowledged.store(status != 0, Relaxed);
                pass()
            }
            _ => pass(),
        });
        let platform = TrackingPlatform::new(&machine);
        assert_eq!(Blk::new(transport, platform.clone()).err(), Some(error), "{register:#x}");
        assert!(device.status().contains(Status::FAILED));
        assert_eq!(platform.live_count(), 0);
    }
}

#[test]
fn a_wide_address_is_never_truncated() {
    for interface in Interface::ALL {
        // A legacy frame number reaches 2^44.
        for (base, legacy_reaches) in [((1 << 44) - (1 << 20), true), (1 << 44, false)] {
            let memory = [(DeviceAddress::new(base), 1 << 20)];
            let machine = Machine::with_memory(&memory, Threading::Stepped).unwrap();
            let device = machine.attach(IndexDevice::default(), Model::new(interface));
            let driver = IndexDriver::new(device.transport(), machine.platform());
            if legacy_reaches || !interface.is_legacy() {
                driver.unwrap().round_trip(0);
            } else {
                assert!(
                    matches!(driver.unwrap_err(), Error::UnusableAddress(address) if address >= base)
                );
            }
            device.assert_no_violations();
        }
    }
}
