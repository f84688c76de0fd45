//! A fault of a back end, and what makes two of them the same.

use std::process::ExitStatus;

use super::outcome::{Outcome, Reaction};
use crate::guest::malformed::Case;
use crate::rules::Rule;

/// The most bytes in the part of an id that follows the verdict.
const MAX_ID_LEN: usize = 100;

/// A fault of the back end, with the smallest case that shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// A name of lowercase letters, digits and hyphens. Rings with the same fault give the same id.
    pub id: String,
    /// The shrunk case.
    pub case: Case,
    /// What the back end did with `case`.
    pub outcome: Outcome,
    /// How many of the campaign's rings showed it.
    pub ring_count: usize,
    /// Whether a second run of `case` showed it too. If not, it depends on timing or on earlier rings.
    pub is_reproduced: bool,
    /// The first rule that `case` breaks.
    pub(super) rule: Option<&'static Rule>,
}

/// The part of an outcome that stays the same while its case is shrunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symptom<'a> {
    /// This alone identifies a fault. Whether the process then exits can depend on timing.
    CrashAt(&'a str),
    Exit(ExitStatus),
    Other(Reaction),
}

impl<'a> Symptom<'a> {
    pub(super) fn from_outcome(outcome: &'a Outcome) -> Self {
        match (&outcome.crash_location, outcome.exit_status) {
            (Some(location), _) => Self::CrashAt(location),
            (None, Some(status)) if outcome.reaction == Reaction::Died => Self::Exit(status),
            _ => Self::Other(outcome.reaction),
        }
    }
}

/// `signature` describes the shrunk case.
pub(super) fn format_id(outcome: &Outcome, signature: &str) -> String {
    let text = match Symptom::from_outcome(outcome) {
        // A dependency's path starts with directories that differ between machines.
        Symptom::CrashAt(location) => match location.split_once("/registry/src/") {
            Some((_, path)) => path.split_once('/').map_or(path, |(_, path)| path).into(),
            None => location.trim_start_matches("panicked at ").into(),
        },
        Symptom::Exit(status) => format!("{status} {signature}").replace(" (core dumped)", ""),
        Symptom::Other(_) => signature.into(),
    };
    let words = text.split(|character: char| !character.is_ascii_alphanumeric());
    let mut words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    // A rule's id may start with the ring format, as the signature does.
    words.dedup_by(|word, previous| word == previous && matches!(*word, "split" | "packed"));
    let slug = format!("-{}", words.join("-").to_lowercase());
    // A location's end says the most, so whole words are dropped from its start.
    let end = &slug[slug.len().saturating_sub(MAX_ID_LEN)..];
    format!("{}-{}", outcome.reaction, end.split_once('-').map_or(end, |(_, rest)| rest))
}
