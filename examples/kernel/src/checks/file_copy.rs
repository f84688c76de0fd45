//! Copies a file through a shared directory, with its data apart from the messages. 9P and virtio-fs share it.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use embassy_futures::join::join;
use virtq::dma::{AnyPlatform, Coherence, DirectDma, Direction, PAGE_SIZE, RawSpan};
use virtq::queue::Scattered;
use virtq::queue::message::{MessageQueue, Protocol, Transfer};
use virtq::{Buffer, DeviceAddress, Error, Halt, Platform, Spin, Wait, wait};

use super::repeat_until_interrupted;
use crate::{arch, interrupts};

/// The file is copied in chunks of this length, each with its index for a tag.
pub const CHUNK_LEN: usize = 2 * PAGE_SIZE;
/// This many chunks are in flight at once, and three more go through slices.
const IN_FLIGHT_COUNT: usize = 8;

/// A buffer, and then a page of the kernel's own.
pub type Chunk = Transfer<Scattered<[Option<RawSpan>; 1]>>;

/// The part of a message before its data.
pub type Header = heapless::Vec<u8, 80>;

static mut PAGES: [[u8; PAGE_SIZE]; IN_FLIGHT_COUNT] = [[0; PAGE_SIZE]; IN_FLIGHT_COUNT];
static TRANSLATION_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Adds direct DMA to `platform`, and counts its translations.
pub fn add_direct_dma(platform: AnyPlatform) -> impl Platform {
    let translate = |page| {
        TRANSLATION_COUNT.fetch_add(1, Relaxed);
        Some(DeviceAddress::new(page as u64))
    };
    // SAFETY: all of this kernel's addresses are physical ones.
    unsafe { DirectDma::paged(platform, translate) }
}

/// `encode` makes the request that reads a chunk of the original, or writes one to the copy. The reply to a read
/// has `reply_len` bytes before its data.
pub fn copy_file<P: Protocol>(
    queue: &mut MessageQueue<P, Chunk>,
    reply_len: usize,
    encode: impl Fn(Direction, usize) -> Header,
) -> Result<(), Error> {
    copy_in_pages(queue, reply_len, &encode)?;

    // The first slice crosses pages at an odd address.
    let (mut storage, mut second, mut third) = ([0; CHUNK_LEN + 1], [0; CHUNK_LEN], [0; CHUNK_LEN]);
    let (first, mut replies) = (&mut storage[1..], [[0; 32]; 2]);
    let [reply, other_reply] = &mut replies;
    let [reads, writes] = [Direction::FromDevice, Direction::ToDevice]
        .map(|direction| [0, 1, 2].map(|index| encode(direction, IN_FLIGHT_COUNT + index)));
    repeat_until_interrupted(|| {
        let len =
            queue.request_read(&reads[0], &mut reply[..reply_len], first, Halt(arch::sleep))?;
        let (second_len, third_len) = interrupts::block_on(join(
            queue.request_read_async(&reads[1], &mut reply[..reply_len], &mut second),
            queue.request_read_async(&reads[2], &mut other_reply[..reply_len], &mut third),
        ));
        assert_eq!([len, second_len?, third_len?], [reply_len + CHUNK_LEN; 3]);
        Ok(())
    })?;
    let count_before_writes = TRANSLATION_COUNT.load(Relaxed);
    queue.request_write(&writes[0], first, reply, Spin)?;
    queue.request_write(&writes[1], &second, reply, Spin.until(|| false))?;
    interrupts::block_on(queue.request_write_async(&writes[2], &third, reply))?;
    let is_direct =
        0 < count_before_writes && count_before_writes < TRANSLATION_COUNT.load(Relaxed);
    println!("direct DMA: {is_direct}");
    Ok(())
}

/// Each read that completes becomes the write of the same memory.
fn copy_in_pages<P: Protocol>(
    queue: &mut MessageQueue<P, Chunk>,
    reply_len: usize,
    encode: impl Fn(Direction, usize) -> Header,
) -> Result<(), Error> {
    let platform = queue.device().platform().clone();
    // The kernel's own pages are not bounced, so a restricted device gets none.
    let has_pages = platform.profile().coherence != Coherence::Bounced;
    let create_request = |direction, index| {
        let header = encode(direction, index);
        let mut request = Buffer::new(&platform, header.len())?;
        request.copy_from_slice(&header);
        Ok::<_, Error>(request)
    };
    for index in 0..IN_FLIGHT_COUNT {
        let address = DeviceAddress::new((&raw mut PAGES).expose_provenance() as u64)
            .offset(index * PAGE_SIZE);
        // SAFETY: only this request uses the page, whose address is a physical one.
        let page = has_pages.then(|| unsafe { RawSpan::new(address, PAGE_SIZE as u32) });
        let first = Buffer::new(&platform, if has_pages { PAGE_SIZE } else { CHUNK_LEN })?;
        queue.submit(Transfer {
            request: create_request(Direction::FromDevice, index)?,
            reply: Buffer::new(&platform, reply_len)?,
            data: Scattered { first, rest: [page] },
            direction: Direction::FromDevice,
        })?;
    }
    for _ in 0..2 * IN_FLIGHT_COUNT {
        queue.kick();
        let done = wait::block_on(queue, Spin, MessageQueue::pop)?;
        let (data_len, read) = (done.data_len()?, done.transaction);
        if read.direction == Direction::FromDevice {
            assert_eq!(data_len, CHUNK_LEN);
            let index =
                (0..IN_FLIGHT_COUNT).find(|&index| *encode(read.direction, index) == *read.request);
            queue.submit(Transfer {
                request: create_request(Direction::ToDevice, index.unwrap())?,
                reply: Buffer::new(&platform, 32)?,
                data: read.data,
                direction: Direction::ToDevice,
            })?;
        }
    }
    Ok(())
}
