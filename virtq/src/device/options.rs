//! The choices that every driver offers.

use crate::Features;

/// How a driver sets up its device. The defaults fit a disk in a 256 KiB pool.
///
/// ```
/// use virtq::{Features, Options};
///
/// let options = Options::new().queue_size(1024).without(Features::RING_PACKED);
/// assert_ne!(options, Options::default());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) masked: Features,
    pub(crate) staging_size: usize,
    pub(crate) queue_size: u16,
    pub(crate) is_size_explicit: bool,
    pub(crate) keeps_interrupts_enabled: bool,
    pub(crate) queue_depth: u16,
    pub(crate) indirect_entries: u16,
}

impl Options {
    /// Queues of up to 128 descriptors, indirect tables of 4, 64 KiB of staging memory, and every
    /// feature that both sides have.
    pub const fn new() -> Self {
        Self {
            masked: Features::empty(),
            staging_size: 64 * 1024,
            queue_size: 128,
            is_size_explicit: false,
            keeps_interrupts_enabled: false,
            queue_depth: u16::MAX,
            indirect_entries: 4,
        }
    }

    /// The most entries in a ring, from 1 to 32768. A ring gets the largest size up to this that the
    /// device and the format allow.
    ///
    /// Some devices fix the size, and the driver then uses only this many of the ring's descriptors. Without
    /// this option, a split ring of up to 256 entries is treated so, since kvmtool ignores any other size.
    pub const fn queue_size(mut self, entries: u16) -> Self {
        (self.queue_size, self.is_size_explicit) = (entries, true);
        self
    }

    /// Lowers the number of descriptors that the driver uses in a queue. Bookkeeping and indirect tables
    /// grow with this, and not with a ring size that the device fixes. It must fit one request: 3 for a disk.
    pub const fn queue_depth(mut self, descriptors: u16) -> Self {
        if descriptors < self.queue_depth {
            self.queue_depth = descriptors;
        }
        self
    }

    /// The most spans that go in an indirect table, where a request takes one descriptor. Longer
    /// requests take one for each span. Tables cost `16 * entries` bytes for each descriptor.
    pub const fn indirect_entries(mut self, entries: u16) -> Self {
        self.indirect_entries = entries;
        self
    }

    /// How many bytes of staging buffers, which calls on slices copy through, a driver keeps between
    /// calls. It keeps at least one buffer. Long transfers are faster with more, up to their length.
    pub const fn staging_size(mut self, bytes: usize) -> Self {
        self.staging_size = bytes;
        self
    }

    /// Makes every completion on every queue interrupt, from the start and with no call to `arm`. It suits a
    /// kernel that takes completions in its handler. `disarm` suspends a queue's interrupts until the next `arm`,
    /// and [recovery](super::Device::recover) keeps the setting.
    ///
    /// It declines `EVENT_IDX`. An event index requests one interrupt, so a completion that arrives just after a
    /// handler's last read of the ring would raise none.
    ///
    /// ```
    /// use virtq::{Input, Options};
    /// # use virtq::wire::input::Key;
    /// # let machine = virtq_emu::Machine::new();
    /// # let device = machine.attach_mmio(virtq_emu::InputDevice::keyboard());
    /// # let (transport, platform) = (device.transport(), machine.platform());
    ///
    /// let mut keyboard = Input::with_options(transport, platform, Options::new().keep_interrupts_enabled())?;
    /// let interrupts = keyboard.device().interrupts();
    /// # for _ in 0..3 {
    /// # device.with(|keyboard| keyboard.tap(Key::KEY_A));
    /// # assert!(device.wait_for_interrupt(std::time::Duration::ZERO));
    /// // In the handler:
    /// interrupts.handle();
    /// while let Some(event) = keyboard.try_next_event()? {
    ///     println!("{event:?}");
    /// }
    /// # }
    /// # Ok::<(), virtq::Error>(())
    /// ```
    #[doc(alias = "enable_interrupts")]
    pub const fn keep_interrupts_enabled(mut self) -> Self {
        self.keeps_interrupts_enabled = true;
        self.without(Features::EVENT_IDX)
    }

    /// Declines `features`, even if the device offers them, and those that depend on them.
    pub const fn without(mut self, features: Features) -> Self {
        self.masked = self.masked.union(features);
        self
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
