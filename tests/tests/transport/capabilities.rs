//! Configuration space that is unusual or invalid.

use std::cell::Cell;

use virtq::pci::{BarRegion, ConfigAccess, Function, PciAddress};
use virtq::transport::Doorbell;
use virtq::wire::Width::Half;
use virtq::wire::pci::capability::{
    BAR, CFG_TYPE, LEN, LENGTH, NEXT, NOTIFY_OFF_MULTIPLIER, OFFSET,
};
use virtq::wire::pci::{CapabilityType, Message, header, msix};
use virtq::wire::{Notification, QueueIndex};
use virtq::{Blk, Error, Features, Pci, PciError, Spin, Transport};
use virtq_emu::Interface;
use virtq_emu::guest::{PciFunction, Port};

use crate::fixture::{attach_disk, raw_function};

// Where the model has a disk's capabilities, and free space for more.
const COMMON: u8 = 0x40;
const ISR: u8 = 0x50;
const DEVICE: u8 = 0x60;
const NOTIFY: u8 = 0x70;
const MSIX: u8 = 0x98;
const SPARE: u8 = 0xb0;
const BAR_4: u8 = header::BARS + 16;

/// Bytes that are read in place of the model's, by offset.
type Patches<'a> = &'a [(u8, &'a [u8])];

struct Patched<'a> {
    raw: &'a PciFunction,
    patches: Patches<'a>,
    reads: Cell<u32>,
}

impl ConfigAccess for Patched<'_> {
    fn read(&self, address: PciAddress, offset: u8) -> u32 {
        assert!(offset.is_multiple_of(4) && self.reads.replace(self.reads.get() + 1) < 2000);
        let mut word = self.raw.read(address, offset).to_le_bytes();
        for &(start, bytes) in self.patches {
            for (index, &byte) in (usize::from(start)..).zip(bytes) {
                if index & !3 == usize::from(offset) {
                    word[index & 3] = byte;
                }
            }
        }
        u32::from_le_bytes(word)
    }

    unsafe fn write(&self, address: PciAddress, offset: u8, value: u32) {
        // SAFETY: the caller's guarantee.
        unsafe { self.raw.write(address, offset, value) }
    }
}

fn probe(
    raw: &PciFunction,
    patches: Patches<'_>,
    messages: &[Message],
) -> Result<Option<Pci<Port>>, Error> {
    let config = Patched { raw, patches, reads: Cell::new(0) };
    let Some(function) = Function::at(&config, PciAddress::default()) else { return Ok(None) };
    // SAFETY: nothing else drives the function, and its mapping reaches only the model.
    unsafe { Pci::probe_msix(function, raw, messages) }
}

/// Reads a sector through a patched function, and returns the features that were negotiated.
fn read_sector(patches: Patches<'_>) -> Result<Features, Error> {
    let (machine, device) = attach_disk(Interface::Pci);
    let transport = probe(&raw_function(&device), patches, &[])?.unwrap();
    let mut disk = Blk::new(transport, machine.platform())?;
    disk.read(1, &mut [0; 512], Spin)?;
    device.assert_no_violations();
    Ok(disk.device().features())
}

#[track_caller]
fn assert_refused(interface: Interface, patches: Patches<'_>, error: PciError) {
    let (_machine, device) = attach_disk(interface);
    let raw = raw_function(&device);
    assert_eq!(
        probe(&raw, patches, &[Message::default()]).err(),
        Some(error.into()),
        "{patches:x?}"
    );
    assert_eq!(raw.read_config(header::COMMAND, Half), 0, "a refused function stays off");
    device.assert_no_violations();
}

#[test]
fn capabilities_that_are_not_usable_are_skipped() {
    // Each comes first, and would put the common configuration where there is none.
    for (id, len, kind, bar) in [
        (0x05, 16, 1, 4),   // Another kind of capability.
        (0x09, 16, 77, 4),  // A reserved type.
        (0x09, 16, 1, 200), // A reserved BAR.
        (0x09, 16, 1, 2),   // A BAR that is absent.
        (0x09, 16, 1, 5),   // The high half of a BAR.
        (0x09, 12, 1, 4),   // Too short.
    ] {
        let first = [id, COMMON, len, kind, bar, 0, 0, 0, 0, 8, 0, 0, 64, 0, 0, 0];
        read_sector(&[(header::CAPABILITY_LIST, &[SPARE]), (SPARE, &first)]).unwrap();
    }
}

#[test]
fn the_first_usable_capability_wins() {
    let last = [0x09, 0, 16, 1, 4, 0, 0, 0, 0, 8, 0, 0, 64, 0, 0, 0];
    read_sector(&[(MSIX + NEXT, &[SPARE]), (SPARE, &last)]).unwrap();
}

