//! Many rings on one back end: choosing them, and shrinking and merging the findings.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use fastrand::Rng;
use virtq::wire::RingFormat;

use super::finding::{Finding, Symptom, format_id};
use super::framings::{find_framing_name, list_framing_cases, list_table_framing_names};
use super::outcome::{Outcome, ProbeError, Reaction};
use super::output::strip_values;
use super::prober::Probe;
use crate::guest::malformed::{Case, Generator};
use crate::rules::{Rule, Violation};

const MAX_CORPUS_LEN: usize = 4096;

/// Each run of a hang costs a timeout, so shrinking uses this one. The result is confirmed with the full one.
const SHRINK_TIMEOUT: Duration = Duration::from_millis(300);

/// The queue sizes to try, above that of the valid ring. vhost-user has no message for a back end's limit.
const LARGER_QUEUE_SIZES: [u16; 2] = [128, 256];

/// A series of rings on one [`Probe`], and the distinct findings among them.
///
/// ```no_run
/// use std::process::Command;
/// use virtq_emu::guest::vhost_user::probe::{Campaign, Probe, Settings};
///
/// let mut command = Command::new("my-disk");
/// command.args(["--socket", "disk.sock"]);
/// let probe = Probe::spawn("disk.sock", command, Settings::default())?;
/// let mut campaign = Campaign::new(&probe, 7);
/// campaign.check_framings()?;
/// for _ in 0..10_000 {
///     campaign.run_next_case()?;
/// }
/// assert!(campaign.findings().is_empty(), "{:#?}", campaign.findings());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Campaign<'a> {
    /// The most time to spend on shrinking one finding. The default is 10 seconds.
    pub shrink_time: Duration,
    probe: &'a Probe,
    rng: Rng,
    generators: Vec<(RingFormat, Generator)>,
    /// Cases to mutate. Each made the back end do or print something new.
    corpus: Vec<Case>,
    behaviors: HashSet<u64>,
    hasher: RandomState,
    findings: Vec<Finding>,
    /// The finding that each case shrank to, by the id that it had before shrinking.
    finding_indices: HashMap<String, usize>,
    reaction_counts: BTreeMap<Reaction, usize>,
    served_count: usize,
    is_serving: bool,
}

impl<'a> Campaign<'a> {
    /// `seed` selects the cases of [`run_next_case`](Self::run_next_case).
    pub fn new(probe: &'a Probe, seed: u64) -> Self {
        let formats = probe.formats().into_iter();
        Self {
            shrink_time: Duration::from_secs(10),
            probe,
            rng: Rng::with_seed(seed),
            generators: formats.map(|format| (format, probe.create_generator(format))).collect(),
            corpus: Vec::new(),
            behaviors: HashSet::new(),
            hasher: RandomState::new(),
            findings: Vec::new(),
            finding_indices: HashMap::new(),
            reaction_counts: BTreeMap::new(),
            served_count: 0,
            is_serving: true,
        }
    }

    /// The distinct findings so far, in the order found.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The number of rings with each verdict. The runs that shrink a finding are left out.
    pub fn reaction_counts(&self) -> &BTreeMap<Reaction, usize> {
        &self.reaction_counts
    }

    /// The number of valid requests that the back end completed in those rings.
    pub fn served_count(&self) -> usize {
        self.served_count
    }

    /// False once the back end has stopped serving, with no command to start it again.
    pub fn is_serving(&self) -> bool {
        self.is_serving
    }

    /// Offers valid requests in each legal framing, and from a nonzero index. One that the back end
    /// does not serve is a finding, and later cases avoid it. Until this is called they use one framing.
    /// It also finds how large a queue the back end takes.
    pub fn check_framings(&mut self) -> Result<(), ProbeError> {
        for index in 0..self.generators.len() {
            let (format, mut generator) = self.generators[index].clone();
            for (framing, case) in list_framing_cases(self.probe, &generator.template, format) {
                if !self.is_serving || self.probe.settings.is_interrupted() {
                    return Ok(());
                }
                let outcome = self.probe.offer_case(&case)?;
                match (framing, outcome.reaction == Reaction::Served) {
                    (Some(framing), true) if !generator.framings.contains(&framing) => {
                        generator.framings.push(framing);
                    }
                    (None, false) => generator.start_at_zero = true,
                    _ => {}
                }
                if outcome.reaction.is_finding() {
                    self.record_outcome(&case, &outcome)?;
                }
            }
            if self.is_serving {
                generator.max_queue_size = self.measure_max_queue_size(format)?;
            }
            self.generators[index].1 = generator;
        }
        Ok(())
    }

