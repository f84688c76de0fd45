//! `inspect`, on dumps that the tests write.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::{Value, json};

use crate::{Scratch, stdout_of};

pub const BASE: u64 = 0x8000_0000;
const AREAS: &str =
    "--base 0x80000000 --size 8 --desc 0x80000000 --driver 0x80000080 --device 0x80001000";

/// 8 KiB with a legacy ring of 8, which offers descriptor 0 and then 1.
pub fn build_ring(buffer: u64, last_flags: u16, is_big_endian: bool) -> Vec<u8> {
    let mut bytes = vec![0; 8192];
    let descriptors = [(0, 8, BASE + 0x1800), (8, 4, 16), (12, 2, 1), (14, 2, 1)];
    let rest = [(16, 8, buffer), (24, 4, 513), (28, 2, last_flags.into()), (0x82, 2, 1)];
    for (offset, len, value) in descriptors.into_iter().chain(rest) {
        bytes[offset..][..len].copy_from_slice(&u64::to_le_bytes(value)[..len]);
        if is_big_endian {
            bytes[offset..][..len].reverse();
        }
    }
    bytes
}

pub fn build_valid_ring() -> Vec<u8> {
    build_ring(BASE + 0x1900, 2, false)
}

/// The same two descriptors in a packed ring, with id 0 and these flags. `buffer` is from `BASE`.
pub fn build_packed_ring(flags: [u16; 2], buffer: u64) -> Vec<u8> {
    let mut bytes = build_ring(BASE + buffer, 0, false);
    bytes[0x82] = 0;
    for (slot, flags) in bytes.chunks_mut(16).zip(flags) {
        slot[12..].copy_from_slice(&(u32::from(flags) << 16).to_le_bytes());
    }
    bytes
}

