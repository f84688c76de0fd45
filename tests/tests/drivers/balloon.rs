//! The memory balloon.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use virtq::balloon::{Page, Stat};
use virtq::dma::{Bounce, PAGE_SIZE};
use virtq::wire::balloon::{FREE_PAGE_HINT, MUST_TELL_HOST, PAGE_REPORTING, STATS_VQ};
use virtq::{Balloon, Buffer, Error, Features, Options, Platform, Transport};
use virtq_emu::faults::Fault;
use virtq_emu::{BalloonDevice, Interface, Model};
use virtq_tests::{
    Fixture, InterceptedMmio, Task, TrackingPlatform, default_timeout, expire_after, for_each_model,
};

/// A page of `FRAMES` 4096-byte frames. Its owner writes to it as soon as it is freed, which the device reports
/// if that is too early.
pub struct TestPage<const FRAMES: usize = 1> {
    memory: Buffer,
    allocator: PageAllocator,
}

// SAFETY: the page owns its buffer, and the machine's device addresses are physical ones.
unsafe impl<const FRAMES: usize> Page for TestPage<FRAMES> {
    const SIZE: usize = FRAMES * PAGE_SIZE;

    fn physical_address(&self) -> u64 {
        self.memory.address().get()
    }
}

impl<const FRAMES: usize> Drop for TestPage<FRAMES> {
    fn drop(&mut self) {
        let mut live = self.allocator.0.lock().unwrap();
        assert!(self.list_frames().all(|address| live.remove(&address)));
        self.memory.iter_mut().step_by(PAGE_SIZE).for_each(|byte| *byte = !*byte);
    }
}

impl<const FRAMES: usize> TestPage<FRAMES> {
    fn list_frames(&self) -> impl Iterator<Item = u64> + use<FRAMES> {
        (self.physical_address()..).step_by(PAGE_SIZE).take(FRAMES)
    }
}

/// The address of each frame that has not been returned to the kernel.
#[derive(Clone, Default)]
pub struct PageAllocator(Arc<Mutex<BTreeSet<u64>>>);

impl PageAllocator {
    pub fn allocate<const FRAMES: usize>(
        &self,
        fixture: &Fixture<BalloonDevice>,
    ) -> Option<TestPage<FRAMES>> {
        let memory = Buffer::new(&fixture.machine.platform(), FRAMES * PAGE_SIZE).ok()?;
        let page = TestPage { memory, allocator: self.clone() };
        self.0.lock().unwrap().extend(page.list_frames());
        Some(page)
    }

    pub fn live_count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Asserts that the kernel has none of the host's frames, and returns how many those are.
    #[track_caller]
    pub fn check_host_frames(&self, fixture: &Fixture<BalloonDevice>) -> usize {
        let frames: BTreeSet<_> =
            fixture.device.with(|host| host.frames().map(|address| address.get()).collect());
        assert!(frames.is_subset(&self.0.lock().unwrap()), "a frame that the host owns was freed");
        frames.len()
    }

    #[track_caller]
    fn assert_size(&self, fixture: &Fixture<BalloonDevice>, size: u32) {
        let actual = fixture.device.with(|host| host.actual());
        assert_eq!(
            [self.check_host_frames(fixture), self.live_count(), actual as usize],
            [size as usize; 3]
        );
    }
}

fn open_balloon<P: Page>(fixture: &Fixture<BalloonDevice>) -> Balloon<P> {
    let balloon = Balloon::new(fixture.transport(), fixture.machine.platform()).unwrap();
    fixture.route_interrupts(balloon.device());
    balloon
}

/// A device that holds requests while the registers drop kicks.
fn open_intercepted<P: Page>(fixture: &Fixture<BalloonDevice>) -> (Balloon<P>, InterceptedMmio) {
    let registers = InterceptedMmio::new(&fixture.device).with_max_polls(100);
    (Balloon::new(registers.transport(), fixture.machine.platform()).unwrap(), registers)
}

