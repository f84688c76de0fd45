//! Block, network, display and input: each is set up, used and dropped.

#![no_std]
#![no_main]

use core::hint::black_box;

use footprint::probe;
use virtq::gpu::Scanout;
use virtq::{Blk, Error, Gpu, Input, Net, Spin};

#[unsafe(no_mangle)]
fn _start(bases: &[usize; 4], sector: u64, data: &mut [u8]) -> Result<(), Error> {
    let (transport, platform) = probe(bases[0])?;
    let mut disk = Blk::new(transport, platform)?;
    disk.read(sector, data, Spin)?;
    disk.write(sector, data, Spin)?;
    disk.flush(Spin)?;

    let (transport, platform) = probe(bases[1])?;
    let mut net = Net::new(transport, platform)?;
    net.tx.send(data, Spin)?;
    black_box(net.rx.try_receive(data)?);

    let (transport, platform) = probe(bases[2])?;
    let mut gpu = Gpu::new(transport, platform)?;
    black_box(gpu.fit(Scanout(0), Spin)?.pixels_mut());
    gpu.flush(Spin)?;

    let (transport, platform) = probe(bases[3])?;
    black_box(Input::new(transport, platform)?.try_next_event()?);
    Ok(())
}
