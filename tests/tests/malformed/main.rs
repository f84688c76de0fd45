//! Malformed rings: the catalogue, the templates, and generated cases.

mod catalogue;
mod generator;
mod safety;
mod templates;
#[cfg(target_pointer_width = "64")]
mod vsock_example;

use virtq::wire::{DeviceAddress, Features, RingFormat};
use virtq_emu::guest::malformed::{Generator, Template};

const RAM: (DeviceAddress, usize) = (DeviceAddress::new(1 << 32), 1 << 20);
const FORMATS: [RingFormat; 2] = [RingFormat::Split, RingFormat::Packed];

/// A generator of both formats and of sequences.
fn create_generator(template: Template) -> Generator {
    let mut generator = Generator::new(template);
    generator.features |= Features::RING_PACKED;
    generator.sequences = true;
    generator
}
