//! `virtq-emu bench`: the throughput and latency of the rings, through both halves' safe APIs.

mod baseline;
mod case;
mod chart;
mod comparison;
mod emulated;
mod estimate;
mod host;
mod job;
mod latency;
mod reference;
mod regression;
#[cfg(vhost_user)]
mod remote;
mod results;
mod round;
mod round_trip;
mod run_queue;
mod samples;
mod sink;
mod sweep;
mod trace;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressFinish};
use itertools::Itertools;

use self::baseline::Baseline;
use self::case::{Case, Device};
use self::comparison::Verdict;
use self::job::Job;
use self::regression::{RegressionTest, parse_threshold, read_baseline};
use self::results::CaseResult;
use self::sweep::{Defaults, MAX_CASES, Sweep};
use crate::new_file::{Existing, NewFile};
use crate::status::{self, Failure};
use crate::units::{parse_count, parse_time};

const MAX_TIME: Duration = Duration::from_secs(3600);

/// Measure the throughput and latency of the rings
///
/// It runs every combination of the values given, and checks what each one moved. With no options
/// it compares split and packed rings, with and without in-order completion.
///
/// With --socket, each request is a read at a random offset on the back end's disk, and the defaults
/// are --bytes 4k --depth 32 --batch 1. With --device net it is a frame that the back end sends back,
/// and the defaults are --bytes 64 --depth 128 --batch 32.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("files").multiple(true))]
pub struct Args {
    /// Rounds for each combination
    #[arg(long, value_name = "N", value_parser = parse_count, default_value = "5")]
    #[arg(allow_negative_numbers = true)]
    rounds: usize,

    /// How long a round measures throughput; warming up and latency add half as much again
    #[arg(long, value_parser = parse_time, default_value = "200ms")]
    time: Duration,

    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,

    /// Also draw a chart in FILE
    #[arg(long, value_name = "FILE", alias = "chart", group = "files")]
    svg: Option<PathBuf>,

    /// Also run each combination briefly, and write its requests as a trace that Perfetto opens
    #[arg(long, value_name = "FILE", group = "files")]
    #[cfg_attr(vhost_user, arg(conflicts_with = "socket"))]
    trace: Option<PathBuf>,

    /// Replace the chart or the trace if it exists
    #[arg(long, requires = "files")]
    force: bool,

    /// Compare with FILE, an earlier --json output, and exit with 1 on a regression; by default the
    /// run repeats FILE's combinations
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,

    /// The slowdown that --baseline tolerates
    #[arg(long, value_name = "PERCENT", value_parser = parse_threshold, default_value = "10%")]
    #[arg(requires = "baseline", allow_negative_numbers = true)]
    threshold: f64,

    #[cfg(vhost_user)]
    #[command(flatten)]
    back_ends: remote::BackEnds,

    /// `None` if none of its options was given.
    #[command(flatten)]
    sweep: Option<Sweep>,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let remote_device = cfg_select! {
        vhost_user => args.back_ends.select_device(),
        _ => None,
    };
    let (device, defaults) = remote_device.unwrap_or((Device::Emulated, Defaults::EMULATED));
    let baseline = args.baseline.as_ref().map(|path| read_baseline(path, device)).transpose()?;
    if baseline.is_some() && args.rounds < 2 {
        return Err(Failure::input(anyhow!("a confidence interval needs --rounds 2 or more")));
    }
    let cases = select_cases(args, baseline.as_ref(), device, defaults).map_err(Failure::input)?;
    let mut jobs = create_jobs(args, device, &cases)?;
    let plan = describe_plan(args, &jobs).map_err(Failure::input)?;
    check_distinct_files(args).map_err(Failure::input)?;
    let create_file =
        |path: &PathBuf| NewFile::create(path, Existing::from_force(args.force), 0o666);
    let svg = args.svg.as_ref().map(create_file).transpose()?;
    let trace = args.trace.as_ref().map(create_file).transpose()?;
    let test = baseline.map(|baseline| RegressionTest::new(&baseline, &jobs, args.threshold));
    let test = test.transpose()?;
    print_warnings(&cases, device);
    status::note(plan);

    let results = measure_jobs(args, &mut jobs, test.as_ref())?;
    // Whichever output fails, the other still has the results.
    let printed = status::print(if args.json {
        serde_json::to_string_pretty(&results).map_err(Failure::fault)?
    } else {
        results::format_report(&results)
    });
    if let Some(svg) = svg {
        let chart = chart::render_svg(&results).map_err(Failure::fault)?;
        svg.write(|mut file| file.write_all(chart.as_bytes()))?;
        svg.finish()?;
    }
    trace.map_or(Ok(()), |file| trace::write_trace(file, &results))?;
    let comparisons = results.iter().filter_map(|result| result.baseline).collect_vec();
    printed.and(test.map_or(Ok(()), |test| test.report_outcome(&comparisons)))
}

