//! An output file that is renamed to its path only once it is complete.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, bail, ensure};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tempfile::NamedTempFile;

use crate::status::Failure;

/// What to do about a file that has the name already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    /// Refuse, with this hint.
    Keep(&'static str),
    /// Replace it, if it is a plain file.
    Replace,
}

impl Existing {
    /// The choice of a command that has `--force`.
    pub fn from_force(force: bool) -> Self {
        if force { Self::Replace } else { Self::Keep("add --force to replace it") }
    }
}

/// A file that is written under another name in its directory. Dropping it, or interrupting the
/// process, removes it.
pub struct NewFile {
    partial: NamedTempFile,
    path: PathBuf,
    existing: Existing,
}

impl NewFile {
    /// Fails now, and not after the work, if `path` cannot be used. The umask applies to `mode`.
    pub fn create(path: &Path, existing: Existing, mode: u32) -> Result<Self, Failure> {
        let to_failure = |error: io::Error| to_write_failure(path, error.into());
        // Caught, SIGXFSZ leaves a write past `ulimit -f` to fail like any other.
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ]).map_err(to_failure)?;
        let file = Self::create_without_signal_handler(path, existing, mode)?;
        lock_partial_paths().push(file.partial.path().into());
        let remove_on_signal = move || {
            for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
                // The process ends either way, and a file is gone already if it was finished.
                lock_partial_paths().iter().for_each(|path| _ = fs::remove_file(path));
                let _ = emulate_default_handler(signal);
            }
        };
        thread::Builder::new().spawn(remove_on_signal).map_err(to_failure)?;
        Ok(file)
    }

    /// As [`create`](Self::create), for a process that catches SIGINT and SIGTERM and then finishes.
    pub fn create_without_signal_handler(
        path: &Path,
        existing: Existing,
        mode: u32,
    ) -> Result<Self, Failure> {
        let partial = validate_path(path, existing).and_then(|()| create_partial_file(path, mode));
        let partial = partial.map_err(|error| to_write_failure(path, error))?;
        Ok(Self { partial, path: path.into(), existing })
    }

    /// Runs `action` on the file, and names the file in its error.
    pub fn write(&self, action: impl FnOnce(&File) -> io::Result<()>) -> Result<(), Failure> {
        action(self.partial.as_file()).map_err(|error| to_write_failure(&self.path, error.into()))
    }

    /// Syncs the file, and renames it to its path.
    pub fn finish(self) -> Result<(), Failure> {
        // Some file systems report a full disk only now, and a crash must not keep the name and
        // lose the data.
        self.write(File::sync_data)?;
        let renamed = match self.existing {
            Existing::Keep(_) => self.partial.persist_noclobber(&self.path),
            Existing::Replace => self.partial.persist(&self.path),
        };
        renamed.map(drop).map_err(|failed| to_write_failure(&self.path, failed.error.into()))
    }
}

/// Whichever file's thread first gets a signal ends the process, so it removes all of these.
fn lock_partial_paths() -> MutexGuard<'static, Vec<PathBuf>> {
    static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn to_write_failure(path: &Path, error: anyhow::Error) -> Failure {
    Failure::input(error.context(format!("cannot write {path:?}")))
}

fn validate_path(path: &Path, existing: Existing) -> anyhow::Result<()> {
    let text = path.as_os_str().as_bytes();
    ensure!(text != b"-", "standard output cannot take this; name a file");
    let last = text.rsplit(|&byte| byte == b'/').next();
    ensure!(!matches!(last, Some(b"" | b"." | b"..")), "it names a directory; add a file name");
    match (fs::symlink_metadata(path), existing) {
        (Err(error), _) if error.kind() == ErrorKind::NotFound => Ok(()),
        (Err(error), _) => Err(error.into()),
        (Ok(metadata), _) if metadata.is_dir() => bail!("it is a directory; add a file name"),
        (Ok(metadata), _) if metadata.is_symlink() => {
            bail!("it exists already, as a symbolic link")
        }
        (Ok(metadata), _) if !metadata.is_file() => {
            bail!("it exists already, as a device or a pipe")
        }
        (Ok(_), Existing::Keep(advice)) => bail!("it exists already; {advice}"),
        (Ok(_), Existing::Replace) => Ok(()),
    }
}

fn create_partial_file(path: &Path, mode: u32) -> anyhow::Result<NamedTempFile> {
    let directory = path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new()
        .prefix("virtq-emu-")
        .suffix(".partial")
        .make_in(directory, |name| {
            File::options().write(true).create_new(true).mode(mode).open(name)
        })
        .with_context(|| format!("cannot create a file in {directory:?}"))
}
