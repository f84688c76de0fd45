//! A failed command.

use virtq::wire::gpu::Header;

use crate::rules::Violation;

/// The type of an error response, and the violation that caused it, if any.
pub(super) struct CommandError {
    pub(super) code: u32,
    pub(super) violation: Option<Violation>,
}

impl CommandError {
    pub(super) const OUT_OF_MEMORY: Self =
        Self { code: Header::ERR_OUT_OF_MEMORY, violation: None };

    pub(super) fn new(code: u32, violation: Violation) -> Self {
        Self { code, violation: Some(violation) }
    }
}

/// A violation that has no response type of its own.
impl From<Violation> for CommandError {
    fn from(violation: Violation) -> Self {
        Self::new(Header::ERR_UNSPEC, violation)
    }
}
