//! `inspect`, on ELF core files that the tests write.

use std::fs;

use itertools::iproduct;

use crate::inspect::{BASE, build_ring};
use crate::{Scratch, stdout_of};

const QUEUE: &str = "--size 8 --desc 0x80000000 --ring legacy";

const ET_EXEC: u64 = 2;
const ET_CORE: u64 = 4;

/// The file offset of the memory's first byte. QEMU does not align it.
const DATA_OFFSET: u64 = 0x1_0003;

#[derive(Clone, Copy)]
struct Format {
    word_len: usize,
    is_big_endian: bool,
}

const ELF64: Format = Format { word_len: 8, is_big_endian: false };

fn create_memory() -> Vec<u8> {
    build_ring(BASE + 0x1900, 2, false)
}

/// Each segment is a physical address, an offset in [`create_memory`] and a length. Its virtual
/// address differs, as in a dump that follows the page tables.
fn create_elf(format: Format, file_type: u64, segments: &[[u64; 3]]) -> Vec<u8> {
    let Format { word_len, is_big_endian } = format;
    let mut bytes = b"\x7fELF".to_vec();
    bytes.extend([word_len as u8 / 4, 1 + u8::from(is_big_endian), 1]);
    bytes.resize(16, 0);
    let mut append = |len: usize, values: &[u64]| {
        for value in values {
            let mut field = value.to_le_bytes()[..len].to_vec();
            if is_big_endian {
                field.reverse();
            }
            bytes.extend(field);
        }
    };
    let (header_len, entry_len) = if word_len == 8 { (64, 56) } else { (52, 32) };
    append(2, &[file_type, 0]);
    append(4, &[1]);
    append(word_len, &[0, header_len, 0]);
    append(4, &[0]);
    append(2, &[header_len, entry_len, segments.len() as u64, 0, 0, 0]);
    for &[address, offset, len] in segments {
        // The type is PT_LOAD. The flags follow it only in the 64-bit format.
        append(4, &[1, 0][..word_len / 4]);
        append(word_len, &[DATA_OFFSET + offset, 0xc000_0000, address, len, len, 0]);
        append(4, &[0][..2 - word_len / 4]);
    }
    bytes.resize(DATA_OFFSET as usize, 0);
    [bytes, create_memory()].concat()
}

fn inspect_dump(bytes: &[u8], options: &str) -> String {
    let scratch = Scratch::new();
    fs::write(scratch.path("dump"), bytes).unwrap();
    stdout_of(&mut scratch.command(&format!("inspect dump {QUEUE} --whole {options}")))
}

#[test]
fn every_class_byte_order_and_segmentation_reads_as_the_raw_dump_does() {
    let expected = inspect_dump(&create_memory(), "--base 0x80000000");
    assert!(expected.contains("513 bytes at 0x80001900"), "{expected}");
    let layouts: [&[_]; 3] = [
        &[[BASE, 0, 8192]],
        // Out of order, and split inside a descriptor and inside a buffer.
        &[[BASE + 0x1a00, 0x1a00, 0x600], [BASE + 20, 20, 0x1a00 - 20], [BASE, 0, 20], [0, 0, 64]],
        // Overlapping and empty segments.
        &[[BASE, 0, 17], [BASE + 8, 8, 8184], [BASE + 16, 16, 8], [BASE, 1 << 30, 0]],
    ];
    for (word_len, is_big_endian, segments) in iproduct!([4, 8], [false, true], layouts) {
        let bytes = create_elf(Format { word_len, is_big_endian }, ET_CORE, segments);
        assert_eq!(inspect_dump(&bytes, ""), expected, "{word_len} {is_big_endian} {segments:x?}");
    }
    assert_eq!(inspect_dump(&create_elf(ELF64, ET_CORE, layouts[0]), "--base 0"), expected);
}

#[test]
fn memory_that_a_paged_dump_omits_is_no_fault_of_the_driver() {
    // The data buffer is in the omitted range.
    let mut bytes = create_elf(ELF64, ET_CORE, &[[BASE, 0, 0x1900]]);
    assert!(inspect_dump(&bytes, "").contains("513 bytes at 0x80001900"));

    // Without `-p`, the segment's `p_vaddr` equals its `p_paddr`.
    bytes[64 + 16..][..8].copy_from_slice(&BASE.to_le_bytes());
    let scratch = Scratch::new();
    fs::write(scratch.path("dump"), bytes).unwrap();
    let output = scratch.command(&format!("inspect dump {QUEUE} --whole")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn an_unusable_elf_file_is_refused_with_the_cause() {
    let scratch = Scratch::new();
    let create_core = |segments: &[_]| create_elf(ELF64, ET_CORE, segments);
    let scattered: Vec<_> = (0..1025).map(|index| [2 * index, 0, 1]).collect();
    for (bytes, reason) in [
        (create_elf(ELF64, ET_EXEC, &[[BASE, 0, 8192]]), "not a core file"),
        (create_core(&[]), "no memory in it"),
        (create_core(&[[0, 0, 4096], [0, 4096, 4096]]), "a process's core file"),
        (create_core(&[[BASE, 0, 8193]]), "it is truncated"),
        (create_core(&[[BASE, 0, 8192]])[..100].into(), "its headers are invalid"),
        (create_core(&[[u64::MAX, 0, 8192]]), "past the last address"),
        (create_core(&[[BASE, 0, 4096]]), "the device area"),
        (create_core(&scattered), "1025 separate address ranges"),
    ] {
        fs::write(scratch.path("dump"), bytes).unwrap();
        scratch.assert_refuses(&format!("inspect dump {QUEUE}"), reason);
    }
}
