//! The network driver's entry points.

#![no_std]
#![no_main]

use core::task::Context;

use footprint::block_on;
use virtq::dma::PoolPlatform;
use virtq::net::{Command, Control, Rx, Tx};
use virtq::{Mmio, Net, Spin};

footprint::entry_points! {
    "Net::new" (transport: Mmio, platform: PoolPlatform) => Net::new(transport, platform);
    "Tx::send" (tx: &mut Tx, frame: &[u8]) => tx.send(frame, Spin);
    "Tx::send_async" (tx: &mut Tx, frame: &[u8], context: &mut Context<'_>) =>
        block_on(context, tx.send_async(frame));
    "Rx::receive" (rx: &mut Rx, frame: &mut [u8]) => rx.receive(frame, Spin);
    "Rx::receive_async" (rx: &mut Rx, frame: &mut [u8], context: &mut Context<'_>) =>
        block_on(context, rx.receive_async(frame));
    "Control::send" (control: &mut Control, command: Command<'_>) => control.send(command, Spin);
    "Control::send_async" (control: &mut Control, command: Command<'_>, context: &mut Context<'_>) =>
        block_on(context, control.send_async(command));
    "Net::drop" (net: Net) => drop(net);
}
