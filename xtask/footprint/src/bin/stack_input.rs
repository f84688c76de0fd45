//! The input driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::input::Event;
use virtq::{Input, Mmio, Spin};

footprint::entry_points! {
    "Input::new" (transport: Mmio, platform: PoolPlatform) => Input::new(transport, platform);
    "Input::next_event" (input: &mut Input) => input.next_event(Spin);
    "Input::next_event_async" (input: &mut Input, context: &mut Context<'_>) =>
        block_on(context, input.next_event_async());
    "Input::send" (input: &mut Input, event: Event) => input.send(event, Spin);
    "Input::send_async" (input: &mut Input, event: Event, context: &mut Context<'_>) =>
        block_on(context, input.send_async(event));
    "Input::drop" (input: Input) => drop(input);
}
