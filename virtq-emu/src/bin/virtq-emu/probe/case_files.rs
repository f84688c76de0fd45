//! Directories of saved cases.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use virtq_emu::guest::malformed::Case;
use virtq_emu::guest::vhost_user::probe::Finding;

const EXTENSION: &str = "json";

/// Loads the file at `path`, or each case file in that directory.
pub fn load_cases(path: &Path) -> Result<Vec<(PathBuf, Case)>> {
    let mut paths = vec![path.to_owned()];
    if path.is_dir() {
        let entries =
            fs::read_dir(path).and_then(|entries| entries.map_ok(|entry| entry.path()).collect());
        paths = entries.with_context(|| format!("cannot list {path:?}"))?;
        paths.retain(|path| path.extension() == Some(EXTENSION.as_ref()));
        paths.sort();
    }
    paths.into_iter().map(|path| Ok((path.clone(), Case::load(path)?))).collect()
}

/// Saves the case under the finding's id, in place of an earlier run's.
pub fn save_finding(directory: &Path, finding: &Finding) -> Result<PathBuf> {
    let path = directory.join(&finding.id).with_extension(EXTENSION);
    let save = || -> Result<()> {
        fs::create_dir_all(directory)?;
        // A rename neither follows a symbolic link nor leaves half a file.
        let partial = tempfile::tempdir_in(directory)?;
        finding.case.save(partial.path().join("case"))?;
        Ok(fs::rename(partial.path().join("case"), &path)?)
    };
    save().with_context(|| format!("cannot write {path:?}"))?;
    Ok(path)
}
