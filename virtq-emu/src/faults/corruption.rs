//! Writes that no conforming device makes. They modify only the ring, and the indirect tables and
//! writable buffers of a chain whose completion is held.
//!
//! The serving path has validated the addresses of a held chain, so memory errors are ignored.

use virtq::mem::IdFlags;
use virtq::wire::split::UsedElem;
use virtq::wire::{Le32, RingFormat};

use crate::devices::ActiveQueue;
use crate::queue::check::{Descriptor, RingReader};
use crate::queue::ring::{Cursor, RingView, publish_used_head, publish_used_index};

/// Fills the descriptors of the held chain at `start` with 0xff bytes.
pub(super) fn corrupt_descriptors(reader: &RingReader, start: Cursor) {
    let chain = reader.read_chain(start);
    for (location, _) in chain.iter() {
        let table = chain.indirect_descriptor().filter(|_| location.parent.is_some());
        let base = table.map_or(reader.areas.descriptors, |indirect| indirect.address);
        // A packed ring's id and flags transfer ownership, and the driver may be polling them.
        let len = if reader.format() == RingFormat::Packed && table.is_none() { 12 } else { 16 };
        let _ = reader
            .memory()
            .write(base.offset(16 * usize::from(location.index)), &[0xff; 16][..len]);
    }
}

/// Fills the last 4 KiB of each writable buffer of the held chain at `start` with `byte`.
pub(super) fn corrupt_response(reader: &RingReader, start: Cursor, byte: u8) {
    let garbage = [byte; 4096];
    for buffer in find_writable_buffers(reader, start) {
        let offset = (buffer.len as usize).saturating_sub(garbage.len());
        let _ = reader
            .memory()
            .write(buffer.address.offset(offset), &garbage[..buffer.len as usize - offset]);
    }
}

/// Applies `mutate` to the response of `used_len` bytes in the held chain at `start`. Returns the new
/// used length, which is truncated to the chain's writable capacity.
pub(crate) fn mutate_response(
    reader: &RingReader,
    start: Cursor,
    used_len: u32,
    mutate: impl FnOnce(&mut Vec<u8>),
) -> u32 {
    let buffers = find_writable_buffers(reader, start);
    let mut response = Vec::new();
    for buffer in &buffers {
        let offset = response.len();
        response.resize((offset + buffer.len as usize).min(used_len as usize), 0);
        let _ = reader.memory().read(buffer.address, &mut response[offset..]);
    }
    mutate(&mut response);
    let mut remaining = &response[..];
    for buffer in &buffers {
        let part;
        (part, remaining) = remaining.split_at(remaining.len().min(buffer.len as usize));
        let _ = reader.memory().write(buffer.address, part);
    }
    (response.len() - remaining.len()) as u32
}

fn find_writable_buffers(reader: &RingReader, start: Cursor) -> Vec<Descriptor> {
    let chain = reader.read_chain(start);
    chain
        .iter()
        .map(|(_, descriptor)| descriptor)
        .filter(|descriptor| descriptor.is_writable_buffer())
        .collect()
}

/// Halts `active`, and publishes a used entry that depends on `attempt`. A driver may wait for one id, and
/// an earlier fault may have moved its used index, so successive attempts try each id and other indices.
pub(crate) fn force_completion(active: &mut ActiveQueue, attempt: u16) {
    active.is_halted = true;
    let (reader, next_used) = (&active.reader, active.queue.next_used());
    inject_completion(reader, next_used, u32::from(attempt / 2) % reader.size() as u32);
    if attempt % 2 == 1 {
        corrupt_used_index(reader, next_used, attempt.wrapping_add(1));
    }
}

/// Publishes a used entry for `id` at `next_used`, bypassing the serving path. The driver may accept
/// it, so the queue must never be served again.
pub(super) fn inject_completion(reader: &RingReader, next_used: Cursor, id: u32) {
    match &reader.view {
        RingView::Split(ring) => {
            ring.set_used(next_used.0.into(), UsedElem { id: Le32::new(id), len: Le32::new(0) });
            corrupt_used_index(reader, next_used, 1);
        }
        RingView::Packed(ring) => {
            let position = next_used.position();
            ring.set_len(position, 0);
            publish_used_head(ring, position, IdFlags::new(id as u16, position.used_flags()));
        }
    }
}

/// Sets a split ring's used index to `next_used + delta`. The queue must never be served again.
pub(super) fn corrupt_used_index(reader: &RingReader, next_used: Cursor, delta: u16) {
    if let RingView::Split(ring) = &reader.view {
        publish_used_index(ring, next_used.0.wrapping_add(delta));
    }
}
