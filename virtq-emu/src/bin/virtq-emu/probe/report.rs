//! The results of a run, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::os::unix::process::ExitStatusExt;

use itertools::Itertools;
use serde::Serialize;
use strum::VariantArray;
use virtq_emu::guest::malformed::Case;
use virtq_emu::guest::vhost_user::probe::{Outcome, Reaction};

/// Lines of a finding's standard error in the text report. JSON and JUnit have all that was kept.
const MAX_STDERR_LINES: usize = 12;

/// Replaces each character that a terminal would act on, or that XML forbids, with its escape sequence.
/// Line feeds stay.
pub fn escape_text(text: &str) -> String {
    let escape = |character: char| match character {
        '\n' | '\\' | '\'' | '"' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

#[derive(Default, Serialize)]
pub struct Report {
    pub device: String,
    pub queue: u16,
    /// What the back end returned for each of the template's valid requests.
    pub used_lengths: Vec<u32>,
    pub seconds: f64,
    pub ring_count: usize,
    pub served_request_count: usize,
    pub verdicts: BTreeMap<String, usize>,
    pub rings: Vec<RingRecord>,
    pub findings: Vec<FindingRecord>,
    /// Why the run ended early, or tested nothing.
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct RingRecord {
    #[serde(skip)]
    pub reaction: Reaction,
    pub id: String,
    /// The command line that offers the ring again.
    pub command: Option<String>,
    pub verdict: String,
    pub evidence: String,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    pub stderr: String,
}

#[derive(Serialize)]
pub struct FindingRecord {
    #[serde(flatten)]
    pub ring: RingRecord,
    pub ring_count: usize,
    pub known: bool,
    pub reproduced: bool,
    pub file: Option<String>,
    pub drawing: String,
    pub case: Case,
}

impl RingRecord {
    pub fn new(id: String, command: Option<String>, outcome: &Outcome) -> Self {
        Self {
            reaction: outcome.reaction,
            id,
            command,
            verdict: outcome.reaction.to_string(),
            evidence: outcome.evidence.clone(),
            exit_status: outcome.exit_status.and_then(|status| status.code()),
            signal: outcome.exit_status.and_then(|status| status.signal()),
            stderr: outcome.stderr.clone(),
        }
    }
}

impl Display for RingRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let command = self.command.as_ref().unwrap_or(&self.id);
        let evidence = escape_text(&self.evidence).replace('\n', " ");
        write!(f, "{:10}  {command}  # {evidence}", self.verdict)
    }
}

impl Display for FindingRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ring, ring_count, .. } = self;
        let label = if self.known { "known" } else { "finding" };
        writeln!(f, "{label:10}  {}, on {ring_count} of the rings", ring.id)?;
        let mut lines = vec![escape_text(&ring.evidence)];
        lines.extend((!self.reproduced).then(|| "a second run did not confirm it".into()));
        if !self.known {
            lines.extend(self.drawing.lines().map(String::from));
            let stderr = escape_text(ring.stderr.trim());
            let lines_kept = stderr.lines().tail(MAX_STDERR_LINES);
            lines.extend(lines_kept.map(|line| format!("stderr: {line}")));
        }
        lines.extend(ring.command.as_ref().map(|command| format!("replay: {command}")));
        write!(f, "  {}", lines.join("\n  "))
    }
}

impl Report {
    pub fn format_totals(&self) -> String {
        let format_count = |reaction: &Reaction| {
            format!("{} {reaction}", self.verdicts.get(&reaction.to_string()).unwrap_or(&0))
        };
        format!("{:10}  {}", "total", Reaction::VARIANTS.iter().map(format_count).join(", "))
    }
}
