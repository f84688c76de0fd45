//! The display driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::gpu::{Point, Scanout};
use virtq::{Gpu, Mmio, Spin};

footprint::entry_points! {
    "Gpu::new" (transport: Mmio, platform: PoolPlatform) => Gpu::new(transport, platform);
    "Gpu::fit" (gpu: &mut Gpu, scanout: Scanout) => gpu.fit(scanout, Spin);
    "Gpu::fit_async" (gpu: &mut Gpu, scanout: Scanout, context: &mut Context<'_>) =>
        block_on(context, gpu.fit_async(scanout));
    "Gpu::flush" (gpu: &mut Gpu) => gpu.flush(Spin);
    "Gpu::flush_async" (gpu: &mut Gpu, context: &mut Context<'_>) =>
        block_on(context, gpu.flush_async());
    "Gpu::show_cursor" (gpu: &mut Gpu, scanout: Scanout, hot_spot: Point) => gpu.show_cursor(scanout, hot_spot);
    "Gpu::drop" (gpu: Gpu) => drop(gpu);
}
