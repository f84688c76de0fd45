//! What the live checker costs in the steady state, counted in allocations and formatter calls.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use virtq::wire::{DeviceType, Features, QueueIndex, mmio};
use virtq::{Rng, Spin};
use virtq_emu::devices::Queues;
use virtq_emu::faults::Quirk;
use virtq_emu::guest::Threading;
use virtq_emu::queue::Outcome;
use virtq_emu::{Device, Interface, Machine, Model, Personality, Violation, rules};
use virtq_tests::raw_driver::blk::*;
use virtq_tests::{CountingAllocator, heap_use};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const REQUEST_COUNT: u16 = 64;

/// Serves twice [`REQUEST_COUNT`] requests, each of which `submit` publishes and kicks. Returns the
/// number of allocations in the second half.
fn count_allocations(driver: &RawBlkDriver, submit: impl Fn(u16)) -> usize {
    let [before, after] = [0, REQUEST_COUNT].map(|first| {
        for index in first..first + REQUEST_COUNT {
            submit(index);
            // A late completion takes up to eight more steps.
            (0..10).for_each(|_| _ = driver.device.step());
        }
        heap_use().allocations
    });
    assert_eq!(driver.device.counters().requests, 2 * u64::from(REQUEST_COUNT));
    after - before
}

#[test]
fn a_valid_request_allocates_nothing() {
    // `Late` holds each completion, which the checker tracks by id.
    for personality in [Personality::default(), Quirk::Late.into()] {
        for features in [SPLIT, PACKED] {
            let model = Model::new(Interface::Mmio).personality(personality);
            let driver = RawBlkDriver::running_on(model, Threading::Stepped, features);
            let count = count_allocations(&driver, |index| {
                if features == SPLIT {
                    driver.write_chain(0, 1);
                    driver.publish_head(index, 0);
                } else {
                    let marks =
                        if (2 * index / SIZE).is_multiple_of(2) { AVAIL } else { USED_MARK };
                    driver.publish_packed_read(2 * index % SIZE, 0, marks);
                }
                driver.kick();
            });
            driver.device.assert_no_violations();
            assert_eq!(count, 0);
        }
    }
}

/// A repeat allocates the `Violation` that is compared and dropped, and a queue allocates the list that
/// passes it on. Formatting its message would allocate a `String` too.
#[test]
fn a_repeated_violation_allocates_no_text() {
    let in_order = SPLIT | Features::IN_ORDER;
    // The rule, the features, the request type and sector, the kick's value, and the allocations.
    for (rule, features, [request_type, sector], kick, max_per_request) in [
        (rules::BLK_BOUNDS, SPLIT, [0, 200], 0, 2),
        (rules::BLK_REQUEST, SPLIT, [1, 0], 0, 2),
        (rules::INORDER_SPLIT_NEXT, in_order, [0, 0], 0, 2),
        (rules::NOTIFY_SPLIT, SPLIT | Features::NOTIFICATION_DATA, [0, 0], 0, 2),
        (rules::NOTIFY_DATA, SPLIT, [0, 0], 1 << 16, 1),
    ] {
        let driver = RawBlkDriver::running(features);
        driver.write_memory(HEADER, &[request_type, 0, 0, 0, 0, 0, 0, 0, sector]);
        driver.write_chain(0, 1);
        let count = count_allocations(&driver, |index| {
            driver.publish_head(index, 0);
            driver.write_mmio(mmio::QUEUE_NOTIFY, kick);
        });
        assert_eq!(driver.device.violations()[0].rule(), rule);
        assert!(count <= max_per_request * usize::from(REQUEST_COUNT), "{}: {count}", rule.id);
    }
}

#[test]
fn a_violation_is_formatted_only_when_it_is_read() {
    static FORMAT_COUNT: AtomicUsize = AtomicUsize::new(0);

    /// Reports a violation for every request, with the request's length as its value.
    struct ReportingDevice;

    impl Device for ReportingDevice {
        fn device_type(&self) -> DeviceType {
            DeviceType::ENTROPY
        }

        fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
            queues.serve(QueueIndex(0), |chain| {
                let len = chain.writer.remaining();
                chain.note(Violation::deferred(rules::RNG_REQUEST, len, |len| {
                    FORMAT_COUNT.fetch_add(1, Relaxed);
                    (format!("a request has {len} bytes"), None)
                }));
                chain.writer.write_zeroes(len);
                Ok(Outcome::Done)
            })
        }
    }

    let machine = Machine::new();
    let device = machine.attach_mmio(ReportingDevice);
    let mut rng = Rng::new(device.transport(), machine.platform()).unwrap();
    for _ in 0..100 {
        rng.fill(&mut [0; 4096], Spin).unwrap();
    }
    let violations = device.violations();
    assert!(device.counters().requests >= 100 && violations.len() <= 4);
    assert_eq!(FORMAT_COUNT.load(Relaxed), 0);
    assert!(violations[0].to_string().starts_with("queue 0: a request has "));
    assert_eq!(FORMAT_COUNT.load(Relaxed), 1);
}
