//! A disk, in memory or on a raw image file (§5.2).

mod format;
#[cfg(vhost_user)]
mod lock;
mod requests;
mod storage;

use std::io;
use std::path::Path;

use virtq::wire::blk::{self, SECTOR_SIZE};
use virtq::wire::{ByteOrder, DeviceType, Features, Le16, Le32, Le64, QueueIndex};
use zerocopy::IntoBytes;

use self::requests::{Disk, MAX_RANGES, SECTOR};
pub use self::storage::{Access, ImageError};
use self::storage::{Image, Storage};
use super::{ConfigRules, Device, Queues};
use crate::Violation;

/// A block device. A last partial sector reads as if padded with zeroes.
///
/// ```
/// use virtq::{Blk, Spin};
/// use virtq_emu::{BlkDevice, Machine};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(BlkDevice::in_memory(4096));
/// Blk::new(device.transport(), machine.platform())?.write(1, &[9; 512], Spin)?;
/// device.with(|disk| assert_eq!(disk.memory().unwrap()[512], 9));
/// # Ok::<(), virtq::Error>(())
/// ```
#[derive(Debug)]
pub struct BlkDevice {
    disk: Disk,
    queue_count: u16,
}

impl BlkDevice {
    /// A zeroed disk of `bytes` bytes, rounded up to whole sectors.
    pub fn in_memory(bytes: usize) -> Self {
        Self::new(Storage::Memory(vec![0; bytes.next_multiple_of(SECTOR_SIZE)]), Access::ReadWrite)
    }

    /// A disk on a raw image file, or on a host's block device. A file with the signature of a
    /// container format, such as qcow2 or VMDK, is refused with [`ImageError::NotRaw`].
    ///
    /// If another program truncates the file, every request for a lost sector fails from then on.
    pub fn open(path: impl AsRef<Path>, access: Access) -> Result<Self, ImageError> {
        let image = Image::open(path.as_ref(), access)?;
        image.check_raw(path.as_ref())?;
        Ok(Self::new(Storage::File(image), access))
    }

    /// As [`open`](Self::open), whatever the file contains: a guest can write any signature to its
    /// raw disk.
    ///
    /// ```
    /// use virtq_emu::BlkDevice;
    /// use virtq_emu::devices::blk::Access;
    ///
    /// # let path = std::env::temp_dir().join(format!("virtq-example-{}.img", std::process::id()));
    /// std::fs::write(&path, b"QFI\xfb")?;
    /// assert!(BlkDevice::open(&path, Access::ReadWrite).is_err());
    /// assert_eq!(BlkDevice::open_raw(&path, Access::ReadWrite)?.image_len(), 4);
    /// # std::fs::remove_file(path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn open_raw(path: impl AsRef<Path>, access: Access) -> Result<Self, ImageError> {
        Ok(Self::new(Storage::File(Image::open(path.as_ref(), access)?), access))
    }

    /// Locks the image for as long as the disk lives, with QEMU's locking protocol. A read-only
    /// disk excludes writers, and any other holds the image exclusively.
    #[cfg(vhost_user)]
    pub fn locked(self) -> Result<Self, ImageError> {
        if let Storage::File(image) = &self.disk.storage {
            lock::lock_image(&image.file, self.disk.access)?;
        }
        Ok(self)
    }

    fn new(storage: Storage, access: Access) -> Self {
        Self { disk: Disk::new(storage, access), queue_count: 1 }
    }

    /// Sets the block size to `bytes`, rounded up to a power of two from 512 to 2 MiB. It fails a
    /// transfer that covers part of a block.
    #[must_use]
    pub fn with_block_size(mut self, bytes: u32) -> Self {
        self.disk.block_size = bytes.clamp(SECTOR as u32, 2 << 20).next_power_of_two();
        self
    }

    /// Sets the number of queues, from 1 to 64.
    #[must_use]
    pub fn with_queues(self, queues: u16) -> Self {
        Self { queue_count: queues.clamp(1, 64), ..self }
    }

    /// Limits a request to `segments` data descriptors of `bytes` each. Zero means no limit.
    #[must_use]
    pub fn with_segment_limits(mut self, segments: u32, bytes: u32) -> Self {
        let limit = |value| (value != 0).then_some(value);
        (self.disk.seg_max, self.disk.size_max) = (limit(segments), limit(bytes));
        self
    }

    /// Limits each range of a discard or a write of zeroes, to no less than a block. The default is
    /// 65536 sectors.
    #[must_use]
    pub fn with_range_limit(mut self, sectors: u32) -> Self {
        self.disk.range_limit = sectors;
        self
    }

    /// Sets the serial number to the first 20 bytes of `id`.
    #[must_use]
    pub fn with_id(mut self, id: impl AsRef<[u8]>) -> Self {
        self.disk.id = std::array::from_fn(|index| id.as_ref().get(index).copied().unwrap_or(0));
        self
    }

    /// Fails the next `requests` requests with an I/O error, without executing them.
    pub fn fail_next(&mut self, requests: usize) {
        self.disk.failure_count = requests;
    }

    /// Extends or truncates the disk, and its file, to `bytes`. Inside
    /// [`Attached::with`](crate::Attached::with), the driver is notified.
    pub fn resize(&mut self, bytes: u64) -> io::Result<()> {
        self.disk.storage.resize(bytes)
    }

    /// Syncs the image's data to the host's storage.
    pub fn flush(&self) -> io::Result<()> {
        self.disk.flush()
    }

    /// The length of the image in bytes, as it was when opened or resized. A write to a last partial
    /// sector rounds it up.
    pub fn image_len(&self) -> u64 {
        self.disk.storage.len()
    }

    /// The bytes of a disk that is in memory.
    pub fn memory(&mut self) -> Option<&mut [u8]> {
        match &mut self.disk.storage {
            Storage::Memory(bytes) => Some(bytes),
            Storage::File(_) => None,
        }
    }

    /// Checks that a request with these numbers of readable and writable bytes can contain a header
    /// and a status byte.
    ///
    /// ```
    /// use virtq_emu::BlkDevice;
    ///
    /// assert!(BlkDevice::check_request_lens(16, 513).is_ok());
    /// assert_eq!(BlkDevice::check_request_lens(16, 0).unwrap_err().rule().id, "blk.request");
    /// ```
    pub fn check_request_lens(readable: u64, writable: u64) -> Result<(), Violation> {
        requests::check_request_lens(readable, writable)
    }

    /// Takes the host's oldest unreported error from a failed request. Until they are taken, the
    /// device keeps up to 16 errors, and one of each message.
    pub fn take_host_error(&mut self) -> Option<io::Error> {
        self.disk.host_errors.pop_front()
    }
}

