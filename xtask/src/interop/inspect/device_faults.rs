//! `inspect` on the correct driver, under each fault that `serve` can inject into a request.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use virtq_emu::faults::Fault::{self, *};

use super::fixture::Fixture;
use super::guest::{RawGuest, run_concurrently};
use super::mistakes::LONG_RUN;

#[rustfmt::skip]
const FAULTS: [Fault; 11] = [
    IndexJump, IndexBack, DoubleCompletion, IdOutOfRange, IdNotInFlight, GiveUp, Silence,
    LengthTooLong, LengthZero, Scribble, GarbageReply,
];

/// The driver's option, and the number of the request that gets the fault.
const WORKLOADS: [(&str, u32); 3] = [("split", 1), ("split", LONG_RUN), ("packed", LONG_RUN)];

/// Returns the table of verdicts, and the reports.
pub fn score_device_faults(fixture: &Fixture, kernel: &Path) -> Result<(String, String)> {
    let cases = FAULTS.into_iter().cartesian_product(WORKLOADS).collect_vec();
    let results = run_concurrently(fixture, &cases, |fixture, &(fault, (ring, request_count))| {
        let title = format!("{fault} in request {request_count}, {ring} ring");
        let inspect_guest = || {
            let options = format!("--personality {fault} --after {}", request_count - 1);
            let mut server = fixture.serve_disk(&options)?;
            let _guest = RawGuest::boot(fixture, kernel, ring, request_count, true)?;
            server.wait_until("inject the fault", |log| log.contains("injected the fault"))?;
            fixture.inspect_as_text()
        };
        let text = inspect_guest().context(title.clone())?.text;
        let is_wrong = ["the driver breaks", "driver fault", "it is working"];
        ensure!(
            !is_wrong.iter().any(|phrase| text.contains(phrase)),
            "{title}: wrong verdict\n{text}"
        );
        let verdicts = [("device fault", "device"), ("cannot tell", "cannot tell")];
        let verdict = verdicts.into_iter().find(|(phrase, _)| text.contains(phrase));
        Ok((verdict.map_or("none", |(_, verdict)| verdict), format!("# {title}\n{text}\n")))
    })?;

    let header = WORKLOADS.map(|(ring, number)| format!("{ring}, request {number}")).join(" | ");
    let rows = FAULTS.iter().zip(results.chunks(WORKLOADS.len())).map(|(fault, results)| {
        format!("| `{fault}` | {} |", results.iter().map(|(verdict, _)| verdict).join(" | "))
    });
    let table = format!("| `--personality` | {header} |\n|---|---|---|---|\n{}", rows.format("\n"));
    Ok((table, results.into_iter().map(|(_, text)| text).collect()))
}
