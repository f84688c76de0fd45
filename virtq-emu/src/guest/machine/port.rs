//! A driver's access to an emulated device's registers.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use virtq::dma::AddressSpace;
use virtq::pci::{BarRegion, BarSpace, ConfigAccess, Function, MapBars, PciAddress};
use virtq::transport::Registers;
use virtq::wire::Width;

use super::runner::Runner;
use crate::transport::{MmioModel, PciModel};

/// No time passes on a stepped machine, so this only has to exceed every personality's delay.
const STEPPED_MAX_POLLS: u32 = 4096;
/// With [`MIN_POLL_TIME`], at least two seconds in every build profile.
const THREADED_MAX_POLLS: u32 = 1 << 20;
/// The minimum duration of a poll that reads a register on a threaded machine: about one VM exit.
const MIN_POLL_TIME: Duration = Duration::from_micros(2);

/// Grants one driver at a time access to a device.
pub(super) struct DeviceSlot {
    pub(super) runner: Arc<Runner>,
    pub(super) space: AddressSpace,
    /// The generation of the valid [`Connection`]. Two drivers on one device could each break the
    /// other's safety guarantees.
    current_generation: RwLock<u64>,
}

impl DeviceSlot {
    pub(super) fn new(runner: Arc<Runner>, space: AddressSpace) -> Self {
        Self { runner, space, current_generation: RwLock::new(0) }
    }

    /// Invalidates the previous connection, and returns the device to its initial state.
    fn connect(self: &Arc<Self>) -> Connection {
        let mut current_generation =
            self.current_generation.write().unwrap_or_else(PoisonError::into_inner);
        self.runner.shared.power_cycle();
        *current_generation += 1;
        Connection { slot: Arc::clone(self), generation: *current_generation }
    }
}

#[derive(Clone)]
struct Connection {
    slot: Arc<DeviceSlot>,
    generation: u64,
}

impl Connection {
    fn access<T: Default>(&self, action: impl FnOnce() -> T) -> T {
        let current_generation =
            self.slot.current_generation.read().unwrap_or_else(PoisonError::into_inner);
        if *current_generation == self.generation { action() } else { T::default() }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slot.runner.fmt(f)
    }
}

/// An emulated device's registers: those of virtio-mmio, or a part of a BAR. Once a newer driver has
/// connected, it reads as zeroes.
pub struct Port {
    connection: Connection,
    target: Target,
    /// Whether a register was read since the last call to `idle`.
    was_read: AtomicBool,
}

enum Target {
    Mmio(Box<MmioModel>),
    Bar { model: Arc<PciModel>, bar: u8, start: usize, len: usize },
}

impl Port {
    /// # Safety
    ///
    /// As for [`Attached::registers`](super::Attached::registers).
    pub(super) unsafe fn mmio(slot: &Arc<DeviceSlot>) -> Self {
        let connection = slot.connect();
        let model = MmioModel::new(Arc::clone(&slot.runner.shared));
        Self { connection, target: Target::Mmio(Box::new(model)), was_read: false.into() }
    }
}

// SAFETY: only the newest connection reaches the device, which was reset when the others were
// invalidated, so the status of 0 that they read is true of their queues. Creating a port is `unsafe`.
unsafe impl Registers for Port {
    fn size(&self) -> usize {
        match self.target {
            Target::Mmio(_) => MmioModel::SIZE,
            Target::Bar { len, .. } => len,
        }
    }

    fn read(&self, offset: usize, width: Width) -> u32 {
        self.was_read.store(true, Relaxed);
        self.connection.access(|| match &self.target {
            Target::Mmio(model) => model.read(offset, width),
            Target::Bar { model, bar, start, len } if offset < *len => {
                model.read(*bar, start + offset, width)
            }
            Target::Bar { .. } => u32::MAX,
        })
    }

    fn write(&self, offset: usize, width: Width, value: u32) {
        self.connection.access(|| match &self.target {
            Target::Mmio(model) => model.write(offset, width, value),
            Target::Bar { model, bar, start, len } if offset < *len => {
                model.write(*bar, start + offset, width, value);
            }
            Target::Bar { .. } => {}
        });
    }

    fn reaches(&self, space: AddressSpace) -> bool {
        space == self.connection.slot.space
    }

