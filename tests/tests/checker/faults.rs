//! Each injected fault causes a typed error in our driver, which gets every buffer back.

use std::assert_matches;
use std::collections::HashSet;

use virtq::device::{Needs, Setup};
use virtq::queue::{Readable, Tagged, Writable};
use virtq::wire::QueueIndex;
use virtq::{Buffer, DeviceType, Error, Features, Options, Queue, RingError, Spin, wait};
use virtq_emu::faults::{Fault, Quirk};
use virtq_emu::guest::Threading;
use virtq_emu::{BlkDevice, Interface, Model, Personality};
use virtq_tests::{Fixture, expire_after};

use crate::conforming::{attach_disk, create_read, models, open_disk};

/// The largest buffer that the machine can allocate. Any leak makes it smaller.
fn measure_free_memory(fixture: &Fixture<BlkDevice>) -> usize {
    let fits = |len| Buffer::new(&fixture.machine.platform(), len).is_ok();
    (4..20).rev().fold(0, |len, bit| if fits(len | 1 << bit) { len | 1 << bit } else { len })
}

/// Sends four reads at a time, three times, and returns the first error. Every request must come back
/// exactly once.
fn submit_reads(fixture: &Fixture<BlkDevice>) -> Result<(), Error> {
    let platform = fixture.machine.platform();
    let needs = Needs { device_type: DeviceType::BLOCK, features: Features::empty(), queues: 1 };
    let options = Options::new().queue_size(16);
    let mut setup = Setup::new(fixture.device.transport(), platform.clone(), needs, options)?;
    let mut queue = Queue::new(&mut setup, QueueIndex(0))?;
    setup.finish()?;

    let mut in_flight_tags = HashSet::new();
    let outcome = (0..3).try_for_each(|round| {
        for tag in 4 * round..4 * round + 4 {
            let [header, reply] = [16, 513].map(|len| Buffer::new(&platform, len).unwrap());
            if queue.submit(Tagged { inner: (Readable(header), Writable(reply)), tag }).is_ok() {
                in_flight_tags.insert(tag);
            }
        }
        queue.kick();
        while queue.in_flight() != 0 {
            let done = wait::block_on(&mut queue, expire_after(1000), Queue::pop)?;
            assert!(in_flight_tags.remove(&done.request.tag), "a request came back twice");
            if done.written.get()? != 513 || done.request.inner.1.0[512] != 0 {
                return Err(Error::BadReply);
            }
        }
        Ok(())
    });
    queue.close(|request| {
        assert!(in_flight_tags.remove(&request.tag), "a request came back twice")
    })?;
    assert_eq!(in_flight_tags, HashSet::new(), "requests were lost");
    outcome
}

fn is_expected(fault: Fault, outcome: Result<(), Error>) -> bool {
    use Error::*;
    use RingError::{InvalidBatchId, InvalidUsedId, InvalidUsedIndex};
    let Err(error) = outcome else { return fault == Fault::Scribble };
    match fault {
        Fault::IdOutOfRange => matches!(error, Broken(InvalidUsedId(_))),
        Fault::IndexJump => matches!(error, Broken(InvalidUsedId(_) | InvalidUsedIndex { .. })),
        // An index that goes back over completions which the driver has yet to see only hides them.
        Fault::IndexBack => {
            matches!(error, Broken(InvalidUsedId(_) | InvalidUsedIndex { .. }) | NeedsReset)
        }
        Fault::IdNotInFlight | Fault::DoubleCompletion => {
            matches!(error, Broken(InvalidUsedId(_) | InvalidUsedIndex { .. } | InvalidBatchId(_)))
        }
        Fault::LengthTooLong => matches!(error, BadLength { capacity: 513, .. }),
        Fault::LengthZero | Fault::GarbageReply => error == BadReply,
        Fault::GiveUp => error == NeedsReset,
        Fault::Silence => error == TimedOut,
        Fault::RefuseFeatures => matches!(error, FeaturesRefused { .. } | NoQueue(_)),
        Fault::NoQueues => matches!(error, NoQueue(_)),
        Fault::GarbageConfig => matches!(error, BadConfig(_)),
        Fault::UnstableConfig => error == ConfigUnstable,
        Fault::EndlessReset => error == ResetTimedOut,
        _ => false,
    }
}

