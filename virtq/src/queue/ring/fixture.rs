//! A queue with no device, for unit tests of states that the public API does not reach in a test build.

use super::raw::RawQueue;
use crate::device::{Needs, Setup};
use crate::dma::{ErasedSlice, PlatformBox};
use crate::mem::AtomicAccess;
use crate::transport::ExternalTransport;
use crate::wire::{Features, QueueIndex, QueueSize};
use crate::{Options, Pool};

pub(super) const HEADER_STRIDE: usize = 32;

/// Makes a split ring of 8 entries.
pub(super) fn create_queue() -> PlatformBox<RawQueue<AtomicAccess>> {
    static POOL: Pool<{ 64 * 1024 }> = Pool::new();
    // SAFETY: no device is given this platform.
    let platform = unsafe { POOL.identity_mapped() };
    let features = Features::VERSION_1;
    let transport = ExternalTransport::new(features, QueueSize::new(8).unwrap());
    let needs = Needs { device_type: ExternalTransport::DEVICE_TYPE, features, queues: 1 };
    let mut setup = Setup::new(transport, platform, needs, Options::new()).unwrap();
    let queue = RawQueue::new(&mut setup, QueueIndex(0), HEADER_STRIDE, &mut |device, depth| {
        // SAFETY: `()` is `Send`.
        Ok(unsafe { ErasedSlice::new(PlatformBox::slice(device.platform(), depth, |_| ())?) })
    });
    queue.unwrap()
}

/// Writes `ids` to the start of the used ring, as a device would.
pub(super) fn write_used_ids(queue: &RawQueue<AtomicAccess>, ids: &[u32]) {
    let (start, areas) = (queue.memory.as_ref().unwrap().ring.start(), queue.areas().unwrap());
    // SAFETY: the used ring has flags, an index and 8 elements of 8 bytes, and this thread is its only user.
    unsafe {
        let used_ring = start.pointer.add((areas.device.get() - start.address.get()) as usize);
        for (index, id) in ids[..ids.len().min(8)].iter().enumerate() {
            used_ring.add(4 + 8 * index).cast().write(id.to_le());
        }
        used_ring.add(2).cast().write((ids.len() as u16).to_le());
    }
}
