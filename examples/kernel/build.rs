//! Links the kernel at the address where each QEMU machine loads it.

use std::env;

fn main() {
    let (load_address, flags): (_, &[_]) = match &*env::var("CARGO_CFG_TARGET_ARCH").unwrap() {
        "riscv32" | "riscv64" => ("0x80000000", &[]),
        "aarch64" => ("0x40100000", &[]),
        // Data is big-endian, and instructions stay little-endian.
        "arm" if env::var("CARGO_CFG_TARGET_ENDIAN").unwrap() == "big" => {
            ("0x40100000", &["--be8"])
        }
        "arm" => ("0x40100000", &[]),
        "x86_64" => ("0x100000", &["--no-pie"]),
        other => panic!("src/arch has no file for {other}"),
    };
    let directory = env::var("CARGO_MANIFEST_DIR").unwrap();
    println!("cargo::rerun-if-changed=link.ld");
    println!("cargo::rustc-link-arg=--defsym=LOAD_ADDRESS={load_address}");
    println!("cargo::rustc-link-arg=-T{directory}/link.ld");
    flags.iter().for_each(|flag| println!("cargo::rustc-link-arg={flag}"));
}
