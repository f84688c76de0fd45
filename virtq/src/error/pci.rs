//! The errors of the PCI transport.

use crate::wire::QueueIndex;
use crate::wire::pci::{CapabilityType, PciAddress};

/// Why a PCI function cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PciError {
    /// The capability list has a cycle, or points into the header.
    #[error("the capability list has a cycle, or points into the header")]
    BadCapabilityList,
    /// A required virtio capability is absent.
    #[error("the device has no {0} capability [pci.cap-required, virtio 1.4 §4.1.4]")]
    MissingCapability(CapabilityType),
    /// A capability, or the structure that it points at, is too short or misaligned.
    #[error("the {0} capability is too short or misaligned [pci.cap-required, virtio 1.4 §4.1.4]")]
    BadCapability(CapabilityType),
    /// The BAR with this index is absent, malformed or too small.
    #[error(
        "BAR {0} is absent, malformed, or too small for the structure that the device locates in it"
    )]
    BadBar(u8),
    /// The BAR with this index has no address.
    #[error("BAR {0} has no address; without firmware, call `pci::assign_bars` first")]
    UnassignedBar(u8),
    /// The kernel's mapping returned no registers for the BAR with this index.
    #[error(
        "the mapping returned no registers for BAR {0}; outside x86, an I/O BAR needs `Mapping::io_at`"
    )]
    UnmappedBar(u8),
    /// The kernel's mapping returned no registers for a BAR above 4 GiB, as on a 32-bit kernel.
    #[error(
        "BAR {bar} is above 4 GiB (high dword {address_high:#x}) and unmapped; move it down with `pci::assign_bars`, or map it in a `MapBars` closure"
    )]
    UnmappedHighBar {
        /// The index of the BAR.
        bar: u8,
        /// Bits 32 to 63 of its bus address.
        address_high: u32,
    },
    /// A queue's notification register is misaligned, or outside the notification structure.
    #[error(
        "queue {queue}: notify offset {offset:#x} is misaligned or outside the notify capability ({len} bytes) [pci.notify-bounds, virtio 1.4 §4.1.4.4.1]"
    )]
    BadNotifyOffset {
        /// The queue.
        queue: QueueIndex,
        /// `queue_notify_off * notify_off_multiplier`, saturated.
        offset: u32,
        /// The length of the structure in bytes.
        len: u32,
    },
    /// There are more messages than the function's number of MSI-X vectors, which is this value.
    #[error(
        "the function has only {0} MSI-X vectors; pass at most `Function::msix_vectors` messages"
    )]
    TooFewVectors(u16),
    /// The function has no INTx pin and MSI-X is disabled, so a wait for an interrupt would not end.
    #[error("the function has no INTx pin; use `Pci::probe_msix`, or poll with `Spin`")]
    NoInterruptPin,
    /// The device did not map this MSI-X vector.
    #[error(
        "the device did not map MSI-X vector {0}; pass fewer messages [pci.msix-map, virtio 1.4 §4.1.5.1.2.2]"
    )]
    VectorRefused(u16),
    /// A BAR of this function does not fit in the remainder of its aperture.
    #[error("a BAR of function {0} does not fit; enlarge the `Apertures`")]
    ApertureExhausted(PciAddress),
    /// This bridge is nested too deep, or no bus number is left for it.
    #[error(
        "the bridge at {0} is more than 8 deep, or no bus number is left in `ConfigAccess::bus_range`"
    )]
    TooManyBridges(PciAddress),
}
