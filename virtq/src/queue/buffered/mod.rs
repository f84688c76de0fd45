//! Receive and transmit queues that own and recycle their buffers.

mod pool;
mod receiver;
mod transmitter;

pub use pool::{BufferGuard, BufferPoolConfig};
pub use receiver::Receiver;
pub use transmitter::Transmitter;

pub(crate) use pool::div_ceil;
