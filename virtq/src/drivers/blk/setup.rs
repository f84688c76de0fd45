//! Setting a disk up, with one queue or several.

use super::driver::Blk;
use super::limits::{Limits, STAGING_LEN};
use crate::device::{Needs, Setup};
use crate::dma::PlatformBox;
use crate::drivers::support::QueueIter;
use crate::logging::log_errors;
use crate::queue::{Exchange, Payload, StagingPool};
use crate::wire::{QueueIndex, blk};
use crate::{DeviceType, Error, Options, Platform, Transport, field};

const NEEDS: Needs = Needs {
    device_type: DeviceType::BLOCK,
    features: blk::RO
        .union(blk::BLK_SIZE)
        .union(blk::SIZE_MAX)
        .union(blk::SEG_MAX)
        .union(blk::FLUSH)
        .union(blk::DISCARD)
        .union(blk::WRITE_ZEROES),
    queues: 1,
};

impl Blk {
    /// Sets a disk up with the default [`Options`].
    pub fn new(transport: impl Transport, platform: impl Platform) -> Result<Self, Error> {
        Self::with_options(transport, platform, Options::new())
    }
}

impl<P: Payload> Blk<P> {
    /// Sets a disk up. Name the type, as in `let disk: Blk = ...`, if nothing else determines `P`.
    #[inline(never)]
    pub fn with_options(
        transport: impl Transport,
        platform: impl Platform,
        options: Options,
    ) -> Result<Self, Error> {
        log_errors!(BLOCK, {
            let mut setup = Setup::new(transport, platform, NEEDS, options)?;
            let disk = Self::on_queue(&mut setup, QueueIndex(0))?;
            setup.finish()?;
            Ok(disk)
        })
    }

    /// Sets a disk up with as many queues as it has, from one to `max_count`, and returns a `Blk` for each.
    /// They can move to different cores, and share no lock on the way to the device.
    ///
    /// Dropping one waits for its requests. If the device stops making progress on them, it is reset, and the
    /// others fail with [`Error::Stopped`].
    ///
    /// ```
    /// use virtq::{Blk, Options, Spin};
    /// # let machine = virtq_emu::Machine::threaded();
    /// # let device = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20).with_queues(2));
    /// # let (transport, platform) = (device.transport(), machine.platform());
    ///
    /// let mut queues: Vec<Blk> = Blk::with_queues(transport, platform, Options::new(), 8)?.collect();
    /// assert_eq!(queues.len(), 2);
    /// std::thread::scope(|cores| {
    ///     for (sector, disk) in (0..).zip(&mut queues) {
    ///         cores.spawn(move || disk.write(sector, &[1; 512], Spin).unwrap());
    ///     }
    /// });
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn with_queues<T: Transport, M: Platform>(
        transport: T,
        platform: M,
        options: Options,
        max_count: u16,
    ) -> Result<impl ExactSizeIterator<Item = Self> + use<P, T, M>, Error> {
        log_errors!(BLOCK, {
            let needs =
                Needs { features: NEEDS.features | blk::MQ, queues: max_count.max(1), ..NEEDS };
            let mut setup = Setup::new(transport, platform, needs, options)?;
            let (device, mut count) = (setup.device(), 1);
            if device.features().contains(blk::MQ) {
                count =
                    device.with_config(|config| config.get(field!(blk::Config, num_queues)))?.get();
            }
            let count = count.clamp(1, needs.queues);
            let mut disks = PlatformBox::slice(device.platform(), count.into(), |_| None)?;
            for (index, disk) in (0..count).zip(disks.iter_mut()) {
                *disk = Some(Self::on_queue(&mut setup, QueueIndex(index))?);
            }
            setup.finish()?;
            Ok(QueueIter::new(disks))
        })
    }

    #[inline(always)]
    fn on_queue(setup: &mut Setup, index: QueueIndex) -> Result<Self, Error> {
        let exchange = Exchange::new(setup, index)?;
        let limits = Limits::read(setup.device(), exchange.size())?;
        let staging = StagingPool::new(setup, STAGING_LEN)?;
        Ok(Self { exchange, limits, staging, divided_count: 0 })
    }
}
