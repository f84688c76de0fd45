//! The balloon driver's entry points.

#![no_std]
#![no_main]

use footprint as _;
use virtq::balloon::Page;
use virtq::dma::PoolPlatform;
use virtq::{Balloon, Mmio, Spin};

pub struct Frame(u64);

// SAFETY: this program is only linked, and makes no frame.
unsafe impl Page for Frame {
    fn physical_address(&self) -> u64 {
        self.0
    }
}

footprint::entry_points! {
    "Balloon::new" (transport: Mmio, platform: PoolPlatform) => Balloon::<Frame>::new(transport, platform);
    "Balloon::resize" (balloon: &mut Balloon<Frame>, size: u32, frame: &mut Option<Frame>) =>
        balloon.resize(size, || frame.take(), Spin);
    "Balloon::drop" (balloon: Balloon<Frame>) => drop(balloon);
}