#[test]
fn unusual_but_valid_capabilities_are_accepted() {
    let all: [Patches<'_>; 6] = [
        &[(COMMON + LEN, &[0xff])],
        &[(COMMON + LENGTH, &[0xff; 4]), (ISR + LENGTH, &[0xff; 4])],
        &[(NOTIFY + NOTIFY_OFF_MULTIPLIER, &[0])],
        // The low bits of a pointer are reserved.
        &[(header::CAPABILITY_LIST, &[COMMON | 3])],
        &[(header::REVISION_ID, &[0x7f])],
        // A transitional device.
        &[(header::DEVICE_ID, &[0x01, 0x10]), (header::SUBSYSTEM_ID, &[2, 0])],
    ];
    for patches in all {
        assert!(read_sector(patches).unwrap().contains(Features::VERSION_1 | Features::RING_RESET));
    }
}

#[test]
fn queue_reset_is_declined_where_its_register_is_missing() {
    assert!(!read_sector(&[(COMMON + LENGTH, &[56])]).unwrap().contains(Features::RING_RESET));
}

#[test]
fn no_access_leaves_its_structure_though_the_kernel_maps_whole_pages() {
    let (_machine, device) = attach_disk(Interface::Pci);
    let raw = raw_function(&device);
    let config = Patched { raw: &raw, patches: &[(COMMON + LENGTH, &[56])], reads: Cell::new(0) };
    let function = Function::at(&config, PciAddress::default()).unwrap();
    let map = |region: BarRegion| raw.window(BarRegion { len: 4096, ..region });
    // SAFETY: nothing else drives the function, and its mapping reaches only the model.
    let transport = unsafe { Pci::probe(function, map) }.unwrap().unwrap();
    // Another device's kick may have any doorbell.
    transport.notify(Doorbell(0x800), Notification { queue: QueueIndex(0), next_off_wrap: None });
    transport.start_queue_reset(QueueIndex(0));
    assert!(!transport.queue_reset_done(QueueIndex(0)));
    device.assert_no_violations();
}

#[test]
fn a_list_with_a_cycle_or_a_bad_link_is_refused() {
    for patch in [(COMMON + NEXT, &[COMMON][..]), (MSIX + NEXT, &[ISR]), (MSIX + NEXT, &[0x10])] {
        let (_machine, device) = attach_disk(Interface::Pci);
        for messages in [&[][..], &[Message::default()]] {
            let refused = probe(&raw_function(&device), &[patch], messages);
            assert_eq!(refused.err(), Some(PciError::BadCapabilityList.into()));
        }
    }
}

