//! `virtq-emu layout`.

use crate::{Scratch, stdout_of};

fn layout(arguments: &str) -> String {
    stdout_of(&mut Scratch::new().command(&format!("layout {arguments}")))
}

/// The offset and size of each area and each run of padding.
fn blocks(map: &str) -> Vec<[usize; 2]> {
    let rows = map.lines().filter(|line| line.ends_with(" area") || line.ends_with("  padding"));
    let numbers = |line: &str| {
        let mut words = line.split_whitespace();
        [(); 2].map(|()| words.next().unwrap().parse().unwrap())
    };
    rows.map(numbers).collect()
}

#[test]
fn it_prints_every_struct() {
    let text = layout("");
    for shape in virtq::wire::STRUCTS {
        assert!(text.contains(&format!("struct {shape}: size {}, ", shape.size())), "{shape}");
    }
    assert!(text.contains("0x0000000100000000  VERSION_1"));
}

#[test]
fn the_manual_shows_what_it_prints() {
    let manual = include_str!("../../../docs/dma-boundary.md");
    let examples: Vec<_> = manual.split("$ virtq-emu layout ").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let (arguments, rest) = example.split_once('\n').unwrap();
        assert_eq!(layout(arguments), rest.split("```").next().unwrap());
    }
}

#[test]
fn a_legacy_ring_of_256_takes_three_pages() {
    let expected = [[0, 4096], [4096, 518], [4614, 3578], [8192, 2054], [10246, 2042]];
    assert_eq!(blocks(&layout("--ring LEGACY")), expected);
}

#[test]
fn areas_and_padding_fill_the_block() {
    for ring in ["split", "packed", "legacy"] {
        for size in ["1", "64", "32k"] {
            let map = layout(&format!("--size {size} --ring {ring}"));
            let end = blocks(&map).iter().fold(0, |end, [offset, len]| {
                assert_eq!(*offset, end, "{map}");
                offset + len
            });
            assert!(map.contains(&format!(": {end} bytes, ")), "{map}");
        }
    }
}

#[test]
fn it_names_what_is_wrong_with_a_request() {
    let scratch = Scratch::new();
    scratch.assert_refuses("layout --size 100", "such as 64 or 128");
    scratch.assert_refuses("layout --size 0", "at least 1");
    scratch.assert_refuses("layout --size -1", "positive number");
    scratch.assert_refuses("layout --size 64k --ring packed", "at most 32768");
    scratch.assert_refuses("layout --ring round", "split, packed, legacy");
    scratch.assert_refuses("layout floppy", "split::Descriptor");
    scratch.assert_refuses("layout blk --size 8", "cannot be used with");
}
