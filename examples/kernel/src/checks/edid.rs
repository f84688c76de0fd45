//! A display's EDID. The host decodes the same bytes with another parser.

use virtq::dma::AnyPlatform;
use virtq::gpu::Scanout;
use virtq::{AnyTransport, Error, Gpu, Halt, Spin};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

const MAIN: Scanout = Scanout(0);

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut gpu = Gpu::new(transport, platform)?;
    attach(gpu.device());
    let edid = gpu.edid(MAIN, Spin)?;
    let preferred = edid.preferred_mode().expect("QEMU has a preferred mode");
    println!("preferred mode: {preferred}");
    println!("edid: {:?}", edid.as_bytes());
    println!(
        "modes: {}",
        core::fmt::from_fn(|f| edid.modes().try_for_each(|mode| write!(f, "{mode} ")))
    );
    assert_eq!(interrupts::block_on(gpu.edid_async(MAIN))?.preferred_mode(), Some(preferred));
    repeat_until_interrupted(|| {
        assert_eq!(gpu.edid(MAIN, Halt(arch::sleep))?.preferred_mode(), Some(preferred));
        Ok(())
    })
}
