//! Declaring a set of numeric codes that is open to values with no name.

macro_rules! codes {
    ($integer:ty, $note:literal; $($(#[$doc:meta])* $kind:ident { $($name:ident = $code:literal)+ })+) => {$(
        $(#[$doc])*
        ///
        #[doc = $note]
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $kind(pub $integer);

        impl $kind {
            $(
                #[doc = concat!("Code ", stringify!($code), ".")]
                pub const $name: Self = Self($code);
            )+

            /// The name of its constant, if it has one.
            pub fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)+
                    _ => None,
                }
            }
        }

        impl From<$integer> for $kind {
            fn from(code: $integer) -> Self {
                Self(code)
            }
        }

        impl From<$kind> for $integer {
            fn from(code: $kind) -> Self {
                code.0
            }
        }

        impl core::fmt::Debug for $kind {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => f.debug_tuple(stringify!($kind)).field(&self.0).finish(),
                }
            }
        }
    )+};
}

pub(super) use codes;
