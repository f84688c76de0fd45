//! Links the kernel with the example kernel's script, at the start of the `virt` machine's RAM.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/kernel/link.ld");
    println!("cargo::rerun-if-changed={script}");
    println!("cargo::rustc-link-arg=--defsym=LOAD_ADDRESS=0x80000000");
    println!("cargo::rustc-link-arg=-T{script}");
}
