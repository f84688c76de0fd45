//! Comparing `virtq::wire` with C, and making sure that nothing in it goes uncompared.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use virtq::wire::{self, STRUCTS, TypeLayout, Wire};
use walkdir::WalkDir;

use crate::layouts;

const HEADERS: &str =
    "if_ether input-event-codes pci_regs virtio_9p virtio_blk virtio_config virtio_console virtio_gpu
    virtio_ids virtio_input virtio_mmio virtio_net virtio_pci virtio_ring virtio_snd virtio_vsock
    fuse virtio_balloon virtio_fs";

/// Linux has this header since 6.16. Without it, the expressions that name it are counted and not compared.
const OPTIONAL_HEADER: &str = "virtio_rtc";

/// Values from `wire`, each with the C expression that must equal it.
#[derive(Default)]
pub struct Comparisons {
    comparisons: Vec<(String, u64, String)>,
    /// The structs and constants that they are about.
    subjects: BTreeSet<String>,
}

/// A C struct's size and alignment, and each field's offset and size, as C expressions.
pub struct Counterpart {
    pub size: Option<String>,
    pub align: String,
    pub fields: Vec<[String; 2]>,
}

impl Comparisons {
    pub fn equal(&mut self, what: impl Display, actual: impl Number, expected: impl Display) {
        self.comparisons.push((what.to_string(), actual.number(), expected.to_string()));
    }

    pub fn constant(&mut self, path: &str, actual: impl Number, expected: String) {
        self.subjects.insert(path.into());
        self.equal(path, actual, expected);
    }

    /// Compares `T` with a struct in Linux's headers, given as `name: field field …`.
    pub fn linux<T: Wire>(&mut self, counterpart: &str) {
        let (name, fields) = counterpart.split_once(':').expect("a colon follows the name");
        let may_grow = fields.ends_with("..");
        let field = |field| {
            [
                format!("offsetof(struct {name}, {field})"),
                format!("sizeof((struct {name}){{}}.{field})"),
            ]
        };
        self.layout::<T>(Counterpart {
            size: (!may_grow).then(|| format!("sizeof(struct {name})")),
            align: format!("_Alignof(struct {name})"),
            fields: fields.trim_end_matches("..").split_whitespace().map(field).collect(),
        });
    }

    pub fn layout<T: Wire>(&mut self, expected: Counterpart) {
        let layout = T::LAYOUT;
        let TypeLayout::Struct { size, align, fields, .. } = layout else {
            panic!("{layout} is no struct")
        };
        self.subjects.insert(layout.to_string());
        assert_eq!(fields.len(), expected.fields.len(), "the number of fields in {layout}");
        for (field, [offset, size]) in fields.iter().zip(expected.fields) {
            self.equal(format!("the offset of {layout}.{}", field.name), field.offset, offset);
            self.equal(format!("the size of {layout}.{}", field.name), field.layout.size(), size);
        }
        if let Some(expected) = expected.size {
            self.equal(format!("the size of {layout}"), size, expected);
        }
        // Ours may be stricter: the standard aligns descriptors to 16, and C does not.
        self.equal(
            format!("the misalignment of {layout}"),
            0_u8,
            format!("{align} % {}", expected.align),
        );
    }

    fn all() -> Self {
        let mut comparisons = Self::default();
        layouts::structs(&mut comparisons);
        layouts::constants(&mut comparisons);
        comparisons
    }

    /// Evaluates each expression in C, and describes the mismatches.
    fn find_mismatches(&self) -> Vec<String> {
        let includes =
            HEADERS.split_whitespace().map(|name| format!("#include <linux/{name}.h>\n"));
        let condition = format!("#if __has_include(<linux/{OPTIONAL_HEADER}.h>)");
        let includes = includes
            .chain([format!("{condition}\n#include <linux/{OPTIONAL_HEADER}.h>\n#endif\n")]);
        let prints = self.comparisons.iter().map(|(.., expected)| {
            let print = format!("printf(\"%llu\\n\", (unsigned long long)({expected}));\n");
            match expected.to_lowercase().contains(OPTIONAL_HEADER) {
                true => format!("{condition}\n{print}#else\nputs(\"missing\");\n#endif\n"),
                false => print,
            }
        });
        let source = format!(
            "#include <stddef.h>\n#include <stdio.h>\n{}int main(void) {{\n{}}}\n",
            includes.collect::<String>(),
            prints.collect::<String>()
        );
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("oracle.c"), source).unwrap();
        let built =
            Command::new("cc").args(["oracle.c", "-o", "oracle"]).current_dir(&directory).output();
        let built = built.expect("this test needs `cc` and Linux's headers, 6.1 or later");
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));

        let printed = Command::new(directory.path().join("oracle")).output().unwrap().stdout;
        let values: Vec<&str> = str::from_utf8(&printed).unwrap().lines().collect();
        assert_eq!(values.len(), self.comparisons.len());
        if let count @ 1.. = values.iter().filter(|&&value| value == "missing").count() {
            // Not `eprintln!`, which the test harness hides when a test passes.
            writeln!(std::io::stderr(), "{count} values are not compared: set CPATH to headers that have linux/{OPTIONAL_HEADER}.h").unwrap();
        }
        let mismatches =
            self.comparisons.iter().zip(values).filter(|((_, actual, _), value)| {
                *value != "missing" && actual.to_string() != *value
            });
        mismatches
            .map(|((what, actual, expected), value)| {
                format!("{what} is {actual}, but {expected} is {value}")
            })
            .collect()
    }
}