#[test]
fn the_balloon_follows_its_target_in_every_style() {
    for_each_model(BalloonDevice::new, |fixture| {
        let (mut balloon, allocator) =
            (open_balloon::<TestPage>(fixture), PageAllocator::default());
        let allocate = || allocator.allocate(fixture);
        for (style, target) in [0x0102, 3, 9, 0, 2].into_iter().enumerate() {
            fixture.device.with(|host| host.set_target(target));
            fixture.block_on(balloon.device().config_change());
            assert_eq!(balloon.target(), Ok(target));
            let size = match style % 3 {
                0 => balloon.resize(target, allocate, fixture.halt()),
                1 => fixture.block_on(balloon.resize_async(target, allocate)),
                _ => iter::repeat_with(|| {
                    (fixture.device.step(), balloon.try_resize(target, allocate)).1
                })
                .take(1000)
                .find_map(Result::transpose)
                .unwrap(),
            };
            assert_eq!((size, balloon.actual()), (Ok(target), target));
            allocator.assert_size(fixture, target);
        }
        drop(balloon);
        allocator.assert_size(fixture, 0);
    });
}

#[test]
fn a_large_page_is_all_of_its_frames_and_is_freed_only_whole() {
    let fixture = Fixture::mmio(BalloonDevice::new());
    let (mut balloon, allocator) =
        (open_balloon::<TestPage<200>>(&fixture), PageAllocator::default());
    let allocate = || allocator.allocate(&fixture);
    assert_eq!(balloon.resize(201, allocate, default_timeout()), Ok(400));
    allocator.assert_size(&fixture, 400);
    // The machine has memory for two.
    assert_eq!(balloon.resize(u32::MAX, allocate, default_timeout()), Ok(400));

    // The first request deflates one page and part of the other.
    assert_eq!(balloon.try_resize(0, || None), Ok(None));
    fixture.settle();
    assert_eq!(balloon.try_resize(0, || None), Ok(None));
    assert_eq!((allocator.check_host_frames(&fixture), allocator.live_count()), (144, 200));
    assert_eq!(balloon.resize(1, || None, default_timeout()), Ok(200));
    allocator.assert_size(&fixture, 200);
    fixture.device.assert_no_violations();
}

#[test]
fn a_timeout_or_a_cancellation_frees_no_page_and_loses_none() {
    let fixture = Fixture::mmio(BalloonDevice::new());
    let ((mut balloon, registers), allocator) =
        (open_intercepted::<TestPage>(&fixture), PageAllocator::default());
    let allocate = || allocator.allocate(&fixture);
    for (queue, size, other_size) in [(0, 10, 4), (1, 0, 8)] {
        registers.drop_kicks(true);
        let live_count = allocator.live_count().max(size as usize);
        assert_eq!(balloon.resize(size, allocate, expire_after(20)), Err(Error::TimedOut));
        assert!(
            Task::default().poll(pin!(balloon.resize_async(other_size, allocate))).is_pending()
        );
        assert_eq!(allocator.live_count(), live_count);
        registers.drop_kicks(false);
        registers.kick(queue);
        assert_eq!(balloon.resize(other_size, allocate, default_timeout()), Ok(other_size));
        allocator.assert_size(&fixture, other_size);
    }
}

#[test]
fn pages_outlive_an_unconfirmed_reset_and_are_freed_by_recovery() {
    for is_inflating in [false, true] {
        let fixture = Fixture::mmio(BalloonDevice::new());
        let ((mut balloon, registers), allocator) =
            (open_intercepted::<TestPage>(&fixture), PageAllocator::default());
        let allocate = || allocator.allocate(&fixture);
        assert_eq!(balloon.resize(5, allocate, default_timeout()), Ok(5));
        registers.drop_kicks(true);
        registers.delay_resets(|| false);
        assert_eq!(
            balloon.try_resize(if is_inflating { 7 } else { 5 }, allocate).unwrap().is_none(),
            is_inflating
        );
        let reported = iter::from_fn(allocate).take(3);
        assert_eq!(
            balloon.reporter.as_mut().unwrap().report(reported, expire_after(20)),
            Err(Error::TimedOut)
        );
        let (device, live_count) = (balloon.device().clone(), allocator.live_count());
        drop(balloon);
        assert_eq!(
            (allocator.check_host_frames(&fixture), allocator.live_count()),
            (5, live_count)
        );

        registers.delay_resets(|| true);
        let _balloon = device.recover(Balloon::<TestPage>::new).unwrap();
        allocator.assert_size(&fixture, 0);
    }
}

