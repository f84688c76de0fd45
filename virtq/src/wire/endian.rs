//! Integers whose byte order is part of their type.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Features, TypeLayout, Wire};

macro_rules! little_endian {
    ($name:ident, $native:ty, $alias:literal) => {
        #[doc = concat!("A little-endian `", stringify!($native), "`, with that type's alignment.")]
        ///
        /// It has no arithmetic and no implicit conversion, so a forgotten swap does not compile.
        ///
        /// ```
        /// # use zerocopy::IntoBytes;
        #[doc = concat!("let word = virtq::wire::", stringify!($name), "::new(0x0102);")]
        /// assert_eq!(word.as_bytes()[..2], [2, 1]);
        /// assert_eq!(word.get(), 0x0102);
        /// ```
        #[doc(alias = $alias)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
        #[repr(transparent)]
        pub struct $name($native);

        impl $name {
            /// Stores `value` with its low byte first.
            #[inline(always)]
            pub const fn new(value: $native) -> Self {
                Self(value.to_le())
            }

            /// The value, in the CPU's byte order.
            #[inline(always)]
            pub const fn get(self) -> $native {
                <$native>::from_le(self.0)
            }
        }

        impl Wire for $name {
            const LAYOUT: TypeLayout = TypeLayout::Integer(size_of::<Self>());

            #[inline(always)]
            fn swap_bytes(self) -> Self {
                Self(self.0.swap_bytes())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.get().fmt(f)
            }
        }
    };
}

little_endian!(Le16, u16, "le16");
little_endian!(Le32, u32, "le32");
little_endian!(Le64, u64, "le64");

/// The byte order of a device's rings, configuration and messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    /// Every modern device.
    Little,
    /// Legacy devices use the guest CPU's byte order.
    Guest,
}

impl ByteOrder {
    /// The byte order that the negotiated `features` imply.
    #[inline]
    pub const fn from_features(features: Features) -> Self {
        if features.contains(Features::VERSION_1) { Self::Little } else { Self::Guest }
    }

    /// Converts a value on its way to or from the device. It compiles to nothing on a
    /// little-endian guest.
    #[inline(always)]
    pub fn convert<T: Wire>(self, value: T) -> T {
        if cfg!(target_endian = "big") && self == Self::Guest { value.swap_bytes() } else { value }
    }
}
