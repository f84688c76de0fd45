//! The work of `four_drivers.rs`, with `virtio-drivers`.

#![no_std]
#![no_main]

use core::hint::black_box;

use footprint::peer::{Disk, Gpu, Input, NET_BUFFER_LEN, Net, probe};
use virtio_drivers::Result;
use virtio_drivers::device::net::TxBuffer;

#[unsafe(no_mangle)]
fn _start(bases: &[usize; 4], sector: usize, data: &mut [u8]) -> Result {
    let mut disk = Disk::new(probe(bases[0])?)?;
    disk.read_blocks(sector, data)?;
    disk.write_blocks(sector, data)?;
    disk.flush()?;

    let mut net = Net::new(probe(bases[1])?, NET_BUFFER_LEN)?;
    net.send(TxBuffer::from(data))?;
    let frame = net.receive()?;
    black_box(frame.packet());
    net.recycle_rx_buffer(frame)?;

    let mut gpu = Gpu::new(probe(bases[2])?)?;
    black_box(gpu.setup_framebuffer()?);
    gpu.flush()?;

    black_box(Input::new(probe(bases[3])?)?.pop_pending_event());
    Ok(())
}
