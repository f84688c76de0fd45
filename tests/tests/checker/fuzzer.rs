//! `virtq_emu::fuzz` finds each kind of bug that it promises to, and none in our own models.

use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use virtq::blk::Sector;
use virtq::device::{Needs, Setup};
use virtq::queue::{Exchange, Query, Writable};
use virtq::transport::{QueueLimit, Registers};
use virtq::wire::{DeviceType, QueueIndex, Status, Width, mmio};
use virtq::{Blk, Buffer, Error, Features, Options, Queue, Transport};
use virtq_emu::devices::Queues;
use virtq_emu::faults::Fault;
use virtq_emu::fuzz::DeviceBehavior::{Awkward, Hostile, Prompt};
use virtq_emu::fuzz::{self, Campaign, DriverHarness, FuzzContext, FuzzInput, IdleCause};
use virtq_emu::queue::Outcome;
use virtq_emu::*;

type DriverResult = Result<(), Box<dyn std::error::Error>>;

fn generate_inputs() -> impl Iterator<Item = [u8; 64]> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(move || [(); 64].map(|()| random.u8(..)))
}

#[track_caller]
fn assert_finds<T>(expected: &str, run: impl Fn(&[u8]) -> T) {
    let attempt = |input: [u8; 64]| panic::catch_unwind(AssertUnwindSafe(|| run(&input))).err();
    let found = generate_inputs().take(2000).find_map(attempt).expect("nothing was found");
    let text = found.downcast_ref::<String>().map(String::as_str);
    let text = text.or(found.downcast_ref::<&str>().copied()).unwrap();
    assert!(text.contains(expected), "{text}");
}

/// Responds with four zeroes, and passes each request to a function that may report a violation.
struct Zeroes<F>(F);

impl<F: Fn(&[u8]) -> Result<(), Violation> + Send + 'static> Device for Zeroes<F> {
    fn device_type(&self) -> DeviceType {
        DeviceType(50)
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        queues.serve(QueueIndex(0), |chain| {
            let mut request = [0; 16];
            let len = chain.reader.read(&mut request);
            self.0(&request[..len]).unwrap_or_else(|violation| chain.note(violation));
            chain.writer.write_zeroes(4);
            Ok(Outcome::Done)
        })
    }
}

/// Starts a driver with one queue, which must have at least `min_size` entries.
fn start_driver<D: Device>(
    context: &FuzzContext<'_, D>,
    min_size: u16,
) -> Result<(virtq::device::Device, Exchange<Query>), Error> {
    let needs = Needs { device_type: DeviceType(50), features: Features::empty(), queues: 1 };
    let transport = context.transport()?;
    match transport.queue_limit(QueueIndex(0)) {
        Some(QueueLimit::UpTo(size) | QueueLimit::Exactly(size)) if size.get() >= min_size => {}
        _ => return Err(Error::Unsupported),
    }
    let mut setup = Setup::new(transport, context.machine.platform(), needs, Options::new())?;
    let requests = Exchange::new(&mut setup, QueueIndex(0))?;
    Ok((setup.finish()?, requests))
}

/// A driver that sends four queries, and passes each response to `take`.
fn send_queries<D: Device>(
    context: &FuzzContext<'_, D>,
    min_size: u16,
    take: impl Fn([u8; 4]),
) -> DriverResult {
    let (handle, mut requests) = start_driver(context, min_size)?;
    for _ in 0..4 {
        take(requests.call(Query::new(&handle, 7_u8, 4)?, context.timeout())?.answer()?);
    }
    Ok(())
}

/// A driver that kicks, and then waits on the used ring with no register access and no timeout.
fn spin_on_used_ring<D: Device>(
    context: &FuzzContext<'_, D>,
    _: &mut FuzzInput<'_>,
) -> DriverResult {
    let needs = Needs { device_type: DeviceType(50), features: Features::empty(), queues: 1 };
    let platform = context.machine.platform();
    let mut setup = Setup::new(context.transport()?, platform.clone(), needs, Options::new())?;
    let mut queue = Queue::<Writable>::new(&mut setup, QueueIndex(0))?;
    let _handle = setup.finish()?;
    queue.submit(Writable(Buffer::new(&platform, 4)?)).map_err(Error::from)?;
    queue.kick();
    while queue.pop()?.is_none() {
        std::thread::yield_now();
    }
    Ok(())
}

fn create_model() -> impl Device {
    Zeroes(|_: &[u8]| Ok(()))
}

fn create_rejecting_model() -> impl Device {
    Zeroes(|_: &[u8]| Err(Violation::new(rules::BLK_REQUEST, "the request is rejected")))
}

/// A harness whose timeout a loaded host does not reach.
fn create_harness() -> DriverHarness {
    DriverHarness::new().timeout(virtq_tests::TIMEOUT)
}

#[test]
fn a_reply_can_have_a_valid_status_and_an_invalid_body() {
    assert_finds("accepted", |input| {
        create_harness().run(input, create_model(), |context, _| {
            send_queries(context, 4, |[status, .., index]| {
                assert!(status != 0 || index < 5, "accepted")
            })
        })
    });
}

