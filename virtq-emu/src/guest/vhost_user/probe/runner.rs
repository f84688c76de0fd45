//! Offering one case, and finding out whether the back end survived it.

use std::time::Duration;

use super::back_end::{BackEnd, Identity};
use super::backoff::poll_until;
use super::baseline::{Baseline, Lifetime};
use super::memory::{ProbeMemory, RAM, SMALL_RAM};
use super::outcome::{Outcome, ProbeError, Reaction};
use super::output::CrashReport;
use super::procfs::{Activity, ActivityMonitor};
use super::session::{IDLE_TIMEOUT, ProbeSession};
use super::settings::Settings;
use super::verdict::{classify_connection, is_valid_plan};
use crate::guest::malformed::{Case, Plan};
use crate::guest::vhost_user::error::RemoteError;
use crate::guest::vhost_user::link::Link;

pub(super) struct Runner {
    pub(super) back_end: BackEnd,
    pub(super) settings: Settings,
    pub(super) baseline: Baseline,
    case_memory: ProbeMemory,
    /// Separate, so that a late write of a case is still seen after the valid ring that follows it.
    pub(super) valid_ring_memory: ProbeMemory,
}

impl Runner {
    pub(super) fn new(back_end: BackEnd, settings: Settings) -> Result<Self, RemoteError> {
        let (case_memory, valid_ring_memory) =
            (ProbeMemory::new(RAM)?, ProbeMemory::new(SMALL_RAM)?);
        Ok(Self {
            back_end,
            settings,
            baseline: Baseline::default(),
            case_memory,
            valid_ring_memory,
        })
    }

    pub(super) fn run_case(
        &mut self,
        case: &Case,
        plan: &Plan,
        timeout: Duration,
    ) -> Result<Outcome, ProbeError> {
        let valid_ring = self.baseline.find_valid_ring(case.format).cloned();
        let Some(valid_ring) = valid_ring.filter(|_| self.baseline.offered.contains(plan.features))
        else {
            return Err(ProbeError::UnusableCase(format!("it needs {:?}", plan.features)));
        };
        let connection = self.connect_for_case(timeout)?;
        let (identity, is_offered) = (self.back_end.identity, connection.is_ok());

        // A missing completion is a finding only on a valid ring, so only there is it worth a long wait.
        let latency = 2 * self.baseline.latency.unwrap_or_default();
        let min_wait = if is_valid_plan(plan) { 2 * latency + IDLE_TIMEOUT } else { latency };
        let result = connection.and_then(|link| {
            let session = ProbeSession::new(link, &self.back_end, &mut self.case_memory, plan);
            session.execute_plan(&case.template, min_wait)
        });
        if let Err(error @ RemoteError::Host(_)) = result {
            return Err(error.into());
        }

        let mut aftermath = Outcome::new(Reaction::Refused, "");
        match &result {
            Err(error) if !is_offered => {
                aftermath.escalate(Reaction::Hung, format!("before this ring, {error}"));
            }
            Err(error @ (RemoteError::Timeout { .. } | RemoteError::InvalidReply(_))) => {
                aftermath.escalate(Reaction::Hung, error);
            }
            // Without its exit status, nothing shows that this was no crash.
            Err(RemoteError::Closed) if self.is_restarted_by_another_process() => {
                aftermath.escalate(Reaction::Died, "the back end ended during the connection");
            }
            _ => {}
        }
        let is_killed_next = self.back_end.has_command() && aftermath.reaction.is_finding();
        if self.baseline.lifetime == Lifetime::Persistent && !is_killed_next {
            self.check_liveness(&valid_ring.case, identity, timeout, &mut aftermath)?;
        }
        self.inspect_process(timeout, &mut aftermath);

        let memory = self.case_memory.take_snapshot(plan)?;
        let reports_lengths = valid_ring.reports_lengths;
        let outcome = classify_connection(plan, result.as_ref().err(), &memory, reports_lengths);
        if let (Reaction::Served, Ok(latency)) = (outcome.reaction, result) {
            self.baseline.record_latency(latency);
        }
        if aftermath.reaction == Reaction::Hung && !self.back_end.has_command() {
            // A stuck thread may go on writing to the old memory.
            self.case_memory = ProbeMemory::new(RAM)?;
        }
        if !aftermath.reaction.is_finding() {
            (aftermath.reaction, aftermath.evidence) = (outcome.reaction, outcome.evidence);
        }
        Ok(Outcome { served_count: outcome.served_count, ..aftermath })
    }

