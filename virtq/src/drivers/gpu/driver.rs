//! The driver: its scanouts, and the calls that bring the host up to date with them.

use core::{fmt, mem};

use zerocopy::IntoBytes;

use super::canvas::Canvas;
use super::command::validate_response;
use super::screen::{MAX_COMMAND_LEN, Screen, Slot};
use crate::device::{Device, Needs, Setup};
use crate::dma::PlatformBox;
use crate::drivers::support::copy;
use crate::logging::log_errors;
use crate::queue::SerialQueue;
use crate::wait::{self, Source};
use crate::wire::gpu::{
    CONTROLQ, CURSOR_SIZE, CURSORQ, Config, DisplayOne, EDID, Header, MAX_SCANOUTS, Point, Rect,
    RespDisplayInfo, RespEdid, Scanout, Size,
};
use crate::wire::{Field, Le32, QueueIndex};
use crate::{DeviceType, Error, GpuError, Options, Platform, Transport, Wait, field};

const NEEDS: Needs = Needs { device_type: DeviceType::GPU, features: EDID, queues: 2 };

/// A display, with a frame and a cursor for each of its scanouts. The [module](super) has an example.
///
/// Drawing, sizing and cursor calls change only the guest's memory. A [flush](Self::flush) then sends
/// what has changed. One that fails, times out or is cancelled loses nothing: the next resumes it, as
/// does a call that needs pixels which the host was copying.
///
/// Dropping the driver resets the device. A frame is freed only once the host has confirmed that its
/// resource is destroyed, or a reset, which may be that of a later [`Device::recover`].
pub struct Gpu {
    /// A device need not execute commands in order, and most depend on the one before.
    pub(super) control: SerialQueue,
    cursor: SerialQueue,
    /// `None` only while the driver is dropped.
    screens: Option<PlatformBox<[Screen]>>,
    /// The scanout that each queue served last. They are served round-robin, so that none is starved.
    control_scanout: usize,
    cursor_scanout: usize,
    /// That of the last control command.
    fence_id: u64,
    /// Each screen has the host's report of its monitor, and no event has been cleared since.
    has_display_info: bool,
    /// An event has been cleared, and no caller has seen the new monitors yet.
    has_unreported_change: bool,
    /// A flush is in progress, and has damaged the shared frames.
    is_flush_started: bool,
    /// It is set with the first shared frame, so that a kernel with none does not link it.
    pub(super) damage_shared_frames: Option<fn(&mut [Screen])>,
    /// It is allocated by the first request for an EDID.
    pub(super) edid_query: Option<PlatformBox<EdidQuery>>,
}

/// A request for an EDID, whose response any call may collect.
pub(super) struct EdidQuery {
    pub(super) response: RespEdid,
    /// The scanout that it is for, unless the response has been returned or is stale.
    pub(super) scanout: Option<Scanout>,
    pub(super) is_pending: bool,
}

/// Who collects a response. A failed command is an error only for the call that needs it, which
/// otherwise sends it again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Flush,
    DisplayInfo,
    Other,
}

impl Gpu {
    /// Sets the device up with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }

