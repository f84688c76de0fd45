//! Reading a RAM disk through driver, ring and emulator with the checker on, beside a plain copy of
//! the same bytes.

use std::hint::black_box;
use std::time::Instant;

use virtq::blk::Request;
use virtq::{Blk, Buffer, Spin, wait};
use virtq_emu::{BlkDevice, Machine};
use virtq_timing::Run;

use crate::row::Row;

const MIB: usize = 1 << 20;
const DISK: usize = 16 * MIB;

pub fn rows() -> Vec<Row> {
    let row = |name, len, ours: fn(usize) -> Run, (peer, run): (_, fn(usize) -> Run)| {
        let mut row = Row::new(name, 0.8, move || vec![("virtq", ours(len)), (peer, run(len))]);
        row.sampling.granularity = DISK / len;
        row
    };
    vec![
        row("bulk/1m/zero-copy", MIB, read_zero_copy::<1>, ("memcpy", copy_once)),
        row("bulk/16x64k/zero-copy", MIB, read_zero_copy::<16>, ("memcpy", copy_once)),
        row("bulk/64k/zero-copy", 64 << 10, read_zero_copy::<1>, ("memcpy", copy_once)),
        row("bulk/1m/copy", MIB, read_copy, ("memcpy twice", copy_twice)),
    ]
}

/// Each mebibyte is filled with its own number.
fn fill(disk: &mut [u8]) {
    disk.chunks_mut(MIB).zip(0..).for_each(|(part, number)| part.fill(number));
}

/// Goes round the disk, `len` bytes at a time. `read` gets an offset, and gives the last byte.
fn scan_disk(len: usize, mut read: impl FnMut(usize) -> u8 + 'static) -> Run {
    Box::new(move |requests| {
        let start = Instant::now();
        for offset in (0..DISK).step_by(len).cycle().take(requests) {
            assert_eq!(read(offset), (offset / MIB) as u8);
        }
        start.elapsed()
    })
}

fn copy_once(len: usize) -> Run {
    let (mut disk, mut buffer) = (vec![0; DISK], vec![0; len]);
    fill(&mut disk);
    scan_disk(len, move |offset| {
        buffer.copy_from_slice(&disk[offset..][..len]);
        black_box(&buffer)[len - 1]
    })
}

/// The device's copy, and then the driver's, through a staging buffer of the driver's default size.
fn copy_twice(len: usize) -> Run {
    let (mut disk, mut staging, mut buffer) = (vec![0; DISK], vec![0; 64 << 10], vec![0; len]);
    fill(&mut disk);
    scan_disk(len, move |offset| {
        let size = staging.len();
        for (source, target) in disk[offset..][..len].chunks(size).zip(buffer.chunks_mut(size)) {
            staging.copy_from_slice(source);
            target.copy_from_slice(black_box(&staging));
        }
        black_box(&buffer)[len - 1]
    })
}

fn create_disk() -> Blk {
    let (machine, mut device) = (Machine::new(), BlkDevice::in_memory(DISK));
    fill(device.memory().unwrap());
    Blk::new(machine.attach_mmio(device).transport(), machine.platform()).unwrap()
}

/// Reads `len` bytes as one batch of `COUNT` requests.
fn read_zero_copy<const COUNT: usize>(len: usize) -> Run {
    let (mut disk, bytes) = (create_disk(), len / COUNT);
    let buffer = |_| Buffer::new(disk.device().platform(), bytes).unwrap();
    let mut idle: Vec<_> = (0..COUNT).map(buffer).collect();
    scan_disk(len, move |offset| {
        let sectors = (offset as u64 / 512..).step_by(bytes / 512);
        disk.submit_all(&mut sectors.zip(idle.drain(..)).map(|(at, to)| Request::read(at, to)))
            .unwrap();
        disk.kick();
        for _ in 0..COUNT {
            let done = wait::block_on(&mut disk, Spin, Blk::pop).unwrap();
            idle.push(done.result.map(|()| done.request.payload).unwrap());
        }
        idle[COUNT - 1][bytes - 1]
    })
}

fn read_copy(len: usize) -> Run {
    let (mut disk, mut buffer) = (create_disk(), vec![0; len]);
    scan_disk(len, move |offset| {
        disk.read(offset as u64 / 512, &mut buffer, Spin).unwrap();
        buffer[len - 1]
    })
}
