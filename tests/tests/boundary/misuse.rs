//! Builds `examples/misuse.rs` as it stands, and then with each misuse in it.

use std::process::Command;

/// The compiler's errors, one on a line.
fn collect_errors(misuse: &str) -> Vec<String> {
    let output = Command::new(env!("CARGO"))
        .args(["rustc", "--quiet", "--color=never", "--message-format=short", "--example=misuse"])
        .args(["--", "--cfg", &format!("misuse={misuse:?}")])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    let errors: Vec<_> =
        stderr.lines().filter(|line| line.contains(": error")).map(String::from).collect();
    assert_eq!(output.status.success(), errors.is_empty(), "{stderr}");
    errors
}

#[test]
fn misuse_does_not_compile() {
    assert_eq!(collect_errors("none"), [""; 0]);
    let cases = include_str!("../../examples/misuse.rs").split("// Fails with: ").skip(1);
    assert_ne!(cases.clone().count(), 0);
    for case in cases {
        let (reason, rest) = case.split_once('\n').unwrap();
        let misuse = rest.split('"').nth(1).expect("a `cfg` follows");
        let errors = collect_errors(misuse);
        assert!(!errors.is_empty(), "{misuse} compiles");
        assert!(errors.iter().all(|error| error.contains(reason)), "{misuse}: {errors:#?}");
    }
}
