//! The unmodified drivers and transports of `virtio-drivers`, in front of the emulator's register models.

mod devices;
mod fuzzing;
mod monitors;
mod net;
mod vsock;

use std::collections::BTreeSet;
use std::thread;

use virtio_drivers::device::blk::VirtIOBlk;
use virtio_drivers::queue::VirtQueue;
use virtio_drivers::transport::InterruptStatus;
use virtq_emu::faults::{Fault, Quirk};
use virtq_emu::guest::virtio_drivers::{EmulatedHal, EmulatedTransport, ProbeError};
use virtq_emu::{Attached, BlkDevice, Device, Interface, Machine, Model, Personality};

type Disk = VirtIOBlk<EmulatedHal, EmulatedTransport>;
type Queue = VirtQueue<EmulatedHal, 4>;

fn create_transport(
    machine: &Machine,
    device: &Attached<impl Device>,
) -> Result<EmulatedTransport, ProbeError> {
    // SAFETY: these tests give a running device only live memory from `EmulatedHal`.
    unsafe { EmulatedTransport::new(machine, device) }
}

/// Attaches a disk to a new stepped machine, and starts its driver.
fn start_disk(model: Model) -> (Attached<BlkDevice>, Disk) {
    let machine = Machine::new();
    let device = machine.attach(BlkDevice::in_memory(1 << 16), model);
    let disk = Disk::new(create_transport(&machine, &device).unwrap()).unwrap();
    (device, disk)
}

/// Uses the disk, and returns the ids of the rules that its driver broke.
fn exercise_disk(device: &Attached<BlkDevice>, mut disk: Disk) -> Vec<&'static str> {
    assert_eq!(disk.capacity(), 128);
    // Enough to go round its ring of 16 several times.
    for sector in 0..64 {
        let (data, mut back) =
            (std::array::from_fn::<u8, 1024, _>(|index| (index ^ sector) as u8), [0; 1024]);
        disk.write_blocks(sector, &data).unwrap();
        device.with(|disk| assert_eq!(disk.memory().unwrap()[sector * 512..][..1024], data));
        disk.read_blocks(sector, &mut back).unwrap();
        assert_eq!(back, data);
    }
    disk.flush().unwrap();
    assert!(disk.ack_interrupt().contains(InterruptStatus::QUEUE_INTERRUPT));
    drop(disk);
    let violations = device.violations();
    violations.iter().for_each(|violation| println!("{violation}"));
    let rules: BTreeSet<_> = violations.iter().map(|violation| violation.rule().id).collect();
    rules.into_iter().collect()
}

fn find_violated_rules(model: Model) -> Vec<&'static str> {
    let (device, disk) = start_disk(model);
    exercise_disk(&device, disk)
}

#[test]
fn over_modern_mmio() {
    // It never reads the status back to see whether its features were accepted.
    assert_eq!(find_violated_rules(Model::new(Interface::Mmio)), ["init.features-ok"]);
}

#[test]
fn over_legacy_mmio() {
    // It reads the generation, which a legacy device lacks, and sets FEATURES_OK.
    assert_eq!(
        find_violated_rules(Model::new(Interface::LegacyMmio)),
        ["legacy.init", "mmio.direction"]
    );
}

#[test]
fn over_modern_pci() {
    // It does not wait for its first reset to finish either.
    assert_eq!(find_violated_rules(Model::new(Interface::Pci)), ["init.features-ok", "pci.reset"]);
}

#[test]
fn with_an_awkward_device() {
    // It needs a queue of 16.
    let awkward = Personality::awkward(1).without(Quirk::TinyQueues);
    assert_eq!(
        find_violated_rules(Model::new(Interface::Mmio).personality(awkward)),
        ["init.features-ok"]
    );
}

#[test]
fn with_a_hostile_device() {
    let (_device, mut disk) =
        start_disk(Model::new(Interface::Mmio).personality(Fault::IdNotInFlight));
    assert_eq!(disk.read_blocks(0, &mut [0; 512]), Err(virtio_drivers::Error::WrongToken));
}

#[test]
fn legacy_pci_is_an_error() {
    let machine = Machine::new();
    let device = machine.attach(BlkDevice::in_memory(4096), Model::new(Interface::LegacyPci));
    assert!(matches!(create_transport(&machine, &device), Err(ProbeError::Pci(_))));
}

#[test]
fn a_thread_has_transports_of_one_machine_at_a_time() {
    let (first_device, disk) = start_disk(Model::new(Interface::Mmio));
    let machine = Machine::new();
    let device = machine.attach_mmio(BlkDevice::in_memory(4096));
    assert!(matches!(create_transport(&machine, &device), Err(ProbeError::OtherMachine)));
    drop(disk);
    assert!(matches!(create_transport(&machine, &first_device), Err(ProbeError::OtherMachine)));
    let disk = Disk::new(create_transport(&machine, &device).unwrap()).unwrap();
    assert_eq!(disk.capacity(), 8);
}

#[test]
fn a_queue_outlives_its_machine_and_its_thread() {
    let create_queue = || {
        let machine = Machine::new();
        let device = machine.attach_mmio(BlkDevice::in_memory(4096));
        let mut transport = create_transport(&machine, &device).unwrap();
        Queue::new(&mut transport, 0, false, false, false).unwrap()
    };
    assert!(!thread::spawn(create_queue).join().unwrap().can_pop());
}
