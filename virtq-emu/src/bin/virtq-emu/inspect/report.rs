//! Prints the results as text or JSON, and determines the exit status.

use std::fmt::{self, Display, Formatter};

use anyhow::anyhow;
use itertools::Itertools;
use serde_json::{Value, json};
use virtq::wire::RingFormat;
use virtq_emu::queue::inspect::{Finding, Inspection, Subject, Suspect, Turn};
use virtq_emu::{Violation, rules};

use crate::qmp::plain;
use crate::status::{self, Failure};

const FAILED_MESSAGE: &str =
    "QEMU has stopped the device over an error, which it gave on its standard error";
const RESUME_NOTE: &str =
    "QEMU may look at every queue when it resumes, so the guest may now move on";
const IOMMU_MESSAGE: &str = "its addresses go through an IOMMU, which QEMU's monitor cannot follow";

pub struct QueueReport {
    pub subject: Subject,
    pub inspection: Inspection,
}

/// One of a guest's devices. The strings are QEMU's.
#[derive(Default)]
pub struct DeviceReport {
    pub name: String,
    pub path: String,
    pub status: Vec<String>,
    pub features: Vec<String>,
    pub is_checked: bool,
    pub has_failed: bool,
    /// These three concern no single queue.
    pub violations: Vec<Violation>,
    pub findings: Vec<Finding>,
    pub notes: Vec<String>,
    pub queues: Vec<(u16, QueueReport)>,
}

pub struct GuestReport {
    pub devices: Vec<DeviceReport>,
    /// Only then can a stall be detected.
    pub is_running: bool,
}

pub fn print_queue(report: &QueueReport, is_json: bool) -> Result<(), Failure> {
    let verdict = check_faults(&report.inspection.violations, &report.inspection.findings);
    match is_json {
        true => status::print(format_args!("{:#}", report.to_json()))?,
        false if verdict.is_ok() => status::print(format_args!("{report}\nno rule is broken"))?,
        false => status::print(report)?,
    }
    verdict
}

pub fn print_guest(guest: &GuestReport, is_json: bool) -> Result<(), Failure> {
    let GuestReport { devices, is_running } = guest;
    let inspections =
        || devices.iter().flat_map(|device| &device.queues).map(|(_, queue)| &queue.inspection);
    let violations = (devices.iter().flat_map(|device| &device.violations))
        .chain(inspections().flat_map(|inspection| &inspection.violations));
    let findings = (devices.iter().flat_map(|device| &device.findings))
        .chain(inspections().flat_map(|inspection| &inspection.findings));
    let has_missed_kick = violations.clone().any(|violation| violation.rule() == rules::QUEUE_KICK);
    let mut verdict = check_faults(violations, findings);
    if let Some(device) = devices.iter().find(|device| device.has_failed) {
        verdict =
            verdict.and(Err(Failure::fault(anyhow!("{}: {FAILED_MESSAGE}", plain(&device.name)))));
    }
    if let Some(device) = devices.iter().find(|device| !device.is_checked) {
        let error = anyhow!("cannot check {}: {IOMMU_MESSAGE}", plain(&device.name));
        verdict = verdict.and(Err(Failure::input(error)));
    }
    if is_json {
        let devices = devices.iter().map(DeviceReport::to_json).collect_vec();
        let report = json!({ "clean": verdict.is_ok(), "running": is_running, "devices": devices });
        status::print(format_args!("{report:#}"))?;
        return verdict;
    }
    status::print(devices.iter().join("\n\n"))?;
    let has_notes = devices.iter().any(|device| !device.notes.is_empty())
        || inspections().any(|inspection| !inspection.notes.is_empty());
    let summary = match verdict {
        Err(_) if has_missed_kick => RESUME_NOTE,
        Err(_) => return verdict,
        Ok(()) if !is_running => {
            "no violation is visible; the guest is paused, so a stall would not show"
        }
        Ok(()) if has_notes => {
            "no violation or stall is visible; if the guest is hung, start with the notes"
        }
        Ok(()) => {
            "no violation or stall is visible; if the guest is hung, check how it consumes completions, \
             frees descriptors and wakes the waiting thread"
        }
    };
    status::print(format_args!("\n{summary}"))?;
    verdict
}

/// Fails with a summary that names each side at fault.
fn check_faults<'a>(
    violations: impl IntoIterator<Item = &'a Violation>,
    findings: impl IntoIterator<Item = &'a Finding>,
) -> Result<(), Failure> {
    let rules = violations.into_iter().map(|violation| violation.rule().id).unique().join(", ");
    let rules = (!rules.is_empty()).then(|| format!("the driver breaks {rules}"));
    let findings = findings.into_iter().map(|finding| {
        let observation = finding.message.split("  [").next().unwrap_or_default();
        format!("{}: {observation}", format_suspect(finding.suspect))
    });
    let summary = rules.into_iter().chain(findings).unique().join("; ");
    if summary.is_empty() { Ok(()) } else { Err(Failure::fault(anyhow!(summary))) }
}

fn format_suspect(suspect: Suspect) -> &'static str {
    match suspect {
        Suspect::Driver => "likely driver fault",
        Suspect::Device => "device fault",
        Suspect::Unknown => "cannot tell which side is at fault",
    }
}