#[test]
fn a_part_that_was_taken_delays_the_release_of_undeflated_pages() {
    let fixture = Fixture::mmio(BalloonDevice::new());
    let ((mut balloon, registers), allocator) =
        (open_intercepted::<TestPage>(&fixture), PageAllocator::default());
    assert_eq!(balloon.resize(5, || allocator.allocate(&fixture), default_timeout()), Ok(5));
    let statistics = balloon.statistics.take();
    registers.drop_kicks(true);
    drop(balloon);
    allocator.assert_size(&fixture, 5);
    drop(statistics);
    assert_eq!((allocator.check_host_frames(&fixture), allocator.live_count()), (0, 0));
}

#[test]
fn a_failed_device_keeps_its_pages_until_it_is_reset() {
    for fault in [Fault::GiveUp, Fault::IdNotInFlight] {
        let fixture =
            Fixture::new(BalloonDevice::new(), Model::new(Interface::Mmio).personality(fault));
        let (mut balloon, allocator) =
            (open_balloon::<TestPage>(&fixture), PageAllocator::default());
        let mut resize =
            |size| balloon.resize(size, || allocator.allocate(&fixture), expire_after(100));
        let error =
            [9, 4].into_iter().cycle().take(1000).find_map(|size| resize(size).err()).unwrap();
        assert!(matches!(error, Error::NeedsReset | Error::Broken(_)), "{error:?}");
        assert_eq!(resize(0), Err(error));
        assert!(allocator.check_host_frames(&fixture) >= 4);
        drop(balloon);
        assert_eq!((allocator.check_host_frames(&fixture), allocator.live_count()), (0, 0));
    }
}

#[test]
fn a_page_that_no_pfn_names_is_rejected() {
    struct FakePage(u64);

    // SAFETY: the driver rejects each of these pages, so the device never sees one.
    unsafe impl Page for FakePage {
        const SIZE: usize = 2 * PAGE_SIZE;

        fn physical_address(&self) -> u64 {
            self.0
        }
    }

    let fixture = Fixture::mmio(BalloonDevice::new());
    let mut balloon = open_balloon::<FakePage>(&fixture);
    for address in [0x800, (1 << 44) - 4096, 1 << 44, u64::MAX - 4095] {
        let result = balloon.resize(2, || Some(FakePage(address)), default_timeout());
        assert_eq!(result, Err(Error::UnusablePage(address)));
    }
    let result = balloon.reporter.as_mut().unwrap().report([FakePage(1)], default_timeout());
    assert_eq!(result, Err(Error::UnusablePage(1)));
    fixture.settle();
    assert_eq!((balloon.actual(), fixture.device.counters().requests), (0, 0));
}

#[test]
fn deflating_needs_no_memory_and_frees_the_list() {
    let fixture = Fixture::mmio(BalloonDevice::new());
    let (platform, allocator) = (TrackingPlatform::new(&fixture.machine), PageAllocator::default());
    let mut balloon = Balloon::<TestPage>::new(fixture.transport(), platform.clone()).unwrap();
    let (idle_bytes, allocate) = (platform.live_bytes(), || allocator.allocate(&fixture));
    assert_eq!(balloon.resize(200, allocate, default_timeout()), Ok(200));
    platform.fail_after(0);
    let result = balloon.resize(300, allocate, default_timeout());
    assert!(matches!(result, Err(Error::OutOfMemory { .. })), "{result:?}");
    assert_eq!(balloon.resize(256, || None, default_timeout()), Ok(256));
    allocator.assert_size(&fixture, 256);
    assert_eq!(balloon.resize(0, || None, default_timeout()), Ok(0));
    assert_eq!(platform.live_bytes(), idle_bytes);
}

#[test]
fn each_request_for_statistics_gets_one_answer() {
    for_each_model(BalloonDevice::new, |fixture| {
        let mut statistics = open_balloon::<TestPage>(fixture).statistics.take().unwrap();
        for round in 0..3 {
            match round {
                0 => assert_eq!(statistics.is_requested(), Ok(true)),
                1 => statistics.wait_for_request(fixture.halt()).unwrap(),
                _ => fixture.block_on(statistics.wait_for_request_async()).unwrap(),
            }
            let expected = [(Stat::MEMFREE, 0x0102_0304_0506_0708 + round), (Stat::MAJFLT, round)];
            let entries = expected.map(|(tag, value)| Stat::new(tag, value));
            statistics.send(entries).unwrap();
            fixture.settle();
            assert_eq!(
                fixture.device.with(|host| host.statistics().clone()),
                BTreeMap::from(expected)
            );
            let message = statistics.send(entries).unwrap_err().to_string();
            assert!(message.starts_with("the host has not requested statistics"), "{message}");
            assert_eq!(
                (statistics.is_requested(), statistics.send(entries)),
                (Ok(false), Err(Error::StatisticsNotRequested))
            );
            fixture.device.with(BalloonDevice::request_statistics);
        }
    });
}

