//! Setting the device up, inflating and deflating.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Range;

use zerocopy::IntoBytes;

use super::page_stack::PageStack;
use super::reporter::Reporter;
use super::statistics::Statistics;
use crate::device::{Device, Needs, Setup};
use crate::dma::{Coherence, Page, PageSpan, PlatformBox};
use crate::logging::log_errors;
use crate::queue::Readable;
use crate::wait::{self, Source};
use crate::wire::balloon::{
    Config, DEFLATE_ON_OOM, DEFLATEQ, INFLATEQ, MUST_TELL_HOST, PAGE_REPORTING, PFN_SHIFT,
    REPORTING_VQ, STATS_VQ,
};
use crate::wire::{Le32, QueueIndex};
use crate::{Buffer, DeviceType, Error, Options, Platform, Queue, Transport, Wait, field};

/// As Linux sends. Firecracker ignores a longer request.
const MAX_PFNS_PER_REQUEST: u32 = 256;
const PFN_LEN: usize = size_of::<Le32>();
/// The size of QEMU's reporting queue.
const REPORTING_DEPTH: u16 = 32;

/// A slice of one stack, as `free_with_ring` takes it.
type BoxedStack<P> = PlatformBox<[PageStack<PageSpan<P>>]>;

/// A memory balloon that holds pages of type `P`, and reports free ones of type `R`. The [module](super) has an
/// example. Every size is a number of 4096-byte frames, whatever the size of a page.
///
/// Dropping it deflates it. If the device stops responding, the remaining pages are dropped when it confirms a
/// reset, and leak if it never does.
pub struct Balloon<P: Page, R = P> {
    /// The statistics queue, if the device has one. It can be taken to another task.
    pub statistics: Option<Statistics>,
    /// The reporting queue, if the device has one. It can be taken to another task.
    ///
    /// A report names pages by device address, so the driver declines the feature on a platform that bounces or
    /// [translates](crate::dma::Profile::translated).
    pub reporter: Option<Reporter<R>>,
    inflate_queue: Queue<Readable>,
    deflate_queue: Queue<Readable>,
    /// The array of page frame numbers. It is `None` while a request is in flight.
    pfn_buffer: Option<Buffer>,
    /// The host may own its pages, so unwinding must not drop them.
    pages: ManuallyDrop<Option<BoxedStack<P>>>,
    /// The host has acknowledged this many frames, counted from the bottom of the stack.
    actual: u32,
    /// What `actual` becomes when the request in flight completes.
    pending: u32,
}

impl<P: Page, R: Page> Balloon<P, R> {
    /// Sets the device up with the default [`Options`], and an empty balloon.
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Sets the device up, with an empty balloon.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(BALLOON, {
            let (profile, mut features) =
                (platform.profile(), MUST_TELL_HOST | STATS_VQ | DEFLATE_ON_OOM);
            features.set(
                PAGE_REPORTING,
                !profile.translated && profile.coherence != Coherence::Bounced,
            );
            let needs =
                Needs { device_type: DeviceType::BALLOON, features, queues: REPORTING_VQ.0 + 1 };
            let options = options.indirect_entries(0);
            let mut setup = Setup::new(transport, platform, needs, options.queue_depth(1))?;
            let (mut inflate_queue, mut deflate_queue) =
                (Queue::new(&mut setup, INFLATEQ)?, Queue::new(&mut setup, DEFLATEQ)?);
            inflate_queue.set_deferred_free();
            deflate_queue.set_deferred_free();
            *setup.options_mut() = options.queue_depth(REPORTING_DEPTH);
            let features = setup.device().features();
            let statistics =
                features.contains(STATS_VQ).then(|| Statistics::new(&mut setup)).transpose()?;
            let reporter =
                features.contains(PAGE_REPORTING).then(|| Reporter::new(&mut setup)).transpose()?;
            let platform = setup.device().platform();
            let pfn_buffer = Buffer::new(platform, MAX_PFNS_PER_REQUEST as usize * PFN_LEN)?;
            let pages = PlatformBox::slice(platform, 1, |_| PageStack::new())?;
            // QEMU keeps `actual` across a reset.
            write_actual(&setup.finish()?, 0)?;
            Ok(Self {
                statistics,
                reporter,
                inflate_queue,
                deflate_queue,
                pfn_buffer: Some(pfn_buffer),
                pages: ManuallyDrop::new(Some(pages)),
                actual: 0,
                pending: 0,
            })
        })
    }
}

