//! Printing with no queue.

use core::fmt;

use crate::device::Device;
use crate::wire::Width;
use crate::wire::console::{Config, EMERG_WRITE};
use crate::{DeviceType, Error, Features, Transport, field};

/// Prints through a register, a byte at a time. It takes no lock, needs no memory and never waits,
/// so it works before the device is set up, after its rings are broken, and in a panic handler.
///
/// ```
/// use core::fmt::Write;
/// use virtq::console::{Console, Emergency};
/// use virtq_emu::{ConsoleDevice, Machine};
///
/// let machine = Machine::new();
/// let device = machine.attach_mmio(ConsoleDevice::new());
/// let transport = device.transport();
/// write!(Emergency::new(&transport)?, "booting; ")?;
///
/// let console = Console::new(transport, machine.platform())?;
/// // A kernel keeps this where its panic handler can reach it.
/// let handle = console.device().clone();
/// write!(Emergency::of(&handle)?, "panic at line {}", 7)?;
/// assert_eq!(device.with(ConsoleDevice::take_emergency), b"booting; panic at line 7");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct Emergency<'a>(&'a dyn Transport);

impl<'a> Emergency<'a> {
    /// For a device that has no driver yet. It must offer [`EMERG_WRITE`].
    pub fn new(transport: &'a impl Transport) -> Result<Self, Error> {
        Self::from_parts(transport, transport.offered_features())
    }

    /// For a device that has, or has had, a driver.
    pub fn of(device: &'a Device) -> Result<Self, Error> {
        Self::from_parts(device.transport(), device.features())
    }

    fn from_parts(transport: &'a dyn Transport, features: Features) -> Result<Self, Error> {
        match transport.device_type() {
            DeviceType::CONSOLE if features.contains(EMERG_WRITE) => Ok(Self(transport)),
            DeviceType::CONSOLE => Err(Error::missing_features(DeviceType::CONSOLE, EMERG_WRITE)),
            found => Err(Error::WrongDevice { expected: DeviceType::CONSOLE, found }),
        }
    }

    /// Prints `data`. QEMU skips a NUL, and for a big-endian guest on legacy PCI it adds one after
    /// each byte.
    pub fn write(&self, data: &[u8]) -> Result<(), Error> {
        let offset = field!(Config, emerg_wr).offset();
        // A legacy device uses the guest's byte order, but QEMU reads `emerg_wr` as little-endian.
        // With the byte at both ends of the word, it is the low one in either order.
        let is_mirrored = cfg!(target_endian = "big") && self.0.is_legacy();
        data.iter().try_for_each(|&byte| {
            let word = u32::from_le_bytes([byte, 0, 0, if is_mirrored { byte } else { 0 }]);
            self.0.write_config(offset, Width::Word, word).ok_or(Error::ConfigTooShort(offset))
        })
    }
}

impl fmt::Write for Emergency<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write(text.as_bytes()).or(Err(fmt::Error))
    }
}

impl fmt::Debug for Emergency<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Emergency").finish_non_exhaustive()
    }
}
