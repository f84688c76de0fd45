//! The driver against the model, and each against a fuzzer's inputs.

use std::thread;

use scsi::driver::{Disk, Scsi};
use scsi::model::{BLOCK_SIZE, ScsiDevice};
use scsi::wire::*;
use virtq::device::{Needs, Setup};
use virtq::queue::{Exchange, Query};
use virtq::wire::Le32;
use virtq::{Error, Features, Options, Spin, field};
use virtq_emu::faults::Fault;
use virtq_emu::fuzz::{Campaign, DeviceBehavior};
use virtq_emu::{Interface, Machine, Model, Personality};

const DISK: Disk = Disk { target: 0, block_count: 12, block_size: 512 };

fn create_model() -> ScsiDevice {
    ScsiDevice::new((0..12).map(|number| [number; BLOCK_SIZE]).collect())
}

#[test]
fn reads_a_disk_on_an_awkward_device() -> Result<(), Error> {
    for (seed, interface) in (0..16).zip(Interface::ALL.into_iter().cycle()) {
        let machine = Machine::new();
        let model = Model::new(interface).personality(Personality::awkward(seed));
        let device = machine.attach(create_model(), model);
        let mut scsi = Scsi::new(device.transport(), machine.platform())?;
        assert_eq!(scsi.inquire(0, Spin)?.product, *b"emulated disk   ");
        assert_eq!(scsi.inquire(1, Spin), Err(Error::Unsupported));
        assert_eq!(scsi.read_capacity(0, Spin)?, DISK);
        assert_eq!(*scsi.read(DISK, 10, 2, Spin)?, *[[10; 512], [11; 512]].as_flattened());
        assert_eq!(scsi.read(DISK, 11, 2, Spin).err(), Some(Error::OutOfRange { capacity: 12 }));
        device.assert_no_violations();
    }
    Ok(())
}

#[test]
fn tasks_each_get_their_own_block() -> Result<(), Error> {
    let machine = Machine::threaded();
    let model = Model::new(Interface::Pci).personality(Personality::awkward(1));
    let device = machine.attach(create_model(), model);
    let scsi = &Scsi::new(device.transport(), machine.platform())?;
    let interrupts = scsi.device().interrupts();
    device.on_interrupt(move |_| {
        interrupts.handle();
    });
    thread::scope(|scope| {
        for number in 0..12_u8 {
            let read = move || pollster::block_on(scsi.read_async(DISK, number.into(), 1));
            scope.spawn(move || assert_eq!(*read().unwrap(), [number; 512]));
        }
    });
    device.assert_no_violations();
    Ok(())
}

#[test]
fn an_injected_fault_is_an_error() -> Result<(), Error> {
    for (fault, error) in [
        (Fault::LengthZero, Error::BadReply),
        (Fault::GarbageReply, Error::BadReply),
        (Fault::GiveUp, Error::NeedsReset),
        (Fault::Silence, Error::TimedOut),
    ] {
        let machine = Machine::new();
        let device = machine.attach(create_model(), Model::new(Interface::Mmio).personality(fault));
        let mut scsi = Scsi::new(device.transport(), machine.platform())?;
        assert_eq!(scsi.inquire(0, DeviceBehavior::Hostile.timeout()), Err(error), "{fault}");
    }
    Ok(())
}

#[test]
fn the_model_reports_a_drivers_mistakes() -> Result<(), Error> {
    let machine = Machine::new();
    let device = machine.attach_mmio(create_model());
    let needs = Needs { device_type: SCSI_HOST, features: Features::empty(), queues: 3 };
    let mut setup = Setup::new(device.transport(), machine.platform(), needs, Options::new())?;
    let mut requests = Exchange::new(&mut setup, REQUESTQ)?;
    let handle = setup.finish()?;
    let mut inquire = |writable_len| -> Result<u8, Error> {
        let query = Query::new(&handle, Request::new(0, &[INQUIRY, 0, 0, 0, 36, 0]), writable_len)?;
        Ok(requests.call(query, Spin)?.answer::<Response>()?.response)
    };

    handle.write_config(field!(Config, max_lun), Le32::new(1))?;
    assert_eq!(inquire(108 + 36), Ok(S_OK));
    assert_eq!(inquire(108 + 35), Ok(S_OVERRUN));
    assert_eq!(inquire(107), Err(Error::NeedsReset));
    let violations = device.violations();
    let found = violations.iter().map(|violation| (violation.rule().id, violation.is_fatal()));
    assert_eq!(
        Vec::from_iter(found),
        [("scsi.read-only", false), ("scsi.request", false), ("scsi.request", true)]
    );
    assert!(device.report().contains("[scsi.request, virtio 1.4 §5.6.6.1]"));
    Ok(())
}

#[test]
fn fuzz_targets_pass_on_seeded_inputs() {
    let campaign = Campaign::run(17, 100, |input| {
        scsi::fuzz::fuzz_model(input);
        scsi::fuzz::fuzz_driver(input)
    });
    campaign.assert_passed();
}
