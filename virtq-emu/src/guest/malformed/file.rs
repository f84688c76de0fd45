//! Saving a case as JSON, and loading it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::case::Case;
use super::limits::CaseError;

/// The version of the format. It rises whenever a file could mean something else, or have a value that
/// an older release does not know.
const VERSION: u64 = 1;

const MAX_FILE_LEN: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<C> {
    version: u64,
    case: C,
}

/// The part of a file that every version has.
#[derive(Deserialize)]
#[serde(expecting = "an object with the keys `version` and `case`")]
struct Header {
    version: u64,
}

/// Why a case file cannot be loaded or saved.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    path: PathBuf,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is a pipe, socket or device; copy the case to a plain file")]
    NotPlainFile,
    #[error("a case file has at most {MAX_FILE_LEN} bytes")]
    TooLarge,
    #[error("a case file is JSON in UTF-8: {0}")]
    Encoding(#[from] std::str::Utf8Error),
    #[error("not a valid case file: {0}")]
    Syntax(#[from] serde_json::Error),
    #[error("the file has version {0}, and this release of virtq-emu reads version {VERSION}")]
    Version(u64),
    #[error(transparent)]
    Case(#[from] CaseError),
}

impl Case {
    /// Reads a file that [`save`](Self::save) wrote, and checks that the case can be built. It refuses
    /// a pipe or a device, which could block indefinitely.
    ///
    /// Check [`needs_allow_writes`](Self::needs_allow_writes) before running it on real storage.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        read_case(path).map_err(|cause| FileError { path: path.into(), cause })
    }

    /// Writes the case to a file, as JSON.
    ///
    /// ```
    /// use virtq_emu::guest::malformed::{Case, DeviceKind, Generator, Template};
    ///
    /// let directory = tempfile::tempdir()?;
    /// let case = Generator::new(Template::new(DeviceKind::Vsock)).generate(1);
    /// case.save(directory.path().join("case.json"))?;
    /// assert_eq!(Case::load(directory.path().join("case.json"))?, case);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), FileError> {
        let path = path.as_ref();
        write_case(self, path).map_err(|cause| FileError { path: path.into(), cause })
    }
}

fn read_case(path: &Path) -> Result<Case, Cause> {
    // Opening a pipe would wait for its writer, and reading a terminal for its user.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() && !metadata.is_dir() {
        return Err(Cause::NotPlainFile);
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_LEN {
        return Err(Cause::TooLarge);
    }
    let text = str::from_utf8(&bytes)?.trim_start_matches('\u{feff}');
    let Header { version } = serde_json::from_str(text)?;
    if version != VERSION {
        return Err(Cause::Version(version));
    }
    let Document::<Case> { case, .. } = serde_json::from_str(text)?;
    case.validate()?;
    Ok(case)
}

fn write_case(case: &Case, path: &Path) -> Result<(), Cause> {
    case.validate()?;
    let text = serde_json::to_string_pretty(&Document { version: VERSION, case })? + "\n";
    if text.len() as u64 > MAX_FILE_LEN {
        return Err(Cause::TooLarge);
    }
    Ok(fs::write(path, text)?)
}
