//! The entry points of `virtio-drivers`, each under the name of virtq's counterpart.

#![no_std]
#![no_main]

use footprint::peer::{Disk, Gpu, Input, NET_BUFFER_LEN, Net};
use virtio_drivers::device::net::TxBuffer;
use virtio_drivers::transport::mmio::MmioTransport;

footprint::entry_points! {
    "Blk::new" (transport: MmioTransport<'static>) => Disk::new(transport);
    "Blk::read" (disk: &mut Disk, sector: usize, data: &mut [u8]) => disk.read_blocks(sector, data);
    "Blk::write" (disk: &mut Disk, sector: usize, data: &[u8]) => disk.write_blocks(sector, data);
    "Blk::flush" (disk: &mut Disk) => disk.flush();
    "Net::new" (transport: MmioTransport<'static>) => Net::new(transport, NET_BUFFER_LEN);
    "Tx::send" (net: &mut Net, frame: &[u8]) => net.send(TxBuffer::from(frame));
    "Gpu::new" (transport: MmioTransport<'static>) => Gpu::new(transport);
    "Gpu::fit" (gpu: &mut Gpu) => gpu.setup_framebuffer();
    "Gpu::flush" (gpu: &mut Gpu) => gpu.flush();
    "Input::new" (transport: MmioTransport<'static>) => Input::new(transport);
}