/// The exit status and the JSON.
fn inspect(bytes: &[u8], options: &str) -> (i32, Value) {
    let scratch = Scratch::new();
    fs::write(scratch.path("dump"), bytes).unwrap();
    let output = scratch.command(&format!("inspect dump --json {options}")).output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn a_valid_ring_is_drawn_from_the_end_of_a_huge_dump() {
    let scratch = Scratch::new();
    File::create(scratch.path("dump")).unwrap().write_all_at(&build_valid_ring(), BASE).unwrap();
    File::options().write(true).open(scratch.path("dump")).unwrap().set_len(64 << 30).unwrap();
    let options =
        "--base 0 --size 0x8 --desc 0X8000_0000 --avail 0000000080000080: --used 2147487744";
    assert_eq!(
        stdout_of(&mut scratch.command(&format!("inspect dump {options}"))),
        "\
split ring of 8, descriptors at 0x80000000
  available ring at 0x80000080: idx 1, flags 0x0
    [0] head 0
        0: 16 bytes at 0x80001800, NEXT, next 1
        1: 513 bytes at 0x80001900, WRITE
  used ring at 0x80001000: idx 0, flags 0x0
the device's turn: 1 request outstanding; unless the device is waiting for input, check that it was kicked
no rule is broken
"
    );
}

#[test]
fn a_broken_rule_is_named_with_status_1() {
    let (status, report) = inspect(&build_ring(BASE + 0x1900, 3, false), AREAS);
    assert_eq!((status, &report["clean"]), (1, &json!(false)));
    assert_eq!(report["violations"][0]["rule"], "split.chain-total-len");

    let (status, report) = inspect(&build_valid_ring(), &AREAS.replace("size 8", "size 6"));
    assert_eq!((status, &report["violations"][0]["rule"]), (1, &json!("split.size")));
}

#[test]
fn what_lies_outside_is_a_fault_only_in_a_whole_dump() {
    let mut table = build_ring(BASE + (1 << 20), 4, false);
    table[24..26].copy_from_slice(&[32, 0]);
    for bytes in [build_ring(0xffff_ffc0_8000_1900, 2, false), table] {
        let (status, report) = inspect(&bytes, AREAS);
        assert_eq!(status, 0);
        assert!(report["notes"][0].as_str().unwrap().contains("not all in the dump"));
        let (status, report) = inspect(&bytes, &format!("{AREAS} --whole"));
        assert_eq!((status, &report["violations"][0]["rule"]), (1, &json!("buffer.address")));
    }
}

#[test]
fn a_packed_slot_after_a_completion_is_its_tail_or_its_buffer_again() {
    let after = |buffer| {
        inspect(
            &build_packed_ring([0x8082, 0x82], buffer),
            &format!("{AREAS} --ring packed --whole"),
        )
        .1
    };
    assert_eq!(after(0x1800)["turn"], "device");
    assert_eq!(after(0x1900)["turn"], "driver");
    assert!(after(0x1900)["reason"].as_str().unwrap().contains("can hide a request"));
    assert!(after(0x4000_0000)["notes"][0].as_str().unwrap().contains("buffer.address"));
}

#[test]
fn a_big_endian_legacy_ring_is_read_or_recognised() {
    let options = "--base 0x80000000 --size 8 --desc 0x80000000 --ring legacy";
    let bytes = build_ring(BASE + 0x1900, 2, true);
    assert_eq!(
        inspect(&bytes, &format!("{options} --big-endian")),
        inspect(&build_valid_ring(), AREAS)
    );
    let (status, report) = inspect(&bytes, options);
    assert_eq!(status, 1);
    assert!(report["notes"].to_string().contains("add --big-endian"), "{report}");
}

#[test]
fn an_unusable_dump_is_refused_with_the_cause() {
    let scratch = Scratch::new();
    let starting = |magic: &[u8]| [magic, &build_valid_ring()[magic.len()..]].concat();
    for (bytes, reason) in [
        (vec![], "it is empty"),
        (
            build_valid_ring()[..100].into(),
            "the descriptor area, 128 bytes at 0x80000000, is missing",
        ),
        (build_valid_ring()[..140].into(), "the driver area"),
        (build_valid_ring()[..4100].into(), "the device area"),
        (starting(b"\x7fELF"), "like an ELF file, but its headers are invalid"),
        (starting(b"\x1f\x8b\x08"), "compressed with gzip"),
        (b"0000000080000000: 0x00 0x18\n".into(), "it is text"),
    ] {
        fs::write(scratch.path("dump"), bytes).unwrap();
        scratch.assert_refuses(&format!("inspect dump {AREAS}"), reason);
    }
    assert_eq!(inspect(&starting(b"\x7fELF"), &format!("{AREAS} --raw")).0, 0);

    fs::write(scratch.path("dump"), build_valid_ring()).unwrap();
    for (from, to, reason) in [
        ("dump", "nothing", "No such file"),
        ("dump", ".", "a directory"),
        ("base 0x80000000", "base 0x80000010", "the descriptor area"),
        ("base 0x80000000", "base 0xffffffffffffff00", "past the last address"),
        ("base 0x80000000", "base 80000000", "write 0x80000000 if it is hexadecimal"),
        ("size 8", "size 0", "at least 1"),
        ("--size 8", "", "--size"),
        ("--base 0x80000000", "", "it is a raw dump; give its first address as --base"),
        ("--driver 0x80000080", "", "give --driver"),
        ("size 8", "size 8 --ring packed --features 0x100000000", "RING_PACKED"),
        ("dump", "dump --qmp socket", "cannot be used with"),
    ] {
        scratch.assert_refuses(&format!("inspect dump {AREAS}").replace(from, to), reason);
    }
}

#[test]
fn no_arguments_names_both_sources() {
    Scratch::new().assert_refuses("inspect", "give --qmp SOCKET, or a dump");
}

#[test]
fn text_is_refused_in_any_layout_and_encoding() {
    let scratch = Scratch::new();
    let hexdump =
        "00000000  00 18 00 80 00 00 00 00  10 00 00 00 01 00 01 00  |................|\n";
    let hexdump = hexdump.repeat(200);
    let with_mark = format!("\u{feff}{hexdump}");
    for bytes in [
        hexdump.clone().into_bytes(),
        "00180080".repeat(2000).into_bytes(),
        "\x1b[32m00\x1b[0m │ ".repeat(5000).into_bytes(),
        [b"\xe9", hexdump.as_bytes()].concat(),
        with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with_mark.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        fs::write(scratch.path("dump"), bytes).unwrap();
        scratch.assert_refuses(&format!("inspect dump {AREAS}"), "it is text");
    }
}

#[test]
fn memory_that_starts_with_a_fill_pattern_is_not_text() {
    for (fill_byte, len) in [(b'Z', 0x1000), (0xaa, 0x10000), (0xff, 0x10000)] {
        let bytes = [vec![fill_byte; len], build_valid_ring()].concat();
        let options = AREAS.replace("base 0x80000000", &format!("base {:#x}", BASE - len as u64));
        assert_eq!(inspect(&bytes, &options).0, 0, "{fill_byte:#x}");
    }
}