    pub(super) fn is_restarted_by_another_process(&self) -> bool {
        let Baseline { lifetime, keeps_pid, .. } = self.baseline;
        lifetime == Lifetime::Persistent && !keeps_pid && self.back_end.identity.pid.is_some()
    }

    /// The inner error means that the command failed after the previous ring had been judged.
    fn connect_for_case(
        &mut self,
        timeout: Duration,
    ) -> Result<Result<Link, RemoteError>, ProbeError> {
        let settings = self.settings.clone();
        if self.back_end.needs_start() {
            if self.baseline.lifetime != Lifetime::Persistent {
                return self.back_end.start(&self.case_memory.ram, &settings, timeout).map(Ok);
            }
            // Some back ends listen well before they serve, and the case would not reach them.
            let ram = &self.valid_ring_memory.ram;
            let link = self.back_end.start(ram, &settings, settings.timeout)?;
            let case = self.baseline.valid_rings[0].case.clone();
            if let Err(error) = self.serve_valid_ring(link, &case, settings.start_timeout)? {
                self.back_end.process = None;
                return Err(ProbeError::FailsOnValidRing(format!(
                    "after a restart, {}",
                    error.evidence
                )));
            }
            self.back_end.process.as_ref().map(|process| process.output.take_output());
        }
        let identity = self.back_end.identity;
        match self.back_end.reconnect(&self.case_memory.ram, timeout) {
            Err(error) if !self.back_end.has_command() => Err(error.into()),
            connection => {
                // A restart since the previous ring must not go unnoticed.
                self.back_end.identity = identity;
                Ok(connection)
            }
        }
    }

    /// Returns the used lengths, or how the back end failed.
    pub(super) fn serve_valid_ring(
        &mut self,
        link: Link,
        case: &Case,
        min_wait: Duration,
    ) -> Result<Result<Vec<u32>, Outcome>, ProbeError> {
        let plan =
            case.build(SMALL_RAM).map_err(|error| ProbeError::UnusableCase(error.to_string()))?;
        let session = ProbeSession::new(link, &self.back_end, &mut self.valid_ring_memory, &plan);
        let result = session.execute_plan(&case.template, min_wait);
        let completions = plan.read_completions(&self.valid_ring_memory.take_snapshot(&plan)?);
        Ok(match result {
            Ok(latency) if completions.len() >= plan.expected.len() => {
                self.baseline.record_latency(latency);
                Ok(completions.iter().map(|used| used.len).collect())
            }
            Ok(_) => Err(Outcome::new(
                Reaction::Hung,
                format!("a valid request was not completed within {min_wait:?}"),
            )),
            Err(error @ RemoteError::Host(_)) => return Err(error.into()),
            Err(error) => Err(classify_failure(error)),
        })
    }