impl Device for BlkDevice {
    fn device_type(&self) -> DeviceType {
        DeviceType::BLOCK
    }

    fn features(&self) -> Features {
        let mut features = blk::FLUSH | blk::BLK_SIZE;
        features |= match self.disk.access {
            Access::ReadOnly => blk::RO,
            Access::ReadWrite => blk::DISCARD | blk::WRITE_ZEROES,
        };
        features.set(blk::MQ, self.queue_count > 1);
        features.set(blk::SIZE_MAX, self.disk.size_max.is_some());
        // Without this feature, drivers follow Linux and send one data segment.
        features.insert(blk::SEG_MAX);
        features
    }

    fn queue_count(&self) -> u16 {
        self.queue_count
    }

    fn config_rules(&self) -> ConfigRules {
        ConfigRules::new::<blk::Config>()
            .optional(8..12, blk::SIZE_MAX)
            .optional(12..16, blk::SEG_MAX)
            .optional(16..20, Features::bit(4))
            .optional(20..24, blk::BLK_SIZE)
            .optional(24..32, Features::bit(10))
            .optional(32..33, Features::bit(11))
            .optional(34..36, blk::MQ)
            .optional(36..48, blk::DISCARD)
            .optional(48..57, blk::WRITE_ZEROES)
            .optional(60..72, Features::bit(16))
    }

    fn config(&self, order: ByteOrder) -> Vec<u8> {
        let config = blk::Config {
            capacity: Le64::new(self.disk.capacity()),
            size_max: Le32::new(self.disk.size_max.unwrap_or(0)),
            seg_max: Le32::new(self.disk.seg_max.unwrap_or(u16::MAX.into())),
            blk_size: Le32::new(self.disk.block_size),
            num_queues: Le16::new(self.queue_count),
            max_discard_sectors: Le32::new(self.disk.max_range_sectors()),
            max_discard_seg: Le32::new(MAX_RANGES),
            discard_sector_alignment: Le32::new(self.disk.block_size / SECTOR as u32),
            max_write_zeroes_sectors: Le32::new(self.disk.max_range_sectors()),
            max_write_zeroes_seg: Le32::new(MAX_RANGES),
            write_zeroes_may_unmap: 1,
            ..Default::default()
        };
        order.convert(config).as_bytes().to_vec()
    }

    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
        (0..self.queue_count).try_for_each(|queue| self.disk.serve_queue(queues, QueueIndex(queue)))
    }
}
