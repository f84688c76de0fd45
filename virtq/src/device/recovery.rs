//! Setting a device up again, without invalidating the handles to it.

use portable_atomic::Ordering::Relaxed;

use super::state::{Device, phase};
use crate::dma::AnyPlatform;
use crate::transport::forward_transport;
use crate::{Error, Transport};

/// The transport of a device that is being [recovered](Device::recover).
#[derive(Debug)]
pub struct RecoveredTransport(pub(super) Device);

impl RecoveredTransport {
    fn inner(&self) -> &dyn Transport {
        self.0.transport()
    }
}

// SAFETY: every call goes to the device's transport, which no queue or set-up used when this was made.
unsafe impl Transport for RecoveredTransport {
    forward_transport!();
}

impl Drop for RecoveredTransport {
    fn drop(&mut self) {
        self.0.lock().setup_count -= 1;
    }
}

impl Device {
    /// Makes a new driver for this device, after an error such as [`Error::NeedsReset`]. Unlike probing
    /// again, this keeps every [`Interrupts`](crate::Interrupts) and `Device` handle valid.
    ///
    /// Drop the old driver first, or this fails with [`Error::DeviceInUse`]. The new one keeps the old
    /// features, so it must not decline any, and the device must still offer them. It takes its own `Options`.
    ///
    /// ```
    /// use virtq::{Blk, Spin};
    /// # let machine = virtq_emu::Machine::new();
    /// # let emulated = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
    /// # let disk = Blk::new(emulated.transport(), machine.platform())?;
    ///
    /// let device = disk.device().clone();
    /// drop(disk);
    /// let mut disk = device.recover(Blk::new)?;
    /// disk.flush(Spin)?;
    /// # Ok::<(), virtq::Error>(())
    /// ```
    pub fn recover<T>(
        &self,
        new_driver: impl FnOnce(RecoveredTransport, AnyPlatform) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut control = self.lock();
        if control.queue_count != 0 || control.setup_count != 0 {
            return Err(Error::DeviceInUse);
        }
        control.setup_count += 1;
        self.0.phase.store(phase::STOPPED, Relaxed);
        drop(control);
        new_driver(RecoveredTransport(self.clone()), self.platform().clone())
    }
}
