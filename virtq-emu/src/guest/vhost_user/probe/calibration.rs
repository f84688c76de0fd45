//! Measuring a back end's [`Baseline`](super::baseline::Baseline).

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use virtq::wire::{Features, RingFormat};

use super::back_end::FOREGROUND_MESSAGE;
use super::backoff::poll_until;
use super::baseline::{Lifetime, ValidRing};
use super::outcome::ProbeError;
use super::procfs::{Activity, ActivityMonitor};
use super::runner::Runner;
use super::session::IDLE_TIMEOUT;
use crate::guest::malformed::{DeviceKind, Framing, Generator, Template};
use crate::guest::vhost_user::link::Link;

/// The wait for each framing after one has failed, so that a wrong device type is reported soon.
const FALLBACK_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) fn calibrate_runner(runner: &mut Runner) -> Result<(), ProbeError> {
    let link = match runner.back_end.has_command() {
        true => reconnect(runner)?,
        false => runner.back_end.connect(&runner.valid_ring_memory.ram, runner.settings.timeout)?,
    };
    let offered = link.offered;
    runner.baseline.offered = offered;
    if !offered.contains(Features::VERSION_1) {
        return Err(ProbeError::Legacy);
    }
    check_queue_count(&link, &runner.settings.template)?;
    let (selected, has_packed) =
        (&runner.settings.formats, offered.contains(Features::RING_PACKED));
    if selected.contains(&RingFormat::Packed) && !has_packed {
        return Err(ProbeError::NoPackedRings);
    }
    let mut formats = vec![RingFormat::Split];
    formats.extend(has_packed.then_some(RingFormat::Packed));
    formats.retain(|format| selected.is_empty() || selected.contains(format));

    let mut link = Some(link);
    for (index, format) in formats.into_iter().enumerate() {
        let ring = find_valid_ring(runner, format, link.take())?;
        runner.baseline.valid_rings.push(ring);
        if index == 0 {
            measure_lifetime(runner)?;
        }
        if runner.baseline.lifetime != Lifetime::Persistent {
            runner.back_end.process = None;
        }
    }
    runner.back_end.process.as_ref().map(|process| process.output.take_output());
    Ok(())
}

/// Some back ends do not validate a message's queue index, and write out of bounds.
fn check_queue_count(link: &Link, template: &Template) -> Result<(), ProbeError> {
    // A network back end may count pairs of queues.
    if template.device == DeviceKind::Network {
        return Ok(());
    }
    let required = template.queue_count();
    match link.query_queue_count()? {
        Some(count) if count < required => Err(ProbeError::TooFewQueues { count, required }),
        _ => Ok(()),
    }
}

fn reconnect(runner: &mut Runner) -> Result<Link, ProbeError> {
    let (ram, timeout) = (&runner.valid_ring_memory.ram, runner.settings.timeout);
    match runner.back_end.needs_start() {
        true => runner.back_end.start(ram, &runner.settings, timeout),
        false => Ok(runner.back_end.reconnect(ram, timeout)?),
    }
}

/// Tries each framing until the back end serves one.
fn find_valid_ring(
    runner: &mut Runner,
    format: RingFormat,
    mut link: Option<Link>,
) -> Result<ValidRing, ProbeError> {
    let mut generator = Generator::new(runner.settings.template.clone());
    generator.features = runner.baseline.offered;
    let buffers = generator.template.requests().concat();
    let has_reply = buffers.iter().any(|buffer| buffer.is_writable());
    let (mut first_failure, mut min_wait) = (None, runner.settings.timeout);
    for framing in Framing::ALL {
        let Some(case) = generator.generate_valid(format, framing) else { continue };
        let link = match link.take().map_or_else(|| reconnect(runner), Ok) {
            Err(_) if first_failure.is_some() => break,
            result => result?,
        };
        let mut failure = match runner.serve_valid_ring(link, &case, min_wait)? {
            Ok(used_lengths) if has_reply && used_lengths.iter().all(|&len| len == 0) => {
                "every valid request was returned empty".into()
            }
            Ok(used_lengths) => {
                // With no reply, a packed ring's used length is undefined.
                let reports_lengths = has_reply && !used_lengths.contains(&0);
                return Ok(ValidRing { framing, case, used_lengths, reports_lengths });
            }
            Err(outcome) => outcome.evidence,
        };
        if let Some(process) = runner.back_end.process.take() {
            failure += &format!("\n{}", process.output.take_output().into_text());
        }
        first_failure.get_or_insert(failure);
        min_wait = min_wait.min(FALLBACK_TIMEOUT);
    }
    Err(ProbeError::FailsOnValidRing(first_failure.unwrap_or_default().trim_end().into()))
}

/// Finds out what the back end does after a connection on which it has served a valid ring.
fn measure_lifetime(runner: &mut Runner) -> Result<(), ProbeError> {
    let (before, timeout) = (runner.back_end.identity, runner.settings.timeout);
    let case = runner.baseline.valid_rings[0].case.clone();
    let second_ring = match reconnect(runner) {
        Ok(link) => Some(runner.serve_valid_ring(link, &case, timeout)?),
        Err(_) => None,
    };
    let (after, baseline) = (runner.back_end.identity, &mut runner.baseline);
    baseline.keeps_pid = after.pid == before.pid;
    baseline.keeps_socket = after.socket == before.socket;
    let Some(process) = &mut runner.back_end.process else {
        baseline.lifetime = Lifetime::Persistent;
        let served = second_ring.ok_or(ProbeError::SingleConnection)?;
        return served.map(drop).map_err(|outcome| {
            ProbeError::FailsOnValidRing(format!("on a second connection, {}", outcome.evidence))
        });
    };

    let mut monitor = ActivityMonitor::new(Some(process.pid()));
    let is_asleep = || (monitor.sample_activity() == Some(Activity::Asleep)).then_some(());
    baseline.sleeps_when_idle = poll_until(2 * IDLE_TIMEOUT, is_asleep).is_some();
    let exit_wait = if process.output.has_crash_report() { timeout } else { Duration::ZERO };
    let exit_status = poll_until(exit_wait, || process.poll_exit_status());
    let mut output = process.output.take_output();
    let report = output.crash_report.take();
    // A panic on disconnection is common, and its location tells it from others. A signal has none.
    if exit_status.is_some_and(|status| status.signal().is_some())
        || report.as_ref().is_some_and(|report| !report.is_panic())
    {
        let status = exit_status.map(|status| format!(" ({status})")).unwrap_or_default();
        let cause = format!("it crashed{status} after a valid ring\n{}", output.into_text());
        return Err(ProbeError::FailsOnValidRing(cause.trim_end().into()));
    }
    baseline.exit_panic = report.map(|report| report.location);
    baseline.lifetime = match (second_ring, exit_status) {
        (Some(Ok(_)), Some(status)) if status.success() => {
            return Err(ProbeError::Start(FOREGROUND_MESSAGE.into()));
        }
        (Some(Ok(_)), None) if baseline.exit_panic.is_none() => Lifetime::Persistent,
        (None, Some(status)) => Lifetime::Exits(status),
        _ => Lifetime::Lingers,
    };
    Ok(())
}
