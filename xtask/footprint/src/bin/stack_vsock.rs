//! The socket driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::vsock::{Address, Input, Listener, Output, Stream};
use virtq::{Mmio, Spin, Vsock};

footprint::entry_points! {
    "Vsock::new" (transport: Mmio, platform: PoolPlatform) => Vsock::new(transport, platform);
    "Vsock::connect" (vsock: &Vsock, peer: Address) => vsock.connect(peer, Spin);
    "Vsock::connect_async" (vsock: &Vsock, peer: Address, context: &mut Context<'_>) =>
        block_on(context, vsock.connect_async(peer));
    "Listener::accept" (listener: &mut Listener) => listener.accept(Spin);
    "Listener::accept_async" (listener: &mut Listener, context: &mut Context<'_>) =>
        block_on(context, listener.accept_async());
    "vsock::Input::read" (input: &mut Input, data: &mut [u8]) => input.read(data, Spin);
    "vsock::Input::read_async" (input: &mut Input, data: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, input.read_async(data));
    "vsock::Output::write" (output: &mut Output, data: &[u8]) => output.write(data, Spin);
    "vsock::Output::write_async" (output: &mut Output, data: &[u8], context: &mut Context<'_>) =>
        block_on(context, output.write_async(data));
    "Stream::close" (stream: Stream) => stream.close(Spin);
    "Vsock::drop" (vsock: Vsock) => drop(vsock);
}
