//! The 9p driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::{Mmio, NineP, Spin};

footprint::entry_points! {
    "NineP::new" (transport: Mmio, platform: PoolPlatform) => NineP::new(transport, platform);
    "NineP::request" (share: &mut NineP, request: &[u8], reply: &mut [u8]) => share.request(request, reply, Spin);
    "NineP::request_async" (share: &mut NineP, request: &[u8], reply: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, share.request_async(request, reply));
    "NineP::drop" (share: NineP) => drop(share);
}
