//! The register interfaces that a device can present.

/// The registers that a driver sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interface {
    /// virtio-mmio, version 2.
    Mmio,
    /// virtio-mmio, version 1.
    LegacyMmio,
    /// PCI, with capabilities. The device's type is at most 63.
    Pci,
    /// PCI, with the legacy registers on I/O ports. The driver cannot choose a queue's size.
    LegacyPci,
}

impl Interface {
    /// Every interface, for running a test on each.
    pub const ALL: [Self; 4] = [Self::Mmio, Self::LegacyMmio, Self::Pci, Self::LegacyPci];

    /// Whether it predates virtio 1.0.
    pub fn is_legacy(self) -> bool {
        matches!(self, Self::LegacyMmio | Self::LegacyPci)
    }

    /// Whether it is on PCI.
    pub fn is_pci(self) -> bool {
        matches!(self, Self::Pci | Self::LegacyPci)
    }
}
