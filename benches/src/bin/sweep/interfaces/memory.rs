//! The balloon. Each time includes the emulated device's hashing of every page, on its way in and out.

use virtq::balloon::Page;
use virtq::dma::PAGE_SIZE;
use virtq::{Balloon, Buffer, Spin};
use virtq_emu::BalloonDevice;
use virtq_emu::guest::MachinePlatform;

use super::{MIB, Row, rows_for_sizes};
use crate::fixture::{Fixture, block_on, unchecked_model};

struct Frame(Buffer);

// SAFETY: a frame owns its buffer of one page, and the machine's device addresses are physical ones.
unsafe impl Page for Frame {
    fn physical_address(&self) -> u64 {
        self.0.address().get()
    }
}

fn allocate_frame(platform: &MachinePlatform) -> Option<Frame> {
    Buffer::new(platform, PAGE_SIZE).ok().map(Frame)
}

fn list_sizes(data: &[u8]) -> [u32; 2] {
    [(data.len() / PAGE_SIZE) as u32, 0]
}

pub fn balloon() -> Vec<Row> {
    rows_for_sizes::<Fixture<Balloon<Frame>, BalloonDevice>>(
        "balloon inflate and deflate",
        &[4096, 4 * MIB],
        |_| Fixture::new(BalloonDevice::new(), unchecked_model(), Balloon::<Frame>::new),
        [
            Some(|fixture, data| {
                let platform = fixture.platform.clone();
                for size in list_sizes(data) {
                    assert_eq!(
                        fixture
                            .poll(|balloon| balloon.try_resize(size, || allocate_frame(&platform))),
                        size
                    );
                }
            }),
            Some(|Fixture { driver, platform, .. }, data| {
                for size in list_sizes(data) {
                    assert_eq!(driver.resize(size, || allocate_frame(platform), Spin), Ok(size));
                }
            }),
            Some(|Fixture { driver, platform, .. }, data| {
                for size in list_sizes(data) {
                    assert_eq!(
                        block_on(driver.resize_async(size, || allocate_frame(platform))),
                        Ok(size)
                    );
                }
            }),
        ],
    )
    .collect()
}