/// Formats each item on lines of its own, after a line break.
fn format_diagnoses(violations: &[Violation], findings: &[Finding], notes: &[String]) -> String {
    let violations = violations.iter().map(|violation| format!("\nfault: {violation}"));
    let findings =
        findings.iter().map(|finding| format!("\n{}: {finding}", format_suspect(finding.suspect)));
    let notes = notes.iter().map(|note| format!("\nnote: {}", note.replace('\n', "\n  ")));
    violations.chain(findings).chain(notes).collect()
}

fn convert_violation(violation: &Violation) -> Value {
    json!({
        "rule": violation.rule().id, "section": violation.rule().section,
        "descriptor": violation.descriptor(),
        "message": violation.to_string().lines().next(), "hint": violation.hint(),
    })
}

fn convert_finding(finding: &Finding) -> Value {
    let suspect = match finding.suspect {
        Suspect::Driver => "driver",
        Suspect::Device => "device",
        Suspect::Unknown => "unknown",
    };
    json!({ "suspect": suspect, "message": finding.message, "hint": finding.hint })
}

/// Prefixes each line of `text` with `margin`.
fn indent_lines(text: impl Display, margin: &str) -> String {
    text.to_string().lines().map(|line| format!("{margin}{line}")).join("\n")
}

impl QueueReport {
    fn turn_name(&self) -> &'static str {
        match self.inspection.turn {
            Turn::Driver => "driver",
            Turn::Device => "device",
        }
    }

    fn to_json(&self) -> Value {
        let Self { subject: Subject { format, areas, .. }, inspection } = self;
        let requests = inspection.requests.iter().map(|request| {
            json!({
                "position": request.position, "id": request.id, "buffers": request.buffers,
                "readable": request.readable, "writable": request.writable,
                "certain": request.is_certain,
            })
        });
        // Addresses are strings, since many readers round a number to 53 bits.
        json!({
            "clean": inspection.violations.is_empty() && inspection.findings.is_empty(),
            "ring": if *format == RingFormat::Packed { "packed" } else { "split" },
            "size": areas.size.get(),
            "desc": areas.descriptors.to_string(),
            "driver": areas.driver.to_string(),
            "device": areas.device.to_string(),
            "outstanding": inspection.outstanding,
            "untaken": inspection.untaken,
            "turn": self.turn_name(),
            "reason": inspection.reason,
            "requests": requests.collect_vec(),
            "violations": inspection.violations.iter().map(convert_violation).collect_vec(),
            "findings": inspection.findings.iter().map(convert_finding).collect_vec(),
            "notes": inspection.notes,
            "drawing": inspection.drawing,
        })
    }
}

impl Display for QueueReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Inspection { drawing, reason, violations, findings, notes, .. } = &self.inspection;
        drawing.iter().try_for_each(|drawing| writeln!(f, "{drawing}"))?;
        write!(f, "the {}'s turn: {reason}", self.turn_name())?;
        f.write_str(&format_diagnoses(violations, findings, notes))
    }
}

impl DeviceReport {
    pub fn add_finding(&mut self, suspect: Suspect, message: &str, hint: &str) {
        self.findings.push(Finding { suspect, message: message.into(), hint: hint.into() });
    }

    /// Replaces the verdict of each queue that is waiting for the device, which is not running.
    pub fn override_turns(&mut self, turn: Turn, reason: &str) {
        for (_, QueueReport { inspection, .. }) in &mut self.queues {
            if inspection.turn == Turn::Device {
                (inspection.turn, inspection.reason) = (turn, reason.into());
            }
        }
    }

    fn to_json(&self) -> Value {
        let queues = self.queues.iter().map(|(index, report)| {
            let mut queue = report.to_json();
            queue["queue"] = json!(index);
            queue
        });
        json!({
            "name": self.name, "path": self.path, "status": self.status, "features": self.features,
            "violations": self.violations.iter().map(convert_violation).collect_vec(),
            "findings": self.findings.iter().map(convert_finding).collect_vec(), "notes": self.notes,
            "checked": self.is_checked, "failed": self.has_failed, "queues": queues.collect_vec(),
        })
    }
}

impl Display for DeviceReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let status = if self.status.is_empty() { "0".into() } else { self.status.join("|") };
        f.write_str(&plain(&format!("{} at {}, status {status}", self.name, self.path)))?;
        let features =
            if self.features.is_empty() { "none".into() } else { self.features.join(" | ") };
        write!(f, "\n  features: {}", plain(&features))?;
        let diagnoses = format_diagnoses(&self.violations, &self.findings, &self.notes);
        f.write_str(&diagnoses.replace('\n', "\n  "))?;
        if self.has_failed {
            write!(f, "\n  {FAILED_MESSAGE}")?;
        }
        if !self.is_checked {
            write!(f, "\n  not checked: {IOMMU_MESSAGE}")?;
        } else if self.queues.is_empty() {
            write!(f, "\n  no queue is set up")?;
        }
        self.queues.iter().try_for_each(|(index, report)| {
            write!(f, "\n  queue {index}\n{}", indent_lines(report, "    "))
        })
    }
}
