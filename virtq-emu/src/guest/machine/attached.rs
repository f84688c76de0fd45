//! The handle to an attached device, for its driver and for the test.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use virtq::dma::AddressSpace;
use virtq::pci::Message;
use virtq::wire::{InterruptCause, Status};
use virtq::{AnyTransport, Error, Mmio, Pci};

use super::handle::DeviceHandle;
use super::port::DeviceSlot;
use super::runner::Runner;
use super::{PciFunction, Port};
use crate::faults::Fault;
use crate::state::{Counters, Interrupt};
use crate::{Device, Interface, Violation};

/// A `D` that is attached to a [`Machine`](super::Machine).
pub struct Attached<D> {
    slot: Arc<DeviceSlot>,
    interface: Interface,
    device: PhantomData<fn() -> D>,
}

impl<D: Device> Attached<D> {
    pub(super) fn new(runner: Arc<Runner>, space: AddressSpace, interface: Interface) -> Self {
        Self { slot: Arc::new(DeviceSlot::new(runner, space)), interface, device: PhantomData }
    }

    pub(crate) fn handle(&self) -> DeviceHandle {
        DeviceHandle(Arc::clone(&self.slot.runner))
    }

    #[cfg(feature = "virtio-drivers")]
    pub(crate) fn address_space(&self) -> AddressSpace {
        self.slot.space
    }

    /// The interface that the device is attached through.
    pub fn interface(&self) -> Interface {
        self.interface
    }

    /// A transport for a driver, with a wired interrupt. The device is reset, and any earlier
    /// transport is disconnected.
    ///
    /// # Panics
    ///
    /// If the interface cannot carry the device's type: 0 means an empty slot, and modern PCI has
    /// no type above 63.
    pub fn transport(&self) -> AnyTransport<Port, Port> {
        if self.interface.is_pci() {
            return self.msix_transport(&[]).expect("the model is a valid PCI function").into();
        }
        // SAFETY: `Mmio` keeps the registers to itself.
        let probed = Mmio::new(unsafe { self.registers() });
        probed.ok().flatten().expect("the device has a type other than 0").into()
    }

    /// As [`transport`](Self::transport), with MSI-X set up as [`Pci::probe_msix`] does it. Each
    /// message arrives as an [`Interrupt::Message`].
    ///
    /// ```
    /// use virtq::pci::Message;
    /// use virtq::{Blk, wire::QueueIndex};
    /// use virtq_emu::{BlkDevice, Interface, Machine, Model, transport::Interrupt};
    ///
    /// let machine = Machine::new();
    /// let device = machine.attach(BlkDevice::in_memory(4096), Model::new(Interface::Pci));
    /// let [config, queue] = [0x40, 0x41].map(|vector| Message::x86(0, vector));
    /// let disk = Blk::new(device.msix_transport(&[config, queue])?, machine.platform())?;
    /// let interrupts = disk.device().interrupts();
    /// device.on_interrupt(move |interrupt| match interrupt == Interrupt::Message(queue) {
    ///     true => interrupts.handle_queue(QueueIndex(0)),
    ///     false => interrupts.handle_config(),
    /// });
    /// # Ok::<(), virtq::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If the device is not on PCI, or has a type that its interface cannot carry.
    pub fn msix_transport(&self, messages: &[Message]) -> Result<Pci<Port>, Error> {
        // SAFETY: `Pci` keeps the registers to itself, and the function goes no further than here.
        let raw = unsafe { self.pci_function() };
        let function = raw.function().expect("no other thread is making a transport");
        // SAFETY: earlier drivers are disconnected, and the model writes no message to memory.
        let probed = unsafe { Pci::probe_msix(function, &raw, messages) }?;
        Ok(probed.expect("the device has a type from 1 to 63"))
    }

    /// The registers of a virtio-mmio device, for any other driver. The device is reset, and any
    /// earlier transport is disconnected.
    ///
    /// # Safety
    ///
    /// The device is given only memory that nothing else uses while the device holds it.
    ///
    /// # Panics
    ///
    /// If the device is on PCI.
    #[track_caller]
    pub unsafe fn registers(&self) -> Port {
        assert!(!self.interface.is_pci(), "the device is on PCI: use `pci_function`");
        // SAFETY: the caller's promise.
        unsafe { Port::mmio(&self.slot) }
    }

    /// The configuration space and BARs of a PCI device, for any other driver. The device is reset,
    /// and any earlier transport is disconnected.
    ///
    /// # Safety
    ///
    /// As for [`registers`](Self::registers).
    ///
    /// # Panics
    ///
    /// If the device is not on PCI.
    #[track_caller]
    pub unsafe fn pci_function(&self) -> PciFunction {
        assert!(self.interface.is_pci(), "the device is not on PCI: use `registers`");
        // SAFETY: the caller's promise.
        unsafe { PciFunction::new(&self.slot) }
    }

