//! The valid cases that try each legal framing, and their names in a finding.

use virtq::wire::RingFormat;

use super::prober::Probe;
use crate::guest::malformed::{Case, Framing, Layout, Template};

/// Clear of zero and of the wrap, in any ring.
const NONZERO_START_INDEX: u16 = 1;

/// A valid case in each framing, and then one with no framing of its own and a nonzero start index.
pub(super) fn list_framing_cases(
    probe: &Probe,
    template: &Template,
    format: RingFormat,
) -> impl Iterator<Item = (Option<Framing>, Case)> + use<> {
    let mut generator = probe.create_generator(format);
    generator.template = template.clone();
    let resumed = probe.baseline.find_valid_ring(format).and_then(|ring| {
        let mut case = generator.generate_valid(format, ring.framing)?;
        case.start_index = NONZERO_START_INDEX;
        Some((None, case))
    });
    let generate = move |framing| Some((Some(framing), generator.generate_valid(format, framing)?));
    Framing::ALL.into_iter().filter_map(generate).chain(resumed)
}

fn format_framing_name(framing: Framing) -> String {
    format!("framing {framing}")
}

/// The name and summary of `case`, if it is one of [`list_framing_cases`].
pub(super) fn find_framing_name(probe: &Probe, case: &Case) -> Option<(String, &'static str)> {
    // A saved case may differ from this run's template in `allow_writes`.
    let mut cases = list_framing_cases(probe, &case.template, case.format);
    let (framing, _) = cases.find(|entry| entry.1 == *case)?;
    Some(match framing {
        Some(framing) => (format_framing_name(framing), framing.summary()),
        None => ("start index".into(), "a ring that starts from a nonzero index"),
    })
}

/// The name of the framing of each request that has an indirect table in a legal position.
pub(super) fn list_table_framing_names(case: &Case) -> impl Iterator<Item = String> {
    let framings = case.requests().filter_map(|request| match request.layout {
        Layout::Indirect => Some(Framing::Indirect),
        Layout::IndirectTail => Some(Framing::IndirectTail),
        _ => None,
    });
    framings.map(format_framing_name)
}
