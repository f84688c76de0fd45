//! A validated chain, as two byte streams that hide the descriptor boundaries.

mod reframe;
mod request;
mod stream;

pub use request::Chain;
pub use stream::{Reader, Writer};

pub(crate) use reframe::DeferredWrite;
pub(super) use request::Extent;
pub(super) use stream::Segment;