impl<P: Page, R> Balloon<P, R> {
    const FRAMES_PER_PAGE: u32 = PageSpan::<P>::FRAME_COUNT;

    /// Reads the size that the host requests. A change ends a wait in [`Device::config_change`].
    #[doc(alias = "num_pages")]
    pub fn target(&self) -> Result<u32, Error> {
        let device = self.device();
        // This undoes the conversion for a legacy interface, which does not apply to this configuration.
        Ok(device.byte_order().convert(device.read_config(field!(Config, num_pages))?).get())
    }

    /// The size that the host has acknowledged.
    pub fn actual(&self) -> u32 {
        self.actual
    }

    /// Inflates or deflates the balloon to `size`, rounded up to whole pages, and returns the new size.
    ///
    /// Inflating takes pages from `allocate`, and stops early when that returns `None`. The list of pages takes
    /// the platform's private memory. Deflating drops the newest pages, and allocates nothing. Deflate below the
    /// [`target`](Self::target) only if [`DEFLATE_ON_OOM`] was negotiated.
    ///
    /// A call that fails, times out or is cancelled loses no page. The next one resumes, towards its own `size`.
    #[doc(alias("inflate", "deflate"))]
    pub fn resize(
        &mut self,
        size: u32,
        mut allocate: impl FnMut() -> Option<P>,
        wait: impl Wait,
    ) -> Result<u32, Error> {
        wait::block_on(self, wait, |balloon| balloon.try_resize(size, &mut allocate))
    }

    /// As [`resize`](Self::resize), on any executor.
    pub async fn resize_async(
        &mut self,
        size: u32,
        mut allocate: impl FnMut() -> Option<P>,
    ) -> Result<u32, Error> {
        wait::await_on(self, |balloon| balloon.try_resize(size, &mut allocate)).await
    }

    /// One step of [`resize`](Self::resize). `None` means that a request is in flight.
    pub fn try_resize(
        &mut self,
        size: u32,
        mut allocate: impl FnMut() -> Option<P>,
    ) -> Result<Option<u32>, Error> {
        if !self.finish_request()? {
            return Ok(None);
        }
        let page_count = size.div_ceil(Self::FRAMES_PER_PAGE).min(u32::MAX / Self::FRAMES_PER_PAGE);
        let (actual, device) = (self.actual, self.inflate_queue.device());
        let pages = Self::get_stack(&mut self.pages)?;
        // No request is in flight, so the host owns none of the frames above `actual`.
        while pages.len() > page_count.max(actual.div_ceil(Self::FRAMES_PER_PAGE)) as usize {
            pages.pop();
        }
        device.check_cached_status()?;
        let size = page_count * Self::FRAMES_PER_PAGE;
        let next = size.clamp(
            actual.saturating_sub(MAX_PFNS_PER_REQUEST),
            actual.saturating_add(MAX_PFNS_PER_REQUEST),
        );
        let mut allocated = Ok(());
        while allocated.is_ok()
            && Self::count_frames(pages) < next
            && let Some(page) = allocate()
        {
            allocated =
                Self::validate_page(page).and_then(|page| pages.push(device.platform(), page));
        }
        // The pages before one that failed are sent, so that they do not sit unused.
        let next = next.min(Self::count_frames(pages));
        if next != actual {
            self.start_request(next)?;
        }
        allocated.map(|()| (next == actual).then_some(actual))
    }

    /// The device, for its [interrupts](Device::interrupts), configuration changes and features.
    pub fn device(&self) -> &Device {
        self.inflate_queue.device()
    }

