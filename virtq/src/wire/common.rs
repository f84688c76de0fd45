//! Values that every transport, ring format and device type shares.

use core::fmt;
use core::num::NonZeroU16;

use bitflags::bitflags;

/// An address as a device sees it: physical, or translated by an IOMMU. It has 64 bits on every
/// target, and no conversion from a pointer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceAddress(u64);

impl DeviceAddress {
    /// Wraps `address`.
    #[inline(always)]
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The address as a number.
    #[inline(always)]
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The address plus `bytes`, wrapping.
    #[inline(always)]
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

impl fmt::Display for DeviceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for DeviceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The virtio device ID (§5).
#[doc(alias = "device_id")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceType(pub u32);

impl DeviceType {
    /// A network device.
    pub const NETWORK: Self = Self(1);
    /// A block device.
    pub const BLOCK: Self = Self(2);
    /// A console.
    pub const CONSOLE: Self = Self(3);
    /// An entropy device.
    pub const ENTROPY: Self = Self(4);
    /// A traditional memory balloon.
    pub const BALLOON: Self = Self(5);
    /// A transport for the 9P file protocol.
    pub const NINE_P: Self = Self(9);
    /// A file system, which carries FUSE messages.
    pub const FS: Self = Self(26);
    /// A display.
    pub const GPU: Self = Self(16);
    /// A real-time clock.
    pub const RTC: Self = Self(17);
    /// A keyboard, mouse or tablet.
    pub const INPUT: Self = Self(18);
    /// A socket device.
    pub const VSOCK: Self = Self(19);
    /// A sound device.
    pub const SOUND: Self = Self(25);

    /// Pairs of features, and the features of which they require at least one (§2.2). A requirement comes
    /// before whatever depends on it.
    #[inline]
    pub const fn feature_dependencies(self) -> &'static [(Features, Features)] {
        const fn bits(numbers: &[u32]) -> Features {
            match numbers {
                [] => Features::empty(),
                [first, rest @ ..] => Features::bit(*first).union(bits(rest)),
            }
        }
        match self {
            // §5.1.3.1: segmentation needs checksums, ECN and coalescing need TSO, and commands need `CTRL_VQ`.
            Self::NETWORK => {
                const {
                    &[
                        (bits(&[7, 8, 10, 54, 55]), bits(&[1])),
                        (bits(&[11, 12, 14, 56]), bits(&[0])),
                        (bits(&[9]), bits(&[7, 8])),
                        (bits(&[13, 61]), bits(&[11, 12])),
                        (bits(&[2, 18, 19, 20, 21, 22, 23, 50, 51, 52, 53, 60]), bits(&[17])),
                        (bits(&[20]), bits(&[18])),
                    ]
                }
            }
            // §5.7.3: `CONTEXT_INIT` needs `VIRGL`.
            Self::GPU => const { &[(bits(&[4]), bits(&[0]))] },
            _ => &[],
        }
    }
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::NETWORK => "network",
            Self::BLOCK => "block",
            Self::CONSOLE => "console",
            Self::ENTROPY => "entropy",
            Self::NINE_P => "9p",
            Self::GPU => "display",
            Self::INPUT => "input",
            Self::VSOCK => "vsock",
            Self::BALLOON => "balloon",
            Self(8) => "SCSI",
            Self::RTC => "RTC",
            Self(20) => "crypto",
            Self(23) => "IOMMU",
            Self(24) => "memory",
            Self::SOUND => "sound",
            Self::FS => "virtio-fs",
            Self(27) => "persistent memory",
            Self(32) => "SCMI",
            Self(34) => "I2C",
            Self(36) => "CAN",
            Self(41) => "GPIO",
            Self(other) => return write!(f, "type {other}"),
        })
    }
}

impl fmt::Debug for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

