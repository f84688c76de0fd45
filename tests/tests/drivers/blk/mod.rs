//! The block driver and the block device.

mod direct_dma;
mod features;
mod requests;

use virtq_emu::{Attached, BlkDevice};

/// The contents of an in-memory disk.
fn read_image(device: &Attached<BlkDevice>) -> Vec<u8> {
    device.with(|disk| disk.memory().unwrap().to_vec())
}
