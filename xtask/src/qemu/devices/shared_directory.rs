//! A shared directory with files that the kernel copies, for 9P and virtio-fs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Log;

/// A file's name, the name of its copy, and its length.
pub type FileCopy = (&'static str, &'static str, usize);

/// The kernel copies it in scattered pages, and then in slices.
pub const LARGE_FILE: FileCopy = ("large", "large copy", 11 * 8192);

pub struct SharedDirectory {
    path: PathBuf,
    files: &'static [FileCopy],
}

fn generate_contents(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(9).fill(&mut bytes);
    bytes
}

impl SharedDirectory {
    /// Creates `share` in `directory`, with each file and its empty copy.
    pub fn create(directory: &Path, files: &'static [FileCopy]) -> Result<Self> {
        let path = directory.join("share");
        fs::create_dir(&path)?;
        for &(original, copy, len) in files {
            fs::write(path.join(original), generate_contents(len))?;
            fs::write(path.join(copy), [])?;
        }
        Ok(Self { path, files })
    }

    /// Checks each copy and each of the kernel's `expected_lines`, and returns notes for the report.
    pub fn check(&self, log: &Log, expected_lines: &[(&str, &str)]) -> Result<Vec<String>> {
        let is_direct = log.get_value("buffers")? == "Coherent";
        for &(name, expected) in
            expected_lines.iter().chain(&[("direct DMA", &*is_direct.to_string())])
        {
            ensure!(log.get_value(name)? == expected, "`{name}` should be {expected}");
        }
        for &(original, copy, len) in self.files {
            ensure!(
                fs::read(self.path.join(copy))? == generate_contents(len),
                "`{copy}` differs from `{original}`"
            );
        }
        let notes = ["a file read and written in scattered pages"]
            .into_iter()
            .chain(is_direct.then_some("direct DMA"));
        Ok(notes.map(String::from).collect())
    }
}