#[test]
fn dropping_the_driver_does_not_wait_for_the_next_request_for_statistics() {
    let fixture = Fixture::mmio(BalloonDevice::new());
    let (mut balloon, _registers) = open_intercepted::<TestPage>(&fixture);
    balloon.statistics.as_mut().unwrap().send([Stat::new(Stat::MEMTOT, 1); 20]).unwrap();
    // A wait would step the device, which would then read the buffer.
    drop(balloon);
    assert_eq!(fixture.device.with(|host| host.statistics().len()), 0);
}

#[test]
fn reported_pages_return_once_the_host_has_completed_them() {
    for_each_model(BalloonDevice::new, |fixture| {
        let mut reporter = open_balloon::<TestPage<2>>(fixture).reporter.take().unwrap();
        let allocator = PageAllocator::default();
        let create_pages = || iter::from_fn(|| allocator.allocate(fixture)).take(40);
        assert_eq!(reporter.try_report(&mut create_pages().take(3)), Ok(None));
        assert_eq!(allocator.live_count(), 6);
        reporter.report(create_pages(), fixture.halt()).unwrap();
        fixture.block_on(reporter.report_async(create_pages())).unwrap();
        assert_eq!(
            (allocator.live_count(), fixture.device.with(|host| host.reported_bytes())),
            (0, 83 * 8192)
        );
    });
}

#[test]
fn the_reporting_queue_follows_the_offered_features() {
    let none = Features::empty();
    for (offered, masked) in [
        (none, none),
        (STATS_VQ, none),
        (STATS_VQ, STATS_VQ),
        (FREE_PAGE_HINT, none),
        (STATS_VQ | FREE_PAGE_HINT, none),
    ] {
        let fixture = Fixture::mmio(BalloonDevice::with_features(offered | PAGE_REPORTING));
        let options = Options::new().without(masked);
        let mut balloon = Balloon::<TestPage>::with_options(
            fixture.transport(),
            fixture.machine.platform(),
            options,
        )
        .unwrap();
        assert_eq!(balloon.statistics.is_some(), (offered - masked).contains(STATS_VQ));
        let page = PageAllocator::default().allocate(&fixture);
        balloon.reporter.as_mut().unwrap().report(page, default_timeout()).unwrap();
        assert_eq!(fixture.device.with(|host| host.reported_bytes()), 4096);
        fixture.device.assert_no_violations();
    }
}

#[test]
fn the_reporting_queue_is_found_at_the_standard_index() {
    let model = Model::new(Interface::Mmio).without(FREE_PAGE_HINT);
    let fixture = Fixture::new(
        BalloonDevice::with_features(STATS_VQ | FREE_PAGE_HINT | PAGE_REPORTING),
        model,
    );
    let transport = InterceptedMmio::new(&fixture.device).with_hidden_queue(3).transport();
    assert!(!transport.offered_features().contains(FREE_PAGE_HINT));
    let mut balloon = Balloon::<TestPage>::new(transport, fixture.machine.platform()).unwrap();
    let page = PageAllocator::default().allocate(&fixture);
    balloon.reporter.as_mut().unwrap().report(page, default_timeout()).unwrap();
    assert_eq!(fixture.device.with(|host| host.reported_bytes()), 4096);
}

#[test]
fn a_platform_that_hides_physical_addresses_inflates_and_does_not_report() {
    fn check<P: Platform>(create_platform: fn(&Fixture<BalloonDevice>) -> P) {
        let model = Model::new(Interface::Mmio).with(Features::ACCESS_PLATFORM);
        let (fixture, allocator) =
            (Fixture::new(BalloonDevice::new(), model), PageAllocator::default());
        let mut balloon =
            Balloon::<TestPage>::new(fixture.transport(), create_platform(&fixture)).unwrap();
        assert!(balloon.reporter.is_none() && balloon.device().features().contains(MUST_TELL_HOST));
        assert_eq!(balloon.resize(3, || allocator.allocate(&fixture), default_timeout()), Ok(3));
        allocator.assert_size(&fixture, 3);
    }
    check(|fixture| Bounce(fixture.machine.platform()));
    check(|fixture| TrackingPlatform::new(&fixture.machine).with_iommu());
}
