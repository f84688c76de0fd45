//! The `virtio-queue` crate.

use std::hint::black_box;

use virtio_queue::{Queue, QueueOwnedT, QueueT};
use virtq::Features;
use virtq::wire::QueueAreas;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::{BATCH, Device, PAYLOAD};
use crate::ram::Ram;
use crate::work::{Work, shuffled};

pub struct VirtioQueue<const TOUCH: bool> {
    queue: Queue,
    memory: GuestMemoryMmap,
    completions: [(u16, u32); BATCH],
    out_of_order: bool,
    checksum: u64,
}

impl<const TOUCH: bool> VirtioQueue<TOUCH> {
    pub fn new(ram: &Ram, work: &Work, areas: &QueueAreas) -> Self {
        let mut queue = Queue::new(areas.size.get()).unwrap();
        queue.try_set_desc_table_address(GuestAddress(areas.descriptors.get())).unwrap();
        queue.try_set_avail_ring_address(GuestAddress(areas.driver.get())).unwrap();
        queue.try_set_used_ring_address(GuestAddress(areas.device.get())).unwrap();
        queue.set_event_idx(work.has(Features::EVENT_IDX));
        queue.set_ready(true);
        assert!(queue.is_valid(&ram.memory));
        Self {
            queue,
            memory: ram.memory.clone(),
            completions: [(0, 0); BATCH],
            out_of_order: work.out_of_order,
            checksum: 0,
        }
    }
}

impl<const TOUCH: bool> Device for VirtioQueue<TOUCH> {
    #[inline(never)]
    fn serve(&mut self) -> usize {
        let (memory, mut sum, mut count) = (&self.memory, self.checksum, 0);
        for (completion, chain) in self.completions.iter_mut().zip(self.queue.iter(memory).unwrap())
        {
            *completion = (chain.head_index(), 0);
            for descriptor in chain {
                let buffer =
                    memory.get_slice(descriptor.addr(), descriptor.len() as usize).unwrap();
                assert!(!buffer.is_empty());
                sum = sum.wrapping_add((buffer.ptr_guard().as_ptr().addr() + buffer.len()) as u64);
                if TOUCH && descriptor.is_write_only() {
                    buffer.copy_from(&PAYLOAD[..buffer.len()]);
                    completion.1 += descriptor.len();
                }
            }
            count += 1;
        }
        self.checksum = sum;
        for index in 0..count {
            let (head, written) =
                self.completions[if self.out_of_order { shuffled(index, count) } else { index }];
            self.queue.add_used(memory, head, written).unwrap();
        }
        if count != 0 {
            black_box(self.queue.needs_notification(memory).unwrap());
        }
        count
    }

    fn checksum(&self) -> u64 {
        self.checksum
    }
}
