//! A disk as an `embedded-sdmmc` block device.

use core::cell::RefCell;

use embedded_sdmmc_types::blockdevice::{Block, BlockCount, BlockDevice, BlockIdx};

use super::driver::Blk;
use crate::{Blocking, Error, Wait};

/// The trait takes `&self`, hence the `RefCell`; a call fails with [`Error::DeviceInUse`] while that is borrowed.
/// The disk must have 512-byte blocks, and only its first 2 TiB are reachable. The trait has no flush, so
/// [flush](Blk::flush) the disk after closing files.
///
/// ```
/// use core::cell::RefCell;
/// use virtq::{Blocking, Spin};
/// # use embedded_sdmmc_types::blockdevice::{BlockCount, BlockDevice};
/// # let machine = virtq_emu::Machine::new();
/// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
/// # let disk = virtq::Blk::new(device.transport(), machine.platform())?;
///
/// // For `VolumeManager::new`.
/// let block_device = Blocking(RefCell::new(disk), Spin);
/// assert_eq!(block_device.num_blocks()?, BlockCount(2048));
/// # Ok::<(), virtq::Error>(())
/// ```
impl<W: Wait + Clone> BlockDevice for Blocking<RefCell<Blk>, W> {
    type Error = Error;

    // `Block` has no guaranteed layout, so a slice of them is not one transfer.
    fn read(&self, blocks: &mut [Block], start: BlockIdx) -> Result<(), Error> {
        let mut disk = self.0.try_borrow_mut().or(Err(Error::DeviceInUse))?;
        let mut sectors = (u64::from(start.0)..).zip(blocks);
        sectors
            .try_for_each(|(sector, block)| disk.read(sector, &mut block.contents, self.1.clone()))
    }

    fn write(&self, blocks: &[Block], start: BlockIdx) -> Result<(), Error> {
        let mut disk = self.0.try_borrow_mut().or(Err(Error::DeviceInUse))?;
        let mut sectors = (u64::from(start.0)..).zip(blocks);
        sectors.try_for_each(|(sector, block)| disk.write(sector, &block.contents, self.1.clone()))
    }

    fn num_blocks(&self) -> Result<BlockCount, Error> {
        let capacity = self.0.try_borrow().or(Err(Error::DeviceInUse))?.capacity();
        Ok(BlockCount(capacity.0.try_into().unwrap_or(u32::MAX)))
    }
}
