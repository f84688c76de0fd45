//! Declaring structs that cross the DMA boundary.

use core::fmt;
use core::marker::PhantomData;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A type with a fixed layout and byte order: a byte, an endian type, an array of those, or a
/// struct from [`wire_struct!`](crate::wire_struct).
///
/// A [`Query`](crate::queue::Query) sends one and reads one back. For `as_bytes` and
/// `read_from_prefix`, use `virtq::zerocopy::{FromBytes, IntoBytes}`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no fixed byte order, so it cannot cross the DMA boundary",
    note = "use `u8`, `Le16`, `Le32`, `Le64`, an array of those, or another wire struct"
)]
pub trait Wire: FromBytes + IntoBytes + Immutable + Copy + 'static {
    /// The layout, as data.
    #[doc(hidden)]
    const LAYOUT: TypeLayout;

    /// Reverses the bytes of each integer inside. [`ByteOrder::convert`](super::ByteOrder::convert)
    /// decides when to call it.
    fn swap_bytes(self) -> Self;
}

/// The layout of a [`Wire`] type.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum TypeLayout {
    /// A little-endian integer of this many bytes.
    Integer(usize),
    /// An element's layout, and the element count.
    Array(&'static TypeLayout, usize),
    /// A struct with no padding.
    Struct {
        /// The path of the module that declares it.
        module: &'static str,
        /// The type's name.
        name: &'static str,
        /// Its size in bytes.
        size: usize,
        /// Its alignment in bytes.
        align: usize,
        /// Its fields, in order.
        fields: &'static [FieldLayout],
    },
}

impl TypeLayout {
    /// The size in bytes.
    pub const fn size(&self) -> usize {
        match *self {
            Self::Integer(size) | Self::Struct { size, .. } => size,
            Self::Array(element, count) => element.size() * count,
        }
    }
}

/// The type's name as the standard would write it: `u8`, `le32`, `le16[4]` or `split::Descriptor`.
impl fmt::Display for TypeLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(1) => f.write_str("u8"),
            Self::Integer(bytes) => write!(f, "le{}", 8 * bytes),
            Self::Array(element, count) => write!(f, "{element}[{count}]"),
            Self::Struct { module, name, .. } => {
                write!(f, "{}::{name}", module.trim_start_matches("virtq::wire::"))
            }
        }
    }
}

/// One field of a [`TypeLayout::Struct`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct FieldLayout {
    /// The field's name.
    pub name: &'static str,
    /// The offset in bytes from the start of the struct.
    pub offset: usize,
    /// The field's own layout.
    pub layout: TypeLayout,
    /// If it is a flag word, the name and mask of each part.
    pub bits: &'static [(&'static str, u64)],
}

impl Wire for u8 {
    const LAYOUT: TypeLayout = TypeLayout::Integer(1);

    #[inline(always)]
    fn swap_bytes(self) -> Self {
        self
    }
}

impl<T: Wire, const N: usize> Wire for [T; N] {
    const LAYOUT: TypeLayout = TypeLayout::Array(&T::LAYOUT, N);

    #[inline(always)]
    fn swap_bytes(self) -> Self {
        self.map(T::swap_bytes)
    }
}

/// The offset of a `T` in a device's configuration or a block of registers. Create one with
/// [`field!`](crate::field).
#[derive(Clone, Copy, Debug)]
pub struct Field<T> {
    offset: usize,
    marker: PhantomData<T>,
}

impl<T: Wire> Field<T> {
    /// The field that starts `offset` bytes in.
    pub const fn new(offset: usize) -> Self {
        Self { offset, marker: PhantomData }
    }

    #[doc(hidden)]
    pub const fn typed<S>(offset: usize, _: fn(S) -> T) -> Self {
        Self::new(offset)
    }

    /// The offset in bytes from the start of the struct.
    pub const fn offset(self) -> usize {
        self.offset
    }
}

/// Names a field of a wire struct, with its type and offset.
///
/// ```
/// use virtq::wire::{Field, Le32, blk};
///
/// let field: Field<Le32> = virtq::field!(blk::Config, blk_size);
/// assert_eq!(field.offset(), 20);
/// ```
#[macro_export]
macro_rules! field {
    ($parent:ty, $name:ident) => {
        $crate::wire::Field::typed(::core::mem::offset_of!($parent, $name), |parent: $parent| {
            parent.$name
        })
    };
}

/// Declares a [`Wire`] struct. A wrong size, alignment or offset, any padding, and a native integer
/// in a field are all compile errors. A flag word may name its parts, in braces after its type.
///
/// ```
/// use virtq::wire::{Le32, Le64};
///
/// virtq::wire_struct! {
///     /// A request to read a clock.
///     #[repr(C, align(8))]
///     pub struct Query: size 16, align 8 {
///         /// The clock id.
///         0 => clock: Le32,
///         /// Options for the read.
///         4 => flags: u8 { COARSE = 1, UNIT = 0b110 },
///         /// Zero.
///         5 => reserved: [u8; 3],
///         /// Echoed in the reply.
///         8 => cookie: Le64,
///     }
/// }
///
/// assert_eq!(Query::default().cookie.get(), 0);
/// ```
#[macro_export]
macro_rules! wire_struct {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident: size $size:literal, align $align:literal {
            $(
                $(#[$field_attribute:meta])*
                $offset:literal => $field:ident: $kind:ty $({ $($part:ident = $mask:expr),+ $(,)? })?,
            )+
        }
    )+) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive($crate::zerocopy::FromBytes, $crate::zerocopy::IntoBytes)]
        #[derive($crate::zerocopy::Immutable)]
        #[zerocopy(crate = "virtq::zerocopy")]
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* pub $field: $kind,)+
        }

        const _: () = {
            ::core::assert!(::core::mem::size_of::<$name>() == $size, "the size is not as stated");
            ::core::assert!(
                ::core::mem::align_of::<$name>() == $align,
                "the alignment is not as stated",
            );
            $(::core::assert!(
                ::core::mem::offset_of!($name, $field) == $offset,
                ::core::concat!("the offset of `", ::core::stringify!($field), "` is not as stated"),
            );)+
        };

        impl ::core::default::Default for $name {
            #[inline]
            fn default() -> Self {
                $crate::zerocopy::FromZeros::new_zeroed()
            }
        }

        impl $crate::wire::Wire for $name {
            const LAYOUT: $crate::wire::TypeLayout = $crate::wire::TypeLayout::Struct {
                module: ::core::module_path!(),
                name: ::core::stringify!($name),
                size: $size,
                align: $align,
                fields: &[$($crate::wire::FieldLayout {
                    name: ::core::stringify!($field),
                    offset: $offset,
                    layout: <$kind as $crate::wire::Wire>::LAYOUT,
                    bits: &[$($((::core::stringify!($part), $mask as u64)),+)?],
                }),+],
            };

            #[inline(always)]
            fn swap_bytes(self) -> Self {
                Self { $($field: <$kind as $crate::wire::Wire>::swap_bytes(self.$field)),+ }
            }
        }
    )+};
}
