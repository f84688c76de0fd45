//! Links the kernel with the example kernel's script, at the start of the `virt` machine's RAM.

fn main() {
    println!("cargo::rustc-link-arg=--defsym=LOAD_ADDRESS=0x80000000");
    println!("cargo::rustc-link-arg=-T{}/../kernel/link.ld", env!("CARGO_MANIFEST_DIR"));
}
