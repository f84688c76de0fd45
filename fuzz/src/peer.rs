//! Valid rings, served by our device and by `virtio-queue`, which must agree.
//!
//! Each has a guest of its own, and gets the same requests. `virtio-queue` has only a split ring, so
//! that is what our packed ring is compared with too.

use std::collections::VecDeque;
use std::io::{Read, Write};

use virtio_queue::QueueT;
use virtq::Features;
use virtq::wire::RingFormat;
use virtq_emu::fuzz::FuzzInput;
use virtq_emu::memory::GuestMemory;
use virtq_emu::queue::{Outcome, Queue};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::audit::AuditedAccess;
use crate::guest::{self, Guest};
use crate::mock_driver::{ChainLayout, MockDriver};
use crate::ring::{Ring, Side, Used};
use crate::warm_up::get_warm_up_count;

thread_local! {
    static GUESTS: (Guest, Guest, GuestMemoryMmap) = {
        let mapped = guest::map_regions(&[(0, guest::LEN)]);
        // SAFETY: both handles stay on this thread.
        (Guest::contiguous(), Guest::new(unsafe { GuestMemory::from_mmap(mapped.clone()) }), mapped)
    };
}

/// Runs one input, which controls the driver of both devices.
pub fn run(input: &[u8]) {
    GUESTS
        .with(|(ours, theirs, mapped)| run_steps(ours, theirs, mapped, &mut FuzzInput::new(input)));
}

/// The driver's side of one of the two queues.
struct DriverSide<'a> {
    ring: Ring<'a>,
    driver: MockDriver,
    /// The id and span of each chain in flight, oldest first.
    in_flight: VecDeque<(u16, u32)>,
    used: u32,
}

impl<'a> DriverSide<'a> {
    fn new(ring: Ring<'a>) -> Self {
        Self {
            driver: MockDriver::new(&ring),
            ring,
            in_flight: VecDeque::with_capacity(16),
            used: 0,
        }
    }

    fn offer(&mut self, layout: &ChainLayout) {
        let before = self.driver.position;
        self.driver.offer(&self.ring, layout);
        self.in_flight.push_back((self.driver.id, self.driver.position - before));
    }

    /// Frees the oldest chain, and returns its used length.
    fn reap(&mut self) -> u32 {
        let (id, span) = self.in_flight.pop_front().expect("a chain was served twice");
        let Used { id: used_id, len } =
            self.ring.read_used(self.used).expect("a chain was not used");
        assert_eq!(used_id, u32::from(id));
        self.used += span;
        self.driver.free_chain(id);
        len
    }
}

struct Pair<'a> {
    ours: DriverSide<'a>,
    theirs: DriverSide<'a>,
    queue: Queue<AuditedAccess>,
    peer: virtio_queue::Queue,
    mapped: &'a GuestMemoryMmap,
}

fn run_steps(
    our_guest: &Guest,
    their_guest: &Guest,
    mapped: &GuestMemoryMmap,
    input: &mut FuzzInput<'_>,
) {
    let warm_up_count = get_warm_up_count(input.remaining());
    // `virtio-queue` has no in-order batches, and is little-endian only.
    let features = (input.choose_ring_features() - Features::IN_ORDER) | Features::VERSION_1;
    let entries = input.choose(&[4, 1, 2, 3, 5, 8, 7, 16]);
    let [our_areas, their_areas] = [RingFormat::from_features(features), RingFormat::Split]
        .map(|format| guest::lay_out_queue(format, entries));
    our_guest.clear();
    their_guest.clear();

    let mut peer = virtio_queue::Queue::new(their_areas.size.get()).unwrap();
    peer.try_set_desc_table_address(GuestAddress(their_areas.descriptors.get())).unwrap();
    peer.try_set_avail_ring_address(GuestAddress(their_areas.driver.get())).unwrap();
    peer.try_set_used_ring_address(GuestAddress(their_areas.device.get())).unwrap();
    peer.set_event_idx(features.contains(Features::EVENT_IDX));
    peer.set_ready(true);
    let ours = DriverSide::new(Ring::new(&our_guest.ram, &our_areas, features));
    let theirs = DriverSide::new(Ring::new(
        &their_guest.ram,
        &their_areas,
        features - Features::RING_PACKED,
    ));
    let queue = our_guest.create_queue(&ours.ring, &our_areas).unwrap();
    let mut pair = Pair { ours, theirs, queue, peer, mapped };

    for _ in 0..warm_up_count {
        pair.offer(&mut FuzzInput::new(&[]));
        pair.serve(1, &mut FuzzInput::new(&[]));
    }
    while let Some(step) = input.next_u8() {
        match step & 7 {
            0..=3 => pair.offer(input),
            4 | 5 => pair.serve(usize::from(step >> 4), input),
            6 => pair.interrupt(input),
            _ => pair.arm(),
        }
    }
    let buffers = |guest: &Guest| guest.ram.read::<0x400>(guest::START + guest::LEN as u64 - 0x400);
    assert!(buffers(our_guest) == buffers(their_guest), "the replies differ");
}

