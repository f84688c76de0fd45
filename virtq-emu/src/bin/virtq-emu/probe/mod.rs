//! `virtq-emu probe`: malformed rings, offered to a vhost-user back end.

mod args;
mod case_files;
mod junit;
mod report;
mod run;

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use anyhow::anyhow;
use itertools::Itertools;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};
use virtq_emu::guest::malformed::Case;
use virtq_emu::guest::vhost_user::probe::{Campaign, Probe, ProbeError, Settings};

pub use self::args::Args;
use self::args::format_device;
use self::report::{Report, escape_text};
use self::run::Run;
use crate::back_end;
use crate::status::{self, Failure};

pub fn run(args: &Args) -> Result<(), Failure> {
    let load_cases = |path: &Option<PathBuf>| {
        let cases = path.as_deref().map(case_files::load_cases).transpose();
        cases.map(Option::unwrap_or_default).map_err(Failure::input)
    };
    let (replayed, known) = (load_cases(&args.replay)?, load_cases(&args.known)?);
    if let (Some(path), []) = (&args.replay, &replayed[..]) {
        return Err(Failure::input(anyhow!("{path:?} has no case file, whose name ends in .json")));
    }
    // This precedes even the valid rings, since they come from the file's template.
    if let Some((path, _)) = replayed.iter().find(|entry| entry.1.needs_allow_writes())
        && !args.allow_writes
    {
        let reason = "may change the back end's disk or directory, so it needs --allow-writes";
        return Err(Failure::input(anyhow!("{path:?} {reason}")));
    }
    let junit_file =
        args.junit.as_deref().map(junit::create_file).transpose().map_err(Failure::input)?;
    let settings = args.to_settings(replayed.first().map(|entry| &entry.1.template));
    let signal = catch_signals(&settings.interrupt_flag).map_err(Failure::input)?;

    let (device, queue) = (format_device(&settings.template.device), settings.template.queue);
    let mut report = Report { device, queue, ..Report::default() };
    let result = probe_back_end(args, settings, &known, &replayed, &mut report);
    if let Err(Failure::Fault(error) | Failure::Input(error)) = &result {
        report.error = Some(format!("{error:#}"));
    }
    let signal = Some(signal.load(Relaxed) as i32).filter(|&signal| signal != 0);
    if let Some(signal) = signal {
        report.error = Some(format!("the run was interrupted by signal {signal}"));
    }
    let printed = print_report(args, &report);
    let written = junit_file.map_or(Ok(()), |file| junit::write_report(file, &report));
    if let Some(signal) = signal {
        low_level::emulate_default_handler(signal).map_err(Failure::input)?;
    }
    written.map_err(|error| Failure::input(anyhow!("cannot write the JUnit report: {error}")))?;
    result.and(printed)?;
    let mut new_findings = report.findings.iter().filter(|finding| !finding.known).peekable();
    match new_findings.peek() {
        None => Ok(()),
        Some(_) => {
            let ids = new_findings.map(|finding| &finding.ring.id).join(", ");
            Err(Failure::fault(anyhow!("the back end has findings: {ids}")))
        }
    }
}

/// A signal ends the run after the current ring, and a further Ctrl-C at once. A further `SIGTERM`
/// does not, since `timeout` sends two. The returned value gets the signal's number.
fn catch_signals(is_interrupted: &Arc<AtomicBool>) -> std::io::Result<Arc<AtomicUsize>> {
    let number = Arc::new(AtomicUsize::new(0));
    flag::register_conditional_default(SIGINT, Arc::clone(is_interrupted))?;
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, Arc::clone(&number), signal as usize)?;
        flag::register(signal, Arc::clone(is_interrupted))?;
    }
    Ok(number)
}

/// Every process of the back end has ended when this returns.
fn probe_back_end(
    args: &Args,
    settings: Settings,
    known: &[(PathBuf, Case)],
    replayed: &[(PathBuf, Case)],
    report: &mut Report,
) -> Result<(), Failure> {
    let probe = open_probe(args, settings)?;
    probe
        .list_limitations()
        .iter()
        .for_each(|note| status::note(format_args!("note: {}", escape_text(note))));
    let mut campaign = Campaign::new(&probe, args.seed);
    campaign.shrink_time = args.shrink_time;
    let mut run = Run::new(args, &probe, campaign, report);
    let result = run.accept_known_cases(known).and_then(|()| match replayed {
        [] => run.offer_rings(),
        cases => run.replay_cases(cases),
    });
    result.and(run.finish())
}

fn open_probe(args: &Args, settings: Settings) -> Result<Probe, Failure> {
    let template = settings.template.clone();
    let result = match args.command.split_first() {
        None => Probe::new(&args.socket, settings),
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            Probe::spawn(&args.socket, command, settings)
        }
    };
    result.map_err(|error| {
        let advice = match &error {
            ProbeError::Unreachable(error) => {
                return back_end::convert_connect_error(&args.socket, error.clone());
            }
            ProbeError::SingleConnection => {
                "; give its command after `--`, to have it started for each ring".into()
            }
            ProbeError::FailsOnValidRing(_) if !template.completes_requests() => format!(
                "\nnothing was tested: queue {} completes a request only when the device has input",
                template.queue
            ),
            ProbeError::FailsOnValidRing(_) | ProbeError::TooFewQueues { .. } => format!(
                "\nnothing was tested: check that it is a `--device {}`, and has queue {}",
                format_device(&template.device),
                template.queue
            ),
            _ => String::new(),
        };
        Failure::input(anyhow!("{}{advice}", escape_text(&error.to_string())))
    })
}

fn print_report(args: &Args, report: &Report) -> Result<(), Failure> {
    if args.json {
        return status::print(serde_json::to_string_pretty(report).map_err(Failure::input)?);
    }
    if report.ring_count != 0 {
        report.findings.iter().try_for_each(status::print)?;
        status::print(report.format_totals())?;
        status::note(format_args!(
            "note: {} rings in {:.1} s, in which the back end served {} valid requests",
            report.ring_count, report.seconds, report.served_request_count
        ));
    }
    Ok(())
}
