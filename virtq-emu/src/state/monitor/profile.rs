//! What each monitor offers for each type of device, in its default configuration.

use virtq::wire::{DeviceType, Features, QueueIndex, QueueSize};

use super::Monitor;
use crate::state::Interface;

// The standard's feature bits, as masks that constants can combine.
const ANY_LAYOUT: u64 = Features::ANY_LAYOUT.bits();
const INDIRECT_DESC: u64 = Features::INDIRECT_DESC.bits();
const EVENT_IDX: u64 = Features::EVENT_IDX.bits();
const IN_ORDER: u64 = Features::IN_ORDER.bits();
const RING_RESET: u64 = Features::RING_RESET.bits();

const BLK_SEG_MAX: u64 = 1 << 2;
const BLK_GEOMETRY: u64 = 1 << 4;
const BLK_RO: u64 = 1 << 5;
const BLK_BLK_SIZE: u64 = 1 << 6;
const BLK_FLUSH: u64 = 1 << 9;
const BLK_TOPOLOGY: u64 = 1 << 10;
const BLK_CONFIG_WCE: u64 = 1 << 11;
const BLK_MQ: u64 = 1 << 12;
const BLK_DISCARD: u64 = 1 << 13;
const BLK_WRITE_ZEROES: u64 = 1 << 14;

const NET_CSUM: u64 = 1 << 0;
const NET_GUEST_CSUM: u64 = 1 << 1;
const NET_CTRL_GUEST_OFFLOADS: u64 = 1 << 2;
const NET_MTU: u64 = 1 << 3;
const NET_MAC: u64 = 1 << 5;
/// `TSO4`, `TSO6` and `UFO`.
const NET_GUEST_GSO: u64 = 1 << 7 | 1 << 8 | 1 << 10;
const NET_GUEST_ECN: u64 = 1 << 9;
/// `TSO4`, `TSO6` and `UFO`.
const NET_HOST_GSO: u64 = 1 << 11 | 1 << 12 | 1 << 14;
const NET_HOST_ECN: u64 = 1 << 13;
const NET_MRG_RXBUF: u64 = 1 << 15;
const NET_STATUS: u64 = 1 << 16;
const NET_CTRL_VQ: u64 = 1 << 17;
const NET_CTRL_RX: u64 = 1 << 18;
const NET_CTRL_VLAN: u64 = 1 << 19;
const NET_CTRL_RX_EXTRA: u64 = 1 << 20;
const NET_GUEST_ANNOUNCE: u64 = 1 << 21;
const NET_MQ: u64 = 1 << 22;
const NET_CTRL_MAC_ADDR: u64 = 1 << 23;

const CONSOLE_SIZE: u64 = 1 << 0;
const CONSOLE_MULTIPORT: u64 = 1 << 1;
const CONSOLE_EMERG_WRITE: u64 = 1 << 2;

const GPU_EDID: u64 = 1 << 1;
const NINEP_MOUNT_TAG: u64 = 1 << 0;
const VSOCK_SEQPACKET: u64 = 1 << 1;

/// One monitor's implementation of one type of device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Profile {
    /// Offered always, since they need nothing of the device model.
    base_features: u64,
    /// Offered if the device model offers them.
    device_features: u64,
    queue_size: u16,
    /// `None` is one for each queue, and one for the configuration.
    pub(super) msix_vectors: Option<u16>,
    /// `None` is as many as the device model has.
    pub(super) max_queue_count: Option<u16>,
}

