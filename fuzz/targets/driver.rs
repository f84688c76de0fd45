//! Runs [`virtq_fuzz::driver`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| virtq_fuzz::driver::run(input));
