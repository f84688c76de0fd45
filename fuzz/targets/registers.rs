//! Runs [`virtq_fuzz::registers`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| virtq_fuzz::registers::run(input));
