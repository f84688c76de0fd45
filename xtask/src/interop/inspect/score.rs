//! Runs each planted mistake against each tool, and compares the results with `docs/diagnosis.md`.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use strum::{EnumMessage, VariantArray};

use super::device_faults::score_device_faults;
use super::fixture::{Fixture, TextReport};
use super::guest::{RawGuest, build_kernel, run_concurrently};
use super::in_process::HostDriver;
use super::mistakes::{Limit, MISTAKES, Mistake, NO_MISTAKE};
use crate::tools::root;

const PAGE: &str = "docs/diagnosis.md";
const TRANSCRIPT: &str = "target/interop/score.txt";

/// Longer than `serve` waits before it reports a stall.
const SERVE_STALL_TIME: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, strum::Display, VariantArray)]
pub enum Tool {
    #[strum(to_string = "`Machine`")]
    Machine,
    #[strum(to_string = "`serve`")]
    Serve,
    #[strum(to_string = "`inspect`, QEMU's disk")]
    Inspect,
    #[strum(to_string = "`inspect`, `serve`'s disk")]
    InspectServed,
}

#[derive(Clone, Copy, PartialEq)]
enum Grade {
    Named,
    /// The cause is named in a report that is not a failure.
    Noted,
    Hidden(Limit),
}

type GradeFilter = fn(Grade) -> bool;

pub fn check_score(directory: &Path) -> Result<String> {
    let (fixture, kernel) = (Fixture::new(directory)?, build_kernel(directory)?);
    let driver = HostDriver::build(directory)?;
    let planted = MISTAKES.iter().flat_map(|(_, mistakes)| *mistakes);
    let mistakes = NO_MISTAKE.iter().chain(planted).collect_vec();
    let reports = run_concurrently(&fixture, &mistakes, |fixture, mistake| {
        let collect =
            || collect_reports(fixture, &kernel, &driver, mistake).context(mistake.options);
        let reports = collect()?;
        // On a busy host a device can lag by more than the second that the tools watch it for.
        let is_expected = |(&tool, report)| grade_report(mistake, tool, report).is_ok();
        if Tool::VARIANTS.iter().zip(&reports).all(is_expected) { Ok(reports) } else { collect() }
    })?;
    let (device_table, mut transcript) = score_device_faults(&fixture, &kernel)?;

    let (mut rows, mut errors) = (Vec::new(), Vec::new());
    for (mistake, reports) in mistakes.iter().zip(&reports) {
        let mut grades = Vec::new();
        for (&tool, report) in Tool::VARIANTS.iter().zip(reports) {
            let title = format!("{}, {tool}", mistake.options);
            transcript += &format!("# {title}\n{}\n", report.text);
            match grade_report(mistake, tool, report) {
                Ok(grade) => grades.extend(grade),
                Err(error) => errors.push(format!("{title}: {error}")),
            }
        }
        rows.extend((!mistake.causes.is_empty()).then_some(grades));
    }
    let transcript_path = root().join(TRANSCRIPT);
    fs::create_dir_all(transcript_path.with_file_name(""))?;
    fs::write(transcript_path, transcript)?;
    ensure!(errors.is_empty(), "{}\n{TRANSCRIPT} has the reports", errors.join("\n"));

    check_page(&[("mistakes", format_tables(&rows)), ("device faults", device_table)])?;
    let counts = Tool::VARIANTS.iter().map(|&tool| count_grades(&rows, tool, is_visible));
    Ok(format!(
        "of {} mistakes, `Machine`, `serve` and `inspect` on each disk name {}; no wrong cause",
        rows.len(),
        counts.format(", ")
    ))
}

/// Returns a report for each [`Tool`].
fn collect_reports(
    fixture: &Fixture,
    kernel: &Path,
    driver: &HostDriver,
    mistake: &Mistake,
) -> Result<[TextReport; 4]> {
    let Mistake { options, request_count, causes, limits, .. } = *mistake;
    let boot_guest = |is_served| {
        let mut guest = RawGuest::boot(fixture, kernel, options, request_count, is_served)?;
        if causes.is_empty() {
            guest.wait_for_line("succeeded")?;
        }
        Ok::<_, anyhow::Error>(guest)
    };
    let run = driver.run(options, request_count)?;
    ensure!(run.has_succeeded || !causes.is_empty(), "the correct driver failed\n{}", run.report);
    let machine = TextReport { text: run.report, is_failure: run.has_violations };

    let guest = boot_guest(false)?;
    let inspect = fixture.inspect_as_text()?;
    drop(guest);

    let mut server = fixture.serve_disk("")?;
    let guest = boot_guest(true)?;
    // `inspect` restarts the back end, which can end a stall, so `serve` reports first. It can report a
    // device that never starts only when QEMU exits.
    thread::sleep(SERVE_STALL_TIME);
    if limits[Tool::Serve as usize].is_none() && !causes.is_empty() && options != "no-driver-ok" {
        // The grade reports a missing diagnosis.
        let _ = server.wait_until("report", |log| log.lines().any(is_serve_report));
    }
    let inspect_served = fixture.inspect_as_text()?;
    drop(guest);
    server.wait_until("see QEMU exit", |log| log.contains("disconnect"))?;
    let is_failure = !server.terminate("TERM")?.success();
    Ok([machine, TextReport { text: server.log(), is_failure }, inspect, inspect_served])
}

