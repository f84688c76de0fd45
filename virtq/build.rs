//! Tells the crate whether it is being optimised for size.
//!
//! The ring code is otherwise inlined and specialised for each ring format and request type. A build
//! without this script gets that form.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(optimize_for_size)");
    if matches!(std::env::var("OPT_LEVEL").as_deref(), Ok("s" | "z")) {
        println!("cargo::rustc-cfg=optimize_for_size");
    }
}
