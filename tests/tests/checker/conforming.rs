//! Conforming drivers violate no rule, however the device behaves.

use std::sync::Mutex;
use std::thread;

use virtq::blk::{Blk, Request};
use virtq::device::{Needs, Setup};
use virtq::queue::{Readable, Writable};
use virtq::wire::{QueueIndex, Status, Width};
use virtq::{Buffer, DeviceType, Features, Halt, Options, Queue, Spin, Transport, wait};
use virtq_emu::faults::Quirk;
use virtq_emu::guest::Threading;
use virtq_emu::{BlkDevice, Interface, Machine, Model, Personality};

use virtq_tests::raw_driver::blk::RAM;
use virtq_tests::{Fixture, TIMEOUT, connect_interrupt, halt_with_timeout};

pub const SECTORS: u64 = 64;

/// Every interface, with every mix of the ring features that it can carry.
pub fn models() -> Vec<Model> {
    let optional =
        [Features::RING_PACKED, Features::IN_ORDER, Features::INDIRECT_DESC, Features::EVENT_IDX];
    let mut models = Vec::new();
    for interface in Interface::ALL {
        for mix in (0..16).filter(|mix| !interface.is_legacy() || mix & 3 == 0) {
            let choose = |model: Model, (bit, feature)| {
                if mix >> bit & 1 == 1 { model.with(feature) } else { model.without(feature) }
            };
            models.push(optional.into_iter().enumerate().fold(Model::new(interface), choose));
        }
    }
    models
}

/// Each sector of the disk is filled with its own number.
pub fn attach_disk(model: Model, threading: Threading) -> Fixture<BlkDevice> {
    let machine = Machine::with_memory(&[RAM], threading).unwrap();
    let mut disk = BlkDevice::in_memory(512 * SECTORS as usize);
    let sectors = disk.memory().unwrap().chunks_mut(512);
    sectors.enumerate().for_each(|(number, sector)| sector.fill(number as u8));
    Fixture::with_machine(machine, disk, model)
}

pub fn open_disk(fixture: &Fixture<BlkDevice>) -> Result<Blk, virtq::Error> {
    let options = Options::new().queue_size(16);
    Blk::with_options(fixture.device.transport(), fixture.machine.platform(), options)
}

pub fn create_read(fixture: &Fixture<BlkDevice>, sector: u64) -> Request {
    Request::read(sector % SECTORS, Buffer::new(&fixture.machine.platform(), 512).unwrap())
}

/// Keeps the queue full of reads, checks each, and returns their sectors in order of completion.
fn run_reads(fixture: &Fixture<BlkDevice>, disk: &mut Blk, requests: u64) -> Vec<u64> {
    let (mut sent, mut order) = (0, Vec::new());
    while (order.len() as u64) < requests {
        while sent < requests && disk.submit(create_read(fixture, sent)).is_ok() {
            sent += 1;
        }
        disk.kick();
        fixture.device.step();
        disk.device().check().unwrap_or_else(|_| panic!("{}", fixture.device.report()));
        let reaped = disk.reap(usize::MAX, |done| {
            done.result.unwrap();
            let sector = done.request.sector.0;
            assert_eq!(done.request.payload[..], [sector as u8; 512]);
            order.push(sector);
        });
        if reaped.unwrap() == 0 {
            thread::yield_now();
        }
    }
    order
}

fn exercise_disk(fixture: &Fixture<BlkDevice>) {
    // Twice, so that a reset is part of it.
    for _ in 0..2 {
        let mut disk = open_disk(fixture).unwrap();
        connect_interrupt(&fixture.device, disk.device());
        run_reads(fixture, &mut disk, 100);

        disk.write(3, &[3; 512], halt_with_timeout(&fixture.device, TIMEOUT)).unwrap();
        disk.flush(Halt(thread::yield_now)).unwrap();
        // A request that is left in flight violates no rule either.
        disk.submit(create_read(fixture, 0)).unwrap();
        disk.kick();
    }
    fixture.device.assert_no_violations();
}

#[test]
fn our_driver_violates_no_rule() {
    for (seed, model) in (0..).zip(models()) {
        exercise_disk(&attach_disk(model.clone(), Threading::Stepped));
        for seed in 4 * seed..4 * seed + 4 {
            let awkward = model.clone().personality(Personality::awkward(seed));
            exercise_disk(&attach_disk(awkward, Threading::Stepped));
        }
    }
}

#[test]
fn our_driver_violates_no_rule_on_a_threaded_machine() {
    for (seed, model) in (0..).zip(models()) {
        exercise_disk(&attach_disk(model.clone(), Threading::Threaded));
        exercise_disk(&attach_disk(
            model.personality(Personality::awkward(seed)),
            Threading::Threaded,
        ));
    }
}

#[test]
fn our_driver_violates_no_rule_as_the_index_wraps() {
    let fixture =
        attach_disk(Model::new(Interface::Mmio).without(Features::RING_PACKED), Threading::Stepped);
    run_reads(&fixture, &mut open_disk(&fixture).unwrap(), 66_000);
    fixture.device.assert_no_violations();
}

#[test]
fn threads_that_kick_outside_their_lock_violate_no_rule() {
    for masked in [Features::empty(), Features::RING_PACKED] {
        let fixture = attach_disk(Model::new(Interface::Mmio).without(masked), Threading::Threaded);
        let disk = open_disk(&fixture).unwrap();
        let (device, disk) = (disk.device().clone(), Mutex::new(disk));
        let work = || {
            for sector in 0..300 {
                let mut locked = disk.lock().unwrap();
                locked.reap(usize::MAX, |done| done.result.unwrap()).unwrap();
                let kick = locked
                    .submit(create_read(&fixture, sector))
                    .ok()
                    .and_then(|()| locked.prepare_kick());
                drop(locked);
                thread::yield_now();
                kick.into_iter().for_each(|kick| device.ring(kick));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(work)));
        fixture.device.assert_no_violations();
    }
}

