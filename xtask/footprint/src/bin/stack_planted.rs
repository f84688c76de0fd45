//! Two planted frames of 1000 bytes, the second behind a `dyn` call, which the analysis must add up.

#![no_std]
#![no_main]

use core::hint::black_box;

#[inline(never)]
fn call_with_frame(callee: &dyn Fn(&[u8])) {
    let mut frame = [0; 1000];
    black_box(callee)(black_box(frame.as_mut_slice()));
}

footprint::entry_points! {
    "planted" () => call_with_frame(&|bytes| _ = black_box((bytes, &mut [0_u8; 1000])));
}
