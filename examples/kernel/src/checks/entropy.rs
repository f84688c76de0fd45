//! Entropy. Each style of call reads some, and prints it for the host to find in its file.

use virtq::dma::AnyPlatform;
use virtq::{AnyTransport, Error, Halt, Rng, Spin};

use super::{Check, attach, repeat_until_interrupted};
use crate::{arch, interrupts};

pub const CHECKS: &[Check] = &[check_driver];

fn check_driver(transport: AnyTransport, platform: AnyPlatform) -> Result<(), Error> {
    let mut rng = Rng::new(transport, platform)?;
    attach(rng.device());

    for _ in 0..8 {
        print_entropy(|bytes| rng.read(bytes, Spin))?;
        print_entropy(|bytes| {
            loop {
                if let Some(len) = rng.try_read(bytes)? {
                    return Ok(len);
                }
            }
        })?;
    }
    repeat_until_interrupted(|| print_entropy(|bytes| rng.read(bytes, Halt(arch::sleep))))?;
    repeat_until_interrupted(|| print_entropy(|bytes| interrupts::block_on(rng.read_async(bytes))))
}

fn print_entropy(read: impl FnOnce(&mut [u8]) -> Result<usize, Error>) -> Result<(), Error> {
    let mut bytes = [0; 48];
    let len = read(&mut bytes)?;
    println!("entropy: {:?}", &bytes[..len]);
    Ok(())
}
