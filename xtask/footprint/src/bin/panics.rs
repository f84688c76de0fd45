//! A planted panic, which shows that the search for them can fail.

#![no_std]
#![no_main]

use footprint as _;

#[unsafe(no_mangle)]
fn _start(data: &[u8], index: usize) -> u8 {
    data[index]
}
