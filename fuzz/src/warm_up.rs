//! Bringing a ring's 16-bit indices close to wrapping.

/// Returns how many requests to run before `input`'s own: 65,533 for one input in 2^17, and otherwise 0.
/// A hash decides, so the mutants of such a slow input are fast again.
pub fn get_warm_up_count(input: &[u8]) -> u32 {
    let mix = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(0x9e37_79b1);
    if input.iter().fold(0_u32, mix) >> 15 == 0x5555 { 0xfffd } else { 0 }
}
