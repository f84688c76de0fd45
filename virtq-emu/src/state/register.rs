//! 64-bit values that are accessed through 32-bit registers.

/// The low (`index` 0) or high (1) 32 bits of `value`. Any higher word is 0.
pub(crate) fn get_word(value: u64, index: u32) -> u32 {
    if index < 2 { (value >> (32 * index)) as u32 } else { 0 }
}

/// `value` with its low (`index` 0) or high (1) 32 bits replaced by `word`.
pub(crate) fn replace_word(value: u64, index: u32, word: u32) -> u64 {
    let shift = 32 * index;
    value & !(u64::from(u32::MAX) << shift) | u64::from(word) << shift
}