#[test]
fn a_kick_may_be_deferred_or_stale() {
    for model in models() {
        let fixture = attach_disk(model, Threading::Stepped);
        let mut disk = open_disk(&fixture).unwrap();
        disk.submit(create_read(&fixture, 1)).unwrap();
        let stale = disk.prepare_kick().unwrap();
        disk.submit(create_read(&fixture, 2)).unwrap();
        (0..10).for_each(|_| assert!(!fixture.device.step()));
        fixture.device.assert_no_violations();
        // Long enough to be reported, until the kick comes after all.
        (0..200).for_each(|_| assert!(!fixture.device.step()));
        assert_eq!(fixture.device.violations().len(), 1);
        disk.device().ring(stale);
        fixture.device.assert_no_violations();
        assert!(fixture.device.step());
        assert_eq!(disk.reap(8, |done| done.result.unwrap()), Ok(2));
        // A driver may also reset the device before it kicks.
        disk.submit(create_read(&fixture, 3)).unwrap();
        drop(disk);
        fixture.device.assert_no_violations();
    }
}

fn open_with_personality(personality: impl Into<Personality>) -> (Fixture<BlkDevice>, Blk) {
    let fixture =
        attach_disk(Model::new(Interface::Mmio).personality(personality), Threading::Stepped);
    let disk = open_disk(&fixture).unwrap();
    (fixture, disk)
}

#[test]
fn a_seed_determines_the_run() {
    let run = |seed| {
        let (fixture, mut disk) = open_with_personality(Personality::awkward(seed));
        (run_reads(&fixture, &mut disk, SECTORS), fixture.device.counters())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

/// What a driver sees of the quirk, or of a plain device.
fn is_observable(quirk: Quirk, personality: Personality) -> bool {
    let (fixture, mut disk) = open_with_personality(personality);
    let mut first_step = || {
        (0..8).for_each(|sector| disk.submit(create_read(&fixture, sector)).unwrap());
        disk.kick();
        fixture.device.step();
        let reaped = disk.reap(8, drop).unwrap();
        while fixture.device.step() {}
        assert_eq!(disk.reap(8, drop), Ok(8 - reaped));
        reaped
    };
    let idle = || {
        (0..500).for_each(|_| _ = fixture.device.step());
        fixture.device.pending_interrupt().bits()
    };
    match quirk {
        Quirk::Late => (0..8).any(|_| first_step() == 0),
        Quirk::Batch => (0..8).any(|_| (1..8).contains(&first_step())),
        Quirk::Reorder => !run_reads(&fixture, &mut disk, SECTORS).is_sorted(),
        Quirk::SpuriousInterrupts => idle() & 1 != 0,
        Quirk::ConfigChanges => idle() & 2 != 0,
        Quirk::TinyQueues => {
            drop(disk);
            Blk::new(fixture.device.transport(), fixture.machine.platform())
                .unwrap()
                .queue_size()
                .get()
                <= 16
        }
        Quirk::SlowReset => {
            drop(disk);
            let transport = fixture.device.transport();
            transport.set_status(Status::ACKNOWLEDGE);
            transport.set_status(Status::empty());
            !transport.status().is_empty()
        }
        _ => panic!("{quirk} has no test"),
    }
}

#[test]
fn each_quirk_is_observable() {
    for &quirk in Quirk::ALL {
        assert!(is_observable(quirk, quirk.into()), "{quirk}");
        assert!(!is_observable(quirk, Personality::default()), "{quirk}");
    }
}

#[test]
fn changing_configuration_catches_only_a_driver_that_ignores_the_generation() {
    for interface in Interface::ALL {
        let model = Model::new(interface).personality(Quirk::ConfigChanges);
        let fixture = attach_disk(model, Threading::Stepped);
        let transport = fixture.device.transport();
        let reads_other_than = |offset, expected| {
            (0..100).any(|_| transport.read_config(offset, Width::Word) != Some(expected))
        };
        if interface.is_legacy() {
            // A legacy device has no config_generation.
            assert!(!reads_other_than(4, transport.read_config(4, Width::Word).unwrap()));
        } else {
            assert_eq!(
                [reads_other_than(0, SECTORS as u32), reads_other_than(4, 0)],
                [false, true]
            );
        }
        for _ in 0..40 {
            assert_eq!(open_disk(&fixture).unwrap().capacity().0, SECTORS);
        }
    }
}

#[test]
fn a_slow_queue_reset_is_waited_for() {
    reset_a_queue(Interface::Mmio);
    reset_a_queue(Interface::Pci);
}

fn reset_a_queue(interface: Interface) {
    let model = Model::new(interface).personality(Personality::awkward(5));
    let Fixture { machine, device, .. } = attach_disk(model, Threading::Stepped);
    let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
    let mut setup =
        Setup::new(device.transport(), machine.platform(), needs, Options::new()).unwrap();
    let mut queue = Queue::new(&mut setup, QueueIndex(0)).unwrap();
    setup.finish().unwrap();
    for _ in 0..4 {
        let [header, reply] = [16, 513].map(|len| Buffer::new(&machine.platform(), len).unwrap());
        queue.submit((Readable(header), Writable(reply))).unwrap();
        queue.kick();
        assert_eq!(wait::block_on(&mut queue, Spin, Queue::pop).unwrap().written.get(), Ok(513));
        queue.reset(drop).unwrap();
    }
    device.assert_no_violations();
}