    /// A back end may refuse a large queue, so only its crash or hang on one is a finding.
    fn measure_max_queue_size(&mut self, format: RingFormat) -> Result<u16, ProbeError> {
        let valid_ring = self.probe.baseline.find_valid_ring(format).expect("the format is probed");
        let mut max_size = valid_ring.case.queue_size;
        for size in LARGER_QUEUE_SIZES {
            let mut case = valid_ring.case.clone();
            case.queue_size = size.max(max_size);
            let outcome = self.probe.offer_case(&case)?;
            match outcome.reaction {
                Reaction::Served => max_size = case.queue_size,
                Reaction::Rejected => break,
                _ => return self.record_outcome(&case, &outcome).map(|()| max_size),
            }
        }
        Ok(max_size)
    }

    /// The case that `seed` gives, if `format` is probed.
    pub fn generate_case(&self, format: RingFormat, seed: u64) -> Option<Case> {
        let (generator, mut rng) = (self.find_generator(format)?, Rng::with_seed(seed));
        std::iter::repeat_with(|| generator.generate(rng.u64(..)))
            .find(|case| case.format == format)
    }

    /// Offers a new case, or a mutation of one that made the back end do something new.
    pub fn run_next_case(&mut self) -> Result<Outcome, ProbeError> {
        loop {
            let seed = self.rng.u64(..);
            let case = match self.rng.choice(&self.corpus).filter(|_| self.rng.bool()) {
                Some(case) => {
                    self.find_generator(case.format).map(|generator| generator.mutate(case, seed))
                }
                None => {
                    let format = self.generators[self.rng.usize(..self.generators.len())].0;
                    self.generate_case(format, seed)
                }
            };
            if let Some(case) = case.filter(|case| self.is_worth_running(case)) {
                return self.run_case(&case);
            }
        }
    }

    /// Offers `case`. A new finding is shrunk before this returns.
    pub fn run_case(&mut self, case: &Case) -> Result<Outcome, ProbeError> {
        let outcome = self.probe.offer_case(case)?;
        self.record_outcome(case, &outcome)?;
        Ok(outcome)
    }

    /// Offers a saved case, which is not shrunk again, and returns the finding that it shows.
    pub fn replay_case(&mut self, case: &Case) -> Result<(Outcome, Option<&Finding>), ProbeError> {
        if case.needs_allow_writes() && !self.probe.settings.template.allow_writes {
            return Err(ProbeError::UnusableCase("it may change the back end's data".into()));
        }
        let outcome = self.probe.offer_case(case)?;
        self.count_outcome(&outcome);
        let index = match outcome.reaction.is_finding() {
            true => Some(self.merge_finding(case.clone(), outcome.clone(), true)?),
            false => None,
        };
        Ok((outcome, index.map(|index| &self.findings[index])))
    }

    fn find_generator(&self, format: RingFormat) -> Option<&Generator> {
        self.generators.iter().find(|entry| entry.0 == format).map(|entry| &entry.1)
    }

    /// A repeat of a known hang would cost a timeout, so most cases that break its rule are skipped.
    fn is_worth_running(&mut self, case: &Case) -> bool {
        let mut hangs =
            self.findings.iter().filter(|finding| finding.outcome.reaction == Reaction::Hung);
        let may_hang = hangs.any(|hang| hang.rule.is_some() && hang.rule == find_rule(case));
        self.find_generator(case.format).is_some() && (!may_hang || self.rng.u8(..) == 0)
    }

    fn count_outcome(&mut self, outcome: &Outcome) {
        *self.reaction_counts.entry(outcome.reaction).or_default() += 1;
        self.served_count += outcome.served_count;
        self.is_serving &= outcome.survived;
    }

    fn record_outcome(&mut self, case: &Case, outcome: &Outcome) -> Result<(), ProbeError> {
        self.count_outcome(outcome);
        let plan = Probe::build_plan(case)?;
        let rule = plan.violation.as_ref().map(Violation::rule);
        if !outcome.reaction.is_finding() {
            self.update_corpus(case, rule, outcome);
            return Ok(());
        }
        let (symptom, is_framing_case) =
            (Symptom::from_outcome(outcome), find_framing_name(self.probe, case).is_some());
        let unshrunk_id = format_id(outcome, plan.signature());
        // A mutation can give a request a layout that is already known to fail.
        let framing_ids =
            Vec::from_iter(list_table_framing_names(case).map(|name| format_id(outcome, &name)));
        let is_duplicate = |finding: &Finding| {
            let is_same_rule =
                rule.is_some() && (finding.rule, finding.case.format) == (rule, case.format);
            Symptom::from_outcome(&finding.outcome) == symptom
                && (is_same_rule
                    || framing_ids.contains(&finding.id)
                    || matches!(symptom, Symptom::CrashAt(_)))
        };
        let similar = self.finding_indices.get(&unshrunk_id).copied().filter(|_| !is_framing_case);
        if let Some(index) = similar.or_else(|| self.findings.iter().position(is_duplicate)) {
            self.findings[index].ring_count += 1;
            return Ok(());
        }
        // A framing is the finding itself, and is as small as it can be.
        let shrunk = if is_framing_case { None } else { self.shrink_case(case, symptom) };
        let timeout = self.probe.settings.timeout;
        let confirmed = shrunk
            .or_else(|| Some((case.clone(), self.reproduce_symptom(case, symptom, timeout)?)));
        let Some((case, outcome)) = confirmed else {
            return self.merge_finding(case.clone(), outcome.clone(), false).map(drop);
        };
        let index = self.merge_finding(case, outcome, true)?;
        self.finding_indices.extend((!is_framing_case).then_some((unshrunk_id, index)));
        Ok(())
    }

