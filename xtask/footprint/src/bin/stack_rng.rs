//! The entropy driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::{Mmio, Rng, Spin};

footprint::entry_points! {
    "Rng::new" (transport: Mmio, platform: PoolPlatform) => Rng::new(transport, platform);
    "Rng::fill" (rng: &mut Rng, data: &mut [u8]) => rng.fill(data, Spin);
    "Rng::fill_async" (rng: &mut Rng, data: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, rng.fill_async(data));
    "Rng::drop" (rng: Rng) => drop(rng);
}