#[test]
fn a_configuration_can_be_mutated() {
    assert_finds("accepted", |input| {
        create_harness().run(input, BlkDevice::in_memory(4096), |context, _| {
            let disk = Blk::new(context.transport()?, context.machine.platform())?;
            assert!(disk.capacity() == Sector(8) || !context.device.lies().is_empty(), "accepted");
            Ok(())
        })
    });
}

#[test]
fn a_violation_a_leak_and_a_needless_error_are_findings() {
    assert_finds("the request is rejected", |input| {
        create_harness()
            .run(input, create_rejecting_model(), |context, _| send_queries(context, 4, drop))
    });
    assert_finds("leaked", |input| {
        create_harness().run(input, create_model(), |context, _| {
            Ok(Buffer::new(&context.machine.platform(), 1).map(std::mem::forget)?)
        })
    });
    assert_finds("on a conforming device: Io", |input| {
        create_harness().run(input, create_model(), |_, _| Err(Error::Io.into()))
    });
}

#[test]
fn an_allowed_rule_is_no_finding() {
    let harness = create_harness().allow_rules(&[rules::BLK_REQUEST.id]);
    let run = |input: &[u8]| {
        harness.run(input, create_rejecting_model(), |context, _| send_queries(context, 4, drop))
    };
    Campaign::run(1, 20, run).assert_passed();
}

#[test]
fn a_conforming_device_injects_no_fault() {
    let run = |input: &[u8]| {
        create_harness().run(input, create_model(), |context, _| {
            send_queries(context, 4, |response| assert!(context.is_hostile() || response == [0; 4]))
        })
    };
    Campaign::run(1, 100, run).assert_passed();
}

#[test]
fn only_the_selected_behaviors_and_faults_occur() {
    let harness = create_harness()
        .behaviors(&[Hostile])
        .without(Personality::hostile(0).without(Fault::LengthZero));
    let mut faults = HashSet::new();
    for input in generate_inputs().take(100) {
        let report = harness.run(&input, create_model(), |context, _| {
            context.check(send_queries(context, 4, drop));
            faults.extend(context.device.lies());
            Ok(())
        });
        assert_eq!(report.behavior, Hostile);
    }
    assert_eq!(faults, [Fault::LengthZero].into());
}

#[test]
fn queues_have_the_minimum_size() {
    let run = |harness: DriverHarness, input: &[u8]| {
        harness
            .behaviors(&[Prompt, Awkward])
            .run(input, create_model(), |context, _| send_queries(context, 32, drop))
    };
    assert_finds("raise `min_queue_size`", |input| run(create_harness(), input));
    let campaign = Campaign::run(1, 50, |input| run(create_harness().min_queue_size(32), input));
    assert_eq!(campaign.served_run_count, 50, "{campaign}");
}

#[test]
fn a_run_that_serves_nothing_has_its_cause() {
    let harness = create_harness().behaviors(&[Prompt]);
    let report = harness.run(&[], create_model(), |_, _| Ok(()));
    assert_eq!(report.idle_cause, Some(IdleCause::NoRegisterAccess));
    let report =
        harness.run(&[], create_model(), |context, _| Ok(start_driver(context, 4).map(drop)?));
    assert_eq!(report.idle_cause, Some(IdleCause::NoKick));
    let report = harness.run(&[], InputDevice::tablet(), |context, _| {
        Ok(virtq::Input::new(context.transport()?, context.machine.platform()).map(drop)?)
    });
    assert_eq!(report.idle_cause, Some(IdleCause::NoCompletion));
}

#[test]
fn a_target_that_never_serves_a_request_fails() {
    // It needs larger queues, and discards the error.
    let run = |input: &[u8]| {
        create_harness()
            .run(input, create_model(), |context, _| send_queries(context, 32, drop).or(Ok(())))
    };
    let campaign = Campaign::run(1, 10, run);
    assert_finds("the campaign served no request\n0 of 10 runs", |_| campaign.assert_passed());
    assert!(campaign.to_string().contains("raise `min_queue_size`"), "{campaign}");
    // This is how it fails under libFuzzer.
    assert_finds("the first 1000 runs served no request", run);
}

#[test]
fn a_kick_serves_a_driver_that_waits_on_memory() {
    let harness = create_harness().behaviors(&[Prompt, Awkward]);
    let campaign =
        Campaign::run(1, 50, |input| harness.run(input, create_model(), spin_on_used_ring));
    assert_eq!(campaign.served_run_count, 50, "{campaign}");
}

#[test]
fn an_endless_wait_on_memory_is_a_finding() {
    // The device is never stepped.
    let harness =
        DriverHarness::new().behaviors(&[Prompt]).defer_kicks().timeout(Duration::from_millis(20));
    let campaign =
        Campaign::run(1, 8, |input| harness.run(input, create_model(), spin_on_used_ring));
    let [finding] = &campaign.findings[..] else { panic!("{campaign}") };
    assert!(
        finding.message.starts_with("endless loop: the run did not end within 20ms"),
        "{campaign}"
    );
    assert_eq!(finding.run_count, 8);
}