    /// With no coverage from the back end, its verdict and messages are the only sign of a new path.
    fn update_corpus(&mut self, case: &Case, rule: Option<&Rule>, outcome: &Outcome) {
        let evidence =
            (outcome.reaction, strip_values(&outcome.evidence), rule.map(|rule| rule.id));
        let messages = outcome.stderr.lines().map(|line| self.hasher.hash_one(strip_values(line)));
        if self.corpus.len() < MAX_CORPUS_LEN {
            let known_count = self.behaviors.len();
            self.behaviors.extend(messages.chain([self.hasher.hash_one(evidence)]));
            self.corpus.extend((self.behaviors.len() > known_count).then(|| case.clone()));
        }
    }

    /// Returns a smaller case that a further run has confirmed, with the outcome of that run.
    fn shrink_case(&mut self, case: &Case, symptom: Symptom<'_>) -> Option<(Case, Outcome)> {
        let (start, full_timeout) = (Instant::now(), self.probe.settings.timeout);
        let short_timeout = SHRINK_TIMEOUT + 10 * self.probe.baseline.latency.unwrap_or_default();
        let is_hang = symptom == Symptom::Other(Reaction::Hung);
        // On a loaded machine any ring can exceed the short timeout, and the confirmation then fails.
        let short_timeout = (is_hang && short_timeout < full_timeout).then_some(short_timeout);
        short_timeout.into_iter().chain([full_timeout]).find_map(|timeout| {
            let shrunk = case.shrink(|smaller| {
                start.elapsed() < self.shrink_time
                    && self.reproduce_symptom(smaller, symptom, timeout).is_some()
            });
            let shrunk = (shrunk != *case).then_some(shrunk)?;
            self.reproduce_symptom(&shrunk, symptom, full_timeout).map(|outcome| (shrunk, outcome))
        })
    }

    /// Offers `case` without counting it, and returns the outcome if it has `symptom`.
    fn reproduce_symptom(
        &mut self,
        case: &Case,
        symptom: Symptom<'_>,
        timeout: Duration,
    ) -> Option<Outcome> {
        if !self.is_serving || self.probe.settings.is_interrupted() {
            return None;
        }
        let outcome = self.probe.offer_with_timeout(case, timeout).ok()?;
        // A short timeout does not show that the back end is gone.
        self.is_serving &= outcome.survived || timeout < self.probe.settings.timeout;
        (Symptom::from_outcome(&outcome) == symptom).then_some(outcome)
    }

    /// Returns the index of the finding.
    fn merge_finding(
        &mut self,
        case: Case,
        mut outcome: Outcome,
        is_reproduced: bool,
    ) -> Result<usize, ProbeError> {
        let id = match find_framing_name(self.probe, &case) {
            Some((name, summary)) => {
                outcome.evidence += &format!(" ({name}: {summary})");
                format_id(&outcome, &name)
            }
            // The signature of a case that could not be shrunk is as good as random.
            None if !is_reproduced => format_id(&outcome, "not reproduced"),
            None => format_id(&outcome, Probe::build_plan(&case)?.signature()),
        };
        let index =
            self.findings.iter().position(|finding| finding.id == id).unwrap_or_else(|| {
                let rule = find_rule(&case).filter(|_| is_reproduced);
                self.findings.push(Finding {
                    id,
                    case,
                    outcome,
                    ring_count: 0,
                    is_reproduced,
                    rule,
                });
                self.findings.len() - 1
            });
        self.findings[index].ring_count += 1;
        Ok(index)
    }
}

fn find_rule(case: &Case) -> Option<&'static Rule> {
    Some(Probe::build_plan(case).ok()?.violation?.rule())
}