impl Monitor {
    /// The interfaces on which the monitor has this type of device. It is empty if the preset lacks
    /// the type.
    pub fn interfaces(self, device_type: DeviceType) -> &'static [Interface] {
        use {DeviceType as Type, Interface::*};
        match (self, device_type) {
            _ if Profile::find(self, device_type).is_none() => &[],
            (Self::Qemu, Type::GPU | Type::INPUT | Type::VSOCK) => &[Mmio, LegacyMmio, Pci],
            (Self::Qemu | Self::Kvmtool, _) => &Interface::ALL,
            (Self::Firecracker | Self::Firecracker1_16, _) => &[Mmio, Pci],
            (Self::CloudHypervisor, _) => &[Pci],
        }
    }

    /// Panics unless [`interfaces`](Self::interfaces) has `interface`.
    #[track_caller]
    pub(crate) fn assert_supports(self, device_type: DeviceType, interface: Interface) {
        let interfaces = self.interfaces(device_type);
        if interfaces.is_empty() {
            let types: Vec<_> =
                Profile::device_types(self).map(|device_type| device_type.to_string()).collect();
            panic!("the {self} preset has no {device_type} device; it has {}", types.join(", "));
        }
        assert!(
            interfaces.contains(&interface),
            "{self} has no {device_type} device on {interface:?}; use one of {interfaces:?}"
        );
    }
}

impl Profile {
    pub(super) fn find(monitor: Monitor, device_type: DeviceType) -> Option<Self> {
        match monitor {
            Monitor::Qemu => Self::for_qemu(device_type),
            Monitor::Firecracker => Self::for_firecracker(device_type),
            Monitor::Firecracker1_16 => Self::for_firecracker_1_16(device_type),
            Monitor::CloudHypervisor => Self::for_cloud_hypervisor(device_type),
            Monitor::Kvmtool => Self::for_kvmtool(device_type),
        }
    }

    pub(super) fn device_types(monitor: Monitor) -> impl Iterator<Item = DeviceType> {
        (1..64)
            .map(DeviceType)
            .filter(move |&device_type| Self::find(monitor, device_type).is_some())
    }

    /// What the monitor offers for a device model that offers `device`, `VERSION_1` aside.
    pub(super) fn select_features(&self, device: Features) -> Features {
        Features::from_bits_retain(self.base_features | device.bits() & self.device_features)
    }

    fn new(queue_size: u16, base_features: u64, device_features: u64) -> Self {
        Self {
            base_features,
            device_features,
            queue_size,
            msix_vectors: None,
            max_queue_count: None,
        }
    }

    fn with_msix_vectors(self, count: u16) -> Self {
        Self { msix_vectors: Some(count), ..self }
    }

    fn with_max_queue_count(self, count: u16) -> Self {
        Self { max_queue_count: Some(count), ..self }
    }

    fn for_qemu(device_type: DeviceType) -> Option<Self> {
        const RING: u64 = INDIRECT_DESC | EVENT_IDX | RING_RESET;
        Some(match device_type {
            DeviceType::BLOCK => Self::new(
                256,
                RING | BLK_SEG_MAX | BLK_GEOMETRY | BLK_TOPOLOGY,
                BLK_RO
                    | BLK_BLK_SIZE
                    | BLK_FLUSH
                    | BLK_CONFIG_WCE
                    | BLK_MQ
                    | BLK_DISCARD
                    | BLK_WRITE_ZEROES,
            ),
            DeviceType::NETWORK => Self::new(
                256,
                RING | NET_GUEST_GSO | NET_GUEST_ECN,
                NET_CSUM
                    | NET_GUEST_CSUM
                    | NET_CTRL_GUEST_OFFLOADS
                    | NET_MAC
                    | NET_HOST_GSO
                    | NET_HOST_ECN
                    | NET_MRG_RXBUF
                    | NET_STATUS
                    | NET_CTRL_VQ
                    | NET_CTRL_RX
                    | NET_CTRL_VLAN
                    | NET_CTRL_RX_EXTRA
                    | NET_GUEST_ANNOUNCE
                    | NET_MQ
                    | NET_CTRL_MAC_ADDR,
            ),
            DeviceType::CONSOLE => {
                Self::new(128, RING, CONSOLE_MULTIPORT | CONSOLE_EMERG_WRITE).with_msix_vectors(2)
            }
            DeviceType::ENTROPY => Self::new(8, RING, 0),
            DeviceType::NINE_P => Self::new(128, RING, NINEP_MOUNT_TAG),
            DeviceType::GPU => Self::new(64, RING, GPU_EDID),
            DeviceType::INPUT => Self::new(64, RING, 0).with_msix_vectors(2),
            DeviceType::VSOCK => Self::new(128, RING, VSOCK_SEQPACKET).with_msix_vectors(3),
            _ => return None,
        })
    }

