//! Reading and writing a device's configuration (§2.5).

use super::state::Device;
use crate::Error;
use crate::wire::{Field, TypeLayout, Width, Wire};

/// The most times that a read is repeated while the configuration changes.
const MAX_ATTEMPTS: u32 = 1000;

/// A device's configuration, inside [`Device::with_config`].
#[derive(Debug)]
pub struct Config<'a>(&'a Device);

/// The access that each part of a field takes.
const fn width_of(shape: &TypeLayout) -> Width {
    match shape {
        TypeLayout::Integer(bytes) => Width::for_field(*bytes),
        TypeLayout::Array(element, _) => width_of(element),
        TypeLayout::Struct { .. } => {
            panic!("access a struct in the configuration one field at a time")
        }
    }
}

impl Config<'_> {
    /// Reads a field: an integer, or an array of them.
    pub fn get<T: Wire>(&self, field: Field<T>) -> Result<T, Error> {
        let mut value = T::new_zeroed();
        self.read(field.offset(), const { width_of(&T::LAYOUT) }, value.as_mut_bytes())?;
        Ok(self.0.byte_order().convert(value))
    }

    /// Fills `bytes` from `first` on, for an array whose length the device gives.
    pub fn get_bytes(&self, first: Field<u8>, bytes: &mut [u8]) -> Result<(), Error> {
        self.read(first.offset(), Width::for_field(1), bytes)
    }

    /// Writes a field: an integer, or an array of them.
    pub fn set<T: Wire>(&self, field: Field<T>, value: T) -> Result<(), Error> {
        let width = const { width_of(&T::LAYOUT) };
        let value = self.0.byte_order().convert(value);
        let mut offset = field.offset();
        for part in value.as_bytes().chunks(width.bytes()) {
            let word = part.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
            let written = self.0.0.transport.write_config(offset, width, word);
            written.ok_or(Error::ConfigTooShort(offset))?;
            offset += width.bytes();
        }
        Ok(())
    }

    fn read(&self, mut offset: usize, width: Width, bytes: &mut [u8]) -> Result<(), Error> {
        let mut word = 0;
        for (index, byte) in bytes.iter_mut().enumerate() {
            if index & (width.bytes() - 1) == 0 {
                word = self
                    .0
                    .0
                    .transport
                    .read_config(offset, width)
                    .ok_or(Error::ConfigTooShort(offset))?;
                offset += width.bytes();
            }
            *byte = word as u8;
            word >>= 8;
        }
        Ok(())
    }
}

impl Device {
    /// Runs `read` until it sees one version of the configuration from start to end, so that no
    /// value is torn, and no error comes of one that was. It can run many times, and a device may
    /// count a write as a new version, so writes belong in [`Device::write_config`].
    ///
    /// ```
    /// use virtq::{field, wire::blk};
    /// # let machine = virtq_emu::Machine::new();
    /// # let emulated = machine.attach_mmio(virtq_emu::BlkDevice::in_memory(1 << 20));
    /// # let disk = virtq::Blk::new(emulated.transport(), machine.platform())?;
    /// # let device = disk.device();
    ///
    /// let sectors = device.with_config(|config| config.get(field!(blk::Config, capacity)))?;
    /// assert_eq!(sectors.get(), 2048);
    /// # Ok::<(), virtq::Error>(())
    /// ```
    ///
    /// The device is locked meanwhile, so `read` must use only the [`Config`] that it is given.
    pub fn with_config<T: PartialEq>(
        &self,
        mut read: impl FnMut(&Config<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _control = self.lock();
        let transport = &*self.0.transport;
        // A legacy device has no generation, so two readings must agree instead.
        let generation = || (!transport.is_legacy()).then(|| transport.config_generation());
        let mut previous = None;
        for _ in 0..MAX_ATTEMPTS {
            let before = generation();
            let outcome = read(&Config(self));
            // Any two errors agree, which saves the code to compare them.
            let agrees = || previous.as_ref().map(Option::as_ref) == Some(outcome.as_ref().ok());
            if before == generation() && (before.is_some() || agrees()) {
                return outcome;
            }
            previous = Some(outcome.ok());
        }
        Err(Error::ConfigUnstable)
    }

    /// Reads one field of up to 32 bits, which takes one access and so needs no retry.
    pub fn read_config<T: Wire>(&self, field: Field<T>) -> Result<T, Error> {
        const { assert!(matches!(T::LAYOUT, TypeLayout::Integer(..=4)), "use `with_config`") };
        let _control = self.lock();
        Config(self).get(field)
    }

    /// Writes one field of the configuration, once.
    pub fn write_config<T: Wire>(&self, field: Field<T>, value: T) -> Result<(), Error> {
        let _control = self.lock();
        Config(self).set(field, value)
    }
}
