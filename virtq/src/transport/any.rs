//! An enum of both transports.

use super::interface::{Transport, forward_transport};
use super::mmio::Mmio;
use super::mmio_region::MmioRegion;
use super::pci::{BarRegisters, Pci};
use super::registers::Registers;

/// Either transport, so that a kernel's code for a device is written, and compiled, once.
///
/// ```no_run
/// use virtq::{AnyTransport, DeviceType, Mmio, Transport};
///
/// fn attach(transport: AnyTransport) {
///     if transport.device_type() == DeviceType::BLOCK {
///         // `Blk::new(transport, platform)`, and so on.
///     }
/// }
///
/// // SAFETY: a virtio-mmio slot is mapped here, and nothing else uses it.
/// if let Some(transport) = unsafe { Mmio::probe(0x1000_8000 as *mut u8, 0x200) }? {
///     attach(transport.into());
/// }
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub enum AnyTransport<M = MmioRegion, P = BarRegisters> {
    /// A virtio-mmio device.
    Mmio(Mmio<M>),
    /// A PCI function.
    Pci(Pci<P>),
}

impl<M: Registers, P: Registers> AnyTransport<M, P> {
    #[inline(always)]
    fn inner(&self) -> &dyn Transport {
        match self {
            Self::Mmio(mmio) => mmio,
            Self::Pci(pci) => pci,
        }
    }
}

// SAFETY: every call goes to the one transport inside.
#[deny(clippy::missing_trait_methods)]
unsafe impl<M: Registers, P: Registers> Transport for AnyTransport<M, P> {
    forward_transport!();
}

impl<M, P> From<Mmio<M>> for AnyTransport<M, P> {
    fn from(mmio: Mmio<M>) -> Self {
        Self::Mmio(mmio)
    }
}

impl<M, P> From<Pci<P>> for AnyTransport<M, P> {
    fn from(pci: Pci<P>) -> Self {
        Self::Pci(pci)
    }
}