    fn for_firecracker(device_type: DeviceType) -> Option<Self> {
        match device_type {
            DeviceType::BLOCK => {
                Some(Self::new(256, EVENT_IDX | BLK_TOPOLOGY | BLK_MQ, BLK_RO | BLK_BLK_SIZE))
            }
            _ => Self::for_firecracker_1_16(device_type),
        }
    }

    fn for_firecracker_1_16(device_type: DeviceType) -> Option<Self> {
        Some(match device_type {
            DeviceType::BLOCK => Self::new(256, EVENT_IDX, BLK_RO).with_max_queue_count(1),
            DeviceType::NETWORK => Self::new(
                256,
                EVENT_IDX | NET_GUEST_GSO,
                NET_CSUM | NET_GUEST_CSUM | NET_MAC | NET_HOST_GSO | NET_MRG_RXBUF,
            )
            .with_max_queue_count(2),
            DeviceType::ENTROPY => Self::new(256, 0, 0),
            DeviceType::VSOCK => Self::new(256, EVENT_IDX | IN_ORDER, 0),
            _ => return None,
        })
    }

    fn for_cloud_hypervisor(device_type: DeviceType) -> Option<Self> {
        Some(match device_type {
            DeviceType::BLOCK => Self::new(
                128,
                INDIRECT_DESC | EVENT_IDX | BLK_SEG_MAX | BLK_TOPOLOGY,
                BLK_RO
                    | BLK_BLK_SIZE
                    | BLK_FLUSH
                    | BLK_CONFIG_WCE
                    | BLK_MQ
                    | BLK_DISCARD
                    | BLK_WRITE_ZEROES,
            ),
            DeviceType::NETWORK => Self::new(
                256,
                EVENT_IDX | NET_MQ,
                NET_MTU | NET_MAC | NET_STATUS | NET_CTRL_VQ | NET_GUEST_ANNOUNCE,
            ),
            DeviceType::CONSOLE => Self::new(256, 0, CONSOLE_SIZE).with_max_queue_count(2),
            DeviceType::ENTROPY => Self::new(256, 0, 0),
            DeviceType::VSOCK => Self::new(256, IN_ORDER, VSOCK_SEQPACKET),
            _ => return None,
        })
    }

    fn for_kvmtool(device_type: DeviceType) -> Option<Self> {
        const RING: u64 = INDIRECT_DESC | EVENT_IDX;
        let profile = match device_type {
            DeviceType::BLOCK => {
                Self::new(256, RING | ANY_LAYOUT | BLK_SEG_MAX, BLK_RO | BLK_FLUSH)
                    .with_max_queue_count(1)
            }
            DeviceType::NETWORK => Self::new(
                256,
                RING | ANY_LAYOUT | NET_GUEST_GSO,
                NET_CSUM | NET_MAC | NET_HOST_GSO | NET_MRG_RXBUF | NET_CTRL_VQ | NET_MQ,
            ),
            DeviceType::CONSOLE => Self::new(128, ANY_LAYOUT, 0).with_max_queue_count(2),
            DeviceType::ENTROPY => Self::new(128, 0, 0),
            DeviceType::NINE_P => Self::new(128, 0, NINEP_MOUNT_TAG),
            DeviceType::VSOCK => Self::new(128, RING, 0),
            _ => return None,
        };
        Some(profile.with_msix_vectors(33))
    }

    /// The size of one queue. Only QEMU's differ within a device. `control_queue` is a network
    /// device's.
    pub(super) fn queue_size(
        &self,
        monitor: Monitor,
        device_type: DeviceType,
        queue: QueueIndex,
        control_queue: QueueIndex,
    ) -> QueueSize {
        let entries = match (monitor, device_type, queue.0) {
            (Monitor::Qemu, DeviceType::NETWORK, _) if queue == control_queue => 64,
            (Monitor::Qemu, DeviceType::CONSOLE, 2 | 3) => 32,
            (Monitor::Qemu, DeviceType::GPU, 1) => 16,
            _ => self.queue_size,
        };
        QueueSize::new(entries).expect("every profile has a size from 1 to 256")
    }
}
