//! The MMIO and PCI transports of `virtio-drivers`, on an emulated device's registers.

use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::Arc;

use ::virtio_drivers::PhysAddr;
use ::virtio_drivers::transport::mmio::{MmioError, MmioTransport};
use ::virtio_drivers::transport::pci::bus::{
    Command, ConfigurationAccess, DeviceFunction, PciRoot,
};
use ::virtio_drivers::transport::pci::{PciTransport, VirtioPciError};
use ::virtio_drivers::transport::{
    DeviceStatus, DeviceType, InterruptStatus, SomeTransport, Transport,
};
use virtq::Platform;
use virtq::pci::{ConfigAccess, PciAddress};
use virtq::transport::Registers;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::hal::{DmaContext, EmulatedHal, PCI_PROBE, UnmappedBar};
use super::mmio::Mapping;
use crate::fuzz::{FuzzContext, FuzzPciFunction, FuzzPort, Interceptor};
use crate::{Attached, Device, Machine};

/// Why an [`EmulatedTransport`] could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProbeError {
    /// `virtio-drivers` rejected the MMIO device.
    #[error(transparent)]
    Mmio(#[from] MmioError),
    /// `virtio-drivers` rejected the PCI function, as it does every legacy one.
    #[error(transparent)]
    Pci(#[from] VirtioPciError),
    /// `virtio-drivers` asked to map a range that is in no BAR.
    #[error("no BAR holds the {len} bytes at {address:#x}")]
    UnmappedBar {
        /// The range's bus address.
        address: u64,
        /// Its length in bytes.
        len: usize,
    },
    /// The device, or a transport that this thread still has, belongs to another machine.
    #[error("the device, or another EmulatedTransport of this thread, belongs to another machine")]
    OtherMachine,
}

/// The `MmioTransport` or `PciTransport` of `virtio-drivers`, connected to an emulated device. A stepped
/// device runs when the driver kicks it or polls a register, so blocking calls return.
#[derive(Debug)]
pub struct EmulatedTransport {
    // It is dropped first, and resets the device through the mappings.
    inner: SomeTransport<'static>,
    _mappings: Vec<Mapping>,
    _dma_context: Rc<DmaContext>,
}

impl EmulatedTransport {
    /// Probes `device`, which is attached to `machine`. The device is reset, and any earlier transport
    /// is disconnected.
    ///
    /// # Safety
    ///
    /// While the device runs, its rings and buffers are live memory from [`EmulatedHal`]. That crate's
    /// drivers ensure this, but its safe `Transport::queue_set` takes any address.
    pub unsafe fn new<D: Device>(
        machine: &Machine,
        device: &Attached<D>,
    ) -> Result<Self, ProbeError> {
        // SAFETY: the caller's guarantee.
        unsafe { Self::probe(machine, device, Arc::new(Interceptor::unbounded(device.handle()))) }
    }

    /// Probes the device of a fuzz run.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub unsafe fn from_context<D: Device>(
        context: &FuzzContext<'_, D>,
    ) -> Result<Self, ProbeError> {
        // SAFETY: the caller's guarantee.
        unsafe { Self::probe(context.machine, context.device, Arc::clone(&context.interceptor)) }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new).
    unsafe fn probe<D: Device>(
        machine: &Machine,
        device: &Attached<D>,
        interceptor: Arc<Interceptor>,
    ) -> Result<Self, ProbeError> {
        let platform = Some(machine.platform())
            .filter(|platform| platform.profile().space == device.address_space());
        let _dma_context =
            platform.and_then(DmaContext::acquire).ok_or(ProbeError::OtherMachine)?;
        let (inner, _mappings) = if device.interface().is_pci() {
            // SAFETY: the caller gives the device only memory from `EmulatedHal`, which is this machine's.
            probe_pci(FuzzPciFunction::new(unsafe { device.pci_function() }, interceptor))?
        } else {
            // SAFETY: as above.
            let port = FuzzPort::new(unsafe { device.registers() }, interceptor);
            let (len, (mapping, start)) = (port.size(), Mapping::new(port));
            // SAFETY: accesses at these addresses go to the port, and the mapping outlives the transport.
            (unsafe { MmioTransport::new(start.cast(), len) }?.into(), vec![mapping])
        };
        Ok(Self { inner, _mappings, _dma_context })
    }
}

fn probe_pci(
    function: FuzzPciFunction,
) -> Result<(SomeTransport<'static>, Vec<Mapping>), ProbeError> {
    let address = DeviceFunction { bus: 0, device: 0, function: 0 };
    let mut root = PciRoot::new(Bus(function.clone()));
    root.set_command(address, Command::MEMORY_SPACE | Command::BUS_MASTER);
    PCI_PROBE.set(Some((function, Vec::new())));
    // SAFETY: earlier transports are disconnected, and the mappings outlive this one.
    let probe = || unsafe { PciTransport::new::<EmulatedHal, _>(&mut root, address) };
    let result = panic::catch_unwind(AssertUnwindSafe(probe));
    let (_, mappings) = PCI_PROBE.take().expect("it was set above");
    match result.map_err(|payload| payload.downcast::<UnmappedBar>()) {
        Ok(transport) => Ok((transport?.into(), mappings)),
        Err(Ok(bar)) => Err(ProbeError::UnmappedBar { address: bar.0.address, len: bar.0.len }),
        Err(Err(payload)) => panic::resume_unwind(payload),
    }
}

/// Only the function at `00:00.0` is accessed.
struct Bus(FuzzPciFunction);

impl ConfigurationAccess for Bus {
    fn read_word(&self, _: DeviceFunction, offset: u8) -> u32 {
        self.0.read(PciAddress::default(), offset)
    }

    fn write_word(&mut self, _: DeviceFunction, offset: u8, value: u32) {
        // SAFETY: the one driver of the function is making the write.
        unsafe { self.0.write(PciAddress::default(), offset, value) }
    }

    unsafe fn unsafe_clone(&self) -> Self {
        Self(self.0.clone())
    }
}

macro_rules! forward {
    ($($method:ident($receiver:ty $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)+) => {$(
        fn $method(self: $receiver, $($argument: $type),*) $(-> $output)? {
            self.inner.$method($($argument),*)
        }
    )+};
}

impl Transport for EmulatedTransport {
    forward! {
        device_type(&Self) -> DeviceType;
        read_device_features(&mut Self) -> u64;
        write_driver_features(&mut Self, features: u64);
        max_queue_size(&mut Self, queue: u16) -> u32;
        notify(&mut Self, queue: u16);
        get_status(&Self) -> DeviceStatus;
        set_status(&mut Self, status: DeviceStatus);
        set_guest_page_size(&mut Self, size: u32);
        requires_legacy_layout(&Self) -> bool;
        queue_set(&mut Self, queue: u16, size: u32, descriptors: PhysAddr, driver: PhysAddr, device: PhysAddr);
        queue_unset(&mut Self, queue: u16);
        queue_used(&mut Self, queue: u16) -> bool;
        ack_interrupt(&mut Self) -> InterruptStatus;
        read_config_generation(&Self) -> u32;
    }

    fn read_config_space<T: FromBytes + IntoBytes>(
        &self,
        offset: usize,
    ) -> ::virtio_drivers::Result<T> {
        self.inner.read_config_space(offset)
    }

    fn write_config_space<T: IntoBytes + Immutable>(
        &mut self,
        offset: usize,
        value: T,
    ) -> ::virtio_drivers::Result {
        self.inner.write_config_space(offset, value)
    }
}
