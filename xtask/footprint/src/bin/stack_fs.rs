//! The virtio-fs driver's entry points.

#![no_std]
#![no_main]

use footprint as _;
use virtq::dma::PoolPlatform;
use virtq::{Fs, Mmio, Spin};

footprint::entry_points! {
    "Fs::new" (transport: Mmio, platform: PoolPlatform) => Fs::new(transport, platform);
    "Fs::request_read" (fs: &mut Fs, request: &[u8], reply: &mut [u8], data: &mut [u8]) =>
        fs.requests.request_read(request, reply, data, Spin);
    "Fs::drop" (fs: Fs) => drop(fs);
}
