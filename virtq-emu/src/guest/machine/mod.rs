//! An in-process machine: guest memory, attached devices, and the threads that run them.

mod attached;
#[deny(unsafe_code)]
mod handle;
mod platform;
mod port;
#[deny(unsafe_code)]
mod runner;
#[deny(unsafe_code)]
mod watchdog;

use std::sync::{Arc, Mutex, Weak};

use virtq::DeviceAddress;
use virtq::dma::AddressSpace;

pub use self::attached::Attached;
pub(crate) use self::handle::DeviceHandle;
pub use self::platform::MachinePlatform;
pub use self::port::{PciFunction, Port};
use self::runner::Runner;
pub use self::runner::Threading;
use crate::memory::{GuestMemory, MemoryError};
use crate::state::{SharedState, lock};
use crate::{Device, Interface, Model, Trace};

/// Guest memory, and the devices that share it with a driver in this process. The
/// [crate's front page](crate) has an example.
///
/// It is safe to use: a driver's bookkeeping stays outside guest memory, and a device refuses
/// another machine's platform. Platforms and devices may outlive the machine.
///
/// Its devices run every check, unless a [`Model`] is [unwatched](Model::unwatched). One that has
/// been stalled for two seconds prints its [report](Attached::report) to standard error,
/// to explain a test that hangs.
#[derive(Debug)]
pub struct Machine {
    memory: Arc<Mutex<GuestMemory>>,
    platform: MachinePlatform,
    space: AddressSpace,
    threading: Threading,
    trace: Option<Trace>,
    /// Replaced at each attachment, so that `step` iterates with no lock and no allocation.
    devices: Mutex<Arc<[Weak<Runner>]>>,
}

impl Machine {
    /// The memory of [`Machine::new`]: 64 MiB at 4 GiB, so that a driver which drops the high half of
    /// an address is caught.
    pub const DEFAULT_RAM: (DeviceAddress, usize) = (DeviceAddress::new(1 << 32), 64 << 20);

    /// A [stepped](Threading::Stepped) machine.
    ///
    /// # Panics
    ///
    /// If the host cannot map the memory.
    pub fn new() -> Self {
        Self::with_memory(&[Self::DEFAULT_RAM], Threading::Stepped)
            .expect("the host can map a machine's memory")
    }

    /// A [threaded](Threading::Threaded) machine.
    ///
    /// # Panics
    ///
    /// If the host cannot map the memory.
    pub fn threaded() -> Self {
        Self::with_memory(&[Self::DEFAULT_RAM], Threading::Threaded)
            .expect("the host can map a machine's memory")
    }

    /// A machine with these regions of memory, as [`GuestMemory::new`] takes them.
    pub fn with_memory(
        regions: &[(DeviceAddress, usize)],
        threading: Threading,
    ) -> Result<Self, MemoryError> {
        let memory = Arc::new(Mutex::new(GuestMemory::new(regions)?));
        let space = AddressSpace::unique()
            .ok_or_else(|| MemoryError::Host("no address space is left".into()))?;
        Ok(Self {
            // SAFETY: the memory is new, and only this machine's devices will get it.
            platform: unsafe { MachinePlatform::new(Arc::clone(&memory), space) }?,
            memory,
            space,
            threading,
            trace: None,
            devices: Mutex::default(),
        })
    }

    /// Records the events of each device that is attached afterwards in `trace`. Those devices run the
    /// ring checker even if they are [unwatched](Model::unwatched). The [module](crate::trace) has an
    /// example.
    #[must_use]
    pub fn with_trace(mut self, trace: &Trace) -> Self {
        self.trace = Some(trace.clone());
        self
    }

    /// The platform that drivers on this machine use.
    pub fn platform(&self) -> MachinePlatform {
        self.platform.clone()
    }

    /// Attaches a device through modern virtio-mmio.
    pub fn attach_mmio<D: Device>(&self, device: D) -> Attached<D> {
        self.attach(device, Model::new(Interface::Mmio))
    }

    /// Attaches a device as `model` describes.
    ///
    /// # Panics
    ///
    /// If `model` names a [monitor](Model::monitor) that lacks the type of device, or lacks it on that
    /// interface. [`Monitor::interfaces`](crate::Monitor::interfaces) lists those that it has.
    #[track_caller]
    pub fn attach<D: Device>(&self, device: D, model: Model) -> Attached<D> {
        let interface = model.interface;
        if let Some(monitor) = model.monitor {
            monitor.assert_supports(device.device_type(), interface);
        }
        // SAFETY: safe code can steer the device only through `virtq`'s queues, which hand it
        // nothing that they or their callers still use.
        let shared = SharedState::new(Box::new(device), model, unsafe { self.memory() });
        if let Some(trace) = &self.trace {
            shared.with_state(|state| state.start_trace(trace));
        }
        let runner = Arc::new(Runner::new(shared, self.threading));
        let mut devices = lock(&self.devices);
        let live = devices.iter().filter(|device| device.strong_count() != 0).cloned();
        *devices = live.chain([Arc::downgrade(&runner)]).collect();
        Attached::new(runner, self.space, interface)
    }

    /// [Steps](Attached::step) every device, and returns whether any made progress. A loop that
    /// polls a driver on a stepped machine calls this.
    pub fn step(&self) -> bool {
        let devices = Arc::clone(&lock(&self.devices));
        devices.iter().filter_map(Weak::upgrade).filter(|runner| runner.step()).count() != 0
    }

    /// The guest's memory, for a test to inspect or corrupt.
    ///
    /// # Safety
    ///
    /// As for [`GuestMemory::alias`]. Nothing may write to a [`Buffer`](virtq::Buffer) that is
    /// borrowed, or lead a device to.
    pub unsafe fn memory(&self) -> GuestMemory {
        // SAFETY: the caller's promise.
        unsafe { lock(&self.memory).alias() }
    }
}

impl Default for Machine {
    fn default() -> Self {
        Self::new()
    }
}
