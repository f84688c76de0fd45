//! Links the kernel with its script.

fn main() {
    println!("cargo::rerun-if-changed=link.ld");
    println!("cargo::rustc-link-arg=-T{}/link.ld", env!("CARGO_MANIFEST_DIR"));
}
