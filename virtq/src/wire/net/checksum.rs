//! The Internet checksum (RFC 1071).

/// A TCP or UDP checksum whose field holds only the sum of the pseudo-header.
///
/// ```
/// // The example in RFC 1071, after a field of zeroes.
/// let mut bytes = [0, 0, 0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7];
/// virtq::net::PartialChecksum { start: 0, offset: 0 }.finish(&mut bytes).unwrap();
/// assert_eq!(bytes[..2], [0x22, 0x0d]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartialChecksum {
    /// The offset in the frame at which summing starts. It continues to the end.
    pub start: u16,
    /// The offset of the field from `start`: 16 for TCP, and 6 for UDP.
    pub offset: u16,
}

impl PartialChecksum {
    /// Whether the field lies within a frame of `len` bytes.
    #[inline]
    pub const fn is_within(self, len: usize) -> bool {
        self.start as usize + self.offset as usize + 2 <= len
    }

    /// The field's value, if it [is within](Self::is_within) `frame`.
    pub fn read(self, frame: &[u8]) -> Option<u16> {
        frame.get(self.field_offset()..)?.first_chunk().copied().map(u16::from_be_bytes)
    }

    /// Stores `value` in the field, if it [is within](Self::is_within) `frame`.
    pub fn write(self, frame: &mut [u8], value: u16) -> Option<()> {
        *frame.get_mut(self.field_offset()..)?.first_chunk_mut()? = value.to_be_bytes();
        Some(())
    }

    /// Computes the checksum and stores it, if it [is within](Self::is_within) `frame`.
    pub fn finish(self, frame: &mut [u8]) -> Option<()> {
        let sum = sum_words(frame.get(self.start.into()..)?);
        // To UDP, 0 means no checksum. Its other form, all ones, suits TCP too.
        self.write(frame, if sum == 0xffff { 0xffff } else { !sum })
    }

    fn field_offset(self) -> usize {
        usize::from(self.start) + usize::from(self.offset)
    }
}

/// The ones' complement sum of the big-endian 16-bit words in `bytes`.
pub fn sum_words(bytes: &[u8]) -> u16 {
    let (chunks, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last.iter_mut().zip(rest).for_each(|(padded, &byte)| *padded = byte);
    // The sum is the same in either byte order, so one swap at the end does for all.
    let widen = |chunk: &[u8; 4]| u64::from(u32::from_ne_bytes(*chunk));
    u16::from_be(fold_sum(chunks.iter().map(widen).fold(widen(&last), u64::wrapping_add)))
}

/// Adds the carries of `sum` into its low 16 bits.
pub fn fold_sum(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    sum as u16
}
