//! Case files: what a saved one means, and the errors for invalid ones.

use std::fs;

use virtq::wire::{DeviceAddress, Features};
use virtq_emu::guest::malformed::*;

const RAM: (DeviceAddress, usize) = (DeviceAddress::new(0x10_0000), 1 << 20);

/// The example in the docs, which is a file of version 1.
fn read_example() -> &'static str {
    let page = include_str!("../../../docs/malformed-rings.md");
    page.split_once("```json\n").unwrap().1.split_once("```").unwrap().0
}

fn load_bytes(bytes: impl AsRef<[u8]>) -> Result<Case, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Case::load(&file).map_err(|error| error.to_string())
}

#[test]
fn a_version_1_file_keeps_its_meaning() {
    let plan = load_bytes(read_example()).unwrap().build(RAM).unwrap();
    assert_eq!(plan.expected, [Expected::Reject]);
    let page = include_str!("../../../docs/malformed-rings.md");
    assert!(page.contains(&plan.draw()), "the docs should have:\n{}", plan.draw());
    let from_windows = format!("\u{feff}{}", read_example().replace('\n', "\r\n"));
    assert_eq!(load_bytes(from_windows), Ok(plan.case));
}

#[test]
fn generated_cases_round_trip() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let devices = [DeviceKind::FileSystem, "r8=01,w8/w1".parse().unwrap()];
    for device in devices {
        let mut generator = Generator::new(Template::new(device).with_allow_writes(true));
        (generator.features, generator.sequences) = (Features::all(), true);
        for case in (0..100).map(|seed| generator.generate(seed)) {
            case.save(&file).unwrap();
            assert_eq!(Case::load(&file).unwrap(), case);
        }
    }
}

#[test]
fn an_invalid_value_is_named() {
    let link = r#"{ "descriptor": { "index": 2, "edit": { "link_to": 1 } } }"#;
    let append = r#"{ "append": { "count": 65535, "len": 4294967295, "is_writable": true } }"#;
    let rewrite = r#""steps": [{ "rewrite": { "request": 0, "mutation": "publish_twice" } },"#;
    for (old, new, reason) in [
        (r#""version": 1"#, r#""version": 2, "new": 0"#, "has version 2, and this release"),
        (r#""version": 1,"#, "", "missing field `version`"),
        (r#""event_idx""#, r#""event_index""#, "unknown field `event_index`"),
        (r#""queue_size": 4"#, r#""queue_size": 0"#, "queue_size is 0, not 1 to 16384"),
        (r#""queue_size": 4"#, r#""queue_size": 1e99"#, "expected u16 at line"),
        (r#""queue_size": 4"#, r#""queue_size": 2"#, "need 3 ring entries, and queue_size is 2"),
        (r#""queue": 0"#, r#""queue": 65535"#, "queue is 65535, and the limit is 255"),
        (r#""block""#, r#""disk""#, "unknown device `disk`"),
        (r#""split""#, r#""packed""#, "needs format Split"),
        ("w512", "w4000000000", "LEN must be a number from 1 to 32768"),
        (r#""link_to": 1"#, r#""link_to": 9"#, "names buffer 9 of 3"),
        (link, append, "request 0: it has 65538 buffers, and the limit is 16384"),
        (link, r#"{ "table": { "len": 0 } }"#, "needs an indirect layout"),
        (r#""steps": ["#, rewrite, "a rewrite names a request that the latest batch lacks"),
    ] {
        let message = load_bytes(read_example().replace(old, new)).unwrap_err();
        assert!(message.contains(reason), "{new}: {message}");
    }
}

#[test]
fn a_damaged_or_oversized_file_is_refused() {
    let example = read_example().trim_end();
    for len in (0..example.len()).step_by(7) {
        let message = load_bytes(&example[..len]).unwrap_err();
        assert!(message.contains("not a valid case file: EOF while parsing"), "{message}");
    }
    assert!(load_bytes([0xff, 0xfe]).unwrap_err().contains("JSON in UTF-8"));
    assert!(load_bytes("[".repeat(100_000)).unwrap_err().contains("not a valid case file"));
    let message = load_bytes(vec![0; (1 << 20) + 1]).unwrap_err();
    assert!(message.ends_with(": a case file has at most 1048576 bytes"), "{message}");
    let message = Case::load("/dev/zero").unwrap_err().to_string();
    assert!(message.starts_with("/dev/zero: it is a pipe, socket or device"), "{message}");
}
