//! Sets `cfg(vhost_user)` where the `vhost-user` feature can work.

use std::env;

fn main() {
    let is = |name, value| env::var(name).is_ok_and(|found| found == value);
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(vhost_user, fuzzing)");
    if is("CARGO_FEATURE_VHOST_USER", "1")
        && is("CARGO_CFG_TARGET_OS", "linux")
        && is("CARGO_CFG_TARGET_POINTER_WIDTH", "64")
    {
        println!("cargo::rustc-cfg=vhost_user");
    }
}
