//! The sound driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::sound::{Control, Params, Stream};
use virtq::{Mmio, Sound, Spin};

footprint::entry_points! {
    "Sound::new" (transport: Mmio, platform: PoolPlatform) => Sound::new(transport, platform);
    "Control::open" (control: &mut Control, id: u32, params: Params) => control.open(id, params, Spin);
    "sound::Stream::write_all" (stream: &mut Stream, frames: &[u8]) => stream.write_all(frames, Spin);
    "sound::Stream::read_exact_async" (stream: &mut Stream, frames: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, stream.read_exact_async(frames));
    "sound::Stream::drop" (stream: Stream) => drop(stream);
}
