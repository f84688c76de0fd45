//! Which files of a crate use items of which others.
//!
//! A path is followed through re-exports to the file that defines the item. A `mod` declaration or a
//! `pub use` is not a use by itself. Every `cfg` branch counts, except `#[cfg(test)]` modules.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, Meta, UseTree, Visibility};

/// The segments of a path. That of a module is relative to the crate root.
type Path = Vec<String>;

/// For each file, the files that it uses, with the name of one item from each.
pub type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// Ends a resolution that follows `use` declarations in a loop.
const MAX_REEXPORT_DEPTH: usize = 8;

#[derive(Default)]
struct Module {
    file: String,
    aliases: BTreeMap<String, Path>,
    globs: Vec<Path>,
    /// Every identifier in the module, since a macro may define an item from any of them.
    identifiers: BTreeSet<String>,
    used_paths: BTreeSet<Path>,
}

enum Target {
    Module(Path),
    Item { module: Path, name: String },
}

#[derive(Default)]
struct Crate {
    modules: BTreeMap<Path, Module>,
    /// The module that is being visited.
    current: Path,
}

/// `sources` has the path, relative to the root file's directory, and the text of each file.
pub fn build_graph(sources: &[(String, String)]) -> Graph {
    let mut krate = Crate::default();
    for (file, text) in sources {
        let module = file.trim_end_matches(".rs").trim_end_matches("/mod");
        let is_root = matches!(module, "lib" | "main");
        krate.current = module.split('/').filter(|_| !is_root).map(String::from).collect();
        krate.module_mut().file = file.clone();
        krate.visit_file(&syn::parse_file(text).unwrap_or_else(|error| panic!("{file}: {error}")));
    }

    let mut graph = Graph::new();
    for (scope, Module { file, used_paths, .. }) in &krate.modules {
        for path in used_paths {
            if let Some(Target::Item { module, name }) = krate.resolve(scope, path, 0)
                && let target = &krate.modules[&module].file
                && target != file
            {
                graph.entry(file.clone()).or_default().insert(target.clone(), name);
            }
        }
    }
    graph
}

impl Crate {
    fn module_mut(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    /// `None` for a name from another crate, or from the prelude or a function body.
    fn resolve(&self, scope: &Path, path: &[String], depth: usize) -> Option<Target> {
        let mut module = scope.clone();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" => {}
                name => match self.find_name(&module, name, index != 0, depth)? {
                    Target::Module(child) => module = child,
                    item => return Some(item),
                },
            }
        }
        Some(Target::Module(module))
    }

    fn find_name(
        &self,
        scope: &Path,
        name: &str,
        is_qualified: bool,
        depth: usize,
    ) -> Option<Target> {
        let module = self.modules.get(scope).filter(|_| depth < MAX_REEXPORT_DEPTH)?;
        let child = [scope, &[name.to_owned()][..]].concat();
        if self.modules.contains_key(&child) {
            return Some(Target::Module(child));
        }
        if let Some(path) = module.aliases.get(name) {
            return self.resolve(scope, path, depth + 1);
        }
        if is_qualified && module.identifiers.contains(name) {
            return Some(Target::Item { module: scope.clone(), name: name.to_owned() });
        }
        module.globs.iter().find_map(|glob| match self.resolve(scope, glob, depth + 1)? {
            Target::Module(source) => self.find_name(&source, name, true, depth + 1),
            Target::Item { .. } => None,
        })
    }

    fn add_use_tree(&mut self, tree: &UseTree, prefix: &[String], is_reexport: bool) {
        let extend = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        let (path, alias) = match tree {
            UseTree::Path(tree) => {
                return self.add_use_tree(&tree.tree, &extend(&tree.ident), is_reexport);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.add_use_tree(tree, prefix, is_reexport));
            }
            UseTree::Glob(_) => return self.module_mut().globs.push(prefix.to_vec()),
            UseTree::Name(leaf) if leaf.ident == "self" => {
                (prefix.to_vec(), prefix.last().cloned())
            }
            UseTree::Name(leaf) => (extend(&leaf.ident), Some(leaf.ident.to_string())),
            UseTree::Rename(leaf) => (extend(&leaf.ident), Some(leaf.rename.to_string())),
        };
        let module = self.module_mut();
        // `pub(crate) use name;` exports a macro that the module defines.
        module.aliases.extend(alias.filter(|_| path.len() > 1).map(|alias| (alias, path.clone())));
        module.used_paths.extend((!is_reexport).then_some(path));
    }

    /// Adds each run of identifiers that are joined by `::`.
    fn add_macro_tokens(&mut self, tokens: TokenStream) {
        let (mut path, mut colon_count) = (Path::new(), 0);
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => colon_count += 1,
                TokenTree::Ident(ident) => {
                    if std::mem::take(&mut colon_count) != 2 {
                        path.clear();
                    }
                    path.push(ident.to_string());
                    self.visit_ident(&ident);
                    self.module_mut().used_paths.insert(path.clone());
                }
                TokenTree::Group(group) => self.add_macro_tokens(group.stream()),
                _ => (path, colon_count) = (Path::new(), 0),
            }
        }
    }
}

impl Visit<'_> for Crate {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        let is_test = item.attrs.iter().any(|attribute| {
            matches!(&attribute.meta, Meta::List(list) if list.path.is_ident("cfg") && list.tokens.to_string() == "test")
        });
        if item.content.is_some() && !is_test {
            let file = self.module_mut().file.clone();
            self.current.push(item.ident.to_string());
            self.module_mut().file = file;
            visit::visit_item_mod(self, item);
            self.current.pop();
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use_tree(&item.tree, &[], !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path.segments.iter().map(|segment| segment.ident.to_string());
        self.module_mut().used_paths.insert(segments.collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        self.visit_path(&invocation.path);
        self.add_macro_tokens(invocation.tokens.clone());
    }

    fn visit_ident(&mut self, ident: &syn::Ident) {
        self.module_mut().identifiers.insert(ident.to_string());
    }
}