/// Refuses an output file that would replace the baseline or the other output.
fn check_distinct_files(args: &Args) -> anyhow::Result<()> {
    let files = [("baseline", &args.baseline), ("svg", &args.svg), ("trace", &args.trace)];
    let files = files.iter().filter_map(|(option, path)| {
        let path = path.as_ref()?;
        Some((option, path.canonicalize().unwrap_or_else(|_| path.clone())))
    });
    for [(first, first_path), (second, second_path)] in files.array_combinations() {
        ensure!(first_path != second_path, "--{first} and --{second} name the same file");
    }
    Ok(())
}

fn select_cases(
    args: &Args,
    baseline: Option<&Baseline>,
    device: Device,
    defaults: Defaults,
) -> anyhow::Result<Vec<Case>> {
    match (&args.sweep, baseline) {
        (Some(sweep), _) => sweep.generate_cases(defaults),
        (None, None) => Sweep::default().generate_cases(defaults),
        (None, Some(baseline)) => {
            let cases = baseline.list_cases();
            ensure!(cases.len() <= MAX_CASES, "the baseline has over {MAX_CASES} combinations");
            let fits_back_end = |case: &Case| {
                (case.segments, case.threads, case.touch) == (defaults.segments, 2, false)
            };
            ensure!(
                device == Device::Emulated || cases.iter().all(fits_back_end),
                "the baseline did not measure this kind of back end"
            );
            Ok(cases)
        }
    }
}

#[cfg_attr(not(vhost_user), expect(unused_variables))]
fn create_jobs(args: &Args, device: Device, cases: &[Case]) -> Result<Vec<Job>, Failure> {
    #[cfg(vhost_user)]
    if device != Device::Emulated {
        return args.back_ends.create_jobs(cases);
    }
    let create_job = |&case: &Case| {
        Job::new(case, device, None, move |time, latency| emulated::run_round(&case, time, latency))
    };
    Ok(cases.iter().map(create_job).collect())
}

/// Describes the run's duration and memory, or refuses a run that is too long.
fn describe_plan(args: &Args, jobs: &[Job]) -> anyhow::Result<String> {
    let cases = jobs.iter().map(|job| job.case).collect_vec();
    let (count, rounds, time) = (cases.len(), args.rounds, humantime::format_duration(args.time));
    let work = format!("{count} × {rounds} rounds of {time}");
    let seconds = estimate_series_seconds(args, &cases);
    ensure!(
        seconds <= MAX_TIME.as_secs_f64(),
        "{work} would take over an hour; lower --rounds or --time, or shorten the lists"
    );
    let total = HumanDuration(Duration::from_secs_f64(seconds.ceil()));
    let memory = HumanBytes(cases.iter().map(Case::memory_size).max().unwrap_or(0) as u64);
    let repeats = match args.baseline {
        Some(_) => format!(
            " A combination that does not pass runs up to {} times as long.",
            Verdict::Inconclusive.series_limit()
        ),
        None => String::new(),
    };
    Ok(format!("Measuring {work}: about {total}, in {memory} of guest memory.{repeats}"))
}

/// Estimates the duration of `--rounds` rounds of each of `cases`.
fn estimate_series_seconds<'a>(args: &Args, cases: impl IntoIterator<Item = &'a Case>) -> f64 {
    let estimate_round = |case| round::estimate_seconds(case, args.time);
    args.rounds as f64 * cases.into_iter().map(estimate_round).sum::<f64>()
}

/// Warns of conditions that would make the results misleading.
fn print_warnings(cases: &[Case], device: Device) {
    if cfg!(debug_assertions) {
        status::note(
            "note: this is a debug build, whose results are not representative; use --release",
        );
    }
    if cases.iter().any(|case| case.indirect && case.segments == 1) {
        status::note("note: a request of one segment needs no indirect table, and gets none");
    }
    let one_processor = host::count_processors() == 1;
    if one_processor && device == Device::Emulated && cases.iter().any(|case| case.threads == 2) {
        status::note("note: two threads will share one processor; use --threads 1");
    }
}

/// The jobs are interleaved, so that a change in the host's load affects all of them.
fn measure_jobs(
    args: &Args,
    jobs: &mut [Job],
    test: Option<&RegressionTest>,
) -> Result<Vec<CaseResult>, Failure> {
    let progress = ProgressBar::new(0).with_finish(ProgressFinish::AndClear);
    let compare_job = |index, job: &Job| test?.compare_job(index, job);
    let mut pending = jobs.iter_mut().enumerate().collect_vec();
    for series_count in 1.. {
        progress.inc_length((pending.len() * args.rounds) as u64);
        for _ in 0..args.rounds {
            for (_, job) in &mut pending {
                job.add_round(args.time)?;
                progress.inc(1);
            }
        }
        pending.retain(|(index, job)| {
            compare_job(*index, job)
                .is_some_and(|comparison| series_count < comparison.verdict.series_limit())
        });
        let next_seconds = estimate_series_seconds(args, pending.iter().map(|(_, job)| &job.case));
        if pending.is_empty()
            || progress.elapsed().as_secs_f64() + next_seconds > MAX_TIME.as_secs_f64()
        {
            break;
        }
    }
    Ok(jobs
        .iter()
        .enumerate()
        .map(|(index, job)| CaseResult::new(job, compare_job(index, job)))
        .collect())
}
