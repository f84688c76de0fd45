//! The interrupt line, and MSI-X.

use virtq::pci::Message;
use virtq::transport::Registers;
use virtq::wire::Width::{Half, Word};
use virtq::wire::pci::{Command, NO_VECTOR, common, header, legacy, msix};
use virtq::wire::{InterruptCause, QueueIndex, Status};
use virtq::{Error, Pci, PciError};
use virtq_emu::guest::{PciFunction, Port};
use virtq_emu::transport::Interrupt;
use virtq_emu::{Interface, Model};
use virtq_tests::TrackingPlatform;

use crate::fixture::*;

const PCI: [Interface; 2] = [Interface::Pci, Interface::LegacyPci];

/// Every field of each is unlike any other.
fn create_messages(count: u32) -> Vec<Message> {
    let message = |n| Message { address: u64::from(n + 1) << 40 | u64::from(n) << 8, data: 70 + n };
    (0..count).map(message).collect()
}

fn probe_msix(raw: &PciFunction, messages: &[Message]) -> Pci<Port> {
    // SAFETY: any earlier transport is gone, and the model writes no message to memory.
    unsafe { Pci::probe_msix(raw.function().unwrap(), raw, messages) }.unwrap().unwrap()
}

#[test]
fn the_line_reports_completions_and_configuration_changes() {
    for interface in Interface::ALL {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let mut driver = IndexDriver::new(device.transport(), machine.platform()).unwrap();
        let (seen, interrupts) = (record_interrupts(&device), driver.device.interrupts());
        assert_eq!(interrupts.handle(), InterruptCause::empty());

        driver.round_trip(1);
        assert_eq!(seen(), [Interrupt::Queue(QueueIndex(1))]);
        assert_eq!(interrupts.handle(), InterruptCause::QUEUE);
        assert!(device.pending_interrupt().is_empty() && !driver.device.take_config_change());

        // One reading may have both causes.
        driver.round_trip(0);
        device.with(|model| model.number = 7);
        assert_eq!(seen(), [Interrupt::Queue(QueueIndex(0)), Interrupt::Config]);
        assert_eq!(interrupts.handle(), InterruptCause::all());
        assert!(device.pending_interrupt().is_empty() && driver.device.take_config_change());
        assert_eq!(driver.number(), Ok(7));
        device.assert_no_violations();
    }
}

#[test]
fn each_queue_has_its_own_vector_while_there_are_enough() {
    for interface in PCI {
        for (count, vectors) in [(4, [1, 2, 3]), (3, [1, 2, 2]), (2, [1, 1, 1]), (1, [0, 0, 0])] {
            let (machine, device) = IndexDevice::attach(Model::new(interface));
            let messages = create_messages(count);
            let transport = device.msix_transport(&messages).unwrap();
            let mut driver = IndexDriver::new(transport, machine.platform()).unwrap();
            let seen = record_interrupts(&device);
            for (queue, vector) in (0..).zip(vectors) {
                driver.round_trip(queue);
                assert_eq!(seen(), [Interrupt::Message(messages[vector])], "{interface:?}");
            }
            // The ISR does not report queues now, so a shared vector's handler must not rely on it.
            assert!(device.pending_interrupt().is_empty());
            assert_eq!(driver.device.interrupts().handle(), InterruptCause::QUEUE);

            // On the legacy interface the configuration has moved, too.
            device.with(|model| model.number = 0x0102_0304_0506_0708);
            assert_eq!(seen(), [Interrupt::Message(messages[0])]);
            assert!(driver.device.interrupts().handle().contains(InterruptCause::CONFIG));
            assert_eq!(driver.number(), Ok(0x0102_0304_0506_0708));
            device.assert_no_violations();
        }
    }
}

#[test]
fn a_queue_keeps_its_vector_through_its_own_reset() {
    let (machine, device) = IndexDevice::attach(Model::new(Interface::Pci));
    let messages = create_messages(4);
    let transport = device.msix_transport(&messages).unwrap();
    let mut driver = IndexDriver::new(transport, machine.platform()).unwrap();
    let seen = record_interrupts(&device);
    driver.queues[1].reset(drop).unwrap();
    driver.round_trip(1);
    assert_eq!(seen(), [Interrupt::Message(messages[2])]);
    device.assert_no_violations();
}