    /// Sets the device up. Each queue has one command in flight at a time, so both are small.
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(GPU, Self::from_setup(Setup::new(transport, platform, NEEDS, options)?))
    }

    #[inline(never)]
    fn from_setup(mut setup: Setup) -> Result<Self, Error> {
        let field = field!(Config, num_scanouts);
        let scanout_count = read_config(setup.device(), field)? as usize;
        if !matches!(scanout_count, 1..=MAX_SCANOUTS) {
            return Err(Error::BadConfig(field.offset()));
        }
        let capacity = MAX_COMMAND_LEN + size_of::<RespDisplayInfo>();
        let screens = PlatformBox::slice(setup.device().platform(), scanout_count, Screen::new)?;
        let control = SerialQueue::new(&mut setup, CONTROLQ, capacity)?;
        if let entries @ ..2 = control.size().get() {
            return Err(Error::QueueTooSmall { entries, needed: 2 });
        }
        let cursor = SerialQueue::new(&mut setup, CURSORQ, MAX_COMMAND_LEN)?;
        setup.finish()?;
        Ok(Self {
            control,
            cursor,
            screens: Some(screens),
            control_scanout: 0,
            cursor_scanout: 0,
            fence_id: 0,
            has_display_info: false,
            has_unreported_change: false,
            is_flush_started: false,
            damage_shared_frames: None,
            edid_query: None,
        })
    }

    /// The device's outputs, whether or not they have monitors.
    pub fn scanouts(&self) -> impl ExactSizeIterator<Item = Scanout> + use<> {
        (0..self.screens.as_deref().map_or(0, <[_]>::len) as u8).map(Scanout)
    }

    /// Gives a scanout a frame the size of its monitor, as [`set_size`](Self::set_size) does, and at
    /// least 16 pixels each way. Until the monitor changes, this only reads a register.
    ///
    /// It also waits for the host to finish copying the frame, after a flush that did not finish.
    pub fn fit(&mut self, scanout: Scanout, wait: impl Wait) -> Result<Canvas<'_>, Error> {
        wait::block_on(self, wait, |gpu| gpu.poll_fit(scanout))?;
        self.resize_to_monitor(scanout)
    }

    /// As [`fit`](Self::fit), but `None` until the host has responded.
    pub fn try_fit(&mut self, scanout: Scanout) -> Result<Option<Canvas<'_>>, Error> {
        self.poll_fit(scanout)?.map(|()| self.resize_to_monitor(scanout)).transpose()
    }

    /// As [`fit`](Self::fit), on any executor.
    pub async fn fit_async(&mut self, scanout: Scanout) -> Result<Canvas<'_>, Error> {
        wait::await_on(self, |gpu| gpu.poll_fit(scanout)).await?;
        self.resize_to_monitor(scanout)
    }

    /// Gives a scanout a frame of `size`, unless it has one. A new frame has what fits of the old
    /// image, and is otherwise black.
    ///
    /// The old frame is displayed until the next flush, so the platform needs memory for both.
    /// Otherwise the call fails and nothing changes; [`turn_off`](Self::turn_off) and a flush free the
    /// old one first.
    pub fn set_size(&mut self, scanout: Scanout, size: Size) -> Result<Canvas<'_>, Error> {
        log_errors!(GPU, {
            self.poll_transfer(scanout, None)?;
            let (screen, device) = self.screen(scanout)?;
            screen.resize(device, size)?;
            screen.canvas(screen.frame)
        })
    }

    /// A scanout's frame. While the host copies it, in the middle of a flush, this is
    /// [`GpuError::Busy`].
    pub fn canvas(&mut self, scanout: Scanout) -> Result<Canvas<'_>, Error> {
        self.poll_transfer(scanout, None)?;
        let (screen, _) = self.screen(scanout)?;
        screen.canvas(screen.frame)
    }

    /// Removes a scanout's frame. The next flush blanks the scanout and frees the memory.
    pub fn turn_off(&mut self, scanout: Scanout) -> Result<(), Error> {
        self.screen(scanout).map(|(screen, _)| screen.turn_off())
    }

    /// Turns a scanout's cursor on, and returns its image, which has [`CURSOR_SIZE`] and starts
    /// transparent. `hot_spot` is the pixel that points.
    ///
    /// ```
    /// use virtq::gpu::{Pixel, Point, Rect, Scanout};
    /// # let machine = virtq_emu::Machine::new();
    /// # let device = machine.attach_mmio(virtq_emu::GpuDevice::new(640, 480));
    /// # let mut gpu = virtq::Gpu::new(device.transport(), machine.platform())?;
    ///
    /// let mut image = gpu.show_cursor(Scanout(0), Point::new(1, 8))?;
    /// image.fill(Rect::new(0, 0, 2, 16), Pixel::rgb(255, 255, 255));
    /// gpu.move_cursor(Scanout(0), Point::new(320, 240))?;
    /// gpu.flush(virtq::Spin)?;
    /// # device.with(|host| assert_eq!(host.cursor(Scanout(0)).unwrap().position, Point::new(320, 240)));
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn show_cursor(&mut self, scanout: Scanout, hot_spot: Point) -> Result<Canvas<'_>, Error> {
        if !Rect::new(hot_spot.x as u32, hot_spot.y as u32, 1, 1).is_within(CURSOR_SIZE) {
            return Err(GpuError::BadHotSpot(hot_spot).into());
        }
        self.poll_transfer(scanout, Some(Slot::Cursor))?;
        let (screen, device) = self.screen(scanout)?;
        screen.show_cursor(device, hot_spot)?;
        screen.canvas(Some(Slot::Cursor))
    }

    /// Moves a scanout's cursor. That sends no pixels, and waits behind no frame.
    pub fn move_cursor(&mut self, scanout: Scanout, position: Point) -> Result<(), Error> {
        self.screen(scanout).map(|(screen, _)| screen.position = position)
    }

    /// Turns a scanout's cursor off. It keeps its image.
    pub fn hide_cursor(&mut self, scanout: Scanout) -> Result<(), Error> {
        self.screen(scanout).map(|(screen, _)| screen.hot_spot = None)
    }

    /// Waits until the host shows every frame and cursor as it is now. Only the
    /// [damage](Canvas::damage) of a canvas is sent, and all of a [framebuffer](Self::fit_framebuffer).
    pub fn flush(&mut self, wait: impl Wait) -> Result<(), Error> {
        self.is_flush_started = false;
        wait::block_on(self, wait, Self::try_flush)
    }

    /// Advances a [`flush`](Self::flush) by one command on each queue, and returns `Some` once it is
    /// complete. It starts one unless one is in progress, and a framebuffer is shown as it was then, or later.
    pub fn try_flush(&mut self) -> Result<Option<()>, Error> {
        self.collect(Caller::Flush)?;
        // A transfer that an earlier flush left in flight clears the damage when it completes.
        if let (Some(damage_frames), Some(screens)) = (self.damage_shared_frames, &mut self.screens)
            && self.control.is_idle()
            && !mem::replace(&mut self.is_flush_started, true)
        {
            damage_frames(screens);
        }
        self.send_next(CONTROLQ)?;
        self.send_next(CURSORQ)?;
        let is_complete = self.control.is_idle() && self.cursor.is_idle();
        if is_complete {
            self.is_flush_started = false;
        }
        Ok(is_complete.then_some(()))
    }

    /// As [`flush`](Self::flush), on any executor.
    pub async fn flush_async(&mut self) -> Result<(), Error> {
        self.is_flush_started = false;
        wait::await_on(self, Self::try_flush).await
    }

    /// The size of a scanout's monitor and its position among the others, if it has one. An area that
    /// no frame could fill is [`GpuError::BadMonitor`].
    pub fn monitor(&mut self, scanout: Scanout, wait: impl Wait) -> Result<Option<Rect>, Error> {
        wait::block_on(self, wait, |gpu| gpu.try_monitor(scanout))
    }

    /// As [`monitor`](Self::monitor), but `None` until the host has responded.
    pub fn try_monitor(&mut self, scanout: Scanout) -> Result<Option<Option<Rect>>, Error> {
        self.screen(scanout)?;
        let Some(()) = self.poll_display_info()? else { return Ok(None) };
        self.has_unreported_change = false;
        self.screen(scanout)?.0.monitor_area().map(Some)
    }

    /// As [`monitor`](Self::monitor), on any executor.
    pub async fn monitor_async(&mut self, scanout: Scanout) -> Result<Option<Rect>, Error> {
        wait::await_on(self, |gpu| gpu.try_monitor(scanout)).await
    }

    /// Whether any monitor has been resized, plugged or unplugged since the last
    /// [`fit`](Self::fit) or [`monitor`](Self::monitor). It needs no interrupt.
    pub fn has_changed(&self) -> Result<bool, Error> {
        Ok(self.has_unreported_change || self.has_event()?)
    }

    /// Waits until [`has_changed`](Self::has_changed).
    pub fn wait_for_change(&mut self, wait: impl Wait) -> Result<(), Error> {
        wait::block_on(self, wait, Self::poll_change)
    }

    /// As [`wait_for_change`](Self::wait_for_change), on any executor. A task that does not have the
    /// driver can wait on a clone of its device, with [`Device::config_change`].
    pub async fn wait_for_change_async(&mut self) -> Result<(), Error> {
        wait::await_on(self, Self::poll_change).await
    }

    /// The device, for its [interrupts](Device::interrupts) and features.
    pub fn device(&self) -> &Device {
        self.control.device()
    }

    /// `Some` once the scanout's frame is not busy, and its monitor is known.
    fn poll_fit(&mut self, scanout: Scanout) -> Result<Option<()>, Error> {
        if self.poll_transfer(scanout, None)? { self.poll_display_info() } else { Ok(None) }
    }

    fn resize_to_monitor(&mut self, scanout: Scanout) -> Result<Canvas<'_>, Error> {
        log_errors!(GPU, {
            self.has_unreported_change = false;
            let (screen, device) = self.screen(scanout)?;
            screen.resize(device, screen.get_fitted_size()?)?;
            screen.canvas(screen.frame)
        })
    }

    /// `Some` once each screen has the current report of its monitor.
    fn poll_display_info(&mut self) -> Result<Option<()>, Error> {
        if self.has_display_info && !self.has_event()? {
            return Ok(Some(()));
        }
        self.collect(Caller::DisplayInfo)?;
        if !self.control.is_idle() {
            return Ok(None);
        }
        // The event is cleared before the request, so a later change raises it again.
        if self.has_event()? {
            (self.has_display_info, self.has_unreported_change) = (false, true);
            let event = self.device().byte_order().convert(Le32::new(Config::EVENT_DISPLAY));
            self.device().write_config(field!(Config, events_clear), event)?;
        }
        if !self.has_display_info {
            let request = Header::new(Header::GET_DISPLAY_INFO);
            self.control.send(request.as_bytes(), size_of::<RespDisplayInfo>())?;
        }
        Ok(self.has_display_info.then_some(()))
    }

    fn poll_change(&mut self) -> Result<Option<()>, Error> {
        // A completion that was left in a queue would keep a sleeping wait awake.
        self.collect(Caller::Other)?;
        Ok(self.has_changed()?.then_some(()))
    }

    /// Returns whether `slot`, or else the scanout's frame, can be drawn on. If the host was copying it,
    /// this advances the flush, so that a caller who keeps drawing blocks no other command.
    fn poll_transfer(&mut self, scanout: Scanout, slot: Option<Slot>) -> Result<bool, Error> {
        let screen = self.screen(scanout)?.0;
        let slot = slot.or(screen.frame);
        if !screen.is_busy(slot) {
            return Ok(true);
        }
        self.try_flush()?;
        Ok(self.screen(scanout).is_ok_and(|(screen, _)| !screen.is_busy(slot)))
    }

    fn has_event(&self) -> Result<bool, Error> {
        Ok(read_config(self.device(), field!(Config, events_read))? & Config::EVENT_DISPLAY != 0)
    }

    #[inline(always)]
    pub(super) fn screen(&mut self, scanout: Scanout) -> Result<(&mut Screen, &Device), Error> {
        let screen =
            self.screens.as_deref_mut().unwrap_or_default().get_mut(usize::from(scanout.0));
        Ok((screen.ok_or(GpuError::NoScanout(scanout))?, self.control.device()))
    }

    /// Sends the next scanout's next command on a queue, if that is idle.
    fn send_next(&mut self, queue_index: QueueIndex) -> Result<(), Error> {
        let screens = self.screens.as_deref_mut().unwrap_or_default();
        let (queue, index) = match queue_index {
            CONTROLQ => (&mut self.control, &mut self.control_scanout),
            _ => (&mut self.cursor, &mut self.cursor_scanout),
        };
        for _ in 0..if queue.is_idle() { screens.len() } else { 0 } {
            *index = if *index + 1 < screens.len() { *index + 1 } else { 0 };
            let Some(screen) = screens.get_mut(*index) else { break };
            let command = match queue_index {
                CONTROLQ => screen.next_control_command(),
                _ => screen.next_cursor_command(),
            };
            if let Some(command) = command {
                self.fence_id += u64::from(queue_index == CONTROLQ);
                return screen.send(queue, command, self.fence_id);
            }
        }
        Ok(())
    }

    /// Takes each queue's completion, if it has one.
    pub(super) fn collect(&mut self, caller: Caller) -> Result<(), Error> {
        self.cursor.pop()?;
        let Some(done) = self.control.pop()? else { return Ok(()) };
        let screens = self.screens.as_deref_mut().unwrap_or_default();
        let response = done.request.response_buffer();
        if let Some(screen) = screens.get_mut(self.control_scanout)
            && let Some((type_, _)) = screen.pending
        {
            let fence_id = type_.is_fenced().then_some(self.fence_id);
            let result = validate_response(response, Header::OK_NODATA, fence_id);
            screen.complete(result.is_ok());
            return if caller == Caller::Flush { result } else { Ok(()) };
        }
        if let Some(query) = &mut self.edid_query
            && mem::take(&mut query.is_pending)
        {
            copy(query.response.as_mut_bytes(), response);
            return Ok(());
        }
        // This response has a body with no checksum, so only here does the used length matter.
        let result = validate_response(response, Header::OK_DISPLAY_INFO, None).and_then(|()| {
            let is_whole = done.written.get()? == size_of::<RespDisplayInfo>();
            is_whole.then_some(()).ok_or(Error::BadReply)
        });
        let body = response.get(size_of::<Header>()..).unwrap_or_default();
        let (monitors, _) = body.as_chunks::<{ size_of::<DisplayOne>() }>();
        for (screen, monitor) in screens.iter_mut().zip(monitors) {
            copy(screen.monitor.as_mut_bytes(), monitor);
        }
        self.has_display_info = result.is_ok();
        if caller == Caller::DisplayInfo { result } else { Ok(()) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // The host may read an attached backing until it confirms the reset.
        if let Some(screens) = self.screens.take() {
            self.control.free_with_ring(screens);
        }
    }
}

/// The configuration is little-endian on a legacy transport too, so this undoes any swap.
fn read_config(device: &Device, field: Field<Le32>) -> Result<u32, Error> {
    Ok(device.byte_order().convert(device.read_config(field)?).get())
}

impl Source for Gpu {
    fn device(&self) -> &Device {
        self.device()
    }

    fn queues(&self) -> impl IntoIterator<Item = QueueIndex> {
        [CONTROLQ, CURSORQ]
    }

    fn arm(&mut self) -> bool {
        self.control.arm() | self.cursor.arm()
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("scanouts", &self.scanouts().len()).finish_non_exhaustive()
    }
}
