//! The monitors that have a preset.

/// A virtual machine monitor whose devices the emulator can imitate, for
/// [`Model::monitor`](crate::Model::monitor). Each is a model of the monitor's default
/// configuration, written from its source.
///
/// ```
/// use virtq::{Blk, wire::DeviceType};
/// use virtq_emu::{BlkDevice, Machine, Model, Monitor};
///
/// for &monitor in Monitor::ALL {
///     for &interface in monitor.interfaces(DeviceType::BLOCK) {
///         let machine = Machine::new();
///         let model = Model::new(interface).monitor(monitor);
///         let device = machine.attach(BlkDevice::in_memory(4096), model);
///         assert_eq!(Blk::new(device.transport(), machine.platform())?.capacity().0, 8);
///     }
/// }
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[non_exhaustive]
pub enum Monitor {
    /// QEMU 11.2.
    #[strum(to_string = "QEMU")]
    Qemu,
    /// Firecracker 1.20. Versions from 1.17 reset devices as it does.
    Firecracker,
    /// Firecracker 1.16, the last version that cannot reset a device.
    #[strum(to_string = "Firecracker 1.16")]
    Firecracker1_16,
    /// Cloud Hypervisor 55.
    #[strum(to_string = "Cloud Hypervisor")]
    CloudHypervisor,
    /// kvmtool of March 2026.
    #[strum(to_string = "kvmtool")]
    Kvmtool,
}

impl Monitor {
    /// Every monitor, for running a test on each.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub(super) fn is_firecracker(self) -> bool {
        matches!(self, Self::Firecracker | Self::Firecracker1_16)
    }

    /// Whether a PCI function has INTx as well as MSI-X.
    pub(crate) fn has_interrupt_pin(self) -> bool {
        matches!(self, Self::Qemu | Self::Kvmtool)
    }

    /// Whether PCI's ISR status reports anything. Firecracker's reads 0, even for a configuration change.
    pub(crate) fn has_isr(self) -> bool {
        !self.is_firecracker()
    }

    /// The `VendorID` register of virtio-mmio.
    pub(crate) fn mmio_vendor_id(self) -> u32 {
        match self {
            Self::Qemu => u32::from_le_bytes(*b"QEMU"),
            Self::Kvmtool => u32::from_le_bytes(*b"LKVM"),
            Self::Firecracker | Self::Firecracker1_16 | Self::CloudHypervisor => 0,
        }
    }
}
