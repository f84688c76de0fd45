//! The registers of virtio-mmio (§4.2.2, §4.2.4): 32 bits each, little-endian, by byte offset.

/// What [`MAGIC_VALUE`] holds: "virt".
pub const MAGIC: u32 = 0x7472_6976;
/// What [`VERSION`] holds on a legacy device.
pub const LEGACY: u32 = 1;
/// What [`VERSION`] holds on a modern device.
pub const MODERN: u32 = 2;

/// Read: [`MAGIC`].
pub const MAGIC_VALUE: usize = 0x000;
/// Read: [`LEGACY`] or [`MODERN`].
pub const VERSION: usize = 0x004;
/// Read: the device type, or 0 in an empty slot.
pub const DEVICE_ID: usize = 0x008;
/// Read: the vendor ID.
pub const VENDOR_ID: usize = 0x00c;
/// Read: 32 of the offered features.
pub const DEVICE_FEATURES: usize = 0x010;
/// Write: which 32 features [`DEVICE_FEATURES`] shows.
pub const DEVICE_FEATURES_SEL: usize = 0x014;
/// Write: 32 of the accepted features.
pub const DRIVER_FEATURES: usize = 0x020;
/// Write: which 32 features [`DRIVER_FEATURES`] takes.
pub const DRIVER_FEATURES_SEL: usize = 0x024;
/// Write, legacy: the unit of [`QUEUE_PFN`].
pub const GUEST_PAGE_SIZE: usize = 0x028;
/// Write: the queue that the other queue registers refer to.
pub const QUEUE_SEL: usize = 0x030;
/// Read: the maximum size of the queue, or 0 if it does not exist.
pub const QUEUE_NUM_MAX: usize = 0x034;
/// Write: the size of the queue.
pub const QUEUE_NUM: usize = 0x038;
/// Write, legacy: the alignment of the used ring.
pub const QUEUE_ALIGN: usize = 0x03c;
/// Read and write, legacy: the queue's page frame number, or 0.
pub const QUEUE_PFN: usize = 0x040;
/// Read and write: 1 while the queue is in use.
pub const QUEUE_READY: usize = 0x044;
/// Write: an available buffer notification.
pub const QUEUE_NOTIFY: usize = 0x050;
/// Read: the pending interrupt causes.
pub const INTERRUPT_STATUS: usize = 0x060;
/// Write: the causes that have been handled.
pub const INTERRUPT_ACK: usize = 0x064;
/// Read and write: the device status. Writing 0 resets the device.
pub const STATUS: usize = 0x070;
/// Write: the address of the descriptor area, low half.
pub const QUEUE_DESC_LOW: usize = 0x080;
/// Write: the address of the descriptor area, high half.
pub const QUEUE_DESC_HIGH: usize = 0x084;
/// Write: the address of the driver area, low half.
pub const QUEUE_DRIVER_LOW: usize = 0x090;
/// Write: the address of the driver area, high half.
pub const QUEUE_DRIVER_HIGH: usize = 0x094;
/// Write: the address of the device area, low half.
pub const QUEUE_DEVICE_LOW: usize = 0x0a0;
/// Write: the address of the device area, high half.
pub const QUEUE_DEVICE_HIGH: usize = 0x0a4;
/// Write: the shared memory region that the next four registers refer to.
pub const SHM_SEL: usize = 0x0ac;
/// Read: the region's length, low half; all ones if there is none.
pub const SHM_LEN_LOW: usize = 0x0b0;
/// Read: the region's length, high half.
pub const SHM_LEN_HIGH: usize = 0x0b4;
/// Read: the region's address, low half.
pub const SHM_BASE_LOW: usize = 0x0b8;
/// Read: the region's address, high half.
pub const SHM_BASE_HIGH: usize = 0x0bc;
/// Read and write: 1 resets the queue, and reads back until the reset is complete.
pub const QUEUE_RESET: usize = 0x0c0;
/// Read: a value that changes with the configuration.
pub const CONFIG_GENERATION: usize = 0x0fc;
/// The start of the device-specific configuration.
pub const CONFIG: usize = 0x100;
