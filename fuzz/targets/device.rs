//! Runs [`virtq_fuzz::device`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| virtq_fuzz::device::run(input));
