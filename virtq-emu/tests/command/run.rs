use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::thread;

use crate::{PROGRAM, Scratch, assert_refused, stdout_of};

fn with_image(bytes: &[u8]) -> Scratch {
    let scratch = Scratch::new();
    fs::write(scratch.path("image"), bytes).unwrap();
    scratch
}

fn make_random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

#[test]
fn the_copy_is_identical_at_every_boundary_length() {
    // The last has more requests than can be in flight.
    for len in [1, 511, 512, 513, 4097, (128 << 10) - 1, 128 << 10, (128 << 10) + 1, (17 << 20) + 5]
    {
        let bytes = make_random_bytes(len);
        let scratch = with_image(&bytes);
        let report = stdout_of(&mut scratch.command("run image --out copy"));
        assert!(report.contains(&format!("({len} bytes)")), "{report}");
        assert!(fs::read(scratch.path("copy")).unwrap() == bytes, "{len} bytes");
        assert!(fs::read(scratch.path("image")).unwrap() == bytes, "{len} bytes");
        assert_eq!(scratch.list_files(), ["copy", "image"]);
    }
}

#[test]
fn without_out_it_reads_everything_and_writes_nothing() {
    let scratch = with_image(&make_random_bytes((1 << 20) + 1));
    assert!(stdout_of(&mut scratch.command("run image")).contains("requests    9 "));
    assert_eq!(scratch.list_files(), ["image"]);
}

#[test]
fn the_copy_of_a_sparse_private_image_is_sparse_and_private() {
    let scratch = Scratch::new();
    let image = File::create(scratch.path("image")).unwrap();
    image.set_len((64 << 20) + 100).unwrap();
    for offset in [4095, 20_000, 40 << 20] {
        image.write_all_at(b"data", offset).unwrap();
    }
    image.set_permissions(Permissions::from_mode(0o600)).unwrap();
    stdout_of(&mut scratch.command("run image -o copy"));
    assert!(fs::read(scratch.path("copy")).unwrap() == fs::read(scratch.path("image")).unwrap());
    let copy = fs::metadata(scratch.path("copy")).unwrap();
    assert!(copy.blocks() <= 2 * image.metadata().unwrap().blocks() + 2048);
    assert_eq!(copy.mode() & 0o777, 0o600);
}

#[test]
#[cfg(target_os = "linux")]
fn holes_are_skipped_unless_requested() {
    let scratch = Scratch::new();
    let image = File::create(scratch.path("image")).unwrap();
    image.set_len(16 << 20).unwrap();
    assert!(stdout_of(&mut scratch.command("run image")).contains("requests    1 "));
    assert!(stdout_of(&mut scratch.command("run image --read-holes")).contains("requests    128 "));
    image.set_len(256 << 30).unwrap();
    image.write_all_at(b"data", 100 << 30).unwrap();
    stdout_of(&mut scratch.command("run image --out copy"));
    let (copy, mut actual) = (File::open(scratch.path("copy")).unwrap(), [0; 4]);
    copy.read_exact_at(&mut actual, 100 << 30).unwrap();
    assert_eq!((&actual, copy.metadata().unwrap().len()), (b"data", 256 << 30));
}

#[test]
fn unusual_names_work_and_are_printed_as_text() {
    let scratch = with_image(b"data");
    let long = "n".repeat(255);
    let mut names: Vec<&[u8]> = vec![b"a b\n\x1b[2J", b"./-x", "ďisk".as_bytes(), long.as_bytes()];
    if cfg!(target_os = "linux") {
        names.push(b"\xff\xfe");
    }
    let mut source = OsStr::new("image");
    for name in names.into_iter().map(OsStr::from_bytes) {
        let report = stdout_of(scratch.command("run").arg(source).arg("--out").arg(name));
        assert!(!report.contains('\x1b') && report.lines().count() == 6, "{report}");
        assert_eq!(fs::read(scratch.0.path().join(name)).unwrap(), b"data");
        source = name;
    }
}

#[test]
fn an_unusable_image_is_refused_with_the_cause() {
    let scratch = with_image(b"QFI\xfb\0\0\0\x03");
    fs::write(scratch.path("empty"), "").unwrap();
    fs::create_dir(scratch.path("directory")).unwrap();
    symlink("nowhere", scratch.path("dangling")).unwrap();
    stdout_of(Command::new("mkfifo").arg(scratch.path("pipe")));
    for (image, reason) in [
        ("image", "qcow2"),
        ("empty", "is empty"),
        ("directory", "is a directory"),
        ("missing", "\"missing\": No such file"),
        ("dangling", "No such file"),
        ("pipe", "is a pipe"),
    ] {
        scratch.assert_refuses(&format!("run {image} --out copy"), reason);
    }
}

#[test]
fn nothing_is_ever_overwritten() {
    let scratch = with_image(b"data");
    fs::write(scratch.path("other"), "precious").unwrap();
    fs::hard_link(scratch.path("image"), scratch.path("hard")).unwrap();
    symlink("image", scratch.path("link")).unwrap();
    symlink("nowhere", scratch.path("dangling")).unwrap();
    fs::create_dir(scratch.path("directory")).unwrap();
    for (out, reason) in [
        ("image", "exists already"),
        ("directory/../image", "exists already"),
        ("other", "exists already"),
        ("hard", "exists already"),
        ("link", "symbolic link"),
        ("dangling", "symbolic link"),
        ("directory", "is a directory"),
        ("new/", "names a directory"),
        ("missing/copy", r#"in "missing": No such file"#),
        ("other/copy", "Not a directory"),
        ("-", "standard output"),
        (&"n".repeat(256), "too long"),
    ] {
        scratch.assert_refuses(&format!("run image --out {out}"), reason);
    }
    assert_eq!(fs::read(scratch.path("image")).unwrap(), b"data");
    assert_eq!(fs::read(scratch.path("other")).unwrap(), b"precious");
}

#[test]
fn a_copy_that_does_not_fit_leaves_nothing() {
    let scratch = with_image(&make_random_bytes(1 << 20));
    let script = "ulimit -f 64 && exec \"$0\" run image --out copy";
    let output = Command::new("sh").args(["-c", script, PROGRAM]).current_dir(&scratch.0).output();
    assert_refused(&output.unwrap(), "cannot write \"copy\": File too large");
    assert_eq!(scratch.list_files(), ["image"]);
}

/// Starts to copy an image that takes many seconds to read, and waits until it is open.
fn start_long_copy(scratch: &Scratch) -> (File, Child) {
    let image = File::create(scratch.path("image")).unwrap();
    image.set_len(256 << 30).unwrap();
    let mut command = scratch.command("run image --out copy --read-holes");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    while scratch.list_files().len() == 1 {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::yield_now();
    }
    (image, child)
}

#[test]
fn an_image_that_shrinks_leaves_nothing() {
    let scratch = Scratch::new();
    let (image, child) = start_long_copy(&scratch);
    image.set_len(1000).unwrap();
    assert_refused(&child.wait_with_output().unwrap(), "the image has shrunk");
    assert_eq!(scratch.list_files(), ["image"]);
}

#[test]
fn a_signal_leaves_no_copy() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGKILL] {
        let scratch = Scratch::new();
        let (_, mut child) = start_long_copy(&scratch);
        stdout_of(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]));
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        // No process can clean up after SIGKILL, but the name says what the file is.
        let mut names = scratch.list_files();
        names.retain(|name| signal != libc::SIGKILL || !name.as_bytes().ends_with(b".partial"));
        assert_eq!(names, ["image"]);
    }
}
