//! Finding the barriers in the source, so that none goes unchecked.

use std::fmt;

use anyhow::{Result, ensure};
use walkdir::WalkDir;

use crate::tools::root;

/// One call of `barrier`.
pub struct Site {
    /// From the workspace's folder.
    pub file: String,
    /// From 1.
    pub line: usize,
    /// The `Barrier` variant.
    pub kind: String,
}

impl Site {
    /// Whether it orders memory against registers. The others order memory alone.
    pub fn is_for_registers(&self) -> bool {
        matches!(&*self.kind, "Doorbell" | "Register")
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.file, self.line))
    }
}

/// Every barrier in a package. It fails if there is a fence that no `MemoryAccess` would see.
pub fn find(package: &str) -> Result<Vec<Site>> {
    let mut sites = Vec::new();
    for entry in WalkDir::new(root().join(package).join("src")).sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_none_or(|extension| extension != "rs") {
            continue;
        }
        let file = path.strip_prefix(root())?.display().to_string();
        let is_mem_module = file.starts_with("virtq/src/mem/");
        for (text, line) in std::fs::read_to_string(&path)?.lines().zip(1..) {
            let code = text.split("//").next().unwrap_or_default();
            if let Some((_, rest)) = code.split_once("barrier(Barrier::") {
                let kind = rest.chars().take_while(char::is_ascii_alphabetic).collect();
                sites.push(Site { file: file.clone(), line, kind });
            } else {
                let hidden =
                    [".barrier(", "::barrier(", "fence("].iter().any(|it| code.contains(it));
                ensure!(
                    is_mem_module || !hidden,
                    "{file}:{line}: write a barrier as `barrier(Barrier::KIND`, where the checks find it"
                );
            }
        }
    }
    ensure!(!sites.is_empty(), "found no barriers in {package}");
    Ok(sites)
}
