//! The clock driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::rtc::{ClockId, Command};
use virtq::{Mmio, Rtc, Spin};

footprint::entry_points! {
    "Rtc::new" (transport: Mmio, platform: PoolPlatform) => Rtc::new(transport, platform);
    "Rtc::call" (rtc: &mut Rtc, clock: ClockId) => rtc.call(Command::read(clock), Spin);
    "Rtc::call_async" (rtc: &mut Rtc, clock: ClockId, context: &mut Context<'_>) =>
        block_on(context, rtc.call_async(Command::read(clock)));
    "Rtc::drop" (rtc: Rtc) => drop(rtc);
}
