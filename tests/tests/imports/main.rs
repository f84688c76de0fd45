//! No files of a crate import each other in a cycle, and each module uses only those above it.

#![cfg(all(target_pointer_width = "64", not(miri)))]

mod graph;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::path::Path;

use walkdir::WalkDir;

use self::graph::{Graph, build_graph};

/// Reads the files under `directory`, except those of binaries.
fn read_sources(directory: &str) -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(directory);
    let entries = WalkDir::new(&root).into_iter().filter_entry(|entry| entry.file_name() != "bin");
    let paths = entries.map(|entry| entry.unwrap().into_path());
    let read = |path: &Path| {
        let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        (name, fs::read_to_string(path).unwrap())
    };
    paths.filter(|path| path.extension() == Some("rs".as_ref())).map(|path| read(&path)).collect()
}

/// The top-level modules, in the order that `lib.rs` declares them.
fn read_layers(sources: &[(String, String)]) -> Vec<String> {
    let (_, text) = sources.iter().find(|(file, _)| file == "lib.rs").unwrap();
    let modules = syn::parse_file(text).unwrap().items.into_iter().filter_map(|item| match item {
        syn::Item::Mod(module) => Some(module.ident.to_string()),
        _ => None,
    });
    modules.collect()
}

/// Describes each import by a file in one of `layers` from a later one.
fn find_upward_imports(graph: &Graph, layers: &[impl AsRef<str>]) -> Vec<String> {
    let find_layer = |file: &str| {
        layers
            .iter()
            .position(|layer| Path::new(file.trim_end_matches(".rs")).starts_with(layer.as_ref()))
    };
    let mut imports = Vec::new();
    for (file, targets) in graph {
        for (target, name) in targets {
            if find_layer(file).is_some_and(|layer| Some(layer) < find_layer(target)) {
                imports
                    .push(format!("{file} uses `{name}` of {target}, which is in a later layer"));
            }
        }
    }
    imports
}

/// Describes the shortest cycle through each file that is in one, and in none described before.
fn find_cycles(graph: &Graph) -> Vec<String> {
    let (mut cycles, mut reported) = (Vec::new(), BTreeSet::new());
    for start in graph.keys() {
        let mut predecessors = BTreeMap::new();
        let mut queue = VecDeque::from([start]);
        while let Some(file) = queue.pop_front() {
            for target in graph.get(file).into_iter().flat_map(BTreeMap::keys) {
                predecessors.entry(target).or_insert_with(|| {
                    queue.push_back(target);
                    file
                });
            }
        }
        if !predecessors.contains_key(start) || reported.contains(start) {
            continue;
        }
        let (mut target, mut description) = (start, start.clone());
        loop {
            let file = predecessors[target];
            description = format!("{file} uses `{}` of {description}", graph[file][target]);
            reported.insert(file);
            target = file;
            if file == start {
                break;
            }
        }
        cycles.push(description);
    }
    cycles
}

/// `inner_layers` orders modules below the top level.
fn assert_layered(directory: &str, inner_layers: &[&[&str]]) {
    let sources = read_sources(directory);
    let graph = build_graph(&sources);
    assert!(graph.len() > sources.len() / 2, "only {} files import anything", graph.len());
    let mut errors = find_cycles(&graph);
    errors.extend(find_upward_imports(&graph, &read_layers(&sources)));
    for layers in inner_layers {
        for layer in *layers {
            assert!(graph.keys().any(|file| file.starts_with(layer)), "{layer} does not exist");
        }
        errors.extend(find_upward_imports(&graph, layers));
    }
    assert!(errors.is_empty(), "in {directory}:\n{}", errors.join("\n"));
}

#[test]
fn virtq_is_layered() {
    assert_layered("virtq/src", &[&["queue/ring", "queue/exchange", "queue/buffered"]]);
}

#[test]
fn the_emulator_is_layered() {
    assert_layered(
        "virtq-emu/src",
        &[
            &["queue/ring", "queue/check"],
            &["guest/machine", "guest/malformed", "guest/vhost_user", "guest/fuzz"],
        ],
    );
}

#[test]
fn the_command_has_no_import_cycle() {
    let cycles = find_cycles(&build_graph(&read_sources("virtq-emu/src/bin/virtq-emu")));
    assert!(cycles.is_empty(), "{}", cycles.join("\n"));
}

/// A crate in which `high` uses `low`, with `extra` appended to `low/item.rs`.
fn build_example(extra: &str) -> (Graph, Vec<String>) {
    let sources = [
        ("lib.rs", "mod low; mod high; pub use high::High;"),
        ("low/mod.rs", "mod item; pub use item::Low;"),
        ("low/item.rs", &format!("pub struct Low; {extra}")),
        ("high/mod.rs", "mod item; pub use self::item::*;"),
        ("high/item.rs", "use crate::low::Low; pub struct High(Low);"),
    ]
    .map(|(file, text)| (file.to_owned(), text.to_owned()));
    (build_graph(&sources), read_layers(&sources))
}

#[test]
fn every_form_of_import_is_detected() {
    for import in [
        "use crate::High;",
        "use crate::{high::High as Renamed};",
        "use crate::high::{self}; fn f(_: high::High) {}",
        "use crate::high::*; fn f(_: High) {}",
        "fn f(_: Vec<super::super::high::High>) {}",
        "fn f() { assert!(size_of::<crate::High>() == 0); }",
        "#[cfg(windows)] mod inline { use super::super::super::High; }",
    ] {
        let (graph, layers) = build_example(import);
        assert_eq!(
            find_cycles(&graph),
            ["high/item.rs uses `Low` of low/item.rs uses `High` of high/item.rs"],
            "{import}"
        );
        assert_eq!(
            find_upward_imports(&graph, &layers),
            ["low/item.rs uses `High` of high/item.rs, which is in a later layer"],
        );
    }
}

#[test]
fn documentation_and_unit_tests_are_not_imports() {
    let (graph, layers) =
        build_example("/// [`crate::High`]\n#[cfg(test)] mod tests { use crate::High; }");
    assert_eq!(graph["high/item.rs"].keys().collect::<Vec<_>>(), ["low/item.rs"]);
    assert!(find_cycles(&graph).is_empty() && find_upward_imports(&graph, &layers).is_empty());
}
