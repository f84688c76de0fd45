//! The device sides, each used in its fastest way.

mod ours;
mod virtio_queue;

pub use self::ours::Ours;
pub use self::virtio_queue::VirtioQueue;
use crate::drivers::FILL;
use crate::work::DATA;

/// The maximum number of chains in one batch.
pub const BATCH: usize = 32;

static PAYLOAD: [u8; DATA + 1] = [FILL; DATA + 1];

pub trait Device: Send {
    /// Translates every buffer of a batch of chains, completes them, and decides whether to
    /// interrupt. Returns the number of chains.
    fn serve(&mut self) -> usize;

    /// The sum of the host address and the length of every buffer so far.
    fn checksum(&self) -> u64;
}