    /// On a stepped machine, serves all that the device has been kicked for, and returns whether it
    /// made progress: an awkward device may take several steps over a request. A threaded device needs
    /// no stepping, and this returns `false`.
    pub fn step(&self) -> bool {
        self.slot.runner.step()
    }

    /// Inspects or changes the device model. The driver is notified if its configuration changes.
    /// `action` must not call the driver.
    pub fn with<T>(&self, action: impl FnOnce(&mut D) -> T) -> T {
        let shared = &self.slot.runner.shared;
        let value = shared.with_state(|state| {
            let device: &mut dyn Any = &mut *state.device;
            let value = action(device.downcast_mut().expect("the device keeps its type"));
            state.refresh_config();
            value
        });
        shared.wake_thread();
        value
    }

    /// Calls `handler` for each interrupt, until this value is dropped. It runs on the thread that runs
    /// the device, or within a register access, so it must not make a [`transport`](Self::transport).
    ///
    /// ```
    /// # let machine = virtq_emu::Machine::threaded();
    /// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(4096));
    /// # let disk = virtq::Blk::new(device.transport(), machine.platform())?;
    /// let interrupts = disk.device().interrupts();
    /// device.on_interrupt(move |_| {
    ///     interrupts.handle();
    /// });
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn on_interrupt(&self, handler: impl Fn(Interrupt) + Send + Sync + 'static) {
        self.slot.runner.shared.set_interrupt_handler(Some(Arc::new(handler)));
    }

    /// Whether an interrupt has come since this last returned `true` on the calling thread, so every
    /// thread that waits sees each interrupt. A threaded device gets `timeout` to raise one, and a
    /// stepped one is stepped while it has work. It is what a [`Halt`](virtq::Halt) calls.
    pub fn wait_for_interrupt(&self, timeout: Duration) -> bool {
        let runner = &self.slot.runner;
        let timeout = if runner.is_threaded() { timeout } else { Duration::ZERO };
        loop {
            let was_busy = runner.step();
            let was_interrupted = runner.shared.wait_for_interrupt(timeout);
            if was_interrupted || !was_busy {
                return was_interrupted;
            }
        }
    }

    /// The interrupt causes that the driver has not acknowledged.
    pub fn pending_interrupt(&self) -> InterruptCause {
        self.slot.runner.shared.interrupt_status()
    }

    /// The device status.
    pub fn status(&self) -> Status {
        self.slot.runner.shared.status()
    }

    /// Requests, kicks and interrupts so far.
    pub fn counters(&self) -> Counters {
        self.slot.runner.shared.counters()
    }

    /// The rules that the driver has broken: the first few violations of each. They persist across a reset.
    /// A missed kick is withdrawn if the kick comes after all.
    pub fn violations(&self) -> Vec<Violation> {
        self.slot.runner.shared.violations()
    }

    /// What the driver has done that fails on the [monitor](crate::Model::monitor), whether or not the
    /// standard allows it: a message each, with the remedy. They persist across a reset.
    pub fn incompatibilities(&self) -> Vec<String> {
        self.slot.runner.shared.with_state(|state| {
            state.preset.iter().flat_map(|preset| preset.errors()).cloned().collect()
        })
    }

    /// A human-readable report on the device: its state, each violation, its rings drawn
    /// as text, and anything else that could keep a driver waiting.
    pub fn report(&self) -> String {
        self.slot.runner.shared.format_report(true)
    }

    /// # Panics
    ///
    /// If the driver has broken a rule, or is [incompatible](Self::incompatibilities) with the
    /// monitor. The message is the [`report`](Self::report).
    #[track_caller]
    pub fn assert_no_violations(&self) {
        assert!(self.violations().is_empty(), "the driver broke the standard\n{}", self.report());
        let is_compatible = self.incompatibilities().is_empty();
        assert!(is_compatible, "the driver fails on this monitor\n{}", self.report());
    }

    /// Each kind of fault that a hostile device has shown, in order of first use.
    pub fn lies(&self) -> Vec<Fault> {
        self.slot.runner.shared.with_state(|state| state.injector.injected_faults.clone())
    }
}

impl<D> Drop for Attached<D> {
    fn drop(&mut self) {
        // A handler usually holds the driver's device, which holds the port, which holds the handler.
        self.slot.runner.shared.set_interrupt_handler(None);
    }
}

impl<D> fmt::Debug for Attached<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attached").field(&self.slot.runner).finish()
    }
}
