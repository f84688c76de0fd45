#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(scsi::fuzz::fuzz_driver(input)));
