//! The balloon driver, with an oracle for which pages the kernel has.

use std::collections::BTreeSet;
use std::iter;
use std::sync::{Arc, Mutex};

use arbitrary::Arbitrary;
use virtq::balloon::{Page, Stat};
use virtq::device::Device;
use virtq::dma::PAGE_SIZE;
use virtq::zerocopy::IntoBytes;
use virtq::{Balloon, Buffer, Error, Options, Platform, Transport};
use virtq_emu::BalloonDevice;
use virtq_emu::fuzz::FuzzInput;

use crate::registers::context::DriverContext;
use crate::registers::target::DeviceTarget;

const FRAMES_PER_PAGE: u32 = 2;

type Context<'a> = DriverContext<'a, BalloonDevice>;

/// The address of each page that the driver has been given, and has not dropped.
type LivePages = Arc<Mutex<BTreeSet<u64>>>;

pub struct TrackedPage(Buffer, LivePages);

// SAFETY: a page owns its buffer, and the machine's device addresses are physical ones.
unsafe impl Page for TrackedPage {
    const SIZE: usize = FRAMES_PER_PAGE as usize * PAGE_SIZE;

    fn physical_address(&self) -> u64 {
        self.0.address().get()
    }
}

impl Drop for TrackedPage {
    fn drop(&mut self) {
        self.1.lock().unwrap().remove(&self.physical_address());
    }
}

#[derive(Arbitrary, Clone, Copy)]
pub struct BalloonTarget;

#[derive(Arbitrary)]
enum Operation {
    Resize,
    TryResize,
    ResizeAsync,
    SetTarget,
    Report,
    ReportAsync,
    SendStatistics,
}

impl DeviceTarget for BalloonTarget {
    type Model = BalloonDevice;
    type Driver = Balloon<TrackedPage>;

    fn new_model(self) -> BalloonDevice {
        BalloonDevice::new()
    }

    fn new_driver(
        self,
        transport: impl Transport,
        platform: impl Platform + Clone,
        options: Options,
    ) -> Result<Self::Driver, Error> {
        Balloon::with_options(transport, platform, options)
    }

    fn get_device(balloon: &Self::Driver) -> &Device {
        balloon.device()
    }

    fn run_operations(
        self,
        mut balloon: Self::Driver,
        context: &Context<'_>,
        input: &mut FuzzInput<'_>,
    ) {
        let (platform, live_pages) = (balloon.device().platform().clone(), LivePages::default());
        let allocate = || {
            let buffer = Buffer::new(&platform, TrackedPage::SIZE).ok()?;
            live_pages.lock().unwrap().insert(buffer.address().get());
            Some(TrackedPage(buffer, live_pages.clone()))
        };
        for _ in 0..64 {
            let Some((operation, value)) = input.next_operation::<(_, u8)>() else { break };
            let (size, pages) =
                (u32::from(value % 12), iter::from_fn(allocate).take((value % 4).into()));
            let result = match (operation, &mut balloon.reporter) {
                (Operation::Resize, _) => {
                    balloon.resize(size, allocate, context.timeout()).map(Some)
                }
                (Operation::TryResize, _) => balloon.try_resize(size, allocate),
                (Operation::ResizeAsync, _) => {
                    context.poll_once(balloon.resize_async(size, allocate))
                }
                (Operation::SetTarget, _) => {
                    context.device.with(|device| device.model.set_target(size));
                    balloon
                        .target()
                        .map(|target| context.expect(target == size, "the target is wrong"))
                        .map(|()| None)
                }
                (Operation::Report, Some(reporter)) => {
                    reporter.report(pages, context.timeout()).map(|()| None)
                }
                (Operation::ReportAsync, Some(reporter)) => {
                    context.poll_once(reporter.report_async(pages)).map(|_| None)
                }
                _ => send_statistics(&mut balloon, context).map(|()| None),
            };
            if let Some(actual) = context.check(result).flatten() {
                assert_eq!(
                    actual,
                    size.next_multiple_of(FRAMES_PER_PAGE),
                    "the balloon has the wrong size"
                );
            }
            let page_count = live_pages.lock().unwrap().len() as u32;
            assert!(
                balloon.actual() <= page_count * FRAMES_PER_PAGE,
                "an inflated page was dropped"
            );
            check_host_frames(&live_pages, context);
        }
        drop(balloon);
        check_host_frames(&live_pages, context);
    }

    fn sample_requests(self) -> Vec<Vec<u8>> {
        vec![Vec::new(), vec![0; 8], Stat::new(Stat::MEMFREE, 1).as_bytes().into()]
    }
}

fn send_statistics(balloon: &mut Balloon<TrackedPage>, context: &Context<'_>) -> Result<(), Error> {
    let Some(statistics) = &mut balloon.statistics else { return Ok(()) };
    context.device.with(|device| device.model.request_statistics());
    statistics.wait_for_request(context.timeout())?;
    statistics.send([Stat::new(Stat::MEMFREE, 1)])
}

/// A hostile device may confirm a deflation or a reset that it has not performed.
fn check_host_frames(live_pages: &LivePages, context: &Context<'_>) {
    let frames: Vec<_> = context.device.with(|device| device.model.frames().collect());
    let live_pages = live_pages.lock().unwrap().clone();
    let is_live = |frame: u64| {
        live_pages.range(frame.saturating_sub(PAGE_SIZE as u64)..=frame).next().is_some()
    };
    context.expect(
        frames.iter().all(|frame| is_live(frame.get())),
        "a page that the host owns was dropped",
    );
}
