//! A 2D display whose monitors a test inspects and resizes (§5.7).

mod backing;
mod commands;
mod compositor;
mod edid;
mod error;
mod picture;

use std::collections::BTreeMap;

use virtq::wire::gpu::{CONTROLQ, CURSORQ, Config, EDID, MAX_SCANOUTS, Rect, Scanout};
use virtq::wire::{ByteOrder, DeviceType, Features, Le32};
use zerocopy::IntoBytes;

pub use picture::{Cursor, Picture};

use self::compositor::Compositor;
use super::{ConfigRules, Device, Queues};
use crate::rules::{self, Violation};

/// A display. A screen changes only when the driver sets its scanout or flushes, and only there, so a
/// missing command is visible. An invalid command gets an error reply, and is reported with its rule.
///
/// ```
/// use virtq::gpu::{Pixel, Scanout};
/// use virtq::{Gpu, Spin};
/// use virtq_emu::{GpuDevice, Machine};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(GpuDevice::new(640, 480).with_monitor(320, 200));
/// let mut gpu = Gpu::new(device.transport(), machine.platform())?;
/// gpu.fit(Scanout(1), Spin)?.set(5, 7, Pixel::rgb(0, 255, 0));
/// gpu.flush(Spin)?;
/// device.with(|host| {
///     assert_eq!(host.screen(Scanout(0)), None);
///     assert_eq!(host.screen(Scanout(1)).unwrap()[(5, 7)], Pixel::rgb(0, 255, 0));
/// });
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct GpuDevice {
    monitors: Vec<Option<Rect>>,
    /// The EDIDs that replace the generated ones.
    edids: BTreeMap<Scanout, Vec<u8>>,
    events: u32,
    compositor: Compositor,
    /// An injected error response, and the number of commands to serve before it.
    failure: Option<(u32, usize)>,
}

impl GpuDevice {
    /// A display with one monitor.
    pub fn new(width: u32, height: u32) -> Self {
        let monitors = vec![Some(Rect::new(0, 0, width, height))];
        let compositor = Compositor::new(256 << 20);
        Self { monitors, edids: BTreeMap::new(), events: 0, compositor, failure: None }
    }

    /// Adds a scanout, whose monitor is to the right of the last.
    ///
    /// # Panics
    ///
    /// If there are 16 already.
    #[must_use]
    #[track_caller]
    pub fn with_monitor(mut self, width: u32, height: u32) -> Self {
        assert!(
            self.monitors.len() < MAX_SCANOUTS,
            "a display has at most {MAX_SCANOUTS} scanouts"
        );
        let last = self.monitors.last().copied().flatten().unwrap_or_default();
        self.monitors.push(Some(Rect::new(last.x.saturating_add(last.width), 0, width, height)));
        self
    }

    /// Keeps at most `bytes` for resources and screens together, instead of 256 MiB. A command that
    /// needs more fails with "out of memory".
    #[must_use]
    pub fn with_memory_limit(mut self, bytes: u32) -> Self {
        self.compositor = Compositor::new(bytes);
        self
    }

    /// Resizes a monitor, and notifies the driver.
    ///
    /// # Panics
    ///
    /// If there is no such scanout.
    #[track_caller]
    pub fn resize(&mut self, scanout: Scanout, width: u32, height: u32) {
        let area = self.monitor_mut(scanout).unwrap_or_default();
        self.set_monitor(scanout, Some(Rect { width, height, ..area }));
    }

    /// Plugs in a monitor with any area, valid or not, or unplugs one, and notifies the driver.
    ///
    /// # Panics
    ///
    /// If there is no such scanout.
    #[track_caller]
    pub fn set_monitor(&mut self, scanout: Scanout, area: Option<Rect>) {
        *self.monitor_mut(scanout) = area;
        self.events |= Config::EVENT_DISPLAY;
    }

    /// Gives a scanout any EDID, valid or not, and notifies the driver. By default it has one that prefers
    /// its monitor's size. Of more than 1024 bytes, the response has the length and the first 1024.
    pub fn set_edid(&mut self, scanout: Scanout, edid: impl Into<Vec<u8>>) {
        self.edids.insert(scanout, edid.into());
        self.events |= Config::EVENT_DISPLAY;
    }

    /// What a scanout shows, without its cursor, unless it is off.
    pub fn screen(&self, scanout: Scanout) -> Option<&Picture> {
        self.compositor.screen(scanout.0.into())
    }

    /// A scanout's cursor, unless it is hidden.
    pub fn cursor(&self, scanout: Scanout) -> Option<&Cursor> {
        self.compositor.cursors.get(&scanout.0.into())
    }

    /// How many resources the driver has.
    pub fn resource_count(&self) -> usize {
        self.compositor.resource_count()
    }

    /// How many pixels have been copied from the guest since the last reset.
    pub fn transferred(&self) -> u64 {
        self.compositor.transferred
    }

    /// Serves `after` more control commands, and then fails one with the error `code`, such as
    /// [`ERR_UNSPEC`](virtq::wire::gpu::Header::ERR_UNSPEC), without executing it.
    pub fn fail(&mut self, code: u32, after: usize) {
        self.failure = Some((code, after));
    }

    fn build_config(&self) -> Config {
        let [events_read, num_scanouts] = [self.events, self.monitors.len() as u32].map(Le32::new);
        Config { events_read, num_scanouts, ..Config::default() }
    }

    #[track_caller]
    fn monitor_mut(&mut self, scanout: Scanout) -> &mut Option<Rect> {
        let monitor = self.monitors.get_mut(usize::from(scanout.0));
        monitor
            .unwrap_or_else(|| panic!("there is no scanout {scanout}: add it with `with_monitor`"))
    }
}

impl Device for GpuDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::GPU
    }

    fn features(&self) -> Features {
        EDID
    }

    fn queue_count(&self) -> u16 {
        2
    }

    fn config_rules(&self) -> ConfigRules {
        let hint = "write the events to `events_clear`, at offset 4";
        ConfigRules::new::<Config>().read_only(0..4, rules::GPU_EVENTS, hint)
    }

    fn config(&self, _: ByteOrder) -> Vec<u8> {
        self.build_config().as_bytes().to_vec()
    }

    fn config_equals(&self, bytes: &[u8], _: ByteOrder) -> bool {
        self.build_config().as_bytes() == bytes
    }

    fn write_config(&mut self, offset: usize, bytes: &[u8], _: ByteOrder) {
        const CLEAR: usize = std::mem::offset_of!(Config, events_clear);
        if let (CLEAR, &[low, ..]) = (offset, bytes) {
            self.events &= !u32::from(low);
        }
    }

    fn reset(&mut self) {
        (self.events, self.compositor) = (0, Compositor::new(self.compositor.limit));
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        let (memory, features) = (queues.memory, queues.features());
        [CONTROLQ, CURSORQ].into_iter().try_for_each(|queue| {
            queues.serve(queue, |chain| Ok(self.handle_command(queue, chain, memory, features)))
        })
    }
}