#[test]
fn a_timeout_writes_nothing_to_a_ring_that_the_driver_has_disabled() {
    let is_ring_intact = |timeout| {
        let (harness, mut is_intact) = (DriverHarness::new().timeout(timeout), None);
        let harness = harness.interfaces(&[Interface::LegacyMmio]).behaviors(&[Prompt]);
        let mut run_driver = |context: &FuzzContext<'_, _>| -> DriverResult {
            let ring = Buffer::new(&context.machine.platform(), 8192)?;
            // SAFETY: `ring` is read only after its queue has been disabled.
            let registers = unsafe { context.registers() };
            let status = Status::ACKNOWLEDGE | Status::DRIVER;
            for (register, value) in [
                (mmio::STATUS, status.bits().into()),
                (mmio::GUEST_PAGE_SIZE, 4096),
                (mmio::QUEUE_NUM, 4),
                (mmio::QUEUE_ALIGN, 4096),
                (mmio::QUEUE_PFN, (ring.address().get() / 4096) as u32),
                (mmio::STATUS, (status | Status::DRIVER_OK).bits().into()),
                (mmio::QUEUE_PFN, 0),
            ] {
                registers.write(register, Width::Word, value);
            }
            let expected = ring.to_vec();
            while !context.device.status().contains(Status::NEEDS_RESET) {
                std::thread::sleep(Duration::from_millis(1));
            }
            // The timer's thread holds this lock while it writes.
            is_intact = Some(context.device.with(|_| *ring == expected));
            Ok(())
        };
        let campaign = Campaign::run(1, 1, |input| {
            harness.run(input, create_model(), |context, _| run_driver(context))
        });
        assert!(campaign.findings[0].message.contains("did not end within"), "{campaign}");
        is_intact
    };
    // On a loaded host a short timeout may expire during set-up, which ends the run.
    let mut timeouts = (0..10).map(|shift| Duration::from_millis(20 << shift));
    assert_eq!(timeouts.find_map(is_ring_intact), Some(true));
}

#[test]
fn an_endless_loop_on_a_register_is_a_finding() {
    assert_finds("one driver call made more than 500 register accesses", |input| {
        create_harness().max_register_accesses(500).run(input, create_model(), |context, _| {
            let transport = context.transport()?;
            while transport.status().is_empty() {}
            Ok(())
        })
    });
}

/// The test starts itself again, which an emulated CPU cannot.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_loop_that_cannot_be_unwound_aborts_with_its_input() {
    if std::env::var_os("VIRTQ_TEST_CHILD").is_some() {
        let harness = DriverHarness::new().timeout(Duration::from_millis(1));
        harness.run(&[1, 2, 3], create_model(), |_, _| {
            loop {
                std::thread::park()
            }
        });
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output = child.arg("cannot_be_unwound").env("VIRTQ_TEST_CHILD", "1").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(
        message.contains("did not end within 1ms") && message.contains("input: [1, 2, 3]"),
        "{message}"
    );
}

#[test]
fn a_model_receives_mutations_of_its_samples() {
    let check_range = |request: &[u8]| {
        assert!(!matches!(request, [b'r', b'e', b'a', b'd', 2..=255]), "out of range");
        Ok(())
    };
    assert_finds("out of range", |bytes| {
        fuzz::device(bytes, Zeroes(check_range), &[b"read\x01"], |_| ())
    });
    assert_finds("truncated", |input| {
        fuzz::device(input, Zeroes(|_: &[u8]| Ok(())), &[], |served| {
            assert!(served.response.len() == 4, "truncated");
        });
    });
}

#[test]
fn a_model_receives_malformed_rings() {
    struct ViolationRecorder(Arc<AtomicBool>);

    impl Device for ViolationRecorder {
        fn device_type(&self) -> DeviceType {
            DeviceType(200)
        }

        fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
            let outcome = queues.serve(QueueIndex(0), |_| Ok(Outcome::Done));
            outcome.inspect_err(|_| self.0.store(true, Relaxed))
        }
    }

    let has_failed = Arc::new(AtomicBool::new(false));
    assert!(generate_inputs().take(2000).any(|input| {
        fuzz::device(&input, ViolationRecorder(Arc::clone(&has_failed)), &[], |_| ());
        has_failed.load(Relaxed)
    }));
}

#[test]
fn our_own_models_accept_random_requests() {
    for input in generate_inputs().take(25) {
        fuzz::device(&input, BlkDevice::in_memory(4096), &[], |_| ());
        fuzz::device(&input, ConsoleDevice::multiport(2), &[], |_| ());
        fuzz::device(&input, GpuDevice::new(16, 16), &[], |_| ());
        fuzz::device(&input, InputDevice::tablet(), &[], |_| ());
        fuzz::device(&input, NetDevice::looped(), &[], |_| ());
        fuzz::device(&input, NinePDevice::new("share", |bytes| Some(bytes.to_vec())), &[], |_| ());
        fuzz::device(&input, RngDevice::scripted(vec![1; 64]), &[], |_| ());
        fuzz::device(&input, VsockDevice::new(), &[], |_| ());
    }
}
