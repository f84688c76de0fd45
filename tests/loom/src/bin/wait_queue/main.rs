//! Model checks the shipped source of `WaitQueue` and `ParkerPool`, and then shows that the models catch
//! each mutation that `build.rs` makes to it. `cargo xtask loom` runs it.

mod sync;

use std::collections::BTreeSet;
use std::panic;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, ensure};
use virtq::Error;

type Model = (&'static str, fn());
type Variant = (&'static str, &'static [Model]);

include!(concat!(env!("OUT_DIR"), "/variants.rs"));

/// The message of the current model's first panic.
static FAILURE: Mutex<Option<String>> = Mutex::new(None);

fn main() -> Result<()> {
    panic::set_hook(Box::new(|panic| {
        FAILURE.lock().unwrap().get_or_insert(panic.payload_as_str().unwrap_or_default().into());
    }));
    check_variants("WaitQueue", WAIT_QUEUE)?;
    check_variants("ParkerPool", PARKER_POOL)
}

fn check_variants(subject: &str, variants: &[Variant]) -> Result<()> {
    let [(_, shipped), mutations @ ..] = variants else { unreachable!("build.rs lists both") };

    println!("{:<28}{:>12}", format!("{subject} model"), "executions");
    for &(name, model) in *shipped {
        let execution_count = explore(model).map_err(|message| anyhow!("{name}: {message}"))?;
        println!("{name:<28}{execution_count:>12}");
    }

    println!("\n{:<28}caught by", format!("{subject} mutation"));
    let mut catching_models = BTreeSet::new();
    for &(mutation, models) in mutations {
        let mut names = Vec::new();
        for &(name, model) in models {
            if let Err(message) = explore(model) {
                let is_finding =
                    ["deadlock", "Causality violation"].map(|prefix| message.starts_with(prefix));
                ensure!(is_finding.contains(&true), "{name} under {mutation}: {message}");
                names.push(name);
            }
        }
        ensure!(!names.is_empty(), "no model catches the mutation {mutation}");
        println!("{mutation:<28}{}", names.join(", "));
        catching_models.extend(names);
    }
    ensure!(catching_models.len() == shipped.len(), "a model catches no mutation");
    println!();
    Ok(())
}

/// Returns the number of executions, or the message of the one that failed.
fn explore(model: fn()) -> Result<usize, String> {
    let mut builder = loom::model::Builder::new();
    // Loom takes its defaults from the environment, which could shorten the search unnoticed.
    (builder.max_duration, builder.max_permutations) = (None, None);
    builder.preemption_bound = Some(2);
    let execution_count = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&execution_count);
    let result = panic::catch_unwind(panic::AssertUnwindSafe(|| {
        builder.check(move || {
            counter.fetch_add(1, Relaxed);
            model();
        });
    }));
    let failure = FAILURE.lock().unwrap().take();
    result.map(|()| execution_count.load(Relaxed)).map_err(|_| failure.unwrap_or_default())
}