    fn idle(&self) {
        let runner = &self.connection.slot.runner;
        if !runner.is_threaded() {
            runner.step();
        } else if self.was_read.load(Relaxed) {
            self.was_read.store(false, Relaxed);
            let start = Instant::now();
            while start.elapsed() < MIN_POLL_TIME {
                std::hint::spin_loop();
            }
        }
    }

    fn max_polls(&self) -> u32 {
        if self.connection.slot.runner.is_threaded() {
            THREADED_MAX_POLLS
        } else {
            STEPPED_MAX_POLLS
        }
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Port").field(&self.connection).finish()
    }
}

/// An emulated PCI function, for any driver: its configuration space and its BARs. It starts as
/// firmware would leave it, with addresses in its BARs and nothing enabled. Once a newer driver has
/// connected, it reads as zeroes.
///
/// | BAR | space | holds |
/// |---|---|---|
/// | 0 | I/O | The legacy interface |
/// | 1 | Memory | The MSI-X table and pending bits |
/// | 4 and 5 | Memory, 64-bit | The modern interface |
///
/// As a [`ConfigAccess`] it is a bus with this one function at `00:00.0`, and a reference to it
/// is a [`MapBars`].
///
/// ```
/// use virtq::transport::Registers;
/// use virtq::wire::Width;
/// use virtq::wire::pci::{Command, common, header};
/// use virtq_emu::{BlkDevice, Interface, Machine, Model};
///
/// let device = Machine::new().attach(BlkDevice::in_memory(4096), Model::new(Interface::Pci));
/// // SAFETY: the device is given no memory.
/// let function = unsafe { device.pci_function() };
/// assert_eq!(function.read_config(header::DEVICE_ID, Width::Half), 0x1042);
/// function.write_config(header::COMMAND, Width::Half, Command::MEMORY.bits().into());
/// assert_eq!(function.bar(4).unwrap().read(common::NUM_QUEUES, Width::Half), 1);
/// ```
#[derive(Clone)]
pub struct PciFunction {
    connection: Connection,
    model: Arc<PciModel>,
}

impl PciFunction {
    /// # Safety
    ///
    /// As for [`Attached::pci_function`](super::Attached::pci_function).
    pub(super) unsafe fn new(slot: &Arc<DeviceSlot>) -> Self {
        let connection = slot.connect();
        Self { connection, model: Arc::new(PciModel::new(Arc::clone(&slot.runner.shared))) }
    }

    /// Reads configuration space.
    pub fn read_config(&self, offset: u8, width: Width) -> u32 {
        self.connection.access(|| self.model.read_config(offset, width))
    }

    /// Writes configuration space.
    pub fn write_config(&self, offset: u8, width: Width, value: u32) {
        self.connection.access(|| self.model.write_config(offset, width, value));
    }

    /// The whole of a BAR, if the function has one with this number.
    pub fn bar(&self, number: u8) -> Option<Port> {
        Some(self.port(number, 0, self.model.bar_size(number)?))
    }

    /// The registers at a bus address, if one BAR holds them all now.
    pub fn window(&self, window: BarRegion) -> Option<Port> {
        let (bar, start) = self.model.decode(window.space == BarSpace::Io, window.address)?;
        (window.len <= self.model.bar_size(bar)? - start).then(|| self.port(bar, start, window.len))
    }

    /// The function as [`Pci::probe`](virtq::Pci::probe) takes it, unless a newer driver has connected.
    pub fn function(&self) -> Option<Function<'_>> {
        Function::at(self, PciAddress::default())
    }

    fn port(&self, bar: u8, start: usize, len: usize) -> Port {
        let target = Target::Bar { model: Arc::clone(&self.model), bar, start, len };
        Port { connection: self.connection.clone(), target, was_read: false.into() }
    }
}

impl ConfigAccess for PciFunction {
    fn read(&self, location: PciAddress, offset: u8) -> u32 {
        if location == PciAddress::default() {
            self.read_config(offset, Width::Word)
        } else {
            u32::MAX
        }
    }

    unsafe fn write(&self, location: PciAddress, offset: u8, value: u32) {
        if location == PciAddress::default() {
            self.write_config(offset, Width::Word, value);
        }
    }
}

impl MapBars for &PciFunction {
    type Registers = Port;

    unsafe fn map(&mut self, window: BarRegion) -> Option<Port> {
        self.window(window)
    }
}

impl fmt::Debug for PciFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PciFunction").field(&self.connection).finish()
    }
}
