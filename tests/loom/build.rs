//! Generates one module for the shipped source of `WaitQueue` and of `ParkerPool`, and one for each
//! mutation of it, each with its own copy of the models in `src/bin/wait_queue`.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

/// A name, a piece of the source, and its replacement.
type Mutation = (&'static str, &'static str, &'static str);

/// None may leave a dangling link.
const WAIT_QUEUE_MUTATIONS: &[Mutation] = &[
    ("wake_one_does_nothing", "waker.into_iter().for_each(Waker::wake);", ""),
    ("drop_wakes_no_successor", "successor.into_iter().for_each(Waker::wake);", ""),
    (
        "attempt_precedes_enqueue",
        "let is_first = waiter.as_ref().enqueue(context.waker());",
        "let mut value = attempt();
         let mut attempt = || value.take();
         let is_first = waiter.as_ref().enqueue(context.waker());",
    ),
    ("enqueue_moves_to_front", "self.link(waker, false)", "self.link(waker, true)"),
    ("promote_stays_in_place", "self.link(waker, true);", "self.link(waker, false);"),
    (
        "is_first_is_always_true",
        "self.queue.0.lock().next.get() == Some(NonNull::from(&self.node))",
        "true",
    ),
    (
        "link_reads_after_unlock",
        "let is_first = node.links.previous.get().is_none();\n        drop(queue);",
        "drop(queue);\n        let is_first = node.links.previous.get().is_none();",
    ),
    (
        "drop_reads_before_lock",
        "let queue = self.queue.0.lock();\n        let previous = self.node.links.previous.get();",
        "let previous = self.node.links.previous.get();\n        let queue = self.queue.0.lock();",
    ),
];

const PARKER_POOL_MUTATIONS: &[Mutation] = &[
    ("drop_unparks_no_waiter", "self.pool.parkers[0].unpark();", ""),
    ("drop_loads_waiter_count", "fetch_add(0, AcqRel)", "load(Acquire)"),
    ("drop_does_not_release", "store(false, Release)", "store(false, Relaxed)"),
    (
        "expiry_precedes_attempt",
        "match self.try_borrow_parker() {\n                    None if !expired() =>",
        "if expired() { break None; }\nmatch self.try_borrow_parker() { None =>",
    ),
];

/// Returns the modules for the file `name` in `virtq`'s module `parent`, and the table of their models.
fn generate_variants(
    parent: &str,
    name: &str,
    mutations: &[Mutation],
) -> Result<String, Box<dyn Error>> {
    let source_path = format!("../../virtq/src/{parent}/{name}.rs");
    println!("cargo::rerun-if-changed={source_path}");
    // Loom's atomics have no `const` constructors.
    let source = fs::read_to_string(&source_path)?
        .replace("pub const fn", "pub fn")
        .replace("[const { AtomicBool::new(false) }; N]", "[false; N].map(AtomicBool::new)");
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    let models = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?)
        .join(format!("src/bin/wait_queue/{name}_models.rs"));

    let mut variants = vec![("shipped", source.clone())];
    for &(mutation, original, replacement) in mutations {
        let count = source.matches(original).count();
        assert_eq!(count, 1, "the text that {mutation} replaces must occur once in {source_path}");
        variants.push((mutation, source.replace(original, replacement)));
    }
    let (mut modules, mut table) = (String::new(), String::new());
    for (variant, text) in variants {
        let path = output_directory.join(format!("{name}_{variant}.rs"));
        fs::write(&path, text)?;
        writeln!(
            modules,
            "mod {name}_{variant} {{
                use crate::sync::*;
                #[allow(unused)] #[path = {path:?}] mod {name};
                #[allow(clippy::duplicate_mod)] #[path = {models:?}] pub mod models;
            }}"
        )?;
        write!(table, "({variant:?}, {name}_{variant}::models::MODELS),")?;
    }
    Ok(format!("{modules}const {}: &[Variant] = &[{table}];\n", name.to_uppercase()))
}

fn main() -> Result<(), Box<dyn Error>> {
    let variants = generate_variants("sync", "wait_queue", WAIT_QUEUE_MUTATIONS)?
        + &generate_variants("wait", "parker_pool", PARKER_POOL_MUTATIONS)?;
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("variants.rs"), variants)?)
}
