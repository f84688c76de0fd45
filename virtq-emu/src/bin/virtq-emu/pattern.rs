//! An infinite stream of test data in which no word repeats, so that stale or misplaced bytes are detected.

/// Being odd, it visits every word before it returns to the first.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Fills `bytes` from `offset` in the stream, which is a multiple of 8.
pub fn fill(bytes: &mut [u8], offset: u64) {
    let (words, tail) = bytes.as_chunks_mut();
    let mut next = word_at(offset);
    for word in words {
        *word = next.to_le_bytes();
        next = next.wrapping_add(STEP);
    }
    tail.copy_from_slice(&next.to_le_bytes()[..tail.len()]);
}

/// Whether `bytes` are those that [`fill`] writes for `offset`.
pub fn matches(bytes: &[u8], offset: u64) -> bool {
    let (words, tail) = bytes.as_chunks();
    let mut next = word_at(offset);
    // With no early exit, the loop is vectorised.
    let mut difference = 0;
    for word in words {
        difference |= u64::from_le_bytes(*word) ^ next;
        next = next.wrapping_add(STEP);
    }
    difference == 0 && tail.iter().eq(&next.to_le_bytes()[..tail.len()])
}

fn word_at(offset: u64) -> u64 {
    (offset / 8 + 1).wrapping_mul(STEP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_offset_is_detected() {
        for len in 1..=40 {
            let mut bytes = vec![0; len];
            fill(&mut bytes, 512);
            assert!(matches(&bytes, 512) && !matches(&bytes, 520));
            for index in 0..len {
                bytes[index] ^= 1;
                assert!(!matches(&bytes, 512), "byte {index} of {len}");
                bytes[index] ^= 1;
            }
        }
    }
}
