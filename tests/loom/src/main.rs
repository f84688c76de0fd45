//! Model checks the shipped driver against the shipped device, and then weakens each barrier to show
//! that the models notice. `cargo xtask loom` runs it, with each CPU barrier in the source as an
//! argument: `FILE:LINE:KIND`.

mod access;
mod fixture;
mod models;

use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use virtq::mem::Barrier;
use virtq_tests::ring_features;

use access::{Mutation, Site};
use fixture::{Fixture, Variant};
use models::{MODELS, Model};

/// A model that passed, and the barriers that each of its variants reached.
struct Passed {
    model: &'static Model,
    variants: Vec<(Variant, BTreeSet<Site>)>,
}

/// A panic in a model.
struct Failure {
    message: String,
    /// Whether it is a race, a deadlock or a model's own assertion, and no accident within loom.
    is_finding: bool,
}

static FAILURE: Mutex<Option<Failure>> = Mutex::new(None);

fn main() -> Result<()> {
    let barriers: Vec<_> = std::env::args().skip(1).map(parse_barrier).collect::<Result<_>>()?;
    ensure!(!barriers.is_empty(), "no barriers were named: run `cargo xtask loom`");
    panic::set_hook(Box::new(|panic| {
        let message = panic.payload_as_str().unwrap_or_default().trim().to_owned();
        let is_finding = message.starts_with("Causality violation")
            || message.starts_with("deadlock")
            || panic.location().is_some_and(|location| location.file().starts_with("tests/loom/"));
        FAILURE.lock().unwrap().get_or_insert(Failure { message, is_finding });
    }));

    println!("{:<16}{:>10}{:>12}", "model", "variants", "executions");
    let passed: Vec<_> = MODELS.iter().map(check_model).collect::<Result<_>>()?;
    let mut reached =
        passed.iter().flat_map(|passed| &passed.variants).flat_map(|(_, sites)| sites);
    if let Some(site) = reached.find(|&site| !barriers.iter().any(|(listed, _)| listed == site)) {
        bail!("the search of the source missed the barrier at {}:{}", site.file, site.line);
    }

    println!("\n{:<40}{:<9}{:<13}caught by", "barrier", "kind", "replaced by");
    let (mut survivors, mut detectors) = (0, BTreeSet::new());
    for (site, kind) in barriers {
        for fence in [None, Some(weaken(kind))] {
            let mut names = Vec::new();
            for passed in passed.iter().filter(|passed| passed.model.guards.contains(&kind)) {
                if passed.detects(Mutation { site, fence })? {
                    names.push(passed.model.name);
                }
            }
            println!(
                "{:<40}{:<9}{:<13}{}",
                format!("{}:{}", site.file, site.line),
                format!("{kind:?}"),
                fence.map_or("nothing".into(), |fence| format!("{fence:?}")),
                if names.is_empty() { "NO MODEL".into() } else { names.join(", ") },
            );
            survivors += usize::from(names.is_empty());
            detectors.extend(names);
        }
    }
    ensure!(survivors == 0, "a barrier that no model guards is needless, or a model is missing");
    match MODELS.iter().find(|model| !detectors.contains(model.name)) {
        Some(idle) => bail!("{} noticed no weakened barrier, so it proves nothing", idle.name),
        None => Ok(()),
    }
}

fn parse_barrier(argument: String) -> Result<(Site, Barrier)> {
    let argument: &'static str = argument.leak();
    let parsed = || {
        let [kind, line, file] = argument.rsplitn(3, ':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let kinds = [Barrier::Release, Barrier::Acquire, Barrier::Full];
        let kind = kinds.into_iter().find(|known| format!("{known:?}") == kind)?;
        Some((Site { file, line: line.parse().ok()? }, kind))
    };
    parsed().with_context(|| format!("`{argument}` is not FILE:LINE:KIND"))
}

/// The strongest fence that does not do a barrier's job.
fn weaken(barrier: Barrier) -> Ordering {
    match barrier {
        Barrier::Release => Acquire,
        Barrier::Acquire => Release,
        _ => AcqRel,
    }
}

/// Runs each variant of a model on the code as it ships.
fn check_model(model: &'static Model) -> Result<Passed> {
    let (mut variants, mut total) = (Vec::new(), 0);
    for wraps in [false, true].into_iter().filter(|&wraps| model.wraps || !wraps) {
        for (features, driver_first) in
            ring_features().flat_map(|features| [(features, true), (features, false)])
        {
            let variant = Variant { features, wraps, driver_first };
            match access::with_mutation(None, || explore_variant(model, variant)) {
                (Ok(executions), reached) => {
                    total += executions;
                    variants.push((variant, reached));
                }
                (Err(failure), _) => bail!("{} ({variant}): {}", model.name, failure.message),
            }
        }
    }
    println!("{:<16}{:>10}{total:>12}", model.name, variants.len());
    Ok(Passed { model, variants })
}

impl Passed {
    /// Whether a variant fails under `mutation`. Starting at the wrap is slow, and no barrier is
    /// only for the wrap.
    fn detects(&self, mutation: Mutation) -> Result<bool> {
        for &(variant, ref reached) in &self.variants {
            if variant.wraps || !reached.contains(&mutation.site) {
                continue;
            }
            if let (Err(failure), _) =
                access::with_mutation(Some(mutation), || explore_variant(self.model, variant))
            {
                ensure!(failure.is_finding, "{} ({variant}): {}", self.model.name, failure.message);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Has loom explore one variant, and returns how many executions there were.
fn explore_variant(model: &'static Model, variant: Variant) -> Result<usize, Failure> {
    let mut builder = loom::model::Builder::new();
    // Loom takes these from the environment, where they could cut the search short unseen.
    (builder.max_duration, builder.max_permutations) = (None, None);
    builder.preemption_bound = model.preemptions;
    let executions = Arc::new(AtomicUsize::new(0));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let (fixture, executions) = (Fixture::new(variant), Arc::clone(&executions));
        builder.check(move || {
            executions.fetch_add(1, Relaxed);
            (model.run)(&fixture);
        });
    }));
    let failure = FAILURE.lock().unwrap().take();
    outcome.map(|()| executions.load(Relaxed)).map_err(|_| failure.expect("the hook kept it"))
}
