//! The interface of a device model.

use std::any::Any;
use std::task::Waker;

use virtq::wire::{ByteOrder, DeviceType, Features, QueueIndex};

use super::{ConfigRules, Queues};
use crate::rules::Violation;

/// A model of one type of device.
///
/// ```
/// use virtq::wire::{DeviceType, QueueIndex};
/// use virtq_emu::devices::Queues;
/// use virtq_emu::queue::Outcome;
/// use virtq_emu::{Device, Machine, Violation};
///
/// /// Copies each request to its response.
/// struct Echo;
///
/// impl Device for Echo {
///     fn device_type(&self) -> DeviceType {
///         DeviceType(200)
///     }
///
///     fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation> {
///         queues.serve(QueueIndex(0), |chain| {
///             let mut bytes = [0; 256];
///             let len = chain.reader.read(&mut bytes);
///             chain.writer.write(&bytes[..len]);
///             Ok(Outcome::Done)
///         })
///     }
/// }
///
/// let device = Machine::new().attach_mmio(Echo);
/// assert!(!device.step());
/// ```
pub trait Device: Any + Send {
    /// The device type.
    fn device_type(&self) -> DeviceType;

    /// The device-specific features that it offers.
    fn features(&self) -> Features {
        Features::empty()
    }

    /// The number of queues: at most 64.
    fn queue_count(&self) -> u16 {
        1
    }

    /// Whether the order and grouping of this queue's completions carry meaning, so that no
    /// personality may change them.
    fn is_stream(&self, _queue: QueueIndex) -> bool {
        false
    }

    /// Its configuration space, in `order`. The driver is notified when this changes.
    fn config(&self, _order: ByteOrder) -> Vec<u8> {
        Vec::new()
    }

    /// Whether [`config`](Self::config) would return `bytes`. It is called after each
    /// [`Attached::with`](crate::Attached::with), so override it to avoid an allocation there.
    fn config_equals(&self, bytes: &[u8], order: ByteOrder) -> bool {
        self.config(order) == bytes
    }

    /// The rules that the driver's configuration accesses are checked against. It is called once.
    fn config_rules(&self) -> ConfigRules {
        ConfigRules::default()
    }

    /// The driver read `len` bytes of the configuration space at `offset`. A violation is recorded, and
    /// does not stop the device.
    fn check_config_read(&mut self, _offset: usize, _len: usize) -> Result<(), Violation> {
        Ok(())
    }

    /// The driver wrote `bytes`, which are in `order`, to the configuration space.
    fn write_config(&mut self, _offset: usize, _bytes: &[u8], _order: ByteOrder) {}

    /// Called if the device has its own thread. `waker` schedules a call of [`serve`](Self::serve), for
    /// events from outside the queues.
    fn attach(&mut self, _waker: Waker) {}

    /// A violation for each response that the driver owes to a message that it has received. These are
    /// reported for as long as they are returned, and are recorded if the driver resets the device.
    fn list_overdue_responses(&self) -> Vec<Violation> {
        Vec::new()
    }

    /// The driver reset the device.
    fn reset(&mut self) {}

    /// Does a bounded amount of work. It is called after a kick, and again for as long as it
    /// completes chains. A violation stops the device until it is reset.
    fn serve(&mut self, queues: &mut Queues<'_>) -> Result<(), Violation>;
}