/// Compares a wire struct with one from `virtio-bindings`.
macro_rules! bindings {
    ($comparisons:ident, $actual:ty = $expected:ty { $($field:ident)+ }) => {
        $comparisons.layout::<$actual>($crate::oracle::Counterpart {
            size: Some(size_of::<$expected>().to_string()),
            align: align_of::<$expected>().to_string(),
            fields: vec![$([
                std::mem::offset_of!($expected, $field).to_string(),
                size_of_val(&{ <$expected>::default().$field }).to_string(),
            ]),+],
        })
    };
}

/// Compares constants with C expressions, a group at a time.
macro_rules! constants {
    ($comparisons:ident, $($($scope:ident)::+ $prefix:literal: $($name:ident $(= $other:tt)?)+;)+) => {
        $(constants!(@group $comparisons [$($scope)::+] $prefix $($name [$($other)? ])+);)+
    };
    (@group $comparisons:ident $scope:tt $prefix:literal $($name:ident [$($other:expr)?])+) => {$(
        let suffix = [$($other.to_string(),)? stringify!($name).into()].into_iter().next();
        let suffix: String = suffix.unwrap();
        constants!(@one $comparisons $scope $name format!("{}{suffix}", $prefix));
    )+};
    (@one $comparisons:ident [$($scope:ident)::+] $name:ident $expected:expr) => {
        $comparisons.constant(concat!($(stringify!($scope), "::",)+ stringify!($name)), $($scope)::+::$name, $expected)
    };
}

pub(crate) use {bindings, constants};

/// A constant's value, as C would hold it.
pub trait Number {
    fn number(self) -> u64;
}

macro_rules! numbers {
    ($($($kind:ty),+ => |$binding:ident| $value:expr;)+) => {$($(
        impl Number for $kind {
            fn number(self) -> u64 {
                let $binding = self;
                $value as u64
            }
        }
    )+)+};
}

numbers! {
    u8, u16, u32, u64, usize, wire::pci::CapabilityType => |value| value;
    wire::Features, wire::Status, wire::InterruptCause, wire::DescriptorFlags, wire::pci::Command,
        wire::packed::Position => |value| value.bits();
    wire::DeviceType, wire::rtc::ClockType, wire::rtc::Smearing, wire::rtc::Counter, wire::QueueIndex => |value| value.0;
    wire::net::CtrlHeader => |value| u16::from_be_bytes([value.class, value.command]);
}

/// The name that each line of the source under `directory` declares, if `declared` finds one.
fn find_declarations(directory: &str, declared: fn(&str) -> Option<&str>) -> Vec<String> {
    let files = WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(directory));
    let files = files.into_iter().map(|entry| entry.unwrap().into_path());
    let source: String = files
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    let code = source.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    code.filter_map(declared).map(String::from).collect()
}

/// What is left of `names` once each path has struck off one that it ends with.
fn find_unmatched<'a>(
    mut names: Vec<String>,
    paths: impl IntoIterator<Item = &'a str>,
) -> Vec<String> {
    assert!(!names.is_empty(), "the search of the source found nothing");
    for path in paths {
        if let Some(index) = names.iter().position(|name| path.rsplit("::").next() == Some(name)) {
            names.remove(index);
        }
    }
    names
}

#[test]
#[ignore = "needs `cc` and the headers of Linux 6.1 or later"]
fn layouts_and_constants_agree_with_c() {
    assert_eq!(Comparisons::all().find_mismatches(), [""; 0]);
}

#[test]
#[ignore = "needs `cc` and the headers of Linux 6.1 or later"]
fn the_comparison_notices_a_wrong_layout() {
    let mut comparisons = Comparisons::default();
    comparisons.linux::<wire::split::Descriptor>("vring_packed_desc: addr len flags id");
    assert_eq!(
        comparisons.find_mismatches()[0],
        "the offset of split::Descriptor.flags is 12, but offsetof(struct vring_packed_desc, flags) is 14"
    );
}

#[test]
fn every_wire_struct_is_listed_and_compared() {
    let declared = ["virtq/src", "virtq-emu/src"].map(|directory| {
        find_declarations(directory, |line| {
            Some(line.split_once("struct ")?.1.split_once(": size ")?.0)
                .filter(|name| !name.starts_with(['$', '{']))
        })
    });
    let listed: Vec<_> = STRUCTS.iter().map(TypeLayout::to_string).collect();
    let unlisted = find_unmatched(declared.concat(), listed.iter().map(|name| &**name));
    assert!(unlisted.is_empty(), "add {unlisted:?} to `virtq::wire::STRUCTS`");

    let compared = Comparisons::all().subjects;
    let uncompared: Vec<_> = listed.iter().filter(|&name| !compared.contains(name)).collect();
    assert!(uncompared.is_empty(), "add {uncompared:?} to `structs` in layouts.rs");
}

#[test]
fn every_wire_constant_is_compared() {
    let declared = find_declarations("virtq/src/wire", |line| {
        let public = line.strip_prefix("pub const ").and_then(|rest| rest.split_once(':'));
        let flag = line.strip_prefix("const ").and_then(|rest| rest.split_once(" ="));
        let is_name = |name: &&str| {
            name.starts_with(|first: char| first.is_ascii_uppercase()) && !name.contains(':')
        };
        public.or(flag).map(|(name, _)| name).filter(is_name).filter(|&name| name != "STRUCTS")
    });
    let compared = Comparisons::all().subjects;
    let known = compared.iter().map(|name| &**name).chain(layouts::UNCHECKED.iter().copied());
    let uncompared = find_unmatched(declared, known);
    assert!(uncompared.is_empty(), "add {uncompared:?} to `constants` in layouts.rs");
}
