//! Runs [`virtq_fuzz::peer`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| virtq_fuzz::peer::run(input));
