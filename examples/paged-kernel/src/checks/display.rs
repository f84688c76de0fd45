//! A framebuffer that is written only through a second mapping, as user space would write it.

use virtq::gpu::Scanout;
use virtq::wait::Parker;
use virtq::{DeviceType, Error, Gpu, Spin};

use super::{create_platform, find_device};
use crate::board;
use crate::paging::{self, PAGE_SIZE, USER_MAP};
use crate::threads::Semaphore;

pub fn check_second_mapping() -> Result<(), Error> {
    static PARKER: Semaphore = Semaphore::new();
    let (transport, line) = find_device(DeviceType::GPU)?;
    let mut gpu = Gpu::new(transport, create_platform())?;
    line.set_handler(gpu.device(), || {});

    let framebuffer = gpu.fit_framebuffer(Scanout(0), Spin)?;
    let start = framebuffer.physical_address().expect("there is no IOMMU") as usize;
    for offset in (0..framebuffer.byte_len()).step_by(PAGE_SIZE) {
        // SAFETY: this check runs once, and nothing else maps or accesses `USER_MAP`. A kernel with processes
        // must unmap the pages before it drops `framebuffer`, which frees them.
        unsafe { paging::map_page(USER_MAP + offset, start + offset) };
    }

    let size = framebuffer.size();
    for frame in 1..=3 {
        for index in 0..size.width * size.height {
            // SAFETY: the pixel is within the mapping, whose memory `framebuffer` keeps allocated.
            unsafe {
                (USER_MAP as *mut u32).add(index as usize).write_volatile(index * 61 * frame)
            };
        }
        PARKER.block_on(gpu.flush_async())?;
        println!("frame: {frame}");
        board::wait_for_host();
    }
    Ok(())
}
