//! A fault from the catalogue, and the ring that it generates.

use std::fmt;

use virtq::wire::{DeviceAddress, Features, QueueAreas, RingFormat};

use super::case::Case;
use super::catalogue::{Entry, FAULTS, Verdict};
use super::generator::Generator;
use super::limits::{InvalidRegion, validate_region};
use super::scenario::Scenario;
use super::template::{DeviceKind, Template};
use crate::rules::Rule;

/// Every fault that a ring of this format can have.
pub fn catalogue(format: RingFormat) -> impl Iterator<Item = Fault> + Clone {
    FAULTS.iter().filter_map(move |entry| {
        let rule = match format {
            RingFormat::Split => entry.split,
            RingFormat::Packed => entry.packed,
        };
        let Entry { name, summary, verdict, mutate, .. } = *entry;
        Some(Fault { name, summary, format, rule: rule?, verdict, mutate })
    })
}

/// One way for a ring to be invalid.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// A name that does not change between releases.
    pub name: &'static str,
    /// What is wrong, in a sentence.
    pub summary: &'static str,
    /// The format of its rings.
    pub format: RingFormat,
    /// The rule that it breaks.
    pub rule: &'static Rule,
    /// What a robust device does about it.
    pub verdict: Verdict,
    mutate: fn(&mut Scenario),
}

impl Fault {
    /// The fault in the [`catalogue`] with this name.
    pub fn named(format: RingFormat, name: &str) -> Option<Self> {
        catalogue(format).find(|fault| fault.name == name)
    }

    /// The fault that `seed` selects from the [`catalogue`], and a seed for its ring.
    pub fn random(format: RingFormat, seed: u64) -> (Self, u64) {
        let faults: Vec<_> = catalogue(format).collect();
        let mut rng = fastrand::Rng::with_seed(seed);
        (faults[rng.u32(..faults.len() as u32) as usize], rng.u32(..).into())
    }

    /// A ring with this fault and no other, at the start of `ram`. A seed gives the same ring on
    /// every host.
    ///
    /// `ram` is the start and length of a whole region of guest memory: some faults run past its end.
    pub fn ring(self, ram: (DeviceAddress, usize), seed: u64) -> Result<Ring, InvalidRegion> {
        validate_region(ram)?;
        let mut generator =
            Generator::new(Template::new(DeviceKind::Block).with_allow_writes(true));
        generator.memory_len = ram.1;
        let case = generator.generate_fault(self, seed);
        let plan = case.build(ram).expect("the catalogue's cases fit any valid region");
        Ok(Ring {
            fault: self,
            features: plan.features,
            areas: plan.areas,
            address: plan.address,
            bytes: plan.to_final_bytes(),
            sound_requests: plan.valid_count(),
        })
    }
}

impl Generator {
    /// A case with `fault` and no other, which starts at index 0. `seed` selects the queue's size, the
    /// valid requests before the fault, and the fault's position.
    pub fn generate_fault(&self, fault: Fault, seed: u64) -> Case {
        if self.template.device.validate().is_err() {
            return Case::new(self.template.clone(), fault.format, 1);
        }
        let mut scenario = Scenario::new(self, fault.format, seed);
        (fault.mutate)(&mut scenario);
        match fault.verdict {
            Verdict::RefuseQueue => scenario.into_empty_case(),
            Verdict::Stop | Verdict::Serve => scenario.into_case(),
        }
    }
}

/// An invalid ring, as the device finds it at the first kick.
///
/// Its requests are 16 readable zeroes and 513 writable bytes, split into descriptors at random, so to
/// a block device the valid ones are reads of sector 0.
#[derive(Clone)]
#[non_exhaustive]
pub struct Ring {
    /// What is wrong with it.
    pub fault: Fault,
    /// The ring features that were negotiated.
    pub features: Features,
    /// The queue's size and addresses.
    pub areas: QueueAreas,
    /// Where `bytes` go in guest memory.
    pub address: DeviceAddress,
    /// The ring, its tables and its buffers.
    pub bytes: Vec<u8>,
    /// How many valid requests come before the fault.
    pub sound_requests: usize,
}

impl Ring {
    /// As [`Fault::ring`], with the seed selecting the fault too.
    pub fn random(
        format: RingFormat,
        ram: (DeviceAddress, usize),
        seed: u64,
    ) -> Result<Self, InvalidRegion> {
        let (fault, seed) = Fault::random(format, seed);
        fault.ring(ram, seed)
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring")
            .field("fault", &self.fault.name)
            .field("features", &self.features)
            .field("areas", &self.areas)
            .field("sound_requests", &self.sound_requests)
            .finish_non_exhaustive()
    }
}
