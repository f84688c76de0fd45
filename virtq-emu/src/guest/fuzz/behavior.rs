//! What a driver may expect of the device in a fuzz run.

use virtq::{Spin, Wait};

use super::input::FuzzInput;
use crate::Personality;
use crate::faults::{Fault, Quirk};

/// How the device behaves in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceBehavior {
    /// It conforms to the standard, and completes each request at once.
    Prompt,
    /// It conforms, and has every [`Quirk`].
    Awkward,
    /// It [mutates](super::MutatingDevice) its responses and configuration, and may inject any [`Fault`]
    /// but `EndlessReset`, under which a correct driver leaks.
    Hostile,
}

impl DeviceBehavior {
    /// Every variant.
    pub const ALL: [Self; 3] = [Self::Prompt, Self::Awkward, Self::Hostile];

    /// The timeout for one call of a `virtq` driver: 10,000 polls of a conforming device, and 8 of a
    /// hostile one, which may never respond.
    pub fn timeout(self) -> impl Wait + use<> {
        let mut polls = 0..if self == Self::Hostile { 8 } else { 10_000 };
        Spin.until(move || polls.next().is_none())
    }
}

/// Selects one of `behaviors`, and a personality for it with no quirk or fault of `excluded`.
pub(super) fn choose_personality(
    input: &mut FuzzInput<'_>,
    behaviors: &[DeviceBehavior],
    excluded: Personality,
) -> (DeviceBehavior, Personality) {
    use DeviceBehavior::{Awkward, Hostile, Prompt};
    let weighted = [Prompt, Awkward, Awkward, Hostile, Hostile, Hostile, Hostile, Hostile];
    let mut choices = Vec::from_iter(weighted.into_iter().enumerate());
    choices.retain(|(_, behavior)| behaviors.contains(behavior));
    let ((index, behavior), seed) = (input.choose(&choices), input.read_u8().into());
    let personality = match index {
        0 => Personality::default(),
        1 | 2 => Personality::awkward(seed),
        3 => Personality::hostile(seed),
        4 => Personality::awkward(seed).with(Personality::hostile(seed)),
        5 => Personality::from(input.choose(Fault::ALL)).seed(seed).after(seed % 4),
        _ => Personality::default().seed(seed),
    };
    let personality = personality.without(excluded).without(Fault::EndlessReset);
    // Responses are mutated while their completions are held, and this quirk holds them.
    (behavior, if behavior == Hostile { personality.with(Quirk::Batch) } else { personality })
}