    /// Offers a valid ring on a new connection, and checks that the same back end serves it.
    fn check_liveness(
        &mut self,
        valid_case: &Case,
        before: Identity,
        timeout: Duration,
        outcome: &mut Outcome,
    ) -> Result<(), ProbeError> {
        let served = match self.back_end.reconnect(&self.valid_ring_memory.ram, timeout) {
            Ok(mut link) => {
                link.disable_acknowledgements();
                self.serve_valid_ring(link, valid_case, timeout)?
            }
            Err(error @ RemoteError::Host(_)) => return Err(error.into()),
            Err(error) => Err(classify_failure(error)),
        };
        let after = self.back_end.identity;
        if let (true, Some(old), Some(new)) = (self.baseline.keeps_pid, before.pid, after.pid)
            && old != new
        {
            let evidence = format!("the back end was started again: process {old} is now {new}");
            outcome.escalate(Reaction::Died, evidence);
        } else if self.baseline.keeps_socket && after.socket != before.socket {
            outcome.escalate(Reaction::Died, "the back end was started again");
        }
        if let Err(failure) = served {
            outcome.escalate(failure.reaction, format!("afterwards, {}", failure.evidence));
            outcome.survived = self.back_end.has_command();
        }
        Ok(())
    }

    /// Records how the command ended and what it printed, and kills it unless it can take another ring.
    fn inspect_process(&mut self, timeout: Duration, outcome: &mut Outcome) {
        let Some(process) = &mut self.back_end.process else { return };
        let Baseline { lifetime, sleeps_when_idle, .. } = self.baseline;
        let expects_exit = matches!(lifetime, Lifetime::Exits(_));
        let may_be_crashing =
            outcome.reaction == Reaction::Died || process.output.has_crash_report();
        if may_be_crashing
            || (outcome.reaction != Reaction::Hung && (expects_exit || sleeps_when_idle))
        {
            let (mut monitor, mut activity) = (ActivityMonitor::new(Some(process.pid())), None);
            let settled = poll_until(timeout, || {
                activity = monitor.sample_activity();
                let is_idle = match activity {
                    Some(Activity::Busy) => false,
                    Some(Activity::Polling) => !sleeps_when_idle && !expects_exit,
                    Some(Activity::Asleep) | None => {
                        !expects_exit || process.output.has_crash_report()
                    }
                };
                (process.poll_exit_status().is_some() || is_idle).then_some(())
            });
            if settled.is_none() && (expects_exit || activity == Some(Activity::Polling)) {
                let evidence = format!(
                    "the back end was still running {timeout:?} after its connection closed"
                );
                outcome.escalate(Reaction::Hung, evidence);
            }
        }

        outcome.exit_status = process.poll_exit_status();
        let mut output = process.output.take_output();
        let report = output.crash_report.take();
        let report =
            report.filter(|report| self.baseline.exit_panic.as_ref() != Some(&report.location));
        outcome.stderr = output.into_text();
        let abnormal_exit = outcome.exit_status.filter(|&status| match lifetime {
            Lifetime::Persistent => true,
            _ => !status.success() && lifetime != Lifetime::Exits(status),
        });
        // A program that exits on purpose has usually just printed why.
        let has_error_code =
            abnormal_exit.is_some_and(|status| matches!(status.code(), Some(1..128)));
        let last_line = outcome.stderr.trim_end().lines().last().filter(|_| has_error_code);
        let report = report.or(last_line.map(CrashReport::from_last_line));
        if report.is_some() || abnormal_exit.is_some() {
            outcome.reaction = Reaction::Died;
            outcome.evidence = match outcome.exit_status {
                Some(status) => format!("the back end ended ({status})"),
                None => "a thread crashed".into(),
            };
            outcome.evidence.extend(report.as_ref().map(|report| format!(": {}", report.text)));
            outcome.crash_location = report.map(|report| report.location);
        }
        if outcome.reaction.is_finding() || lifetime != Lifetime::Persistent {
            self.back_end.process = None;
        }
    }
}

/// The verdict on a back end that cannot serve a valid ring because of `error`.
fn classify_failure(error: RemoteError) -> Outcome {
    match error {
        RemoteError::Connect { .. } => {
            Outcome::new(Reaction::Died, "nothing listens for another connection")
        }
        RemoteError::Closed => Outcome::new(Reaction::Died, error),
        _ => Outcome::new(Reaction::Hung, error),
    }
}
