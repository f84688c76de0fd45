//! The quirks and faults that a device can have, and a selection of them.

use std::fmt;

use strum::{Display, EnumMessage, EnumString, VariantArray};

/// A string that is not the name of a [`Quirk`] or [`Fault`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not one of {valid_names}")]
pub struct UnknownName {
    name: String,
    valid_names: String,
}

impl UnknownName {
    fn new<T: VariantArray + fmt::Display>(name: &str) -> Self {
        let valid_names: Vec<_> = T::VARIANTS.iter().map(T::to_string).collect();
        Self { name: name.to_owned(), valid_names: valid_names.join(", ") }
    }
}

/// A behavior that the standard permits, and that few devices have.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumMessage, EnumString, VariantArray,
)]
#[strum(serialize_all = "kebab-case", parse_err_ty = UnknownName, parse_err_fn = UnknownName::new::<Quirk>)]
#[non_exhaustive]
pub enum Quirk {
    /// Completes requests out of order, so `IN_ORDER` is not offered by default.
    Reorder,
    /// Delays completions by a short, random interval.
    Late,
    /// Sends completions in groups of any size.
    Batch,
    /// Raises interrupts with no completion, even while they are suppressed.
    SpuriousInterrupts,
    /// Reports a device or queue reset as complete only after several reads.
    SlowReset,
    /// Allows queues of at most 4, 8 or 16 entries.
    TinyQueues,
    /// Signals configuration changes at any time, and increments the generation between reads. A read of a 64-bit field that spans an increment is torn.
    ConfigChanges,
}

/// A behavior that no working device has. After a fault in a used id or index, the device stops
/// accessing the queue, and sets `NEEDS_RESET` a little later in case the driver did not detect it.
///
/// ```
/// use virtq_emu::faults::Fault;
///
/// assert_eq!("id-out-of-range".parse(), Ok(Fault::IdOutOfRange));
/// ```
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumMessage, EnumString, VariantArray,
)]
#[strum(serialize_all = "kebab-case", parse_err_ty = UnknownName, parse_err_fn = UnknownName::new::<Fault>)]
#[non_exhaustive]
pub enum Fault {
    /// Completes an id past the end of the queue.
    IdOutOfRange,
    /// Completes an idle slot, or the middle of a chain.
    IdNotInFlight,
    /// Completes one request twice.
    DoubleCompletion,
    /// Moves the used index past all that is in flight. A packed ring gets an id out of range.
    IndexJump,
    /// Moves the used index backwards. A packed ring gets an id out of range.
    IndexBack,
    /// Reports a used length that is too large, by 1 or by gigabytes.
    LengthTooLong,
    /// Reports a used length of 0.
    LengthZero,
    /// Overwrites a request's descriptors and indirect table, and then completes it.
    Scribble,
    /// Overwrites a request's reply and status with garbage.
    GarbageReply,
    /// Sets `NEEDS_RESET` with a request in flight.
    GiveUp,
    /// Consumes a request and never completes it. Only a timeout ends the wait.
    Silence,
    /// Leaves `FEATURES_OK` clear. A legacy device has no queues instead.
    RefuseFeatures,
    /// Reports a maximum size of 0 for each queue.
    NoQueues,
    /// Has a configuration of all ones.
    GarbageConfig,
    /// Changes its configuration at every read.
    UnstableConfig,
    /// Never reports a reset as complete, so the driver must not free what the device held.
    EndlessReset,
}

/// Makes each variant of `$kind` one bit of the field `$mask` of a [`Personality`].
macro_rules! impl_personality_member {
    ($kind:ident, $mask:ident) => {
        impl $kind {
            /// Every variant.
            pub const ALL: &[Self] = Self::VARIANTS;

            /// What the device does, in a sentence.
            pub fn summary(self) -> &'static str {
                self.get_documentation().unwrap_or_default()
            }

            pub(crate) fn is_in(self, personality: &Personality) -> bool {
                personality.$mask & 1 << self as u32 != 0
            }
        }

        impl From<$kind> for Personality {
            fn from(member: $kind) -> Self {
                Self { $mask: 1 << member as u32, ..Self::default() }
            }
        }
    };
}

impl_personality_member!(Quirk, quirks);
impl_personality_member!(Fault, faults);

/// How a device behaves. The default has no quirk and no fault.
///
/// ```
/// use virtq_emu::Personality;
/// use virtq_emu::faults::{Fault, Quirk};
///
/// let awkward = Personality::awkward(7).without(Quirk::TinyQueues);
/// let faulty = awkward.with(Fault::DoubleCompletion).after(100);
/// assert_ne!(faulty, Personality::hostile(7));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Personality {
    pub(super) seed: u64,
    pub(super) quirks: u32,
    pub(super) faults: u32,
    pub(super) after: Option<u64>,
}

impl Personality {
    /// Has every [`Quirk`].
    pub fn awkward(seed: u64) -> Self {
        Quirk::ALL.iter().fold(Self::default().seed(seed), |all, &quirk| all.with(quirk))
    }

    /// Selects a random [`Fault`] at each reset, and another after each one that leaves the queue usable.
    pub fn hostile(seed: u64) -> Self {
        Fault::ALL.iter().fold(Self::default().seed(seed), |all, &fault| all.with(fault))
    }

    /// Adds a [`Quirk`], a [`Fault`], or all those of another personality.
    pub fn with(mut self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.quirks |= other.quirks;
        self.faults |= other.faults;
        self
    }

    /// Removes a [`Quirk`], a [`Fault`], or all those of another personality.
    pub fn without(mut self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.quirks &= !other.quirks;
        self.faults &= !other.faults;
        self
    }

    /// Whether it has no quirk and no fault.
    pub(crate) fn is_plain(&self) -> bool {
        self.quirks | self.faults == 0
    }

    /// Sets the seed of every random choice.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Serves `requests` requests correctly before each fault that affects a request. By default a
    /// single fault is injected at once, and one of several within 16 requests.
    pub fn after(mut self, requests: u64) -> Self {
        self.after = Some(requests);
        self
    }
}
