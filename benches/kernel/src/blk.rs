//! Sequential block reads and writes, one call at a time.

use core::hint::black_box;

use virtio_drivers::device::blk::{BlkReq, BlkResp, VirtIOBlk};
use virtio_drivers::transport::mmio::MmioTransport;
use virtq::dma::DirectDma;
use virtq::{Blk, Halt, Options, Platform, Spin};

use crate::glue::{Peer, get_platform, open_peer_transport, open_transport};
use crate::machine::wait_for_interrupt;
use crate::{Command, Sample};

const SECTOR_SIZE: usize = 512;
const PAGE_SIZE: usize = 4096;
const MIB: usize = 1 << 20;

/// The size of the host's image. Each 64-bit word in it starts as its own byte offset.
const DISK_SIZE: usize = 16 * MIB;

#[repr(align(4096))]
struct Memory([u8; 4 * MIB]);

static mut MEMORY: Memory = Memory([0; 4 * MIB]);

trait Disk {
    fn read(&mut self, sector: usize, data: &mut [u8], sleeps: bool);

    fn write(&mut self, sector: usize, data: &[u8], sleeps: bool);
}

/// `sequence` numbers the commands since boot.
pub fn run_command(command: &Command<'_>, sequence: usize) -> Sample {
    // SAFETY: only this function uses `MEMORY`, and it is not reentered.
    let memory = unsafe { (&raw mut MEMORY.0).as_mut_unchecked() };
    if sequence == 0 {
        // The host backs memory that was never written with one page of zeroes, which flatters a copy.
        memory.fill(1);
    }
    // QEMU's software TLB is direct-mapped, and a copy between two pages that share an entry is ten
    // times slower. Each command moves `data`, so that no such placement decides a median.
    let (staging, rest) = memory.split_at_mut(MIB);
    let page_index = sequence * 37 % 255 + 1;
    let (staging, data) =
        (&mut staging[..command.len], &mut rest[page_index * PAGE_SIZE..][..command.len]);
    let (platform, options) = (get_platform(), Options::new());
    match command.contestant {
        "direct" => {
            // SAFETY: machine mode uses physical addresses.
            let platform = unsafe { DirectDma::identity_mapped(platform) };
            measure_disk(command, open_disk(platform, options), data)
        }
        "copy" => measure_disk(command, open_disk(platform, options), data),
        "copy-staging-1m" => {
            measure_disk(command, open_disk(platform, options.staging_size(MIB)), data)
        }
        "peer" => measure_disk(command, open_peer_disk(), data),
        "peer-copy" => measure_disk(command, Copying { disk: open_peer_disk(), staging }, data),
        "memcpy" => command.measure(|count| {
            (0..count).for_each(|_| black_box(&mut *data).copy_from_slice(black_box(staging)));
        }),
        other => panic!("unknown contestant {other:?}"),
    }
}

fn open_disk(platform: impl Platform, options: Options) -> Blk {
    Blk::with_options(open_transport(), platform, options).unwrap()
}

fn open_peer_disk() -> PeerDisk {
    PeerDisk::new(open_peer_transport()).unwrap()
}

fn measure_disk(command: &Command<'_>, mut disk: impl Disk, data: &mut [u8]) -> Sample {
    let (len, sleeps) = (command.len, command.sleeps);
    let mut offsets = (0..DISK_SIZE).step_by(len).cycle();
    if command.operation == "read" {
        return command.measure(|count| {
            for offset in offsets.by_ref().take(count) {
                disk.read(offset / SECTOR_SIZE, data, sleeps);
                assert_eq!(get_end_words(data), [offset, offset + len - 8]);
            }
        });
    }
    // No earlier command has written these values.
    let mut stamp = crate::machine::get_nanoseconds() as usize;
    let mut last_offset = 0;
    let sample = command.measure(|count| {
        for offset in offsets.by_ref().take(count) {
            (stamp, last_offset) = (stamp + 1, offset);
            set_end_words(data, stamp);
            disk.write(offset / SECTOR_SIZE, data, sleeps);
        }
    });
    set_end_words(data, 0);
    disk.read(last_offset / SECTOR_SIZE, data, sleeps);
    assert_eq!(get_end_words(data), [stamp; 2], "the last write, at offset {last_offset}");
    sample
}

/// Returns the first and the last word of `data`.
fn get_end_words(data: &[u8]) -> [usize; 2] {
    [data.first_chunk(), data.last_chunk()].map(|bytes| usize::from_le_bytes(*bytes.unwrap()))
}

fn set_end_words(data: &mut [u8], value: usize) {
    *data.first_chunk_mut().unwrap() = value.to_le_bytes();
    *data.last_chunk_mut().unwrap() = value.to_le_bytes();
}

impl Disk for Blk {
    fn read(&mut self, sector: usize, data: &mut [u8], sleeps: bool) {
        match sleeps {
            true => Blk::read(self, sector as u64, data, Halt(wait_for_interrupt)).unwrap(),
            false => Blk::read(self, sector as u64, data, Spin).unwrap(),
        }
    }

    fn write(&mut self, sector: usize, data: &[u8], sleeps: bool) {
        match sleeps {
            true => Blk::write(self, sector as u64, data, Halt(wait_for_interrupt)).unwrap(),
            false => Blk::write(self, sector as u64, data, Spin).unwrap(),
        }
    }
}

type PeerDisk = VirtIOBlk<Peer, MmioTransport<'static>>;

fn sleep_until_used(disk: &mut PeerDisk) {
    while disk.peek_used().is_none() {
        wait_for_interrupt();
    }
}

impl Disk for PeerDisk {
    fn read(&mut self, sector: usize, data: &mut [u8], sleeps: bool) {
        if !sleeps {
            return self.read_blocks(sector, data).unwrap();
        }
        let (mut request, mut response) = (BlkReq::default(), BlkResp::default());
        // SAFETY: the three buffers are untouched until the request completes.
        unsafe {
            let token = self.read_blocks_nb(sector, &mut request, data, &mut response).unwrap();
            sleep_until_used(self);
            self.complete_read_blocks(token, &request, data, &mut response).unwrap();
        }
    }

    fn write(&mut self, sector: usize, data: &[u8], sleeps: bool) {
        if !sleeps {
            return self.write_blocks(sector, data).unwrap();
        }
        let (mut request, mut response) = (BlkReq::default(), BlkResp::default());
        // SAFETY: the three buffers are untouched until the request completes.
        unsafe {
            let token = self.write_blocks_nb(sector, &mut request, data, &mut response).unwrap();
            sleep_until_used(self);
            self.complete_write_blocks(token, &request, data, &mut response).unwrap();
        }
    }
}

/// The peer, plus one `memcpy` of the payload.
struct Copying<'a> {
    disk: PeerDisk,
    staging: &'a mut [u8],
}

impl Disk for Copying<'_> {
    fn read(&mut self, sector: usize, data: &mut [u8], sleeps: bool) {
        self.disk.read(sector, self.staging, sleeps);
        data.copy_from_slice(self.staging);
    }

    fn write(&mut self, sector: usize, data: &[u8], sleeps: bool) {
        self.staging.copy_from_slice(data);
        self.disk.write(sector, self.staging, sleeps);
    }
}
