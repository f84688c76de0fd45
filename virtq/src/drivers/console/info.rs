//! How ports are described and selected.

use crate::drivers::name::Name;
use crate::wire::Le16;
use crate::wire::console::{PortId, Size};

/// A port's state, as the device last reported it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its name, if it has one of up to [`PortName::MAX`] bytes.
    pub name: Option<PortName>,
    /// Whether it is a text console. The driver's end of one is always open.
    pub is_console: bool,
    /// Whether the host's end is open. A device may discard what is written while it is not.
    pub host_open: bool,
    /// Its size, if the device has sent one.
    pub size: Option<Size>,
}

/// The name that the host gives a port.
pub type PortName = Name<126>;

/// Which port to open. A [`PortId`] and a `&str` both convert to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector<'a> {
    /// The port with this id.
    Id(PortId),
    /// The first port with this name.
    Name(&'a str),
}

impl From<PortId> for Selector<'_> {
    fn from(id: PortId) -> Self {
        Self::Id(id)
    }
}

impl<'a> From<&'a str> for Selector<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

impl Size {
    /// A device reports an unknown size as zeroes.
    pub(super) fn from_wire(cols: Le16, rows: Le16) -> Option<Self> {
        (cols.get() != 0 && rows.get() != 0)
            .then_some(Self { columns: cols.get(), rows: rows.get() })
    }
}