#[test]
fn a_structure_that_is_missing_short_or_misaligned_is_refused() {
    use PciError::{BadCapability, MissingCapability};
    let all: [(Patches<'_>, _); 10] = [
        (&[(COMMON + CFG_TYPE, &[77])], MissingCapability(CapabilityType::Common)),
        (&[(NOTIFY + BAR, &[200])], MissingCapability(CapabilityType::Notify)),
        (&[(ISR, &[0x05])], MissingCapability(CapabilityType::Isr)),
        (&[(NOTIFY + LEN, &[16])], BadCapability(CapabilityType::Notify)),
        (&[(NOTIFY + LENGTH, &[1])], BadCapability(CapabilityType::Notify)),
        (&[(NOTIFY + OFFSET, &[1])], BadCapability(CapabilityType::Notify)),
        (&[(COMMON + LENGTH, &[55])], BadCapability(CapabilityType::Common)),
        (&[(COMMON + OFFSET, &[2])], BadCapability(CapabilityType::Common)),
        (&[(DEVICE + OFFSET, &[2])], BadCapability(CapabilityType::Device)),
        // It would run off the end of configuration space.
        (
            &[(header::CAPABILITY_LIST, &[0xfc]), (0xfc, &[0x09, ISR, 16, 1])],
            BadCapability(CapabilityType::Common),
        ),
    ];
    for (patches, error) in all {
        assert_refused(Interface::Pci, patches, error);
    }
    let no_list = read_sector(&[(header::STATUS, &[0])]);
    assert_eq!(no_list, Err(MissingCapability(CapabilityType::Common).into()));
    assert_eq!(read_sector(&[(DEVICE + LENGTH, &[0; 4])]), Err(Error::ConfigTooShort(20)));
}

#[test]
fn a_notify_capability_too_small_for_notification_data_is_refused() {
    let error = |len| PciError::BadNotifyOffset { queue: QueueIndex(0), offset: 0, len }.into();
    assert_eq!(read_sector(&[(NOTIFY + LENGTH, &[2])]), Err(error(2)));
    assert_eq!(read_sector(&[(NOTIFY + OFFSET, &[2])]), Err(error(4)));
}

#[test]
fn a_structure_outside_its_bar_is_refused() {
    let all: [(Patches<'_>, _); 10] = [
        (&[(COMMON + OFFSET, &[0xf0, 0x3f])], 4),
        (&[(COMMON + OFFSET, &[0xfc, 0xff, 0xff, 0xff])], 4),
        (&[(NOTIFY + LENGTH, &[0xff; 4])], 4),
        (&[(ISR + BAR, &[3])], 3),
        (&[(ISR + BAR, &[5])], 5),
        // A reserved kind of BAR.
        (&[(BAR_4, &[0x06])], 4),
        // A 64-bit BAR with no register for its high half.
        (&[(BAR_4, &[0; 4]), (BAR_4 + 4, &[0x04, 0, 0, 0xf0]), (COMMON + BAR, &[5])], 5),
        (&[(BAR_4, &[0; 8])], 4),
        (&[(MSIX + msix::TABLE, &[7])], 7),
        (&[(MSIX + msix::CONTROL, &[0xff, 0x07])], 1),
    ];
    for (patches, bar) in all {
        assert_refused(Interface::Pci, patches, PciError::BadBar(bar));
    }
    for bar in [[0; 4], [0xf1, 0xff, 0, 0]] {
        assert_refused(Interface::LegacyPci, &[(header::BARS, &bar)], PciError::BadBar(0));
    }
}

#[test]
fn a_bar_with_no_address_or_no_mapping_is_named() {
    for (interface, bar, unmapped) in [
        (Interface::Pci, 4, PciError::UnmappedHighBar { bar: 4, address_high: 0x80 }),
        (Interface::LegacyPci, 0, PciError::UnmappedBar(0)),
    ] {
        let (_machine, device) = attach_disk(interface);
        let raw = raw_function(&device);
        let short = |region: BarRegion| raw.window(BarRegion { len: region.len - 1, ..region });
        for map in [&short as &dyn Fn(BarRegion) -> _, &|_| None] {
            // SAFETY: nothing else drives the function.
            let refused = unsafe { Pci::probe(raw.function().unwrap(), map) };
            assert_eq!(refused.err(), Some(unmapped.into()));
        }
        for register in [bar, bar + 1] {
            raw.write_config(header::BARS + 4 * register, virtq::wire::Width::Word, 0);
        }
        assert_eq!(probe(&raw, &[], &[]).err(), Some(PciError::UnassignedBar(bar).into()));
    }
}

#[test]
fn an_empty_slot_or_another_device_is_none() {
    let all: [Patches<'_>; 7] = [
        &[(header::VENDOR_ID, &[0xff; 4])],
        &[(header::VENDOR_ID, &[0; 4])],
        &[(header::VENDOR_ID, &[0x86, 0x80])],
        &[(header::DEVICE_ID, &[0x10, 0x11])],
        &[(header::DEVICE_ID, &[0x40, 0x10])],
        &[(header::DEVICE_ID, &[0x01, 0x10]), (header::SUBSYSTEM_ID, &[0, 0])],
        &[(header::HEADER_TYPE, &[header::BRIDGE])],
    ];
    for patches in all {
        let (_machine, device) = attach_disk(Interface::Pci);
        let raw = raw_function(&device);
        assert!(matches!(probe(&raw, patches, &[]), Ok(None)), "{patches:x?}");
        assert_eq!(raw.read_config(header::COMMAND, Half), 0);
    }
}

#[test]
fn random_corruption_is_accepted_or_refused_in_bounded_work() {
    let (_machine, device) = attach_disk(Interface::Pci);
    let (mut random, mut outcomes) = (fastrand::Rng::with_seed(1), [0; 2]);
    for _ in 0..2000 {
        let damage: [_; 6] = std::array::from_fn(|_| (random.u8(4..SPARE), [random.u8(..)]));
        let patches = damage.each_ref().map(|(offset, byte)| (*offset, &byte[..]));
        let probed = probe(&raw_function(&device), &patches, &[Message::default()]);
        outcomes[usize::from(probed.is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}

#[test]
fn a_function_with_no_pin_has_interrupts_only_under_msix() {
    for interface in [Interface::Pci, Interface::LegacyPci] {
        for (pin, vector_count, expected) in [(1, 0, true), (0, 0, false), (0, 1, true)] {
            let (_machine, device) = attach_disk(interface);
            let messages = &[Message::default()][..vector_count];
            let probed =
                probe(&raw_function(&device), &[(header::INTERRUPT_PIN, &[pin])], messages);
            assert_eq!(probed.unwrap().unwrap().has_interrupts(), expected, "{interface:?}");
        }
    }
}