#[test]
fn each_fault_causes_a_typed_error_and_leaks_nothing() {
    for (seed, model) in (0..).zip(models()) {
        // An endless reset takes a million register reads.
        for &fault in Fault::ALL.iter().filter(|&&fault| fault != Fault::EndlessReset || seed == 0)
        {
            let personality = Personality::from(fault).seed(seed).after(4 * (seed % 2));
            let fixture = attach_disk(model.clone().personality(personality), Threading::Stepped);
            let before = measure_free_memory(&fixture);
            let outcome = match fault {
                Fault::GarbageConfig | Fault::UnstableConfig => open_disk(&fixture).map(drop),
                _ => submit_reads(&fixture),
            };
            assert!(
                is_expected(fault, outcome),
                "{fault} gave {outcome:?}\n{}",
                fixture.device.report()
            );
            assert_eq!(fixture.device.lies(), [fault]);
            fixture.device.assert_no_violations();
            // Memory that the device may still hold is the one thing that must leak.
            assert_eq!(
                measure_free_memory(&fixture) < before,
                fault == Fault::EndlessReset,
                "{fault}"
            );
        }
    }
}

#[test]
fn random_faults_leak_nothing_and_replay() {
    let mut not_injected: HashSet<_> = Fault::ALL.iter().copied().collect();
    not_injected.remove(&Fault::EndlessReset);
    for (seed, model) in (0..400).zip(models().into_iter().cycle()) {
        let hostile = Personality::hostile(seed).without(Fault::EndlessReset);
        let personality =
            if seed % 3 == 0 { hostile.with(Personality::awkward(0)) } else { hostile };
        let [first, second] = [(); 2].map(|()| {
            let fixture = attach_disk(model.clone().personality(personality), Threading::Stepped);
            let before = measure_free_memory(&fixture);
            let outcomes = (submit_reads(&fixture), open_disk(&fixture).map(drop));
            assert_eq!(measure_free_memory(&fixture), before);
            fixture.device.assert_no_violations();
            (outcomes, fixture.device.lies())
        });
        assert_eq!(first, second);
        not_injected.retain(|fault| !first.1.contains(fault));
    }
    assert_eq!(not_injected, HashSet::new());
}

/// The driver may accept an invalid completion, and reuse the buffer.
#[test]
fn no_buffer_is_touched_after_a_fault_that_could_free_it() {
    use Fault::*;
    for fault in [IdOutOfRange, IdNotInFlight, DoubleCompletion, IndexJump, IndexBack] {
        for masked in [Features::empty(), Features::RING_PACKED] {
            let personality = Personality::from(fault).with(Quirk::Reorder);
            let model = Model::new(Interface::Mmio).without(masked).personality(personality);
            let fixture = attach_disk(model, Threading::Stepped);
            let mut disk = open_disk(&fixture).unwrap();
            for sector in 1..8 {
                disk.submit(create_read(&fixture, sector)).unwrap();
                disk.kick();
                fixture.device.step();
            }
            assert_eq!(fixture.device.counters().requests, 1);
            let mut returned = Vec::new();
            disk.close(|request| returned.push(request)).unwrap();
            assert_eq!(returned.len(), 7);
            assert!(returned.iter().all(|read| read.sector.0 == 1 || read.payload[..] == [0; 512]));
        }
    }
}

#[test]
fn a_fault_on_a_threaded_device_ends_a_wait_that_has_no_deadline() {
    use Fault::*;
    for fault in [IdOutOfRange, IdNotInFlight, DoubleCompletion, IndexJump, IndexBack, GiveUp] {
        for masked in [Features::empty(), Features::RING_PACKED] {
            let personality = Personality::from(fault).after(3);
            let model = Model::new(Interface::Mmio).without(masked).personality(personality);
            let fixture = attach_disk(model, Threading::Threaded);
            let mut disk = open_disk(&fixture).unwrap();
            let outcome = (0..8).try_for_each(|sector| {
                let mut data = [0xff; 512];
                disk.read(sector, &mut data, Spin).map(|()| assert_eq!(data, [sector as u8; 512]))
            });
            assert_matches!(outcome, Err(Error::Broken(_) | Error::NeedsReset), "{fault}");
        }
    }
}

#[test]
fn faults_and_quirks_parse_from_their_names() {
    Fault::ALL.iter().for_each(|&fault| assert_eq!(fault.to_string().parse(), Ok(fault)));
    Quirk::ALL.iter().for_each(|&quirk| assert_eq!(quirk.to_string().parse(), Ok(quirk)));
    let error = "tardy".parse::<Quirk>().unwrap_err().to_string();
    assert!(error.starts_with("\"tardy\" is not one of reorder, late, "), "{error}");
}
