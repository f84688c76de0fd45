//! Whole messages of a protocol that the kernel implements, such as 9P or FUSE, and their replies.

mod buffers;
mod protocol;
mod queue;
mod slices;

pub use buffers::{Completion, Message, Transaction, Transfer};
pub use protocol::Protocol;
pub use queue::MessageQueue;
