//! Whether the driver has processed a message that requires a response.
//!
//! A device cannot see the driver read its used ring. It can see the driver make the message's buffer
//! available again, which a driver does once it has read the message.

/// A queue's chain counts since it was enabled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChainCounts {
    pub(crate) available: u64,
    /// Those that are available and not yet served.
    pub(crate) pending: u64,
    /// The largest value of `pending`, which is the number of the driver's receive buffers.
    pub(crate) max_pending: u64,
    pub(crate) has_held_completions: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Receipt {
    /// The message is in a buffer, whose used entry may not be written yet.
    #[default]
    Written,
    /// The driver can read it. It has done so once this many chains have been made available.
    Published { available_count: u64 },
    /// The driver has replenished its buffer.
    Replenished,
}

impl Receipt {
    /// Advances with the `counts` of the message's queue, which an unchecked queue does not have.
    pub(crate) fn update(&mut self, counts: Option<ChainCounts>) {
        let Some(counts) = counts else { return };
        match *self {
            Self::Written if !counts.has_held_completions => {
                let available_count = counts.available - counts.pending + counts.max_pending;
                *self = Self::Published { available_count };
            }
            Self::Published { available_count } if counts.available >= available_count => {
                *self = Self::Replenished;
            }
            _ => {}
        }
    }
}