    fn get_stack(pages: &mut Option<BoxedStack<P>>) -> Result<&mut PageStack<PageSpan<P>>, Error> {
        pages.as_mut().and_then(|pages| pages.first_mut()).ok_or(Error::Stopped)
    }

    fn count_frames(pages: &PageStack<PageSpan<P>>) -> u32 {
        pages.len() as u32 * Self::FRAMES_PER_PAGE
    }

    fn validate_page(page: P) -> Result<PageSpan<P>, Error> {
        let address = page.physical_address();
        if (address >> PFN_SHIFT) + u64::from(Self::FRAMES_PER_PAGE) > 1 << u32::BITS {
            return Err(Error::UnusablePage(address));
        }
        PageSpan::new(page)
    }

    /// Sends the request that makes the balloon's size `next`.
    fn start_request(&mut self, next: u32) -> Result<(), Error> {
        let (queue, Range { start, end }) = match next > self.actual {
            true => (&mut self.inflate_queue, self.actual..next),
            false => (&mut self.deflate_queue, next..self.actual),
        };
        let (pages, order) = (Self::get_stack(&mut self.pages)?, queue.device().byte_order());
        let pfns_from_top = pages.iter_from_top().flat_map(|page| {
            let first = (page.physical_address() >> PFN_SHIFT) as u32;
            (first..=first.wrapping_add(Self::FRAMES_PER_PAGE - 1)).rev()
        });
        let pfns = pfns_from_top.skip((Self::count_frames(pages) - end) as usize);
        let buffer = self.pfn_buffer.as_mut().ok_or(Error::QueueFull)?;
        buffer.set_len((end - start) as usize * PFN_LEN)?;
        for (bytes, pfn) in buffer.as_chunks_mut::<PFN_LEN>().0.iter_mut().rev().zip(pfns) {
            // It fits exactly.
            let _ = order.convert(Le32::new(pfn)).write_to(bytes);
        }
        if let Some(buffer) = self.pfn_buffer.take()
            && let Err(rejected) = queue.submit(Readable(buffer))
        {
            self.pfn_buffer = Some(rejected.request.0);
            return Err(rejected.error);
        }
        self.pending = next;
        queue.kick();
        Ok(())
    }

    /// Takes the completion of the request in flight, and returns whether none is in flight now.
    fn finish_request(&mut self) -> Result<bool, Error> {
        if self.pfn_buffer.is_none() {
            let Some(done) = self.pending_queue().pop()? else { return Ok(false) };
            (self.pfn_buffer, self.actual) = (Some(done.request.0), self.pending);
            self.device().check_cached_status()?;
            write_actual(self.device(), self.actual)?;
        }
        Ok(true)
    }

    fn pending_queue(&mut self) -> &mut Queue<Readable> {
        if self.pending > self.actual { &mut self.inflate_queue } else { &mut self.deflate_queue }
    }
}

fn write_actual(device: &Device, actual: u32) -> Result<(), Error> {
    // As in `Balloon::target`.
    device.write_config(field!(Config, actual), device.byte_order().convert(Le32::new(actual)))
}

impl<P: Page, R> Drop for Balloon<P, R> {
    fn drop(&mut self) {
        let device = self.device().clone();
        while let Ok(None) = self.try_resize(0, || None)
            && device.poll_until(&mut || self.pending_queue().can_pop())
        {}
        // The device has had its time.
        self.pending_queue().skip_drain();
        if let Some(pages) = self.pages.take() {
            self.inflate_queue.free_with_ring(pages);
        }
    }
}

impl<P: Page, R> Source for Balloon<P, R> {
    fn device(&self) -> &Device {
        self.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [INFLATEQ, DEFLATEQ]
    }

    fn arm(&mut self) -> bool {
        self.pending_queue().arm()
    }
}

impl<P: Page, R> fmt::Debug for Balloon<P, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Balloon").field("actual", &self.actual).finish_non_exhaustive()
    }
}
