//! The console driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::console::{Input, Output, Ports};
use virtq::dma::PoolPlatform;
use virtq::{Console, Mmio, Spin};

footprint::entry_points! {
    "Console::new" (transport: Mmio, platform: PoolPlatform) => Console::new(transport, platform);
    "console::Input::read" (input: &mut Input, data: &mut [u8]) => input.read(data, Spin);
    "console::Input::read_async" (input: &mut Input, data: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, input.read_async(data));
    "console::Output::write" (output: &mut Output, data: &[u8]) => output.write(data, Spin);
    "console::Output::write_async" (output: &mut Output, data: &[u8], context: &mut Context<'_>) =>
        block_on(context, output.write_async(data));
    "Console::drop" (console: Console) => drop(console);
    "Ports::new" (transport: Mmio, platform: PoolPlatform) => Ports::new(transport, platform);
    "Ports::open" (ports: &mut Ports, name: &str) => ports.open(name, Spin);
    "Ports::open_async" (ports: &mut Ports, name: &str, context: &mut Context<'_>) =>
        block_on(context, ports.open_async(name));
}