bitflags! {
    /// Feature bits (§2.2, §6). Each device type's own bits are constants in its `wire` module.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// A legacy device accepts any division of a message into descriptors.
        const ANY_LAYOUT = 1 << 27;
        /// A descriptor may point at a table of further descriptors.
        const INDIRECT_DESC = 1 << 28;
        /// Each side publishes the ring index at which it needs a notification.
        const EVENT_IDX = 1 << 29;
        /// The device is modern, not legacy.
        const VERSION_1 = 1 << 32;
        /// The device's addresses go through the platform's IOMMU or memory protection.
        const ACCESS_PLATFORM = 1 << 33;
        /// Rings are packed, not split.
        const RING_PACKED = 1 << 34;
        /// The device uses buffers in the order in which they were made available.
        const IN_ORDER = 1 << 35;
        /// The device is hardware, and requires DMA barriers rather than SMP barriers.
        const ORDER_PLATFORM = 1 << 36;
        /// A driver notification includes the next available ring position.
        const NOTIFICATION_DATA = 1 << 38;
        /// A queue can be reset individually.
        const RING_RESET = 1 << 40;

        const _ = !0;
    }

    /// The device status field (§2.1).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Status: u8 {
        /// The guest has detected the device.
        const ACKNOWLEDGE = 1;
        /// The guest has a driver for it.
        const DRIVER = 2;
        /// The driver is ready.
        const DRIVER_OK = 4;
        /// Feature negotiation is complete.
        const FEATURES_OK = 8;
        /// The device has had an unrecoverable error.
        const NEEDS_RESET = 64;
        /// The driver has abandoned the device.
        const FAILED = 128;
    }

    /// The interrupt status bits.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct InterruptCause: u8 {
        /// A used buffer notification, for any queue.
        const QUEUE = 1;
        /// The configuration changed, or the device needs a reset.
        const CONFIG = 2;
    }

    /// A descriptor's flags, in both ring formats.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct DescriptorFlags: u16 {
        /// The chain continues.
        const NEXT = 1;
        /// The device writes this buffer; without the flag, it reads it.
        const WRITE = 2;
        /// The buffer is a table of descriptors.
        const INDIRECT = 4;
        /// Packed rings: the wrap counter of the side that last wrote the descriptor.
        const AVAIL = 1 << 7;
        /// Packed rings: equal to `AVAIL` once the device has used the descriptor.
        const USED = 1 << 15;
    }
}

impl Features {
    /// The feature with bit number `bit`, which is below 64.
    pub const fn bit(bit: u32) -> Self {
        Self::from_bits_retain(1 << bit)
    }
}

/// The index of a virtqueue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueIndex(pub u16);

impl fmt::Display for QueueIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A number of ring entries, from 1 to 32768.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueSize(NonZeroU16);

impl QueueSize {
    /// The largest queue that the standard allows.
    pub const MAX: Self = Self(NonZeroU16::new(32768).unwrap());

    /// `None` unless `entries` is from 1 to 32768.
    #[inline]
    pub const fn new(entries: u16) -> Option<Self> {
        match NonZeroU16::new(entries) {
            Some(entries) if entries.get() <= 32768 => Some(Self(entries)),
            _ => None,
        }
    }

    /// The number of entries.
    #[inline(always)]
    pub const fn get(self) -> u16 {
        self.0.get()
    }

    /// The number of entries, for indexing.
    #[inline(always)]
    pub const fn entries(self) -> usize {
        self.0.get() as usize
    }
}

impl fmt::Display for QueueSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How a queue is laid out in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingFormat {
    /// A descriptor table, an available ring and a used ring (§2.7).
    Split,
    /// One ring that both sides write (§2.8).
    Packed,
}

impl RingFormat {
    /// The format that the negotiated `features` imply.
    #[inline]
    pub const fn from_features(features: Features) -> Self {
        if features.contains(Features::RING_PACKED) { Self::Packed } else { Self::Split }
    }

