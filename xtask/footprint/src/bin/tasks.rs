//! A disk under `async`.

#![no_std]
#![no_main]

use core::pin::pin;
use core::task::{Context, Poll};

use virtq::{Blk, Error};

#[unsafe(no_mangle)]
fn _start(
    base: usize,
    sector: u64,
    data: &mut [u8],
    context: &mut Context<'_>,
) -> Result<(), Error> {
    let (transport, platform) = footprint::probe(base)?;
    let disk = Blk::new(transport, platform)?;
    let interrupts = disk.device().interrupts();
    let mut task = pin!(async {
        disk.read_async(sector, data).await?;
        disk.write_async(sector, data).await?;
        disk.flush_async().await
    });
    loop {
        if let Poll::Ready(outcome) = task.as_mut().poll(context) {
            return outcome;
        }
        interrupts.handle();
    }
}
