//! The rings of one run, in order, and the record of what each did.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::anyhow;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use virtq::wire::RingFormat;
use virtq_emu::guest::malformed::{Case, Fault, catalogue};
use virtq_emu::guest::vhost_user::probe::{Campaign, Probe, ProbeError};

use super::args::Args;
use super::case_files::save_finding;
use super::report::{FindingRecord, Report, RingRecord, escape_text};
use crate::status::{self, Failure};
use crate::units::Ring;

pub struct Run<'a> {
    args: &'a Args,
    probe: &'a Probe,
    campaign: Campaign<'a>,
    report: &'a mut Report,
    start: Instant,
    progress: ProgressBar,
    /// The file of each finding, by id.
    files: BTreeMap<String, PathBuf>,
    known_ids: BTreeSet<String>,
    listed_count: usize,
}

impl<'a> Run<'a> {
    pub fn new(
        args: &'a Args,
        probe: &'a Probe,
        campaign: Campaign<'a>,
        report: &'a mut Report,
    ) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {elapsed} {msg}");
        let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        let progress = progress.with_style(style.expect("the template is well formed"));
        let (files, known_ids, listed_count) = Default::default();
        Self {
            args,
            probe,
            campaign,
            report,
            start: Instant::now(),
            progress,
            files,
            known_ids,
            listed_count,
        }
    }

    /// Replays each known case. Its id is taken from that run, since an edit moves a panic's location.
    pub fn accept_known_cases(&mut self, cases: &[(PathBuf, Case)]) -> Result<(), Failure> {
        for (path, case) in cases {
            // A case that depends on timing may not fail now, and the saved name is its id then.
            self.known_ids.extend(path.file_stem().map(|stem| stem.to_string_lossy().into()));
            if !self.can_continue() {
                break;
            }
            let note = match self.campaign.replay_case(case) {
                Ok((_, Some(finding))) => {
                    self.known_ids.insert(finding.id.clone());
                    self.files.entry(finding.id.clone()).or_insert(path.clone());
                    continue;
                }
                Ok((outcome, None)) => format!("shows no finding now: {}", outcome.reaction),
                Err(ProbeError::UnusableCase(reason)) => format!("is not offered: {reason}"),
                Err(error) => return Err(self.convert_error(error)),
            };
            self.progress.suspend(|| status::note(format_args!("note: {path:?} {note}")));
        }
        Ok(())
    }

    pub fn replay_cases(&mut self, cases: &[(PathBuf, Case)]) -> Result<(), Failure> {
        self.progress.set_length(cases.len() as u64);
        for (path, case) in cases {
            if !self.can_continue() {
                break;
            }
            let (outcome, id) = match self.campaign.replay_case(case) {
                Ok((outcome, finding)) => (outcome, finding.map(|finding| finding.id.clone())),
                Err(error) => return Err(self.convert_error(error).context(format!("{path:?}"))),
            };
            id.map(|id| self.files.entry(id).or_insert(path.clone()));
            let command = self.args.format_replay_command(path, case);
            self.list_ring(RingRecord::new(path.display().to_string(), Some(command), &outcome))?;
        }
        Ok(())
    }

    /// Offers the rings that the options select.
    pub fn offer_rings(&mut self) -> Result<(), Failure> {
        let (args, formats) = (self.args, self.probe.formats());
        let mut faults: Vec<Fault> = formats.iter().copied().flat_map(catalogue).collect();
        faults.retain(|fault| !args.generated && args.fault.is_none_or(|name| name == fault.name));
        if let (Some(name), []) = (args.fault, &faults[..]) {
            let only = Ring::from(formats[0]);
            return Err(Failure::input(anyhow!("a {only} ring cannot have the fault `{name}`")));
        }
        let seed_count = match (args.fault, args.time) {
            _ if args.generated => 1,
            (None, None) => args.random,
            _ => 0,
        };
        let ring_count = seed_count.saturating_mul(formats.len()).saturating_add(faults.len());
        self.progress
            .set_length(args.time.map_or(ring_count as u64, |time| time.as_millis() as u64));

        if args.fault.is_none() {
            self.campaign.check_framings().map_err(|error| self.convert_error(error))?;
            self.save_findings()?;
        }
        for &fault in &faults {
            let case = self.probe.generate_fault(fault, args.seed);
            self.offer_listed_case(&case, &format!("--fault {}", fault.name), args.seed)?;
        }
        if self.has_expired() && self.listed_count < faults.len() {
            let note = format!(
                "warning: --time expired after {} of the catalogue's {} rings, so no ring was generated",
                self.listed_count,
                faults.len()
            );
            self.progress.suspend(|| status::note(note));
        }
        let mut rng = fastrand::Rng::with_seed(args.seed);
        for _ in 0..seed_count {
            if !self.can_continue() {
                break;
            }
            let seed = if args.generated { args.seed } else { rng.u32(..).into() };
            formats.iter().try_for_each(|&format| self.offer_generated_case(format, seed))?;
        }
        while args.time.is_some() && self.can_continue() {
            self.campaign.run_next_case().map_err(|error| self.convert_error(error))?;
            self.save_findings()?;
            self.update_progress();
        }
        Ok(())
    }

    fn offer_generated_case(&mut self, format: RingFormat, seed: u64) -> Result<(), Failure> {
        let case = self.campaign.generate_case(format, seed).expect("the format is probed");
        self.offer_listed_case(&case, "--generated", seed)
    }

    fn offer_listed_case(&mut self, case: &Case, selector: &str, seed: u64) -> Result<(), Failure> {
        if !self.can_continue() {
            return Ok(());
        }
        let outcome = self.campaign.run_case(case).map_err(|error| self.convert_error(error))?;
        let subject = selector.trim_start_matches("--fault ").trim_start_matches('-');
        let name = format!("{} {subject}, seed {seed}", Ring::from(case.format));
        let command = self.args.format_ring_command(case.format, selector, seed);
        self.list_ring(RingRecord::new(name, Some(command), &outcome))?;
        self.save_findings()
    }

    /// However short the time, one malformed ring is offered.
    fn can_continue(&self) -> bool {
        self.campaign.is_serving()
            && !self.probe.settings().is_interrupted()
            && (!self.has_expired() || self.listed_count == 0)
    }

    fn has_expired(&self) -> bool {
        self.args.time.is_some_and(|time| self.start.elapsed() >= time)
    }

    fn count_rings(&self) -> usize {
        self.campaign.reaction_counts().values().sum()
    }

    fn convert_error(&self, error: ProbeError) -> Failure {
        let message = anyhow!(escape_text(&error.to_string()));
        match error {
            ProbeError::UnusableCase(_) => Failure::input(message),
            _ => Failure::fault(message).context(format!("after {} rings", self.count_rings())),
        }
    }

    fn list_ring(&mut self, record: RingRecord) -> Result<(), Failure> {
        self.listed_count += 1;
        if !self.args.json {
            self.progress.suspend(|| status::print(&record))?;
        }
        if self.args.json || self.args.junit.is_some() {
            self.report.rings.push(record);
        }
        self.update_progress();
        Ok(())
    }

    fn update_progress(&self) {
        let (ring_count, elapsed) = (self.count_rings(), self.start.elapsed());
        let (rate, finding_count) =
            (ring_count as f64 / elapsed.as_secs_f64(), self.campaign.findings().len());
        self.progress
            .set_message(format!("{ring_count} rings, {rate:.0}/s, findings: {finding_count}"));
        self.progress.set_position(match self.args.time {
            Some(_) => elapsed.as_millis() as u64,
            None => ring_count as u64,
        });
    }

    /// Saves each new finding at once, so that a run that is killed loses none.
    fn save_findings(&mut self) -> Result<(), Failure> {
        for finding in self.campaign.findings() {
            if !self.files.contains_key(&finding.id) && !self.known_ids.contains(&finding.id) {
                let path = save_finding(&self.args.save, finding).map_err(Failure::input)?;
                self.files.insert(finding.id.clone(), path);
            }
        }
        Ok(())
    }

    /// Fills in the report, and fails if the run was cut short.
    pub fn finish(self) -> Result<(), Failure> {
        let counts = self.campaign.reaction_counts();
        self.report.ring_count = counts.values().sum();
        self.report.verdicts =
            counts.iter().map(|(reaction, &count)| (reaction.to_string(), count)).collect();
        self.report.served_request_count = self.campaign.served_count();
        self.report.used_lengths = self.probe.used_lengths().into();
        self.report.seconds = self.start.elapsed().as_secs_f64();
        for finding in self.campaign.findings() {
            let file = self.files.get(&finding.id).map(PathBuf::as_path);
            let command = file.map(|path| self.args.format_replay_command(path, &finding.case));
            self.report.findings.push(FindingRecord {
                ring: RingRecord::new(finding.id.clone(), command, &finding.outcome),
                ring_count: finding.ring_count,
                known: self.known_ids.contains(&finding.id),
                reproduced: finding.is_reproduced,
                file: file.map(Path::to_string_lossy).map(String::from),
                drawing: Probe::build_plan(&finding.case)
                    .map(|plan| plan.draw())
                    .unwrap_or_default(),
                case: finding.case.clone(),
            });
        }
        if !self.campaign.is_serving() {
            Err(Failure::fault(anyhow!(
                "the back end serves no more, so no further ring is offered; to have it started again, \
                 give its command after `--`"
            )))
        } else {
            Ok(())
        }
    }
}