    /// The largest size that this format allows, up to `limit`.
    #[inline]
    pub const fn round_down_size(self, limit: QueueSize) -> QueueSize {
        match (self, QueueSize::new(1 << limit.0.ilog2())) {
            (Self::Split, Some(power_of_two)) => power_of_two,
            _ => limit,
        }
    }

    /// The length in bytes of the descriptor, driver and device areas.
    #[inline]
    pub const fn area_lens(self, size: QueueSize) -> [usize; 3] {
        let entries = size.entries();
        match self {
            Self::Split => [16 * entries, 6 + 2 * entries, 6 + 8 * entries],
            Self::Packed => [16 * entries, 4, 4],
        }
    }

    /// The alignment that the descriptor, driver and device areas need.
    #[inline]
    pub const fn area_alignments(self) -> [usize; 3] {
        match self {
            Self::Split => [16, 2, 4],
            Self::Packed => [16, 4, 4],
        }
    }
}

/// The offsets of a queue's three areas in one block of memory. The descriptor area is at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingLayout {
    /// The offset of the driver area.
    pub driver: usize,
    /// The offset of the device area.
    pub device: usize,
    /// The length of the block, with its padding.
    pub len: usize,
    /// The alignment of the block.
    pub align: usize,
}

impl RingLayout {
    /// The page size and ring alignment of legacy queues.
    pub const LEGACY_PAGE_SIZE: usize = 4096;

    /// The legacy layout (§2.7.2). `align` is a power of two.
    #[inline]
    pub const fn legacy(size: QueueSize, align: usize) -> Self {
        let [descriptors, driver_len, device_len] = RingFormat::Split.area_lens(size);
        let device = (descriptors + driver_len).next_multiple_of(align);
        Self {
            driver: descriptors,
            device,
            len: device + device_len.next_multiple_of(align),
            align,
        }
    }

    /// The size and area addresses of a queue (§2.6).
    #[inline]
    pub const fn to_areas(self, base: DeviceAddress, size: QueueSize) -> QueueAreas {
        QueueAreas {
            size,
            descriptors: base,
            driver: base.offset(self.driver),
            device: base.offset(self.device),
        }
    }
}

/// What a driver tells a device about a queue (§2.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueAreas {
    /// The number of entries.
    pub size: QueueSize,
    /// The descriptor table or ring.
    pub descriptors: DeviceAddress,
    /// The available ring, or the driver's event suppression word.
    pub driver: DeviceAddress,
    /// The used ring, or the device's event suppression word.
    pub device: DeviceAddress,
}

impl QueueAreas {
    /// The page frame number of a legacy queue, unless it is 0, which means "no queue", or exceeds 32
    /// bits.
    pub fn legacy_pfn(&self) -> Option<u32> {
        let frame = self.descriptors.get() / RingLayout::LEGACY_PAGE_SIZE as u64;
        u32::try_from(frame).ok().filter(|&frame| frame != 0)
    }
}

/// An available buffer notification (§2.9).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification {
    /// The queue that has new requests.
    pub queue: QueueIndex,
    /// With `NOTIFICATION_DATA`: the available index, or a packed ring's offset and wrap counter.
    pub next_off_wrap: Option<u16>,
}

impl Notification {
    /// The value for the register.
    #[inline]
    pub fn bits(self) -> u32 {
        u32::from(self.queue.0) | u32::from(self.next_off_wrap.unwrap_or(0)) << 16
    }
}

/// The size of one register access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// 8 bits.
    Byte = 1,
    /// 16 bits.
    Half = 2,
    /// 32 bits.
    Word = 4,
}

impl Width {
    /// The access width for a field of `bytes` bytes: its own, up to 32 bits.
    #[inline]
    pub const fn for_field(bytes: usize) -> Self {
        match bytes {
            1 => Self::Byte,
            2 => Self::Half,
            _ => Self::Word,
        }
    }

    /// The size in bytes.
    #[inline]
    pub const fn bytes(self) -> usize {
        self as usize
    }
}
