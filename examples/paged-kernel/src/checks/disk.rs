//! Three ways to use a disk. Each reads its share of the sectors, stamps them and writes them back.

use alloc::sync::Arc;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use spin::mutex::SpinMutex;
use virtq::blk::{Completion, Request};
use virtq::queue::Tagged;
use virtq::wait::{Parker, ParkerPool};
use virtq::{Blk, Buffer, DeviceType, Error, Halt, Options, Spin};

use super::{STACK_TRANSLATION_COUNT, create_platform, find_device};
use crate::board::HART_COUNT;
use crate::interrupts::IrqLock;
use crate::paging::PAGE_SIZE;
use crate::threads::{self, Semaphore};

const THREAD_COUNT: usize = 2 * HART_COUNT;

const DIRECT_SECTORS: Range<u64> = 1..32;
const THREAD_SECTORS: Range<u64> = 32..272;
const HANDLER_SECTORS: Range<u64> = 272..512;

fn stamp_sector(sector: u64, data: &mut [u8]) {
    data.iter_mut()
        .zip((!sector).to_le_bytes().iter().cycle())
        .for_each(|(byte, stamp)| *byte ^= stamp);
}

/// One thread owns the disk, which transfers to and from a slice that spans both frames of its stack.
pub fn check_direct_dma() -> Result<(), Error> {
    static INTERRUPTED: Semaphore = Semaphore::new();
    let (transport, line) = find_device(DeviceType::BLOCK)?;
    let disk = Blk::new(transport, create_platform())?;
    line.set_handler(disk.device(), || INTERRUPTED.up());

    #[inline(never)]
    fn stamp_on_stack(disk: &mut Blk) -> Result<(), Error> {
        let mut stack = [0_u8; PAGE_SIZE + 512];
        let start = stack[256..].as_ptr().align_offset(PAGE_SIZE);
        let data = &mut stack[start..][..512];
        for sector in DIRECT_SECTORS {
            disk.read(sector, data, Halt(|| INTERRUPTED.down()))?;
            stamp_sector(sector, data);
            disk.write(sector, data, Halt(|| INTERRUPTED.down()))?;
        }
        Ok(())
    }
    let disk = SpinMutex::<_>::new(disk);
    threads::run_parallel(1, move |_| stamp_on_stack(&mut disk.lock()).unwrap());
    println!("direct DMA stack pages: {}", STACK_TRANSLATION_COUNT.load(Relaxed));
    Ok(())
}

/// Threads share the disk with no lock. There are fewer semaphores than threads, so some wait for one.
pub fn check_threads() -> Result<(), Error> {
    static PARKERS: ParkerPool<Semaphore, 5> = ParkerPool::new([const { Semaphore::new() }; 5]);
    let (transport, line) = find_device(DeviceType::BLOCK)?;
    let disk = Blk::new(transport, create_platform())?;

    // As a kernel does before it has a scheduler or a handler.
    let mut label = [0; 512];
    Spin.block_on(disk.read_async(0_u64, &mut label))?;
    assert!(label.starts_with(b"virtq scratch disk"));

    line.set_handler(disk.device(), || {});
    threads::run_parallel(THREAD_COUNT, move |thread| {
        let mut data = [0; 512];
        for sector in THREAD_SECTORS.skip(thread).step_by(THREAD_COUNT) {
            PARKERS.block_on(disk.read_async(sector, &mut data)).unwrap();
            stamp_sector(sector, &mut data);
            PARKERS.block_on(disk.write_async(sector, &data)).unwrap();
        }
    });
    Ok(())
}

/// A buffer, and the index of the thread that waits for it.
type Payload = Tagged<Buffer, usize>;

/// Threads submit under a lock, and the handler takes each completion and wakes its thread.
pub fn check_handler() -> Result<(), Error> {
    static COMPLETIONS: [(IrqLock<Option<Completion<Payload>>>, Semaphore); THREAD_COUNT] =
        [const { (IrqLock::new(None), Semaphore::new()) }; THREAD_COUNT];
    let ((transport, line), platform) = (find_device(DeviceType::BLOCK)?, create_platform());
    let options = Options::new().keep_interrupts_enabled();
    let disk = Blk::<Payload>::with_options(transport, platform.clone(), options)?;
    let (device, disk) = (disk.device().clone(), Arc::new(IrqLock::new(disk)));

    let handler_disk = Arc::clone(&disk);
    line.set_handler(&device, move || {
        while let Some(done) = handler_disk.with(Blk::pop).unwrap() {
            let (slot, is_done) = &COMPLETIONS[done.request.payload.tag];
            slot.with(|slot| *slot = Some(done));
            is_done.up();
        }
    });
    threads::run_parallel(THREAD_COUNT, move |thread| {
        let call = |request| {
            disk.with(|disk| disk.submit(request).map(|()| disk.kick())).unwrap();
            let (slot, is_done) = &COMPLETIONS[thread];
            is_done.down();
            let done = slot.with(Option::take).unwrap();
            done.result.map(|()| done.request.payload).unwrap()
        };
        let mut payload = Tagged { inner: Buffer::new(&platform, 512).unwrap(), tag: thread };
        for sector in HANDLER_SECTORS.skip(thread).step_by(THREAD_COUNT) {
            payload = call(Request::read(sector, payload));
            stamp_sector(sector, &mut payload.inner);
            payload = call(Request::write(sector, payload));
        }
    });
    Ok(())
}
