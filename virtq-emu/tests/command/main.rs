//! The `virtq-emu` command, run as a user runs it.

mod baseline;
mod bench;
mod case_file;
#[cfg(vhost_user)]
mod front_end;
mod images;
#[cfg(target_pointer_width = "64")]
mod in_process;
mod inspect;
mod inspect_elf;
mod inspect_idle;
mod inspect_qmp;
mod layout;
mod run;
#[cfg(vhost_user)]
mod serve;
mod trace;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::{fs, io};

const PROGRAM: &str = env!("CARGO_BIN_EXE_virtq-emu");

/// An empty directory to run the command in.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The command, with arguments that spaces separate.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command
    }

    fn list_files(&self) -> Vec<OsString> {
        let mut names: Vec<_> =
            fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names
    }

    /// Checks that the arguments are refused for `reason`, and that no file is created or removed.
    #[track_caller]
    fn assert_refuses(&self, arguments: &str, reason: &str) {
        let before = self.list_files();
        assert_refused(&self.command(arguments).output().unwrap(), reason);
        assert_eq!(self.list_files(), before);
    }
}

#[track_caller]
fn assert_refused(output: &Output, reason: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{stderr}");
    assert!(stderr.starts_with("error: ") && stderr.contains(reason), "{reason:?} in {stderr}");
    assert!(output.stdout.is_empty());
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn no_arguments_verifies_a_ram_disk() {
    let report = stdout_of(&mut Scratch::new().command(""));
    let figure = |name| report.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let number = |text: &str| {
        text.split(|c: char| !c.is_ascii_digit()).find_map(|word| word.parse::<u64>().ok()).unwrap()
    };
    // A pass writes and reads 4096 blocks.
    assert_eq!(number(figure("requests")), 8192 * number(figure("verified")));
    assert!((1..=number(figure("requests"))).contains(&number(figure("kicks"))));
    assert!(number(figure("interrupts")) <= number(figure("requests")));
    assert!(figure("bandwidth").contains("B/s"));
}

#[test]
fn a_closed_stdout_does_not_lose_the_output_file() {
    let scratch = Scratch::new();
    fs::write(scratch.path("image"), "data").unwrap();
    for arguments in ["run image --out copy", "bench --time 1ms --rounds 1 --svg chart"] {
        let (_, closed) = io::pipe().unwrap();
        let mut command = scratch.command(arguments);
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        assert!(command.status().unwrap().success(), "{arguments}");
    }
    assert_eq!(scratch.list_files(), ["chart", "copy", "image"]);
}
