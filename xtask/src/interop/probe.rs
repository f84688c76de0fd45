//! `virtq-emu probe` against six back ends from elsewhere, and each device of `virtq-emu serve`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use serde::Deserialize;
use virtq::wire::RingFormat;
use virtq_emu::guest::malformed::{FILLER, Verdict, catalogue};
use walkdir::WalkDir;

use super::daemon::build_virtq_emu;
use super::storage::create_random_image;

/// Generated rings of each format, after the catalogue.
const GENERATED_RING_COUNT: usize = 50;

/// Where `vhost-device-vsock` connects for the port of the vsock template.
const VSOCK_HOST_SOCKET: &str = "host_1886417008";

/// A back end, which runs in a directory of its own. Nothing in `data` there may change.
struct BackEnd {
    name: &'static str,
    options: &'static str,
    command: &'static str,
    /// Shows that it executed the valid requests, and did not just return them.
    evidence: Evidence,
    /// Findings that the run must report. Others may depend on timing.
    finding_ids: &'static [&'static str],
}

enum Evidence {
    /// The length of its reply to each of the template's requests.
    UsedLengths(&'static [u32]),
    /// What it prints for each request.
    Output(&'static str),
    /// The guest's bytes arrive on [`VSOCK_HOST_SOCKET`].
    VsockStream,
    /// Each fault gets the catalogue's verdict, and there is no finding.
    CatalogueVerdicts,
}

const BACK_ENDS: &[BackEnd] = &[
    BackEnd {
        name: "DPDK",
        options: "--device net --socket socket",
        command: "stdbuf -oL dpdk-testpmd --lcores=(0,1)@(CPUS) --no-huge -m 256 --no-pci --no-shconf \
                  --no-telemetry --vdev net_vhost0,iface=socket -- --total-num-mbufs=4096 \
                  --forward-mode=rxonly --disable-link-check --no-flush-rx --cmdline-file=testpmd",
        evidence: Evidence::Output("src=70:70:70:70:70:70"),
        finding_ids: &[],
    },
    BackEnd {
        name: "qemu-storage-daemon",
        options: "--device blk --socket socket",
        command: "qemu-storage-daemon --blockdev driver=file,node-name=disk,filename=data/image --export \
                  type=vhost-user-blk,id=export,node-name=disk,writable=on,addr.type=unix,addr.path=socket",
        evidence: Evidence::UsedLengths(&[513]),
        finding_ids: &["rejected-framing-indirect-tail"],
    },
    BackEnd {
        name: "virtiofsd",
        options: "--device fs --socket socket",
        command: "virtiofsd --socket-path socket --shared-dir data --sandbox none",
        // INIT succeeds, and the others get an error for their inode.
        evidence: Evidence::UsedLengths(&[80, 16, 16]),
        finding_ids: &[
            "died-error-virtiofsd-vhost-user-failed-to-create-a-queue-writer-no-memory-region-for-this-address-range",
        ],
    },
    BackEnd {
        name: "vhost-device-rng",
        options: "--device entropy --socket socket0",
        command: "vhost-device-rng --socket-path socket",
        evidence: Evidence::UsedLengths(&[64]),
        finding_ids: &["rejected-framing-split-payload", "rejected-start-index"],
    },
    BackEnd {
        name: "vhost-device-scsi",
        options: "--device scsi --socket socket",
        command: "vhost-device-scsi --socket-path socket data/image",
        // INQUIRY and READ CAPACITY return data after the response's 108 bytes.
        evidence: Evidence::UsedLengths(&[204, 108, 116, 108]),
        finding_ids: &["rejected-start-index"],
    },
    BackEnd {
        name: "vhost-device-vsock",
        options: "--device vsock --socket socket",
        command: "vhost-device-vsock --guest-cid 3 --socket socket --uds-path host",
        evidence: Evidence::VsockStream,
        finding_ids: &["rejected-framing-split-header", "rejected-framing-split-payload"],
    },
    describe_serve(
        "--device blk --socket socket",
        "virtq-emu serve blk data/image --socket socket",
    ),
    describe_serve(
        "--device blk --socket socket --allow-writes",
        "virtq-emu serve blk data/image --socket socket --read-only",
    ),
    describe_serve("--device entropy --socket socket", "virtq-emu serve entropy --socket socket"),
    describe_serve("--device net --socket socket", "virtq-emu serve net --socket socket"),
];

const fn describe_serve(options: &'static str, command: &'static str) -> BackEnd {
    BackEnd {
        name: "serve",
        options,
        command,
        evidence: Evidence::CatalogueVerdicts,
        finding_ids: &[],
    }
}

#[derive(Deserialize)]
struct Report {
    used_lengths: Vec<u32>,
    served_request_count: usize,
    rings: Vec<Record>,
    findings: Vec<Record>,
    error: Option<String>,
}

/// A ring or a finding.
#[derive(Debug, Deserialize)]
struct Record {
    id: String,
    verdict: String,
    stderr: String,
    file: Option<String>,
}

pub fn check(directory: &Path) -> Result<String> {
    let program = build_virtq_emu()?;
    let check_indexed = |(index, back_end): (usize, &BackEnd)| {
        check_back_end(&program, &directory.join(index.to_string()), back_end)
            .with_context(|| format!("with `{} -- {}`", back_end.options, back_end.command))
    };
    let reports: Vec<Report> =
        BACK_ENDS.par_iter().enumerate().map(check_indexed).collect::<Result<_>>()?;
    let ring_count: usize = reports.iter().map(|report| report.rings.len()).sum();
    let counts = BACK_ENDS
        .iter()
        .zip(&reports)
        .map(|(back_end, report)| format!("{} {}", back_end.name, report.findings.len()));
    Ok(format!("{ring_count} rings, and no data changed; findings: {}", counts.dedup().join(", ")))
}

fn check_back_end(program: &Path, directory: &Path, back_end: &BackEnd) -> Result<Report> {
    let data = directory.join("data");
    fs::create_dir_all(&data)?;
    create_random_image(&data.join("image"), 1 << 20)?;
    fs::write(directory.join("testpmd"), "set verbose 1\n")?;
    let vsock_host = UnixListener::bind(directory.join(VSOCK_HOST_SOCKET))?;
    vsock_host.set_nonblocking(true)?;
    let before = read_tree(&data)?;

    let cpus = super::testpmd::list_cpus()?.iter().join(",");
    let run_probe = |options: &str| -> Result<Report> {
        let mut probe = Command::new(program);
        probe.args(["probe", "--json", "--shrink-time=2s"]).args(options.split(' ')).arg("--");
        probe.args(back_end.command.split_whitespace().map(|word| match word {
            "virtq-emu" => program.into(),
            _ => PathBuf::from(word.replace("CPUS", &cpus)),
        }));
        probe.current_dir(directory).env("RUNTIME_DIRECTORY", directory).env("RUST_BACKTRACE", "0");
        let output = probe.output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        let report: Report = serde_json::from_slice(&output.stdout).context(errors.to_string())?;
        let expected_status = i32::from(!report.findings.is_empty());
        ensure!(
            report.error.is_none() && output.status.code() == Some(expected_status),
            "{errors}"
        );
        Ok(report)
    };
    let report = run_probe(&format!("{} --random {GENERATED_RING_COUNT}", back_end.options))?;
    ensure!(
        report.rings.len() > GENERATED_RING_COUNT,
        "only {} rings were offered",
        report.rings.len()
    );
    ensure!(report.served_request_count > 0, "no valid request was served");
    check_evidence(&report, &back_end.evidence, &vsock_host)?;

    let (_, socket_option) =
        back_end.options.split_at(back_end.options.find("--socket").unwrap_or(0));
    for &id in back_end.finding_ids {
        let file = report
            .findings
            .iter()
            .find(|finding| finding.id == id)
            .and_then(|finding| finding.file.as_ref());
        let ids = report.findings.iter().map(|finding| &finding.id).join(", ");
        let file = file.with_context(|| format!("{id} is not among the findings: {ids}"))?;
        let replay = run_probe(&format!("{socket_option} --replay {file}"))?;
        ensure!(
            replay.findings.iter().map(|finding| &finding.id).eq([id]),
            "replaying {id} gave {:?}",
            replay.rings
        );
    }
    ensure!(read_tree(&data)? == before, "the disk or the shared directory changed");
    Ok(report)
}

fn check_evidence(report: &Report, evidence: &Evidence, vsock_host: &UnixListener) -> Result<()> {
    match *evidence {
        Evidence::UsedLengths(expected) => {
            ensure!(
                report.used_lengths == expected,
                "the used lengths are {:?}",
                report.used_lengths
            );
        }
        Evidence::Output(text) => {
            ensure!(
                report.rings.iter().any(|ring| ring.stderr.contains(text)),
                "it never printed {text:?}"
            );
        }
        Evidence::VsockStream => {
            let mut bytes = Vec::new();
            // Every connection has ended, so these reads do too.
            while let (Ok((mut stream, _)), []) = (vsock_host.accept(), &bytes[..]) {
                stream.read_to_end(&mut bytes)?;
            }
            ensure!(bytes.iter().dedup().eq([&FILLER]), "the host received {bytes:?}");
        }
        Evidence::CatalogueVerdicts => {
            ensure!(report.findings.is_empty(), "there are findings: {:#?}", report.findings);
            let faults = [RingFormat::Split, RingFormat::Packed].into_iter().flat_map(catalogue);
            for (fault, ring) in faults.zip(&report.rings) {
                let expected = if fault.verdict == Verdict::Serve { "accepted" } else { "refused" };
                ensure!(
                    ring.id.contains(fault.name) && ring.verdict == expected,
                    "{} should be {expected}: {ring:?}",
                    fault.name
                );
            }
        }
    }
    Ok(())
}

/// The contents of each file under `directory`. A subdirectory has none.
fn read_tree(directory: &Path) -> Result<BTreeMap<PathBuf, Option<Vec<u8>>>> {
    let entries = WalkDir::new(directory).into_iter();
    entries
        .map_ok(|entry| (entry.path().into(), fs::read(entry.path()).ok()))
        .try_collect()
        .map_err(Into::into)
}