impl Pair<'_> {
    fn offer(&mut self, input: &mut FuzzInput<'_>) {
        let layout = ChainLayout::new(input, self.ours.ring.features);
        let mut sides = [&mut self.ours, &mut self.theirs];
        if sides.iter().all(|side| side.driver.can_offer(&side.ring, &layout)) {
            sides.iter_mut().for_each(|side| side.offer(&layout));
        }
    }

    fn serve(&mut self, limit: usize, input: &mut FuzzInput<'_>) {
        let (peer, mapped, ram) = (&mut self.peer, self.mapped, self.ours.ring.ram);
        let mut copies = Vec::new();
        let served = self.queue.serve(limit, |chain| {
            let peer_chain = peer.pop_descriptor_chain(mapped).expect("only we found a chain");
            let mut buffers = chain.buffers().filter(|buffer| !buffer.is_empty());
            let mut totals = [0, 0];
            for descriptor in peer_chain.clone().filter(|descriptor| descriptor.len() != 0) {
                let actual = buffers
                    .next()
                    .map(|buffer| buffer.addr().get()..buffer.addr().get() + buffer.len());
                assert_eq!(actual, ram.host_range(descriptor.addr().0, descriptor.len().into()));
                totals[usize::from(descriptor.is_write_only())] += u64::from(descriptor.len());
            }
            assert!(buffers.count() == 0, "only we found a buffer");
            assert_eq!([chain.reader.remaining(), chain.writer.remaining()], totals);

            // Each responds with the start of the request, and a count that differs in every byte.
            let len = input.read_u8().saturating_sub(0xc0).into();
            let mut written = 0;
            if len != 0 {
                let mut replies: [[u8; 64]; 2] = [std::array::from_fn(|index| index as u8); 2];
                let [ours, theirs] = replies.each_mut().map(|reply| &mut reply[..len]);
                AuditedAccess::record_copies(&mut copies, || {
                    chain.reader.read(&mut ours[..len / 2]);
                    chain.writer.write(ours);
                });
                _ = peer_chain
                    .clone()
                    .reader(mapped)
                    .unwrap()
                    .read(&mut theirs[..len / 2])
                    .unwrap();
                written = peer_chain.clone().writer(mapped).unwrap().write(theirs).unwrap();
                assert_eq!(ours, theirs, "the requests differ");
            }
            peer.add_used(mapped, peer_chain.head_index(), written as u32).unwrap();
            Ok(Outcome::Done)
        });
        let served = served.expect("the ring is valid");
        assert_eq!(served, limit.min(self.theirs.in_flight.len()));
        for _ in 0..served {
            assert_eq!(self.ours.reap(), self.theirs.reap(), "the used lengths differ");
        }
        if !self.ours.ring.packed {
            assert_eq!(self.ours.ring.index(Side::Device), self.theirs.ring.index(Side::Device));
        }
    }

    /// Only a split ring's event index compares: `virtio-queue` ignores the flag.
    fn interrupt(&mut self, input: &mut FuzzInput<'_>) {
        let (ours, theirs) = (&self.ours, &self.theirs);
        // It counts completions in 16 bits, which is enough unless there was a warm-up.
        if !ours.ring.packed && self.peer.event_idx_enabled() && ours.used < 1 << 16 {
            let event = input.perturb(ours.used.into()) as u16;
            [ours, theirs]
                .iter()
                .for_each(|side| side.ring.write_u16(side.ring.areas[1].end - 2, event));
            assert_eq!(
                self.queue.needs_interrupt(),
                self.peer.needs_notification(self.mapped).unwrap(),
                "the decisions to interrupt differ"
            );
        }
    }

    fn arm(&mut self) {
        assert_eq!(self.queue.arm(), self.peer.enable_notification(self.mapped).unwrap());
        let needs_kick = |side: &DriverSide<'_>| {
            side.ring.needs_notification(Side::Device, side.used..side.used + 1)
        };
        assert_eq!(needs_kick(&self.ours), needs_kick(&self.theirs));
    }
}
