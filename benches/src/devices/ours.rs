//! `virtq-emu`.

use std::hint::black_box;

use virtq::wire::{QueueAreas, QueueIndex};
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::{Outcome, Queue};

use super::{BATCH, Device, PAYLOAD};
use crate::ram::Ram;
use crate::work::{Work, shuffled};

pub struct Ours<const TOUCH: bool> {
    queue: Queue,
    checksum: u64,
}

impl<const TOUCH: bool> Ours<TOUCH> {
    pub fn new(ram: &Ram, work: &Work, areas: &QueueAreas) -> Self {
        // SAFETY: the benchmarks' drivers follow the standard.
        let memory = unsafe { GuestMemory::from_mmap(ram.memory.clone()) };
        let mut queue = Queue::new(memory, QueueIndex(0), areas, work.features).unwrap();
        queue.disarm();
        if work.out_of_order {
            queue.hold_completions();
        }
        Self { queue, checksum: 0 }
    }
}

impl<const TOUCH: bool> Device for Ours<TOUCH> {
    #[inline(never)]
    fn serve(&mut self) -> usize {
        let mut sum = self.checksum;
        let served = self.queue.serve(BATCH, |chain| {
            for buffer in chain.buffers() {
                assert!(!buffer.is_empty());
                sum = sum.wrapping_add((buffer.addr().get() + buffer.len()) as u64);
            }
            if TOUCH {
                chain.writer.write(&PAYLOAD);
            }
            Ok(Outcome::Done)
        });
        let count = served.unwrap();
        self.checksum = sum;
        let held = self.queue.held_completions();
        if !held.is_empty() {
            (0..count / 2).for_each(|index| held.swap(index, shuffled(index, count)));
            self.queue.release_completions(count);
        }
        black_box(self.queue.needs_interrupt());
        count
    }

    fn checksum(&self) -> u64 {
        self.checksum
    }
}