fn is_serve_report(line: &str) -> bool {
    ["virtio 1.4", "is stalled", "no queue"].iter().any(|marker| line.contains(marker))
}

/// Fails if `report` gives a wrong cause, or does not match the mistake's limit for `tool`. The correct
/// driver has no grade.
fn grade_report(mistake: &Mistake, tool: Tool, report: &TextReport) -> Result<Option<Grade>> {
    let TextReport { text, is_failure } = report;
    let names_cause = |text: &str| mistake.causes.iter().any(|cause| text.contains(cause));
    // A hint may have alternatives, each on a line of its own.
    let joined = text.lines().map(str::trim).join("\n").replace("\nor ", " or ");
    for line in joined.lines() {
        let rule = line.split_once(", virtio 1.4").and_then(|(start, _)| start.rsplit('[').next());
        let is_wrong = rule.is_some_and(|rule| !mistake.rules.contains(&rule))
            || line.starts_with("device fault")
            || line.starts_with("likely ") && !line.contains("driver fault") && !names_cause(line)
            || line.starts_with("note:") && mistake.causes.is_empty();
        ensure!(!is_wrong, "wrong cause: {line}");
    }
    Ok(match (names_cause(text), mistake.limits[tool as usize]) {
        (false, _) if *is_failure => bail!("it fails, and does not name the cause"),
        (false, None) if mistake.causes.is_empty() => None,
        (false, None) => bail!("it does not name the cause, and no limit explains that"),
        (false, Some(limit)) => Some(Grade::Hidden(limit)),
        (true, Some(_)) => bail!("it names the cause, so its limit is obsolete"),
        (true, None) => Some(if *is_failure { Grade::Named } else { Grade::Noted }),
    })
}

fn is_visible(grade: Grade) -> bool {
    !matches!(grade, Grade::Hidden(_))
}

fn count_grades(rows: &[Vec<Grade>], tool: Tool, is_counted: GradeFilter) -> usize {
    rows.iter().filter(|grades| is_counted(grades[tool as usize])).count()
}

fn format_tables(rows: &[Vec<Grade>]) -> String {
    let tools = Tool::VARIANTS.iter().join(" | ");
    let mut lines =
        vec![format!("| of {} mistakes | {tools} |\n|---|---|---|---|---|", rows.len())];
    let totals: [(_, GradeFilter); 3] = [
        ("named", |grade| grade == Grade::Named),
        ("noted", |grade| grade == Grade::Noted),
        ("not visible", |grade| !is_visible(grade)),
    ];
    for (name, is_counted) in totals {
        let counts = Tool::VARIANTS.iter().map(|&tool| count_grades(rows, tool, is_counted));
        lines.push(format!("| {name} | {} |", counts.format(" | ")));
    }

    lines.push(format!("\n| area | the driver | {tools} |\n|---|---|---|---|---|---|"));
    let format_grade = |grade: &Grade| match grade {
        Grade::Named => "named".into(),
        Grade::Noted => "noted".into(),
        Grade::Hidden(limit) => format!("no ({})", *limit as usize + 1),
    };
    let mistakes = MISTAKES.iter().flat_map(|(area, mistakes)| {
        mistakes
            .iter()
            .enumerate()
            .map(|(index, mistake)| (if index == 0 { *area } else { "" }, mistake))
    });
    for ((area, mistake), grades) in mistakes.zip(rows) {
        let grades = grades.iter().map(format_grade).join(" | ");
        lines.push(format!("| {area} | {} | {grades} |", mistake.description));
    }
    lines.push(String::new());
    lines.extend(Limit::VARIANTS.iter().map(|&limit| {
        format!("{}. {}", limit as usize + 1, limit.get_documentation().unwrap_or_default())
    }));
    lines.join("\n")
}

/// Compares each named section of the page with its text, or with `VIRTQ_BLESS` set, rewrites it.
fn check_page(sections: &[(&str, String)]) -> Result<()> {
    let path = root().join(PAGE);
    let mut page = fs::read_to_string(&path)?;
    for (name, text) in sections {
        let marker = format!("<!-- generated: {name} -->\n");
        let start =
            page.find(&marker).with_context(|| format!("{PAGE} lacks {marker}"))? + marker.len();
        let end = start + page[start..].find("<!-- end -->").context("a section has no end")?;
        ensure!(
            page[start..end].trim_end() == text || env::var_os("VIRTQ_BLESS").is_some(),
            "{PAGE} differs from this table; if the change is intended, run again with VIRTQ_BLESS=1\n{text}"
        );
        page.replace_range(start..end, &format!("{text}\n"));
    }
    if env::var_os("VIRTQ_BLESS").is_some() {
        fs::write(path, page)?;
    }
    Ok(())
}