#[test]
fn more_messages_than_vectors_are_refused() {
    for interface in PCI {
        for vectors in [0, 2, 2048] {
            let (_machine, device) =
                IndexDevice::attach(Model::new(interface).msix_vectors(vectors));
            assert_eq!(raw_function(&device).function().unwrap().msix_vectors(), vectors);
            assert!(device.msix_transport(&create_messages(vectors.into())).is_ok());
            let refused = device.msix_transport(&create_messages(u32::from(vectors) + 1));
            assert_eq!(refused.err(), Some(PciError::TooFewVectors(vectors).into()));
            device.assert_no_violations();
        }
    }
}

#[test]
fn a_vector_that_the_device_refuses_is_an_error() {
    let legacy = |register| LEGACY_BAR + register as u64;
    for (interface, register, vector) in [
        (Interface::Pci, locate_modern(common::CONFIG_MSIX_VECTOR), 0),
        (Interface::Pci, locate_modern(common::QUEUE_MSIX_VECTOR), 1),
        (Interface::LegacyPci, legacy(legacy::CONFIG_MSIX_VECTOR), 0),
        (Interface::LegacyPci, legacy(legacy::QUEUE_MSIX_VECTOR), 1),
    ] {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let transport =
            hook_pci(&device, &create_messages(4), override_read(register, |_| NO_VECTOR.into()));
        let platform = TrackingPlatform::new(&machine);
        let error = IndexDriver::new(transport, platform.clone()).unwrap_err();
        assert_eq!(error, Error::Pci(PciError::VectorRefused(vector)));
        assert!(device.status().contains(Status::FAILED));
        assert_eq!(platform.live_count(), 0);
    }
}

#[test]
fn a_masked_vector_is_pending_until_it_is_unmasked() {
    let (machine, device) = IndexDevice::attach(Model::new(Interface::Pci));
    let (raw, messages) = (raw_function(&device), create_messages(4));
    let mut driver = IndexDriver::new(probe_msix(&raw, &messages), machine.platform()).unwrap();
    let (table, seen) = (raw.bar(1).unwrap(), record_interrupts(&device));
    let mask_vector = |on| table.write(2 * msix::ENTRY_SIZE + msix::VECTOR_CONTROL, Word, on);
    let mask_all = |on| {
        let control = u32::from(msix::ENABLE) | (on * u32::from(msix::FUNCTION_MASK));
        raw.write_config(0x98 + msix::CONTROL, Half, control);
    };
    for mask in [&mask_vector as &dyn Fn(u32), &mask_all] {
        mask(1);
        (0..2).for_each(|_| driver.round_trip(1));
        assert_eq!((seen(), table.read(0x1000, Word)), (vec![], 1 << 2));
        mask(0);
        assert_eq!((seen(), table.read(0x1000, Word)), (vec![Interrupt::Message(messages[2])], 0));
    }
    device.assert_no_violations();
}

#[test]
fn a_disabled_pin_rises_once_it_is_enabled() {
    let (machine, device) = IndexDevice::attach(Model::new(Interface::Pci));
    let raw = raw_function(&device);
    let mut driver = IndexDriver::new(probe_msix(&raw, &[]), machine.platform()).unwrap();
    let (command, seen) = (raw.read_config(header::COMMAND, Half), record_interrupts(&device));
    raw.write_config(header::COMMAND, Half, command | u32::from(Command::INTX_DISABLE.bits()));
    driver.round_trip(0);
    assert_eq!(seen(), []);
    assert_ne!(raw.read_config(header::STATUS, Half) as u16 & header::STATUS_INTERRUPT, 0);
    raw.write_config(header::COMMAND, Half, command);
    assert_eq!(seen(), [Interrupt::Queue(QueueIndex(0))]);
}

#[test]
fn msix_state_from_an_earlier_driver_is_cleared() {
    for interface in PCI {
        let (machine, device) = IndexDevice::attach(Model::new(interface));
        let (raw, seen) = (raw_function(&device), record_interrupts(&device));
        probe_msix(&raw, &create_messages(4));
        probe_msix(&raw, &create_messages(2));
        let mask =
            |vector: usize| raw.bar(1).unwrap().read(vector * 16 + msix::VECTOR_CONTROL, Word);
        assert_eq!([0, 1, 2, 3].map(mask), [0, 0, 1, 1]);

        device.with(|model| model.number = 9);
        let mut driver = IndexDriver::new(probe_msix(&raw, &[]), machine.platform()).unwrap();
        driver.round_trip(0);
        assert_eq!((seen(), driver.number()), (vec![Interrupt::Queue(QueueIndex(0))], Ok(9)));
    }
}
