//! The options that a device is attached with.

use virtq::wire::{Features, QueueSize};

use super::Interface;
use super::monitor::{Monitor, Preset};
use crate::faults::{Personality, Quirk};

/// The interface, features and behaviour of an attached device, for [`Machine::attach`](crate::Machine::attach).
///
/// ```
/// use virtq::{Blk, Features, wire::QueueSize};
/// use virtq_emu::{BlkDevice, Interface, Machine, Model};
///
/// let small = QueueSize::new(100).unwrap();
/// let model = Model::new(Interface::Mmio).without(Features::RING_PACKED).max_queue_size(small);
/// let machine = Machine::new();
/// let device = machine.attach(BlkDevice::in_memory(4096), model);
/// assert_eq!(Blk::new(device.transport(), machine.platform())?.queue_size().get(), 64);
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Model {
    pub(crate) interface: Interface,
    pub(crate) monitor: Option<Monitor>,
    added: Features,
    masked: Features,
    pub(crate) max_queue_size: QueueSize,
    pub(crate) msix_vectors: Option<u16>,
    pub(crate) personality: Personality,
    pub(crate) is_checked: bool,
}

impl Model {
    /// Offers every ring feature that `interface` can carry, and queues of up to 32768 entries. On
    /// legacy PCI they have 256, as in QEMU.
    pub fn new(interface: Interface) -> Self {
        Self {
            interface,
            monitor: None,
            added: Features::empty(),
            masked: Features::empty(),
            max_queue_size: match interface {
                Interface::LegacyPci => const { QueueSize::new(256).unwrap() },
                _ => QueueSize::MAX,
            },
            msix_vectors: None,
            personality: Personality::default(),
            is_checked: true,
        }
    }

    /// Makes the device behave like `monitor`'s: its features, queue sizes, interrupts, resets and
    /// request parsing. The other methods adjust the preset, as the monitor's own options would.
    /// [`Attached::incompatibilities`](crate::Attached::incompatibilities) reports what would fail there.
    ///
    /// ```
    /// use virtq::{Blk, Spin};
    /// use virtq_emu::{BlkDevice, Interface, Machine, Model, Monitor};
    ///
    /// let machine = Machine::new();
    /// let model = Model::new(Interface::Mmio).monitor(Monitor::Firecracker);
    /// let device = machine.attach(BlkDevice::in_memory(4096), model);
    /// Blk::new(device.transport(), machine.platform())?.write(0, &[1; 512], Spin)?;
    /// device.assert_no_violations();
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn monitor(mut self, monitor: Monitor) -> Self {
        self.monitor = Some(monitor);
        self
    }

    /// Offers `features` too, such as `ACCESS_PLATFORM` and `ORDER_PLATFORM`.
    pub fn with(mut self, features: Features) -> Self {
        self.added |= features;
        self.masked -= features;
        self
    }

    /// Does not offer `features`.
    pub fn without(mut self, features: Features) -> Self {
        self.masked |= features;
        self
    }

    /// Limits the size of every queue.
    pub fn max_queue_size(mut self, size: QueueSize) -> Self {
        self.max_queue_size = size;
        self
    }

    /// Sets the number of a PCI function's MSI-X vectors, up to 2048. The default is one for each queue
    /// and one for the configuration. With 0 it has no MSI-X.
    pub fn msix_vectors(mut self, count: u16) -> Self {
        self.msix_vectors = Some(count.min(2048));
        self
    }

    /// Makes the device awkward or hostile. It takes a [`Personality`], or one [`Quirk`] or
    /// [`Fault`](crate::faults::Fault).
    ///
    /// ```
    /// use virtq::{Blk, Error, Spin};
    /// use virtq_emu::faults::Fault;
    /// use virtq_emu::{BlkDevice, Interface, Machine, Model};
    ///
    /// let machine = Machine::new();
    /// let model = Model::new(Interface::Mmio).personality(Fault::IdOutOfRange);
    /// let device = machine.attach(BlkDevice::in_memory(4096), model);
    /// let mut disk = Blk::new(device.transport(), machine.platform())?;
    /// assert!(matches!(disk.flush(Spin), Err(Error::Broken(_))));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn personality(mut self, personality: impl Into<Personality>) -> Self {
        self.personality = personality.into();
        self
    }

    /// Keeps only the checks that serving needs anyway, for measuring speed. The device no longer
    /// notices such things as a descriptor edited in flight or a missed kick, nor explains a hang.
    pub fn unwatched(mut self) -> Self {
        self.is_checked = false;
        self
    }

    /// The features to offer for a device model whose device-specific features are `device`.
    pub(super) fn select_features(&self, device: Features, preset: Option<&Preset>) -> Features {
        let common = device | Features::INDIRECT_DESC | Features::EVENT_IDX;
        let defaults = match preset {
            Some(preset) => preset.select_features(device, self.interface),
            None if self.interface.is_legacy() => common | Features::ANY_LAYOUT,
            None => {
                common
                    | Features::VERSION_1
                    | Features::RING_PACKED
                    | Features::IN_ORDER
                    | Features::NOTIFICATION_DATA
                    | Features::RING_RESET
            }
        };
        let mask = if self.interface.is_legacy() { u32::MAX.into() } else { u64::MAX };
        let representable = (defaults | self.added) & Features::from_bits_retain(mask);
        // A driver that took IN_ORDER would never see the quirk.
        let reorders = Quirk::Reorder.is_in(&self.personality);
        let excluded = if reorders { Features::IN_ORDER - self.added } else { Features::empty() };
        representable - self.masked - excluded
    }
}
