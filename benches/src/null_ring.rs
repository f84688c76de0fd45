//! A device and a driver that check nothing, so that a row times only the other side.

use std::slice;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Acquire, Release};

use virtq::Features;
use virtq::wire::{QueueAreas, QueueSize, RingFormat, RingLayout};

use crate::ram::{Ram, pointer};
use crate::work::{BYTES, Shape, Work, shuffled};

pub const NEXT: u16 = 1;
const WRITE: u16 = 2;

/// The index and the entries of a split ring's area.
///
/// # Safety
///
/// `area` is one, and outlives the use of both.
#[inline(always)]
unsafe fn split_area<T>(area: virtq::DeviceAddress) -> (&'static AtomicU16, *mut T) {
    // SAFETY: the caller's promise.
    (unsafe { AtomicU16::from_ptr(pointer(area.get() + 2)) }, pointer(area.get() + 4))
}

/// Completes whatever is offered, on the driver's own thread.
pub struct Loopback {
    areas: QueueAreas,
    work: Work,
    written: u32,
    /// The descriptors in every chain of a packed ring.
    stride: usize,
    position: u16,
    /// A packed ring's `AVAIL` and `USED` bits for a used entry.
    used_flags: u16,
}

impl Loopback {
    pub fn new<S: Shape>(work: &Work, areas: QueueAreas) -> Self {
        let stride = S::nth(0).descriptors();
        Self { areas, work: *work, written: S::WRITTEN, stride, position: 0, used_flags: 0x8080 }
    }

    #[inline(never)]
    pub fn serve(&mut self) {
        // SAFETY: the driver gave these areas, and is alive and waiting.
        unsafe { if self.work.has(Features::RING_PACKED) { self.packed() } else { self.split() } }
    }

    unsafe fn split(&mut self) {
        let (mask, start, written) =
            (self.areas.size.entries() - 1, usize::from(self.position), self.written);
        // SAFETY: the caller's promise, and the mask.
        unsafe {
            let (available_index, available) = split_area::<u16>(self.areas.driver);
            let (used_index, used) = split_area::<[u32; 2]>(self.areas.device);
            let end = u16::from_le(available_index.load(Acquire));
            let count = usize::from(end.wrapping_sub(self.position));
            let entry = |head: u16| [u32::from(u16::from_le(head)).to_le(), written.to_le()];
            if self.work.out_of_order || count == 1 || (start & mask) + count > mask + 1 {
                for index in 0..count {
                    let from = if self.work.out_of_order { shuffled(index, count) } else { index };
                    let head = available.add((start + from) & mask).read();
                    used.add((start + index) & mask).write(entry(head));
                }
            } else {
                let heads = slice::from_raw_parts(available.add(start & mask), count);
                let entries = slice::from_raw_parts_mut(used.add(start & mask), count);
                entries.iter_mut().zip(heads).for_each(|(used, &head)| *used = entry(head));
            }
            used_index.store(end.to_le(), Release);
            self.position = end;
        }
    }

    unsafe fn packed(&mut self) {
        let (size, stride, written) = (self.areas.size.entries(), self.stride, self.written);
        let (mut offset, mut used_flags) = (usize::from(self.position), self.used_flags);
        let ring = pointer::<[u16; 8]>(self.areas.descriptors.get());
        // SAFETY: the caller's promise; `offset` stays below the size.
        unsafe {
            while u16::from_le((*ring.add(offset))[7]) & 0x8080 == used_flags ^ 0x8000 {
                let (head, head_flags) = (ring.add(offset), used_flags);
                offset += stride - 1;
                let id = (*ring.add(if offset < size { offset } else { offset - size }))[6];
                offset += 1;
                if offset >= size {
                    std::hint::cold_path();
                    (offset, used_flags) = (offset - size, used_flags ^ 0x8080);
                }
                let id_flags = u32::from(u16::from_le(id)) | u32::from(head_flags | WRITE) << 16;
                head.cast::<u32>().add(2).write(written.to_le());
                head.cast::<u32>().add(3).write(id_flags.to_le());
            }
        }
        (self.position, self.used_flags) = (offset as u16, used_flags);
    }
}

/// Offers chains that it wrote once, on a split ring, on the device's own thread.
pub struct NullDriver {
    pub areas: QueueAreas,
    /// The repeating sequence of heads for the available ring, and each chain's share of the checksum.
    heads: Vec<u16>,
    sums: Vec<u64>,
    offered: usize,
}

impl NullDriver {
    pub fn new<S: Shape>(ram: &Ram, work: &Work) -> Self {
        let size = QueueSize::new(work.size).unwrap();
        let layout = RingLayout::modern(RingFormat::Split, size);
        let areas =
            layout.to_areas(virtq::DeviceAddress::new(ram.take(layout.len, layout.align)), size);
        let table = pointer::<[u64; 2]>(areas.descriptors.get());
        let buffers: Vec<_> = (0..64).map(|_| ram.take(BYTES, 64)).collect();
        let (mut chains, mut free) = (Vec::new(), 0);
        for number in 0..size.entries() / 4 {
            let (shape, mut address, mut sum) =
                (S::nth(number), buffers[number % buffers.len()], 0);
            let (head, end) = (free, free + shape.descriptors());
            shape.parts(|len, writable| {
                let flags =
                    if free + 1 < end { NEXT } else { 0 } | if writable { WRITE } else { 0 };
                let rest = len as u64 | u64::from(flags) << 32 | (free as u64 + 1) << 48;
                // SAFETY: no shape has more than four descriptors, so this is within the table.
                unsafe { table.add(free).write([address.to_le(), rest.to_le()]) };
                (free, address) = (free + 1, address + len as u64);
                sum += address;
            });
            chains.push(((head as u16).to_le(), sum));
        }
        // Chains of mixed lengths come in an order that does not repeat soon.
        let mut random = fastrand::Rng::with_seed(1);
        let mut order = Vec::new();
        while order.len() < 1 << 16 {
            order.extend_from_slice(&chains);
            if size_of::<S>() != 0 {
                random.shuffle(&mut chains);
            }
        }
        let (heads, sums) = order.into_iter().unzip();
        Self { areas, heads, sums, offered: 0 }
    }

    /// Offers `count` chains, a power of two, once the device has completed the last ones.
    #[inline(always)]
    pub fn offer(&mut self, count: usize) {
        let heads = &self.heads[usize::from(self.offered as u16)..][..count];
        // SAFETY: the areas are ours. A batch never straddles the end, as it divides the size.
        unsafe {
            let (used_index, _) = split_area::<()>(self.areas.device);
            assert!(u16::from_le(used_index.load(Acquire)) == self.offered as u16);
            let (index, entries) = split_area::<u16>(self.areas.driver);
            let entries = entries.add(self.offered & (self.areas.size.entries() - 1));
            match heads {
                [head] => entries.write(*head),
                _ => entries.copy_from_nonoverlapping(heads.as_ptr(), count),
            }
            self.offered += count;
            index.store((self.offered as u16).to_le(), Release);
        }
    }

    /// What a device's checksum must be once it has served all that was offered.
    pub fn checksum(&self) -> u64 {
        let sum = |sums: &[u64]| sums.iter().fold(0_u64, |total, &sum| total.wrapping_add(sum));
        let (cycles, rest) = (self.offered / self.sums.len(), self.offered % self.sums.len());
        sum(&self.sums).wrapping_mul(cycles as u64).wrapping_add(sum(&self.sums[..rest]))
    }
}
