//! Queries of the configuration space: names, ids and capabilities.

use core::fmt;
use core::marker::PhantomData;

use super::driver::Input;
use crate::drivers::Name;
use crate::wire::input::{
    AbsInfo, AbsoluteAxis, AxisInfo, Config, DevIds, EventKind, Ids, Key, Led, Property,
    RelativeAxis,
};
use crate::wire::{Field, Le16, Le32, Wire};
use crate::{Error, device, field};

/// The maximum length of a query's data.
const MAX_DATA_LEN: usize = 128;
const SIZE: Field<u8> = field!(Config, size);
const DATA_OFFSET: usize = field!(Config, u).offset();

/// A device's name or serial number.
pub type InputName = Name<MAX_DATA_LEN>;

/// The keys, axes, LEDs or properties that a device has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Codes<C> {
    bitmap: [u8; MAX_DATA_LEN],
    kind: PhantomData<C>,
}

/// Each of these queries the device, which takes a register read for each byte of data. An invalid
/// `size` is [`Error::BadConfig`].
impl Input {
    /// The device's name, which is empty if it has none.
    pub fn name(&mut self) -> Result<InputName, Error> {
        self.read_name(Config::ID_NAME)
    }

    /// The device's serial number, which is empty if it has none.
    pub fn serial(&mut self) -> Result<InputName, Error> {
        self.read_name(Config::ID_SERIAL)
    }

    /// The device's vendor and product ids, if it reports them.
    pub fn ids(&mut self) -> Result<Option<Ids>, Error> {
        let ids = self.read_integers::<[Le16; 4]>(Config::ID_DEVIDS, 0)?;
        Ok(ids.map(|[bustype, vendor, product, version]| {
            DevIds { bustype, vendor, product, version }.into()
        }))
    }

    /// The device's properties.
    pub fn properties(&mut self) -> Result<Codes<Property>, Error> {
        Ok(Codes::new(self.read_bytes(Config::PROP_BITS, 0)?))
    }

    /// The device's keys and buttons.
    pub fn keys(&mut self) -> Result<Codes<Key>, Error> {
        Ok(Codes::new(self.read_bytes(Config::EV_BITS, EventKind::EV_KEY.0)?))
    }

    /// The axes along which the device reports movements.
    pub fn relative_axes(&mut self) -> Result<Codes<RelativeAxis>, Error> {
        Ok(Codes::new(self.read_bytes(Config::EV_BITS, EventKind::EV_REL.0)?))
    }

    /// The axes along which the device reports positions.
    pub fn absolute_axes(&mut self) -> Result<Codes<AbsoluteAxis>, Error> {
        Ok(Codes::new(self.read_bytes(Config::EV_BITS, EventKind::EV_ABS.0)?))
    }

    /// The device's LEDs.
    pub fn leds(&mut self) -> Result<Codes<Led>, Error> {
        Ok(Codes::new(self.read_bytes(Config::EV_BITS, EventKind::EV_LED.0)?))
    }

    /// The codes of any kind of event, or `None` if the device lacks that kind. A kind may have no
    /// codes: that is how a keyboard with `EV_REP` asks for its keys to be repeated.
    pub fn codes(&mut self, kind: EventKind) -> Result<Option<Codes<u16>>, Error> {
        Ok(self.read_bytes(Config::EV_BITS, kind.0)?.map(|bitmap| Codes::new(Some(bitmap))))
    }

    /// The range of an absolute axis, if the device has that axis.
    pub fn axis(&mut self, axis: AbsoluteAxis) -> Result<Option<AxisInfo>, Error> {
        let info = self.read_integers::<[Le32; 5]>(Config::ABS_INFO, axis.0)?;
        Ok(info.map(|[min, max, fuzz, flat, res]| AbsInfo { min, max, fuzz, flat, res }.into()))
    }

    fn read_name(&mut self, select: u8) -> Result<InputName, Error> {
        let bytes = self.read_bytes(select, 0)?.unwrap_or([0; MAX_DATA_LEN]);
        // Some devices count a NUL, or all of their padding.
        let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
        InputName::parse(text).ok_or(Error::NameTooLong { max_len: MAX_DATA_LEN })
    }

    fn read_bytes(&mut self, select: u8, subsel: u16) -> Result<Option<[u8; MAX_DATA_LEN]>, Error> {
        self.query(select, subsel, 1, |config, size| {
            let mut bytes = [0; MAX_DATA_LEN];
            config.get_bytes(Field::new(DATA_OFFSET), &mut bytes[..size]).map(|()| bytes)
        })
    }

    fn read_integers<T: Wire + PartialEq>(
        &mut self,
        select: u8,
        subsel: u16,
    ) -> Result<Option<T>, Error> {
        let read = |config: &device::Config<'_>, _| config.get(Field::<T>::new(DATA_OFFSET));
        let numbers = self.query(select, subsel, size_of::<T>(), read)?;
        // This undoes the swap for a legacy transport, since the data is little-endian there too.
        Ok(numbers.map(|numbers| self.device().byte_order().convert(numbers)))
    }

    /// Selects a query, and calls `read` with its size, which must be 0 or at least `min_size`.
    fn query<T: PartialEq>(
        &mut self,
        select: u8,
        subsel: u16,
        min_size: usize,
        read: impl Fn(&device::Config<'_>, usize) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Ok(subsel) = u8::try_from(subsel) else { return Ok(None) };
        // QEMU counts these writes as changes, so a read that repeated them would never see one generation.
        self.device().write_config(field!(Config, select), select)?;
        self.device().write_config(field!(Config, subsel), subsel)?;
        self.device().with_config(|config| match usize::from(config.get(SIZE)?) {
            0 => Ok(None),
            size if (min_size..=MAX_DATA_LEN).contains(&size) => read(config, size).map(Some),
            _ => Err(Error::BadConfig(SIZE.offset())),
        })
    }
}

impl<C: From<u16> + Into<u16>> Codes<C> {
    fn new(bitmap: Option<[u8; MAX_DATA_LEN]>) -> Self {
        Self { bitmap: bitmap.unwrap_or([0; MAX_DATA_LEN]), kind: PhantomData }
    }

    /// Whether the device supports `code`.
    pub fn contains(&self, code: C) -> bool {
        self.is_bit_set(code.into())
    }

    /// Whether the device supports no code.
    pub fn is_empty(&self) -> bool {
        self.bitmap == [0; MAX_DATA_LEN]
    }

    /// The codes, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = C> {
        (0..8 * MAX_DATA_LEN as u16).filter(|&code| self.is_bit_set(code)).map(C::from)
    }

    fn is_bit_set(&self, code: u16) -> bool {
        self.bitmap.get(usize::from(code / 8)).is_some_and(|byte| byte >> (code % 8) & 1 != 0)
    }
}

impl<C: From<u16> + Into<u16> + fmt::Debug> fmt::Debug for Codes<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
