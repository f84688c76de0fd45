//! The block driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::blk::Request;
use virtq::dma::{DirectDma, PoolPlatform};
use virtq::{Blk, Mmio, Spin};

footprint::entry_points! {
    "Blk::new" (transport: Mmio, platform: PoolPlatform) => Blk::new(transport, platform);
    "DirectDma + Blk::new" (transport: Mmio, platform: DirectDma<PoolPlatform>) =>
        Blk::new(transport, platform);
    "Blk::read" (disk: &mut Blk, sector: u64, data: &mut [u8]) => disk.read(sector, data, Spin);
    "Blk::read_async" (disk: &mut Blk, sector: u64, data: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, disk.read_async(sector, data));
    "Blk::write" (disk: &mut Blk, sector: u64, data: &[u8]) => disk.write(sector, data, Spin);
    "Blk::write_async" (disk: &mut Blk, sector: u64, data: &[u8], context: &mut Context<'_>) =>
        block_on(context, disk.write_async(sector, data));
    "Blk::flush" (disk: &mut Blk) => disk.flush(Spin);
    "Blk::flush_async" (disk: &mut Blk, context: &mut Context<'_>) =>
        block_on(context, disk.flush_async());
    "Blk::discard" (disk: &mut Blk, start: u64, end: u64) => disk.discard(start..end, Spin);
    "Blk::id" (disk: &mut Blk) => disk.id(Spin);
    "Blk::call" (disk: &mut Blk, request: Request) => disk.call(request, Spin);
    "Blk::call_async" (disk: &mut Blk, request: Request, context: &mut Context<'_>) =>
        block_on(context, disk.call_async(request));
    "Blk::submit" (disk: &mut Blk, request: Request) => disk.submit(request);
    "Blk::pop" (disk: &mut Blk) => disk.pop();
    "Blk::drop" (disk: Blk) => drop(disk);
}
