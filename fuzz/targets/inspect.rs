//! Runs [`virtq_fuzz::inspect`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| virtq_fuzz::inspect::run(input));
