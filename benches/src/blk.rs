//! Whole block drivers, virtq's and that of `virtio-drivers`, reading 4 KiB blocks from the null device.

use std::hint::black_box;
use std::time::Instant;

use arrayvec::ArrayVec;
use virtio_drivers::device::blk::{BlkReq, BlkResp, VirtIOBlk};
use virtq::blk::{Completion, Request};
use virtq::dma::DirectDma;
use virtq::{Blk, Buffer, DeviceType, Spin};
use virtq_timing::Run;

use crate::drivers::{Identity, peer_name, with_ram};
use crate::null_device::NullDevice;
use crate::ram::{Pages, Ram};
use crate::row::Row;

const BLOCK: usize = 4096;

/// The requests in flight in the `full` row. The peer's queue has 16 descriptors, and a request
/// takes three. Its indirect tables would allow 16, but are slower: each is a heap allocation.
const DEPTH: usize = 16 / 3;

#[derive(Clone, Copy, PartialEq)]
enum Path {
    /// A blocking read by direct DMA to the caller's slice.
    Slice,
    /// A blocking read that is copied to the caller's slice.
    Copy,
    /// This many non-blocking reads at a time.
    Batch(usize),
}

pub fn rows() -> Vec<Row> {
    let row = |name, target, path| {
        Row::new(name, target, move || {
            vec![("virtq", run::<Ours>(path)), (peer_name(path == Path::Copy), run::<Peer>(path))]
        })
    };
    vec![
        row("blk/4k/slice", 1.25, Path::Slice),
        row("blk/4k/copy", 1.0, Path::Copy),
        row("blk/4k/single", 1.5, Path::Batch(1)),
        row("blk/4k/full", 2.5, Path::Batch(DEPTH)),
    ]
}

trait Driver: 'static {
    fn new(device: NullDevice, ram: &Ram, path: Path) -> Self;

    /// Starts `count` reads.
    fn start(&mut self, count: usize);

    /// Takes `count` reads that succeeded.
    fn finish(&mut self, count: usize);

    fn read_slice(&mut self, block: &mut [u8]);

    fn read_copy(&mut self, block: &mut [u8]);
}

fn run<D: Driver>(path: Path) -> Run {
    let ram = Ram::new(1);
    let device = NullDevice::new(DeviceType::BLOCK, !matches!(path, Path::Batch(_)));
    let mut parts = (Box::new(D::new(device.clone(), &ram, path)), ram.take_pages(BLOCK));
    Box::new(move |requests| {
        let (driver, block) = &mut parts;
        let block = block.as_mut_slice();
        let (completed_before, start) = (device.completed_count(0), Instant::now());
        match path {
            Path::Slice => (0..requests).for_each(|_| driver.read_slice(black_box(block))),
            Path::Copy => (0..requests).for_each(|_| driver.read_copy(black_box(block))),
            Path::Batch(depth) => {
                let mut remaining = requests;
                while remaining != 0 {
                    let count = remaining.min(depth);
                    driver.start(count);
                    device.serve_disk();
                    driver.finish(count);
                    remaining -= count;
                }
            }
        }
        let elapsed = start.elapsed();
        assert_eq!(device.completed_count(0).wrapping_sub(completed_before), requests as u16);
        elapsed
    })
}

struct Ours {
    disk: Blk,
    idle: ArrayVec<Buffer, DEPTH>,
}

impl Driver for Ours {
    fn new(device: NullDevice, ram: &Ram, path: Path) -> Self {
        let idle = (0..DEPTH).map(|_| Buffer::new(ram, BLOCK).unwrap()).collect();
        let disk = match path {
            // SAFETY: the null device uses this process's own addresses.
            Path::Slice => Blk::new(device, unsafe { DirectDma::identity_mapped(ram.clone()) }),
            _ => Blk::new(device, ram.clone()),
        };
        Self { disk: disk.unwrap(), idle }
    }

    #[inline(never)]
    fn start(&mut self, count: usize) {
        if count == 1 {
            self.disk.submit(Request::read(black_box(8), self.idle.pop().unwrap())).unwrap();
        } else {
            let mut buffers = self.idle.drain(self.idle.len() - count..);
            let mut reads =
                buffers.by_ref().zip(0..).map(|(buffer, nth)| Request::read(nth * 8, buffer));
            self.disk.submit_all(&mut reads).unwrap();
        }
        self.disk.kick();
    }

    #[inline(never)]
    fn finish(&mut self, count: usize) {
        let mut keep = |done: Completion<Buffer>| {
            done.result.unwrap();
            self.idle.push(done.request.payload);
        };
        if count == 1 {
            keep(self.disk.pop().unwrap().unwrap());
        } else {
            assert_eq!(self.disk.reap(count, keep), Ok(count));
        }
    }

    #[inline(never)]
    fn read_slice(&mut self, block: &mut [u8]) {
        self.disk.read(8, block, Spin).unwrap();
    }

    #[inline(always)]
    fn read_copy(&mut self, block: &mut [u8]) {
        self.read_slice(block);
    }
}

struct Peer {
    disk: VirtIOBlk<Identity, NullDevice>,
    reads: [(BlkReq, [u8; BLOCK], BlkResp); DEPTH],
    /// Which read goes with each token.
    by_token: [usize; 16],
    staging: Pages,
}

impl Driver for Peer {
    fn new(device: NullDevice, ram: &Ram, _: Path) -> Self {
        Self {
            disk: with_ram(ram, || VirtIOBlk::new(device)).unwrap(),
            reads: std::array::from_fn(|_| (BlkReq::default(), [0; BLOCK], BlkResp::default())),
            by_token: [0; 16],
            staging: ram.take_pages(BLOCK),
        }
    }

    #[inline(never)]
    fn start(&mut self, count: usize) {
        for (nth, (request, block, response)) in self.reads[..count].iter_mut().enumerate() {
            // SAFETY: the three are left alone until the read is finished.
            let token = unsafe { self.disk.read_blocks_nb(nth * 8, request, block, response) };
            self.by_token[usize::from(token.unwrap())] = nth;
        }
    }

    #[inline(never)]
    fn finish(&mut self, count: usize) {
        for _ in 0..count {
            let token = self.disk.peek_used().unwrap();
            let (request, block, response) = &mut self.reads[self.by_token[usize::from(token)]];
            // SAFETY: these are the three that the token was given for.
            unsafe { self.disk.complete_read_blocks(token, request, block, response) }.unwrap();
        }
    }

    #[inline(never)]
    fn read_slice(&mut self, block: &mut [u8]) {
        self.disk.read_blocks(8, block).unwrap();
    }

    #[inline(never)]
    fn read_copy(&mut self, block: &mut [u8]) {
        let staging = self.staging.as_mut_slice();
        self.disk.read_blocks(8, staging).unwrap();
        block.copy_from_slice(staging);
    }
}
