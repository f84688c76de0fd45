//! The machine and the device of one run, as the code that calls the driver sees them.

use std::cell::OnceCell;
use std::fmt::Debug;
use std::sync::Arc;

use virtq::pci::{Function, PciAddress};
use virtq::{AnyTransport, Error, Mmio, Pci, Wait};

use super::behavior::DeviceBehavior;
use super::interceptor::Interceptor;
use super::mutating_device::MutatingDevice;
use super::registers::{FuzzPciFunction, FuzzPort};
use crate::{Attached, Device, Interface, Machine};

/// One run of a [`DriverHarness`](super::DriverHarness), which has an example.
///
/// Connect the driver through this, and not through [`device`](Self::device), whose own registers are
/// neither bounded nor stepped by a kick.
#[derive(Debug)]
pub struct FuzzContext<'a, D> {
    /// A stepped machine with 4 MiB of memory.
    pub machine: &'a Machine,
    /// The device.
    pub device: &'a Attached<MutatingDevice<D>>,
    /// The interface that the device is attached through.
    pub interface: Interface,
    /// How the device behaves.
    pub behavior: DeviceBehavior,
    pub(in crate::guest) interceptor: Arc<Interceptor>,
    pub(super) first_error: OnceCell<String>,
}

impl<D: Device> FuzzContext<'_, D> {
    /// Probes the device, and returns a transport for a `virtq` driver. The device is reset first.
    pub fn transport(&self) -> Result<AnyTransport<FuzzPort, FuzzPort>, Error> {
        let transport = if self.interface.is_pci() {
            // SAFETY: `Pci` keeps the registers to itself, and the function goes no further than here.
            let bus = unsafe { self.pci_function() };
            let function = Function::at(&bus, PciAddress::default()).ok_or(Error::Unsupported)?;
            // SAFETY: earlier drivers are disconnected.
            unsafe { Pci::probe(function, |window| bus.window(window)) }?.map(Into::into)
        } else {
            // SAFETY: `Mmio` keeps the registers to itself.
            Mmio::new(unsafe { self.registers() })?.map(Into::into)
        };
        transport.ok_or(Error::Unsupported)
    }

    /// As [`Attached::registers`], for any other driver.
    ///
    /// # Safety
    ///
    /// As for [`Attached::registers`].
    #[track_caller]
    pub unsafe fn registers(&self) -> FuzzPort {
        // SAFETY: the caller's promise.
        FuzzPort::new(unsafe { self.device.registers() }, Arc::clone(&self.interceptor))
    }

    /// As [`Attached::pci_function`], for any other driver.
    ///
    /// # Safety
    ///
    /// As for [`Attached::registers`].
    #[track_caller]
    pub unsafe fn pci_function(&self) -> FuzzPciFunction {
        // SAFETY: the caller's promise.
        FuzzPciFunction::new(unsafe { self.device.pci_function() }, Arc::clone(&self.interceptor))
    }

    /// Checks the `result` of a driver call, and returns its value. Under a hostile device any error is
    /// acceptable, and gives `None`. The count of register accesses restarts.
    ///
    /// # Panics
    ///
    /// If `result` is an error and the device conforms, or if the run has exceeded a limit.
    #[track_caller]
    pub fn check<T>(&self, result: Result<T, impl Debug>) -> Option<T> {
        self.interceptor.begin_call();
        if let Err(error) = &result {
            let hint = match self.interceptor.has_set_driver_ok() {
                true => "",
                false => {
                    "\nit never set DRIVER_OK: if it needs larger queues, raise `min_queue_size`"
                }
            };
            assert!(
                self.is_hostile(),
                "the driver failed on a conforming device: {error:?}{hint}\n{}",
                self.device.report()
            );
            self.first_error.get_or_init(|| format!("{error:?}"));
        }
        result.ok()
    }

    /// Changes the model, as [`Attached::with`] does, and then lets it deliver what it now has for the
    /// driver, such as a frame or a key event.
    pub fn with_model<T>(&self, action: impl FnOnce(&mut D) -> T) -> T {
        let value = self.device.with(|device| action(&mut device.model));
        self.interceptor.serve_pending();
        value
    }

    /// Whether the device may break the standard, so that the driver's results may be wrong.
    pub fn is_hostile(&self) -> bool {
        self.behavior == DeviceBehavior::Hostile
    }

    /// The [timeout](DeviceBehavior::timeout) for one call of a `virtq` driver.
    pub fn timeout(&self) -> impl Wait + use<D> {
        self.behavior.timeout()
    }

    /// Whether the device has [faulty registers](super::DriverHarness::with_register_faults).
    pub fn has_faulty_registers(&self) -> bool {
        self.interceptor.has_faults(|faults| !faults.is_empty())
    }

    /// Whether a register has returned a wrong value, after which driver and device may disagree on
    /// where the rings are.
    pub fn has_injected_register_fault(&self) -> bool {
        self.interceptor.has_faults(|faults| faults.has_injected)
    }
}
