//! The changes that turn a valid ring into a malformed one. They are data, and they compose.

#[cfg(feature = "case-file")]
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// A change to one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case", deny_unknown_fields))]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Mutation {
    /// Changes the descriptor of a buffer.
    Descriptor {
        /// The buffer's index in the request. Appended buffers follow the request's own.
        index: u16,
        /// The change.
        edit: Edit,
    },
    /// Changes the ring descriptor that points to the indirect table.
    Table(Edit),
    /// Overwrites a little-endian field of a buffer, as far as it lies within the buffer.
    Data {
        /// The buffer's index in the request.
        index: u16,
        /// The field's offset in the buffer.
        offset: u16,
        /// The field's length, from 1 to 8 bytes.
        len: u8,
        /// The new value.
        value: u64,
    },
    /// Appends descriptors, which all describe one buffer.
    Append {
        /// The number of descriptors.
        count: u16,
        /// The buffer's length.
        len: u32,
        /// Whether the device writes the buffer.
        is_writable: bool,
    },
    /// Makes the chain available twice, with one id.
    PublishTwice,
    /// Publishes a head that is this many entries past the last of a split ring's table, plus one.
    HeadOutOfRange(u16),
    /// Adds to the available index of a split ring.
    AvailableIndex(i16),
}

impl Mutation {
    /// The mutation without its numbers, such as `table:len`.
    pub(super) fn describe_kind(self) -> String {
        let name: &str = self.into();
        let (Self::Descriptor { edit, .. } | Self::Table(edit)) = self else { return name.into() };
        let detail: &str = match edit {
            Edit::Address(address) => address.into(),
            Edit::Toggle(flag) => flag.into(),
            _ => edit.into(),
        };
        format!("{name}:{detail}")
    }
}

/// A change to one field of a descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case"))]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Edit {
    /// Sets the address.
    Address(Address),
    /// Sets the length.
    Len(u32),
    /// Inverts a flag.
    Toggle(Flag),
    /// Links a split descriptor to that of the buffer with this index in the request.
    LinkTo(u16),
    /// Links a split descriptor to an index that exceeds the first invalid one by this much.
    LinkOutOfRange(u16),
    /// Sets the buffer id of a packed descriptor.
    Id(u16),
}

/// An address, in terms that hold for any region of guest memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case"))]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Address {
    /// The current address with bit 63 set, which a device that truncates addresses accepts.
    Unmapped,
    /// 16 bytes below 2^64.
    Overflow,
    /// This many bytes before the end of guest memory.
    BeforeEnd(u16),
    /// An offset in one of the ring's areas.
    InArea(Area, u16),
    /// The current address plus this many bytes.
    Shifted(i16),
}

/// A descriptor flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case"))]
#[strum(serialize_all = "kebab-case")]
#[repr(u16)]
pub enum Flag {
    /// `VIRTQ_DESC_F_NEXT`.
    Next = 1,
    /// `VIRTQ_DESC_F_WRITE`.
    Write = 1 << 1,
    /// `VIRTQ_DESC_F_INDIRECT`.
    Indirect = 1 << 2,
    /// Bit 3, which has no meaning.
    Reserved = 1 << 3,
    /// `VIRTQ_DESC_F_AVAIL`.
    Avail = 1 << 7,
    /// `VIRTQ_DESC_F_USED`.
    Used = 1 << 15,
}

/// One of a ring's three areas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case"))]
pub enum Area {
    /// The descriptor table or ring.
    Descriptors,
    /// The available ring, or the driver's event suppression word.
    Driver,
    /// The used ring, or the device's event suppression word.
    Device,
}

/// A change to the address of an area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "case-file", derive(Serialize, Deserialize))]
#[cfg_attr(feature = "case-file", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum AreaMutation {
    /// Gives the area half of its required alignment.
    Misaligned(Area),
    /// Moves the area to the end of guest memory, so that it is just outside.
    PastEnd(Area),
    /// Moves the area to address 2^63.
    Unmapped(Area),
    /// Moves the device area to the descriptor with this index, modulo the queue size.
    DeviceOverDescriptor(u16),
}
